"""Pick between the two ways to compile: the element tracer, and the recorder.

The tracer goes first, since it is quick on loops over single elements, which would take a recorder
minutes. It gives way once it sees that the steps are of whole tensors.
"""

import contextlib
import re
from enum import Enum

from loopgrad.compiler.budget import Budget, GivesWay
from loopgrad.compiler.choice.judge import Judge
from loopgrad.compiler.choice.planner import Irreversible, Planner
from loopgrad.compiler.choice.recorded_judge import NO_LOOP, RecordedJudge
from loopgrad.compiler.choice.recordings import NothingRepeats
from loopgrad.compiler.choice.rehearsal import can_rehearse
from loopgrad.compiler.choice.verdict import Terms, Verdict
from loopgrad.compiler.elements.plan import Plan
from loopgrad.compiler.errors import CompileError
from loopgrad.compiler.guards.state import State
from loopgrad.compiler.recorded.plan import Plan as RecordedPlan
from loopgrad.compiler.recorded.record.runs import Raises
from loopgrad.compiler.trees import Arguments
from loopgrad.interop import torch_internals as internals
from loopgrad.interop.bridge.op import is_transformed

_MOST_STEPS = 100_000  # A function that makes more is not worth a recording.


class Way(Enum):
    """What has been learned from the calls that have one signature."""

    UNKNOWN = "the tracer, which may give way"
    TRACED = "the tracer, and the recorder if that fails"
    COARSE = "the same, but the tracer has given way, and gets little time"
    TRACED_ONLY = "the tracer"
    RECORDED = "the recorder, and the tracer if that fails"


class Ways:
    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self.traced, self._recorded = Judge(planner), RecordedJudge(planner)

    def decide(self, call: Arguments, terms: Terms, way: Way) -> tuple[Verdict, Way]:
        """It raises `CompileError` where the plain function is no way out."""
        if way is Way.TRACED_ONLY or not self._is_recordable():
            return self.traced.decide(call, terms), way
        if way is Way.UNKNOWN:
            with contextlib.suppress(GivesWay):
                return self._trace_first(call, terms._replace(is_first_try=True), way, None)
        elif way is not Way.RECORDED:
            return self._trace_first(call, terms, way, None)
        recorded = self._recorded.decide(call, terms._replace(is_first_try=way is Way.UNKNOWN))
        if not recorded.prefers_tracer and (recorded.is_compiled or recorded.is_deferred):
            return recorded, Way.RECORDED
        is_open = recorded.prefers_tracer and not recorded.is_deferred
        return self._trace_first(call, terms, Way.COARSE, None if is_open else recorded)

    def _trace_first(
        self, call: Arguments, terms: Terms, way: Way, recorded: Verdict | None
    ) -> tuple[Verdict, Way]:
        """`recorded` is the recorder's verdict, if it has given one."""
        error, self.traced.steps = None, 0
        try:
            verdict = self.traced.decide(call, terms._replace(is_long_shot=way is Way.COARSE))
        except Irreversible:
            raise
        except CompileError as raised:
            verdict, error = Verdict(refusal=str(raised)), raised
        is_raising = not (verdict.plan or verdict.refusal)
        if verdict.is_compiled or verdict.is_deferred or is_raising:
            return verdict, way
        if self.traced.steps > _MOST_STEPS:
            way = Way.TRACED_ONLY
        elif not (self.traced.must_watch and (error or verdict.plan)):  # as for a kept buffer
            recorded = recorded or self._recorded.decide(call, terms._replace(is_first_try=False))
            if recorded.is_compiled or recorded.is_deferred:
                return recorded, Way.RECORDED
            verdict, way = _joined(verdict, recorded), way if way is Way.COARSE else Way.TRACED
        if error is not None:
            raise error if verdict.refusal == str(error) else CompileError(verdict.refusal)
        return verdict, way

    def _is_recordable(self) -> bool:
        is_observed = is_transformed() or internals.dispatch_modes()
        return not (self._planner.through_numpy or is_observed)

    def plan(self, call: Arguments, way: Way) -> tuple[Plan | RecordedPlan, State, str | None]:
        """The plan that a call would have, and what earlier calls have found against it."""
        planner, failure = self._planner, None
        if way is not Way.RECORDED:
            try:
                plan, state = planner.plan(call, way is Way.UNKNOWN and self._is_recordable())
                return plan, state, planner.look_up(call).variant.standing.objection()
            except GivesWay:
                pass
            except CompileError as error:
                failure = error
        try:
            if self._is_recordable():
                recordings = self._recorded.recordings
                state, paths = recordings.look_up(call)
                if not paths.plans and can_rehearse(state):
                    state, paths, _ = recordings.make(call, Budget(), for_speed=False)
                if paths.plans:
                    return paths.plans[0], state, paths.standing.objection()
        except (NothingRepeats, Raises):
            pass
        except CompileError as error:
            both = failure and _joined(Verdict(refusal=str(failure)), Verdict(refusal=str(error)))
            failure = both and CompileError(both.refusal)
        if failure is not None:
            raise failure
        return self.plan(call, Way.TRACED)


def _joined(traced: Verdict, recorded: Verdict) -> Verdict:
    """A function that the recorder takes, but would not speed up, needs no warning."""
    if traced.refusal is None or recorded.refusal == NO_LOOP:
        return traced
    if recorded.refusal is None:
        return traced._replace(refusal=None)
    if _subject(traced.refusal) == _subject(recorded.refusal):
        return traced
    return traced._replace(refusal=f"{traced.refusal}\nNor can it be recorded: {recorded.refusal}")


def _subject(refusal: str) -> list[str]:
    """The name that a refusal begins with, and its line."""
    cause, *lines = refusal.splitlines()
    return re.findall("`.*?`", cause)[:1] + lines[:1]
