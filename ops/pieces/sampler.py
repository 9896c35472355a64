"""Weighted reads at places that come from data, as in warping and deformable convolution."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from loopgrad.ops.fused import tasks
from loopgrad.ops.fused.tasks import part, put, stored_index, take_rows
from loopgrad.ops.pieces.blocking import CHAIN, sum_of
from loopgrad.ops.pieces.fusion import row_major
from loopgrad.ops.pieces.gather import take

_TILE = 1 << 11  # indices or values of a few points, which stay in a CPU's first cache
_CACHE_LINE = 16  # values. Two threads that add to one line would wait for each other.


def _over_batch(kernel: Callable[..., Array], slot: int) -> Callable[..., Array]:
    """A slot's kernel for one more batch axis, which the weights have behind their offsets."""
    axes = [0, 1, 0, 0]
    result = axes.pop(slot)
    return jax.vmap(kernel, axes, result)


@dataclass(frozen=True)
class Sampler:
    """Each point has some samples, and each sample reads the rows at `offsets` from its first.

    Slots: x (..., rows, channels), weights (offsets, ..., points, samples) and y (..., points,
    channels). The parameter is the first rows, (..., points, samples). They are not fixed, so they
    have no inverse, and the gradient in `x` is a scatter.
    """

    rows: int
    offsets: tuple[int, ...] = (0,)
    slots = 3

    def solve(self, slot: int, others: Sequence[Array], blocked: bool) -> Array:
        kernel: Callable[..., Array] = (self._scatter, self._dots, self._blend)[slot]
        for _ in range(others[2].ndim - 2):
            kernel = _over_batch(kernel, slot)
        a, b, first = others
        if slot == 0:
            return row_major(kernel(a, row_major(b), first))
        if slot == 1:
            return kernel(row_major(a), row_major(b), first)
        return row_major(kernel(row_major(a), b, first))

    def _index(self, first: Array) -> Array:
        return first[None] + np.array(self.offsets, np.int32)[:, None, None]

    def _blend(self, x: Array, weights: Array, first: Array) -> Array:
        if len(self.offsets) * first.shape[1] in range(1, CHAIN + 1):
            return self._chain(x, weights, first)
        return (take(x, self._index(first), -2) * weights[..., None]).sum((0, 2))

    def _dots(self, x: Array, y: Array, first: Array) -> Array:
        return (take(x, self._index(first), -2) * y[None, :, None]).sum(-1)

    def _scatter(self, weights: Array, y: Array, first: Array) -> Array:
        zeros = jnp.zeros_like(y, shape=(self.rows, y.shape[1]))
        terms, at = weights[..., None] * y[None, :, None], zeros.at[self._index(first)]
        return at.add(terms, mode="promise_in_bounds", wrap_negative_indices=False)

    def _chain(self, x: Array, weights: Array, first: Array) -> Array:
        terms = (
            take(x, first[:, sample] + offset, -2) * weights[i, :, sample, None]
            for sample in range(first.shape[1])
            for i, offset in enumerate(self.offsets)
        )
        return sum_of(terms)

    def solve_in_tasks(self, slot: int, others: Sequence[Array], batch: int) -> Array:
        a, b, first = others
        if first.ndim > 2:
            each = _over_batch(lambda *xs: self.solve_in_tasks(slot, xs, batch * len(first)), slot)
            return each(*others)
        (points, samples), channels = first.shape, (b if slot == 0 else a).shape[1]
        offsets = jnp.asarray(self.offsets, np.int32)[:, None, None]
        taps = samples * len(offsets)

        def index(span: tuple[Array | int, int]) -> Array:
            return stored_index(part(first, span) + offsets, self.rows)

        chunks, chunk = tasks.pieces(points, max(8, _TILE // max(taps, channels)), 8)

        def blend(place: list[Array], y: Array) -> Array:
            span = place[0] * chunk, chunk
            terms = take_rows(a, index(span)) * part(b, None, span)[..., None]
            return put(y, terms.transpose(1, 3, 2, 0).sum((2, 3)), span[0])

        def dots(place: list[Array], weights: Array) -> Array:
            span = place[0] * chunk, chunk
            terms = take_rows(a, index(span)) * part(b, span)[:, None]
            return put(weights, terms.transpose(1, 2, 0, 3).sum(3).transpose(2, 0, 1), 0, span[0])

        if slot:
            shape = (points, channels) if slot == 2 else (len(offsets), points, samples)
            return tasks.in_tasks(
                (dots, blend)[slot - 1], (chunks,), jax.ShapeDtypeStruct(shape, a.dtype)
            )
        parts = tasks.parts_for(points * taps * channels, batch)
        block = tasks.divisor(channels, max(_CACHE_LINE, channels // parts), _CACHE_LINE)
        numbers = lax.ScatterDimensionNumbers((3,), (0,), (0, 1))

        def scatter(place: list[Array], x: Array) -> Array:
            start = place[0] * block

            def add(span: tuple[Array | int, int], x: Array) -> Array:
                rows = index(span).transpose(1, 2, 0)
                terms = (
                    part(a, None, span).transpose(1, 2, 0)[..., None]
                    * part(b, span, (start, block))[:, None, None]
                )
                corners = jnp.stack([rows, jnp.broadcast_to(start, rows.shape)], -1)
                return lax.scatter_add(x, corners, terms, numbers, mode="clip")

            x = put(x, jnp.zeros((self.rows, block), x.dtype), 0, start)
            x = tasks.repeat(points // chunk, lambda i, x: add((i * chunk, chunk), x), x)
            return add((points - points % chunk, points % chunk), x) if points % chunk else x

        return tasks.in_tasks(
            scatter, (channels // block,), jax.ShapeDtypeStruct((self.rows, channels), b.dtype)
        )
