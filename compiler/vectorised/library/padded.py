"""Functions that take a slice whose length changes, once its padding is harmless.

A handler gives None for a call that it does not take.
"""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from loopgrad.compiler.trees import leaves
from loopgrad.compiler.vectorised.ir.formulas import Axis, Formula
from loopgrad.compiler.vectorised.ir.statements import Unfit
from loopgrad.compiler.vectorised.values import arithmetic, dispatch, ragged, tensors, views
from loopgrad.compiler.vectorised.values import symbols as s
from loopgrad.compiler.vectorised.values.builder import Builder
from loopgrad.compiler.vectorised.values.tensors import Traced

_Function = Callable[..., Any]


def _with_capacity(x: Traced, dim: int, size: int) -> Traced:
    axis = Axis(size, length=x.place.axes[dim].length)
    return x.but(place=views.resized(x.place, dim, axis))


def _product(b: Builder, fn: _Function, x: Traced, y: Traced) -> Traced:
    if not (0 < len(x.shape) < 3 and 0 < len(y.shape) < 3):
        raise Unfit("a batch of matrices has a length that changes")
    s.require(b, arithmetic.compute(b, operator.eq, x.lengths[-1], y.lengths[0]))
    if x.shape[-1] != y.shape[0]:
        size = min(x.shape[-1], y.shape[0])
        x, y = _with_capacity(x, -1, size), _with_capacity(y, 0, size)
    result = dispatch.run(b, fn, (tensors.padded(b, x, 0), tensors.padded(b, y, 0)), {}, x.device)
    return tensors.with_lengths(b, result, (*x.place.axes[:-1], *y.place.axes[1:]))


def _softmax(b: Builder, fn: _Function, x: Traced, dim: int) -> Traced:
    filled = tensors.padded(b, x, -math.inf, [dim % len(x.shape)])
    return tensors.with_lengths(b, dispatch.run(b, fn, (filled, dim), {}, x.device), x.place.axes)


def _linear(b: Builder, fn: _Function, x: Traced, weight: Traced, bias: Any = None) -> Any:
    is_fixed = not any(y.is_ragged for y in leaves((weight, bias), Traced))
    if x.place.axes[-1].length is not None or len(weight.shape) != 2 or not is_fixed:
        return None
    result = dispatch.run(b, fn, (tensors.padded(b, x, 0), weight, bias), {}, x.device)
    return tensors.with_lengths(b, result, (*x.place.axes[:-1], *result.place.axes[-1:]))


def _norm(
    b: Builder, fn: _Function, x: Traced, p: Any = 2, dim: Any = None, keepdim: bool = False
) -> Any:
    if p not in (1, 2) or not (dim is None or type(dim) is int):
        return None
    result = dispatch.run(b, fn, (tensors.padded(b, x, 0), p, dim, keepdim), {}, x.device)
    dims = range(len(x.shape)) if dim is None else [dim % len(x.shape)]
    return tensors.with_lengths(b, result, ragged.axes_left(x, dims, keepdim))


def _spread(
    b: Builder, fn: _Function, x: Traced, dim: Any = None, unbiased: bool = True,
    keepdim: bool = False, *, correction: Any = None,
) -> Any:  # fmt: skip
    """`var` and `std`."""
    lost = unbiased if correction is None else correction
    is_usual = x.dtype.is_floating_point and type(lost) in (bool, int)
    if not is_usual or not (dim is None or type(dim) is int):
        return None
    dims = [*range(len(x.shape))] if dim is None else [dim % len(x.shape)]
    terms = arithmetic.product(b, [x.lengths[d] for d in dims])
    s.require(b, arithmetic.compute(b, operator.gt, terms, lost))
    ones = tensors.padded(b, dispatch.run(b, torch.ones_like, [x], {}, x.device), 0, dims)

    def spread(values: Tensor, real: Tensor) -> Tensor:
        y = values if values.dtype is torch.float64 else values.float()
        count = real.sum(dims, True, dtype=y.dtype)
        gaps, count = (y - y.sum(dims, True) / count) * real, count - int(lost)
        if fn.__name__ == "var":
            y = gaps.square().sum(dims, True) / count
        else:  # A norm has torch's gradient at zero.
            y = torch.linalg.vector_norm(gaps, 2, dims, True) / count.sqrt()
        return (y if keepdim else y.squeeze(dims)).to(values.dtype)

    result = dispatch.run(b, spread, (tensors.padded(b, x, 0), ones), {}, x.device)
    return tensors.with_lengths(b, result, ragged.axes_left(x, dims, keepdim))


def _cumsum(b: Builder, fn: _Function, x: Traced, dim: int) -> Traced:
    result = dispatch.run(b, fn, (tensors.padded(b, x, 0), dim), {}, x.device)
    return tensors.with_lengths(b, result, x.place.axes)


