"""Decide how a CPU runs a scan: its tiles of lanes, its buffers' layout, and each nest's loops.

Every choice is made by one rough count of cycles.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from loopgrad.ops.fused import expressions as e
from loopgrad.ops.fused import nests
from loopgrad.ops.fused.emit import I32, LONGEST_SHUFFLE, computed_for, operands
from loopgrad.ops.fused.expressions import Axis, Buffer, Index
from loopgrad.ops.fused.loops import Range, Schedule
from loopgrad.ops.fused.nests import Nest, Statement
from loopgrad.ops.fused.transposes import GROUP

# The cycles of an op on one vector, if they are not `_PLAIN`. A library's call is for each element.
_CYCLES = {"exp": 12, "expm1": 12, "log": 20, "log1p": 30, "tanh": 20, "div": 5, "sqrt": 8}
_PLAIN, _CALL, _GATHERED, _SCATTERED, _ACROSS, _LOOP = 0.5, 40, 1.5, 3, 6, 4
_FAR, _BLOCK = 1.5, 6  # What a load from a matrix adds, and how many rows of a product share it
_NEW_ROW, _WAKING = 100, 300_000  # A stream's jump to its next row, and a sleeping thread's start
# How much slower a tile's step is once its buffers pass so many bytes.
_CACHES = (2 << 20, 3.0), (512 << 10, 2.0), (32 << 10, 1.25), (0, 1.0)
CACHE_LINE = 64  # bytes
_PAGE = 4096  # Rows that lie whole pages apart evict each other from the cache.
_LIGHT = 8  # A nest with no more cycles than this waits for its sums, unless it has several.


class Processor(NamedTuple):
    vector_bytes: int
    registers: int
    threads: int


@dataclass(frozen=True)
class Tiling:
    """A task takes a tile of the lanes. In its buffers, the `innermost` axis of lanes lies last."""

    lanes: tuple[int, ...]
    tile: tuple[int, ...]
    innermost: int | None

    @property
    def counts(self) -> list[int]:
        return [-(-size // n) for size, n in zip(self.lanes, self.tile, strict=True)]

    def size(self, axis: Axis) -> int:
        return axis.size if axis.lane is None else self.tile[axis.lane]

    def shape(self, buffer: Buffer) -> list[int]:
        pairs = zip(buffer.shape, buffer.lanes, strict=True)
        return [size if lane is None else self.tile[lane] for size, lane in pairs]

    def bytes(self, buffer: Buffer) -> int:
        return math.prod(self.shape(buffer)) * buffer.dtype.itemsize

    def strides(self, buffer: Buffer) -> list[int]:
        if not buffer.is_local:
            return e.strides_of(buffer.shape)
        shape, is_last = (
            self.shape(buffer),
            [x is not None and x == self.innermost for x in buffer.lanes],
        )
        order = sorted(range(len(shape)), key=is_last.__getitem__)
        strides = e.strides_of([shape[dim] for dim in order])
        return [strides[order.index(dim)] for dim in range(len(shape))]


class _Access(NamedTuple):
    buffer: Buffer
    place: Index
    terms: list[tuple[int, Axis, int]]  # a dimension, an axis, and its factor there
    irregular: frozenset[Axis]  # These move it in some other way.
    axes: frozenset[Axis]
    is_store: bool


class Profile:
    """What the count needs to know of a nest, under any tiling."""

    def __init__(self, nest: Nest) -> None:
        nodes = [*e.walk([x for store in nest.stores for x in computed_for(store)], (), operands)]
        self.nest = nest
        # What no inner axis changes is computed outside their loops.
        self._ops = [x for x in nodes if x.args and x.op != "load" and self.is_repeated(x.axes)]
        self.cycles = self.cycles_along(None)
        self.calls = sum(x.op == "call" for x in nodes)
        self.itemsize = max(4, *(x.dtype.itemsize for x in nodes if x.axes or x is nodes[-1]))
        self.as_numbers = {x.value for x in nodes if x.op == "axis"}
        self.accesses = [_access(*pair, False) for pair in nest.loads]
        self.accesses += [_access(s.buffer, s.place, True) for s in nest.stores]
        self.may_transpose = not (
            nest.inner or nest.reads & nest.writes or any(s.mask for s in nest.stores)
        )

    def may_be_vector(self, axis: Axis) -> bool:
        """The cells of one of a scatter's slices are all different, so they need no order."""
        if self.nest.reduces or axis in self.nest.outer:
            return True
        stores = (x for x in self.accesses if x.is_store)
        return all(x.irregular and axis in x.axes - x.irregular for x in stores)

    def cycles_along(self, vector: Axis | None) -> float:
        """Without the scalar work, such as on an index, that a whole vector shares."""
        ops = (x for x in self._ops if vector is None or vector in x.axes)
        return sum(_CYCLES.get(x.op, _PLAIN) for x in ops)

    def is_repeated(self, axes: frozenset[Axis]) -> bool:
        return not (self.nest.inner and axes.isdisjoint(self.nest.inner))


