"""Read images between their pixels, in the form that suits a GPU.

Each value is read by a flat index of its own, which XLA computes inside the kernel that reads it.
So nothing is padded or transposed, and no tap is written out.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from loopgrad.ops.pieces import multilinear
from loopgrad.ops.pieces.checks import check_entries
from loopgrad.ops.pieces.gather import take
from loopgrad.ops.pieces.images import reshape
from loopgrad.ops.pieces.interpolation import Interpolation, first_pixel


def interpolate_planes(
    image: Array, coordinates: Sequence[Array], how: Interpolation, border: str | None
) -> Array:
    """Read (channels, *sizes) at coordinates (points,), giving (channels, points).

    `border` is the mode of `np.pad` that extends the image. Without one, zeros lie around it.
    """
    check_entries(image.shape)
    form = _Planar(image.shape[1:], how, border, (0,) * len(coordinates))
    return multilinear.apply(form, image, jnp.ones_like(coordinates[0]), *coordinates)


@dataclass(frozen=True)
class _Planar:
    """Slots: the image, a scale for each point, and the result. The parameters are coordinates.

    A derivative by a coordinate is the same form, with the derivative of that axis' weights.
    """

    sizes: tuple[int, ...]
    how: Interpolation
    border: Any
    orders: tuple[int, ...]  # of the weights' derivative, by axis
    slots = 3

    def solve(self, slot: int, others: Sequence[Array], blocked: bool) -> Array:
        a, b, *coordinates = others
        channels, taps = len(a if slot else b), range(1, 1 + len(self.sizes))
        index, inside, weights = self._taps(channels, coordinates)
        if slot == 0:
            zeros = jnp.zeros_like(b, shape=channels * math.prod(self.sizes))
            terms = weights * jnp.expand_dims(a[None] * b, taps)
            at = zeros.at[jnp.where(inside, index, -1)]
            total = at.add(terms, mode="drop", wrap_negative_indices=False)
            return reshape(total, channels, *self.sizes)
        pixels = jnp.where(inside, take(reshape(a, math.prod(a.shape)), index), 0)
        values = (pixels * weights).sum(taps)
        return (values * b).sum(0) if slot == 1 else values * b[None]

    def vary(self, slot: int, others: Sequence[Array], which: int, tangent: Array) -> Array:
        orders = tuple(order + (axis == which - 2) for axis, order in enumerate(self.orders))
        higher = replace(self, orders=orders)
        if slot == 1:
            return multilinear.apply(higher, *others, slot=1) * tangent
        scaled = [x * tangent if i == (slot == 2) else x for i, x in enumerate(others)]
        return multilinear.apply(higher, *scaled, slot=slot)

    def _taps(self, channels: int, coordinates: Sequence[Array]) -> tuple[Array, Array, Array]:
        """Each tap's flat index, whether it is in the image, and its weight.

        Each is (channels, a tap along each axis, points).
        """
        rank, width = len(self.sizes), self.how.width
        shape = channels, *(width,) * rank, len(coordinates[0])
        index, inside = lax.broadcasted_iota(np.int32, shape, 0), jnp.ones(shape, bool)
        weights = jnp.ones(shape, coordinates[0].dtype)
        for axis, (size, coordinate) in enumerate(zip(self.sizes, coordinates, strict=True)):
            start, shares = self._along(axis, jnp.expand_dims(coordinate, range(1 + rank)))
            tap = lax.broadcasted_iota(np.int32, shape, 1 + axis)
            if self.border is None:
                pixel = start + tap - width
                inside, pixel = inside & (pixel >= 0) & (pixel < size), jnp.clip(pixel, 0, size - 1)
            else:
                table = np.pad(np.arange(size, dtype=np.int32), width, self.border)
                pixel = take(jnp.asarray(table), start + tap)
            index = index * size + pixel
            weights *= lax.select_n(tap, *(jnp.broadcast_to(share, shape) for share in shares))
        return index, inside, weights

    def _along(self, axis: int, coordinate: Array) -> tuple[Array, Sequence[Array]]:
        """A point's first place on an axis that has its borders, and the weights from there on."""
        width, weights = self.how.width, self.how.weights
        size = self.sizes[axis] + 2 * width
        start, fraction = first_pixel(coordinate, size, width)
        for _ in range(self.orders[axis]):
            weights = functools.partial(_slopes, weights)
        # This bound changes nothing, but differs by derivative. If XLA saw that they all read the
        # same taps, it would write those out to share them.
        bound = size + sum(order * (1 + i) for i, order in enumerate(self.orders))
        return jnp.minimum(start, bound), weights(fraction)


def _slopes(weights: Callable[[Array], Sequence[Array]], fraction: Array) -> Sequence[Array]:
    return jax.jvp(weights, (fraction,), (jnp.ones_like(fraction),))[1]
