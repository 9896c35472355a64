"""From a graph to a program whose size does not grow with the trip counts.

Each value gets a place in its node, and each table of ids becomes a table of places.
"""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from loopgrad.compiler.elements.ir.ids import (
    CUT,
    FIRST,
    MOST_VALUES,
    PAD,
    ZERO,
    spread,
    translate,
    without_broadcasts,
)
from loopgrad.compiler.elements.ir.log import Kind
from loopgrad.compiler.elements.schedule import sums, wavefronts
from loopgrad.compiler.elements.schedule.graph import Graph, Op, Rows, by_common_axes, by_element
from loopgrad.compiler.errors import refusal

MOST_NODES = 1000
# A few large slices of different shapes are each a node: slicing beats gathering them all.
_MOST_APART, _LARGE = 32, 4096
_MOST_UNROLLED = 12


@dataclass
class Sizes:
    """The lengths of a program's axes. Padded ones only grow, so the next call's data fits too."""

    padded: bool
    _room: dict[Hashable, int] = field(default_factory=dict)
    _ranks: dict[Op, int] = field(default_factory=dict)

    def fit(self, key: Hashable, length: int) -> int:
        if not self.padded:
            return length
        if length > self._room.get(key, -1):
            self._room[key] = length + length // (1 if key in self._room else 2) + 2
        return self._room[key]

    def rank(self, op: Op) -> int:
        """The order in which ops were first seen."""
        return self._ranks.setdefault(op, len(self._ranks))


@dataclass(eq=False)
class Node:
    """One batched op. Its values have the places from `first` on. `counts` is as in `Rows`."""

    op: Op
    shape: tuple[int, ...]  # in a recurrence, (steps, slots, ...)
    operands: list[np.ndarray]
    counts: np.ndarray | None = None
    values: torch.Tensor | None = None  # of a constant
    first: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Stage(NamedTuple):
    """One node, or the nodes of a recurrence in the order of a step."""

    nodes: list[Node]
    is_recurrence: bool = False


class Program(NamedTuple):
    """Stages in an order that can run, and tables of the places that make up each output."""

    stages: list[Stage]
    outputs: list[np.ndarray]


def schedule(graph: Graph, sizes: Sizes) -> Program:
    places, stages, first, count = np.arange(graph.size, dtype=np.int32), [], FIRST, 0
    for op in graph.batches:
        sizes.rank(op)
    for laid_out, is_recurrence in _stages(graph, sizes):
        for node, ids in laid_out:
            node.first, first, count = first, first + node.size, count + 1
            is_run = node.op.kind is Kind.INPUT  # Its ids are in a row, and often the most.
            run = slice(ids.flat[0], ids.flat[-1] + 1) if is_run else ids.ravel()
            places[run] = np.arange(node.first, node.first + ids.size, dtype=np.int32)
            _check_limits(node.op, count, first)
        stages.append(Stage([node for node, _ in laid_out], is_recurrence))
    places[PAD] = PAD
    for node in (node for stage in stages for node in stage.nodes):
        node.operands = [translate(table, places) for table in node.operands]
    return Program(stages, [translate(table, places) for table in graph.outputs])


def _check_limits(op: Op, nodes: int, values: int) -> None:
    if nodes > MOST_NODES:
        cause = f"the program needs more than the limit of {MOST_NODES:,} different operations"
        raise refusal(cause, op.site, "Give this line's operands one shape in all iterations.")
    if values > MOST_VALUES:
        cause = f"padded to one length, the operands pass the limit of {MOST_VALUES:,} values"
        raise refusal(cause, op.site, "Call the function on a part of the batch at a time.")


def _stages(graph: Graph, sizes: Sizes) -> Iterator[tuple[list[tuple[Node, np.ndarray]], bool]]:
    """Each stage's nodes, each with the ids of its values, which any padding follows."""
    for ops, is_cycle in graph.components(sizes.rank):
        if not is_cycle:
            for rows in _apart(graph.batches[ops[0]], sizes):
                yield [_node(graph, ops[0], rows, sizes)], False
        elif merged := sums.merge(graph, ops):
            yield [_node(graph, merged[0], [merged[1]], sizes)], False
        else:
            step_of = wavefronts.steps_of_units(graph, ops)
            whole = [_whole(op, graph.batches[op], sizes) for op in ops]
            steps = [step_of[rows.units] for rows in whole]
            fronts = sorted(
                (t, i) for i, op_steps in enumerate(steps) for t in np.unique(op_steps).tolist()
            )
            if len(fronts) > max(_MOST_UNROLLED, 2 * len(ops)):
                yield _recurrence(ops, whole, steps, sizes), True
                continue
            for step, i in fronts:
                yield (
                    [_node(graph, ops[i], [whole[i].select(steps[i] == step)], sizes, step)],
                    False,
                )


