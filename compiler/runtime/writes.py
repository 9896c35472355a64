"""Copy outputs into the caller's tensors, and let a kept buffer drop an earlier call's history."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from loopgrad.interop.bridge.op import is_transformed
from loopgrad.interop.torch_internals import is_view

EVERYWHERE = np.ones((), bool)

_LINKED = "loopgrad: the elements that this write gave a gradient"


class Write(NamedTuple):
    """An output that is copied into one of the caller's tensors."""

    output: int
    position: int
    has_gradient: bool
    kept: np.ndarray | None  # which of its old elements are still used, if any
    linked: np.ndarray  # which of its new elements may have a gradient from this call
    is_unversioned: bool  # It goes through `.data`, so a backward pass does not notice it.


def write_back(write: Write, target: Tensor, values: Tensor) -> None:
    if is_stale(write, target):
        target.detach_()
    had_history = target.requires_grad
    if write.is_unversioned:
        target.data.copy_(values.detach())
    elif target.is_leaf and had_history:  # The loop has written to it under `no_grad`.
        target.detach().copy_(values.detach())
    else:
        target.copy_(values if write.has_gradient else values.detach())
    if not had_history:
        mark_history(target, write.linked)


def is_stale(write: Write, target: Tensor) -> bool:
    """Whether a buffer's history is an earlier call's, and covers only what is overwritten unread.

    Eager torch would keep that history, and fail in its second backward.
    """
    linked = _linked(target)
    return linked is not None and (write.kept is None or not (write.kept & linked).any())


def has_our_history(array: object) -> bool:
    return isinstance(array, Tensor) and _linked(array) is not None


def mark_history(target: Tensor, linked: np.ndarray) -> bool:
    """Note that all of a tensor's history, if it has one, is from the call that has just run."""
    if target.grad_fn is None or is_view(target) or is_transformed():
        return False
    target.grad_fn.metadata[_LINKED] = linked  # type: ignore[index]
    return True


def _linked(target: Tensor) -> np.ndarray | None:
    node = target.grad_fn
    return None if node is None else node.metadata.get(_LINKED)  # type: ignore[attr-defined]
