"""Forward warping: the transpose of sampling."""

import math

import jax
import numpy as np
from jax import Array, lax

from loopgrad.ops.pieces import multilinear
from loopgrad.ops.pieces.by_images import are_few, by_images
from loopgrad.ops.pieces.checks import check_image_axes, check_shape
from loopgrad.ops.pieces.dtypes import check_real, promote, widen
from loopgrad.ops.pieces.images import flat_planes, reshape_images
from loopgrad.ops.pieces.interpolation import LINEAR, near, taps_at
from loopgrad.ops.pieces.permute import transposed


def splat(x: Array, flow: Array) -> Array:
    """The kernel of `loopgrad.splat`."""
    check_splat(x, flow)
    return _splat(x, flow)


def check_splat(x: Array, flow: Array) -> None:
    check_image_axes("x", x)
    check_shape("flow", flow, (x.shape[0], x.ndim - 2, *x.shape[2:]), f"`x` has shape {x.shape}")
    check_real(x=x, flow=flow)


@jax.jit
def _splat(x: Array, flow: Array) -> Array:
    x, flow = promote(x=x, flow=flow)
    if are_few(x.size):
        return _spread(x, flow)
    return by_images(_spread, _spread, x, flow, work=2 * math.prod(x.shape[1:]))


def _spread(x: Array, flow: Array) -> Array:
    _, channels, *sizes = x.shape
    moves = flat_planes(widen(flow))
    pixels = [lax.broadcasted_iota(moves.dtype, sizes, axis).ravel() for axis in range(len(sizes))]
    coordinates = [
        near(moves[:, -1 - axis] + pixels[axis][None], size, LINEAR.width)[..., None]
        for axis, size in enumerate(sizes)
    ]
    padded = [size + 2 * LINEAR.width for size in sizes]
    sampler, weights, first = taps_at(padded, coordinates, LINEAR)
    rows = multilinear.apply(sampler, weights, transposed(flat_planes(widen(x))), first, slot=0)
    inner = (np.s_[LINEAR.width : -LINEAR.width],) * len(sizes)
    return reshape_images(transposed(rows), channels, *padded)[:, :, *inner].astype(x.dtype)
