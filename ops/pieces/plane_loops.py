"""A CPU's loops for reading planes at places that all channels share, and for the transpose.

A task turns a block of planes into rows of channels in its own memory, so that a tap moves a whole
vector. It then takes the points a few at a time. Nothing but the result is written out.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from loopgrad.ops.fused import tasks
from loopgrad.ops.fused.tasks import Span, add_to_rows, part, put, stored, stored_index, take_rows
from loopgrad.ops.pieces.blocking import sum_unrolled
from loopgrad.ops.pieces.dtypes import accumulator, widen

Taps = tuple[Array, Array | None]  # each (taps, points): the pixels, or -1 for a zero, and weights

_TILE = 1 << 12  # values of a few points, which stay in the first cache
_ROWS = 1 << 17  # values of a block of planes, which should stay in the second
_MOST_COPIED = 1 << 23  # values of a block's rows, in all the tasks that share it
_FEWEST_CHANNELS, _MOST_CHANNELS = 8, 32
_MANY_TAPS = 32  # Each block finds all the taps again, so with this many the blocks are wider.
_VECTOR = 4


@dataclass(frozen=True)
class PlaneLoops:
    """`x` is (channels, pixels) and `y` is (channels, points)."""

    pixels: int
    points: int
    taps: Callable[[Span], Taps]  # of some points. It runs inside a task.
    batch: int  # how many such images share the cores
    width: int = 1  # about how many taps a point has

    def read(self, x: Array) -> Array:
        """`y`, from each point's taps."""

        def write(y: Array, rows: Array, channels: Span, points: Span) -> Array:
            return put(y, self.blend(rows, points)[:, : channels[1]].T, channels[0], points[0])

        return self.over_points(x, self._block(len(x)), (len(x), self.points), x.dtype, write)

    def dots(self, x: Array, y: Array, count: int) -> Array:
        """The sums over channels of `read(x) * y`, for `count` sets of weights: (points, count)."""

        def write(sums: Array, rows: Array, channels: Span, points: Span) -> Array:
            (index, weights), given = self.taps(points), widen(part(y, channels, points))
            assert weights is not None
            blends = _blended(take_rows(rows, self._index(index)), weights)
            totals = (stored(blends[..., : channels[1]].mT) * given).sum(1)
            return put(sums, totals.T, channels[0] // channels[1], points[0])

        return self._summed_over_blocks(x, (self.points, count), write)

    def tap_dots(self, x: Array, y: Array) -> Array:
        """The gradient of the weights: (`width`, points)."""

        def write(sums: Array, rows: Array, channels: Span, points: Span) -> Array:
            values = take_rows(rows, self._index(self.taps(points)[0]).T)[..., : channels[1]]
            total = (values * stored(widen(part(y, channels, points)).T)[:, None]).sum(2)
            return put(sums, total.T, channels[0] // channels[1], 0, points[0])

        return self._summed_over_blocks(x, (self.width, self.points), write)

    def spread(self, y: Array) -> Array:
        """The transpose of `read`."""

        def terms(channels: Span, points: Span) -> Array:
            return stored(_as_rows(part(y, channels, points)))[None]

        block = self._block(len(y), self.batch)
        return self.scatter(len(y), block, y.dtype, terms, self._chunks(block)[1])

    def blend(self, rows: Array, points: Span) -> Array:
        """In a task: (points, channels)."""
        index, weights = self.taps(points)
        values = take_rows(rows, self._index(index))
        return values[0] if weights is None else _blended(values, weights)

    def over_points(
        self, x: Array, block: int, shape: tuple[int, ...], dtype: Any, write: Callable[..., Array]
    ) -> Array:
        """Run `write(result, rows, channels, points)` for all blocks of channels and of points."""
        blocks, (chunks, chunk) = -(-len(x) // block), self._chunks(block)
        parts, each = self.parts(chunks, block, blocks)

        def step(place: list[Array], result: Array) -> Array:
            channels = place[0] * block, block
            rows = rows_of(part(x, channels))

            def some(i: Array, result: Array) -> Array:
                return write(result, rows, channels, ((place[1] * each + i) * chunk, chunk))

            return tasks.repeat(each, some, result)

        return tasks.in_tasks(step, (blocks, parts), jax.ShapeDtypeStruct(shape, dtype))

    def parts(self, chunks: int, block: int, blocks: int = 1) -> tuple[int, int]:
        """How many tasks share a block's chunks, and how many each takes. Each has its own rows."""
        wanted = tasks.parts_for(block * self.points, blocks * self.batch)
        most = max(2, _MOST_COPIED // (block * self.pixels))
        return tasks.pieces(chunks, -(-chunks // min(wanted, most)))

    def scatter(
        self, count: int, block: int, dtype: Any, terms: Callable[[Span, Span], Array], chunk: int
    ) -> Array:
        """Sum `terms(channels, points)`, (taps or 1, points, channels), onto `count` planes."""
        chunks = -(-self.points // chunk)

        def step(place: list[Array], x: Array) -> Array:
            channels = place[0] * block, block

            def add(i: Array, rows: Array) -> Array:
                points = i * chunk, chunk
                (index, weights), values = self.taps(points), terms(channels, points)
                index = self._index(jnp.where(tasks.is_new(i, chunk, self.points), index, -1))
                if weights is not None:
                    values = values * stored(weights.astype(rows.dtype))[..., None]
                values = jnp.broadcast_to(values, (*index.shape, values.shape[2]))
                return add_to_rows(rows, index.T, values.swapaxes(0, 1))

            zeros = jnp.zeros((self.pixels + 1, row_length(block)), accumulator(dtype))
            return put(x, tasks.repeat(chunks, add, zeros)[:-1, :block].T, channels[0])

        like = jax.ShapeDtypeStruct((count, self.pixels), dtype)
        return tasks.in_tasks(step, (-(-count // block),), like)

    def _summed_over_blocks(
        self, x: Array, shape: tuple[int, ...], write: Callable[..., Array]
    ) -> Array:
        block = tasks.divisor(len(x), self._block(len(x)))
        sums = self.over_points(x, block, (len(x) // block, *shape), accumulator(x.dtype), write)
        return sum_unrolled(lambda each: each, sums).astype(x.dtype)

    def _index(self, index: Array) -> Array:
        """-1 becomes the row of zeros."""
        return stored_index(index, self.pixels + 1)

    def _block(self, channels: int, batch: int | None = None) -> int:
        """With a `batch`, there are also enough blocks for the cores."""
        most = np.clip(_ROWS // self.pixels, 2 * _FEWEST_CHANNELS, _MOST_CHANNELS)
        most = most if self.width < _MANY_TAPS else 2 * _MOST_CHANNELS
        if batch is not None:
            most = min(most, channels // tasks.parts_for(channels * self.points, batch))
        return tasks.pieces(channels, max(int(most), _FEWEST_CHANNELS), _FEWEST_CHANNELS)[1]

    def _chunks(self, block: int) -> tuple[int, int]:
        return tasks.pieces(self.points, min(256, max(16, _TILE // (block + 2 * self.width))), 16)


def _blended(values: Array, weights: Array) -> Array:
    """From (taps, points, channels) and (..., taps, points) to (..., points, channels)."""
    return (values * stored(weights.astype(values.dtype))[..., None]).sum(-3)


def row_length(channels: int) -> int:
    """A row fills whole vectors, unless it is so short that the vectors lie along the points."""
    return channels if channels <= 2 else channels + -channels % _VECTOR


def rows_of(planes: Array) -> Array:
    """In a task: a row for each pixel, and then one of zeros."""
    return jnp.pad(_as_rows(planes), [(0, 1), (0, 0)])


def _as_rows(planes: Array) -> Array:
    """The last channel is repeated, to fill a vector."""
    if (length := row_length(len(planes))) > len(planes):
        planes = take_rows(planes, lax.iota(np.int32, length))
    return widen(planes).T
