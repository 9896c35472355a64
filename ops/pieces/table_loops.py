"""A CPU's loops for a convolution through a fixed table."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from loopgrad.ops.fused import tasks
from loopgrad.ops.fused.tasks import Span, part, put, stored
from loopgrad.ops.pieces.dtypes import accumulator, widen
from loopgrad.ops.pieces.gather import FixedMap
from loopgrad.ops.pieces.plane_loops import PlaneLoops, row_length, rows_of

_POSITIONS = 48  # at a time


@dataclass(frozen=True)
class TableLoops:
    """They take one image. The columns of a few positions stay in the first cache."""

    reader: FixedMap
    taps: int
    channels: int
    batch: int

    def forward(self, matrix: Array, x: Array) -> Array:
        parts, each = self._parts

        def step(place: list[Array], y: Array) -> Array:
            rows = rows_of(x)

            def some(i: Array, y: Array) -> Array:
                start = self._start(place[0] * each + i)
                return put(y, (self._columns(rows, start) @ matrix).T, 0, start)

            return tasks.repeat(each, some, y)

        like = jax.ShapeDtypeStruct((matrix.shape[1], self._positions), x.dtype)
        return tasks.in_tasks(step, (parts,), like)

    def weight_gradient(self, x: Array, y: Array) -> Array:
        """With a first axis that is yet to be summed."""
        (parts, each), chunk = self._parts, self._chunk
        like = jax.ShapeDtypeStruct((parts, len(y), self.taps * len(x)), accumulator(x.dtype))

        def step(place: list[Array], sums: Array) -> Array:
            rows = rows_of(x)

            def add(i: Array, total: Array) -> Array:
                first = place[0] * each + i
                start, is_new = self._start(first), tasks.is_new(first, chunk, self._positions)
                columns = self._columns(rows, start, is_new)
                some = jnp.where(is_new, widen(part(y, None, (start, chunk))), 0)
                return total + stored(some) @ columns

            zeros = jnp.zeros(like.shape[1:], like.dtype)
            return put(sums, tasks.repeat(each, add, zeros), place[0])

        return tasks.in_tasks(step, (parts,), like)

    def image_gradient(self, weight: Array, y: Array) -> Array:
        by_tap = weight.reshape(len(weight), self.taps, self.channels)
        matrix = lax.collapse(
            jnp.pad(by_tap, [(0, 0), (0, 0), (0, row_length(self.channels) - self.channels)]), 1
        )

        def terms(_: Span, reads: Span) -> Array:
            some = stored(widen(part(y, None, (reads[0] // self.taps, self._chunk))))
            columns = lax.dot_general(some, matrix, (((0,), (0,)), ((), ())))
            return columns.reshape(1, reads[1], -1)

        return self._loops.scatter(
            self.channels, self.channels, y.dtype, terms, self._chunk * self.taps
        )

    def _columns(self, rows: Array, start: Array, is_read: Array | None = None) -> Array:
        values = self._loops.blend(
            rows[:, : self.channels], (start * self.taps, self._chunk * self.taps)
        )
        if is_read is not None:
            values = jnp.where(
                is_read[:, None, None], values.reshape(self._chunk, self.taps, -1), 0
            )
        return stored(values).reshape(self._chunk, -1)

    def _start(self, chunk: Array) -> Array:
        return jnp.minimum(chunk * self._chunk, self._positions - self._chunk)

    @property
    def _loops(self) -> PlaneLoops:
        return PlaneLoops(self.reader.sources, self.reader.outputs, self.reader.taps, self.batch)

    @property
    def _positions(self) -> int:
        return self.reader.outputs // self.taps

    @property
    def _chunk(self) -> int:
        return min(_POSITIONS, self._positions)

    @property
    def _parts(self) -> tuple[int, int]:
        """How many tasks an image has, and how many chunks each of those takes."""
        return self._loops.parts(-(-self._positions // self._chunk), self.channels)
