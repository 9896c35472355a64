"""Read images that are planes between their pixels, and spread values onto them.

Nothing is padded or transposed, and no tap is written out. On a GPU each value is read by a flat
index of its own, which XLA computes inside the kernel that reads it.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from loopgrad.ops.fused.tasks import part
from loopgrad.ops.pieces import multilinear
from loopgrad.ops.pieces.checks import check_entries
from loopgrad.ops.pieces.gather import take
from loopgrad.ops.pieces.images import reshape
from loopgrad.ops.pieces.interpolation import Interpolation, first_pixel
from loopgrad.ops.pieces.plane_loops import PlaneLoops, Span, Taps


def interpolate_planes(
    image: Array, coordinates: Sequence[Array], how: Interpolation, border: str | None
) -> Array:
    """Read (channels, *sizes) at coordinates (points,), giving (channels, points).

    `border` is the mode of `np.pad` that extends the image. Without one, zeros lie around it.
    """
    check_entries(image.shape)
    form = _Planar(image.shape[1:], how, border, (0,) * len(coordinates))
    return multilinear.apply(form, image, jnp.ones_like(coordinates[0]), *coordinates)


def spread_on_planes(
    values: Array, coordinates: Sequence[Array], how: Interpolation, sizes: Sequence[int]
) -> Array:
    """The transpose of `interpolate_planes`, with no border."""
    check_entries((len(values), *sizes))
    form = _Planar((*sizes,), how, None, (0,) * len(sizes))
    return multilinear.apply(form, jnp.ones_like(coordinates[0]), values, *coordinates, slot=0)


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

    def solve_in_tasks(self, slot: int, others: Sequence[Array], batch: int) -> Array:
        a, b, *coordinates = others
        pixels, points, width = math.prod(self.sizes), len(coordinates[0]), self.how.width
        if 2 * points * width ** len(self.sizes) < pixels:  # To turn the image would cost more.
            return self.solve(slot, others, blocked=True)

        def taps(span: Span) -> Taps:
            axes = [self._line(axis, part(x, span)) for axis, x in enumerate(coordinates)]
            scale = [] if slot == 1 else [part(b if slot else a, span)]
            index, weights = [], []
            for corner in itertools.product(*axes):
                steps, inside, shares = zip(*corner, strict=True)
                index.append(jnp.where(functools.reduce(jnp.logical_and, inside), sum(steps), -1))
                weights.append(functools.reduce(jnp.multiply, (*scale, *shares)))
            return jnp.stack(index), jnp.stack(weights)

        loops = PlaneLoops(pixels, points, taps, batch, width ** len(self.sizes))
        if slot == 0:
            return loops.spread(b).reshape(len(b), *self.sizes)
        planes = a.reshape(len(a), pixels)
        return loops.dots(planes, b) if slot == 1 else loops.read(planes)

    def _line(self, axis: int, coordinate: Array) -> list[tuple[Array, Array, Array]]:
        """For each tap along an axis: its step in the plane, whether it reads, and its weight."""
        (start, shares), stride = self._along(axis, coordinate), math.prod(self.sizes[axis + 1 :])
        pixels = (self._pixel(axis, start + tap) for tap in range(self.how.width))
        return [(x * stride, inside, w) for (x, inside), w in zip(pixels, shares, strict=True)]

    def _pixel(self, axis: int, place: Array) -> tuple[Array, Array]:
        """What a place on an axis that has its borders reads, and whether it reads anything."""
        size, width = self.sizes[axis], self.how.width
        if self.border is None:
            pixel = place - width
            return jnp.clip(pixel, 0, size - 1), (pixel >= 0) & (pixel < size)
        table = np.pad(np.arange(size, dtype=np.int32), width, self.border)
        return take(jnp.asarray(table), place), jnp.ones(place.shape, bool)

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
            pixel, is_read = self._pixel(axis, start + tap)
            index, inside = index * size + pixel, inside & is_read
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
