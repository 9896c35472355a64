"""Torch's three shuffles."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from loopgrad.ops import tiling
from loopgrad.ops.pieces.checks import (
    check_divides,
    check_spatial,
    is_sequence,
    like_torch,
    per_axis,
    whole_number,
)
from loopgrad.ops.pieces.images import reshape_images
from loopgrad.ops.pieces.permute import permute


def pixel_shuffle(input: Array, upscale_factor: Any) -> Array:
    """The kernel of `loopgrad.pixel_shuffle`."""
    return _on_last_axes(tiling.depth_to_space, input, check_pixel_shuffle(input, upscale_factor))


def pixel_unshuffle(input: Array, downscale_factor: Any) -> Array:
    """The kernel of `loopgrad.pixel_unshuffle`."""
    blocks = check_pixel_unshuffle(input, downscale_factor)
    return _on_last_axes(tiling.space_to_depth, input, blocks)


def channel_shuffle(input: Array, groups: int) -> Array:
    """The kernel of `loopgrad.channel_shuffle`."""
    return _interleave(input, check_channel_shuffle(input, groups))


@like_torch
def check_pixel_shuffle(input: Array, upscale_factor: Any) -> tuple[int, ...]:
    blocks = _blocks(input, "upscale_factor", upscale_factor)
    channels = input.shape[-1 - len(blocks)]
    check_divides(f"`upscale_factor` {upscale_factor}", math.prod(blocks), "input", channels)
    return blocks


@like_torch
def check_pixel_unshuffle(input: Array, downscale_factor: Any) -> tuple[int, ...]:
    blocks = _blocks(input, "downscale_factor", downscale_factor)
    tiling.check_tiled("input", input.shape[-len(blocks) :], "downscale_factor", blocks)
    return blocks


@like_torch
def check_channel_shuffle(input: Array, groups: int) -> int:
    check_spatial("input", input)
    groups = whole_number("groups", groups)
    check_divides("`groups`", groups, "input", input.shape[1])
    return groups


def _blocks(input: Array, name: str, factor: Any) -> tuple[int, ...]:
    rank = len(factor) if is_sequence(factor) and factor else 2
    if input.ndim <= rank:
        raise ValueError(
            f"`input` has shape {input.shape}, but `{name}` {factor} needs channels and {rank} "
            "spatial axes. Reshape it, or pass a tuple with a factor for each spatial axis."
        )
    return per_axis(name, factor, rank)


def _on_last_axes(op: Callable[..., Array], x: Array, blocks: tuple[int, ...]) -> Array:
    if x.ndim == len(blocks) + 1:
        return op(x[None], blocks)[0]
    if x.ndim == len(blocks) + 2:
        return op(x, blocks)
    return jax.vmap(lambda batch: _on_last_axes(op, batch, blocks))(x)


@functools.partial(jax.jit, static_argnums=1)
def _interleave(x: Array, groups: int) -> Array:
    planes = reshape_images(x, groups, x.shape[1] // groups, math.prod(x.shape[2:]))
    return reshape_images(permute(planes, (0, 2, 1, 3)), *x.shape[1:])
