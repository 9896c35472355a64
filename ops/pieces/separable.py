"""A gather that treats each axis on its own, so that its tables stay as small as the axes.

Unfolding, cutting into tiles and splitting by a stride are all of this kind.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from loopgrad.ops.pieces import multilinear
from loopgrad.ops.pieces.dtypes import widen
from loopgrad.ops.pieces.fusion import fence
from loopgrad.ops.pieces.gather import Gather, or_zero, take


@dataclass(frozen=True)
class Axis:
    """One axis of the source becomes an outer and an inner axis of the result."""

    gather: Gather
    shape: tuple[int, int]

    @classmethod
    def of(cls, table: np.ndarray, size: int) -> "Axis":
        """From a table (outer, inner) of positions. One outside `range(size)` reads a zero."""
        inside = (table >= 0) & (table < size)
        return cls(Gather(np.where(inside, table, -1).ravel(), size), (len(table), table.shape[1]))


@dataclass(frozen=True)
class Separable:
    """Slots: x (..., *sizes) and y (..., *outer sizes, *inner sizes)."""

    axes: tuple[Axis, ...]
    slots = 2

    def __call__(self, x: Array) -> Array:
        """Gather."""
        return multilinear.apply(self, x)

    def transposed(self, y: Array) -> Array:
        """Add each value onto the place that it would be read from."""
        return multilinear.apply(self, y, slot=0)

    def solve(self, slot: int, others: Sequence[Array], blocked: bool) -> Array:
        (x,) = others
        return fence(self._read(x)) if slot == 1 else self._sum_readers(x).astype(x.dtype)

    def _read(self, x: Array) -> Array:
        """XLA fuses these steps into one pass."""
        for done, axis in enumerate(reversed(self.axes)):
            at = -1 - 2 * done
            table = axis.gather.index.reshape(axis.shape)
            x = or_zero(lambda index, x=x, at=at: take(x, index, at), table, at)  # type: ignore[misc]
            x = jnp.moveaxis(x, at, -1 - done)
        return x

    def _sum_readers(self, y: Array) -> Array:
        """The last axis comes last: only it moves scalars, and by then the array is smallest."""
        for done, axis in enumerate(self.axes):
            left = len(self.axes) - done
            y = _sum_axis(y, axis, -2 * left, -left)
        return y


def _sum_axis(y: Array, axis: Axis, outer: int, inner: int) -> Array:
    inverse = axis.gather.inverse
    adds = len(inverse.buckets[0]) > 1
    paired = jnp.moveaxis(widen(y) if adds else y, inner, outer + 1)

    def term(readers: np.ndarray) -> Array:
        pair = np.divmod(readers, axis.shape[1])
        at = paired.at[..., *pair, *(slice(None),) * (-2 - outer)]
        return at.get(mode="promise_in_bounds", wrap_negative_indices=False)

    total = inverse.total(term, outer + 1)
    return fence(total) if adds and inner < -1 else total
