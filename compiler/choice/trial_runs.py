"""Run the plain function or a plan, forward and backward, and leave no trace of it.

Both ways get copies of the caller's tensors, so no hook fires and no history is made.
"""

import contextlib
import dataclasses
import itertools
import time
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from loopgrad.compiler.budget import Budget, OverBudget
from loopgrad.compiler.choice.check import Seen, Variation, flatten
from loopgrad.compiler.choice.copies import Copies, Swap
from loopgrad.compiler.choice.history import feeding
from loopgrad.compiler.guards import effects
from loopgrad.compiler.guards.state import State
from loopgrad.compiler.invocation import Invocation
from loopgrad.compiler.modes import mode
from loopgrad.compiler.runtime.plan import Plan
from loopgrad.interop import torch_internals as internals
from loopgrad.interop.bridge.op import is_concrete


@dataclasses.dataclass
class TrialRun:
    """One trial run. What it did not get to is None."""

    seen: Seen | None = None
    seconds: float = 0
    forward_seconds: float = 0  # of a plain run
    error: Exception | None = None  # from forward
    backward_error: Exception | None = None
    was_stopped: bool = False


def can_try(state: State) -> bool:
    """Whether the call has torch tensors alone, with values."""
    tensors = [x for x in state.arrays if isinstance(x, Tensor)]
    if len(tensors) != len(state.arrays):
        return False
    if all(map(is_concrete, tensors)):
        return True
    with internals.outside_transforms():
        return all(is_concrete(internals.one_sample(x)) for x in tensors)


class TrialRuns:
    """What the trial runs of one call share."""

    def __init__(self, call: Invocation, state: State, plan: Plan, with_gradients: bool) -> None:
        self._call, self._state, self._plan = call, state, plan
        self._with_gradients = with_gradients
        self._cotangents: dict[Any, Tensor] = {}
        self._plain_runs, self._compiled_runs = itertools.count(), itertools.count()

    def plain(
        self, budget: Budget, variation: Variation | None = None, saves_copies: bool = False
    ) -> TrialRun:
        """With `saves_copies`, backward gets the tensors as they were when they were saved."""
        state, plan, run = self._state, self._plan, TrialRun()
        saving = torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x)
        with self._backstage(run), self._undone() as changes:
            copies = Copies(state, plan, self._with_gradients, variation)
            swapping = Swap(copies, budget, variation)
            try:
                with (
                    saving if saves_copies else contextlib.nullcontext(),
                    internals.intercepting_functions(swapping.apply),
                    self._timed(run),
                    swapping,
                ):
                    result = self._call.run()
            finally:
                copies.restore_originals()
            run.forward_seconds = run.seconds = run.seconds - swapping.seconds
            entries = [_entries(state.objects[p], keys) for p, keys in plan.changed.items()]
            run.seen = self._seen(result, entries, copies)
            self._backward(run, copies, next(self._plain_runs) == 0)
        if run.seen is not None and not all(_is_planned(plan, *change) for change in changes):
            run.seen.outline += b"and more"
        return run

    def bare_forward_seconds(self) -> float:
        """The time without the mode, on the caller's own tensors. It must write to none of them."""
        run = TrialRun()
        with self._backstage(run), self._undone(), self._timed(run):
            _result = self._call.run()  # Freeing it is not timed.
        return run.seconds

    def compiled(self) -> TrialRun:
        plan, run = self._plan, TrialRun()
        with self._backstage(run):
            copies = Copies(self._state, plan, self._with_gradients, None)
            arrays = [copies.made.get(p, x) for p, x in enumerate(self._state.arrays)]
            state = dataclasses.replace(self._state, arrays=arrays)
            with self._timed(run):
                result, changes = plan.deliver(state, plan.run(state))
            entries = [list(new.values()) if isinstance(new, dict) else new for _, new in changes]
            run.seen = self._seen(result, entries, copies)
            self._backward(run, copies, next(self._compiled_runs) == 0)
        return run

    def _seen(self, result: Any, entries: list[Any], copies: Copies) -> Seen | None:
        streams = [generator.get_state().numpy().tobytes() for generator in self._plan.generators]
        return flatten((result, entries, streams), copies.written(), copies.swap, self._state)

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
    def _backstage(self, run: TrialRun) -> Iterator[None]:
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
    def _timed(self, run: TrialRun) -> Iterator[None]:
        gpus = {about.device for about in self._state.described if about.device.type == "cuda"}

        def now() -> float:
            for gpu in gpus:
                torch.cuda.synchronize(gpu)
            return time.perf_counter()

        start = now()
        try:
            yield
        finally:
            run.seconds += now() - start

    def _backward(self, run: TrialRun, copies: Copies, is_first: bool) -> None:
        if run.seen is None or not self._with_gradients:
            return
        leaves = copies.leaves
        values = enumerate(run.seen.values)
        live = {i: y for i, y in values if isinstance(y, Tensor) and y.requires_grad}
        if is_first:
            made = {i: y for i, y in live.items() if y.grad_fn and id(y) not in copies.originals}
            run.seen.feeding = feeding(made)
        cotangents = [self._cotangent(i, y) for i, y in live.items()]
        run.seen.values[:] = [y.detach() if isinstance(y, Tensor) else y for y in run.seen.values]
        gradients: Any = ()
        if live and leaves:
            device = next(iter(live.values())).device.type
            # A GPU's own thread would not be in this mode, and would wait for this thread's lock.
            on_this_thread = torch.autograd.set_multithreading_enabled(False)
            with on_this_thread, torch.autocast(device, enabled=False), self._timed(run):
                gradients = internals.gradients_of([*live.values()], [*leaves.values()], cotangents)
        run.seen.gradients = {
            p: g for p, g in zip(leaves, gradients, strict=False) if g is not None
        }

    def _cotangent(self, index: int, like: Tensor) -> Tensor:
        if (key := (index, like.shape)) not in self._cotangents:
            source = torch.Generator(like.device).manual_seed(index)
            drawn = torch.rand(
                like.shape, generator=source, dtype=torch.float32, device=like.device
            )
            self._cotangents[key] = drawn.sub_(0.4)
        return self._cotangents[key].to(like.device, like.dtype)


def _entries(holder: Any, keys: tuple[Any, ...] | None) -> list[Any]:
    now = effects.contents(holder)
    if keys is not None:
        return [now.get(key, effects.Missing) for key in keys]
    return list(now.items()) if isinstance(now, dict) else now


def _is_planned(plan: Plan, position: int, new: Any) -> bool:
    if position not in plan.changed:
        return False
    keys = plan.changed[position]
    return keys is None or (isinstance(new, dict) and set(new) <= set(keys))
