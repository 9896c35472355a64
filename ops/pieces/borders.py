"""Surround an image with copies of its own pixels."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from loopgrad.ops.pieces import multilinear
from loopgrad.ops.pieces.blocking import sum_of
from loopgrad.ops.pieces.dtypes import widen
from loopgrad.ops.pieces.fusion import fence
from loopgrad.ops.pieces.gather import Gather


def with_borders(x: Array, tables: Sequence[np.ndarray]) -> Array:
    """Index each of the last axes with its table, most of which is one run of pixels."""
    if not all(map(len, tables)):
        return jnp.zeros((*x.shape[: -len(tables)], *map(len, tables)), x.dtype)
    return multilinear.apply(_Borders(tuple(map(Gather, tables, x.shape[-len(tables) :]))), x)


@dataclass(frozen=True)
class _Borders:
    """Slots: the image, and the image with its borders."""

    axes: tuple[Gather, ...]
    slots = 2

    def solve(self, slot: int, others: Sequence[Array], blocked: bool) -> Array:
        (x,) = others
        if slot == 0:
            return self._fold_in(widen(x), -1).astype(x.dtype)
        for axis, gather in enumerate(self.axes, -len(self.axes)):
            x = gather.read(x, axis)
        return x

    def _fold_in(self, y: Array, axis: int) -> Array:
        """The run is a slice, and the strips beside it are small. So the sum is one pass."""
        if -axis > len(self.axes):
            return y
        index, size = self.axes[axis].index, self.axes[axis].sources
        ends = np.flatnonzero(np.diff(index, prepend=-2, append=-2) != 1)
        longest = np.diff(ends).argmax()
        start, stop = map(int, ends[longest : longest + 2])

        def part(first: int, end: int) -> Array:
            low, high = int(index[first:end].min()), int(index[first:end].max()) + 1
            total = self._fold_in(lax.slice_in_dim(y, first, end, axis=axis), axis - 1)
            if first != start:
                strip = Gather(index[first:end] - low, high - low)
                total = fence(strip.sum_readers(fence(total), axis))
            widths = [(0, 0)] * y.ndim
            widths[axis] = low, size - high
            return jnp.pad(total, widths)

        spans = (start, stop), (0, start), (stop, len(index))
        return sum_of(part(*span) for span in spans if span[0] < span[1])
