"""A function's recorded plans, each guarded by the state and by the path that it was made for."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from loopgrad.compiler.budget import Budget
from loopgrad.compiler.choice.planner import LOCK, Planner
from loopgrad.compiler.choice.signature import torch_settings
from loopgrad.compiler.choice.standing import Standing
from loopgrad.compiler.errors import CLONE_IT, FEEDS_OTHERS, refusal, start_of
from loopgrad.compiler.guards.reach import Reach
from loopgrad.compiler.guards.state import State
from loopgrad.compiler.guards.walk import capture
from loopgrad.compiler.recorded.plan import Plan, make_plan
from loopgrad.compiler.recorded.primitives import Outcome
from loopgrad.compiler.recorded.record.runs import record
from loopgrad.compiler.trees import Arguments
from loopgrad.interop.runtime.progress import working_on

_MOST_VARIANTS = _MOST_PATHS = 32
_FEWEST_CALLS = 32  # A loop that makes fewer is not worth a trip to XLA.


@dataclass(eq=False)
class Paths:
    """The plans for one key. They differ in what Python has read from tensors."""

    plans: list[Plan] = field(default_factory=list)  # the latest first
    standing: Standing = field(default_factory=Standing)

    def after(self, plan: Plan, seen: Outcome) -> Plan | None:
        """One that went as `plan` did up to a read, and there saw what this call has seen."""
        path: dict[int, Hashable] = {i: key for i, key in plan.path.items() if i < seen.number}
        path[seen.number] = seen.key
        return next(
            (x for x in self.plans if x is not plan and path.items() <= x.path.items()), None
        )

    def keep(self, plan: Plan) -> None:
        if not self.plans or self.plans[0] is not plan:
            self.plans = [plan, *[x for x in self.plans if x is not plan]][:_MOST_PATHS]


class Recordings:
    def __init__(self, planner: Planner) -> None:
        self._planner, self._reach = planner, Reach()
        self._variants: dict[tuple[object, ...], Paths] = {}  # the latest last

    def look_up(self, call: Arguments) -> tuple[State, Paths]:
        with LOCK:
            state = capture(self._planner.fn, self._planner.named(call), self._reach)
            paths = self._paths(call, state)
            paths.plans = [plan for plan in paths.plans if plan.holds()]
            return state, paths

    def make(self, call: Arguments, budget: Budget, for_speed: bool) -> tuple[State, Paths, Plan]:
        """A run may find code that no walk knew of, and so give the call a new key."""
        fn = self._planner.fn
        with LOCK, working_on("recording its calls"):
            recording = record(fn, call, self._planner.named(call), self._reach, budget)
            self._planner.changes_objects |= bool(recording.changed)
            plan = make_plan(recording, budget, _FEWEST_CALLS * for_speed)
            paths = self._paths(call, recording.state)
        if not plan.loops and not (for_speed and plan.gathers):
            if not plan.notes:
                raise NothingRepeats
            site, cause, _ = max(plan.notes, key=lambda note: note.calls)
            cure = CLONE_IT if cause == FEEDS_OTHERS else "Move that out of the loop, if it can be."
            raise refusal(cause, site or start_of(fn), cure)
        paths.keep(plan)
        return recording.state, paths, plan

    def _paths(self, call: Arguments, state: State) -> Paths:
        key = len(call[0]), torch_settings(), *state.key
        paths = self._variants[key] = self._variants.pop(key, Paths())
        if len(self._variants) > _MOST_VARIANTS:
            del self._variants[next(iter(self._variants))]
        return paths


class NothingRepeats(Exception):
    """The function makes no run of torch calls that a loop could stand for."""
