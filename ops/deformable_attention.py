"""Multi-scale deformable attention (Zhu et al. 2021)."""

import functools
import itertools
import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from loopgrad.ops.pieces import multilinear
from loopgrad.ops.pieces.checks import check_entries, check_rank, check_shape, is_sequence, per_axis
from loopgrad.ops.pieces.dtypes import check_real, promote, widen
from loopgrad.ops.pieces.fusion import fence
from loopgrad.ops.pieces.images import reshape_images
from loopgrad.ops.pieces.interpolation import LINEAR, near, taps_at

Levels = tuple[tuple[int, ...], ...]  # each one's height and width

_BORDER = LINEAR.width


def deformable_attention(value: Array, shapes: Any, locations: Array, weights: Array) -> Array:
    """The kernel of `loopgrad.deformable_attention`."""
    levels = check_deformable_attention(value, shapes, locations, weights)
    return _attend(value, locations, weights, levels)


def check_deformable_attention(
    value: Array, shapes: Any, locations: Array, weights: Array
) -> Levels:
    check_rank("value", value, "batch", "pixels of all levels", "heads", "channels")
    check_rank("weights", weights, "batch", "queries", "heads", "levels", "points")
    if not (is_sequence(shapes) and shapes and all(map(is_sequence, shapes))):
        raise TypeError(f"`shapes` is {shapes!r}. Pass a (height, width) for each level.")
    levels = tuple(per_axis(f"shapes[{i}]", shape, 2) for i, shape in enumerate(shapes))
    batch, pixels, heads, _ = value.shape
    if pixels != (total := sum(map(math.prod, levels))):
        raise ValueError(
            f"`value` has {pixels} pixels, but `shapes` {levels} have {total}. "
            "Flatten each level, and join them in that order."
        )
    wanted = batch, weights.shape[1], heads, len(levels), weights.shape[4]
    reason = f"`value` has shape {value.shape} and there are {len(levels)} levels"
    check_shape("weights", weights, wanted, reason)
    check_shape("locations", locations, (*wanted, 2), f"`weights` has shape {weights.shape}")
    check_real(value=value, locations=locations, weights=weights)
    check_entries((*_canvas(levels), heads))
    return levels


def _canvas(levels: Levels) -> tuple[int, int]:
    """The levels lie one above another, each in a border, so that all have one row length."""
    heights, widths = zip(*levels, strict=True)
    return sum(heights) + 2 * _BORDER * len(levels), max(widths) + 2 * _BORDER


@functools.partial(jax.jit, static_argnums=3)
def _attend(value: Array, locations: Array, weights: Array, levels: Levels) -> Array:
    """A query's head is a point, and a pixel's head is a row, so nothing is transposed."""
    value, locations, weights = promote(value=value, locations=locations, weights=weights)
    (_, queries, heads, _, points), channels = weights.shape, value.shape[3]
    shape, (height, width) = (queries * heads, len(levels) * points), _canvas(levels)

    def by_sample(numbers: Any, dtype: Any) -> np.ndarray:
        return np.repeat(np.array(numbers, dtype), points)[None, None]

    places, coordinates = reshape_images(widen(locations), *shape, 2), []
    for axis, each in enumerate(zip(*levels, strict=True)):
        sizes = by_sample(each, places.dtype)
        coordinates.append(near(places[..., 1 - axis] * sizes - 0.5, sizes, _BORDER))
    scale = reshape_images(widen(weights), *shape)
    sampler, shares, first = taps_at((height, width), coordinates, LINEAR, scale)
    tops = np.cumsum([0, *(h + 2 * _BORDER for h, _ in levels[:-1])])
    head = lax.broadcasted_iota(np.int32, (1, queries, heads), 2).reshape(1, shape[0], 1)
    first = (first + by_sample(tops * width, np.int32)) * heads + head
    offsets = tuple(offset * heads for offset in sampler.offsets)
    sampler = replace(sampler, rows=sampler.rows * heads, offsets=offsets)
    y = multilinear.apply(sampler, _on_canvas(widen(value), levels), shares, first)
    return reshape_images(y, queries, heads * channels).astype(value.dtype)


def _on_canvas(value: Array, levels: Levels) -> Array:
    (heads, channels), (height, width) = value.shape[2:], _canvas(levels)
    ends = [*itertools.accumulate(map(math.prod, levels))]
    parts = [
        jnp.pad(
            reshape_images(part, h, w, heads * channels),
            [(0, 0), (_BORDER, _BORDER), (_BORDER, width - w - _BORDER), (0, 0)],
        )
        for part, (h, w) in zip(jnp.split(value, ends[:-1], 1), levels, strict=True)
    ]
    return reshape_images(fence(jnp.concatenate(parts, 1)), height * width * heads, channels)
