"""Make one read of a stack of many, whose backward would add a whole tensor for each."""

from typing import Any

import numpy as np

from loopgrad.compiler.vectorised.ir import statements as ir
from loopgrad.compiler.vectorised.ir.formulas import Axis, Table, separated
from loopgrad.compiler.vectorised.ir.statements import Place, Program, Statement
from loopgrad.compiler.vectorised.passes import flow

_FEWEST = 8


def with_stacked_reads(program: Program) -> Program:
    written = flow.written(program.statements)
    reads = (x for x in program.statements if isinstance(x, ir.Read))
    places = {x.out: x.place for x in reads if x.place.buffer not in written}
    new = {x: [read] for x in program.statements if (read := _as_read(x, places))}
    return flow.rewritten(program, new)


def _as_read(x: Statement, places: dict[Any, Place]) -> ir.Read | None:
    if not isinstance(x, ir.Apply) or x.call.op.name != "stack":
        return None
    (parts, *rest), (out,) = x.call.args, x.call.outs
    if len(parts) < _FEWEST or not all(
        y in places and y.meta.dtype == out.meta.dtype for y in parts
    ):
        return None
    first, axis = places[parts[0]], Axis(len(parts))
    if len({places[y].from_corner().key for y in parts}) > 1:
        return None
    corners = np.array([[index.constant for index in places[y].index] for y in parts])
    pairs = zip(first.from_corner().index, corners.T, strict=True)
    index = tuple(formula + separated(Table((axis,), column)) for formula, column in pairs)
    dim = (*rest, 0)[0] % len(out.shape)
    axes = *first.axes[:dim], axis, *first.axes[dim:]
    return ir.Read(out, Place(first.buffer, first.shape, index, axes), loops=x.loops, site=x.site)
