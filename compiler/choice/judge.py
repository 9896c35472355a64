"""Decide whether a call runs as traced: its program must exist, be right, and in "auto" pay."""

import collections
import contextlib
import sys
import time
from typing import Any

import torch

from loopgrad.compiler.budget import Budget, GivesWay, OverBudget
from loopgrad.compiler.choice import candidate, forecast
from loopgrad.compiler.choice.planner import LOCK, Irreversible, Match, Planner
from loopgrad.compiler.choice.rehearsal import can_rehearse
from loopgrad.compiler.choice.signature import torch_settings
from loopgrad.compiler.choice.trial import Trial, as_refusal
from loopgrad.compiler.choice.verdict import WAIT, Terms, Verdict, check_runtime
from loopgrad.compiler.elements import execute
from loopgrad.compiler.elements.admission.catching import site_of
from loopgrad.compiler.elements.plan import Plan
from loopgrad.compiler.errors import CompileError, refusal, start_of
from loopgrad.compiler.guards.state import NewName, State
from loopgrad.compiler.surprises import surprise
from loopgrad.compiler.trees import Arguments
from loopgrad.interop.bridge.op import is_transformed, is_untraced
from loopgrad.interop.runtime.process import is_forked
from loopgrad.interop.runtime.progress import logger, working_on

_AT_ONCE = 2  # Further variants wait until their plain runs have taken as long as a compile.
_FREE_PROGRAMS = 3  # Padded tables settle after a few compiles. Later ones count as tracing does.
_MOST_SEEN = 1024


