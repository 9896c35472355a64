"""Turn chains of additions into sums, so that `total += term` is no recurrence."""

import numpy as np
import torch

from loopgrad.compiler.elements.ir.ids import CUT, ZERO, without_broadcasts
from loopgrad.compiler.elements.ir.log import Kind, Rule
from loopgrad.compiler.elements.ir.sorting import stable_order
from loopgrad.compiler.elements.schedule.graph import Graph, Op, Rows, by_element


def merge(graph: Graph, ops: list[Op]) -> tuple[Op, Rows] | None:
    """One sum in place of a cycle, if it is all additions and nothing else reads a partial sum."""
    if not all(op.kind is Kind.POINTWISE and op.detail.name == "add" for op in ops):
        return None
    if len({op.dtype for op in ops}) > 1 or ops[0].dtype is torch.bool:
        return None
    parts = [rows for op in ops for rows in graph.batches[op]]
    units, ids, sides, _ = by_element(ops[0], parts)
    terms = np.stack(sides, 1)
    position = np.full(graph.size, -1, np.int32)
    position[ids] = np.arange(ids.size)
    inner = position.take(terms & ~CUT)
    is_link = inner >= 0
    (links,) = np.nonzero(is_link.ravel())
    partial = inner.ravel()[links]

    parent = np.arange(ids.size)
    parent[partial] = links // 2
    is_root = parent == np.arange(ids.size)
    if np.count_nonzero(~is_root) < len(links) or terms.ravel()[links].max(initial=0) >= CUT:
        return None
    is_partial = np.zeros(graph.size, bool)
    is_partial[ids[partial]] = True
    others = (rows for op, batch in graph.batches.items() if op not in ops for rows in batch)
    tables = (*graph.outputs, *(x for rows in others for x in rows.operands))
    if any(is_partial.take(without_broadcasts(x) & ~CUT).any() for x in tables):
        return None

    while not np.array_equal(jumped := parent[parent], parent):
        parent = jumped
    (leaves,) = np.nonzero((~is_link & (terms != ZERO)).ravel())
    sums = parent[leaves // 2]
    ordered = terms.ravel()[leaves[stable_order(sums)]]
    counts = np.bincount(sums, minlength=ids.size)[is_root]
    op = ops[-1]._replace(kind=Kind.REDUCE, detail=Rule("sum", (-1,), ops[0].detail.compute))
    return op, Rows(units[is_root], ids[is_root], [ordered], counts)
