"""Which saved tensors may be rounded.

A hook is not told which operation is saving. But one that saves its own result shows itself by
that result's `grad_fn`, and those are the ones that rounding can break: `amax` looks for the input
that equals its result, `logsumexp` exponentiates their difference, and a solver inverts. So they
are kept exact, apart from the few that are known to bear it. So are coordinates, which our own ops
and loops mark: a rounded one would send its gradient to another pixel.
"""

import re
import weakref
from types import FrameType

import torch

from loopgrad.interop.bridge.op import is_untraced
from loopgrad.interop.python_internals import argument
from loopgrad.interop.runtime.recycling import dense_copy
from loopgrad.interop.saved.codecs import BUILT_IN, Codec, Lossless, Quantised, is_built_in
from loopgrad.interop.saved.footprint import is_parameter
from loopgrad.interop.torch_internals import pack_hook, saves_tensors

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


_exact: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def keep_exact(tensor: torch.Tensor) -> None:
    """Let no codec round this tensor or a view of it."""
    if pack_hook() is not None and is_untraced(tensor) and tensor.layout is torch.strided:
        _exact.add(tensor.untyped_storage())


def copy_to_save(tensor: torch.Tensor, is_exact: bool, is_shared: bool = True) -> torch.Tensor:
    """What to save of a tensor: a copy if it `is_shared` with code that may change it."""
    copy = dense_copy(tensor) if is_shared else tensor
    if pack_hook() is not None and (is_exact or is_parameter(tensor)):
        keep_exact(copy)
    return copy


def is_coordinates(tensor: torch.Tensor, saver: FrameType | None) -> bool:
    """Whether a tensor is marked, or is the grid of an `F.grid_sample` that runs in this frame.

    There is no frame where a GPU's backward saves a tensor.
    """
    if saver is not None and saver.f_code is torch.nn.functional.grid_sample.__code__:
        return tensor.shape == argument(saver, 1).shape
    return tensor.untyped_storage() in _exact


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
