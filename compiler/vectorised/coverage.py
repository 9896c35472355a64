"""Which cells of a buffer a program writes to, and of which it uses what they held before."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from loopgrad.compiler.runtime.writes import EVERYWHERE
from loopgrad.compiler.vectorised.ir import statements as ir
from loopgrad.compiler.vectorised.ir.formulas import Formula, Table, count, in_order
from loopgrad.compiler.vectorised.ir.statements import Buffer, Program
from loopgrad.compiler.vectorised.passes import flow
from loopgrad.compiler.vectorised.passes.winners import times_of
from loopgrad.interop.specs import dense_strides

_MOST_CELLS = 1 << 24
_NEVER = np.iinfo(np.int64).max


class Coverage(NamedTuple):
    """Each is a mask that may have more cells than it needs."""

    kept: np.ndarray  # Their first values are read.
    written: np.ndarray


def coverage(program: Program, buffer: Buffer) -> Coverage:
    statements, makers = program.statements, flow.makers(program.statements)
    accesses = [
        x for x in statements if isinstance(x, ir.Read | ir.Write) and x.place.buffer is buffer
    ]
    made, size = makers[buffer], math.prod(buffer.shape)
    is_bypassed = any(y in x.uses for x in statements if x is not made for y in made.uses)
    times = times_of(accesses, len(buffer.loops), {a for x in accesses for a in x.loops})[0]
    first_read, first_set, written = (
        np.full(size, _NEVER),
        np.full(size, _NEVER),
        np.zeros(size, bool),
    )
    for x, time in times.items():
        mask = _fixed(x.mask, makers) if isinstance(x, ir.Write) else []
        if (found := _cells(x.place, time, mask or [])) is None:
            return Coverage(EVERYWHERE, EVERYWHERE)
        if isinstance(x, ir.Write):
            written[found[0]] = True
        if mask is not None:
            np.minimum.at(first_set if isinstance(x, ir.Write) else first_read, *found)
    kept = (first_read < first_set).reshape(buffer.shape)
    return Coverage(EVERYWHERE if is_bypassed else kept, written.reshape(buffer.shape))


def _fixed(mask: Any, makers: dict[Any, ir.Statement]) -> list[Table] | None:
    """A mask as conditions that the loops alone decide, if it is such."""
    if mask is None:
        return []
    maker = makers[mask]
    if isinstance(maker, ir.Known) and not mask.shape:
        return [Table(maker.axes, maker.values)]
    if isinstance(maker, ir.Apply) and maker.call.op.name == "logical_and":
        left, right = (_fixed(x, makers) for x in maker.operands)
        return None if left is None or right is None else left + right
    return None


def _cells(
    place: ir.Place, time: Formula, mask: Sequence[Table]
) -> tuple[np.ndarray, np.ndarray] | None:
    """Each flat cell that is reached and when, or None if that is not known."""
    steps = zip(place.index, dense_strides(place.shape), strict=True)
    flat = sum((index * step for index, step in steps), Formula())
    axes = in_order(flat.axes, time.axes, *(x.axes for x in mask))
    if flat.values or count(axes) > _MOST_CELLS:
        return None
    cells, times = np.broadcast_arrays(flat.table().over(axes), time.table().over(axes))
    is_real = (cells >= 0) & (cells < math.prod(place.shape))
    for condition in mask:
        is_real = is_real & condition.over(axes)
    cells, times, is_real = np.broadcast_arrays(cells, times, is_real)
    return cells[is_real], times[is_real]
