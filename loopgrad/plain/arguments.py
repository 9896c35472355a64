"""Treat tensors as a kernel treats its arrays: the same checks, and the same dtypes."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from loopgrad.interop.bridge.op import is_untraced
from loopgrad.interop.runtime.transfers import moved
from loopgrad.interop.specs import TORCH_DTYPES, Spec
from loopgrad.interop.torch_internals import outside_jit_trace, size_hint
from loopgrad.ops.pieces.dtypes import common_dtype

_T = TypeVar("_T")


def checked(check: Callable[..., _T], *args: Any, **kwargs: Any) -> _T:
    """Call a kernel's check, with each tensor's present shape and its dtype."""
    with outside_jit_trace():
        return check(*map(_outline, args), **{name: _outline(x) for name, x in kwargs.items()})


def _outline(x: Any) -> Any:
    return Spec(tuple(map(size_hint, x.shape)), x.dtype).aval() if isinstance(x, Tensor) else x


def promoted(**optional: Tensor | None) -> tuple[torch.dtype, list[Any]]:
    """The result's dtype, and the tensors in the dtype for its sums."""
    dtype = TORCH_DTYPES[checked(common_dtype, **optional)]
    return dtype, [None if x is None else widen(cast(x, dtype)) for x in optional.values()]


def widen(x: Tensor) -> Tensor:
    """A long sum in 16 bits stops growing."""
    return x.float() if x.dtype.itemsize < 4 else x


def widen_floats(x: Tensor) -> Tensor:
    """For an op that only moves values, and whose backward adds them up."""
    return widen(x) if x.is_floating_point() else x


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, which would leave a check in an exported graph even where it does nothing."""
    return x if x.dtype == dtype else x.to(dtype)


def add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    """Add a bias that starts at axis 1."""
    return y if bias is None else y + bias[..., *(None,) * (y.ndim - 1 - bias.ndim)]


def constant(table: np.ndarray, like: Tensor) -> Tensor:
    """Indices as int64, or weights in the dtype of `like`, on its device."""
    dtype = torch.int64 if table.dtype.kind in "iu" else like.dtype
    with outside_jit_trace():
        first = "cpu" if like.is_cuda and is_untraced(like) else like.device
        return moved(
            torch.tensor(np.ascontiguousarray(table), dtype=dtype, device=first), like.device
        )


def planes(x: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """(batch, channels, pixels), for a table that is made for these sizes.

    An exported graph then refuses any others.
    """
    return x.reshape(*x.shape[:2], *sizes).reshape(*x.shape[:2], math.prod(sizes))


def take(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """`x.index_select(axis, index)`, whose backward Inductor (torch 2.13) can miscompile."""
    shape = [*x.shape]
    shape[axis] = index.shape[0]
    return x.gather(axis, index[:, *(None,) * (x.ndim - 1 - axis % x.ndim)].expand(shape))


def copied(x: Tensor) -> Tensor:
    """Unlike `contiguous`, this never shares memory with `x`."""
    return x.clone(memory_format=torch.contiguous_format)
