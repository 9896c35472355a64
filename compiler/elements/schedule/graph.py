"""From a log to a dataflow graph: one batch for each op of each source site, without dead lanes.

A unit is one lane of one event, and so one call that the eager loop would have made.
"""

import graphlib
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import csgraph, csr_array

from loopgrad.compiler.elements.ir.ids import CUT, FIRST, spread, without_broadcasts
from loopgrad.compiler.elements.ir.log import Event, Kind, Log
from loopgrad.compiler.errors import Site


class Op(NamedTuple):
    """What the events of one batch have in common."""

    kind: Kind
    detail: Any
    site: Site | None
    dtype: torch.dtype
    shapes: tuple[tuple[int, ...], ...] = ()  # of a block op's operands


class Rows(NamedTuple):
    """Values of one op, with a row for each unit or, where shapes differ, for each element.

    A reduction that has `counts` has that many terms for each element, all in one flat operand.
    """

    units: np.ndarray
    ids: np.ndarray
    operands: list[np.ndarray]
    counts: np.ndarray | None = None

    def select(self, rows: np.ndarray) -> "Rows":
        """The rows where a mask is set."""
        if self.counts is not None:
            terms = self.operands[0][np.repeat(rows, self.counts)]
            return Rows(self.units[rows], self.ids[rows], [terms], self.counts[rows])
        return Rows(self.units[rows], self.ids[rows], [_rows_of(x, rows) for x in self.operands])


@dataclass
class Graph:
    """`links` has a column for each unit that another reads: the reader, then the one read."""

    batches: dict[Op, list[Rows]]  # one for each shape
    constants: dict[Op, torch.Tensor]
    outputs: list[np.ndarray]
    links: np.ndarray
    op_of_unit: np.ndarray  # a position in `batches`
    unit_of: np.ndarray  # by id
    resolve: Callable[[np.ndarray], np.ndarray]
    size: int

    def edges(self) -> np.ndarray:
        """As `links`, between positions in `batches`. One past the last stands for zero."""
        count = len(self.batches) + 1
        readers, read = self.op_of_unit[self.links]
        return np.stack(np.divmod(np.flatnonzero(np.bincount(readers * count + read)), count))

    def links_of(self, units: np.ndarray, table: np.ndarray) -> np.ndarray:
        return _links(units, table, self.unit_of)

    def components(self, rank: Callable[[Op], int]) -> list[tuple[list[Op], bool]]:
        """Ops that depend on each other, in an order that can run, and whether they are a cycle."""
        ops = list(self.batches)
        edges = self.edges()
        reads = _matrix(edges[0], edges[1], len(ops) + 1)
        _, labels = csgraph.connected_components(reads, connection="strong")
        members = defaultdict(list)
        for i in sorted(range(len(ops)), key=lambda i: rank(ops[i])):
            members[labels[i]].append(ops[i])
        needs: dict[int, set[int]] = {label: set() for label in members}
        for reader, source in zip(*(labels[end] for end in edges), strict=True):
            needs[reader].add(source)
        # The order must not depend on the data, or each call would compile again.
        sorter = graphlib.TopologicalSorter(
            {c: (sources - {c}) & set(members) for c, sources in needs.items()}
        )
        sorter.prepare()
        order: list[int] = []
        while ready := sorter.get_ready():
            order += sorted(ready, key=lambda label: rank(members[label][0]))
            sorter.done(*ready)
        return [(members[label], label in needs[label]) for label in order]

    def usage(self) -> tuple[np.ndarray, np.ndarray]:
        """For each id, whether the outputs depend on its value, and whether through a cut."""
        used, used_cut = np.zeros((2, self.size), bool)
        operands = (x for parts in self.batches.values() for rows in parts for x in rows.operands)
        for table in map(without_broadcasts, (*self.outputs, *operands)):
            if table.max(initial=0) >= CUT:
                used_cut[table[table >= CUT] - CUT] = True
                table = table & ~CUT
            used[table] = True
        for op, parts in reversed(self.batches.items()):
            if op.kind is Kind.POINTWISE and op.detail.name == "cast":  # It moves a cut past it.
                for rows in parts:
                    used_cut[rows.operands[0][used_cut[rows.ids]] & ~CUT] = True
        return used, used_cut


