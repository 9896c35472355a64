"""Forward warping: the transpose of sampling."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from loopgrad.ops.pieces.checks import check_image_axes, check_shape
from loopgrad.ops.pieces.dtypes import check_real, promote, widen
from loopgrad.ops.pieces.images import flat_planes
from loopgrad.ops.pieces.interpolation import LINEAR, near
from loopgrad.ops.pieces.planar import spread_on_planes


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
    sizes = x.shape[2:]
    moves = flat_planes(widen(flow))
    pixels = [lax.broadcasted_iota(moves.dtype, sizes, axis).ravel() for axis in range(len(sizes))]
    places = (moves + jnp.stack(pixels[::-1])[None]).mT
    spread = jax.vmap(lambda values, at: spread_on_planes(values, at, LINEAR, _locate, sizes))
    return spread(flat_planes(widen(x)), places).astype(x.dtype)


def _locate(place: Array, size: int) -> Array:
    return near(place, size, LINEAR.width)
