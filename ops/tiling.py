"""Move groups of channels to blocks of pixels, and back."""

import functools
import math
from collections.abc import Sequence
from typing import Literal

import jax
import numpy as np
from jax import Array

from loopgrad.ops.pieces.checks import check_divides, check_spatial, per_axis
from loopgrad.ops.pieces.images import reshape_images
from loopgrad.ops.pieces.permute import permute

Order = Literal["CRD", "DCR"]


def depth_to_space(x: Array, block: int | Sequence[int], order: Order = "CRD") -> Array:
    """The kernel of `loopgrad.depth_to_space`."""
    return _spread(x, check_depth_to_space(x, block, order), order)


def space_to_depth(x: Array, block: int | Sequence[int], order: Order = "CRD") -> Array:
    """The kernel of `loopgrad.space_to_depth`."""
    return _collect(x, check_space_to_depth(x, block, order), order)


def check_depth_to_space(x: Array, block: int | Sequence[int], order: Order) -> tuple[int, ...]:
    blocks = _checked_blocks(x, block, order)
    check_divides(f"`block` {blocks}", math.prod(blocks), "x", x.shape[1])
    return blocks


def check_space_to_depth(x: Array, block: int | Sequence[int], order: Order) -> tuple[int, ...]:
    blocks = _checked_blocks(x, block, order)
    check_tiled("x", x.shape[2:], "block", blocks)
    return blocks


def check_tiled(array: str, sizes: Sequence[int], name: str, blocks: tuple[int, ...]) -> None:
    """Require that whole blocks cover an array's spatial axes."""
    if any(size % b != 0 for size, b in zip(sizes, blocks, strict=True)):
        raise ValueError(
            f"`{array}` has spatial shape {sizes}, which `{name}` {blocks} does not divide. "
            f"Pad or crop `{array}` to a multiple of it."
        )


def check_order(order: str) -> None:
    """Require one of the two channel orders."""
    if order not in ("CRD", "DCR"):
        raise ValueError(
            f"`order` is {order!r}. Pass 'CRD' (as torch and Caffe) or 'DCR' (as TensorFlow)."
        )


def _checked_blocks(x: Array, block: int | Sequence[int], order: Order) -> tuple[int, ...]:
    check_order(order)
    check_spatial("x", x)
    return per_axis("block", block, x.ndim - 2)


def interleaving(rank: int, order: Order) -> list[int]:
    """Where (batch, maps, size 0, block 0, size 1, ...) stand once the channel axis is split."""
    maps, first_block = (1, 2) if order == "CRD" else (1 + rank, 1)
    return [0, maps, *(axis for i in range(rank) for axis in (2 + rank + i, first_block + i))]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _spread(x: Array, blocks: tuple[int, ...], order: Order) -> Array:
    _, channels, *sizes = x.shape
    maps = channels // math.prod(blocks)
    depth = (maps, *blocks) if order == "CRD" else (*blocks, maps)
    tiles = permute(reshape_images(x, *depth, *sizes), interleaving(len(blocks), order))
    return reshape_images(tiles, maps, *(size * b for size, b in zip(sizes, blocks, strict=True)))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _collect(x: Array, blocks: tuple[int, ...], order: Order) -> Array:
    _, maps, *sizes = x.shape
    coarse = [size // b for size, b in zip(sizes, blocks, strict=True)]
    tiles = reshape_images(x, maps, *(n for pair in zip(coarse, blocks, strict=True) for n in pair))
    stacked = permute(tiles, np.argsort(interleaving(len(blocks), order)).tolist())
    return reshape_images(stacked, maps * math.prod(blocks), *coarse)