def build(log: Log, outputs: Sequence[np.ndarray]) -> Graph:
    """The graph of what these ids depend on."""
    resolve = log.resolver()
    outputs = [resolve(table) for table in outputs]
    lanes = [event.shape[0] if _has_lanes(event) else 1 for event in log.events]
    sizes = np.diff([*log.firsts, log.size]) // np.array(lanes, int)
    starts, count = np.cumsum([1, *lanes]).tolist(), 1 + sum(lanes)
    unit_of = np.repeat(np.arange(count, dtype=np.int32), np.append(FIRST, np.repeat(sizes, lanes)))

    alike: dict[tuple[Op, Any], list[tuple[Event, int]]] = defaultdict(list)
    for event, start in zip(log.events, starts, strict=False):
        if event.kind is not Kind.ALIAS:
            shapes = tuple([x.shape[1:] for x in event.operands])
            detail = None if event.kind is Kind.CONSTANT else event.detail
            block_shapes = shapes if event.kind is Kind.BLOCK else ()
            alike[Op(event.kind, detail, event.site, event.dtype, block_shapes), shapes].append(
                (event, start)
            )

    # Unit 0 is the caller, who reads the outputs.
    is_live = np.zeros(count, bool)
    for table in outputs:
        is_live[_units_in(table, unit_of)] = True
    roots = np.flatnonzero(is_live)
    joined, links = _reachable(alike, np.stack([0 * roots, roots]), unit_of, resolve)
    is_live = reached(links, np.zeros(1, int), count)

    batches, constants = defaultdict(list), {}
    for op, rows in joined:
        live = is_live[rows.units]
        if live.any():
            batches[op].append(rows if live.all() else rows.select(live))
            if op.kind is Kind.CONSTANT:
                kept = [event.detail.flatten() for event, unit in alike[op, ()] if is_live[unit]]
                constants[op] = torch.cat(kept)
    op_of_unit = np.full(count, len(batches))
    for i, parts in enumerate(batches.values()):
        for rows in parts:
            op_of_unit[rows.units] = i
    links = links[:, is_live[links[0]] & (links[0] > 0)]
    return Graph(dict(batches), constants, outputs, links, op_of_unit, unit_of, resolve, log.size)


def reached(links: np.ndarray, roots: np.ndarray, count: int) -> np.ndarray:
    """Which of so many points the `roots` lead to, along links from the first row to the second."""
    is_reached = np.zeros(count + 1, bool)
    is_reached[roots] = True
    roots = np.flatnonzero(is_reached)
    starts, ends = np.append(links[0], np.full(len(roots), count)), np.append(links[1], roots)
    order = csgraph.breadth_first_order(_matrix(starts, ends, count + 1), count, True, False)
    is_reached[order] = True
    return is_reached[:count]


def _has_lanes(event: Event) -> bool:
    return event.kind not in (Kind.CONSTANT, Kind.ALIAS)


def _reachable(
    alike: dict[tuple[Op, Any], list[tuple[Event, int]]],
    roots: np.ndarray,
    unit_of: np.ndarray,
    resolve: Callable[[np.ndarray], np.ndarray],
) -> tuple[list[tuple[Op, Rows]], np.ndarray]:
    """The batches that the roots lead to, and their links. What only steered is never joined."""
    groups = list(alike.items())
    firsts = sorted((unit, i) for i, (_, events) in enumerate(groups) for _, unit in events)
    starts, numbers = np.array([(0, len(groups)), *firsts]).T
    group_of = np.repeat(numbers, np.diff(starts, append=unit_of[-1] + 1))
    joined: dict[int, Rows] = {}
    links = [roots]
    for frontier in links:
        for i in np.flatnonzero(np.bincount(group_of.take(frontier[1]))[: len(groups)]).tolist():
            if i not in joined:
                rows = joined[i] = _joined(groups[i][1], resolve)
                links += [_links(rows.units, x, unit_of) for x in rows.operands]
    return [(groups[i][0][0], joined[i]) for i in sorted(joined)], np.concatenate(links, 1)


