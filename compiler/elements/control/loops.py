"""One execution of a `for` statement: one iteration at a time, or all of them as lanes."""

import operator
import time
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from loopgrad.compiler.elements.control.branches import Flag
from loopgrad.compiler.elements.control.carry import Appended, Carry, carry
from loopgrad.compiler.elements.control.series import Series, series_of
from loopgrad.compiler.elements.source.outline import Outline
from loopgrad.compiler.elements.tracing import lanes
from loopgrad.compiler.elements.tracing.frames import Diverged, Unmasked
from loopgrad.compiler.elements.tracing.lanes import Lanes, apply
from loopgrad.compiler.elements.tracing.lifting import lift
from loopgrad.compiler.elements.tracing.proxy import Proxy
from loopgrad.compiler.elements.tracing.stack import has_iterator_in_reach, user_frame
from loopgrad.compiler.elements.tracing.tracer import Tracer
from loopgrad.compiler.errors import Site
from loopgrad.interop.python_internals import frame_at
from loopgrad.interop.torch_internals import without_torch_function

FEWEST_LANES = 4
# A loop that carries variables starts with a plain iteration, which a short one does not repay.
FEWEST_CARRYING = 16
# Past this many lanes, more of them only cost memory, if the loops around have enough already.
_PLENTY, _ENOUGH = 1 << 20, 1 << 12
MOST_LANES = 1 << 25
_FEWEST_TO_FORECAST, _STEPS_TO_FORECAST = 4, 2000
_MOST_MASKED_ITERATIONS = 256


