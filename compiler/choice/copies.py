"""Copies of the caller's tensors, and the mode that hands them to the plain function.

A function reaches its tensors by any road, so they are swapped at each torch call.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from loopgrad.compiler.budget import Budget, OverBudget
from loopgrad.compiler.choice.check import Variation
from loopgrad.compiler.guards.state import State
from loopgrad.compiler.runtime.plan import Plan
from loopgrad.compiler.trees import replace
from loopgrad.interop import torch_internals as internals

_CALLS_BETWEEN_HOOKS = 16
_UNSET = frozenset(("empty", "empty_like", "new_empty"))


class Copies:
    """A copy of each of the caller's tensors, with its strides, made when it is first used."""

    def __init__(
        self, state: State, plan: Plan, with_gradients: bool, variation: Variation | None
    ) -> None:
        self._state, self._with_gradients, self._variation = state, with_gradients, variation
        self._writes, self._stale = [write.position for write in plan.writes], plan.stale(state)
        self._backups = {p: self._original(p).clone() for p in self._writes}
        self.leaves: dict[int, Tensor] = {}  # of those that get a gradient
        self.made: dict[int, Tensor] = {}
        self.originals: dict[int, Tensor] = {}  # by the id of the copy
        for position in plan.touched:
            self._make(position)

    def swap(self, value: Any) -> Any:
        position = self._state.positions.get(id(value))
        if position is None:
            return value
        return self.made[position] if position in self.made else self._make(position)

    def written(self) -> dict[int, Tensor]:
        """Those that the plan writes to, and any other that has changed."""
        others = (p for p in self.made if p not in self._writes and self._variation is None)
        changed = [p for p in others if not _is_same(self.made[p], self._original(p))]
        return {p: self.made[p] for p in sorted((*self._writes, *changed))}

    def restore_originals(self) -> None:
        """`torch.autograd.Variable` gets past the mode, so a write may have reached one."""
        for position, backup in self._backups.items():
            if not _is_same(original := self._original(position), backup):
                original.copy_(backup)
                raise OverBudget

    def _original(self, position: int) -> Tensor:
        return internals.one_sample(self._state.arrays[position]).detach()

    def _make(self, position: int) -> Tensor:
        about, write = self._state.described[position], position in self._writes
        values = self._original(position)
        if self._variation is not None and values.is_floating_point():
            values = self._variation.input(values)

        def copy(x: Tensor) -> Tensor:
            if about.strides is None:
                return x.clone(memory_format=torch.contiguous_format)
            return x.new_empty_strided(about.shape, about.strides).copy_(x)

        wanted = about.differentiable and self._with_gradients and position not in self._stale
        is_only_flagged = about.requires_grad and not about.differentiable  # as under `no_grad`
        with torch.set_grad_enabled(wanted):
            leaf = copy(values).requires_grad_(wanted or is_only_flagged)
            if wanted:
                self.leaves[position] = leaf
            made = self.made[position] = (
                copy(leaf) if write and wanted and not about.is_leaf else leaf
            )
        self.originals[id(made)] = self._state.arrays[position]
        return made


def _is_same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and (a.equal(b) or bool(((a == b) | ((a != a) & (b != b))).all()))


class Swap(TorchFunctionMode):
    """It also stops a run that passes its budget, and leaves hooks that will stop its backward."""

    def __init__(self, copies: Copies, budget: Budget, variation: Variation | None) -> None:
        super().__init__()
        self._doubles, self._budget, self._variation = copies, budget, variation
        self._calls_since_hook = 0
        self.seconds = 0.0  # that the plain function would not have taken

    def apply(self, _kind: type, apply: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """No mode sees the arguments of an `autograd.Function`."""
        with internals.without_torch_function():
            args = [self._doubles.swap(x) for x in args]
        return apply(*args, **kwargs)

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        start = time.perf_counter()
        self._budget.check()
        args, kwargs = replace((args, kwargs or {}), self._doubles.swap)
        self.seconds += time.perf_counter() - start
        result = fn(*args, **kwargs)
        start = time.perf_counter()
        self._calls_since_hook += 1
        if id(result) in self._doubles.originals:
            result = self._doubles.originals[id(result)]
        elif type(result) is Tensor:
            if getattr(fn, "__name__", "") in _UNSET:
                result.detach().zero_()  # as a plan has it
            if self._variation is not None and result.is_floating_point():
                result = self._variation.result(fn.__name__, result)
            is_due = self._calls_since_hook > _CALLS_BETWEEN_HOOKS and torch.is_grad_enabled()
            if is_due and result.grad_fn is not None:
                self._calls_since_hook = 0
                result.grad_fn.register_prehook(functools.partial(_check_budget, self._budget))
        self.seconds += time.perf_counter() - start
        return result


def _check_budget(budget: Budget, _: Any) -> None:
    budget.check()
