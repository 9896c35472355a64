"""A CPU's loops for the ops that only move and add up the pixels of a plane: padding and unfolding.

A task takes a few whole planes. Everything is a slice, so no pixel has an index of its own.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from loopgrad.ops.fused import runtime, tasks
from loopgrad.ops.fused.tasks import part, put, stored
from loopgrad.ops.pieces.dtypes import widen
from loopgrad.ops.pieces.window import Ints, Window

_TILE = 1 << 12  # values of a task's planes, which stay in the first cache


class Run(NamedTuple):
    """Places in a row along an axis, whose sources lie `step` apart. With no `lowest`, a filler."""

    start: int
    length: int
    lowest: int | None  # of the sources
    step: int = 1  # -1, 0 or 1

    @property
    def sources(self) -> tuple[int | None, int]:
        return self.lowest, self.length if self.step else 1


def runs_in(table: np.ndarray) -> list[Run]:
    """A table of sources, cut into runs."""
    runs, start = list[Run](), 0
    while start < len(table):
        steps = np.diff(table[start:], append=-2)
        step = int(steps[0]) if abs(steps[0]) <= 1 else 1
        length = 1 + int((steps != step).argmax())
        runs.append(Run(start, length, int(table[start : start + length].min()), step))
        start += length
    return runs


def have_work(x: Array, rank: int, batch: int) -> bool:
    """Whether there are enough planes of this rank for the cores."""
    return 2 * batch * math.prod(x.shape[: x.ndim - rank]) >= runtime.CORES


def extended(x: Array, axes: Sequence[Sequence[Run]], filler: np.ndarray | int = 0) -> Array:
    """Copy the last axes' pixels to their runs."""

    def write(y: Array, planes: Array, first: Array) -> Array:
        for runs in itertools.product(*axes):
            if any(run.lowest is None for run in runs):
                block = jnp.asarray(filler, x.dtype)
            else:
                block = jnp.flip(part(planes, None, *(x.sources for x in runs)), _axes(runs, -1))
            block = jnp.broadcast_to(block, (len(planes), *(run.length for run in runs)))
            y = put(y, block, first, *(run.start for run in runs))
        return y

    return _by_planes(write, x, len(axes), [sum(run.length for run in runs) for runs in axes])


def folded_in(y: Array, axes: Sequence[Sequence[Run]], sizes: Ints) -> Array:
    """The transpose of `extended`, for runs that all have sources."""

    def write(x: Array, planes: Array, first: Array) -> Array:
        total = widen(jnp.zeros((len(planes), *sizes), y.dtype))
        for runs in itertools.product(*axes):
            block = widen(part(planes, None, *((run.start, run.length) for run in runs)))
            block = jnp.flip(block, _axes(runs, -1))
            block = block.sum(_axes(runs, 0), block.dtype, keepdims=True)
            total = _added(total, block, 0, *(run.lowest for run in runs))
        return put(x, total, first)

    return _by_planes(write, y, len(axes), sizes)


def unfolded(x: Array, window: Window) -> Array:
    """From (..., *sizes) to (..., taps, *positions)."""
    phases = _Phases(window)

    def write(y: Array, planes: Array, first: Array) -> Array:
        split = stored(phases.split(planes))

        def one(tap: Array, y: Array) -> Array:
            phase, *starts = phases.corner(tap)
            spans = zip(starts, window.positions, strict=True)
            return put(y, part(split, None, (phase, 1), *spans), first, tap)

        return tasks.repeat(window.taps, one, y)

    return _by_planes(write, x, len(window.sizes), (window.taps, *window.positions))


def folded(y: Array, window: Window) -> Array:
    """The transpose of `unfolded`."""
    phases = _Phases(window)

    def write(x: Array, planes: Array, first: Array) -> Array:
        def add(tap: Array, total: Array) -> Array:
            return _added(total, widen(part(planes, None, (tap, 1))), 0, *phases.corner(tap))

        zeros = jnp.zeros((len(planes), math.prod(window.stride), *phases.sizes), y.dtype)
        return put(x, phases.joined(tasks.repeat(window.taps, add, widen(zeros))), first)

    return _by_planes(write, y, 1 + len(window.sizes), window.sizes)


class _Phases:
    """A padded plane, split by the stride, so that each tap reads neighbouring pixels."""

    def __init__(self, window: Window) -> None:
        self._window, self._rank = window, len(window.sizes)
        axes = [*zip(window.sizes, window.padding, window.stride, strict=True)]
        self.sizes = [-(-(size + 2 * pad) // stride) for size, pad, stride in axes]
        self._widths = [
            (pad, n * stride - size - pad)
            for n, (size, pad, stride) in zip(self.sizes, axes, strict=True)
        ]
        self._order = 0, *range(2, 2 * self._rank + 1, 2), *range(1, 2 * self._rank, 2)

    def corner(self, tap: Array) -> list[Array]:
        """A tap's phase, and where in that its first position reads."""
        window = self._window
        starts, phases = np.divmod(window.offsets() + window.padding, window.stride)
        table = np.column_stack([np.ravel_multi_index(tuple(phases.T), window.stride), starts])
        return [*part(jnp.asarray(table, np.int32), tap)]

    def split(self, planes: Array) -> Array:
        pairs = itertools.chain(*zip(self.sizes, self._window.stride, strict=True))
        padded = jnp.pad(planes, [(0, 0), *self._widths]).reshape(len(planes), *pairs)
        return padded.transpose(self._order).reshape(len(planes), -1, *self.sizes)

    def joined(self, split: Array) -> Array:
        window, count = self._window, len(split)
        mixed = split.reshape(count, *window.stride, *self.sizes).transpose(np.argsort(self._order))
        whole = mixed.reshape(count, *np.multiply(self.sizes, window.stride))
        whole = stored(whole) if max(window.stride) > 1 else whole
        return part(whole, None, *zip(window.padding, window.sizes, strict=True))


def _axes(runs: Sequence[Run], step: int) -> list[int]:
    return [axis for axis, run in enumerate(runs, 1) if run.step == step]


def _added(total: Array, block: Array, *starts: Array | int | None) -> Array:
    corner = jnp.stack([jnp.asarray(start, np.int32) for start in starts])
    numbers = lax.ScatterDimensionNumbers((*range(block.ndim),), (), (*range(block.ndim),))
    return lax.scatter_add(total, corner, block, numbers, mode="clip")


def _by_planes(
    write: Callable[[Array, Array, Array], Array], x: Array, rank: int, sizes: Sequence[int]
) -> Array:
    """Run `write(result, planes, first)` on blocks of planes, whose last axes become `sizes`."""
    leading = x.shape[: x.ndim - rank]
    planes = x.reshape(math.prod(leading), *x.shape[len(leading) :])
    smaller = min(planes.size // len(planes), math.prod(sizes))
    blocks, block = tasks.pieces(len(planes), _TILE // smaller)

    def step(place: list[Array], y: Array) -> Array:
        first = place[0] * block
        return write(y, part(planes, (first, block)), first)

    like = jax.ShapeDtypeStruct((len(planes), *sizes), x.dtype)
    return tasks.in_tasks(step, (blocks,), like).reshape(*leading, *sizes)
