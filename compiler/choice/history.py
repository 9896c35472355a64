"""Look at the autograd graph that a run has left, for what a compiled call must mend or keep."""

import functools
import operator
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from loopgrad.compiler.guards.state import State
from loopgrad.compiler.runtime.plan import Plan
from loopgrad.compiler.runtime.writes import EVERYWHERE, mark_history
from loopgrad.interop import torch_internals as internals


class KeptBuffers:
    """Made before a plain run, to find the tensors that get their first history from it."""

    def __init__(self, state: State, plan: Plan | None) -> None:
        linked = {write.position: write.linked for write in plan.writes} if plan else {}
        tensors = ((p, x) for p, x in enumerate(state.arrays) if isinstance(x, Tensor))
        self._without = [(x, linked.get(p, EVERYWHERE)) for p, x in tensors if not x.requires_grad]

    def mark(self) -> bool:
        """Note each such history, so that a compiled call can drop it. Say if there was any."""
        return sum(mark_history(*pair) for pair in self._without) > 0


def feeding(results: Mapping[int, Tensor]) -> dict[int, int]:
    """For each result, a bit for each other that it is computed from, and is no view of."""
    if len(results) < 2:
        return {}
    bits: dict[Any, int] = defaultdict(int)  # by edge and by base, a bit for each of its results
    for key, y in results.items():
        bits[y.grad_fn, y.output_nr] |= 1 << key
        bits[id(internals.base_of(y))] |= 1 << key
    above: dict[Any, int] = {None: 0}  # by node, the bits of the results that it is computed from
    pending: list[Any] = [y.grad_fn for y in results.values()]
    while pending:
        edges = pending[-1].next_functions
        if missing := [parent for parent, _ in edges if parent not in above]:
            pending += missing
        else:
            parts = (above[edge[0]] | bits.get(edge, 0) for edge in edges)
            above[pending.pop()] = functools.reduce(operator.or_, parts, 0)
    return {key: above[y.grad_fn] & ~bits[id(internals.base_of(y))] for key, y in results.items()}
