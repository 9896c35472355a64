"""`grid_sample`, with torch's conventions at the borders."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from loopgrad.ops.pieces.checks import check_choice, check_image_axes, check_shape, like_torch
from loopgrad.ops.pieces.dtypes import widen
from loopgrad.ops.pieces.images import reshape_images
from loopgrad.ops.pieces.interpolation import CUBIC, LINEAR, NEAREST
from loopgrad.ops.pieces.planar import interpolate_planes

MODES = {"bilinear": LINEAR, "nearest": NEAREST, "bicubic": CUBIC}


def grid_sample(
    input: Array, grid: Array, mode: str, padding_mode: str, align_corners: bool | None
) -> Array:
    """The kernel of `loopgrad.grid_sample`."""
    check_grid_sample(input, grid, mode, padding_mode)
    return _sample(input, grid, Sample(mode, padding_mode, bool(align_corners)))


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


@dataclass(frozen=True)
class Sample:
    mode: str
    padding: str
    aligned: bool

    @property
    def border(self) -> Any:
        """In `np.pad`'s words. Only a bicubic point that is inside reaches past a border."""
        if self.mode != "bicubic" or self.padding == "zeros":
            return None
        return "edge" if self.padding == "border" else "reflect" if self.aligned else "symmetric"

    def __call__(self, unit: Array, size: int) -> Array:
        """A place of the grid, in pixels."""
        coordinate = (
            (unit + 1) * ((size - 1) / 2) if self.aligned else (unit + 1) * (size / 2) - 0.5
        )
        if self.padding == "reflection":
            coordinate = _reflected(coordinate, *((0, size - 1) if self.aligned else (-0.5, size)))
        if self.padding != "zeros" and self.mode != "bicubic":
            # As in torch, a point on the border has no gradient, and NaN counts as the first pixel.
            below_end = jnp.where(coordinate < size - 1, coordinate, size - 1)
            coordinate = jnp.where(coordinate > 0, below_end, 0)
        return jnp.rint(coordinate) if self.mode == "nearest" else coordinate


@functools.partial(jax.jit, static_argnums=2)
def _sample(x: Array, grid: Array, how: Sample) -> Array:
    places = reshape_images(widen(grid), math.prod(grid.shape[1:-1]), grid.shape[-1])
    places = lax.stop_gradient(places) if how.mode == "nearest" else places
    read = jax.vmap(
        lambda image, at: interpolate_planes(image, at, MODES[how.mode], how, how.border)
    )
    return reshape_images(read(widen(x), places), x.shape[1], *grid.shape[1:-1]).astype(x.dtype)


def _reflected(coordinate: Array, low: float, span: int) -> Array:
    if span == 0:
        return jnp.zeros_like(coordinate)
    distance = abs(coordinate - low)
    within = distance - 2 * span * jnp.floor(lax.stop_gradient(distance) / (2 * span))
    return low + jnp.where(within < span, within, 2 * span - within)
