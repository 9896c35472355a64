"""Find the ops of which a backward pass may need some units and not others.

Eager torch never visits a call whose result was skipped by a branch, detached, only compared, or
left unused by the caller. A batched op gives such a unit a cotangent of zero instead, and zero
times an infinite slope is NaN. `sparing` guards against that, in the ops that are found here.
"""

from collections.abc import Collection, Sequence

import numpy as np
import torch

from loopgrad.compiler.elements.ir.ids import CUT, ZERO, without_broadcasts
from loopgrad.compiler.elements.ir.log import BRANCH, Kind, Rule
from loopgrad.compiler.elements.ir.rules import HAS_FINITE_SLOPES
from loopgrad.compiler.elements.schedule.graph import Graph, Op, reached

_MOST_OUTPUTS = 8  # Past this, any unit is taken to be left out by some output.


def partly_reached(
    graph: Graph, dtypes: Sequence[torch.dtype], differentiable: Collection[int]
) -> set[Op]:
    """`dtypes` are the outputs', and `differentiable` has the positions of such inputs."""
    ops = list(graph.batches)
    outputs = [x for x, dtype in zip(graph.outputs, dtypes, strict=True) if dtype.is_floating_point]
    is_float = np.array([*(op.dtype.is_floating_point for op in ops), False])
    is_branch = np.array([*(_rule_name(op) == BRANCH for op in ops), False])
    are_steep = [*map(is_steep, ops)]
    if not differentiable or not any(are_steep):
        return set()

    edges = graph.edges()
    edges = edges[:, is_float[edges[0]] & is_float[edges[1]]]
    inputs = [
        i for i, op in enumerate(ops) if op.kind is Kind.INPUT and op.detail in differentiable
    ]
    at_risk = reached(edges[::-1], np.array(inputs, int), len(is_float)) & [*are_steep, False]
    cutting = [op for op in ops if any(_has_cut(x) for p in graph.batches[op] for x in p.operands)]
    is_sure = is_float & ~is_branch & [*(op not in cutting for op in ops), False]
    is_uniform = len(outputs) == 1 and is_sure[:-1].all() and not any(map(_has_cut, graph.outputs))
    if not at_risk.any() or (is_uniform and len(graph.outputs) == 1):
        return set()
    if len(outputs) > _MOST_OUTPUTS:
        return {ops[i] for i in np.flatnonzero(at_risk)}

    links = [graph.links[:, is_sure[graph.op_of_unit[graph.links[0]]]]]
    for op in cutting:
        if op.dtype.is_floating_point and _rule_name(op) != BRANCH:
            parts = graph.batches[op]
            links += [graph.links_of(p.units, _uncut(x)) for p in parts for x in p.operands]
    sure_links, is_partial = np.concatenate(links, 1), np.zeros(len(is_float), bool)
    for table in outputs:
        roots = graph.unit_of.take(_uncut(without_broadcasts(table))).ravel()
        is_missed = ~reached(sure_links, roots, len(graph.op_of_unit))
        has_missed = np.bincount(graph.op_of_unit[is_missed], minlength=len(is_float)) > 0
        is_partial |= has_missed & reached(edges, graph.op_of_unit[roots], len(is_float))
    return {ops[i] for i in np.flatnonzero(is_partial & at_risk)}


def is_steep(op: Op) -> bool:
    return isinstance(op.detail, Rule) and op.detail.name not in HAS_FINITE_SLOPES


def sources_of(graph: Graph, differentiable: Collection[int]) -> list[set[int]]:
    """For each output, the positions of the inputs that its gradient may reach."""
    ops, count = list(graph.batches), len(graph.batches) + 1
    is_float = np.array([*(op.dtype.is_floating_point for op in ops), False])
    edges = graph.edges()
    for i, op in enumerate(ops):
        tables = [x for part in graph.batches[op] for x in part.operands]
        if any(map(_has_cut, tables)):
            read = np.concatenate([_ops_in(graph, x) for x in tables])
            edges = edges[:, (edges[0] != i) | np.isin(edges[1], read)]
    edges = edges[:, is_float[edges[0]] & is_float[edges[1]]]
    inputs = {i: op.detail for i, op in enumerate(ops) if op.kind is Kind.INPUT}
    found = (reached(edges, _ops_in(graph, table), count) for table in graph.outputs)
    return [{p for i, p in inputs.items() if each[i] and p in differentiable} for each in found]


def _ops_in(graph: Graph, table: np.ndarray) -> np.ndarray:
    """The ops that a table reads with their gradients."""
    units = graph.unit_of.take(_uncut(without_broadcasts(table))).ravel()
    return np.flatnonzero(np.bincount(graph.op_of_unit[units]))


def _rule_name(op: Op) -> str | None:
    return op.detail.name if isinstance(op.detail, Rule) else None


def _has_cut(table: np.ndarray) -> bool:
    return bool(without_broadcasts(table).max(initial=0) >= CUT)


def _uncut(table: np.ndarray) -> np.ndarray:
    return np.where(table >= CUT, ZERO, table)
