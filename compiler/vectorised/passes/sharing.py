"""How the iterations of a loop share a buffer."""

import enum
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from loopgrad.compiler.vectorised.ir import statements as ir
from loopgrad.compiler.vectorised.ir.formulas import Axis, Formula
from loopgrad.compiler.vectorised.ir.statements import Buffer, Statement

Access = ir.Read | ir.Write


class Sharing(enum.Enum):
    NONE = "each has its own cells, or the order of their writes does not matter"
    OVERWRITTEN = "they only write, and the last write wins"
    RECURRENT = "one may read what an earlier one has written"


def sharings(statements: Sequence[Statement]) -> dict[tuple[Buffer, Axis], Sharing]:
    """For each loop that writes to a buffer from outside it."""
    accesses: dict[tuple[Buffer, Axis], list[Access]] = defaultdict(list)
    for x in statements:
        if isinstance(x, Access):
            for loop in x.loops[len(x.place.buffer.loops) :]:
                accesses[x.place.buffer, loop].append(x)
    homes = {name: x.loops for x in statements for name in x.gives}
    return {
        key: _sharing(group, key[1], homes)
        for key, group in accesses.items()
        if any(isinstance(x, ir.Write) for x in group)
    }


def _sharing(accesses: list[Access], loop: Axis, homes: dict[Any, tuple[Axis, ...]]) -> Sharing:
    outer = accesses[0].loops[: accesses[0].loops.index(loop)]
    parts = {x: [_parts(y, outer, loop, homes) for y in x.place.index] for x in accesses}
    writes = [x for x in accesses if isinstance(x, ir.Write)]
    reads = [x for x in accesses if isinstance(x, ir.Read) and not x.is_ahead]
    if len({x.place.shape for x in accesses}) == 1:
        reads = [x for x in reads if not all(_are_apart(parts[x], parts[y]) for y in writes)]
        if _has_own_cells([*map(parts.__getitem__, reads), *map(parts.__getitem__, writes)], loop):
            return Sharing.NONE
    kinds = {x.kind for x in writes}
    if reads or len(kinds) > 1:
        return Sharing.RECURRENT
    return Sharing.OVERWRITTEN if kinds == {"set"} else Sharing.NONE


class _Parts(NamedTuple):
    """Of one index: what stays the same throughout the loop, and the rest."""

    fixed: Formula
    moving: Formula


def _parts(index: Formula, outer: Sequence[Axis], loop: Axis, homes: dict[Any, Any]) -> _Parts:
    stays = (x for x in index.strides if x in outer or (x in homes and loop not in homes[x]))
    tables = tuple(table for table in index.tables if {*table.axes} <= {*outer})
    fixed = Formula(0, {x: index.strides[x] for x in stays}, tables)
    return _Parts(fixed, index - fixed)


def _are_apart(first: list[_Parts], second: list[_Parts]) -> bool:
    for a, b in zip(first, second, strict=True):
        terms = a.fixed - b.fixed, a.moving, b.moving * -1
        if not any(x.values for x in terms):
            low, high = np.sum([x.span() for x in terms], 0)
            if not low <= 0 <= high:
                return True
    return False


def _has_own_cells(accesses: list[list[_Parts]], loop: Axis) -> bool:
    """Whether some dimension, or several together, tell each iteration from every other."""
    labels = []
    for parts in zip(*accesses, strict=True):
        is_alike = len({x.fixed.key() for x in parts}) == 1
        indices = [x.moving if is_alike else x.moving + x.fixed for x in parts]
        if any(x.values or loop not in x.axes for x in indices):
            continue
        lows, highs, periods = zip(*(_reach(x, loop) for x in indices), strict=True)
        labels.append(_clusters(np.min(lows, 0), np.max(highs, 0)))
        if labels[-1].max() == loop.size - 1:
            return True
        if (period := math.gcd(*periods)) > 1:  # as in `x[i + n * j]`
            phases = np.mod(lows, period)
            labels.append(_clusters(phases.min(0), phases.max(0)))
    return bool(labels) and np.unique(labels, axis=1).shape[1] == loop.size


def _reach(index: Formula, loop: Axis) -> tuple[np.ndarray, np.ndarray, int]:
    """Each iteration's least and greatest index, and what divides the gaps between its indices."""
    own = [table for table in index.tables if loop in table.axes]
    others = {x: n for x, n in index.strides.items() if x is not loop}
    rest = Formula(index.constant, others, tuple(x for x in index.tables if x not in own))
    low, high = (end + index.strides.get(loop, 0) * np.arange(loop.size) for end in rest.span())
    for table in own:
        rows = np.moveaxis(table.values, table.axes.index(loop), 0).reshape(loop.size, -1)
        low, high = low + rows.min(1), high + rows.max(1)
    has_tables = rest.tables or any(len(table.axes) > 1 for table in own)
    return low, high, 1 if has_tables else math.gcd(*others.values())


def _clusters(lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
    """A number for each interval, which it shares with all that it overlaps."""
    order, labels = np.argsort(lows, kind="stable"), np.zeros(len(lows), np.int64)
    labels[order[1:]] = np.cumsum(lows[order[1:]] > np.maximum.accumulate(highs[order])[:-1])
    return labels
