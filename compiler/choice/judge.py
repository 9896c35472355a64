"""Decide whether each call of one loop runs compiled or plain, and run it if it is compiled."""

import collections
import contextlib
import copy
import functools
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from loopgrad.compiler.budget import OverBudget
from loopgrad.compiler.choice.assessment import are_trusted, assess, has_lost, keeps_buffer
from loopgrad.compiler.choice.families import Families, Family, covers, remember
from loopgrad.compiler.choice.front_ends import make_plan, refusal_of, report_suspects
from loopgrad.compiler.choice.history import KeptBuffers
from loopgrad.compiler.choice.plain_runs import CallStats, PlainRun
from loopgrad.compiler.choice.signature import signature, torch_settings
from loopgrad.compiler.choice.terms import Subject, Terms
from loopgrad.compiler.choice.trial_runs import can_try
from loopgrad.compiler.choice.turns import Turns
from loopgrad.compiler.choice.variants import FrontEnd, Status, Variant, Variants
from loopgrad.compiler.errors import (
    CompileError,
    Idle,
    Missed,
    Outgrown,
    Raises,
    Site,
    Suspect,
    fault,
    refusal,
    start_of,
    warn_of_cuts,
)
from loopgrad.compiler.guards.state import State
from loopgrad.compiler.guards.walk import capture
from loopgrad.compiler.invocation import Invocation
from loopgrad.compiler.modes import Mode, current_mode
from loopgrad.compiler.report import Row, row_for
from loopgrad.compiler.runtime.plan import Plan
from loopgrad.compiler.runtime.writes import has_our_history
from loopgrad.interop import torch_internals as internals
from loopgrad.interop.bridge.op import is_transformed
from loopgrad.interop.runtime.handoff import jax_device
from loopgrad.interop.runtime.process import check_not_forked, is_forked
from loopgrad.interop.runtime.progress import logger, working_on

_MOST_SIGNATURES, _MOST_SEEN, _MOST_MISSES = 256, 1024, 3
_AT_ONCE = 2  # Further variants wait until their plain runs have taken as long as a compile.
_PATHS_AT_ONCE = 3
# After a choice of the plain way, it runs for this many times what that cost, before the next.
_PATIENCE = 50
_FEWEST_SIZES = 3  # that a loop has had, before it gets a program for many
_RARE = "calls like this one have been too rare to pay for a compile"
_WAIT = 'Use `loopgrad.mode("compiled")` to wait for it, or call it on smaller parts.'


class Done(NamedTuple):
    """A judge's answer that a call has run compiled."""

    result: Any
    gain: float  # the seconds that this is thought to save


