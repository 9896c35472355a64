"""A function's plans, each guarded by the state that it was traced in."""

import collections
import contextlib
import inspect
import math
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax

from loopgrad.compiler.budget import Budget, OverBudget
from loopgrad.compiler.choice.signature import torch_settings
from loopgrad.compiler.choice.standing import Standing
from loopgrad.compiler.choice.tracers import Attempt
from loopgrad.compiler.elements.control.attempts import Trace, trace
from loopgrad.compiler.elements.lower.emit import Family
from loopgrad.compiler.elements.plan import Plan, make_plan
from loopgrad.compiler.elements.schedule.stages import Sizes
from loopgrad.compiler.elements.tracing.choices import Choices
from loopgrad.compiler.errors import CompileError, Site, refusal, start_of, warn
from loopgrad.compiler.guards import effects
from loopgrad.compiler.guards.state import NewName, State
from loopgrad.compiler.guards.walk import capture
from loopgrad.compiler.trees import Arguments, leaves
from loopgrad.compiler.vectorised.checks import grow
from loopgrad.compiler.vectorised.values.builder import Lessons
from loopgrad.interop.naming import name_of
from loopgrad.interop.torch_internals import outside_transforms

_MOST_VARIANTS = 32
# Above this many values, a function is first taken to be called with the same indices again.
_MOST_REPLANNED = 1 << 22
_COMPILES_BEFORE_WARNING = 8
_MOST_QUIET_STEPS = 2000  # A short trace is not worth a warning.

# A trace changes the caller's objects until it is undone, so no walk may run beside it.
LOCK = threading.RLock()


class Irreversible(CompileError):
    """The trace has changed something for good, so the plain function would change it twice."""


@dataclass
class Variant:
    """The plans for one key. They differ in the values that indices and branches have read."""

    key: tuple[object, ...]
    hashed: int
    fixed: Plan | None = None  # Its tables are part of its program.
    latest: Plan | None = None  # Its tables are padded, and passed to a program in `padded`.
    padded: Family = field(default_factory=lambda: Family(Sizes(padded=True)))
    choices: Choices = field(default_factory=Choices)
    lessons: Lessons = field(default_factory=Lessons)
    standing: Standing = field(default_factory=Standing)


class Match(NamedTuple):
    """What the guards found for one call."""

    state: State
    variant: Variant
    plan: Plan | None  # if the variant has one that fits


