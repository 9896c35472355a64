"""Convolution with another kernel at every position, shared by the channels."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from loopgrad.ops import multilinear
from loopgrad.ops.blocking import per_image, reshape
from loopgrad.ops.checks import check_rank
from loopgrad.ops.dtypes import promote, widen
from loopgrad.ops.gather import take

# Up to this many taps are unrolled into one pass; more would be slow to compile.
_MOST_UNROLLED = 81


def local_conv(x: Array, kernels: Array) -> Array:
    """The kernel of `loopgrad.local_conv`."""
    check_rank("x", x, "batch", "channels", "height", "width")
    check_rank("kernels", kernels, "batch", "height * width", "kernel height", "kernel width")
    batch, _, height, width = x.shape
    wanted = (batch, height * width, *kernels.shape[2:])
    if kernels.shape != wanted:
        raise ValueError(
            f"`kernels` has shape {kernels.shape}, but `x` has shape {x.shape}. "
            f"Pass one kernel for each pixel of each image: shape {wanted}."
        )
    if any(size % 2 != 1 for size in kernels.shape[2:]):
        raise ValueError(
            f"`kernels` has kernel size {kernels.shape[2:]}, which has no centre. "
            "Pad the kernels with zeros to an odd size."
        )
    return _convolve(x, kernels)


@jax.jit
def _convolve(x: Array, kernels: Array) -> Array:
    return multilinear.apply(_LocalConv(*kernels.shape[2:]), *promote(x=x, kernels=kernels))


@dataclass(frozen=True)
class _LocalConv:
    """Slots: x (batch, channels, h, w), kernels (batch, h * w, kh, kw) and y, shaped as x.

    Each plane is flattened together with its padding, so that a tap is one shift of a long
    vector. The barriers keep XLA from fusing the padding's index arithmetic into the inner loop.
    """

    kh: int
    kw: int
    slots = 3

    def solve(self, slot: int, others: Sequence[Array], blocked: bool) -> Array:
        image = others[1] if slot == 0 else others[0]
        kernel = (self._image_gradient, self._kernel_gradient, self._forward)[slot]
        _, channels, height, width = image.shape
        if slot == 1 and blocked and 0 < 4 * width <= channels:
            kernel = self._kernel_gradient_by_rows

        def one(a: Array, b: Array) -> Array:
            return kernel(widen(a), widen(b)).astype(image.dtype)

        return per_image(one, *others, blocked=blocked, work=channels * height * width)

    def _forward(self, x: Array, kernels: Array) -> Array:
        _, height, width = x.shape
        pitch = width + self.kw - 1
        planes = self._padded(x)
        weights = self._pitched(self._by_tap(kernels, height, width))

        def term(tap: Array | int, shift: Array | int) -> Array:
            shifted = lax.dynamic_slice_in_dim(planes, shift, height * pitch, axis=1)
            return shifted * lax.dynamic_slice_in_dim(weights, tap, 1)

        return self._cropped(self._sum_taps(term, pitch), height, width)

    def _image_gradient(self, kernels: Array, y: Array) -> Array:
        _, height, width = y.shape
        pitch = width + self.kw - 1
        planes = self._padded(y)
        weights = self._padded(self._by_tap(kernels, height, width))

        def term(tap: Array | int, shift: Array | int) -> Array:
            # The position at this shift reads the pixel through the opposite tap.
            opposite = lax.dynamic_slice_in_dim(weights, self.kh * self.kw - 1 - tap, 1)
            shifted = lax.dynamic_slice_in_dim(planes, shift, height * pitch, axis=1)
            return shifted * lax.dynamic_slice_in_dim(opposite, shift, height * pitch, axis=1)

        return self._cropped(self._sum_taps(term, pitch), height, width)

    def _kernel_gradient(self, x: Array, y: Array) -> Array:
        channels, height, width = x.shape
        pitch = width + self.kw - 1
        planes, results = self._padded(x), self._pitched(y)

        def one_tap(shift: Array) -> Array:
            products = lax.dynamic_slice_in_dim(planes, shift, height * pitch, axis=1) * results
            # XLA's CPU reduction takes twice the time of this product with ones.
            return jnp.matmul(jnp.ones(channels, x.dtype), products, precision="highest")

        p, q = np.indices((self.kh, self.kw), np.int32)
        by_tap = self._cropped(lax.map(one_tap, (p * pitch + q).ravel()), height, width)
        return reshape(by_tap.transpose(1, 2, 0), height * width, self.kh, self.kw)

    def _kernel_gradient_by_rows(self, x: Array, y: Array) -> Array:
        """Multiply each row by the rows that its window covers, and read the product's band.

        The rest of the product is wasted, so this pays on deep and narrow maps only.
        """
        _, height, width = x.shape
        pitch = width + self.kw - 1
        planes, rows = self._padded(x), lax.optimization_barrier(y.transpose(1, 2, 0))
        j, p, q = np.indices((width, self.kh, self.kw), np.int32)
        band = (j * self.kh + p) * pitch + j + q

        def one_row(numbered: tuple[Array, Array]) -> Array:
            i, row = numbered
            covered = lax.dynamic_slice_in_dim(planes, i * pitch, self.kh * pitch, axis=1)
            return take((row @ covered).ravel(), band)

        bands = lax.map(one_row, (jnp.arange(height), rows))
        return bands.reshape(height * width, self.kh, self.kw)

    def _sum_taps(self, term: Callable[..., Array], pitch: int) -> Array:
        def row(p: Array | int) -> Array:
            terms = (term(p * self.kw + q, p * pitch + q) for q in range(self.kw))
            return functools.reduce(jnp.add, terms)

        if self.kh * self.kw <= _MOST_UNROLLED:
            return functools.reduce(jnp.add, map(row, range(self.kh)))
        return lax.fori_loop(1, self.kh, lambda p, total: total + row(p), row(0))

    def _by_tap(self, kernels: Array, height: int, width: int) -> Array:
        return reshape(kernels, height, width, self.kh * self.kw).transpose(2, 0, 1)

    def _padded(self, planes: Array) -> Array:
        """Zeros on every side, and one more row for the last shifts to run into."""
        top, left = self.kh // 2, self.kw // 2
        return _flat(jnp.pad(planes, ((0, 0), (top, top + 1), (left, left))))

    def _pitched(self, planes: Array) -> Array:
        """Rows as long as the padded ones."""
        return _flat(jnp.pad(planes, ((0, 0), (0, 0), (0, self.kw - 1))))

    def _cropped(self, flat: Array, height: int, width: int) -> Array:
        planes = reshape(lax.optimization_barrier(flat), flat.shape[0], height, width + self.kw - 1)
        return planes[:, :, :width]


def _flat(planes: Array) -> Array:
    count, height, width = planes.shape
    return lax.optimization_barrier(reshape(planes, count, height * width))
