"""Weighted reads at places that come from data, as in warping and deformable convolution."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from loopgrad.ops.pieces.blocking import (
    entries_per_step,
    map_in_steps,
    sum_unrolled,
    update_in_steps,
)
from loopgrad.ops.pieces.checks import check_entries
from loopgrad.ops.pieces.fusion import fence
from loopgrad.ops.pieces.gather import take

# Up to this many channels, a dot product is quickest as a chain of scalar reads.
_SHORT_ROW = 16


@dataclass(frozen=True)
class Sampler:
    """Slots: x (..., rows, channels), weights (taps, ..., points) and y (..., points, channels).

    The parameter is the index, shaped as the weights. It is not fixed, so it has no inverse, and
    the gradient in `x` is a scatter.
    """

    rows: int
    slots = 3

    def solve(self, slot: int, others: Sequence[Array], blocked: bool) -> Array:
        if blocked and all(x.size for x in others):
            return fence(self._solve_tall(slot, *others))
        kernel: Callable[..., Array] = (self._image_gradient, _dots, _blend)[slot]
        axes = [0, 1, 0, 1]
        result = axes.pop(slot)
        for _ in range(others[2].ndim - 2):
            kernel = jax.vmap(kernel, axes, result)
        return kernel(*others)

    def _image_gradient(self, weights: Array, y: Array, index: Array) -> Array:
        return _scatter(jnp.zeros_like(y, shape=(self.rows, y.shape[1])), y, weights, index)

    def _solve_tall(self, slot: int, a: Array, b: Array, index: Array) -> Array:
        """As one tall image, the batch needs no second index, and a step may end anywhere."""
        taps, *images, points = index.shape
        count, channels = index[0].size // points, (b if slot == 0 else a).shape[-1]
        check_entries((count, self.rows, channels if channels <= _SHORT_ROW else 1))
        tops = self.rows * np.arange(count, dtype=np.int32).reshape(1, *images, 1)
        tall, step = (index + tops).reshape(taps, -1), entries_per_step(taps * channels)
        if slot == 0:
            zeros = jnp.zeros((count * self.rows, channels), b.dtype)
            y = b.reshape(-1, channels)
            total = update_in_steps(
                lambda so_far, *tap: _scatter(so_far, y, *tap),
                zeros,
                a.reshape(taps, -1),
                tall,
                step=1,
            )
            return total.reshape(*images, self.rows, channels)
        x = a.reshape(-1, channels)
        if slot == 2:
            return _blend(x, b.reshape(taps, -1), tall).reshape(*images, points, channels)
        y = b.reshape(-1, channels)
        if channels <= _SHORT_ROW:
            terms = (take(x.ravel()[c:], tall * channels) * y[None, :, c] for c in range(channels))
            return functools.reduce(jnp.add, terms).reshape(index.shape)

        def dots(some: Array, their_rows: Array) -> Array:
            products = take(x, their_rows, -2) * some[:, None]
            return jnp.matmul(products, jnp.ones(channels, x.dtype), precision="highest")

        return map_in_steps(dots, y, tall.T, step=step).T.reshape(index.shape)


def _blend(x: Array, weights: Array, index: Array) -> Array:
    return sum_unrolled(lambda i, w: take(x, i, -2) * w[:, None], index, weights)


def _dots(x: Array, y: Array, index: Array) -> Array:
    return (take(x, index, -2) * y[None]).sum(-1)


def _scatter(total: Array, y: Array, weights: Array, index: Array) -> Array:
    terms = weights[..., None] * y[None]
    return total.at[index].add(terms, mode="promise_in_bounds", wrap_negative_indices=False)
