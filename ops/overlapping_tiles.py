"""Cut an image into overlapping tiles, and blend such tiles into an image."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from loopgrad.ops.pieces import multilinear
from loopgrad.ops.pieces.checks import check_entries, check_spatial, per_axis
from loopgrad.ops.pieces.dtypes import promote, widen
from loopgrad.ops.pieces.fusion import fence
from loopgrad.ops.pieces.gather import take
from loopgrad.ops.pieces.images import reshape_images
from loopgrad.ops.pieces.separable import Axis, Separable

Cuts = tuple[tuple[int, int, int], ...]  # for each axis: its length, a tile's, and the overlap

# A tile with fewer values than this, over the whole batch, does not repay a step of a loop.
_SMALLEST_TILE = 512


def split_tiles(x: Array, size: int | Sequence[int], overlap: int | Sequence[int] = 0) -> Array:
    """The kernel of `loopgrad.split_tiles`."""
    return _split(x, check_split_tiles(x, size, overlap))


def merge_tiles(tiles: Array, shape: Sequence[int], overlap: int | Sequence[int] = 0) -> Array:
    """The kernel of `loopgrad.merge_tiles`."""
    return _merge(tiles, check_merge_tiles(tiles, shape, overlap))


def check_split_tiles(x: Array, size: int | Sequence[int], overlap: int | Sequence[int]) -> Cuts:
    check_spatial("x", x)
    return _cuts(x.shape[2:], per_axis("size", size, x.ndim - 2), overlap)


def check_merge_tiles(tiles: Array, shape: Sequence[int], overlap: int | Sequence[int]) -> Cuts:
    if tiles.ndim < 4:
        raise ValueError(
            f"`tiles` has shape {tiles.shape}, but it needs (batch, tiles, channels, *size). "
            "Reshape it, keeping axes of size 1."
        )
    shape = per_axis("shape", shape, tiles.ndim - 3)
    cuts = _cuts(shape, tiles.shape[3:], overlap)
    count = math.prod(_count(*cut) for cut in cuts)
    if tiles.shape[1] != count:
        raise ValueError(
            f"`tiles` has {tiles.shape[1]} tiles of size {tiles.shape[3:]}, but `shape` {shape} "
            f"with `overlap` {overlap} takes {count}. Pass the spatial shape and the overlap that "
            "they were split with, scaled as the tiles were."
        )
    return cuts


def _cuts(shape: Sequence[int], sizes: Sequence[int], overlap: int | Sequence[int]) -> Cuts:
    overlaps = per_axis("overlap", overlap, len(shape), least=0)
    cuts = tuple(zip(map(int, shape), map(int, sizes), overlaps, strict=True))
    for length, size, shared in cuts:
        if size > length:
            raise ValueError(
                f"Tiles of `size` {tuple(sizes)} do not fit the spatial shape {tuple(shape)}. "
                "Use smaller tiles, or pad the image."
            )
        if shared >= size:
            raise ValueError(
                f"`overlap` is {overlap}. Make it less than the `size` {tuple(sizes)}."
            )
        check_entries((_count(length, size, shared), size))
    return cuts


def _count(length: int, size: int, overlap: int) -> int:
    return 1 + -(-(length - size) // (size - overlap))


def tile_pixels(length: int, size: int, overlap: int) -> np.ndarray:
    """(tiles, size). The last tile moves back, to end where the axis does."""
    starts = np.arange(_count(length, size, overlap)) * (size - overlap)
    return np.minimum(starts, length - size)[:, None] + np.arange(size)


@functools.partial(jax.jit, static_argnums=1)
def _split(x: Array, cuts: Cuts) -> Array:
    return multilinear.apply(_Tiles(cuts, blends=False), x)


@functools.partial(jax.jit, static_argnums=1)
def _merge(tiles: Array, cuts: Cuts) -> Array:
    (tiles,) = promote(tiles=tiles)
    return multilinear.apply(_Tiles(cuts, blends=True), widen(tiles), slot=0).astype(tiles.dtype)


@dataclass(frozen=True)
class _Tiles:
    """Slots: images (batch, channels, *spatial) and tiles (batch, tiles, channels, *size).

    A CPU copies and adds whole boxes, with no scratch memory. Elsewhere each pixel gathers.
    """

    cuts: Cuts
    blends: bool  # whether the tiles are weighted
    slots = 2

    def solve(self, slot: int, others: Sequence[Array], blocked: bool) -> Array:
        (x,) = others
        channels, numbers = x.shape[-1 - len(self.cuts)], jnp.arange(math.prod(self._counts))
        by_boxes = blocked and len(x) * channels * math.prod(self._sizes) >= _SMALLEST_TILE
        if by_boxes:
            return fence(self._cut_boxes(x, numbers) if slot == 1 else self._add_boxes(x))
        # Channels count as an axis with one tile, which puts them after the tiles' numbers.
        axes = [Axis.of(tile_pixels(*cut), cut[0]) for cut in self.cuts]
        gather = Separable((Axis.of(np.arange(channels)[None], channels), *axes))
        if slot == 1:
            tiles = reshape_images(gather(x), len(numbers), channels, *self._sizes)
            return self._weighted(tiles, numbers)
        tiles = self._weighted(x, numbers)
        return gather.transposed(reshape_images(tiles, 1, *self._counts, *x.shape[2:]))

    @property
    def _counts(self) -> list[int]:
        return [_count(*cut) for cut in self.cuts]

    @property
    def _sizes(self) -> list[int]:
        return [size for _, size, _ in self.cuts]

    def _corners(self, numbers: Array) -> list[Array]:
        places = zip(self.cuts, jnp.unravel_index(numbers, self._counts), strict=True)
        return [take(jnp.asarray(tile_pixels(*cut)[:, 0], np.int32), i) for cut, i in places]

    def _weighted(self, tiles: Array, numbers: Array) -> Array:
        for axis, i in enumerate(jnp.unravel_index(numbers, self._counts) if self.blends else ()):
            weights = take(jnp.asarray(tile_weights(*self.cuts[axis]), tiles.dtype), i, -2)
            tiles *= lax.broadcast_in_dim(weights, tiles.shape, (1, 3 + axis))
        return tiles

    def _cut_boxes(self, x: Array, numbers: Array) -> Array:
        axes = lax.GatherDimensionNumbers((0, *range(2, x.ndim + 1)), (), (*range(2, x.ndim),))
        corners, box = fence(jnp.stack(self._corners(numbers), 1)), (*x.shape[:2], *self._sizes)
        return self._weighted(lax.gather(x, corners, axes, box, mode="promise_in_bounds"), numbers)

    def _add_boxes(self, tiles: Array) -> Array:
        def add(i: Array, total: Array) -> Array:
            tile = widen(lax.dynamic_slice_in_dim(tiles, i, 1, 1, allow_negative_indices=False))
            tile = self._weighted(tile, i[None])[:, 0]
            corner = [jnp.int32(0), jnp.int32(0), *self._corners(i)]
            box = lax.dynamic_slice(total, corner, tile.shape, allow_negative_indices=False)
            return lax.dynamic_update_slice(total, box + tile, corner, allow_negative_indices=False)

        shape = len(tiles), tiles.shape[2], *(length for length, _, _ in self.cuts)
        zeros = widen(jnp.zeros_like(tiles, shape=shape))
        return lax.fori_loop(0, tiles.shape[1], add, zeros).astype(tiles.dtype)


def tile_weights(length: int, size: int, overlap: int) -> np.ndarray:
    """A ramp over the overlap at both ends of a tile, scaled so that each pixel's add up to 1."""
    table, within = tile_pixels(length, size, overlap), np.arange(size)
    ramp = np.minimum(np.minimum(within, within[::-1]), overlap) + 1.0
    ramps = np.broadcast_to(ramp, table.shape)
    return ramps / np.bincount(table.ravel(), ramps.ravel())[table]