class Judge:
    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        # Some calls may mean something else when plain, so none may go plain unexamined.
        self.must_watch = False
        self.steps = 0.0  # of the plain function, as far as the last trace saw
        self._has_budget = True
        self._attempts: collections.Counter[Any] = collections.Counter()  # by torch's settings
        self._attempt_seconds = 0.0  # of the last
        self._seen: set[int] = set()  # the hashes of keys that were deferred

    def lift_budget(self) -> None:
        self.must_watch, self._has_budget = True, False

    def decide(self, call: Arguments, terms: Terms) -> Verdict:
        """It raises `CompileError` where the plain function is no way out."""
        while True:
            with LOCK, contextlib.suppress(NewName):
                return self._decide(call, terms)

    def vouches_for(self, call: Arguments, plan: Plan, state: State, outputs: list[Any]) -> bool:
        """Whether a call may use its outputs. Each new kind of NaN or infinity is checked once."""
        if not plan.may_surprise or self._planner.through_numpy or state.has_jax_arrays:
            return True
        inputs = (state.arrays[position] for position in plan.touched)
        found = surprise(outputs, inputs) if all(map(is_untraced, outputs)) else None
        if found is None or _keeps_buffer(plan, state) or not can_rehearse(state):
            return True
        with LOCK:
            if found not in plan.is_right_with:
                tried = candidate.of_elements(plan, state)
                trial = Trial(self._planner.fn, call, state, tried, through_numpy=False)
                try:
                    is_same = trial.plain_backward_raises or (
                        trial.check() and trial.has_same_surprises()
                    )
                    plan.is_right_with[found] = is_same
                except CompileError:
                    plan.is_right_with[found] = False
        return plan.is_right_with[found]

    def _decide(self, call: Arguments, terms: Terms) -> Verdict:
        planner, match = self._planner, None
        may_fall_back = terms.may_fall_back and not planner.through_numpy
        try:
            match = planner.look_up(call)
            if match.variant.standing.refusal is not None:
                return Verdict(refusal=match.variant.standing.refusal)
            return self._weigh(call, match, terms._replace(may_fall_back=may_fall_back))
        except OverBudget as over:
            assert match is not None
            cause = refusal(f"tracing it takes {over}", site_of(over) or start_of(planner.fn), WAIT)
            return Verdict(state=match.state, refusal=str(cause), is_over_budget=True)
        except Exception as error:
            cause = as_refusal(error, planner.fn)
            is_pinned = match is not None and match.variant.standing.is_pinned
            if not may_fall_back or is_pinned or isinstance(error, Irreversible):
                if cause is error:
                    raise
                raise cause from error
            # A transform hides values that the same variant has on its other calls.
            if match is not None and not (match.state.has_jax_arrays or is_transformed()):
                planner.refuse(match.variant, str(cause))
            return Verdict(refusal=str(cause))

    def _weigh(self, call: Arguments, match: Match, terms: Terms) -> Verdict:
        state, variant, plan = match
        standing, is_steady = variant.standing, False
        has_plain_way = terms.may_fall_back and not state.has_jax_arrays and not standing.is_pinned
        is_kept = self.must_watch and any(map(execute.has_our_history, state.arrays))
        terms = terms._replace(for_speed=terms.for_speed and has_plain_way and not is_kept)
        if has_plain_way and (plan is None or is_forked()):
            check_runtime(state)
        if terms.for_speed and standing.slower:
            is_steady = standing.reconsider(state, terms.spent)
            if not is_steady:
                return Verdict(plan=plan, state=state)
        is_new = not (variant.fixed or variant.latest)
        if terms.for_speed and is_new and self._defers(variant.hashed, terms):
            return Verdict(state=state, is_deferred=True)
        if plan is None or self._needs_trial(plan, match, terms):
            start = time.perf_counter()
            try:
                with working_on(f"compiling `{self._planner.name}`"):
                    plan = self._prepare(call, match, terms, is_steady)
            finally:
                if is_new and not isinstance(sys.exception(), NewName | GivesWay):
                    self._attempts[torch_settings()] += 1
                    self._attempt_seconds = time.perf_counter() - start
        if is_kept and any(execute.is_stale(w, state.arrays[w.position]) for w in plan.writes):
            standing.is_pinned = True
        has_plain_way &= not standing.is_pinned
        if has_plain_way and plan.error is not None:
            return Verdict()
        if has_plain_way and terms.for_speed and standing.slower:
            logger.info(
                "`%s` runs as plain Python, because %s", self._planner.name, standing.slower
            )
            return Verdict(plan=plan, state=state)
        standing.count_call()
        return Verdict(True, plan, state, may_fall_back=has_plain_way, is_new=is_new)

    def _defers(self, hashed: int, terms: Terms) -> bool:
        """A variant that never comes again, as one with a counter in it, is never compiled."""
        if self.must_watch or terms.is_final or torch.are_deterministic_algorithms_enabled():
            return False
        if self._attempts[torch_settings()] < _AT_ONCE:
            return False
        if hashed in self._seen:
            return terms.spent < self._attempt_seconds
        if len(self._seen) >= _MOST_SEEN:
            self._seen.clear()
        self._seen.add(hashed)
        return True

    def _needs_trial(self, plan: Plan, match: Match, terms: Terms) -> bool:
        standing = match.variant.standing
        is_untimed = terms.for_speed and not standing.is_timed and not is_transformed()
        return is_untimed or plan.error is not None or plan.program not in standing.checked

    def _prepare(self, call: Arguments, match: Match, terms: Terms, is_steady: bool) -> Plan:
        """Trace the call unless a plan fits it, and try the program unless that has been done."""
        state, variant, plan = match
        standing, seconds = variant.standing, 0.0
        is_charged = terms.for_speed and not is_steady
        if plan is None:
            start, is_retrace = time.perf_counter(), bool(variant.fixed or variant.latest)
            budget = terms.budget() if self._has_budget else Budget()
            budget.may_give_way = terms.is_first_try and not (is_retrace or self.must_watch)
            try:
                with working_on("tracing its loops"):
                    plan = self._planner.make(call, match, budget, not terms.for_speed)
            finally:
                self.steps = budget.steps
            seconds = time.perf_counter() - start
            if is_retrace and is_charged and plan.error is None:
                standing.count_trace(seconds, plan, state)
                if standing.slower:
                    return plan
        if any(w.has_gradient and not state.arrays[w.position].requires_grad for w in plan.writes):
            self.must_watch = True
            standing.is_pinned |= terms.is_final
        if plan.reads_unset:  # Its zeros are kept while it compiles, whatever the clock says.
            standing.is_timed = self.must_watch = True
        if self._needs_trial(plan, match, terms):
            start = time.perf_counter()
            self._try(call, match._replace(plan=plan), terms, seconds if is_charged else 0)
            if standing.programs > _FREE_PROGRAMS and is_charged:
                standing.count_trace(time.perf_counter() - start, plan, state)
        self.must_watch |= standing.is_pinned
        return plan

    def _try(self, call: Arguments, match: Match, terms: Terms, trace_seconds: float) -> None:
        (state, variant, plan), planner = match, self._planner
        assert plan is not None
        standing = variant.standing
        if not can_rehearse(state):
            standing.checked.add(plan.program)
            standing.is_timed = True
            return
        if execute.overlap(plan, state) is not None:
            return
        with working_on("running the plain function to compare"):
            to_beat = 1.5 * trace_seconds * plan.is_steered_by_arguments
            tried = candidate.of_elements(plan, state)
            trial = Trial(planner.fn, call, state, tried, planner.through_numpy, to_beat)
        if plan.error is not None:
            return trial.check_error()
        standing.is_pinned |= trial.plain_backward_raises
        has_plain_way = not (_keeps_buffer(plan, state) or is_transformed())
        if has_plain_way and len(plan.stages) == 1:
            trial.check_feeding(can_feed=False)
        is_timed = terms.for_speed and not (
            standing.is_timed or standing.is_pinned or is_transformed()
        )
        if is_timed and torch.are_deterministic_algorithms_enabled():
            standing.is_timed, standing.slower, is_timed = (
                True,
                forecast.slower_by_rule(plan),
                False,
            )
        elif is_timed and trial.is_plain_whole:
            self._spare_compile(call, match, trial.plain_seconds(), trace_seconds)
        if terms.for_speed and standing.slower and not standing.is_pinned:
            return
        with working_on("checking its program"):
            if not trial.check():
                return
            if has_plain_way:
                trial.check_feeding(can_feed=True)
            standing.checked.add(plan.program)
            standing.programs += 1
            if is_timed:
                ours = trial.compiled_seconds() + planner.walk_seconds(call)
                plain = trial.plain_seconds(at_least=1.5 * ours)
                standing.set_times(
                    plain if trial.is_plain_whole else None, ours, terms.is_long_shot
                )
        standing.is_pinned |= trial.plain_backward_raises
        self.must_watch |= not trial.is_plain_whole
        return None

    def _spare_compile(self, call: Arguments, match: Match, plain: float, seconds: float) -> None:
        """Find against a program before XLA compiles it, if it cannot win."""
        state, variant, plan = match
        assert plan is not None
        standing, is_steered = variant.standing, plan.is_steered_by_arguments
        if plain < (least := forecast.BRIDGE_SECONDS + self._planner.walk_seconds(call)):
            standing.set_times(plain, least)
            return
        again = seconds
        if is_steered and plain < seconds < 30 * plain and plan is variant.latest:
            start = time.perf_counter()  # The first trace also found out how to trace.
            self._planner.make(call, match, Budget(), is_told=False)
            again = time.perf_counter() - start
        if is_steered and again > plain:
            standing.await_values(again, plain, plan, state)
        elif not standing.price and forecast.is_doubtful(plan, state, seconds, plain):
            standing.await_payment(forecast.compile_seconds(plan))


def _keeps_buffer(plan: Plan, state: State) -> bool:
    """Whether it gives a history to a tensor of the caller's, which a later call has to drop."""
    targets = [(write, state.arrays[write.position]) for write in plan.writes if write.has_gradient]
    return any(not x.requires_grad or execute.is_stale(write, x) for write, x in targets)
