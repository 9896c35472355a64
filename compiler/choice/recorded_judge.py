"""Decide whether a call runs as a recorded plan, and run the plan if so.

A plan finds out only as it runs whether this call's data takes its path. So it runs here, and what
is left for the chooser is to hand over its results.
"""

import collections
import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any

import torch

from loopgrad.compiler.budget import OverBudget
from loopgrad.compiler.choice import candidate, forecast
from loopgrad.compiler.choice.planner import LOCK, Planner
from loopgrad.compiler.choice.recordings import NothingRepeats, Paths, Recordings
from loopgrad.compiler.choice.rehearsal import can_rehearse
from loopgrad.compiler.choice.signature import torch_settings
from loopgrad.compiler.choice.trial import Trial, as_refusal
from loopgrad.compiler.choice.verdict import WAIT, Terms, Verdict, check_runtime
from loopgrad.compiler.errors import CompileError, refusal, start_of
from loopgrad.compiler.guards.overlap import overlap
from loopgrad.compiler.guards.state import State
from loopgrad.compiler.recorded.plan import Plan
from loopgrad.compiler.recorded.primitives import Missed
from loopgrad.compiler.recorded.record.runs import Raises
from loopgrad.compiler.trees import Arguments
from loopgrad.interop.runtime.process import is_forked
from loopgrad.interop.runtime.progress import logger, working_on

_AT_ONCE = 3  # Further recordings wait until the plain runs have taken as long as the last one.
NO_LOOP = "none of its torch calls repeat"


class RecordedJudge:
    """Its verdict is deferred where the plain function is to run this once."""

    def __init__(self, planner: Planner) -> None:
        self._planner, self.recordings = planner, Recordings(planner)
        self._attempts: collections.Counter[Any] = collections.Counter()  # by torch's settings
        self._attempt_seconds = 0.0  # of the last

    def decide(self, call: Arguments, terms: Terms) -> Verdict:
        try:
            return self._decide(call, terms)
        except Raises:
            return Verdict(is_deferred=True)
        except OverBudget as over:
            cause = str(refusal(f"recording it takes {over}", start_of(self._planner.fn), WAIT))
            return Verdict(refusal=cause, is_over_budget=True)
        except NothingRepeats:
            cause = NO_LOOP
        except CompileError as error:
            cause = str(error)
        # The walk itself may be what fails.
        with contextlib.suppress(CompileError), self._faults_as_refusals():
            self.recordings.look_up(call)[1].standing.refusal = cause
        return Verdict(refusal=cause)

    def _decide(self, call: Arguments, terms: Terms) -> Verdict:
        with self._faults_as_refusals():
            state, paths = self.recordings.look_up(call)
        if not can_rehearse(state):
            return Verdict(refusal=NO_LOOP)
        plan, is_new, missed = next(iter(paths.plans), None), False, list[Plan]()
        while True:
            standing = paths.standing
            terms = terms._replace(for_speed=terms.for_speed and not standing.is_pinned)
            if standing.refusal is not None or (terms.for_speed and standing.slower):
                return Verdict(refusal=standing.refusal)
            if plan is None or is_forked():
                check_runtime(state)
            if plan is None:
                if is_new or self._defers(terms):
                    return Verdict(is_deferred=True)
                try:
                    state, paths, plan = self._record(call, terms)
                except (CompileError, NothingRepeats) as error:
                    if not missed:
                        raise
                    # That is of this path alone.
                    return Verdict(refusal=str(error) or None, is_deferred=not str(error))
                is_new = True
            try:
                return self._run(call, state, paths, plan, terms, is_new)
            except Missed as miss:
                if miss.outcome is None:  # Torch raises for this data, or has a rule of its own.
                    return Verdict(is_deferred=True)
                missed.append(plan)
                plan = paths.after(plan, miss.outcome)
                plan = None if plan in missed else plan

    def _run(
        self, call: Arguments, state: State, paths: Paths, plan: Plan, terms: Terms, is_new: bool
    ) -> Verdict:
        """It raises `Missed`."""
        standing = paths.standing
        waits = is_new and terms.for_speed and plan.can_wait and not terms.is_final
        prefers_tracer = terms.is_first_try and plan.is_better_traced(state)
        if waits or prefers_tracer:
            return Verdict(is_deferred=waits, prefers_tracer=prefers_tracer)
        if refused := overlap(state, plan.touched, plan.written, plan.changed):
            return Verdict(refusal=str(refused))
        if (plan not in standing.checked and not is_new) or terms.is_final:
            plan.probe(state)
        if plan not in standing.checked or (terms.for_speed and not standing.is_timed):
            self._try(call, state, paths, plan, terms)
        if terms.for_speed and standing.slower and not standing.is_pinned:
            name = self._planner.name
            logger.info("`%s` is not run as recorded, because %s", name, standing.slower)
            return Verdict()
        finish = functools.partial(plan.finish, state, plan.attempt(state))
        paths.keep(plan)
        return Verdict(True, is_new=is_new, finish=finish)

    @contextlib.contextmanager
    def _faults_as_refusals(self) -> Iterator[None]:
        """Not around a plan's real run, which a checkpoint may stop with an error of its own."""
        try:
            yield
        except (CompileError, Missed, NothingRepeats, Raises):
            raise
        except Exception as error:
            logger.debug("recording `%s` has failed", self._planner.name, exc_info=True)
            raise as_refusal(error, self._planner.fn) from error

    def _defers(self, terms: Terms) -> bool:
        if not terms.for_speed or self._attempts[torch_settings()] < _AT_ONCE:
            return False
        return torch.are_deterministic_algorithms_enabled() or terms.spent < self._attempt_seconds

    def _record(self, call: Arguments, terms: Terms) -> tuple[State, Paths, Plan]:
        start = time.perf_counter()
        try:
            with self._faults_as_refusals():
                return self.recordings.make(call, terms.budget(), terms.for_speed)
        finally:
            self._attempts[torch_settings()] += 1
            self._attempt_seconds = time.perf_counter() - start

    def _try(self, call: Arguments, state: State, paths: Paths, plan: Plan, terms: Terms) -> None:
        """It raises `Missed` if this call's data shows nothing."""
        standing, start = paths.standing, time.perf_counter()
        is_timed = terms.for_speed and not standing.is_timed
        if is_timed and terms.is_final and plan.path:
            standing.slower = "it branches on data, and a checkpoint must take one way each time"
        elif is_timed and torch.are_deterministic_algorithms_enabled():
            standing.slower, is_timed = forecast.recording_is_slower(plan), False
        if terms.for_speed and standing.slower:
            return
        with LOCK, self._faults_as_refusals(), working_on(f"checking `{self._planner.name}`"):
            trial = Trial(self._planner.fn, call, state, candidate.of_recording(plan), False)
            standing.is_pinned |= trial.plain_backward_raises
            if not trial.check():
                raise Missed
            trial.check_feeding(can_feed=True)
            standing.checked.add(plan)
            if is_timed and not standing.is_pinned:
                walk = time.perf_counter()
                self.recordings.look_up(call)
                ours = time.perf_counter() - walk + trial.compiled_seconds()
                plain = trial.plain_seconds(at_least=1.5 * ours)
                standing.set_times(plain if trial.is_plain_whole else None, ours)
        standing.is_timed |= terms.for_speed
        self._attempt_seconds += time.perf_counter() - start
