"""Lists of tensors that are rows of one buffer, which can be indexed and stacked without a copy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from loopgrad.compiler.ir.graphs import Value
from loopgrad.compiler.vectorised.ir import statements as ir
from loopgrad.compiler.vectorised.ir.formulas import Axis, Formula, sizes
from loopgrad.compiler.vectorised.ir.statements import Buffer, Place, Unfit
from loopgrad.compiler.vectorised.values import dispatch, tensors, views
from loopgrad.compiler.vectorised.values import symbols as s
from loopgrad.compiler.vectorised.values.builder import Builder
from loopgrad.compiler.vectorised.values.tensors import Storage, Traced
from loopgrad.interop.specs import dense_strides


def rows_of(x: Traced) -> list[Traced]:
    """A view for each position along the first dimension."""
    places = (views.select(x.place, 0, Formula(i)) for i in range(x.shape[0]))
    return [x.but(place=place, strides=x.strides[1:]) for place in places]


def stored(b: Builder, x: Traced, values: Value, loops: tuple[Axis, ...]) -> Traced:
    """A new buffer in these loops, with the values of `x` in each iteration of the loops inside.

    A row is a copy, where Python's list would hold the tensor itself.
    """
    axes, own = b.loops[len(loops) :], tuple(map(Axis, x.shape))
    for source in x.storage.family:
        source.is_listed = True
        if not source.written_in.isdisjoint({*b.loops} - {*source.buffer.loops}):
            raise Unfit(*tensors.SHARED)
    buffer = Buffer(sizes((*axes, *own)), x.dtype, loops, is_pythons=True)
    b.prologue.append(ir.Make(buffer, None, loops=loops))
    place = Place(buffer, buffer.shape, tuple(map(Formula.of, (*axes, *own))), own)
    b.add(ir.Write(place, values, None))
    storage = Storage(buffer, None, version=1)
    storage.copy_of([x.storage])
    return Traced(storage, Place.whole(buffer), dense_strides(buffer.shape), x.device, x.kind)


def row_at(items: Sequence[Any], position: Formula) -> Traced | None:
    """The item at a position in range, if the items are evenly spaced views of one buffer."""
    first = items[0]
    if not all(isinstance(x, Traced) and x.storage is first.storage for x in items):
        return None
    if len({(x.place.from_corner().key, x.kind, x.is_cut, x.is_loose) for x in items}) > 1:
        return None
    corners = np.array([[index.constant for index in x.place.index] for x in items], np.int64)
    steps = corners[min(1, len(items) - 1)] - corners[0]
    if first.is_ragged or (corners != corners[0] + np.outer(range(len(items)), steps)).any():
        return None
    index = tuple(x + position * int(n) for x, n in zip(first.place.index, steps, strict=True))
    return first.but(place=Place(first.place.buffer, first.place.shape, index, first.place.axes))


def stacked(b: Builder, items: Sequence[Traced]) -> Traced:
    """`torch.stack(items)`, with the gradients that the items have even under `no_grad`."""
    axis = Axis(len(items))
    if (row := row_at(items, Formula.of(axis))) is not None:
        place = Place(row.place.buffer, row.place.shape, row.place.index, (axis, *row.place.axes))
        return tensors.new(b, tensors.held(b, row.but(place=place)), device=row.device)
    with b.grad_mode(True):
        return dispatch.run(b, torch.stack, [[*items]], {}, items[0].device)


def at(x: Traced, row: Any) -> Traced:
    """The row at a number that may change, and that is known to be in range."""
    return x.but(place=views.select(x.place, 0, s.formula_of(row)), strides=x.strides[1:])