def by_common_axes(op: Op, parts: Sequence[Rows]) -> Rows:
    """All of a pointwise op or a reduction, with a row for each position on the axes that differ.

    The other axes then stay strides, so slices of many lengths are read as a few long rows.
    """
    shapes = {p.operands[0].shape[1:] for p in parts}
    if len({len(shape) for shape in shapes}) > 1:
        return by_element(op, parts)
    differs = [len(set(sizes)) > 1 for sizes in zip(*shapes, strict=True)]
    if op.kind is Kind.REDUCE and differs[-1]:
        return by_element(op, parts)
    ragged = [0, *(1 + axis for axis in np.flatnonzero(differs).tolist())]

    def rows(table: np.ndarray) -> np.ndarray:
        moved = np.moveaxis(table, ragged, range(len(ragged)))
        common = moved.shape[len(ragged) :]
        kept = [slice(None if stride else 1) for stride in moved.strides[len(ragged) :]]
        lean = moved[(..., *kept)]
        count = math.prod(moved.shape[: len(ragged)])
        return spread(lean.reshape(count, *lean.shape[len(ragged) :]), (count, *common))

    tables = [[*map(rows, (p.ids, *p.operands))] for p in parts]
    units = [
        np.repeat(p.units, len(flat[0]) // len(p.ids))
        for p, flat in zip(parts, tables, strict=True)
    ]
    ids, *operands = (_stacked(column) for column in zip(*tables, strict=True))
    return Rows(np.concatenate(units), ids, operands)


def by_element(op: Op, parts: Sequence[Rows]) -> Rows:
    """All of a pointwise op or a reduction, with a row for each element."""
    units = np.concatenate([np.repeat(p.units, p.ids.size // len(p.ids)) for p in parts])
    tables = zip(*((p.ids, *p.operands) for p in parts), strict=True)
    ids, *operands = (np.concatenate([x.ravel() for x in column]) for column in tables)
    if op.kind is not Kind.REDUCE:
        return Rows(units, ids, operands)
    counts = [
        np.full(p.ids.size, p.operands[0].shape[-1]) if p.counts is None else p.counts
        for p in parts
    ]
    return Rows(units, ids, operands, np.concatenate(counts))


def _matrix(rows: np.ndarray, columns: np.ndarray, size: int) -> csr_array:
    return csr_array((np.ones(len(rows)), (rows, columns)), (size, size))


def _joined(events: list[tuple[Event, int]], resolve: Callable[..., np.ndarray]) -> Rows:
    if events[0][0].kind is Kind.CONSTANT:
        ids = [event.ids.ravel() for event, _ in events]
        units = np.repeat([unit for _, unit in events], [len(event_ids) for event_ids in ids])
        return Rows(units, np.concatenate(ids), [])
    lanes = np.array([event.shape[0] for event, _ in events])
    within = np.arange(lanes.sum()) - np.repeat(np.cumsum(lanes) - lanes, lanes)
    units = np.repeat([unit for _, unit in events], lanes) + within
    cells = events[0][0].ids[0] - events[0][0].first
    firsts = np.repeat([event.first for event, _ in events], lanes) + within * cells.size
    columns = zip(*(event.operands for event, _ in events), strict=True)
    operands = [resolve(_stacked(column)) for column in columns]
    return Rows(units, np.add.outer(firsts.astype(np.int32), cells), operands)


def _stacked(tables: Sequence[np.ndarray]) -> np.ndarray:
    """One table's rows after another's. What all of them broadcast stays so."""
    first, shape = tables[0], (sum(map(len, tables)), *tables[0].shape[1:])
    if len(tables) == 1:
        return first
    if all((len(x) == 1 or not x.strides[0]) and np.array_equal(x[0], first[0]) for x in tables):
        return spread(first[:1], shape)
    shared = [not any(strides) for strides in zip(*(x.strides[1:] for x in tables), strict=True)]
    if any(shared):
        lean = (slice(None), *(slice(1 if is_shared else None) for is_shared in shared))
        tables = [x[lean] for x in tables]
    return spread(np.concatenate(tables), shape)


def _rows_of(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
    lean, shape = without_broadcasts(table), (int(np.count_nonzero(rows)), *table.shape[1:])
    return spread(lean if len(lean) == 1 else lean[rows], shape)


def _units_in(table: np.ndarray, unit_of: np.ndarray) -> np.ndarray:
    """The unit of each entry, or just one entry if the table reads a single unit."""
    lean = without_broadcasts(table)
    low, high = (lean.min(), lean.max()) if lean.size else (0, 0)
    if high < CUT and unit_of[low] == unit_of[high]:
        return unit_of[low].reshape(1, 1)
    return np.atleast_1d(unit_of.take(lean if high < CUT else lean & ~CUT))


def _links(units: np.ndarray, table: np.ndarray, unit_of: np.ndarray) -> np.ndarray:
    read = _units_in(table, unit_of)
    read = read.reshape(len(read), -1)
    if len(read) < len(units):
        distinct = np.unique(read)
        return np.stack([np.repeat(units, len(distinct)), np.tile(distinct, len(units))])
    is_new = np.ones(read.shape, bool)
    is_new[:, 1:] = read[:, 1:] != read[:, :-1]
    (where,) = np.nonzero(is_new.ravel())
    return np.stack([units[where // read.shape[1]], read.ravel()[where]])
