"""Store floats in a few bits each.

Values are rounded at random, so that they are right on average, to evenly spaced levels of their
own group (as in ActNN, Chen et al. 2021). Positive values have their own levels, and the others
count down from the greatest among them. So zero stays zero and a positive value stays positive,
which is all that a ReLU's backward reads.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from loopgrad.ops.dtypes import widen

GROUP = 512


def quantise(x: Array, seed: Array, bits: int) -> tuple[Array, Array, Array]:
    """The packed codes and the bounds of each row of `x`, and whether all of `x` is finite.

    >>> x = jnp.zeros((1, GROUP)).at[0, :3].set(jnp.array([-2.0, 0.25, 7.0]))
    >>> codes, bounds, _ = quantise(x, jnp.int32(0), 2)
    >>> dequantise(codes, bounds, x.dtype)[0, :4].tolist()
    [-2.0, 0.25, 7.0, 0.0]
    """
    x = widen(x)
    is_finite = jnp.isfinite(x)
    bounds = _bounds(x, is_finite)
    _, top, bottom, _ = jnp.split(bounds, 4, 1)
    below, down, up = _levels(bounds, bits)
    steps = jnp.where(x > 0, (x - bottom) * _inverse(up), (top - x) * _inverse(down))
    level = jnp.where(is_finite, steps + _noise(x.shape, seed).astype(x.dtype), 0).astype(jnp.int32)
    codes = jnp.where(x > 0, below + level, jnp.minimum(level, below - 1))
    return pack(jnp.clip(codes, 0, 2**bits - 1), bits), bounds, is_finite.all()


def dequantise(codes: Array, bounds: Array, dtype: np.dtype) -> Array:
    """The values that `quantise` rounded to."""
    bits = 8 * codes.shape[1] // GROUP
    least, top, bottom, greatest = jnp.split(bounds, 4, 1)
    below, down, up = _levels(bounds, bits)
    level = unpack(codes, bits).astype(jnp.int32)
    positive = jnp.minimum(bottom + (level - below).astype(up.dtype) * up, greatest)
    other = jnp.maximum(top - level.astype(down.dtype) * down, least)
    return jnp.where(level < below, other, positive).astype(dtype)


def mark_non_finite(x: Array) -> Array:
    """Two bits for each value, which say whether it is NaN or one of the infinities."""
    return pack(jnp.where(jnp.isfinite(x), 0, jnp.where(x > 0, 2, jnp.where(x < 0, 3, 1))), 2)


def restore_non_finite(x: Array, marks: Array) -> Array:
    """`x` with the marked values put back."""
    others = (jnp.full_like(x, value) for value in (jnp.nan, jnp.inf, -jnp.inf))
    return lax.select_n(unpack(marks, 2).astype(jnp.int32), x, *others)


def to_bfloat16(x: Array) -> Array:
    """The nearest bfloat16 that is finite if `x` is, and zero only if `x` is."""
    limits = jnp.finfo(jnp.bfloat16)
    size = jnp.clip(jnp.abs(x), float(limits.tiny), float(limits.max))
    return jnp.where(jnp.isfinite(x), jnp.sign(x) * size, x).astype(jnp.bfloat16)


def cast(x: Array, dtype: np.dtype) -> Array:
    return x.astype(dtype)


def pack(codes: Array, bits: int) -> Array:
    """Rows of codes as bytes. Each takes one code from each slice of its row, which vectorises."""
    slices = jnp.split(codes.astype(jnp.uint8), 8 // bits, 1)
    return sum((part << (bits * i) for i, part in enumerate(slices[1:], 1)), slices[0])


def unpack(packed: Array, bits: int) -> Array:
    shifts = jnp.arange(0, 8, bits, dtype=jnp.uint8)[None, :, None]
    return ((packed[:, None, :] >> shifts) & (2**bits - 1)).reshape(len(packed), -1)


def _bounds(x: Array, is_finite: Array) -> Array:
    """Each row's least and greatest value that is not positive, then the same of the positive.

    A side with no values gets infinities.
    """
    sides = is_finite & (x <= 0), is_finite & (x > 0)
    ends = (jnp.min, jnp.inf), (jnp.max, -jnp.inf)
    return jnp.stack([end(jnp.where(side, x, far), 1) for side in sides for end, far in ends], 1)


def _levels(bounds: Array, bits: int) -> tuple[Array, Array, Array]:
    """How many levels are not positive, their spacing, and that of the positive ones."""
    least, top, bottom, greatest = jnp.split(bounds, 4, 1)
    low, high = jnp.maximum(top - least, 0), jnp.maximum(greatest - bottom, 0)
    # A side needs a level for each of its ends. The rest are shared out by the sides' lengths.
    for_low, for_high = (
        jnp.where(a < b, 2, (a == b).astype(jnp.int32))
        for a, b in ((least, top), (bottom, greatest))
    )
    share = jnp.where(low > 0, 1 / (1 + high * _inverse(low)), 0)
    spare = (2**bits - for_low - for_high).astype(share.dtype)
    below = for_low + jnp.round(share * spare).astype(jnp.int32)
    gaps = (jnp.maximum(count - 1, 1).astype(share.dtype) for count in (below, 2**bits - below))
    return below, low / next(gaps), high / next(gaps)


def _inverse(x: Array) -> Array:
    return jnp.where(x > 0, 1 / x, 0)


def _noise(shape: tuple[int, ...], seed: Array) -> Array:
    """Uniform in [0, 1), from a hash of the position. Threefry would cost more than the rest."""
    rows, columns = (lax.broadcasted_iota(jnp.uint32, shape, axis) for axis in (0, 1))
    state = (rows * GROUP + columns + seed.astype(jnp.uint32)) * np.uint32(0x9E3779B1)
    state = (state ^ (state >> 15)) * np.uint32(0x85EBCA6B)
    return (state >> 17).astype(jnp.int32).astype(jnp.float32) / 2**15
