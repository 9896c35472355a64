"""Torch's functions that take or give a place from data, each in terms of an index.

A handler gives None for a call that is an ordinary op.
"""

import operator as op
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from loopgrad.compiler.trees import leaves
from loopgrad.compiler.vectorised.ir.formulas import Axis
from loopgrad.compiler.vectorised.values import (
    assignments,
    dispatch,
    indexing,
    ragged,
    selections,
    tensors,
)
from loopgrad.compiler.vectorised.values import symbols as s
from loopgrad.compiler.vectorised.values.arithmetic import compute, product
from loopgrad.compiler.vectorised.values.builder import Builder
from loopgrad.compiler.vectorised.values.tensors import Traced


def _varies(*parts: Any) -> bool:
    return bool(leaves(parts, (Traced, s.Symbol)))


def _along(b: Builder, x: Traced, dim: int, index: Any) -> Any:
    return indexing.get(b, x, (*[slice(None)] * range(len(x.shape))[dim], index))


def _select(b: Builder, x: Traced, /, dim: int, index: Any) -> Any:
    position = indexing.integer(b, index)
    return _along(b, x, dim, position) if _varies(position) else None


def _narrow(b: Builder, x: Traced, /, dim: int, start: Any, length: Any) -> Any:
    start, length = indexing.integer(b, start), indexing.integer(b, length)
    if start is None or length is None or not _varies(start, length):
        return None
    stop = compute(b, op.add, start, length)
    for low, high in ((0, start), (0, length), (stop, x.lengths[dim])):  # A slice would not raise.
        s.require(b, compute(b, op.le, low, high))
    return _along(b, x, dim, slice(start, stop))


def _roll(b: Builder, x: Traced, /, shifts: Any, dims: Any) -> Any:
    if not _varies(shifts) or x.is_ragged:
        return None
    for shift, dim in zip(leaves(shifts, object), leaves(dims, object), strict=True):
        by = tensors.new(b, s.value_of(b, indexing.integer(b, shift), torch.int64))

        def rolled(y: Tensor, by: Tensor, dim: int = dim) -> Tensor:
            steps = torch.arange(y.shape[dim], device=y.device)
            return y.index_select(dim, (steps - by) % y.shape[dim])

        x = dispatch.run(b, rolled, (x, by), {}, x.device)
    return x


def _index_add(b: Builder, x: Traced, /, dim: int, index: Traced, source: Traced) -> Any:
    dim = range(len(x.shape))[dim]
    shape = *x.shape[:dim], *index.shape, *x.shape[dim + 1 :]
    if not indexing.is_index(index) or len(index.shape) != 1 or source.shape != shape:
        return None
    if source.storage is x.storage or not b.loops:
        return None
    least = dispatch.run(b, Tensor.amin, [tensors.padded(b, index, 0)], {}, index.device)
    s.require(b, compute(b, op.ge, tensors.number(b, least), 0))
    assignments.put_each(
        b, x, {dim: index}, source, lambda *args: dispatch.run(b, op.iadd, args, {}, x.device)
    )
    return x


def _index_select(b: Builder, x: Traced, /, dim: int, index: Traced) -> Any:
    if (
        not (x.is_ragged or index.is_ragged)
        or len(index.shape) != 1
        or not indexing.is_index(index)
    ):
        return None
    indexing.require_within(b, index, 0, x.lengths[dim])
    return _along(b, x, dim, index)


def _index_fill(b: Builder, x: Traced, /, dim: int, index: Traced, value: Any) -> Any:
    if not index.is_ragged or len(index.shape) != 1 or not s.is_number(value):
        return None
    assignments.put(b, x, (*[slice(None)] * range(len(x.shape))[dim], index), value)
    return x


def _nonzero(b: Builder, x: Traced, /, *, as_tuple: bool = False) -> Any:
    columns = selections.coordinates(b, dispatch.run(b, Tensor.bool, [x], {}, x.device))
    if as_tuple:
        return columns
    padded = [tensors.padded(b, column, 0) for column in columns]
    rows = dispatch.run(b, torch.stack, (padded, 1), {}, x.device)
    return tensors.with_lengths(b, rows, (*columns[0].place.axes, Axis(len(columns))))


def _unique(b: Builder, x: Traced, /, sorted: bool = True) -> Any:
    if x.dtype.is_floating_point or x.dtype is torch.bool or sorted is not True:
        return None

    def with_firsts(y: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
        ordered = y.flatten().sort(stable=True).values
        steps = torch.arange(len(ordered), device=y.device)
        return ordered, ((steps == 0) | (ordered != ordered.roll(1))) & (steps < count)

    whole = tensors.filled(b, x, torch.iinfo(x.dtype).max)
    args = whole, ragged.as_tensor(b, product(b, x.lengths), x.device)
    found = indexing.get(b, *dispatch.run(b, with_firsts, args, {}, x.device))
    if found.place.axes[0].lead is None:
        b.distinct.add(tensors.contents(b, found))
    return found


def _masked_select(b: Builder, x: Traced, /, mask: Traced) -> Any:
    parts = ragged.matched(b, [x, mask])
    return indexing.get(b, *dispatch.run(b, torch.broadcast_tensors, parts, {}, x.device))


HANDLERS: dict[str, Callable[..., Any]] = {
    "select": _select,
    "narrow": _narrow,
    "roll": _roll,
    "index_add_": _index_add,
    "index_select": _index_select,
    "index_fill_": _index_fill,
    "nonzero": _nonzero,
    "where": lambda b, x, /: _nonzero(b, x, as_tuple=True),
    "unique": _unique,
    "masked_select": _masked_select,
}
