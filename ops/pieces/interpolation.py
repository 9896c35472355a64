"""Read images between their pixels."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from loopgrad.ops.pieces import multilinear
from loopgrad.ops.pieces.checks import check_entries
from loopgrad.ops.pieces.fusion import fence
from loopgrad.ops.pieces.sampler import Sampler


@dataclass(frozen=True)
class Interpolation:
    """Along each axis, a point blends `width` pixels in a row."""

    width: int
    weights: Callable[[Any], Sequence[Any]]  # from a fraction of a pixel, in either framework


def _cubic(t: Array) -> Sequence[Array]:
    """Keys' kernel, with the slope that torch uses."""
    a, u = -0.75, 1 - t
    near = [((a + 2) * s - (a + 3)) * s * s + 1 for s in (t, u)]
    return a * t * u * u, *near, a * u * t * t


NEAREST = Interpolation(1, lambda t: [t**0])
LINEAR = Interpolation(2, lambda t: (1 - t, t))
CUBIC = Interpolation(4, _cubic)


def with_zeros_around(x: Array, how: Interpolation) -> Array:
    """(batch, channels, *sizes), with the border that `interpolate` needs."""
    return jnp.pad(x, [(0, 0)] * 2 + [(how.width, how.width)] * (x.ndim - 2))


def first_pixel(coordinate: Array, size: int, width: int) -> tuple[Array, Array]:
    """Where a point's pixels start on an axis whose `size` counts its borders, and its fraction."""
    below = jnp.floor(coordinate)
    start = below + (width - (width - 1) // 2)
    start = jnp.where(start > 0, jnp.minimum(start, size - width), 0)  # NaN too is outside.
    return start.astype(np.int32), coordinate - below


def near(coordinate: Array, size: Any, width: int) -> Array:
    """Move a point that is far outside, or NaN, to just outside. There it has a fraction."""
    reach = width // 2 + 1
    return jnp.where(coordinate > -reach, jnp.minimum(coordinate, size + reach - 1), -reach)


def sampler_for(
    sizes: Sequence[int], starts: Sequence[Array], widths: Sequence[int]
) -> tuple[Sampler, Array]:
    """The sampler of a box of pixels from each point's `first_pixel`, and each box's first row.

    The `sizes` count a border of `widths`, which coordinates do not count. It holds all the pixels
    of a point that is outside, so that none needs a bounds check of its own.
    """
    check_entries(sizes)
    first = jnp.zeros((), np.int32)
    for size, start in zip(sizes, starts, strict=True):
        first = first * size + start
    offsets = np.ravel_multi_index(tuple(np.indices(widths)), sizes).ravel()
    return Sampler(math.prod(sizes), tuple(offsets.tolist())), first


def interpolate(
    images: Array, coordinates: Sequence[Array], how: Interpolation, scale: Array | None = None
) -> Array:
    """Read (..., *sizes, channels) at coordinates (..., points), giving (..., points, channels).

    The images have a border of `how.width` pixels, as for `sampler_for`.
    """
    rank, samples = len(coordinates), [x[..., None] for x in coordinates]
    scale = None if scale is None else scale[..., None]
    sizes, widths = images.shape[-1 - rank : -1], [how.width] * rank
    starts, fractions = zip(*map(first_pixel, samples, sizes, widths), strict=True)
    sampler, first = sampler_for(sizes, starts, widths)
    shares = [*(how.weights(fence(x)) for x in fractions), *([] if scale is None else [[scale]])]
    weights = [functools.reduce(jnp.multiply, factors) for factors in itertools.product(*shares)]
    rows = lax.collapse(images, images.ndim - 1 - rank, images.ndim - 1)
    return multilinear.apply(sampler, rows, jnp.stack(weights), first)
