"""Cut a recurrence into steps, each of which runs every op of the cycle once on many rows."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csgraph, csr_array

from loopgrad.compiler.elements.ir.sorting import group
from loopgrad.compiler.elements.schedule.graph import Graph, Op


def steps_of_units(graph: Graph, ops: list[Op]) -> np.ndarray:
    """The step of each unit. Within a step, an op may read the ops that come before it."""
    positions = {op: i for i, op in enumerate(graph.batches)}
    turn = np.full(len(positions) + 1, -1)
    turn[[positions[op] for op in ops]] = np.arange(len(ops))
    turns = turn[graph.op_of_unit]
    (units,) = np.nonzero(turns >= 0)
    numbers = np.cumsum(turns >= 0) - 1
    readers, read = numbers[graph.links[:, (turns[graph.links] >= 0).all(0)]]
    edges = csr_array((np.ones(len(read), bool), (read, readers)), (len(units),) * 2).tocoo()
    read, readers = edges.coords
    lags = (turns[units[read]] >= turns[units[readers]]).astype(int)
    # SciPy numbers components as its depth-first search finishes them, so readers come first.
    order = -csgraph.connected_components(edges, connection="strong")[1].astype(int)
    assert (order[read] < order[readers]).all()
    everyone = np.arange(len(units))
    earliest = _longest_paths(read, readers, lags, order, everyone, 0 * everyone)
    # A unit that could run long before its readers would widen its step, and be carried far.
    last = np.flatnonzero(np.bincount(read, minlength=len(units)) == 0)
    latest = -_longest_paths(readers, read, lags, -order, last, -earliest[last])
    result = np.zeros(len(turns), int)
    result[units] = group(latest).numbers
    return result


def _longest_paths(
    tails: np.ndarray,
    heads: np.ndarray,
    lengths: np.ndarray,
    order: np.ndarray,
    starts: np.ndarray,
    leads: np.ndarray,
) -> np.ndarray:
    """To each vertex from any of `starts`, which count from `leads`. Edges follow `order`.

    With twice that order as a potential, the negated lengths are positive, as Dijkstra needs.
    """
    source = len(order)
    potential = 2 * (order - order.min()) + leads.max() + 1
    weights = potential[heads] - potential[tails] - lengths, potential[starts] - leads
    ends = np.append(tails, np.full(len(starts), source)), np.append(heads, starts)
    matrix = csr_array((np.concatenate(weights), ends), (source + 1,) * 2, float)
    return potential - csgraph.dijkstra(matrix, indices=source)[:-1].astype(int)


def even_out(steps: Sequence[np.ndarray]) -> list[tuple[np.ndarray, np.ndarray]]:
    """From each op's steps, row by row, to its final steps and the rows' slots in them.

    Every step is padded to the widest, so one that is over twice the average is split.
    """
    length = max(int(op_steps.max()) for op_steps in steps) + 1
    extra, placed = np.zeros(length, int), []
    for op_steps in steps:
        width, counts = -(-2 * len(op_steps) // length), np.bincount(op_steps, minlength=length)
        ranks = np.empty_like(op_steps)
        ranks[np.argsort(op_steps, kind="stable")] = np.arange(len(op_steps))
        part, slots = np.divmod(ranks - (np.cumsum(counts) - counts)[op_steps], width)
        placed.append((extra[op_steps] + part, slots))
        extra += np.maximum(counts - 1, 0) // width
    starts = np.arange(length) + np.cumsum(extra) - extra
    return [
        (starts[op_steps] + part, slots)
        for op_steps, (part, slots) in zip(steps, placed, strict=True)
    ]
