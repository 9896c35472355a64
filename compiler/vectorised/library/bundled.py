"""Stand-ins for the arrays and the lists that come as bundles."""

import operator as op
from typing import Any

import numpy as np
from torch import Tensor

from loopgrad.compiler import bundles
from loopgrad.compiler.bundles import Array, Fields, Listed, Rows
from loopgrad.compiler.vectorised.ir.formulas import Axis
from loopgrad.compiler.vectorised.library.series import Series
from loopgrad.compiler.vectorised.values import indexing, ragged, rows, tensors, views
from loopgrad.compiler.vectorised.values import symbols as s
from loopgrad.compiler.vectorised.values.arithmetic import compute
from loopgrad.compiler.vectorised.values.builder import Builder


def stand_in(b: Builder, x: Any) -> Any:
    """Anything but a bundle is itself. A list that comes of one may not be changed."""
    b.copied_inputs.update(b.state.positions[id(y)] for y in bundles.copies_in(x))
    if type(x) is Array:
        return tensors.lift(b, x.values).but(kind=np.ndarray)
    if type(x) is not Listed:
        return x
    if _is_table(x.column, x.kind):
        return tensors.lift(b, x.column.values).but(kind=list, overlaps=True)  # type: ignore[union-attr]
    first = tensors.lift(b, _first_tensor(x.column))
    return Series(first.lengths[0], lambda i: _item(b, x.column, i), first.shape[0], kind=x.kind)


def _is_table(column: Any, kind: type) -> bool:
    return kind is list and type(column) is Rows and column.kind in (bool, int, float)


def _first_tensor(column: Any) -> Tensor:
    """One that has a row for each item."""
    if type(column) is Fields:
        return _first_tensor(column.columns[0])
    return column.values if type(column) is Rows else column.bounds


def _item(b: Builder, column: Any, i: Any) -> Any:
    if type(column) is Fields:
        parts = [_item(b, x, i) for x in column.columns]
        return column.kind(zip(column.keys, parts, strict=True) if column.kind is dict else parts)
    if type(column) is Rows:
        row = rows.at(tensors.lift(b, column.values), i)
        return (
            row.but(kind=column.kind)
            if column.kind in (Tensor, np.ndarray)
            else tensors.number(b, row)
        )
    bounds = rows.at(tensors.lift(b, column.bounds), i)
    start, stop = (tensors.number(b, indexing.get(b, bounds, k)) for k in (0, 1))
    axis = Axis(column.capacity, length=compute(b, op.sub, stop, start))
    ragged.note_capacity(b, axis.length, axis)
    if column.kind in (list, tuple) and not _is_table(column.joined, column.kind):

        def at(k: Any) -> Any:
            return _item(b, column.joined, compute(b, op.add, start, k))

        return Series(axis.length, at, axis.size, kind=column.kind)
    x = tensors.lift(b, column.joined.values if column.kind is list else column.joined)
    place = views.narrow(x.place, 0, s.formula_of(start), axis, 1)
    return x.but(place=place, kind=column.kind, overlaps=column.kind is list)
