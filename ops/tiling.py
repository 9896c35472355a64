"""Move groups of channels to blocks of pixels, and back."""

import functools
import math
from collections.abc import Sequence
from typing import Literal

import jax
import numpy as np
from jax import Array

from loopgrad.ops.blocking import reshape_images
from loopgrad.ops.checks import per_axis

Order = Literal["CRD", "DCR"]


def depth_to_space(x: Array, block: int | Sequence[int], order: Order = "CRD") -> Array:
    """The kernel of `loopgrad.depth_to_space`."""
    blocks = _checked_blocks(x, block, order)
    if x.shape[1] % math.prod(blocks) != 0:
        raise ValueError(
            f"`x` has {x.shape[1]} channels, but `block` {blocks} needs a multiple of "
            f"{math.prod(blocks)}. Change the block or the number of channels (axis 1)."
        )
    return _spread(x, blocks, order)


def space_to_depth(x: Array, block: int | Sequence[int], order: Order = "CRD") -> Array:
    """The kernel of `loopgrad.space_to_depth`."""
    blocks = _checked_blocks(x, block, order)
    if any(size % b != 0 for size, b in zip(x.shape[2:], blocks, strict=True)):
        raise ValueError(
            f"`x` has spatial shape {x.shape[2:]}, which `block` {blocks} does not divide. "
            "Pad or crop `x` to a multiple of the block."
        )
    return _collect(x, blocks, order)


def check_order(order: str) -> None:
    """Require one of the two channel orders."""
    if order not in ("CRD", "DCR"):
        raise ValueError(
            f"`order` is {order!r}. Pass 'CRD' (as torch and Caffe) or 'DCR' (as TensorFlow)."
        )


def _checked_blocks(x: Array, block: int | Sequence[int], order: Order) -> tuple[int, ...]:
    check_order(order)
    if x.ndim < 3:
        raise ValueError(
            f"`x` has shape {x.shape}, but it needs (batch, channels, *spatial) with at least "
            "one spatial axis. Reshape it, keeping axes of size 1."
        )
    return per_axis("block", block, x.ndim - 2)


def _interleaving(rank: int, order: Order) -> list[int]:
    """Where (batch, maps, size 0, block 0, size 1, ...) stand once the channel axis is split."""
    maps, first_block = (1, 2) if order == "CRD" else (1 + rank, 1)
    return [0, maps, *(axis for i in range(rank) for axis in (2 + rank + i, first_block + i))]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _spread(x: Array, blocks: tuple[int, ...], order: Order) -> Array:
    _, channels, *sizes = x.shape
    maps = channels // math.prod(blocks)
    depth = (maps, *blocks) if order == "CRD" else (*blocks, maps)
    tiles = reshape_images(x, *depth, *sizes).transpose(_interleaving(len(blocks), order))
    return reshape_images(tiles, maps, *(size * b for size, b in zip(sizes, blocks, strict=True)))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _collect(x: Array, blocks: tuple[int, ...], order: Order) -> Array:
    _, maps, *sizes = x.shape
    coarse = [size // b for size, b in zip(sizes, blocks, strict=True)]
    tiles = reshape_images(x, maps, *(n for pair in zip(coarse, blocks, strict=True) for n in pair))
    stacked = tiles.transpose(np.argsort(_interleaving(len(blocks), order)).tolist())
    return reshape_images(stacked, maps * math.prod(blocks), *coarse)
