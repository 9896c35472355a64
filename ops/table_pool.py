"""Max pooling through a `TapTable`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from loopgrad.ops.pieces.blocking import sum_of
from loopgrad.ops.pieces.dtypes import is_complex, widen
from loopgrad.ops.pieces.fusion import fence
from loopgrad.ops.pieces.gather import take
from loopgrad.ops.pieces.images import flat_planes, reshape_images
from loopgrad.ops.taps import TapTable, check_image


def table_max_pool(x: Array, taps: TapTable) -> Array:
    """The kernel of `loopgrad.table_max_pool`."""
    check_table_max_pool(x, taps)
    return _pool(x, taps)


def check_table_max_pool(x: Array, taps: TapTable) -> None:
    check_image(x, taps)
    if is_complex(x):
        raise TypeError(f"`x` is {x.dtype}, which has no maximum. Pass its magnitude or real part.")


@functools.partial(jax.jit, static_argnums=1)
def _pool(x: Array, taps: TapTable) -> Array:
    planes = flat_planes(widen(x) if jnp.issubdtype(x.dtype, jnp.floating) else x)
    y = fence(_maximum(taps, planes))
    return reshape_images(y, x.shape[1], *taps.output_shape).astype(x.dtype)


def _by_tap(table: np.ndarray) -> np.ndarray:
    """One of a `TapTable`'s arrays as (taps, pixels of a tap, positions)."""
    height, width, kh, kw = table.shape[:4]
    return np.ascontiguousarray(table.reshape(height * width, kh * kw, -1).transpose(1, 2, 0))


def _values(taps: TapTable, x: Array) -> list[Array]:
    pixels = _by_tap(taps._pixels)
    if taps._weights is None:
        return [take(x, index) for (index,) in pixels]
    weights = _by_tap(taps._weights).astype(x.dtype)[:, :, None, None]
    return [
        sum_of(take(x, i) * w for i, w in zip(*tap, strict=True))
        for tap in zip(pixels, weights, strict=True)
    ]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _maximum(taps: TapTable, x: Array) -> Array:
    return functools.reduce(jnp.maximum, _values(taps, x))


@_maximum.defjvp
def _maximum_jvp(
    taps: TapTable, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    """As in `max_pool2d`, the first of equal values wins, and so does the last NaN."""
    (x,), (tangent,) = primals, tangents
    values = _values(taps, jax.lax.stop_gradient(x))
    y = _maximum(taps, x)
    best, winner = values[0], jnp.zeros_like(values[0], np.int32)
    for tap, value in enumerate(values[1:], 1):
        wins = (value > best) | jnp.isnan(value)
        best, winner = jnp.where(wins, value, best), jnp.where(wins, tap, winner)

    def winners(table: np.ndarray, term: int) -> Array:
        chosen, *others = _by_tap(table)[:, term, None, None]
        for tap, row in enumerate(others, 1):
            chosen = jnp.where(winner == tap, row, chosen)
        return chosen + jnp.zeros_like(winner, chosen.dtype)

    def read(term: int) -> Array:
        pixels = winners(taps._pixels, term)
        values = jnp.take_along_axis(
            tangent, pixels, 2, "promise_in_bounds", wrap_negative_indices=False
        )
        return (
            values
            if taps._weights is None
            else values * winners(taps._weights.astype(x.dtype), term)
        )

    return y, sum_of(map(read, range(_by_tap(taps._pixels).shape[1])))
