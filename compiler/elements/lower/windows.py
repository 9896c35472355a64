"""Recognise a sum of products as a sliding window with another kernel at every position."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from loopgrad.compiler.elements.lower.tables import divisors, factor
from loopgrad.ops.local_conv import local_conv

# On a shorter side, too many tables fit by chance and the kernel gains nothing.
_SHORTEST_SIDE = 4


@dataclass(frozen=True, eq=False)
class SlidingProducts:
    """The tables of `local_conv`'s operands, and how its result maps to the sums."""

    image: np.ndarray  # (batch, channels, h, w), with its border unless that is all zeros
    kernels: np.ndarray  # (batch, h, w, kh, kw)
    sizes: tuple[int, ...]  # of the sums' axes, channels first
    order: tuple[int, ...]

    def __call__(self, image: Array, kernels: Array) -> Array:
        image = jnp.broadcast_to(image, self.image.shape)
        kernels = jnp.broadcast_to(kernels, self.kernels.shape)
        batch, h, w, kh, kw = kernels.shape
        top, left = (image.shape[2] - h) // 2, (image.shape[3] - w) // 2
        kernels = jnp.pad(kernels, [(0, 0), (top, top), (left, left), (0, 0), (0, 0)])
        y = local_conv(image, kernels.reshape(batch, -1, kh, kw))[
            :, :, top : top + h, left : left + w
        ]
        return y.swapaxes(0, 1).reshape(self.sizes).transpose(self.order).ravel()


def find_window(values: np.ndarray, weights: np.ndarray) -> SlidingProducts | None:
    """Both tables are (sums, terms). Channels are the axes along which the weights repeat."""
    factors, _ = factor(weights[:, 0])
    taps, sizes = values.shape[1], [size for size, _ in factors]
    arranged = sorted(range(len(factors)), key=lambda i: factors[i][1] != 0)
    channels = math.prod(size for size, stride in factors if stride == 0)
    values, weights = (
        x.reshape(*sizes, taps).transpose(*arranged, -1).reshape(channels, -1, taps)
        for x in (values, weights)
    )
    if taps < 3 or taps % 2 == 0 or not (weights == weights[0]).all():
        return None
    positions = values.shape[1]
    for kw in divisors(taps)[:0:-1]:
        kh = taps // kw
        for w in (w for w in reversed(divisors(positions)) if w >= _SHORTEST_SIDE):
            if not _slides(values[0].reshape(-1, w, kh, kw), 1):
                continue
            for h in (
                h for h in reversed(divisors(positions // w)) if h >= _SHORTEST_SIDE or kh == 1
            ):
                grid = values.reshape(channels, -1, h, w, kh, kw)
                if _slides(grid[0], 1, 2) and _slides(grid, 2, 2) and _slides(grid, 3):
                    order = tuple(np.argsort(arranged).tolist())
                    kernels = weights[0].reshape(grid.shape[1:])
                    return SlidingProducts(
                        _image(grid), kernels, tuple(sizes[i] for i in arranged), order
                    )
    return None


def _slides(grid: np.ndarray, axis: int, tap_from_end: int = 1) -> bool:
    """Whether a step along an axis of positions reads what a step along an axis of taps does."""
    pair = np.moveaxis(grid, (axis, -tap_from_end), (0, 1))
    return np.array_equal(pair[1:, :-1], pair[:-1, 1:])


def _image(grid: np.ndarray) -> np.ndarray:
    channels, batch, h, w, kh, kw = grid.shape
    image = np.zeros((batch, channels, h + kh - 1, w + kw - 1), grid.dtype)
    for p, q in np.ndindex(kh, kw):
        image[:, :, p : p + h, q : q + w] = grid[..., p, q].swapaxes(0, 1)
    inside = image[:, :, kh // 2 : kh // 2 + h, kw // 2 : kw // 2 + w]
    return inside if np.count_nonzero(inside) == np.count_nonzero(image) else image