class Planner:
    def __init__(
        self, fn: Callable[..., Any], through_numpy: bool, vectorises: bool = True
    ) -> None:
        self.fn, self.through_numpy, self._vectorises = fn, through_numpy, vectorises
        self.name = getattr(fn, "__qualname__", None) or name_of(fn)
        self._parameters = _positional_parameters(fn)
        self._names: set[str] = set()
        self._variants: list[Variant] = []  # the latest first
        self._changes: collections.Counter[str] = collections.Counter()
        self._reported: set[Site] = set()
        self._is_known_slow = False
        self.changes_objects = False  # as far as any trace or recording has seen

    def plan(self, call: Arguments, may_give_way: bool = False) -> tuple[Plan, State]:
        """The plan for these arguments, whatever it costs to make."""
        budget = Budget()
        budget.may_give_way = may_give_way
        while True:
            with LOCK, contextlib.suppress(NewName):
                match = self.look_up(call)
                return match.plan or self.make(call, match, budget, is_told=True), match.state

    def look_up(self, call: Arguments) -> Match:
        """Walk the guards. A variant that is new is not kept until it has a plan or a refusal."""
        with LOCK:
            state = capture(self.fn, self.named(call), self._names)
            key = len(call[0]), torch_settings(), *state.key
            hashed = hash(key)
            variant = next((v for v in self._variants if v.hashed == hashed and v.key == key), None)
            if variant is None:
                return Match(state, Variant(key, hashed), None)
            self._keep(variant)
            plans = (plan for plan in (variant.fixed, variant.latest) if plan)
            return Match(state, variant, next((p for p in plans if not _outdated(p, state)), None))

    def walk_seconds(self, call: Arguments) -> float:
        start = time.perf_counter()
        self.look_up(call)
        return time.perf_counter() - start

    def refuse(self, variant: Variant, cause: str) -> None:
        variant.standing.refusal, variant.fixed, variant.latest = cause, None, None
        self._keep(variant)

    def make(self, call: Arguments, match: Match, budget: Budget, is_told: bool) -> Plan:
        """Plan a call. With `is_told`, a warning says if tracing it again and again is slow."""
        state, variant, _ = match
        if not self._vectorises or variant.fixed or variant.latest:
            return self._traced(call, match, budget, is_told, None)
        attempt = Attempt(self.fn, call, state, variant.lessons, self.through_numpy, budget)
        if attempt.goes_first and (plan := attempt.plan()) is not None:
            return self._vectorised(plan, match)
        try:
            return self._traced(call, match, budget, is_told, attempt)
        except (CompileError, OverBudget) as error:
            if isinstance(error, Irreversible) or not attempt.may_rescue(error):
                raise
            if (plan := attempt.plan()) is None:
                raise
            return self._vectorised(plan, match)

    def outgrow(self, call: Arguments, rooms: dict[Hashable, int]) -> None:
        """Drop a vectorised plan whose loops are too short for this call."""
        with LOCK:
            variant = self.look_up(call).variant
            variant.fixed = None
            grow(variant.lessons, rooms)

    def _vectorised(self, plan: Plan, match: Match) -> Plan:
        self._report_cuts(plan)
        self._count_compile(match.variant, match.state)
        match.variant.fixed = plan
        self._keep(match.variant)
        return plan

    def _traced(
        self, call: Arguments, match: Match, budget: Budget, is_told: bool, attempt: Attempt | None
    ) -> Plan:
        (state, variant, _), named = match, self.named(call)
        choices, compiled = variant.choices.copy(), variant.padded.executable.cache_info().misses
        is_retrace = bool(variant.fixed or variant.latest)
        with outside_transforms():
            traced = trace(self.fn, call, state, choices, self.through_numpy, budget)
        self.changes_objects |= bool(traced.changed)
        self._check_undone(state, capture(self.fn, named, self._names))
        is_steered = traced.tracer.inputs.steering and traced.error is None
        if attempt and (is_steered or attempt.has_stages) and (plan := attempt.plan()) is not None:
            return self._vectorised(plan, match)
        with outside_transforms():
            is_by_arguments = _is_steered_by_arguments(traced, named)
            is_padded = is_retrace or (is_by_arguments and _is_small(traced))
            family = variant.padded if is_padded else Family(Sizes(padded=False))
            plan = make_plan(traced, family, is_by_arguments)
        plan = replace(plan, not_vectorised=attempt.objection) if attempt else plan
        self._report_cuts(plan)
        if is_retrace and is_told:
            self._report_slow_trace(traced, plan)
        if not is_padded or variant.padded.executable.cache_info().misses > compiled:
            self._count_compile(variant, state)
        # A raised exception has the frames of this call only, and has ruled out lanes for nothing.
        if plan.error is None:
            if is_padded:
                variant.choices, variant.latest = choices, plan
            else:
                variant.fixed = plan
            self._keep(variant)
        return plan

    def named(self, call: Arguments) -> dict[str, Any]:
        args, kwargs = call
        extra = (f"*args[{i}]" for i in range(len(args) - len(self._parameters)))
        return dict(zip((*self._parameters, *extra), args, strict=False)) | kwargs

    def _keep(self, variant: Variant) -> None:
        if not self._variants or self._variants[0] is not variant:
            others = [v for v in self._variants if v is not variant]
            self._variants = [variant, *others[: _MOST_VARIANTS - 1]]

    def _check_undone(self, before: State, after: State) -> None:
        if before.key == after.key:
            return
        changed, start = _first_change(before.key, after.key, after), start_of(self.fn)
        if not effects.is_alone():
            cause = f"`{changed}` has changed during the trace, perhaps on another thread"
            raise refusal(cause, start, "Pass its value as an argument.")
        cause = f"the function has changed `{changed}` in a way that cannot be undone or repeated"
        raise Irreversible(str(refusal(cause, start, "Change it outside the compiled function.")))

    def _report_cuts(self, plan: Plan) -> None:
        new = [site for site in plan.cuts if site not in self._reported]
        self._reported.update(new)
        if new:
            where = "\n".join(map(str, new))
            warn(
                f"The gradient is cut where a tensor goes to NumPy or Python:\n{where}\n"
                "To keep it, use loopgrad.compile(through_numpy=True)."
            )

    def _report_slow_trace(self, traced: Trace, plan: Plan) -> None:
        tracer = traced.tracer
        sequential = [site for site in tracer.nest.iterations if site not in tracer.nest.as_lanes]
        is_slow = tracer.limits.steps > _MOST_QUIET_STEPS and plan.effort.is_slow_to_trace
        if is_slow and sequential and tracer.inputs.steering and not self._is_known_slow:
            self._is_known_slow = True
            position, reader = next(iter(tracer.inputs.steering.items()))
            warn(
                f"Each new value of `{tracer.state.paths[position]}` is traced again, because this "
                f"line reads it:\n{reader}\nThat is probably slower than the plain function, since "
                f"this loop is traced one iteration at a time:\n"
                f"{max(sequential, key=tracer.nest.iterations.__getitem__)}\n"
                "loopgrad.explain says why. Keep counters and results in tensors, or use "
                "torch.where."
            )

    def _count_compile(self, variant: Variant, state: State) -> None:
        if not self._variants:
            return
        last_key, key = self._variants[0].key, variant.key
        if last := variant.latest or variant.fixed:
            changed = f"the values in `{_outdated(last, state)}`"
        elif last_key == key:
            changed = "the length of a loop"
        elif last_key[2:] == key[2:]:
            changed = "torch's grad mode, autocast or default dtype"
        else:
            changed = f"`{_first_change(last_key[2:], key[2:], state)}`"
        self._changes[changed] += 1
        if self._changes.total() + 1 == _COMPILES_BEFORE_WARNING:
            ((culprit, _),) = self._changes.most_common(1)
            warn(
                f"{self.name} has been compiled {_COMPILES_BEFORE_WARNING} times, mostly for a "
                f"change in {culprit}. Keep shapes fixed, pass a number that changes as a tensor, "
                "and use torch.where in place of a branch on data."
            )


