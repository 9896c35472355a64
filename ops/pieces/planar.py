"""Read images that are planes between their pixels, and spread values onto them.

Nothing is padded or transposed, and no tap is written out. On a GPU each value is read by a flat
index of its own, which XLA computes inside the kernel that reads it.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from loopgrad.ops.fused.tasks import Span, part
from loopgrad.ops.pieces import multilinear, slopes
from loopgrad.ops.pieces.blocking import sum_of
from loopgrad.ops.pieces.checks import check_entries
from loopgrad.ops.pieces.gather import take
from loopgrad.ops.pieces.images import reshape
from loopgrad.ops.pieces.interpolation import Interpolation, first_pixel
from loopgrad.ops.pieces.plane_loops import PlaneLoops, Taps
from loopgrad.ops.pieces.window import Ints

Locate = Callable[[Array, int], Array]  # from a place and its axis' size, to a coordinate in pixels


def interpolate_planes(
    image: Array, places: Array, how: Interpolation, locate: Locate, border: str | None
) -> Array:
    """Read (channels, *sizes) at places (points, axes), giving (channels, points).

    A place lists the last axis first. `border` is the mode of `np.pad` that extends the image.
    Without one, zeros lie around it.
    """
    check_entries(image.shape)
    form = _Planar(image.shape[1:], how, locate, border, ((0,) * places.shape[1],))
    return multilinear.apply(form, image, jnp.ones_like(places[:, :1]), places)


def spread_on_planes(
    values: Array, places: Array, how: Interpolation, locate: Locate, sizes: Sequence[int]
) -> Array:
    """The transpose of `interpolate_planes`, with no border."""
    check_entries((len(values), *sizes))
    form = _Planar((*sizes,), how, locate, None, ((0,) * len(sizes),))
    return multilinear.apply(form, jnp.ones_like(places[:, :1]), values, places, slot=0)


@dataclass(frozen=True)
class _Planar:
    """A form as in `slopes`. It reads planes, and has a place for each point of the result."""

    sizes: tuple[int, ...]
    how: Interpolation
    locate: Locate
    border: Any
    terms: slopes.Terms
    slots, vary = 3, slopes.vary

    def solve(self, slot: int, others: Sequence[Array], blocked: bool) -> Array:
        a, b, places = others
        if slot == 1:
            return jnp.stack([(self._read(a, places, x) * b).sum(0) for x in self.terms], 1)
        scaled = zip(self.terms, (b if slot else a).T[:, None], strict=True)
        if slot == 2:
            return sum_of(self._read(a, places, term) * scale for term, scale in scaled)
        return sum_of(self._spread(scale * b, places, term) for term, scale in scaled)

    def _read(self, image: Array, places: Array, term: Ints) -> Array:
        index, inside, weights = self._taps(len(image), places, term)
        pixels = jnp.where(inside, take(reshape(image, math.prod(image.shape)), index), 0)
        return (pixels * weights).sum(range(1, image.ndim))

    def _spread(self, values: Array, places: Array, term: Ints) -> Array:
        index, inside, weights = self._taps(len(values), places, term)
        zeros = jnp.zeros_like(values, shape=len(values) * math.prod(self.sizes))
        at = zeros.at[jnp.where(inside, index, -1)]
        terms = weights * jnp.expand_dims(values, range(1, 1 + len(term)))
        total = at.add(terms, mode="drop", wrap_negative_indices=False)
        return reshape(total, len(values), *self.sizes)

    def solve_in_tasks(self, slot: int, others: Sequence[Array], batch: int) -> Array:
        a, b, places = others
        pixels, points, count = (
            math.prod(self.sizes),
            len(places),
            self.how.width ** len(self.sizes),
        )
        if 2 * points * count < pixels:  # To turn the image would cost more.
            return self.solve(slot, others, blocked=True)

        def taps(span: Span) -> Taps:
            axes = [self._line(axis, x) for axis, x in enumerate(part(places, span).T[::-1])]
            index, weights = [], []
            for corner in itertools.product(*axes):
                steps, inside, shares = zip(*corner, strict=True)
                index.append(
                    jnp.where(functools.reduce(jnp.logical_and, inside), sum_of(steps), -1)
                )
                weights.append(
                    [functools.reduce(jnp.multiply, x) for x in zip(*shares, strict=True)]
                )
            if slot == 1:
                return jnp.stack(index), jnp.array([*zip(*weights, strict=True)])
            scales = [*part(b if slot else a, span).T]
            scaled = [sum_of(map(jnp.multiply, scales, each)) for each in weights]
            return jnp.stack(index), jnp.stack(scaled)

        loops = PlaneLoops(pixels, points, taps, batch, count)
        if slot == 0:
            return loops.spread(b).reshape(len(b), *self.sizes)
        planes = a.reshape(len(a), pixels)
        return loops.dots(planes, b, len(self.terms)) if slot == 1 else loops.read(planes)

    def _line(self, axis: int, place: Array) -> list[tuple[Array, Array, Sequence[Array]]]:
        """For each tap along an axis: its step in the plane, whether it reads, and its weights."""
        start, stride = self._located(axis, place)[0], math.prod(self.sizes[axis + 1 :])
        shares = [self._weights(axis, place, term[axis]) for term in self.terms]
        pixels = (self._pixel(axis, start + tap) for tap in range(self.how.width))
        return [(x * stride, inside, w) for (x, inside), *w in zip(pixels, *shares, strict=True)]

    def _pixel(self, axis: int, place: Array) -> tuple[Array, Array]:
        """What a place on an axis that has its borders reads, and whether it reads anything."""
        size, width = self.sizes[axis], self.how.width
        if self.border is None:
            pixel = place - width
            return jnp.clip(pixel, 0, size - 1), (pixel >= 0) & (pixel < size)
        table = np.pad(np.arange(size, dtype=np.int32), width, self.border)
        return take(jnp.asarray(table), place), jnp.ones(place.shape, bool)

    def _taps(self, channels: int, places: Array, term: Ints) -> tuple[Array, Array, Array]:
        """Each tap's flat index, whether it is in the image, and its weight.

        Each is (channels, a tap along each axis, points).
        """
        rank, width = len(self.sizes), self.how.width
        shape = channels, *(width,) * rank, len(places)
        index, inside = lax.broadcasted_iota(np.int32, shape, 0), jnp.ones(shape, bool)
        weights = jnp.ones(shape, places.dtype)
        # This bound changes nothing, but differs by term. If XLA saw that they all read the same
        # taps, it would write those out to share them.
        slack = 2 * width + sum(order * (1 + i) for i, order in enumerate(term))
        for axis, (size, order) in enumerate(zip(self.sizes, term, strict=True)):
            place = jnp.expand_dims(places[:, -1 - axis], range(1 + rank))
            start = jnp.minimum(self._located(axis, place)[0], size + slack)
            tap = lax.broadcasted_iota(np.int32, shape, 1 + axis)
            pixel, is_read = self._pixel(axis, start + tap)
            index, inside = index * size + pixel, inside & is_read
            shares = self._weights(axis, place, order)
            weights *= lax.select_n(tap, *(jnp.broadcast_to(share, shape) for share in shares))
        return index, inside, weights

    def _located(self, axis: int, place: Array) -> tuple[Array, Array]:
        """A point's first pixel on an axis that has its borders, and its fraction."""
        size, width = self.sizes[axis], self.how.width
        return first_pixel(self.locate(place, size), size + 2 * width, width)

    def _weights(self, axis: int, place: Array, order: int) -> Sequence[Array]:
        return slopes.derivative(
            lambda x: self.how.weights(self._located(axis, x)[1]), order, place
        )
