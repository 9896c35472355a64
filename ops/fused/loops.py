"""Write the loops of nests and scans around their points, for either target."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from loopgrad.ops.fused import arithmetic, transposes
from loopgrad.ops.fused import expressions as e
from loopgrad.ops.fused.emit import I32, Emitter, Point, Value, computed_for, type_of
from loopgrad.ops.fused.expressions import Axis, Buffer, Index, strides_of
from loopgrad.ops.fused.nests import Nest, Repeat, Statement, Store

# A loop is written out if that takes no more operations than this.
_MOST_WRITTEN_OUT = 64


class Range(NamedTuple):
    """A loop that takes `step` points at a time, and then any that are left over."""

    axis: Axis
    size: int
    step: int = 1
    unit: int = 1  # What is left over moves back, over points that are done, to a multiple of this.

    @property
    def counts(self) -> list[int]:
        """How many points it takes at once, in the loop and after it."""
        return [n for n in (self.step * (self.size >= self.step), self.size % self.step) if n]


@dataclass(frozen=True)
class Schedule:
    """The loops of a nest, outermost first. Points along `vector` share instructions.

    Points that are taken together along any other axis only share their loads.
    """

    outer: Sequence[Range]
    inner: Sequence[Range]
    vector: Axis | None = None
    given: Mapping[Axis, Value] = field(default_factory=dict)  # the axes that have no loop
    # The accesses whose neighbouring elements go to neighbouring points, and not along a vector.
    transposed: Sequence[tuple[Buffer, Index]] = ()
    written_out: Axis | None = None  # a short innermost loop


Place = dict[Axis, tuple[Value, int]]  # by axis: the first position, and how many are taken


def write_steps(
    emitter: Emitter, scan: Repeat, write: Callable[[Sequence[Statement]], None]
) -> None:
    b, length = emitter.builder, Point(emitter, {}).value(scan.length)
    with emitter.loop(I32(0), length) as step:
        last = b.sub(length, I32(1), flags=["nsw"])
        emitter.counters[scan.counter] = b.sub(last, step, flags=["nsw"]) if scan.reverse else step
        write(scan.body)
    del emitter.counters[scan.counter]


def digits(emitter: Emitter, number: Value, sizes: Sequence[int]) -> list[Value]:
    """The place in a box that a number stands for, in row-major order."""
    b, pairs = emitter.builder, zip(strides_of(sizes), sizes, strict=True)
    return [b.urem(b.udiv(number, I32(stride)), I32(size)) for stride, size in pairs]


def write_nest(emitter: Emitter, nest: Nest, schedule: Schedule) -> None:
    _Writer(emitter, nest, schedule).run()


class _Writer:
    def __init__(self, emitter: Emitter, nest: Nest, schedule: Schedule) -> None:
        self._emitter, self._nest, self._schedule = emitter, nest, schedule
        self._lanes = {axis.lane for axis in nest.axes}
        self._reductions = [store for store in nest.stores if store.reduction]
        trips = math.prod(-(-x.size // x.step) for x in (*schedule.outer, *schedule.inner))
        self._is_written_out = trips * len(nest.nodes) <= _MOST_WRITTEN_OUT

    def run(self) -> None:
        given = {axis: (position, 1) for axis, position in self._schedule.given.items()}
        write = self._transposing if self._schedule.transposed else self._outer_point
        self._over(self._schedule.outer, given, write)

    def _over(self, ranges: Sequence[Range], place: Place, write: Callable[[Place], None]) -> None:
        if not ranges:
            return write(place)
        (axis, size, step, unit), rest = ranges[0], ranges[1:]
        is_written_out = self._is_written_out or axis == self._schedule.written_out
        stop = 0 if is_written_out or size < 2 * step else size - size % step
        if stop:
            with self._emitter.loop(I32(0), I32(stop), step) as i:
                self._over(rest, place | {axis: (i, step)}, write)
        for start in range(stop, size, step):
            count = min(step, size - start)
            back = min(start, -count % unit)
            self._over(rest, place | {axis: (I32(start - back), count + back)}, write)

    def _points(self, place: Place) -> list[Point]:
        b, vector = self._emitter.builder, self._schedule.vector
        places: list[tuple[dict[Axis, Value], int]] = [({}, 0)]
        for axis, (first, count) in place.items():
            widths = self._widths(count) if axis == vector else [1] * count
            offsets = itertools.accumulate(widths[:-1])
            positions = [first, *[b.add(first, I32(k), flags=["nsw"]) for k in offsets]]
            pairs = [*zip(positions, widths, strict=True)]
            places = [(x | {axis: at}, max(n, width)) for x, n in places for at, width in pairs]
        return [Point(self._emitter, x, vector, width * (width > 1)) for x, width in places]

    def _widths(self, count: int) -> list[int]:
        """LLVM takes a running sum apart in each step, unless its length is a power of two."""
        if not self._reductions or self._schedule.vector in self._nest.inner:
            return [count]
        return [1 << bit for bit in reversed(range(count.bit_length())) if count >> bit & 1]

    def _outer_point(self, place: Place) -> None:
        emitter, b, points = self._emitter, self._emitter.builder, self._points(place)
        across = [x for x in self._schedule.inner if x.axis == self._schedule.vector]
        widths = [n * (n > 1) for n in across[0].counts] if across else []
        totals = {}
        for k, point in enumerate(points):
            for store in self._reductions:
                first = point.value(arithmetic.identity(str(store.reduction), store.buffer.dtype))
                for width in widths or [point.width]:
                    start = emitter.spread(first, width)
                    totals[k, store, width] = emitter.variable(start.type), start.type
                    b.store(start, totals[k, store, width][0])

        def inner_point(place: Place) -> None:
            for k, point in enumerate(self._points(place)):
                self._store(point)
                for store in self._reductions:
                    slot, kind = totals[k, store, point.width]
                    b.store(self._joined(store, b.load(slot, typ=kind), point), slot)

        self._over(self._schedule.inner, place, inner_point)
        for k, point in enumerate(points):
            for store in self._reductions:
                parts = [
                    b.load(slot, typ=kind)
                    for slot, kind in (totals[k, store, n] for n in widths or [point.width])
                ]
                point.store(store, self._across(store, parts) if across else parts[0], self._lanes)

    def _transposing(self, place: Place) -> None:
        """Such a nest has no inner axes, and reads no buffer that it writes."""
        emitter, points = self._emitter, self._points(place)
        for first in range(0, len(points), transposes.GROUP):
            group = points[first : first + transposes.GROUP]
            shared = self._schedule.transposed if group[0].width and len(group) > 1 else ()
            for access in (x for x in self._nest.loads if x in shared):
                for point, x in zip(group, transposes.load(emitter, group, *access), strict=True):
                    point.values[e.load(*access)] = x
            for store in self._nest.stores:
                values = [point.value(store.value) for point in group]
                if store[:2] in shared:
                    transposes.store(emitter, group, store.buffer, store.place, values)
                    continue
                for point, x in zip(group, values, strict=True):
                    point.store(store, x, self._lanes)

    def _store(self, point: Point) -> None:
        """A buffer that the nest also loads is written last."""
        stores = [store for store in self._nest.stores if not store.reduction]
        for store in self._nest.stores:
            is_late = store.buffer in self._nest.reads
            for x in computed_for(store) if is_late or store.reduction != "dot" else ():
                point.value(x)
            if not (is_late or store.reduction):
                point.store(store, point.value(store.value), self._lanes)
        for store in stores:
            if store.buffer in self._nest.reads:
                point.store(store, point.value(store.value), self._lanes)

    def _joined(self, store: Store, total: Value, point: Point) -> Value:
        dtype, x = store.buffer.dtype, store.value
        if store.reduction == "dot" and x.op == "mul" and dtype.kind == "f":
            return self._emitter.evaluate(arithmetic.fused, dtype, *map(point.value, x.args), total)
        return self._join(store, total, point.value(x))

    def _join(self, store: Store, a: Value, b: Value) -> Value:
        join = functools.partial(arithmetic.joined, store.reduction)
        return self._emitter.evaluate(join, store.buffer.dtype, a, b)

    def _across(self, store: Store, parts: list[Value]) -> Value:
        """Join all the elements of some vectors, by halves."""
        emitter, scalar, totals = self._emitter, type_of(store.buffer.dtype), []
        for x in parts:
            while x.type != scalar and x.type.count > 1:
                half = x.type.count // 2
                totals += (
                    [emitter.builder.extract_element(x, I32(2 * half))] if x.type.count % 2 else []
                )
                x = self._join(store, *[emitter.pick(x, range(k, k + half)) for k in (0, half)])
            totals.append(x if x.type == scalar else emitter.builder.extract_element(x, I32(0)))
        return functools.reduce(functools.partial(self._join, store), totals)
