"""A CPU's loops for the products of `shifts.py`.

A task takes a band of rows. It copies what it shifts into its own memory, with zeros around, so
that each tap is one offset into a flat plane.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from loopgrad.ops.fused import tasks
from loopgrad.ops.fused.tasks import part, put, stored
from loopgrad.ops.pieces.dtypes import widen
from loopgrad.ops.pieces.window import Ints

_BAND = 1 << 15  # values of a task, which should stay in a core's second cache
_CHANNELS = 24  # at a time, where they do not mix


@dataclass(frozen=True)
class ShiftLoops:
    """At each position, tap `t` reads phase `phases[t]` of an image at `position + shifts[t]`.

    An image is (channels, phases, *sizes).
    """

    phases: np.ndarray
    shifts: np.ndarray
    positions: Ints
    scale: float  # of each sum
    batch: int  # how many such images share the cores

    def filtered(self, x: Array, kernels: Array, taps: np.ndarray | None = None) -> Array:
        """(channels, *positions), from kernels of (taps, *positions).

        If it is told which `taps` of the kernels to take, it reads those shifted too.
        """
        blocks, block = tasks.pieces(len(x), _CHANNELS, 6)
        bands, rows = self._bands(block + len(kernels))
        parts = tasks.parts_for(x.size * len(self.shifts), self.batch * bands)
        parts, each = tasks.pieces(blocks, -(-blocks // parts))

        def step(place: list[Array], y: Array) -> Array:
            top = jnp.minimum(place[0] * rows, self.positions[0] - rows)
            if taps is None:
                weights = stored(widen(part(kernels, None, (top, rows))))
            else:
                weights = stored(self._shifted(kernels[None], taps, top, rows)[0])

            def some(i: Array, y: Array) -> Array:
                start = (place[1] * each + i) * block
                terms = self._shifted(part(x, (start, block)), self.phases, top, rows) * weights
                # All the channels take a row of the kernels while that is in the first cache.
                sums = jnp.moveaxis(terms, (0, 1), (-3, -1)).sum(-1)
                return put(y, jnp.moveaxis(sums, -2, 0) * self.scale, start, top)

            return tasks.repeat(each, some, y)

        like = jax.ShapeDtypeStruct((len(x), *self.positions), x.dtype)
        return tasks.in_tasks(step, (bands, parts), like)

    def matched(self, x: Array, y: Array) -> Array:
        """(taps, *positions): the sums over the channels of each tap times `y`."""
        parts = tasks.parts_for(x.size * len(self.shifts), self.batch)
        bands, rows = self._bands(len(x) + len(self.shifts), parts)

        def step(place: list[Array], kernels: Array) -> Array:
            top = jnp.minimum(place[0] * rows, self.positions[0] - rows)
            # By rows, since planes of a round size would evict each other from the cache.
            band = stored(jnp.moveaxis(widen(part(y, None, (top, rows))), 0, -2))
            shifted = jnp.moveaxis(self._shifted(x, self.phases, top, rows), (0, 1), (-1, -3))
            sums = (shifted * band.swapaxes(-1, -2)[..., None, :, :]).sum(-1)
            return put(kernels, jnp.moveaxis(sums, -2, 0) * self.scale, 0, top)

        like = jax.ShapeDtypeStruct((len(self.shifts), *self.positions), x.dtype)
        return tasks.in_tasks(step, (bands,), like)

    def _bands(self, planes: int, fewest: int = 1) -> tuple[int, int]:
        """How many there are, and their rows. A thin one would mostly copy its neighbours' rows."""
        height, *others = self.positions
        rows = max(_BAND // (planes * math.prod(others)), int(np.ptp(self.shifts[:, 0])))
        return tasks.pieces(height, min(rows, -(-height // fewest)))

    def _shifted(self, x: Array, planes: np.ndarray, top: Array, rows: int) -> Array:
        """In a task: (channels, taps, rows, *other positions), as a view of a padded band."""
        box, low = (rows, *self.positions[1:]), self.shifts.min(0)
        sizes = (np.ptp(self.shifts, axis=0) + box).tolist()
        lines = lax.iota(np.int32, sizes[0]) + (top + int(low[0]))
        band = jnp.take(widen(x), lines.astype(np.uint32), axis=2, mode="fill", fill_value=0)
        margins = zip(low.tolist()[1:], sizes[1:], x.shape[3:], strict=True)
        widths = [(-start, size + start - n, 0) for start, size, n in margins]
        # A tap takes whole rows, so the last one reaches into a spare row.
        band = lax.pad(band, jnp.zeros((), band.dtype), [(0, 0, 0), (0, 0, 0), (0, 1, 0), *widths])
        starts = np.ravel_multi_index((planes, *(self.shifts - low).T), band.shape[1:])
        numbers, length = lax.GatherDimensionNumbers((0, 2), (), (1,)), rows * math.prod(sizes[1:])
        taps = lax.gather(
            lax.collapse(band, 1),
            starts[:, None].astype(np.uint32),
            numbers,
            (len(x), length),
            mode="clip",
        )
        return taps.reshape(*taps.shape[:2], rows, *sizes[1:])[..., *map(slice, box)]
