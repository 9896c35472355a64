"""Find the slices and reshapes in an index that the loops alone decide.

An axis is split into digits wherever a table is affine in those, as `k // 8` and `k % 8` are.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from loopgrad.compiler.vectorised.ir.formulas import Axis, Formula, Table, count, in_order

_MOST_TAPS, _MOST_ENTRIES = 64, 1 << 22


class Digit(NamedTuple):
    """`position // unit % size`, of a position along an axis."""

    axis: Axis
    unit: int
    size: int


class Line(NamedTuple):
    """One dimension's index. Its steps do not overlap, and the longest is first."""

    dim: int
    offset: int
    steps: list[tuple[Digit, int]]
    taps: list[tuple[Digit, int]]  # These would overlap, so each value of theirs gets a slice.


class Lookup(NamedTuple):
    """Some dimensions that one table indexes together, with -1 for a place outside them."""

    dims: list[int]
    table: Table


@dataclass
class Strides:
    lines: list[Line]
    lookups: list[Lookup]
    digits: dict[Axis, list[Digit]]  # of the axes in the lines, the slowest first

    def is_one_to_one(self, axes: Sequence[Axis]) -> bool:
        """Whether no two combinations of these axes have the same cell."""
        stepped = {digit for line in self.lines for digit, _ in line.steps}
        looked_up = {axis for lookup in self.lookups for axis in lookup.table.axes}
        tables = (x.table.values[x.table.values >= 0] for x in self.lookups)
        return all(len(np.unique(x)) == x.size for x in tables) and all(
            a in looked_up or a.size == 1 or (a in self.digits and {*self.digits[a]} <= stepped)
            for a in axes
        )


def strides_of(shape: Sequence[int], index: Sequence[Formula]) -> Strides | None:
    """None if the index comes from data, or would need too large a table."""
    if any(formula.values for formula in index):
        return None
    axes = in_order(*(formula.axes for formula in index))
    odd = {axis for formula in index for x in formula.tables if len(x.axes) > 1 for axis in x.axes}
    split = {axis: _split(axis, index) for axis in axes if axis not in odd}
    odd |= {
        a
        for a, parts in split.items()
        if parts is None or any((n != 0).sum() > 1 for _, n in parts)
    }
    lines, taps = list[Line](), 1
    for dim, formula in enumerate(index):
        if odd.isdisjoint(formula.axes):
            steps = [(x, int(n[dim])) for a in formula.axes for x, n in split[a] or () if n[dim]]
            line = _line(dim, formula.constant, steps)
            if (more := taps * math.prod(digit.size for digit, _ in line.taps)) > _MOST_TAPS:
                odd.update(formula.axes)
            else:
                lines, taps = [*lines, line], more
    groups = _groups(index, odd)
    if any(count(group) > _MOST_ENTRIES for _, group in groups):
        return None
    looked_up = {dim for dims, _ in groups for dim in dims}
    lines = [line for line in lines if line.dim not in looked_up]
    digits = {a: [x for x, _ in split[a] or ()] for line in lines for a in index[line.dim].axes}
    return Strides(lines, [_lookup(shape, index, *group) for group in groups], digits)


def _split(axis: Axis, index: Sequence[Formula]) -> list[tuple[Digit, np.ndarray]] | None:
    """Each digit of an axis, and its stride in each dimension."""
    strides = np.array([formula.strides.get(axis, 0) for formula in index])
    tables = [sum(x.values for x in formula.tables if x.axes == (axis,)) for formula in index]
    if not any(map(np.ndim, tables)):
        return [(Digit(axis, 1, axis.size), strides)] if axis.size > 1 else []
    rows = np.arange(axis.size)[:, None] * strides + np.stack(np.broadcast_arrays(*tables), 1)
    parts, unit = [], 1
    while len(rows) > 1:
        run = np.arange(len(rows))[:, None] * rows[1]
        size = int((rows != run).any(1).argmax()) or len(rows)
        if (
            len(rows) % size
            or (rows.reshape(-1, size, len(index)) != rows[::size, None] + run[:size]).any()
        ):
            return None
        parts.append((Digit(axis, unit, size), rows[1]))
        rows, unit = rows[::size], unit * size
    return parts[::-1]


def _line(dim: int, offset: int, steps: list[tuple[Digit, int]]) -> Line:
    steps, taps = sorted(steps, key=lambda step: -abs(step[1])), list[tuple[Digit, int]]()
    while True:
        reaches = [(digit.size - 1) * abs(stride) for digit, stride in steps]
        first = next((i for i, x in enumerate(steps) if sum(reaches[i + 1 :]) >= abs(x[1])), None)
        if first is None:
            return Line(dim, offset, steps, taps)
        taps.append(min(steps[first:], key=lambda step: step[0].size))
        steps.remove(taps[-1])


def _groups(index: Sequence[Formula], odd: set[Axis]) -> list[tuple[list[int], tuple[Axis, ...]]]:
    """The dimensions that share axes with each other, where one of those axes is odd."""
    groups: list[tuple[list[int], tuple[Axis, ...]]] = []
    for dim, formula in enumerate(index):
        met = [group for group in groups if not {*group[1]}.isdisjoint(formula.axes)]
        dims = sorted([dim, *(other for group in met for other in group[0])])
        groups = [group for group in groups if group not in met]
        groups.append((dims, in_order(formula.axes, *(group[1] for group in met))))
    return [group for group in groups if not odd.isdisjoint(group[1])]


def _lookup(
    shape: Sequence[int], index: Sequence[Formula], dims: list[int], axes: tuple[Axis, ...]
) -> Lookup:
    flat, is_inside = np.zeros([axis.size for axis in axes], np.int64), np.array(True)
    for dim in dims:
        places = index[dim].table().over(axes)
        flat, is_inside = (
            flat * shape[dim] + places,
            is_inside & (places >= 0) & (places < shape[dim]),
        )
    return Lookup(dims, Table(axes, np.where(is_inside, flat, -1)))
