"""Read an image through a table of flat indices."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from loopgrad.ops.fused.tasks import Span, part
from loopgrad.ops.pieces import multilinear
from loopgrad.ops.pieces.checks import check_entries, check_shape, check_spatial
from loopgrad.ops.pieces.dtypes import promote, widen
from loopgrad.ops.pieces.fusion import fence
from loopgrad.ops.pieces.gather import Gather, take
from loopgrad.ops.pieces.images import flat_planes, reshape_images
from loopgrad.ops.pieces.permute import transposed
from loopgrad.ops.pieces.plane_loops import PlaneLoops, Taps
from loopgrad.ops.pieces.sampler import Sampler


@dataclass(frozen=True)
class FixedIndex:
    """A checked index that is built into its kernels."""

    gather: Gather
    shape: tuple[int, ...]

    @classmethod
    def of(cls, index: np.ndarray, pixels: int) -> "FixedIndex":
        return cls(Gather(index.ravel(), pixels), index.shape)


def remap(x: Array, index: Array | FixedIndex, weights: Array | None = None) -> Array:
    """The kernel of `loopgrad.remap`."""
    check_remap(x, index, weights)
    if not isinstance(index, FixedIndex):
        return _through_array(x, index, weights)
    if weights is None:
        return _through_table(x, index)
    return _through_array(x, index.gather.index.reshape(index.shape), weights)


def check_remap(x: Array, index: Array | FixedIndex, weights: Array | None) -> None:
    check_spatial("x", x)
    check_entries(x.shape[2:])
    check_entries(index.shape)
    check_shape("weights", weights, index.shape, f"`index` has shape {index.shape}")
    if weights is not None and not index.shape:
        raise ValueError("`index` has shape (), but with `weights` its last axis must be the taps.")
    if not isinstance(index, FixedIndex) and not jnp.issubdtype(index.dtype, jnp.integer):
        raise TypeError(f"`index` is {index.dtype}. Cast it to an integer dtype.")


@functools.partial(jax.jit, static_argnums=1)
def _through_table(x: Array, index: FixedIndex) -> Array:
    y = fence(multilinear.apply(index.gather, flat_planes(x)))
    return reshape_images(y, x.shape[1], *index.shape)


@jax.jit
def _through_array(x: Array, index: Array, weights: Array | None) -> Array:
    """An index that is out of range gives NaN, or zero in a dtype that has no NaN."""
    pixels = math.prod(x.shape[2:])
    inside = (index >= 0) & (index <= min(pixels - 1, jnp.iinfo(index.dtype).max))
    index = jnp.where(inside, index, 0).astype(np.int32)
    if weights is None and not jnp.issubdtype(x.dtype, jnp.inexact):
        return jnp.where(inside[None, None], take(flat_planes(x), index), jnp.zeros((), x.dtype))
    if weights is None:
        index, inside = index[..., None], inside[..., None]
        weights = jnp.ones(index.shape, x.dtype)
    x, weights = promote(x=x, weights=weights)
    *shape, taps = index.shape
    shares = jnp.where(inside, widen(weights), np.nan)
    shares, index = (table.reshape(math.prod(shape), taps) for table in (shares, index))
    y = multilinear.apply(_Weighted(pixels), flat_planes(widen(x)), shares[None], index)
    return reshape_images(y, x.shape[1], *shape).astype(x.dtype)


@dataclass(frozen=True)
class _Weighted:
    """The sampler, with a table that all planes share.

    Slots: x (batch, channels, pixels), weights (1, points, taps) and y (batch, channels, points).
    The parameter is the index, (points, taps).
    """

    pixels: int
    slots = 3

    def solve(self, slot: int, others: Sequence[Array], blocked: bool) -> Array:
        a, b, index = others
        planes = [b] if slot == 0 else [a, b] if slot == 1 else [a]

        def some(*parts: Array) -> Array:
            rows = list(map(transposed, parts))
            operands = [a, *rows] if slot == 0 else rows if slot == 1 else [*rows, b]
            result = multilinear.apply(Sampler(self.pixels), *operands, index, slot=slot)
            return result if slot == 1 else transposed(result)

        results = jax.vmap(some)(*planes)
        return results.sum(0) if slot == 1 else results

    def solve_in_tasks(self, slot: int, others: Sequence[Array], batch: int) -> Array:
        a, b, index = others
        points, taps = index.shape
        if 2 * index.size < self.pixels:  # To turn the planes would cost more.
            return self.solve(slot, others, blocked=True)

        def some(span: Span) -> Taps:
            return part(index, span).T, None if slot == 1 else part(b if slot else a, 0, span).T

        loops, planes = PlaneLoops(self.pixels, points, some, batch, taps), a if slot else b
        flat = lax.collapse(planes, 0, 2)
        if slot == 1:
            return loops.tap_dots(flat, lax.collapse(b, 0, 2)).T[None]
        return (loops.read if slot else loops.spread)(flat).reshape(*planes.shape[:2], -1)
