"""Call a torch function so that it comes down to ATen calls that the front ends can follow."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from loopgrad.compiler.trees import leaves
from loopgrad.interop import torch_internals as internals

_RECURRENT = frozenset(("lstm", "gru", "rnn_tanh", "rnn_relu"))
# On a GPU these pick a vendor's kernel, whose op also gives the workspace of its own backward.
_BY_VENDOR = _RECURRENT | {
    "scaled_dot_product_attention", "multi_head_attention_forward", "grid_sample",
}  # fmt: skip


def spelling(
    name: str, fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Callable[..., Any]:
    """What to call in place of `fn`, with the same arguments and for the same result."""
    if name == "one_hot":
        return _one_hot
    is_by_vendor = name in _BY_VENDOR and any(x.is_cuda for x in leaves((args, kwargs), Tensor))
    if is_by_vendor and not _has_dropout(name, args, kwargs):
        return functools.partial(internals.without_vendor_kernels, fn)
    return fn


def draws_in_cudnn(name: str, args: Any) -> bool:
    """Whether this is a recurrent layer whose dropout keeps a random state that torch hides."""
    is_in_cudnn = name in _RECURRENT and args[0].is_cuda and internals.uses_cudnn()
    return is_in_cudnn and _has_dropout(name, args, {})


def _has_dropout(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Another kernel would draw other numbers."""
    if name in _RECURRENT:
        first = 4 if isinstance(args[3], bool) else 5  # A packed sequence has its batch sizes too.
        layers, rate, is_training = args[first : first + 3]
        return bool(layers > 1 and rate and is_training)
    if name == "multi_head_attention_forward":
        return bool(args[10] and kwargs.get("training", True))
    return name != "grid_sample" and bool(args[4] if args[4:] else kwargs.get("dropout_p"))


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Torch's own reads the least and the greatest class, to check them. A scatter checks too."""
    if num_classes < 0 or tensor.dtype != torch.int64:
        return torch.nn.functional.one_hot(tensor, num_classes)
    return tensor.new_zeros(*tensor.shape, num_classes).scatter_(-1, tensor[..., None], 1)