def _access(buffer: Buffer, index: Index, is_store: bool) -> _Access:
    terms = [(dim, x, n) for dim, i in enumerate(index) for x, n in e.terms_of(i)[0]]
    irregular = frozenset[Axis]().union(*[x.axes for _, x, _ in terms if x.op != "axis"])
    steps = [(dim, x.value, n) for dim, x, n in terms if x.op == "axis"]
    return _Access(buffer, index, steps, irregular, irregular | {x for _, x, _ in steps}, is_store)


def best_tiling(
    body: Sequence[Statement], lanes: tuple[int, ...], steps: int, processor: Processor
) -> tuple[Tiling, float]:
    """With the cycles that the scan then takes."""
    runs = [(Profile(nest), times) for nest, times in nests.nests_in(body, steps)]
    buffers = nests.buffers_in(body)
    rows = sum(times * sum(x.buffer.is_stack for x in each.accesses) for each, times in runs)

    def cycles(tiling: Tiling) -> float:
        work = sum(times * _best_vector(x, tiling, processor)[0] for x, times in runs)
        held = sum(tiling.bytes(x) for x in buffers if x.is_local)
        slowing = next(factor for size, factor in _CACHES if held >= size)
        tasks = math.prod(tiling.counts)
        waking = _WAKING * (min(tasks, processor.threads) > 1)
        return (
            -(-tasks // processor.threads) * (work * slowing + rows * _NEW_ROW * (tasks > 1))
            + waking
        )

    costs = {tiling: cycles(tiling) for tiling in dict.fromkeys(_tilings(lanes, processor))}
    return min(costs.items(), key=lambda pair: pair[1])


def _tilings(lanes: tuple[int, ...], processor: Processor) -> Iterator[Tiling]:
    """The outermost lanes are cut first, so that a tile lies together in memory."""
    width = processor.vector_bytes // 4
    for innermost in (None, *range(len(lanes))):
        order = sorted(range(len(lanes)), key=lambda lane: lane == innermost)
        for tasks in (1, *(processor.threads << shift for shift in (0, 1, 2, 4, 6, 10))):
            tile = [*lanes]
            for lane in order:
                size = -(-lanes[lane] // tasks)
                if lane == order[-1] and (lane == innermost or size > width):
                    size += -size % width
                tile[lane] = min(size, lanes[lane])
                tasks = -(-tasks // -(-lanes[lane] // tile[lane]))
            yield Tiling(lanes, tuple(tile), innermost)


def _best_vector(
    profile: Profile, tiling: Tiling, processor: Processor
) -> tuple[float, list[Axis]]:
    """The cycles of one tile's run of a nest, and the axes that its vectors lie along."""
    nest, steps = profile.nest, _steps(profile, tiling)
    points, results = (math.prod(map(tiling.size, axes)) for axes in (nest.axes, nest.outer))
    options: list[tuple[float, list[Axis]]] = []
    for axis in reversed(nest.axes):
        if tiling.size(axis) == 1 or not profile.may_be_vector(axis):
            continue
        group = _contiguous(profile, tiling, steps, axis)
        size, width = math.prod(map(tiling.size, group)), processor.vector_bytes // profile.itemsize
        each, trips = profile.cycles + _CALL * profile.calls * min(size, width), -(-size // width)
        once: float = _ACROSS * (axis in nest.inner) * sum(bool(x.reduction) for x in nest.stores)
        along, transposed = _transposed(profile, tiling, steps, group)
        for access, step in zip(profile.accesses, steps, strict=True):
            cost = _access_cycles(access, axis, step[axis], min(size, width))
            if along and access in transposed:
                cost = 1 + (1 + access.is_store / 2) * min(size, width) / min(
                    GROUP, tiling.size(along)
                )
            if not profile.is_repeated(access.axes):
                once += cost if axis in nest.inner else cost * trips / size
            elif nest.is_product:  # One load serves a block of results, but may come from far.
                sharing = math.prod(tiling.size(x) for x in nest.outer if x not in access.axes)
                is_far = not access.buffer.is_local and axis in access.axes
                each += (cost + _FAR * is_far) / min(sharing, _BLOCK)
            else:
                each += cost
        options.append((points / size * trips * each + results * once + _LOOP, group))
    each = profile.cycles + _CALL * profile.calls + _PLAIN * len(steps)
    return min([*options, (points * each + _LOOP, [])], key=lambda option: option[0])


def _steps(profile: Profile, tiling: Tiling) -> list[Counter[Axis]]:
    """For each access, how many elements it moves on along each axis."""
    steps = []
    for access in profile.accesses:
        strides, step = tiling.strides(access.buffer), Counter[Axis]()
        for dim, axis, factor in access.terms:
            step[axis] += strides[dim] * factor
        steps.append(step)
    return steps


def _transposed(
    profile: Profile, tiling: Tiling, steps: list[Counter[Axis]], vector: list[Axis]
) -> tuple[Axis | None, list[_Access]]:
    """The accesses that are strided along the vectors, and the axis along which they are not."""
    found: dict[Axis, list[_Access]] = {}
    for access, step in zip(profile.accesses, steps, strict=True):
        least = 1 if access.is_store else LONGEST_SHUFFLE - 1
        is_own = not access.is_store or access.buffer.is_local or not tiling.lanes
        if (
            profile.may_transpose
            and is_own
            and step[vector[0]] > least
            and access.buffer.dtype != e.BOOL
        ):
            for axis in (x for x, n in step.items() if n == 1 and tiling.size(x) > 1):
                if axis not in vector and access.irregular.isdisjoint((axis, *vector)):
                    found.setdefault(axis, []).append(access)
    return max(found.items(), key=lambda pair: len(pair[1]), default=(None, []))


def _access_cycles(access: _Access, axis: Axis, step: int, width: int) -> float:
    if axis not in access.irregular and step in (0, 1):
        return _PLAIN * (width.bit_count() if step else 1)
    if access.is_store:
        return _SCATTERED * width + 4
    is_near = axis not in access.irregular and abs(step) <= LONGEST_SHUFFLE
    return 1.5 * abs(step) if is_near else _GATHERED * width + 4


def _contiguous(
    profile: Profile, tiling: Tiling, steps: list[Counter[Axis]], axis: Axis
) -> list[Axis]:
    """An axis, and the others that go on where it ends in every buffer."""
    nest, group, size = profile.nest, [axis], tiling.size(axis)
    for other in reversed(nest.axes if axis not in profile.as_numbers else ()):
        if (
            other == axis
            or other in profile.as_numbers
            or (other in nest.inner) != (axis in nest.inner)
        ):
            continue
        if tiling.size(other) > 1 and all(step[other] == size * step[axis] for step in steps):
            group.append(other)
            size *= tiling.size(other)
    return group


def schedule(nest: Nest, tiling: Tiling, processor: Processor) -> Schedule:
    profile = Profile(nest)
    group = _best_vector(profile, tiling, processor)[1]
    sizes = {axis: tiling.size(axis) for axis in nest.axes if axis not in group}
    steps, vector = dict.fromkeys(sizes, 1), group[0] if group else None
    width, sums = processor.vector_bytes // profile.itemsize, 1
    is_light = profile.cycles_along(vector) <= _LIGHT
    if nest.reduces and is_light and not profile.calls:
        sums = processor.registers * 3 // 4 if nest.is_product else 4
    others = [axis for axis in nest.outer if axis not in group and sizes[axis] > 1]
    # Points that are taken together along one of these share a load of a vector.
    loaded = [x for x in profile.accesses if vector in x.axes and not x.is_store]
    sharing = [axis for axis in others if any(axis not in x.axes for x in loaded)]
    transposed = list[_Access]()
    if vector is not None:
        sizes[vector] = size = math.prod(map(tiling.size, group))
        most = processor.registers // (8 if sharing or not nest.is_product else 2)
        vectors = min(sums, most, -(-size // width))
        if vector in nest.inner:
            vectors = 1 if size < 8 * width else min(vectors, processor.registers // 8)
        elif nest.is_product and size % (vectors * width) == width and vectors < sums:
            vectors += size < (vectors + 2) * width  # A lone last vector would share few loads.
        steps[vector], sums = vectors * width, min(8, sums // vectors)
        strides = _steps(profile, tiling)
        along, transposed = _transposed(profile, tiling, strides, group)
        if along is not None:
            pairs = zip(profile.accesses, strides, strict=True)
            clashes = any(
                n[along] and not n[along] * x.buffer.dtype.itemsize % _PAGE for x, n in pairs
            )
            steps[along] = GROUP if clashes or not is_light else CACHE_LINE // profile.itemsize
    if others and sums > 1:
        size = sizes[
            axis := max(reversed(sharing or others), key=lambda axis: min(sizes[axis], sums))
        ]
        steps[axis] = next((n for n in range(sums, (sums - 1) // 2, -1) if not size % n), sums)
    # A scatter finds a row's place once, and then goes along it.
    is_scatter = not nest.reduces and any(x.is_store and x.irregular for x in profile.accesses)
    inside = {*nest.inner, *[vector] * (is_scatter and bool(nest.inner))}
    may_repeat = vector in nest.outer and not nest.reads & nest.writes and not is_scatter
    units = {vector: width} if may_repeat else {}
    outer, inner = (
        [
            Range(axis, sizes[axis], steps[axis], units.get(axis, 1))
            for axis in sizes
            if (axis in inside) == is_inner
        ]
        for is_inner in (False, True)
    )
    given = dict.fromkeys(group[1:], I32(0))
    is_short = (
        inner
        and any(x.irregular for x in profile.accesses)
        and inner[-1].size <= GROUP * inner[-1].step
    )
    written_out = inner[-1].axis if is_short else None
    return Schedule(outer, inner, vector, given, [x[:2] for x in transposed], written_out)
