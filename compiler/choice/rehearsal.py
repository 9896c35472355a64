"""Run the plain function or a plan, forward and backward, and leave no trace of it.

Both ways get copies of the caller's tensors, so no hook fires and no history is made. The plain
function reaches its tensors by any road, so a torch function mode swaps them at each call.
"""

import contextlib
import dataclasses
import functools
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from loopgrad.compiler.budget import Budget, OverBudget
from loopgrad.compiler.choice.candidate import Candidate
from loopgrad.compiler.choice.check import Seen, Variation, flatten
from loopgrad.compiler.guards import effects
from loopgrad.compiler.guards.state import State
from loopgrad.compiler.modes import mode
from loopgrad.compiler.trees import Arguments, replace
from loopgrad.interop import torch_internals as internals
from loopgrad.interop.bridge.op import is_concrete

_CALLS_BETWEEN_HOOKS = 16
_UNSET = frozenset(("empty", "empty_like", "new_empty"))


@dataclasses.dataclass
class Run:
    """One rehearsal. What it did not get to is None."""

    seen: Seen | None = None
    seconds: float = 0
    forward_seconds: float = 0  # of a plain run
    error: Exception | None = None  # from forward
    backward_error: Exception | None = None
    was_stopped: bool = False


def can_rehearse(state: State) -> bool:
    """Whether the call has torch tensors alone, with values."""
    tensors = [x for x in state.arrays if isinstance(x, Tensor)]
    with internals.outside_transforms():
        return len(tensors) == len(state.arrays) and all(
            is_concrete(internals.one_sample(x)) for x in tensors
        )


