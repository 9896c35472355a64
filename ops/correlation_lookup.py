"""RAFT's lookup (Teed and Deng 2020), without the volume of all pairs."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from loopgrad.ops.fused.tasks import Span, part, stored
from loopgrad.ops.pieces import multilinear
from loopgrad.ops.pieces.checks import (
    check_entries,
    check_image_axes,
    check_shape,
    per_axis,
    whole_number,
)
from loopgrad.ops.pieces.dtypes import check_real, promote, widen
from loopgrad.ops.pieces.fusion import fence
from loopgrad.ops.pieces.images import flat_planes, reshape_images
from loopgrad.ops.pieces.interpolation import first_pixel, near, sampler_for
from loopgrad.ops.pieces.permute import transposed
from loopgrad.ops.pieces.plane_loops import PlaneLoops, Taps


def correlation_lookup(a: Array, b: Array, coordinates: Array, radius: Any, levels: int) -> Array:
    """The kernel of `loopgrad.correlation_lookup`."""
    widths = check_correlation_lookup(a, b, coordinates, radius, levels)
    return _look_up(a, b, coordinates, widths, levels)


def check_correlation_lookup(
    a: Array, b: Array, coordinates: Array, radius: Any, levels: int
) -> tuple[int, ...]:
    """Along each axis, how many whole pixels a point's displacements lie between."""
    check_image_axes("a", a)
    check_image_axes("b", b)
    if a.shape[:2] != b.shape[:2] or a.ndim != b.ndim or a.shape[1] == 0:
        raise ValueError(
            f"`a` has shape {a.shape} and `b` {b.shape}. Give them the same batch, the same "
            "channels, of which there is at least one, and as many spatial axes."
        )
    wanted = a.shape[0], a.ndim - 2, *a.shape[2:]
    check_shape("coordinates", coordinates, wanted, f"`a` has shape {a.shape}")
    check_real(a=a, b=b, coordinates=coordinates)
    if whole_number("levels", levels) > (most := min(b.shape[2:]).bit_length()):
        raise ValueError(
            f"`levels` is {levels}, but `b` has shape {b.shape}, and each level halves its sizes. "
            f"Pass at most {most}."
        )
    widths = tuple(2 * r + 2 for r in per_axis("radius", radius, a.ndim - 2, least=0))
    check_entries([size + 2 * width for size, width in zip(b.shape[2:], widths, strict=True)])
    return widths


@functools.partial(jax.jit, static_argnums=(3, 4))
def _look_up(a: Array, b: Array, coordinates: Array, widths: tuple[int, ...], levels: int) -> Array:
    a, b, coordinates = promote(a=a, b=b, coordinates=coordinates)
    points, places = flat_planes(widen(a)), flat_planes(widen(coordinates))[:, ::-1]
    images = [widen(b)]
    while len(images) < levels:
        images.append(_halved(images[-1]))
    found = [_around(points, x, places / 2**level, widths) for level, x in enumerate(images)]
    volume = jnp.concatenate(found, 1) * (1 / a.shape[1])
    return reshape_images(volume, volume.shape[1], *a.shape[2:]).astype(a.dtype)


def _halved(x: Array) -> Array:
    """Average pooling, which leaves out the last pixel of an odd axis."""
    for axis in range(2, x.ndim):
        half = x.shape[axis] // 2
        even = lax.slice_in_dim(x, 0, 2 * half, 1, axis)
        pairs = reshape_images(even, *x.shape[1:axis], half, 2, *x.shape[axis + 1 :])
        first, second = jnp.unstack(pairs, axis=axis + 1)
        x = first / 2 + second / 2
    return fence(x)


def _around(a: Array, b: Array, places: Array, widths: tuple[int, ...]) -> Array:
    """A point's displacements all have one fraction, so the products are blended, and not `b`."""
    starts, fractions = [], []
    for axis, (size, width) in enumerate(zip(b.shape[2:], widths, strict=True)):
        start, fraction = first_pixel(near(places[:, axis], size, width), size + 2 * width, width)
        starts.append(start)
        fractions.append(fence(fraction))
    dots = multilinear.apply(_Boxes(b.shape[2:], widths), b, a, *starts)
    volume = reshape_images(dots, *widths, places.shape[2])
    for axis, fraction in enumerate(fractions, 1):
        low, high = (lax.slice_in_dim(volume, i, j, 1, axis) for i, j in ((0, -1), (1, None)))
        share = jnp.expand_dims(fraction, range(1, volume.ndim - 1))
        volume = fence(low * (1 - share) + high * share)
    return reshape_images(volume, math.prod(volume.shape[1:-1]), places.shape[2])


@dataclass(frozen=True)
class _Boxes:
    """The dot products of each point with the pixels of a box.

    Slots: b (batch, channels, *sizes), a (batch, channels, points) and the products (batch, taps,
    points). The parameters are the boxes' starts along each axis, which count a border of `widths`.
    """

    sizes: tuple[int, ...]
    widths: tuple[int, ...]
    slots = 3

    def solve(self, slot: int, others: Sequence[Array], blocked: bool) -> Array:
        x, y, *starts = others
        sizes = [size + 2 * width for size, width in zip(self.sizes, self.widths, strict=True)]
        sampler, first = sampler_for(sizes, [start[..., None] for start in starts], self.widths)
        if slot:
            x = jnp.pad(x, [(0, 0), (0, 0), *((width, width) for width in self.widths)])
        rows = transposed(flat_planes(x))
        if slot == 2:
            return sampler.solve(1, [rows, transposed(y), first], blocked)[..., 0].swapaxes(0, 1)
        weights = y.swapaxes(0, 1)[..., None]
        if slot == 1:
            return transposed(sampler.solve(2, [rows, weights, first], blocked))
        planes = transposed(sampler.solve(0, [weights, rows, first], blocked))
        inner = (slice(width, -width) for width in self.widths)
        return reshape_images(planes, x.shape[1], *sizes)[:, :, *inner]

    def solve_in_tasks(self, slot: int, others: Sequence[Array], batch: int) -> Array:
        count = math.prod(self.widths)

        def one(x: Array, y: Array, *starts: Array) -> Array:
            def taps(span: Span) -> Taps:
                index, inside, shape = jnp.int32(0), jnp.array(True), (*self.widths, span[1])
                for axis, (size, width) in enumerate(zip(self.sizes, self.widths, strict=True)):
                    steps = lax.broadcasted_iota(np.int32, shape, axis) - width
                    pixel = part(starts[axis], span) + steps
                    index, inside = index * size + pixel, inside & (pixel >= 0) & (pixel < size)
                flat = stored(jnp.where(inside, index, -1)).reshape(count, -1)
                return flat, None if slot == 2 else part(y, None, span)

            loops = PlaneLoops(
                math.prod(self.sizes), len(starts[0]), taps, batch * len(others[0]), count
            )
            if slot == 0:
                return loops.spread(x).reshape(len(x), *self.sizes)
            return (
                loops.tap_dots(lax.collapse(x, 1), y)
                if slot == 2
                else loops.read(lax.collapse(x, 1))
            )

        return jax.vmap(one)(*others)