class Running:
    """What rewritten code iterates over. While `as_lanes` is set, each item starts a pass."""

    def __init__(self, tracer: Tracer, iterable: Any, outline: tuple[Any, ...] | None) -> None:
        frame = frame_at(1)
        self._site = Site(frame.f_code, frame.f_lasti)
        self._tracer, self._iterable = tracer, iterable
        self._outline = None if outline is None else Outline(*outline)
        self._carries: dict[str, Carry] = {}
        self._lists: list[Any] = []
        self._done: Any = 0
        self._mask = self._tracer.nest.mask
        self.as_lanes = False

    def __iter__(self) -> Iterator[Any]:
        series = None if self._outline is None else series_of(self._tracer, self._iterable)
        if series is not None and self._site not in self._tracer.choices.refused:
            self._tracer.limits.check_iterations(int(self._counts(series.count).sum()))
            if self._is_worth_lanes(series):
                return self._all_at_once(series)
        return self._one_by_one(0 if series is None else int(self._counts(series.count).max()))

    def variables(self) -> list[Any]:
        """The carried variables and the lists, at the start of a pass or after the loop."""
        return [*(c.value(self._done) for c in self._carries.values()), *self._lists]

    def skip(self, condition: Any, when: bool) -> Any:
        """A condition that ends the iteration if it is `when`. Such lanes need no further pass."""
        if not self.as_lanes or self._carries or self._tracer.nest.mask is not self._mask:
            return condition
        condition, nest = lift(self._tracer, condition), self._tracer.nest
        top = nest.top
        truth = condition.truth() if isinstance(condition, Proxy) else apply(bool, condition)
        if truth is when:
            return when
        going = np.flatnonzero(self._counts(truth) != when)
        if len(going) < top.size:
            nest.narrow(going)
        return not when

    def is_over(self, is_going: bool | Flag) -> bool:
        """Whether to break. A traced flag masks the other iterations instead, if they are few."""
        if isinstance(is_going, Flag):
            series = series_of(self._tracer, self._iterable) if self._tracer.nest.loops else None
            if series is None or self._counts(series.count).max() > _MOST_MASKED_ITERATIONS:
                raise Unmasked(self._tracer.nest.last_masked())
        return is_going is False

    def _is_worth_lanes(self, series: Series) -> bool:
        assert self._outline is not None
        counts, around = self._counts(series.count), self._tracer.lanes
        total, longest = int(counts.sum()), int(counts.max())
        if longest < 2 or total < FEWEST_LANES or total > MOST_LANES:
            return False
        if isinstance(series.count, Lanes):
            return not self._outline.carried or longest >= FEWEST_CARRYING or np.ptp(counts) > 4
        if total > _PLENTY and around >= _ENOUGH:
            return False
        return not self._outline.carried or longest >= FEWEST_CARRYING

    def _counts(self, count: int | Lanes) -> np.ndarray:
        return count.now() if isinstance(count, Lanes) else np.full(self._tracer.lanes, count)

    def _one_by_one(self, count: int) -> Iterator[Any]:
        """`count` is 0 unless the loop is known to run to its end."""
        tracer = self._tracer
        steps, values, start = tracer.limits.steps, tracer.journal.log.size, time.perf_counter()
        for done, item in enumerate(self._iterable):
            # Iterations differ, so only half of what the first ones suggest counts as certain.
            if done >= _FEWEST_TO_FORECAST and tracer.limits.steps - steps > _STEPS_TO_FORECAST:
                factor = count / done / 2
                tracer.limits.check_steps((tracer.limits.steps - steps) * factor)
                tracer.limits.check_size((tracer.journal.log.size - values) * factor)
                tracer.limits.budget.check((time.perf_counter() - start) * max(0, factor - 1))
            self._count_iteration()
            yield item

    def _all_at_once(self, series: Series) -> Iterator[Any]:
        assert self._outline is not None
        tracer, nest, site, outline = self._tracer, self._tracer.nest, self._site, self._outline
        start = 0
        while outline.carried and not self._carries:
            if series.count <= start:
                return
            before = self._locals(outline.carried)
            self._count_iteration()
            yield series.at(start)
            start, after = start + 1, self._locals(outline.carried)
            if any(map(operator.is_not, before, after)) or any(isinstance(x, Proxy) for x in after):
                steps = zip(before, after, outline.carried, strict=True)
                self._carries = {name: carry(tracer, a, b, site, name) for a, b, name in steps}

        if has_iterator_in_reach():
            raise Diverged(site, "an iterator is in reach")
        lists = self._locals(outline.lists)
        self._lists = [
            x if isinstance(x, Appended) else Appended(tracer, x, site, name)
            for x, name in zip(lists, outline.lists, strict=True)
        ]
        self._note_lanes()
        self.as_lanes, count = True, series.count - start
        loop = nest.enter(site, self._counts(count))
        loop.waiting = [np.arange(len(loop.parents))] if len(loop.parents) else []
        while loop.waiting:
            nest.start_pass(loop.waiting.pop())
            self._done = lanes.of(loop.iterations[nest.top.lanes], nest.top, int)
            yield series.at(self._done + start if start else self._done)
            if nest.loops[-1] is not loop:
                raise Diverged(nest.loops[-1].site, "an exception has left it")
            values = self._locals(self._carries)
            for carried, value in zip(self._carries.values(), values, strict=True):
                carried.accept(value, self._done + 1)
        with without_torch_function():
            tracer.settle(loop)
        nest.leave()
        tracer.nest.iterations[site] += len(loop.parents)
        self._note_lanes()
        self._done = count
        self._lists = [
            x if x is old else x.finish() for x, old in zip(self._lists, lists, strict=True)
        ]

    def _count_iteration(self) -> None:
        """Note one iteration, in each running lane."""
        self._tracer.nest.iterations[self._site] += self._tracer.lanes
        self._tracer.limits.count_step()

    def _locals(self, names: Collection[str]) -> list[Any]:
        values = user_frame().f_locals if names else {}
        if not all(name in values for name in names):
            raise Diverged(self._site, "a variable is not always set")
        return [values[name] for name in names]

    def _note_lanes(self) -> None:
        assert self._outline is not None
        self._tracer.nest.as_lanes.pop(self._site, None)
        self._tracer.nest.as_lanes[self._site] = frozenset().union(*self._outline)
