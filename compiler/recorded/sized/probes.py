"""Record a loop at a few other sizes than the call's, and fit one program to those recordings.

The first probes are small, and neighbours, so they give the formulas. Python may still do something
else in a late iteration, as under `if t == 100`. So the program is used only between sizes at which
a probe has confirmed it, and a larger or smaller call first gets a probe of its own.
"""

import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from loopgrad.compiler.budget import Budget, OverBudget
from loopgrad.compiler.errors import CompileError, Raises, Unfolded
from loopgrad.compiler.invocation import Invocation
from loopgrad.compiler.ir.printer import graph_text
from loopgrad.compiler.recorded.fold.loops import Note
from loopgrad.compiler.recorded.program import Folded
from loopgrad.compiler.recorded.record.recorder import Probe
from loopgrad.compiler.recorded.record.runs import Recording
from loopgrad.compiler.recorded.sized.fit import Fitter, Misfit, Series, build, corners
from loopgrad.compiler.records import Record
from loopgrad.compiler.sizes import Point, Scheme, family_of

_SMALL_SIZES = 12, 40  # at which a loop has as a rule been folded as a long one would be
_HEADROOM = 1.5


class Sample(NamedTuple):
    recording: Recording
    folded: Folded
    notes: list[Note]
    path: dict[int, Hashable]


Take = Callable[[Invocation, Probe, Budget], Sample]


class Found(NamedTuple):
    """What is compared between probes."""

    folded: Folded
    comparisons: list[tuple[str, Series, Series]]  # each with its differences from 0, and outcomes
    fixed: Any  # what has to be the same in all

    def holds(self) -> bool:
        """Whether Python's comparisons of sizes come out as the program takes them to."""
        return all(
            [getattr(operator, name)(x, 0) for x in differences.items] == [*outcomes.items]
            for name, differences, outcomes in self.comparisons
        )


def probed(call: Invocation, scheme: Scheme, take: Take, budget: Budget) -> tuple["Probes", Sample]:
    """The probes, and the first of them. It raises `Misfit` or `CompileError`."""
    count, typical = len(scheme.integers), scheme.typical
    lows = [[size + 2 * i for i in range(count)] for size in _SMALL_SIZES]
    lows.append([min(x[i] for x in scheme.seen) for i in range(count)])
    *first_tries, last = dict.fromkeys((*low, *typical[count:]) for low in lows)
    for low in first_tries:
        try:
            return (probes := Probes(scheme, take, low)), probes.start(call, budget)
        except (Misfit, Unfolded, Raises):
            continue
    try:
        return (probes := Probes(scheme, take, last)), probes.start(call, budget)
    except Raises:
        raise Misfit("it raises at other sizes") from None


class Probes:
    """They hold no tensor of the caller's."""

    def __init__(self, scheme: Scheme, take: Take, low: Point) -> None:
        self.scheme, self._take, self._low = scheme, take, low
        self._changing: set[Hashable] = set()
        self._reads: dict[Hashable, set[Any]] = {}  # of the first probe
        self._found: dict[Point, Found] = {}
        self._pattern: Any = None
        self._confirmed = [[low[i], low[i] + 1] for i in scheme.integers]  # the least and greatest
        self._refuted: list[list[float]] = [[0, float("inf")] for _ in scheme.integers]

    def at(self, point: Point) -> Found:
        return build(self._pattern, point)

    def start(self, call: Invocation, budget: Budget) -> Sample:
        count = len(self.scheme.integers)
        points = corners(self._low, count)
        points += [self._low] * (len(self._low) > count)  # It gets other floats.
        points = [self._numbered(point, i) for i, point in enumerate(points)]
        while True:  # until no probe shows another read of a size that changes
            known, self._reads = len(self._changing), {}
            first = self._probe(call, points[0], budget)
            self._found = {points[0]: _found(first)}
            for point in reversed(points[1:]):
                if len(self._changing) == known:
                    self._found[point] = _found(self._probe(call, point, budget))
            if len(self._changing) == known:
                break
        self._found = {point: self._found[point] for point in points}
        is_final = self._fit()
        state = first.recording.state
        answers = {question: answer for question, (_, answer) in first.recording.probes.items()}
        about = (
            family_of(state)[0],
            [*self.scheme.others(state).items(), *self.scheme.terms.items()],
        )
        self._record = Record(
            Probes, about, self._low[:count], answers, graph_text(first.folded.graph)
        )
        self._confirmed = (is_final and self._record.load()) or self._confirmed
        for i in self.scheme.integers:
            self._extend(call, i, max(x[i] for x in self.scheme.seen), budget)
        return first

    def reach(self, call: Invocation, point: Point, budget: Budget) -> bool:
        """Whether the program is confirmed for a point, by now or by one more probe."""
        for i, (least, most) in enumerate(self._refuted):
            if not least < point[i] < most:
                return False
            try:
                self._extend(call, i, point[i], budget)
            except (Misfit, CompileError, Raises, OverBudget):
                self._refuted[i][point[i] > self._low[i]] = point[i]
                return False
        return True

    def _extend(self, call: Invocation, variable: int, size: int, budget: Budget) -> None:
        least, most = self._confirmed[variable]
        is_unseen = most == self._low[variable] + 1  # Two neighbours fit any formula.
        for probed_size in [size] * (size < least) + [max(round(_HEADROOM * size), most + 4)] * (
            size > most or is_unseen
        ):
            point = *self._low[:variable], probed_size, *self._low[variable + 1 :]
            point, known = self._numbered(point, len(self._found)), len(self._changing)
            found = _found(self._probe(call, point, budget))
            if len(self._changing) > known:
                raise Misfit("it reads a size that changes only now and then")
            is_final = self._fit({point: found})
            least, most = self._confirmed[variable] = [
                min(least, probed_size),
                max(most, probed_size),
            ]
            if is_final:
                self._record.save(self._confirmed)

    def _numbered(self, point: Point, number: int) -> Point:
        """Each probe has floats of its own, so that what is made from them shows."""
        return tuple(x * (1 + number / 1024) if type(x) is float else x for x in point)

    def _probe(self, call: Invocation, point: Point, budget: Budget) -> Sample:
        sample = self._take(call, Probe(self.scheme, point, {*self._changing}), budget)
        assert sample.recording.numbers is not None
        for read, sizes in sample.recording.numbers.reads.items():
            if self._reads.setdefault(read, sizes) != sizes:
                self._changing.add(read)
        return sample

    def _fit(self, more: dict[Point, Found] | None = None) -> bool:
        """Fit the program to all probes, and say whether the first few alone would give it."""
        found = self._found | (more or {})
        first, *others = found.values()
        if any(x.fixed != first.fixed for x in others):
            raise Misfit("what it gives, or a count of its iterations, is another at another size")
        fitter = Fitter([*found], len(self.scheme.integers))
        self._pattern = fitter.fit([x._replace(fixed=None) for x in found.values()])
        self._found = found
        return not fitter.needs_all


def _found(sample: Sample) -> Found:
    recording, numbers = sample.recording, sample.recording.numbers
    assert numbers is not None
    comparisons = [
        (name, Series(xs), Series([getattr(operator, name)(x, 0) for x in xs]))
        for (_, name), xs in numbers.comparisons.items()
    ]
    fixed = recording.template, recording.changed, numbers.counters, [*numbers.comparisons]
    return Found(sample.folded, comparisons, fixed)