class Rehearsal:
    """What the rehearsals of one call share."""

    def __init__(
        self,
        fn: Callable[..., Any],
        call: Arguments,
        state: State,
        plan: Candidate,
        with_gradients: bool,
    ) -> None:
        self._fn, self._call, self._state, self._plan = fn, call, state, plan
        self._with_gradients = with_gradients
        self._cotangents: dict[Any, Tensor] = {}

    def plain(
        self, budget: Budget, variation: Variation | None = None, copies: bool = False
    ) -> Run:
        """With `copies`, backward gets the saved tensors as they were when they were saved."""
        state, plan, run = self._state, self._plan, Run()
        saving = torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x)
        with self._backstage(run), self._undone() as changes:
            doubles = _Doubles(state, plan, self._with_gradients, variation)
            swapping = _Swap(doubles, budget, variation)
            try:
                with (
                    saving if copies else contextlib.nullcontext(),
                    internals.intercepting_functions(swapping.apply),
                    self._timed(run),
                    swapping,
                ):
                    result = self._fn(*self._call[0], **self._call[1])
            finally:
                doubles.restore_originals()
            run.forward_seconds = run.seconds = run.seconds - swapping.seconds
            entries = [_entries(state.objects[p], keys) for p, keys in plan.changed.items()]
            run.seen = self._seen(result, entries, doubles)
            self._backward(run, doubles)
        if run.seen is not None and not all(_is_planned(plan, *change) for change in changes):
            run.seen.outline += b"and more"
        return run

    def bare_forward_seconds(self) -> float:
        """The time without the mode, on the caller's own tensors. It must write to none of them."""
        run = Run()
        with self._backstage(run), self._undone(), self._timed(run):
            _result = self._fn(*self._call[0], **self._call[1])  # Freeing it is not timed.
        return run.seconds

    def compiled(self) -> Run:
        plan, run = self._plan, Run()
        with self._backstage(run):
            doubles = _Doubles(self._state, plan, self._with_gradients, None)
            arrays = [doubles.made.get(p, x) for p, x in enumerate(self._state.arrays)]
            state = dataclasses.replace(self._state, arrays=arrays)
            with self._timed(run):
                result, changes = plan.run(state)
            entries = [list(new.values()) if isinstance(new, dict) else new for _, new in changes]
            run.seen = self._seen(result, entries, doubles)
            self._backward(run, doubles)
        return run

    def _seen(self, result: Any, entries: list[Any], doubles: "_Doubles") -> Seen | None:
        streams = [generator.get_state().numpy().tobytes() for generator in self._plan.generators]
        return flatten((result, entries, streams), doubles.written(), doubles.swap, self._state)

    @contextlib.contextmanager
    def _undone(self) -> Iterator[list[effects.Change]]:
        """Run as plain Python, and undo its changes to objects. They are in the list afterwards."""
        objects, changes = self._state.objects, []  # type: ignore[var-annotated]
        is_alone, before = effects.is_alone(), effects.snapshot(objects)

        def is_ours(position: int, key: Any) -> bool:
            keys = self._plan.changed.get(position, ())
            return is_alone or keys is None or key in keys

        try:
            with mode("plain"):
                yield changes
        finally:
            changes += effects.undo(objects, before, is_ours)

    @contextlib.contextmanager
    def _backstage(self, run: Run) -> Iterator[None]:
        streams = {generator: generator.get_state() for generator in self._plan.generators}
        with (
            internals.outside_transforms(),
            internals.outside_saved_hooks(),
            torch.set_grad_enabled(torch.is_grad_enabled()),
            warnings.catch_warnings(action="ignore"),
        ):
            try:
                yield
            except (OverBudget, torch.OutOfMemoryError):
                run.was_stopped = True
            except Exception as error:
                if run.seen is None:
                    run.error = error
                else:
                    run.backward_error = error
            finally:
                for generator, stream in streams.items():
                    generator.set_state(stream)

    @contextlib.contextmanager
    def _timed(self, run: Run) -> Iterator[None]:
        cards = {about.device for about in self._state.described if about.device.type == "cuda"}

        def now() -> float:
            for card in cards:
                torch.cuda.synchronize(card)
            return time.perf_counter()

        start = now()
        try:
            yield
        finally:
            run.seconds += now() - start

    def _backward(self, run: Run, doubles: "_Doubles") -> None:
        if run.seen is None or not self._with_gradients:
            return
        leaves = doubles.leaves
        values = enumerate(run.seen.values)
        live = {i: y for i, y in values if isinstance(y, Tensor) and y.requires_grad}
        cotangents = [self._cotangent(i, y) for i, y in live.items()]
        run.seen.values[:] = [y.detach() if isinstance(y, Tensor) else y for y in run.seen.values]
        gradients: Any = ()
        if live and leaves:
            device = next(iter(live.values())).device.type
            with torch.autocast(device, enabled=False), self._timed(run):
                gradients = torch.autograd.grad(
                    [*live.values()], [*leaves.values()], cotangents, allow_unused=True
                )
        run.seen.gradients = {
            p: g for p, g in zip(leaves, gradients, strict=False) if g is not None
        }

    def _cotangent(self, index: int, like: Tensor) -> Tensor:
        if (key := (index, like.shape)) not in self._cotangents:
            source = torch.Generator().manual_seed(index)
            drawn = torch.rand(like.shape, generator=source, dtype=torch.float32, device="cpu")
            self._cotangents[key] = drawn.sub_(0.4)
        return self._cotangents[key].to(like.device, like.dtype)


def _entries(holder: Any, keys: tuple[Any, ...] | None) -> list[Any]:
    now = effects.contents(holder)
    if keys is not None:
        return [now.get(key, effects.Missing) for key in keys]
    return list(now.items()) if isinstance(now, dict) else now


def _is_planned(plan: Candidate, position: int, new: Any) -> bool:
    if position not in plan.changed:
        return False
    keys = plan.changed[position]
    return keys is None or (isinstance(new, dict) and set(new) <= set(keys))


class _Doubles:
    """A copy of each of the caller's tensors, with its strides, made when it is first used."""

    def __init__(
        self, state: State, plan: Candidate, with_gradients: bool, variation: Variation | None
    ) -> None:
        self._state, self._with_gradients, self._variation = state, with_gradients, variation
        self._writes, self._stale = plan.written, plan.stale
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
        with torch.set_grad_enabled(wanted):
            leaf = copy(values).requires_grad_(wanted)
            if wanted:
                self.leaves[position] = leaf
            double = self.made[position] = (
                copy(leaf) if write and wanted and not about.is_leaf else leaf
            )
        self.originals[id(double)] = self._state.arrays[position]
        return double


def _is_same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and (a.equal(b) or bool(((a == b) | ((a != a) & (b != b))).all()))


class _Swap(TorchFunctionMode):
    """It also stops a run that passes its budget, and leaves hooks that will stop its backward."""

    def __init__(self, doubles: _Doubles, budget: Budget, variation: Variation | None) -> None:
        super().__init__()
        self._doubles, self._budget, self._variation = doubles, budget, variation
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
