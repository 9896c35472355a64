"""Cut a recurrence into steps, each of which runs every op of the cycle once on many rows."""

from collections.abc import Sequence

import numpy as np

from loopgrad.compiler.graph import Graph, Op


def steps_of_units(graph: Graph, ops: list[Op]) -> np.ndarray:
    """The step of each unit. Within a step, an op may read the ops that come before it."""
    positions = {op: i for i, op in enumerate(graph.batches)}
    turn = np.full(len(positions) + 1, -1)
    turn[[positions[op] for op in ops]] = np.arange(len(ops))
    turns = turn[graph.op_of_unit]
    (units,) = np.nonzero(turns >= 0)
    links = np.searchsorted(units, graph.links[:, (turns[graph.links] >= 0).all(0)])
    read, readers = np.divmod(np.unique(links[1] * len(units) + links[0]), len(units))
    lags = (turns[units[read]] >= turns[units[readers]]).astype(int).tolist()
    edges = list(zip(readers.tolist(), lags, strict=True))
    bounds = np.searchsorted(read, np.arange(len(units) + 1)).tolist()

    waits = np.bincount(readers, minlength=len(units)).tolist()
    order, steps = [unit for unit, count in enumerate(waits) if not count], [0] * len(units)
    for unit in order:
        for reader, lag in edges[bounds[unit] : bounds[unit + 1]]:
            steps[reader] = max(steps[reader], steps[unit] + lag)
            waits[reader] -= 1
            if not waits[reader]:
                order.append(reader)
    assert len(order) == len(units)
    # A unit that could run long before its readers would widen its step, and be carried far.
    for unit in reversed(order):
        if own := edges[bounds[unit] : bounds[unit + 1]]:
            steps[unit] = min([steps[reader] - lag for reader, lag in own])
    result = np.zeros(len(turns), int)
    result[units] = np.unique(steps, return_inverse=True)[1]
    return result


def even_out(steps: Sequence[np.ndarray]) -> list[tuple[np.ndarray, np.ndarray]]:
    """From each op's steps, row by row, to its final steps and the rows' slots in them.

    Every step is padded to the widest, so one that is over twice the average is split.
    """
    length = max(int(own.max()) for own in steps) + 1
    extra, placed = np.zeros(length, int), []
    for own in steps:
        width, counts = -(-2 * len(own) // length), np.bincount(own, minlength=length)
        ranks = np.empty_like(own)
        ranks[np.argsort(own, kind="stable")] = np.arange(len(own))
        part, slots = np.divmod(ranks - (np.cumsum(counts) - counts)[own], width)
        placed.append((extra[own] + part, slots))
        extra += np.maximum(counts - 1, 0) // width
    starts = np.arange(length) + np.cumsum(extra) - extra
    return [(starts[own] + part, slots) for own, (part, slots) in zip(steps, placed, strict=True)]