class Judge:
    def __init__(self, subject: Subject) -> None:
        self.subject, self.variants = subject, Variants(subject.name)
        self.families = Families()
        self._row: Row | None = None  # of the report
        self._seconds_compiling = 0.0  # in all
        self._stats = functools.lru_cache(_MOST_SIGNATURES)(lambda _: CallStats())
        self._unseen = CallStats()  # what is owed by the signatures that are yet to come
        self._turns = Turns()
        self._must_look = False  # Some calls may mean something else when plain.
        self._has_pinned = False  # So may those of a variant that has not been tried yet.
        self._compiles: collections.Counter[Any] = collections.Counter()  # by torch's settings
        self._compile_seconds = 0.0  # of the last
        self._deferred: set[int] = set()  # the hashes of keys
        self._cuts: set[Site] = set()  # that have been reported

    @property
    def is_promising(self) -> bool:
        """Whether a later call may well run compiled, or has to."""
        has_sized = any(x.plans for x in self.families.variants)
        return self._must_look or self._has_pinned or self.variants.has_promising or has_sized

    def call(self, call: Invocation, may_be_rare: bool = False) -> Done | PlainRun:
        """It raises `CompileError` only where the plain loop is no way out.

        A call that `may_be_rare`, as one inside a plain loop, is always compiled only if that pays.
        """
        if (row := self._row) is None:
            start = start_of(call.fn)
            row = self._row = row_for(self.subject.name, start.code.co_filename, start.line)
        before = self._seconds_compiling
        answer = self._answer(call, may_be_rare)
        row.compile_seconds += self._seconds_compiling - before
        if isinstance(answer, Done):
            row.compiled_calls, row.reason = row.compiled_calls + 1, None
            row.saved_seconds += answer.gain
        elif not isinstance(answer.refusal, Idle):
            row.plain_calls += 1
            row.reason = str(answer.refusal or answer.reason or row.reason or _RARE)
        return answer

    def _answer(self, call: Invocation, may_be_rare: bool) -> Done | PlainRun:
        stats, asked = self._stats(signature(call)), current_mode()
        mode: Mode = "compiled" if self.subject.strict and asked == "auto" else asked
        mode = "auto" if may_be_rare and mode == "compiled" else mode
        if is_final := internals.checkpoint_hook() is not None:
            if stats.checkpointed and (stats.checkpointed[0] == asked or internals.in_backward()):
                asked, mode = stats.checkpointed
            stats.checkpointed = asked, mode
        if mode == "plain":
            return PlainRun(stats.refusal if asked != "plain" else None)
        owing = stats if stats.mode == mode else None
        owing = self._unseen if stats.mode is None and mode == "auto" else owing
        must_look = is_final or self._must_look or self._has_pinned
        if owing is not None and owing.owed > 0 and not must_look:
            return PlainRun(stats.refusal, charged=(stats, self._unseen), turns=self._turns)

        start, before = time.perf_counter(), self._seconds_compiling
        with self._turns.taken() as is_free:
            terms = Terms(mode == "auto", is_final, stats.spent)
            answer = self._choose(call, terms, stats) if is_free else PlainRun()
        if isinstance(answer, Done):
            stats.owed, stats.was_plain, stats.refusal = 0, False, None
        else:
            self._charge(
                answer, stats, mode, time.perf_counter() - start, self._seconds_compiling - before
            )
        if is_final and (isinstance(answer, Done) or mode == "auto" or stats.mode is None):
            stats.checkpointed = asked, "compiled" if isinstance(answer, Done) else "plain"
        stats.mode = mode
        return answer

    def plan(self, call: Invocation) -> tuple[Plan, State]:
        """The plan for a call, made now if no cached one fits. It is neither checked nor run."""
        state, variant = self.variants.look_up(call)
        if variant.plans:
            return variant.plans[0], state
        return self._make(call, variant, Terms(False, False, 0), is_for_a_path=False)

    def _charge(
        self, run: PlainRun, stats: CallStats, mode: Mode, cost: float, planning: float
    ) -> None:
        """The first choice is cached, so the second is cheap unless the state has moved on."""
        is_by_rule = mode == "auto" and torch.are_deterministic_algorithms_enabled()
        is_costly = stats.was_plain and (mode == "auto" or run.refusal is not None)
        if is_costly and not is_by_rule:
            stats.owed = max(stats.owed, _PATIENCE * (cost - planning * run.is_settled))
        is_endless = run.is_deferred and len(self._deferred) > _FEWEST_SIZES
        self._unseen.owed = _PATIENCE * (cost - planning) if is_endless else 0
        stats.was_plain, stats.refusal = True, run.refusal
        run.charged, run.turns = (stats, self._unseen), self._turns
        self._turns.note(run.refusal is not None)

    def _choose(self, call: Invocation, terms: Terms, stats: CallStats) -> Done | PlainRun:
        """Serve the call, and make a plain run of whatever stands in the way."""
        start, state, variant, known = time.perf_counter(), None, None, self.variants.reach.size
        try:
            state, variant = self.variants.look_up(call)
            is_kept = self._must_look and any(map(has_our_history, state.arrays))
            is_free = self._has_plain_way(state, variant) and not (is_kept or is_transformed())
            terms = terms._replace(for_speed=terms.for_speed and is_free)
            run = self._serve_family(call, state, variant, terms, stats)
            run = run or self._serve(call, state, variant, terms, stats)
        except OverBudget as over:
            run = PlainRun(refusal(f"compiling it takes {over}", start_of(call.fn), _WAIT))
            stats.owed = _PATIENCE * (time.perf_counter() - start)
        except Raises:
            run = PlainRun(reason="it raises an error")
        except CompileError as error:
            run = self._refused(error, state, variant)
        if isinstance(run, PlainRun) and state is not None and variant is not None:
            if self.variants.reach.size != known:  # A front end has found more tensors.
                with contextlib.suppress(CompileError):
                    state = capture(call.fn, call.named, self.variants.reach)
            buffers = KeptBuffers(state, next(iter(variant.plans), None))
            run.afterwards.append(lambda _: self._note_buffers(buffers))
        return run

    def _serve_family(
        self, call: Invocation, state: State, exact: Variant, terms: Terms, stats: CallStats
    ) -> Done | PlainRun | None:
        """Use a variant for many sizes. None if the call is left to that for its own sizes."""
        if exact.status is Status.REFUSED or (exact.plans and exact.status is not Status.WAITING):
            return None
        if is_transformed() or not can_try(state) or state.is_for_a_graph:
            return None
        family = self.families.note(call, state)
        if self.variants.latest is not None and not self.is_promising:
            return None
        is_urgent = terms.is_final or self._has_pinned  # It cannot run plain for now.
        variant = family.variant_for(call, state, terms, _FEWEST_SIZES - is_urgent)
        if variant is None:
            is_new = len(family.seen) > 1 and not (exact.plans or family.variants or is_urgent)
            is_by_rule = torch.are_deterministic_algorithms_enabled()
            if is_new and terms.for_speed and not is_by_rule and self._is_first_sight(exact):
                return PlainRun(reason=_RARE, is_deferred=True)
            return None
        terms = terms._replace(spent=self._unseen.spent)
        if not variant.plans and terms.for_speed and not is_urgent and self._waits(family, terms):
            return PlainRun(reason=_RARE, is_deferred=True)
        try:
            answer = self._serve(call, state, variant, terms, stats)
        except (CompileError, OverBudget, Raises) as error:
            logger.info(
                "a loop in `%s` needs a program for each size: %s", self.subject.name, error
            )
            variant.status = Status.REFUSED
            self.families.store(variant, call, self.variants.look_up(call)[0])
            return None
        return None if isinstance(answer, PlainRun) and not terms.for_speed else answer

    def _waits(self, family: Family, terms: Terms) -> bool:
        """Whether a new variant for many sizes is put off. Training gets the first few at once."""
        if torch.are_deterministic_algorithms_enabled() or len(family.seen) < _FEWEST_SIZES:
            return False
        is_free = torch.is_grad_enabled() and len(family.variants) < _PATHS_AT_ONCE
        return not is_free and terms.spent < max(self._compile_seconds, 1)

    def _serve(
        self, call: Invocation, state: State, variant: Variant, terms: Terms, stats: CallStats
    ) -> Done | PlainRun:
        """Find or make a plan that fits, assess it if it is new, and run it."""
        plan, missed = next(iter(variant.plans), None), list[Plan]()
        while True:
            if variant.status is Status.REFUSED:
                raise refusal_of(variant)
            if variant.status is Status.WAITING and (variant.price or 0) < terms.spent:
                variant.status = Status.NEW
            if variant.is_plain and terms.for_speed:
                return PlainRun(reason=variant.why_slower, is_settled=True)
            if plan is None or is_forked():
                _check_runtime(state)
            if is_new := plan is None:
                if terms.for_speed and not variant.scheme and self._defers(variant, terms):
                    return PlainRun(reason=_RARE, is_deferred=True)
                plan, state = self._make(call, variant, terms, is_for_a_path=bool(missed))
                stats.spent = self._unseen.spent = 0
                terms = terms._replace(spent=0)
                if variant.scheme is not None:
                    is_new = False  # It was made from other data than this call's.
                    if not covers(variant, call, state, terms):
                        return PlainRun(reason=_RARE)
                if terms.for_speed and plan.may_not_fit_again and not terms.is_final:
                    return PlainRun(reason=_RARE, is_deferred=True)
            assert plan is not None
            plan.check_overlap(state)
            try:
                if not self._is_approved(call, state, variant, plan, terms, is_new):
                    plan = next(iter(variant.plans), None)
                    continue
                outputs = plan.run(state)
            except Outgrown:
                plan, variant.plans = None, []
            except Missed as miss:
                assert plan is not None
                if miss.outcome is not None and not is_new:
                    missed.append(plan)
                    plan = variant.plan_after(plan, miss.outcome)
                    plan = None if plan in missed else plan
                elif (
                    self.subject.strict
                    and miss.refusal
                    and not (plan in variant.checked or miss.error)
                ):
                    plan = None
                    variant.give_up_front_end(miss.refusal)
                else:
                    return self._beyond_plan(miss, state, variant, plan)
            else:
                is_doubted = plan.may_surprise and not self.subject.through_numpy
                if is_doubted and not are_trusted(call, state, plan, outputs):
                    return PlainRun(
                        reason="its results would differ from torch's at NaN or infinity"
                    )
                variant.misses = 0
                variant.keep(plan)
                return Done(plan.finish(state, outputs), variant.gain)

    def _make(
        self, call: Invocation, variant: Variant, terms: Terms, is_for_a_path: bool
    ) -> tuple[Plan, State]:
        """If a plan for one more path through the loop is refused, the others still hold."""
        asked, keeper = variant, self.families if variant.scheme else self.variants
        if is_for_a_path:
            asked = Variant(variant.key, front_ends=[FrontEnd.RECORDER])
        try:
            with self._compiling(), working_on(self._task):
                plan, state = make_plan(
                    call, self.subject, self.variants.reach, asked, terms.budget(), terms.for_speed
                )
        except CompileError:
            asked.status = Status.REFUSED
            keeper.store(variant, call, self.variants.look_up(call)[0])
            raise
        finally:
            self._compiles[torch_settings()] += variant.scheme is None
        variant.keep(plan)
        keeper.store(variant, call, state)
        if can_try(state):
            self.families.note(call, state)
        self._turns.note(bool(plan.changed))
        self._report_cuts(plan)
        return plan, state

    def _is_approved(
        self, call: Invocation, state: State, variant: Variant, plan: Plan, terms: Terms,
        is_new: bool,
    ) -> bool:  # fmt: skip
        """Whether to run a plan now. If not, the variant's status or its plans have changed."""
        if plan.writes and keeps_buffer(plan, state):
            self._must_look = True
            if terms.is_final or plan.stale(state):
                variant.status = Status.PINNED
        is_checked = plan in variant.checked
        if terms.is_final or not (is_checked or is_new):
            plan.program.probe(state)
        if is_checked and not (terms.for_speed and variant.status is Status.NEW):
            return True
        try:
            with self._compiling(is_whole=False), working_on(self._task):
                assess(call, self.subject, state, self.variants, variant, plan, terms)
        except Missed:
            raise
        except Exception as error:
            cause = error if isinstance(error, CompileError) else fault(error, start_of(call.fn))
            variant.give_up_front_end(cause)
            return False
        self._has_pinned |= variant.status is Status.PINNED
        if not (variant.is_plain and terms.for_speed):
            if variant.scheme is not None:
                remember(call, variant.scheme)
            return True
        if has_lost(variant):
            logger.info(
                "a loop in `%s` is slower compiled: %s", self.subject.name, variant.why_slower
            )
            with self._compiling(is_whole=False):
                self._try_recorder(call, variant, terms)
        return False

    @property
    def _task(self) -> str:
        return f"compiling a loop in `{self.subject.name}`"

    @contextlib.contextmanager
    def _compiling(self, is_whole: bool = True) -> Iterator[None]:
        """Count the time of a new compile, or else of more work on the last."""
        start = time.perf_counter()
        try:
            yield
        finally:
            seconds = time.perf_counter() - start
            self._seconds_compiling += seconds
            self._compile_seconds = seconds + (0 if is_whole else self._compile_seconds)

    def _try_recorder(self, call: Invocation, variant: Variant, terms: Terms) -> None:
        """After a vectorised plan has proved slower. It stays, unless the recorder has one."""
        if FrontEnd.RECORDER not in variant.front_ends[1:]:
            return
        variant.front_ends[1:], other = (
            [],
            Variant(variant.key, front_ends=[FrontEnd.RECORDER], scheme=variant.scheme),
        )
        try:
            plan, state = make_plan(
                call, self.subject, self.variants.reach, other, terms.budget(), True
            )
        except (CompileError, OverBudget, Raises):
            state = self.variants.look_up(call)[0]
        else:
            variant.front_ends, variant.plans, variant.status = other.front_ends, [plan], Status.NEW
        (self.families if variant.scheme else self.variants).store(variant, call, state)

    def _defers(self, variant: Variant, terms: Terms) -> bool:
        """A variant that never comes again, as one with a counter in it, is never compiled."""
        at_once = _PATHS_AT_ONCE if variant.plans else _AT_ONCE
        if terms.is_final or self._has_pinned or self._compiles[torch_settings()] < at_once:
            return False
        if torch.are_deterministic_algorithms_enabled():
            return bool(variant.plans)
        return self._is_first_sight(variant) or terms.spent < self._compile_seconds

    def _is_first_sight(self, variant: Variant) -> bool:
        if (hashed := hash(variant.key)) in self._deferred:
            return False
        if len(self._deferred) >= _MOST_SEEN:
            self._deferred.clear()
        self._deferred.add(hashed)
        return True

    def _beyond_plan(self, miss: Missed, state: State, variant: Variant, plan: Plan) -> PlainRun:
        """A call whose data raises, has a tie, or breaks an assumption of its plan."""
        is_alike = not (plan.writes or plan.changed or self.subject.is_in_try)
        is_hidden = state.has_jax_arrays or is_transformed()
        if miss.error is not None and (is_hidden or (self.subject.strict and is_alike)):
            raise miss.error
        if miss.refusal is not None and state.has_jax_arrays:
            raise miss.refusal
        cause = miss.refusal

        def count(raised: BaseException | None) -> None:
            if raised is None and cause is not None:
                if self.subject.holds_detour:
                    raise cause
                variant.misses += 1
                if variant.misses >= _MOST_MISSES and plan in variant.plans:
                    variant.give_up_front_end(cause)

        return PlainRun(
            reason=str(cause or "its data has gone where its program does not"), afterwards=[count]
        )

    def _refused(
        self, error: CompileError, state: State | None, variant: Variant | None
    ) -> PlainRun:
        """A loop with no plain way runs all the same if its reading has raised, as it may too."""
        raised = error.raised if isinstance(error, Suspect) else None
        is_pinned = variant is not None and variant.status is Status.PINNED
        is_forced = self.subject.holds_detour or is_pinned
        is_jax = state is not None and state.has_jax_arrays
        if is_forced and raised is None:
            raise error

        def conclude(seen: BaseException | None) -> None:
            if seen is None and variant is not None and not is_jax:
                report_suspects(variant)
            if is_forced and type(seen) is not type(raised):
                raise error
            if is_jax and isinstance(seen, TypeError | AttributeError):  # It is in torch's terms.
                raise error from seen

        return PlainRun(None if is_forced else copy.copy(error), afterwards=[conclude])

    def _has_plain_way(self, state: State, variant: Variant) -> bool:
        is_forced = self.subject.holds_detour or variant.status is Status.PINNED
        return not (is_forced or state.has_jax_arrays)

    def _note_buffers(self, buffers: KeptBuffers) -> None:
        self._must_look |= buffers.mark()

    def _report_cuts(self, plan: Plan) -> None:
        if new := [site for site in plan.cuts if site not in self._cuts]:
            self._cuts.update(new)
            warn_of_cuts(new)


def _check_runtime(state: State) -> None:
    """The bridge's own errors name their cures."""
    try:
        check_not_forked()
        for device in {x.device for x in state.described} - {torch.device("meta")}:
            jax_device(device)
    except (RuntimeError, ValueError) as error:
        raise refusal("XLA cannot run it", start_of(state.fn), str(error)) from None
