"""Adaptive max pooling of a box whose corner and sizes come from data, as in RoI pooling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from loopgrad.ops.fused import tasks
from loopgrad.ops.fused.tasks import part, put
from loopgrad.ops.pieces import multilinear
from loopgrad.ops.pieces.permute import transposed
from loopgrad.ops.pieces.window import Ints


def pool_box(
    x: Array, image: Array, corner: Array, lengths: Array, bins: Ints, most: Ints
) -> Array:
    """From (images, channels, *sizes) to (channels, *bins). No length is above its `most`.

    Ties and NaN go as in torch. The box is read where it lies, so its cost follows its own size.
    """
    planes, sizes = lax.collapse(x, 2), np.array(x.shape[2:], np.int32)
    image = jnp.clip(image, 0, len(x) - 1).astype(np.int32)
    corner = jnp.clip(corner, 0, sizes - 1).astype(np.int32)
    lengths = jnp.clip(lengths, 1, jnp.minimum(sizes - corner, np.array(most, np.int32))).astype(
        np.int32
    )
    form = _Winners(x.shape[2:], bins, most)
    winners = multilinear.apply(form, lax.stop_gradient(planes), image, corner, lengths)

    def read(channel: Array, pixels: Array) -> Array:
        return channel.at[image, pixels].get(mode="promise_in_bounds", wrap_negative_indices=False)

    return jax.vmap(read, (1, 0))(planes, winners).reshape(x.shape[1], *bins)


@dataclass(frozen=True)
class _Winners:
    """The one slot is the pixel of each channel's and bin's maximum. All else is parameters."""

    sizes: Ints
    bins: Ints
    most: Ints
    slots = 1

    def solve(self, slot: int, others: Sequence[Array], blocked: bool) -> Array:
        """A bin that is short of the widest repeats its last pixel."""
        (planes, image, corner, lengths), rank = others, len(self.bins)
        pixels = jnp.zeros((1,) * 2 * rank, np.int32)
        for axis, (size, bins) in enumerate(zip(self.sizes, self.bins, strict=True)):
            start, count = self._span(axis, lax.iota(np.int32, bins)[:, None], corner, lengths)
            line = start + jnp.minimum(lax.iota(np.int32, self._widest(axis))[None], count - 1)
            pixels = pixels * size + jnp.expand_dims(
                line, [*({*range(2 * rank)} - {axis, rank + axis})]
            )
        pixels = pixels.reshape(1, math.prod(self.bins), -1)
        channels = lax.iota(np.int32, planes.shape[1])[:, None, None]
        values = planes.at[image, channels, pixels].get(mode="promise_in_bounds")
        last_nan = jnp.where(jnp.isnan(values), pixels, -1).max(2)
        is_best = values == values.max(2, keepdims=True)
        return jnp.where(last_nan < 0, jnp.where(is_best, pixels, planes.shape[2]).min(2), last_nan)

    def solve_in_tasks(self, slot: int, others: Sequence[Array], batch: int) -> Array:
        planes, image, corner, lengths = others
        rows, count, channels = transposed(planes), math.prod(self.bins), planes.shape[1]

        def search(
            spans: list[tuple[Array, Array]], pixel: Array, state: tuple[Array, Array]
        ) -> tuple[Array, Array]:
            """The best values and their pixels, after the rest of a bin's axes."""
            if not spans:
                (best, where), values = state, part(rows, image, pixel)
                is_nan, is_more = values != values, values > best
                # A plain select would become a masked store, which is slow on some processors.
                where = jnp.maximum(where, jnp.where(is_more | is_nan, pixel, 0))
                return jnp.where(is_nan, np.inf, jnp.where(is_more, values, best)), where
            axis, (_, steps) = len(self.bins) - len(spans), spans[0]
            stride = math.prod(self.sizes[axis + 1 :])
            return tasks.repeat(
                self._widest(axis),
                lambda i, x: search(spans[1:], pixel + i * stride, x),
                state,
                steps,
            )

        def one_bin(flat: Array, found: Array) -> Array:
            places = (
                lax.rem(lax.div(flat, np.int32(math.prod(self.bins[k + 1 :]))), np.int32(n))
                for k, n in enumerate(self.bins)
            )
            spans = [self._span(axis, i, corner, lengths) for axis, i in enumerate(places)]
            first = jnp.ravel_multi_index([start for start, _ in spans], self.sizes, "clip").astype(
                np.int32
            )
            start = jnp.full(channels, -np.inf, rows.dtype), jnp.full(channels, first)
            return put(found, search(spans, first, start)[1], flat)

        def step(_: list[Array], winners: Array) -> Array:
            return put(
                winners, tasks.repeat(count, one_bin, jnp.zeros((count, channels), np.int32)).T
            )

        return tasks.in_tasks(step, (1,), jax.ShapeDtypeStruct((channels, count), np.int32))

    def _span(self, axis: int, which: Array, corner: Array, lengths: Array) -> tuple[Array, Array]:
        """Where a bin starts along an axis, and how many pixels it has."""
        length, bins = lengths[axis], np.int32(self.bins[axis])
        start, stop = lax.div(which * length, bins), lax.div((which + 1) * length + bins - 1, bins)
        return corner[axis] + start, stop - start

    def _widest(self, axis: int) -> int:
        return -(-self.most[axis] // self.bins[axis]) + 1
