"""Join a chain of copies into one table, where each iteration of a loop moves its cells alike.

The chain is run for one iteration, on the numbers of the cells that it reads.
"""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
import torch

from loopgrad.compiler.vectorised.ir import statements as ir
from loopgrad.compiler.vectorised.ir.formulas import Axis, Formula, Table
from loopgrad.compiler.vectorised.ir.statements import Buffer, Place, Program, Statement
from loopgrad.compiler.vectorised.ir.strides import strides_of
from loopgrad.compiler.vectorised.lower.machine import Routine
from loopgrad.compiler.vectorised.passes import flow, order
from loopgrad.interop.runtime.devices import jax_device

_MOST_CELLS, _FEWEST_ITERATIONS = 1 << 22, 8  # A float32 can number that many.


def with_joined_moves(program: Program) -> Program:
    for write in [x for x in program.statements if isinstance(x, ir.Write)]:
        loops = write.loops
        if not write.place.buffer.loops and math.prod(a.size for a in loops) >= _FEWEST_ITERATIONS:
            program = _joined(program, write) or program
    return program


def _joined(program: Program, write: ir.Write) -> Program | None:
    loops, value = write.loops, write.value
    inside = [x for x in program.statements if x.loops[: len(loops)] == loops and x is not write]
    # A constant that the loop shares with what comes before it stands outside.
    zeros = [x for x in program.statements if isinstance(x, ir.Known) and not x.loops]
    inside = [*zeros, *inside]
    needed = flow.upstream(inside, [value])
    chain = [x for x in inside if not needed.isdisjoint(x.gives)]
    entries = [x for x in chain if isinstance(x, ir.Read) and not x.place.buffer.loops]
    outer = needed - {y for x in chain for y in x.gives}
    if not entries or outer != {entries[0].place.buffer} or not _has_tables(chain):
        return None
    source = entries[0].place
    dims = [dim for dim, index in enumerate(source.index) if not {*index.axes}.isdisjoint(loops)]
    shape = tuple(1 if dim in dims else n for dim, n in enumerate(source.shape))
    if (
        source.buffer in flow.written(program.statements)
        or max(math.prod(shape), value.size) > _MOST_CELLS
        or value.meta.dtype is not torch.float32
    ):
        return None
    if not all(_is_alike(x, source, dims, loops) for x in chain):
        return None
    cells = _cells_read(chain, value, source, dims, shape, len(loops))
    axes = tuple(map(Axis, value.shape))
    places = np.unravel_index(np.maximum(cells, 0), shape)
    index = tuple(
        formula if dim in dims else _formula(Table(axes, np.where(cells < 0, -1, places[dim])))
        for dim, formula in enumerate(source.index)
    )
    if strides_of(source.shape, index) is None:  # Only a fixed table reads zero outside.
        return None
    read = ir.Read(
        ir.value(torch.float32, value.shape), Place(source.buffer, source.shape, index, axes)
    )
    new = (
        dataclasses.replace(read, loops=loops, site=write.site),
        dataclasses.replace(write, value=read.out),
    )
    return flow.rewritten(program, {write: new})


def _formula(table: Table) -> Formula:
    first = int(table.values.flat[0])
    return Formula(first, {}, (Table(table.axes, table.values - first),))


def _has_tables(chain: list[Statement]) -> bool:
    """Whether it both reads and writes by tables. XLA joins slices and reshapes by itself."""
    places = [x.place for x in chain if isinstance(x, ir.Read | ir.Write)]
    has_write = any(isinstance(x, ir.Write) for x in chain)
    return has_write and any(index.tables for place in places for index in place.index)


def _is_alike(x: Statement, source: Place, dims: list[int], loops: tuple[Axis, ...]) -> bool:
    """Whether a statement only moves cells, and the same ones in each iteration."""
    if any(ir.dtype_of(y) is not torch.float32 for y in x.gives):
        return False
    if isinstance(x, ir.Apply):
        is_padding = x.call.op.name == "constant_pad_nd" and not any(x.call.args[2:])
        return is_padding or x.call.op.name in ir.MOVES
    if isinstance(x, ir.Read | ir.Write):
        place, fixed = x.place, dims if x.place.buffer is source.buffer else []
        if (
            getattr(x, "kind", "set") != "set"
            or place.values
            or (fixed and place.shape != source.shape)
        ):
            return False
        return all(
            index.key() == source.index[dim].key() and {*index.axes} <= {*loops}
            if dim in fixed
            else {*index.axes}.isdisjoint(loops)
            for dim, index in enumerate(place.index)
        )
    return isinstance(x, ir.Make) or (isinstance(x, ir.Known) and not (x.axes or x.values.any()))


def _cells_read(
    chain: list[Statement],
    value: Any,
    source: Place,
    dims: list[int],
    shape: tuple[int, ...],
    depth: int,
) -> np.ndarray:
    """For each element of the value, the cell that it holds, or -1 for a zero."""
    given = ir.value(torch.float32, shape)
    buffers = {source.buffer: Buffer(shape, torch.float32, ())}
    buffers |= {
        x.out: Buffer(x.out.shape, x.out.dtype, x.out.loops[depth:])
        for x in chain
        if isinstance(x, ir.Make)
    }
    statements = [ir.Given(given, 0), ir.Make(buffers[source.buffer], given)]
    for x in chain:
        changes: Any = {"out": buffers[x.out]} if isinstance(x, ir.Make) else {}
        if isinstance(x, ir.Read | ir.Write):
            place = dataclasses.replace(x.place, buffer=buffers[x.place.buffer])
            if x.place.buffer is source.buffer:
                index = tuple(Formula() if dim in dims else y for dim, y in enumerate(place.index))
                place = dataclasses.replace(place, shape=shape, index=index)
            changes = {"place": place}
        statements.append(dataclasses.replace(x, loops=x.loops[depth:], **changes))
    routine = Routine(order.scheduled(statements), [0], [value], [], ())
    numbers = np.arange(1, math.prod(shape) + 1, dtype=np.float32).reshape(shape)
    with jax.core.eval_context(), jax.default_device(jax_device(ir.CPU)):
        return np.asarray(jax.jit(routine)(numbers)[0]).astype(np.int64) - 1
