"""`grid_sample`, with torch's conventions at the borders."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from loopgrad.ops.pieces.borders import with_borders
from loopgrad.ops.pieces.by_images import by_images
from loopgrad.ops.pieces.checks import check_choice, check_image_axes, check_shape, like_torch
from loopgrad.ops.pieces.dtypes import widen
from loopgrad.ops.pieces.images import flat_planes, reshape_images
from loopgrad.ops.pieces.interpolation import (
    CUBIC,
    LINEAR,
    NEAREST,
    Interpolation,
    interpolate,
    with_zeros_around,
)
from loopgrad.ops.pieces.permute import transposed
from loopgrad.ops.pieces.planar import interpolate_planes

MODES = {"bilinear": LINEAR, "nearest": NEAREST, "bicubic": CUBIC}


def grid_sample(
    input: Array, grid: Array, mode: str, padding_mode: str, align_corners: bool | None
) -> Array:
    """The kernel of `loopgrad.grid_sample`."""
    check_grid_sample(input, grid, mode, padding_mode)
    return _sample(input, grid, mode, padding_mode, bool(align_corners))


@like_torch
def check_grid_sample(input: Array, grid: Array, mode: str, padding_mode: str) -> None:
    check_choice("mode", mode, *MODES)
    check_choice("padding_mode", padding_mode, "zeros", "border", "reflection")
    check_image_axes("input", input)
    batch, _, *sizes = input.shape
    points = (*grid.shape[1:-1], *(1,) * len(sizes))[: len(sizes)]
    check_shape("grid", grid, (batch, *points, len(sizes)), f"`input` has shape {input.shape}")
    if input.dtype != grid.dtype or not jnp.issubdtype(input.dtype, jnp.floating):
        raise ValueError(
            f"`input` is {input.dtype} and `grid` is {grid.dtype}. Cast both to one float dtype."
        )


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _sample(x: Array, grid: Array, mode: str, padding: str, aligned: bool) -> Array:
    taps, points = MODES[mode].width ** (x.ndim - 2), math.prod(grid.shape[1:-1])
    work = math.prod(x.shape[1:]) + points * (x.shape[1] + taps)
    sample = Sample(mode, padding, aligned)
    return by_images(sample, replace(sample, is_planar=True), x, grid, work=work)


@dataclass(frozen=True)
class Sample:
    mode: str
    padding: str
    aligned: bool
    is_planar: bool = False

    def __call__(self, x: Array, grid: Array) -> Array:
        _, channels, *sizes = x.shape
        points = reshape_images(widen(grid), math.prod(grid.shape[1:-1]), len(sizes))
        coordinates = [self._coordinate(points[..., -1 - i], size) for i, size in enumerate(sizes)]
        how, border = MODES[self.mode], self.border
        if self.is_planar:
            sample = jax.vmap(lambda image, at: interpolate_planes(image, at, how, border))
            y = sample(widen(x), coordinates)
        else:
            padded = _padded(widen(x), how, border)
            rows = reshape_images(transposed(flat_planes(padded)), *padded.shape[2:], channels)
            y = transposed(interpolate(rows, coordinates, how))
        return reshape_images(y, channels, *grid.shape[1:-1]).astype(x.dtype)

    @property
    def border(self) -> Any:
        """In `np.pad`'s words. Only a bicubic point that is inside reaches past a border."""
        if self.mode != "bicubic" or self.padding == "zeros":
            return None
        return "edge" if self.padding == "border" else "reflect" if self.aligned else "symmetric"

    def _coordinate(self, unit: Array, size: int) -> Array:
        aligned = self.aligned
        coordinate = (unit + 1) * ((size - 1) / 2) if aligned else (unit + 1) * (size / 2) - 0.5
        if self.padding == "reflection":
            coordinate = _reflected(coordinate, *((0, size - 1) if aligned else (-0.5, size)))
        if self.padding != "zeros" and self.mode != "bicubic":
            # As in torch, a point on the border has no gradient, and NaN counts as the first pixel.
            below_end = jnp.where(coordinate < size - 1, coordinate, size - 1)
            coordinate = jnp.where(coordinate > 0, below_end, 0)
        return jnp.rint(coordinate) if self.mode == "nearest" else coordinate


def _padded(x: Array, how: Interpolation, border: Any) -> Array:
    if border is None:
        return with_zeros_around(x, how)
    return with_borders(x, [np.pad(np.arange(n), how.width, border) for n in x.shape[2:]])


def _reflected(coordinate: Array, low: float, span: int) -> Array:
    if span == 0:
        return jnp.zeros_like(coordinate)
    distance = abs(coordinate - low)
    within = distance - 2 * span * jnp.floor(lax.stop_gradient(distance) / (2 * span))
    return low + jnp.where(within < span, within, 2 * span - within)
