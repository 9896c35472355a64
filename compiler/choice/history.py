"""Look at the autograd graph that a run has left, for what a compiled call must mend or keep."""

import functools
import operator
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from loopgrad.compiler.elements import execute
from loopgrad.compiler.elements.plan import Plan
from loopgrad.compiler.guards import effects, saves
from loopgrad.compiler.guards.state import State
from loopgrad.interop import torch_internals as internals
from loopgrad.interop.bridge.op import is_transformed


class History:
    """It is made before the run. Only one that `is_thorough` can say if anything has changed."""

    def __init__(self, state: State, is_thorough: bool) -> None:
        self._state, self._first_node = state, internals.next_node_number()
        self._without = [p for p, x in enumerate(state.arrays) if not x.requires_grad]
        if is_thorough:
            self._versions, self._contents = self._all_versions(), effects.snapshot(state.objects)

    def mark_kept_buffers(self, plan: Plan | None) -> bool:
        """Note the tensors that got their first history, so that a compiled call can drop it."""
        linked = {write.position: write.linked for write in plan.writes} if plan else {}
        marks = [
            execute.mark_history(self._state.arrays[p], linked.get(p, np.ones((), bool)))
            for p in self._without
        ]
        return any(marks)

    def backward_would_raise(self, result: Any) -> bool:
        """Whether the run has overwritten a tensor that it had saved, as a recurrence may."""
        if is_transformed() or internals.pack_hook() is not None:
            return False
        tensors = (*internals.tree_leaves(result), *self._state.arrays)
        return saves.backward_would_raise(tensors, self._first_node)

    def is_untouched(self) -> bool:
        """Whether the run has left the caller's state as it was, so that it may be run again."""
        objects = self._state.objects
        is_same = self._all_versions() == self._versions
        return is_same and not effects.differences(objects, self._contents, lambda *_: True)

    def _all_versions(self) -> list[int]:
        return [internals.version(x) for x in self._state.arrays if not x.is_inference()]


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