def _apart(parts: list[Rows], sizes: Sizes) -> list[list[Rows]]:
    count = sum(len(rows.units) for rows in parts)
    if sizes.padded or len(parts) == 1 or count > _MOST_APART:
        return [parts]
    if sum(rows.operands[0].size for rows in parts) < _LARGE * count:
        return [parts]
    return [[rows.select(rows.units == unit)] for rows in parts for unit in rows.units]


def _whole(op: Op, parts: list[Rows], sizes: Sizes) -> Rows:
    """Which shapes occur may depend on the data, so a padded program does not keep them."""
    if sizes.padded and op.kind in (Kind.POINTWISE, Kind.REDUCE):
        return by_element(op, parts)
    return parts[0] if len(parts) == 1 else by_common_axes(op, parts)


def _node(
    graph: Graph, op: Op, parts: list[Rows], sizes: Sizes, step: int = 0
) -> tuple[Node, np.ndarray]:
    rows, key = _whole(op, parts, sizes), (op, step)
    if op.kind is Kind.INPUT:
        return Node(op, rows.ids.shape, []), rows.ids
    length = sizes.fit(key, len(rows.ids))
    shape = (length, *rows.ids.shape[1:])
    if op.kind is Kind.CONSTANT:
        values = graph.constants[op]
        return Node(
            op, shape, [], values=torch.cat([values, values.new_zeros(length - len(values))])
        ), rows.ids
    is_ragged = rows.counts is not None and (sizes.padded or np.ptp(rows.counts))
    if is_ragged and op.detail.name == "sum":
        assert rows.counts is not None
        (terms,), counts = rows.operands, rows.counts
        if sizes.padded and not terms.all():
            ends = np.searchsorted(nonzero := np.flatnonzero(terms != ZERO), np.cumsum(counts))
            terms, counts = terms.take(nonzero), np.diff(ends, prepend=0)
        terms = _placed(terms, slice(len(terms)), sizes.fit((key, "terms"), len(terms)))
        return Node(op, shape, [terms], counts), rows.ids
    operands = _dense(op, rows, sizes, key)
    if length > len(rows.ids):
        may_share = op.kind is Kind.BLOCK
        operands = [_placed(x, slice(len(x)), length, may_share) for x in operands]
    return Node(op, shape, operands), rows.ids


def _recurrence(
    ops: list[Op], whole: list[Rows], steps: list[np.ndarray], sizes: Sizes
) -> list[tuple[Node, np.ndarray]]:
    placed = wavefronts.even_out(steps)
    length = sizes.fit((ops[0], "steps"), max(int(row_steps.max()) for row_steps, _ in placed) + 1)
    inside, nodes = np.concatenate([rows.ids.ravel() for rows in whole]), []
    for op, rows, (row_steps, slots) in zip(ops, whole, placed, strict=True):
        width = sizes.fit((op, "slots"), int(slots.max()) + 1)
        _check_limits(op, 0, length * width * rows.ids[0].size)
        where, operands = row_steps * width + slots, []
        for table in _dense(op, rows, sizes, op):
            is_shared = not table.strides[0] and not np.isin(table[0] & ~CUT, inside).any()
            if sizes.padded and op.kind is not Kind.BLOCK:
                is_shared = False
            lean = without_broadcasts(_placed(table, where, length * width, is_shared))
            lean = lean[None] if is_shared else lean.reshape(length, width, *lean.shape[1:])
            operands.append(spread(lean, (length, width, *table.shape[1:])))
        shape = (length, width, *rows.ids.shape[1:])
        nodes.append((Node(op, shape, operands), _placed(rows.ids, where, length * width)))
    return nodes


def _dense(op: Op, rows: Rows, sizes: Sizes, key: Hashable) -> list[np.ndarray]:
    """The operands, with a reduction's terms padded to one length."""
    if rows.counts is None:
        return rows.operands
    width = sizes.fit((key, "width"), int(rows.counts.max()))
    _check_limits(op, 0, len(rows.counts) * width)
    terms = np.full((len(rows.counts), width), PAD, np.int32)
    terms[np.arange(width) < rows.counts[:, None]] = rows.operands[0]
    return [terms]


def _placed(
    table: np.ndarray, where: np.ndarray | slice, length: int, may_share: bool = False
) -> np.ndarray:
    """A longer table with these rows in some places, and padding in the others."""
    lean, shape = without_broadcasts(table), (length, *table.shape[1:])
    if may_share and not table.strides[0]:
        return spread(lean, shape)
    longer = np.full((length, *lean.shape[1:]), PAD, np.int32)
    longer[where] = lean
    return spread(longer, shape)
