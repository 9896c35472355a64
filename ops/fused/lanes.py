"""Find the axes along which a scan's values never mix.

Each position along those axes is a *lane*, which can take all its steps without waiting for any
other. A CPU gives each thread a tile of lanes, and a GPU gives each lane a thread or a block.
"""

import statistics
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import coo_array, csgraph

from loopgrad.ops.fused import expressions as e
from loopgrad.ops.fused import nests
from loopgrad.ops.fused.expressions import Buffer
from loopgrad.ops.fused.nests import Nest, Statement

_MIXED = "mixed"

# Every lane repeats the work that has no lanes. That may come to this many times the rest, and to
# this many more operations in each step.
_MOST_REPEATED, _FREELY_REPEATED = 8, 4096
_STEPS = 1 << 20  # Only the steps count, and not what comes before and after them.

Member = tuple[Any, int]  # a nest and one of its axes, or a buffer and one of its dimensions


def with_lanes(body: Sequence[Statement]) -> tuple[list[Statement], tuple[int, ...]]:
    """The statements with their axes and buffers marked, and the size of each axis of lanes."""
    runs = dict(nests.nests_in(body, _STEPS))
    groups = [x for x in _zipped(_unmixed([*runs])) if _is_worthwhile(x, runs)]
    groups.sort(key=lambda group: statistics.mean(position for _, position in group))
    lane_of = {member: lane for lane, group in enumerate(groups) for member in group}
    buffers: dict[Buffer, Buffer] = {}

    def marked_buffer(x: Buffer) -> Buffer:
        if x not in buffers:
            lanes = tuple(lane_of.get((x, dim)) for dim in range(len(x.shape)))
            buffers[x] = replace(x, lanes=lanes) if x.is_local else x
        return buffers[x]

    def marked(nest: Nest) -> Nest:
        axes = {a: [a._replace(lane=lane_of.get((nest, a.position)))] for a in nest.axes}
        return nests.moved(nests.with_axes(nest, {**axes}), lambda x, i: (marked_buffer(x), i))

    return nests.mapped(body, marked), tuple(_size(group[0]) for group in groups)


def _size(member: Member) -> int:
    owner, position = member
    return owner.axes[position].size if isinstance(owner, Nest) else owner.shape[position]


def _unmixed(every: Sequence[Nest]) -> list[list[Member]]:
    """An axis is joined to each dimension that it alone indexes. Any other index mixes."""
    numbers: dict[Any, int] = {_MIXED: 0}
    edges = [(0, 0)]

    def join(a: Hashable, b: Hashable) -> None:
        edges.append((numbers.setdefault(a, len(numbers)), numbers.setdefault(b, len(numbers))))

    for nest in every:
        for axis in nest.axes:
            join((nest, axis.position), _MIXED if axis in nest.inner else (nest, axis.position))
        for buffer, index in nest.accesses:
            for dim, i in enumerate(index if buffer.is_local else ()):
                is_own = i.op == "axis" and i.value.size == buffer.shape[dim]
                join((buffer, dim), (nest, i.value.position) if is_own else _MIXED)
        for store in nest.stores:
            for axis in nest.axes if store.buffer.is_local else ():
                pairs = zip(store.place, store.buffer.shape, strict=True)
                if (e.along(axis), axis.size) not in pairs:
                    join((nest, axis.position), _MIXED)
    graph = coo_array((np.ones(len(edges)), tuple(np.transpose(edges))), (len(numbers),) * 2)
    labels = csgraph.connected_components(graph, directed=False)[1].tolist()
    groups: dict[int, list[Member]] = defaultdict(list)
    for member, label in zip(numbers, labels, strict=True):
        if label != labels[0]:
            groups[label].append(member)
    return [x for x in groups.values() if len({owner for owner, _ in x}) == len(x)]


def _zipped(groups: list[list[Member]]) -> list[list[Member]]:
    """Groups of one size that never meet can be one axis of lanes."""
    joined: list[list[Member]] = []
    for group in sorted(groups, key=len, reverse=True):
        owners = {owner for owner, _ in group}
        for other in joined:
            if _size(other[0]) == _size(group[0]) and owners.isdisjoint(x for x, _ in other):
                other += group
                break
        else:
            joined.append([*group])
    return joined


def _is_worthwhile(group: list[Member], runs: dict[Nest, int]) -> bool:
    owners = {owner for owner, _ in group}
    work = {x: times * nests.size_of(x.axes) * len(x.nodes) for x, times in runs.items()}
    shared = sum(amount for nest, amount in work.items() if nest not in owners)
    own = sum(work.values()) - shared
    return shared * _size(group[0]) <= _MOST_REPEATED * own + _FREELY_REPEATED * _STEPS
