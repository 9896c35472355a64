"""RAFT's lookup (Teed and Deng 2020), without the volume of all pairs."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from loopgrad.ops.pieces import multilinear
from loopgrad.ops.pieces.checks import check_entries, check_image_axes, check_shape, per_axis
from loopgrad.ops.pieces.dtypes import check_real, promote, widen
from loopgrad.ops.pieces.fusion import fence
from loopgrad.ops.pieces.images import flat_planes, reshape_images
from loopgrad.ops.pieces.interpolation import boxes_at, near
from loopgrad.ops.pieces.permute import transposed


def correlation_lookup(a: Array, b: Array, coordinates: Array, radius: Any) -> Array:
    """The kernel of `loopgrad.correlation_lookup`."""
    return _look_up(a, b, coordinates, check_correlation_lookup(a, b, coordinates, radius))


def check_correlation_lookup(
    a: Array, b: Array, coordinates: Array, radius: Any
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
    widths = tuple(2 * r + 2 for r in per_axis("radius", radius, a.ndim - 2, least=0))
    check_entries([size + 2 * width for size, width in zip(b.shape[2:], widths, strict=True)])
    return widths


@functools.partial(jax.jit, static_argnums=3)
def _look_up(a: Array, b: Array, coordinates: Array, widths: tuple[int, ...]) -> Array:
    """A point's displacements all have one fraction, so the products are blended, and not `b`."""
    a, b, coordinates = promote(a=a, b=b, coordinates=coordinates)
    padded = jnp.pad(widen(b), [(0, 0), (0, 0), *((width, width) for width in widths)])
    places = flat_planes(widen(coordinates))[:, ::-1, :, None]
    axes = enumerate(zip(b.shape[2:], widths, strict=True))
    nearby = [near(places[:, axis], size, width) for axis, (size, width) in axes]
    sampler, first, fractions = boxes_at(padded.shape[2:], nearby, widths)
    rows = (transposed(flat_planes(x)) for x in (padded, widen(a)))
    dots = multilinear.apply(sampler, *rows, first, slot=1)
    volume = reshape_images(dots.swapaxes(0, 1), *widths, first.shape[1])
    for axis, fraction in enumerate(fractions, 1):
        low, high = (lax.slice_in_dim(volume, i, j, 1, axis) for i, j in ((0, -1), (1, None)))
        share = jnp.expand_dims(fraction[..., 0], range(1, volume.ndim - 1))
        volume = fence(low * (1 - share) + high * share)
    displacements = math.prod(volume.shape[1:-1])
    return reshape_images(volume * (1 / a.shape[1]), displacements, *a.shape[2:]).astype(a.dtype)
