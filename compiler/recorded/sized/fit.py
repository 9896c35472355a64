"""Find how a program depends on its sizes, by comparing its probes part by part.

This is anti-unification. Where the probes agree, the result is what they share. Where they differ,
it is a `Formula`, which builds that part for any point. An integer has to be a polynomial in which
no variable is raised to a power, and a long sequence has to be a few arithmetic progressions.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loopgrad.compiler.errors import Site
from loopgrad.compiler.ir import primitives as p
from loopgrad.compiler.ir.contexts import Context
from loopgrad.compiler.ir.graphs import Call, Graph, Value, contents
from loopgrad.compiler.sizes import Point

_BY_FIELDS = Call, Graph, p.Loop, p.Custom, Context
_MOST_RUNS = 8


class Misfit(Exception):
    """The probes differ in a way that no formula gives, or a formula has no value at a point."""


class Series(NamedTuple):
    """A sequence whose length may change."""

    items: Sequence[Any]


class Formula(NamedTuple):
    make: Callable[[Point, dict[int, Any]], Any]  # It also gets what has been built so far.


def build(pattern: Any, point: Point, built: dict[int, Any] | None = None) -> Any:
    """What `Fitter.fit` has found, at a point. Parts that were one object are one again."""
    if type(pattern) is not Formula:
        return pattern
    built = {} if built is None else built
    if id(pattern) not in built:
        built[id(pattern)] = pattern.make(point, built)
    return built[id(pattern)]


def corners(low: Point, count: int) -> list[Point]:
    """The points that a `Fitter` starts with. Each of `count` variables is as it is, or 1 more."""
    steps = itertools.product((0, 1), repeat=count)
    return [tuple(map(sum, itertools.zip_longest(low, step, fillvalue=0))) for step in steps]


class Fitter:
    """The polynomials follow from the first points, which are `corners`. The rest confirm them."""

    def __init__(self, points: Sequence[Point], count: int) -> None:
        self._points, self._count = points, count
        self._objects: dict[int, tuple[Sequence[Any], Any]] = {}
        self._integers: dict[tuple[int, ...], Formula] = {}
        self.needs_all = False  # A formula holds part of a later probe.

    def fit(self, items: Sequence[Any]) -> Any:
        """One item for each point."""
        first, kind = items[0], type(items[0])
        if any(type(x) is not kind for x in items):
            raise Misfit(f"a {kind.__name__} is something else at another size")
        if kind is Value or kind in _BY_FIELDS:
            return self._object(items)
        if kind is Site:
            return first
        if kind is Series:
            return _combined(Series, [self._series([x.items for x in items])], first)
        if kind is p.Starts:
            return _combined(p.Starts, [self._series([x.places for x in items])], first)
        if kind is p.Expected:
            return self._expected(items)
        if kind is Tensor:
            return self._table(items)
        if kind is dict:
            return _combined(dict, [self.fit([[*x.items()] for x in items])], first)
        if isinstance(first, tuple | list):
            if any(len(x) != len(first) for x in items):
                raise Misfit("it makes more calls, or gives more tensors, at another size")
            parts = [self.fit(column) for column in zip(*items, strict=True)]
            return _combined(lambda *new: getattr(kind, "_make", kind)(new), parts, first)
        return first if all(_is_same(x, first) for x in items) else self._number(items)

    def _object(self, items: Sequence[Any]) -> Any:
        """One with an identity, which has to have the same counterparts wherever it stands."""
        if id(first := items[0]) not in self._objects:
            names = (
                ["meta"] if type(first) is Value else [x.name for x in dataclasses.fields(first)]
            )
            parts = [self.fit([getattr(x, name) for x in items]) for name in names]

            def make(*new: Any) -> Any:
                return type(first)(**dict(zip(names, new, strict=True)))

            self._objects[id(first)] = items, _combined(make, parts, first)
        known, pattern = self._objects[id(first)]
        if any(a is not b for a, b in zip(known, items, strict=True)):
            raise Misfit("a call takes another tensor at another size")
        return pattern

    def _number(self, items: Sequence[Any]) -> Formula:
        if type(items[0]) is int:
            if (key := tuple(items)) not in self._integers:
                self._integers[key] = self._polynomial(key)
            return self._integers[key]
        for i, column in enumerate(zip(*self._points, strict=True)):
            if type(items[0]) is type(column[0]) is float and [*items] == [*column]:
                return Formula(lambda point, _, i=i: point[i])  # type: ignore[misc]
        raise Misfit(f"{items[0]!r} is something else at another size")

    def _polynomial(self, values: Sequence[int]) -> Formula:
        """Each corner gives the coefficient of the variables that it has raised."""
        low, terms = self._points[0], list[tuple[int, list[int]]]()

        def at(point: Point, _: Any = None) -> int:
            return sum(c * math.prod([point[i] - low[i] for i in each]) for c, each in terms)

        for point, value in zip(self._points[: 1 << self._count], values, strict=False):
            if rest := value - at(point):
                terms.append((rest, [i for i in range(self._count) if point[i] != low[i]]))
        if [*map(at, self._points)] != [*values]:
            raise Misfit("a number does not grow evenly with the sizes")
        return Formula(at)

    def _series(self, rows: Sequence[Sequence[Any]]) -> Any:
        """Runs of even steps, or else always the start or the end of one sequence."""
        spelled = [[*map(repr, row)] for row in rows]
        if all(row == spelled[0] for row in spelled):
            return rows[0]
        try:
            return _combined(_expanded, [self.fit([*map(_runs, rows)])], None)
        except Misfit:
            length, self.needs_all = self.fit([*map(len, rows)]), True
        longest = max(range(len(rows)), key=lambda i: len(rows[i]))
        for step in (1, -1):
            whole = spelled[longest][::step]
            if all(row[::step] == whole[: len(row)] for row in spelled):
                return _combined(_part_of, [rows[longest], step, length], None)
        raise Misfit("the numbers of its iterations are others at another size")

    def _table(self, items: Sequence[Tensor]) -> Any:
        first, kinds = items[0], {(x.dtype, x.device, x.ndim) for x in items}
        if len(kinds) == 1 and len({(x.shape, contents(x)) for x in items}) == 1:
            return first
        if len(kinds) > 1 or first.ndim != 1:
            raise Misfit("a constant is another at another size")

        def make(numbers: Sequence[Any]) -> Tensor:
            with torch.inference_mode(False):
                return torch.tensor(numbers, dtype=first.dtype, device=first.device)

        return _combined(make, [self._series([x.tolist() for x in items])], first)

    def _expected(self, items: Sequence[p.Expected]) -> Any:
        def columns(x: p.Expected) -> list[list[Series]]:
            reads = zip(*x.by_iteration, strict=True)
            return [[*map(Series, zip(*read, strict=True))] for read in reads]

        def make(reads: list[list[Series]]) -> p.Expected:
            return p.Expected([[*map(p.Outcome, a.items, b.items)] for a, b in reads])

        return _combined(make, [self.fit([*map(columns, items)])], items[0])


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (repr(a) == repr(b) if type(a) is float else (a == b) is True)


def _combined(make: Callable[..., Any], parts: list[Any], same: Any) -> Any:
    """`make` of the parts, which is `same` if none of them changes."""
    if not any(type(x) is Formula for x in parts):
        return same
    return Formula(lambda point, built: make(*[build(x, point, built) for x in parts]))


def _runs(items: Sequence[Any]) -> list[list[Any]]:
    """Each run as its first item, its step and its length. Only integers have a step."""
    runs: list[list[Any]] = []
    for x in items:
        run: list[Any] = runs[-1] if runs else [object(), 0, 0]
        first, step, count = run
        if type(x) is type(first) is int and (count == 1 or x == first + step * count):
            run[1:] = (x - first) // count, count + 1
        elif repr(x) == repr(first) and not step:
            run[2] += 1
        elif len(runs) < _MOST_RUNS:
            runs.append([x, 0, 1])
        else:
            raise Misfit
    return runs


def _expanded(runs: list[list[Any]]) -> list[Any]:
    items: list[Any] = []
    for first, step, count in runs:
        items += range(first, first + step * count, step) if step else [first] * count
    return items


def _part_of(whole: Sequence[Any], step: int, length: int) -> Sequence[Any]:
    if length > len(whole):
        raise Misfit("its table ends")
    return whole[::step][:length][::step]