def _pad(
    b: Builder, fn: _Function, x: Traced, pad: Any, mode: str = "constant", value: Any = None
) -> Any:
    if mode != "constant" or leaves((pad, value), (s.Symbol, Traced)) or min(pad, default=0) < 0:
        return None
    fill = bool(value) if x.dtype is torch.bool else value or 0
    y = dispatch.run(b, fn, (tensors.padded(b, x, fill), pad, mode, value), {}, x.device)
    axes = [
        Axis(
            size,
            length=None
            if old.length is None
            else arithmetic.compute(b, operator.add, old.length, size - old.size),
        )
        for size, old in zip(y.shape, x.place.axes, strict=True)
    ]
    return tensors.with_lengths(b, y, axes)


def _flip(b: Builder, fn: _Function, x: Traced, dims: Any, *more: int) -> Traced:
    result = tensors.padded(b, x, 0)
    dispatch.run(b, fn, (result, dims, *more), {}, x.device)  # It may raise.
    for dim in leaves((dims, more), int):

        def flipped(y: Tensor, length: Tensor, dim: int = dim) -> Tensor:
            steps = torch.arange(1, y.shape[dim] + 1, device=y.device)
            return y.index_select(dim, (length - steps) % y.shape[dim])

        result = dispatch.run(b, flipped, (result, ragged.length_of(b, x, dim)), {}, x.device)
    return tensors.with_lengths(b, result, x.place.axes)


def _loss(
    b: Builder, fn: _Function, x: Traced, target: Traced, *, reduction: str = "mean",
    ignore_index: int = -100,
) -> Any:  # fmt: skip
    """Of classes, where the padding is ignored."""
    is_rows = len(x.shape) == 2 and x.place.axes[1].length is None and len(target.shape) == 1
    if not is_rows or target.dtype is not torch.int64:
        return None
    rows, target = ragged.matched(b, [x.but(place=views.permute(x.place, (1, 0))), target])
    tensors.common_axes(b, target.shape, [rows, target])
    x = rows.but(place=views.permute(rows.place, (1, 0)))
    args = tensors.padded(b, x, 0), tensors.padded(b, target, ignore_index)
    options = {"reduction": reduction, "ignore_index": ignore_index}
    result = dispatch.run(b, fn, args, options, x.device)
    return tensors.with_lengths(b, result, target.place.axes) if result.shape else result


def _without(x: Traced, dims: Iterable[int]) -> Traced:
    """The view that leaves out some dimensions of one."""
    for dim in sorted(dims, reverse=True):
        strides = x.strides[:dim] + x.strides[dim + 1 :]
        x = x.but(place=views.select(x.place, dim, Formula()), strides=strides)
    return x


def _squeeze(b: Builder, fn: _Function, x: Traced, dim: int | None = None) -> Traced:
    dims = range(len(x.shape)) if dim is None else [range(len(x.shape))[dim]]
    for length in (x.lengths[d] for d in dims if x.shape[d] > 1):
        s.require(b, arithmetic.compute(b, operator.ne, length, 1))
    return _without(x, [d for d in dims if x.shape[d] == 1])


def _flatten(b: Builder, fn: _Function, x: Traced, *sizes: Any) -> Any:
    ones = [dim for dim, size in enumerate(x.shape) if size == 1]
    wanted = () if fn.__name__ == "flatten" else (-1,)
    if len(ones) != len(x.shape) - 1 or leaves(sizes, s.Symbol) or sizes != wanted:
        return None
    return _without(x, ones)


def _reshape(b: Builder, fn: _Function, x: Traced, *sizes: Any) -> Any:
    """Where the dimensions from the first padded one on are given their own lengths."""
    wanted = (
        [*sizes[0]][::-1]
        if len(sizes) == 1 and isinstance(sizes[0], tuple | list)
        else [*sizes][::-1]
    )
    first = next(dim for dim, axis in enumerate(x.place.axes) if axis.length is not None)
    kept, lengths = x.place.axes[first:], x.lengths[first:][::-1]
    is_kept = len(wanted) >= len(kept) and all(
        arithmetic.compute(b, operator.eq, *pair) is True
        for pair in zip(wanted, lengths, strict=False)
    )
    if not is_kept or leaves(wanted[len(kept) :], s.Symbol):
        return _flatten(b, fn, x, *sizes)
    whole = x
    for dim, axis in enumerate(kept, first):
        whole = whole.but(place=views.resized(whole.place, dim, Axis(axis.size)))
    y = dispatch.run(
        b, fn, (whole, (*wanted[len(kept) :][::-1], *whole.shape[first:])), {}, x.device
    )
    for dim, axis in enumerate(kept, len(y.shape) - len(kept)):
        y = y.but(place=views.resized(y.place, dim, Axis(axis.size, None, axis.length, axis.lead)))
    return y


HANDLERS: dict[str, _Function] = {
    "matmul": _product,
    "mm": _product,
    "mv": _product,
    "dot": _product,
    "linear": _linear,
    "softmax": _softmax,
    "log_softmax": _softmax,
    "cross_entropy": _loss,
    "nll_loss": _loss,
    "var": _spread,
    "std": _spread,
    "norm": _norm,
    "cumsum": _cumsum,
    "flatten": _flatten,
    "view": _reshape,
    "reshape": _reshape,
    "squeeze": _squeeze,
    "flip": _flip,
    "pad": _pad,
}
