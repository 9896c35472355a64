"""Run a function until a run is like the ones that will follow, and leave no trace of any."""

import contextlib
import warnings
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from loopgrad.compiler.budget import Budget
from loopgrad.compiler.errors import OUTSIDE, Raises, Stopped, refusal, start_of
from loopgrad.compiler.guards import effects, saves
from loopgrad.compiler.guards.reach import Reach
from loopgrad.compiler.guards.state import Probes, State
from loopgrad.compiler.guards.template import Template, make_template
from loopgrad.compiler.invocation import Invocation
from loopgrad.compiler.ir.graphs import Call, Value, contents, spelled
from loopgrad.compiler.recorded.record.log import Applied, Log
from loopgrad.compiler.recorded.record.numbers import Number, Numbers
from loopgrad.compiler.recorded.record.recorder import Probe, Recorder
from loopgrad.compiler.watching.sandbox import Sandbox
from loopgrad.compiler.watching.watch import Watch
from loopgrad.interop import torch_internals as internals

_MOST_RUNS = 4
# A run of this many calls is not made twice. The check of its plan runs the function again anyway.
_LONG = 2000


@dataclass
class Recording:
    log: Log
    state: State
    positions: list[int]  # in the state, of each of the log's inputs
    template: Template  # of the result, and the changes to objects
    holes: list[tuple[Value, bool]]  # each with whether it needs a gradient
    sizes: tuple[tuple[int, int], ...]  # the holes that are no tensors: each position and number
    numbers: Numbers | None  # of a probe
    changed: dict[int, tuple[Any, ...] | None]
    probes: Probes
    warned: list[warnings.WarningMessage]
    changes_key: bool  # The next call will find its objects in another state.
    overwrites_saves: bool  # Eager backward would raise.


def record(call: Invocation, reach: Reach, budget: Budget, probe: Probe | None = None) -> Recording:
    """Log the ATen calls of a run. It raises `CompileError` or `Raises`, and changes nothing."""
    last: Hashable = None
    for _ in range(_MOST_RUNS):
        known = reach.size
        with warnings.catch_warnings(record=True, action="always") as warned:
            run = _Run(call, Sandbox(call, reach), budget, probe)
        if probe is not None:  # It is compared with other probes anyway.
            if run.watch.is_settled and reach.size == known:
                return run.recording(warned)
            continue
        is_long = run.recorder.log.count >= _LONG
        calls = None if is_long else _digest(run.recorder.log)
        if run.watch.is_settled and (is_long or calls == last):
            return run.recording(warned)
        last = calls
    cause = "it makes other torch calls each time that it is run, for a reason that is not seen"
    raise refusal(cause, start_of(call.fn), "Keep what changes in an argument or an attribute.")


class _Run:
    def __init__(
        self, call: Invocation, sandbox: Sandbox, budget: Budget, probe: Probe | None
    ) -> None:
        self._sandbox, self._start, self.watch = sandbox, sandbox.start, Watch(sandbox)
        self.recorder = Recorder(self.watch, budget, sandbox.state, probe)
        has_gradients, numbers = torch.is_grad_enabled(), self.recorder.numbers
        if probe and numbers:
            call = probe.scheme.call_with(call, lambda x: numbers.argument(x.at(probe.point)))
        try:
            with (
                internals.outside_saved_hooks(),
                torch.inference_mode(False),
                torch.set_grad_enabled(has_gradients),
                contextlib.nullcontext() if has_gradients else _without_cached_casts(),
                self.recorder.recording(),
            ):
                self._result = self.watch.run(call.run)
            self._key_after = sandbox.key_now()
        except Stopped as stopped:
            raise (self.watch.failure or stopped).error from None
        except Exception as error:
            if self.watch.failure is not None:
                raise self.watch.failure.error from None
            raise Raises from error
        finally:
            self._changes, has_drawn = sandbox.undo()
        if self.watch.failure is not None:
            raise self.watch.failure.error
        for cause, is_so in (
            ("it draws from NumPy's random stream", has_drawn),
            (
                "it catches an error of torch's, which other data may not raise",
                self.watch.has_raised,
            ),
        ):
            if is_so:
                raise refusal(cause, self._start, OUTSIDE)

    def recording(self, warned: list[warnings.WarningMessage]) -> Recording:
        recorder, log = self.recorder, self.recorder.log
        state, changes = self._sandbox.as_next_call_finds(self._changes)
        template, found = make_template(
            (self._result, changes), state, self._start, (Tensor, Number)
        )
        tensors = [x for x in found if isinstance(x, Tensor)]
        sizes = [(i, x) for i, x in enumerate(found) if isinstance(x, Number)]
        if any(x.held is not None for _, x in sizes):
            raise refusal("it gives a number that is computed from a size", self._start, OUTSIDE)
        if any(map(vars, tensors)):
            raise refusal("it sets an attribute of a tensor that it gives", self._start, OUTSIDE)
        holes = [(recorder.result(x), x.requires_grad) for x in tensors]
        recorder.finish()
        if any(id(x) not in state.positions for x in log.inputs.values()):
            cause = "it uses a tensor that is found in no argument, attribute or global"
            raise refusal(cause, self._start, "Pass the tensor as an argument.")
        probes = self.watch.all_probes()
        if torch.is_inference_mode_enabled in probes and torch.is_inference_mode_enabled():
            cause = "it asks for inference mode, which has to be off while its calls are recorded"
            raise refusal(cause, self._start, "Use `torch.no_grad()`, or pass the answer in.")
        return Recording(
            log=log,
            state=state,
            positions=[state.positions[id(x)] for x in log.inputs.values()],
            template=template,
            holes=holes,
            sizes=tuple((i, x.value) for i, x in sizes),
            numbers=recorder.numbers,
            changed=effects.keys_of(changes),
            probes=probes,
            warned=warned,
            changes_key=self._key_after != state.key,
            overwrites_saves=saves.backward_would_raise(tensors),
        )


@contextlib.contextmanager
def _without_cached_casts() -> Iterator[None]:
    """To cache a weight's cast, autocast turns gradients on."""
    was_on = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_on)


def _digest(log: Log) -> Hashable:
    """Equal for runs that have made the same calls."""
    names: dict[Value, Hashable] = {value: i for i, value in enumerate(log.strides)}

    def digest(call: Call) -> Hashable:
        if isinstance(call.op, Applied):
            return tuple(map(digest, call.op.forward + call.op.backward))
        return call.op if call.op.is_ordered else (call.op, spelled(call.args, names))

    outcomes = [outcome.key for outcome in log.outcomes]
    return hash((*map(digest, log.calls), *outcomes, *map(contents, log.constants.values())))
