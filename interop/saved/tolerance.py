"""Which saved tensors may be rounded.

A hook is not told which operation is saving. But one that saves its own result shows itself by
that result's `grad_fn`, and those are the ones that rounding can break: `amax` looks for the input
that equals its result, `logsumexp` exponentiates their difference, and a solver inverts. So they
are kept exact, apart from the few that are known to bear it.
"""

import re

import torch

from loopgrad.interop.saved.codecs import BUILT_IN, Codec, Lossless, Quantised, is_built_in
from loopgrad.interop.torch_internals import saves_tensors

# A smaller tensor does not repay a built-in codec's call.
_FEWEST_VALUES = 1024
# Means, deviations and the like are this much smaller than the activation that they describe.
_STATISTIC_RATIO = 8

_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_LOSSLESS = Lossless()
_BEARS_ROUNDING = re.compile(
    "^(Relu|LeakyRelu|Threshold|Elu|Celu|Sigmoid|Tanh|Exp|(Safe)?Softmax)Backward"
    "|(Batch|Group|Layer|Rms)Norm|Rnn|FusedLstm|FusedGru"
)


def codec_for_node(node: torch.autograd.graph.Node, chosen: Codec) -> Codec | None:
    """The codec for the floats of a node whose result is being saved. None keeps them exact."""
    name = node.name()
    # An in-place op first clones its input, and that clone's node saves nothing.
    if _BEARS_ROUNDING.search(name) or not saves_tensors(node):
        return chosen
    if "LogSoftmax" in name:
        return BUILT_IN["bfloat16"] if is_built_in(chosen) else chosen
    if "Attention" in name:  # Backward computes the softmax again, from these and an exact sum.
        return BUILT_IN["int8"] if isinstance(chosen, Quantised) else chosen
    return None


def codec_for_tensor(tensor: torch.Tensor, chosen: Codec | None) -> Codec | None:
    """The codec for a tensor's dtype and size."""
    is_small = tensor.numel() < _FEWEST_VALUES
    if tensor.dtype not in _FLOATS:
        return _LOSSLESS if tensor.dtype in Lossless.DTYPES and not is_small else None
    return None if is_small and is_built_in(chosen) else chosen


def is_statistic(tensor: torch.Tensor, largest: int) -> bool:
    """Whether a tensor describes one of `largest` values that its node saves, as a mean does.

    Backward divides by such statistics or takes their exponential, so errors would grow.
    """
    return tensor.numel() * _STATISTIC_RATIO <= largest
