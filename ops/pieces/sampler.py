"""Weighted reads at places that come from data, as in warping and deformable convolution."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from loopgrad.ops.pieces.blocking import CHAIN, sum_unrolled
from loopgrad.ops.pieces.checks import check_entries
from loopgrad.ops.pieces.fusion import fence, row_major
from loopgrad.ops.pieces.gather import take

# Up to this many channels, a dot product is quickest as a chain of scalar reads.
_SHORT_ROW = 8
# A CPU adds up to this many rows in one pass, and keeps this many dot products in registers.
_MOST_UNROLLED, _MOST_SUMS = 128, 8
# A scatter has one core, so its terms are made on that core too, as many as its cache holds.
_TERMS_PER_STEP = 1 << 15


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
        if blocked and all(x.size for x in others):
            return fence(self._solve_tall(slot, *others))
        kernel: Callable[..., Array] = (self._scatter, self._dots, self._blend)[slot]
        axes = [0, 1, 0, 0]
        result = axes.pop(slot)
        for _ in range(others[2].ndim - 2):
            kernel = jax.vmap(kernel, axes, result)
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
        return _products(x, y, self._index(first)).sum(-1)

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
        return functools.reduce(jnp.add, terms)

    def _add_to(self, total: Array, weights: Array, y: Array, first: Array) -> Array:
        """With its reshape fused in, each term would divide to find its place. And XLA would copy
        the terms to bring any other form of scatter into this one."""
        terms, index = fence(weights[..., None] * y[None, :, None]), fence(self._index(first))
        axes = lax.ScatterDimensionNumbers((1, 2), (), (0,))
        flat = index.reshape(-1, 1), terms.reshape(-1, 1, y.shape[1])
        return lax.scatter_add(total, *flat, axes, mode="promise_in_bounds")

    def _solve_tall(self, slot: int, a: Array, b: Array, first: Array) -> Array:
        """As one tall image, the batch needs no second index, and a step may end anywhere."""
        *images, points, samples = first.shape
        count, channels = first.size // (points * samples), (b if slot == 0 else a).shape[-1]
        check_entries((count, self.rows, channels if channels <= _SHORT_ROW else 1))
        tops = self.rows * np.arange(count, dtype=np.int32).reshape(*images, 1, 1)
        tall = fence((first + tops).reshape(-1, samples))
        by_offset = len(self.offsets), *tall.shape
        if slot == 0:
            zeros = jnp.zeros((count * self.rows, channels), b.dtype)
            total = self._add_in_steps(zeros, a.reshape(by_offset), b.reshape(-1, channels), tall)
            return total.reshape(*images, self.rows, channels)
        x = fence(a.reshape(-1, channels))
        if slot == 2:
            y = self._blend_on_cpu(x, fence(b.reshape(by_offset)), tall)
            return y.reshape(*images, points, channels)
        return self._dots_on_cpu(x, fence(b.reshape(-1, channels)), tall).reshape(-1, *first.shape)

    def _blend_on_cpu(self, x: Array, weights: Array, first: Array) -> Array:
        if len(self.offsets) * first.shape[1] <= _MOST_UNROLLED:
            return self._chain(x, weights, first)
        tables = (lax.collapse(t.swapaxes(1, 2), 0, 2) for t in (self._index(first), weights))
        return sum_unrolled(lambda i, w: take(x, i, -2) * w[:, None], *tables)

    def _dots_on_cpu(self, x: Array, y: Array, first: Array) -> Array:
        index, (points, channels) = self._index(first), y.shape
        if channels <= _SHORT_ROW:
            reads = (take(x.ravel()[c:], index * channels) for c in range(channels))
            return functools.reduce(jnp.add, map(jnp.multiply, reads, y.T[:, None, :, None]))
        if len(index) > 1:
            parts, axis = [(y, index[part]) for part in _parts(len(index))], 0
        else:
            parts, axis = [(y[part], index[:, part]) for part in _parts(points)], 1
        sums = _sum_together([_products(x, *part) for part in parts])
        # The last part has moved back to fit.
        shared = len(sums) * sums[0].shape[axis] - index.shape[axis]
        return jnp.concatenate(
            [*sums[:-1], lax.slice_in_dim(sums[-1], shared, None, 1, axis)], axis
        )

    def _add_in_steps(self, total: Array, weights: Array, y: Array, first: Array) -> Array:
        def add(total: Array, start: Array | int, size: int) -> Array:
            pieces = (
                lax.dynamic_slice_in_dim(x, start, size, axis, allow_negative_indices=False)
                for x, axis in ((weights, 1), (y, 0), (first, 0))
            )
            return self._add_to(total, *pieces)

        step = max(1, _TERMS_PER_STEP // (weights[:, 0].size * y.shape[1]))
        steps, rest = divmod(len(y), step)
        if steps:
            total = lax.fori_loop(0, steps, lambda i, x: add(x, i * step, step), total)
        return add(total, steps * step, rest) if rest else total


def _products(x: Array, y: Array, index: Array) -> Array:
    return take(x, index, -2) * y[None, :, None]


def _parts(size: int) -> list[slice]:
    """A few slices of one length that cover an axis."""
    length = -(-size // _MOST_SUMS)
    starts = (min(start, size - length) for start in range(0, size, length))
    return [slice(start, start + length) for start in starts]


def _sum_together(terms: list[Array]) -> Sequence[Array]:
    """Each one's sum over its last axis.

    XLA's CPU compiler writes out the terms of a single sum, but fuses a reduction of several.
    """
    zeros = [np.zeros((), terms[0].dtype)] * len(terms)
    return lax.reduce(terms, zeros, lambda a, b: [*map(operator.add, a, b)], [terms[0].ndim - 1])
