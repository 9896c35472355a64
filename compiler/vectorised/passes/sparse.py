"""Find the masks that hold in few of their many cells, so that only those need be computed.

Such a mask gets a check with a capacity. `lower/picking.py` lists its true cells, and makes each
write under it for that list alone. A mask of `groups.py` needs no list. A sum
under such a mask becomes a write first.
"""

import collections
import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import torch

from loopgrad.compiler.ir.graphs import Value
from loopgrad.compiler.vectorised.ir import statements as ir
from loopgrad.compiler.vectorised.ir.formulas import Axis, Formula, count
from loopgrad.compiler.vectorised.ir.statements import Buffer, Name, Place, Program, Statement
from loopgrad.compiler.vectorised.passes import flow
from loopgrad.compiler.vectorised.passes.groups import groups_in

_FEWEST_VALUES = 1 << 20  # in all iterations. For less, it is not worth a look at the data.
_HEADROOM = 1.5  # A count over a whole batch varies more than a longest length does.
_MOST_SHARE = 0.4  # of a mask's cells. A gather costs more for each than a slice does.


def with_sparse_masks(
    program: Program, capacity_for: Callable[[Hashable], int], distinct: Collection[Value] = ()
) -> Program:
    """`capacity_for` gives the most true cells to allow for, by a mask's place in the source."""
    makers, loops = flow.makers(program.statements), varying(program.statements)
    given = [x.out for x in program.statements if isinstance(x, ir.Given)]
    from_data, seen = flow.downstream(program.statements, given), collections.Counter[Any]()
    checks, new = dict[Value, ir.Check | None](), dict[Statement, Sequence[Statement]]()
    groups, grouped = groups_in(program, loops, distinct), dict[Value, Axis]()
    for x in program.statements:
        statements = _as_write(x, makers, groups) or [x]
        for write in _large_writes(statements):
            mask = write.mask
            if mask is None or mask not in from_data:
                continue
            if parts := [y for y in ir.conjuncts(mask, makers.get) if y in groups]:
                new[x], grouped[parts[-1]] = statements, groups[parts[-1]]
                continue
            if mask not in checks:
                seen[x.site] += 1
                cells = count(loops[mask]) * mask.size
                key = with_sparse_masks, x.site, seen[x.site]
                # With one value for each cell, the mask is as much work as the rest.
                is_heavy = count((*write.loops, *write.place.axes)) > cells
                is_sparse = is_heavy and (most := capacity_for(key)) < _MOST_SHARE * cells
                most = int(min(_HEADROOM * most, _MOST_SHARE * cells)) if is_sparse else 0
                checks[mask] = (
                    ir.Check(mask, x.site, capacity=key, most=most) if is_sparse else None
                )
            new[x] = statements if checks[mask] else [x]
    program = dataclasses.replace(program, checks=[*program.checks, *filter(None, checks.values())])
    return dataclasses.replace(flow.rewritten(program, new), groups=grouped)


def _large_writes(statements: Sequence[Statement]) -> Iterator[ir.Write]:
    for x in statements:
        if isinstance(x, ir.Write) and count((*x.loops, *x.place.axes)) >= _FEWEST_VALUES:
            yield x


def _as_write(
    x: Statement, makers: dict[Any, Statement], groups: Collection[Value]
) -> list[Statement]:
    """`sum(where(mask, y, 0))`, or the count of a group, as a masked addition to zeros."""
    if not (isinstance(x, ir.Apply) and x.call.op.name == "sum" and x.loops):
        return []
    (terms,), (out,) = x.operands, x.call.outs
    choice, first = makers[terms], list[Statement]()
    if terms in groups and out.meta.dtype is torch.int64:
        mask, values = terms, ir.value(torch.int64)
        first.append(ir.Counted(values, Formula(1)))
    elif isinstance(choice, ir.Apply) and choice.call.op.name == "where":
        mask, values, other = choice.call.args
        is_alike = isinstance(values, Value) and values.meta.dtype == out.meta.dtype
        if isinstance(other, Value) or other != 0 or not is_alike or not flow.is_float(out):
            return []
    else:
        return []
    axes, buffer = tuple(map(Axis, terms.shape)), Buffer(out.shape, out.meta.dtype, x.loops)
    kept = [axis for dim, axis in enumerate(axes, -len(axes)) if dim not in x.summed]
    place = Place(buffer, tuple(axis.size for axis in kept), tuple(map(Formula.of, kept)), axes)
    found = *first, ir.Make(buffer, None), ir.Write(place, values, mask, "add")
    return [
        dataclasses.replace(y, loops=x.loops, site=x.site)
        for y in (*found, ir.Read(out, Place.whole(buffer)))
    ]


def varying(statements: Sequence[Statement]) -> dict[Name, set[Axis]]:
    """The loops along which each value may change."""
    found: dict[Name, set[Axis]] = {}
    written = flow.written(statements)
    for x in statements:
        axes = {axis for y in x.uses for axis in found.get(y, x.loops)}
        if isinstance(x, ir.Known):
            axes = {*x.axes}
        elif isinstance(x, ir.Counted):
            axes.update(x.formula.axes)
        elif isinstance(x, ir.Read):
            axes.update(axis for index in x.place.index for axis in index.axes)
        if isinstance(x, ir.Read) and x.place.buffer in written:
            axes.update(x.loops)
        if not isinstance(x, ir.Write):
            found |= dict.fromkeys(x.gives, axes & {*x.loops})
    return found