def has_jax_arrays(call: Arguments) -> bool:
    return any(isinstance(leaf, jax.Array) for leaf in leaves(call, object))


def _positional_parameters(fn: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except ValueError:  # It is built in.
        return []
    return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]


def _is_steered_by_arguments(traced: Trace, arguments: dict[str, Any]) -> bool:
    """An argument that steers is likely to change with each call, and an attribute is not."""
    tracer = traced.tracer
    given = {id(leaf) for leaf in leaves(arguments, object)} if tracer.inputs.steering else ()
    return any(id(tracer.state.arrays[position]) in given for position in tracer.inputs.steering)


def _is_small(traced: Trace) -> bool:
    results = sum(math.prod(x.region.shape) for x in traced.proxies)
    return traced.tracer.journal.log.size + results <= _MOST_REPLANNED


def _outdated(plan: Plan, state: State) -> str | None:
    """The name of an input or a cache whose values are not those that the plan has read."""
    changed = (state.paths[p] for p, values in plan.steering.items() if state.bytes_of(p) != values)
    return next(changed, None) or next((name_of(x.fn) for x in plan.lookups if not x.holds()), None)


def _first_change(old: Sequence[object], new: Sequence[object], state: State) -> str:
    pairs = zip(old, new, state.labels, strict=False)
    return next((label for a, b, label in pairs if a != b), state.labels[-1])
