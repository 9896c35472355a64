"""Store floats in a few bits each.

Each group of values has its own levels: some for its positive values, and the rest for the others,
with the greatest of those on a level. So zero stays zero and a positive value stays positive, which
is all that a ReLU's backward reads.

With 4 or 8 bits the levels are evenly spaced, and values are rounded at random so that they are
right on average (as in ActNN, Chen et al. 2021). With 2 bits that noise would be as large as the
values themselves, so each takes the nearest of four levels that Lloyd's algorithm fits.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from loopgrad.ops.pieces.dtypes import widen

GROUP = 512

_LLOYD_STEPS = 2
_FIXED_POINT = 2**30 // GROUP


def quantise(x: Array, seed: Array, bits: int) -> tuple[Array, Array, Array]:
    """Each row's packed codes, four numbers that give its levels, and whether all is finite.

    >>> x = jnp.zeros((1, GROUP)).at[0, :3].set(jnp.array([-2.0, 0.25, 7.0]))
    >>> codes, scale, _ = quantise(x, jnp.int32(0), 4)
    >>> dequantise(codes, scale, x.dtype)[0, :4].tolist()
    [-2.0, 0.25, 7.0, 0.0]
    """
    bounds, is_finite = _bounds(widen(x))
    # Without the barrier, XLA shares masks between the passes by writing them out in full.
    x, bounds = lax.optimization_barrier((x, bounds))
    codes, scale = _fitted(x, bounds) if bits == 2 else (_at_random(x, bounds, seed, bits), bounds)
    return pack(codes, bits), scale, is_finite


def quantise_and_mark(x: Array, seed: Array, bits: int) -> tuple[Array, ...]:
    """`quantise`, and then `mark_non_finite`."""
    return *quantise(x, seed, bits), mark_non_finite(x)


def dequantise(codes: Array, scale: Array, dtype: np.dtype) -> Array:
    """The values that `quantise` rounded to."""
    bits = 8 * codes.shape[1] // GROUP
    level = unpack(codes, bits).astype(jnp.int32)
    values = _pick(level, scale) if bits == 2 else _evenly_spaced(level, scale, bits)
    return values.astype(dtype)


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


def pack(codes: Array, bits: int) -> Array:
    """Rows of codes as bytes. Each takes one code from each slice of its row, which vectorises."""
    slices = jnp.split(codes.astype(jnp.uint8), 8 // bits, 1)
    return sum((part << (bits * i) for i, part in enumerate(slices[1:], 1)), slices[0])


def unpack(packed: Array, bits: int) -> Array:
    return jnp.concatenate([(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], 1)


def _bounds(x: Array) -> tuple[Array, Array]:
    """Each row's least and greatest value that is not positive, then the same of the positive.

    A side with no values gets infinities. Also gives whether all of `x` is finite.
    """
    integer = np.dtype(f"int{8 * x.dtype.itemsize}")
    limits, is_finite = np.iinfo(integer), jnp.isfinite(x)

    def in_order(bits: Array) -> Array:  # of their floats; it is its own inverse
        return jnp.where(bits < 0, bits ^ limits.max, bits)

    keys = [
        in_order(jnp.where(is_finite & side, x, far).view(integer))
        for side in (x <= 0, x > 0)
        for far in (jnp.inf, -jnp.inf)
    ]
    least, greatest = (lax.min, limits.max), (lax.max, limits.min)
    *ends, are_finite = _reduce([*keys, is_finite.astype(integer)], [least, greatest] * 2 + [least])
    return in_order(jnp.stack(ends, 1)).view(x.dtype), are_finite.min() > 0


def _reduce(parts: list[Array], ways: list[tuple[Callable[..., Array], int]]) -> Sequence[Array]:
    """Reduce rows of integers in one pass. XLA's CPU code for floats is many times slower."""

    def combine(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        return [way(a, b) for (way, _), a, b in zip(ways, left, right, strict=True)]

    return lax.reduce(parts, [np.array(start, parts[0].dtype) for _, start in ways], combine, [1])


def _spacing(bounds: Array, bits: int) -> tuple[Array, Array, Array]:
    """How many levels are not positive, their spacing, and that of the positive ones."""
    least, top, bottom, greatest = jnp.split(bounds, 4, -1)
    low, high = jnp.maximum(top - least, 0), jnp.maximum(greatest - bottom, 0)
    # A side needs a level for each of its ends. The rest are shared out by the sides' lengths.
    for_low, for_high = (
        jnp.where(a < b, 2, (a == b).astype(jnp.int32))
        for a, b in ((least, top), (bottom, greatest))
    )
    share = jnp.where(low > 0, 1 / (1 + high / low), (for_high == 0).astype(low.dtype))
    spare = (2**bits - for_low - for_high).astype(share.dtype)
    below = for_low + jnp.round(share * spare).astype(jnp.int32)
    gaps = (jnp.maximum(count - 1, 1).astype(share.dtype) for count in (below, 2**bits - below))
    return lax.optimization_barrier((below, low / next(gaps), high / next(gaps)))


def _evenly_spaced(level: Array, bounds: Array, bits: int) -> Array:
    least, top, bottom, greatest = jnp.split(bounds, 4, -1)
    below, down, up = _spacing(bounds, bits)
    steps = (level - below).astype(bounds.dtype)
    positive = jnp.minimum(bottom + steps * up, greatest)
    return jnp.where(level < below, jnp.maximum(top + (steps + 1) * down, least), positive)


def _at_random(x: Array, bounds: Array, seed: Array, bits: int) -> Array:
    x = widen(x)
    _, top, bottom, _ = jnp.split(bounds, 4, 1)
    below, down, up = _spacing(bounds, bits)
    steps = jnp.where(x > 0, (x - bottom) * _inverse(up), (top - x) * _inverse(down))
    whole = (steps + _noise(x.shape, seed).astype(x.dtype)).astype(jnp.int32)
    return jnp.clip(jnp.where(x > 0, below + whole, below - 1 - whole), 0, 2**bits - 1)


def _fitted(x: Array, bounds: Array) -> tuple[Array, Array]:
    """Each value's level, and the rows' four levels, each of which is the mean of its values."""
    least, top, bottom, greatest = jnp.split(bounds, 4, 1)
    order, (below, _, _) = jnp.arange(4, dtype=jnp.int32)[None], _spacing(bounds, 2)
    levels, is_last_below = _evenly_spaced(order, bounds, 2), order == below - 1
    floor = jnp.where(order < below, jnp.where(is_last_below & (top == 0), 0, least), bottom)
    ceiling = jnp.where(order < below, top, greatest)
    size = jnp.where(jnp.isfinite(bounds), jnp.abs(bounds), 0).max(1, keepdims=True)
    for _ in range(_LLOYD_STEPS):
        cuts = jnp.where(is_last_below[:, :3], 0, levels[:, :3] / 2 + levels[:, 1:] / 2)
        x, cuts = lax.optimization_barrier((x, cuts))
        means = _means(widen(x), cuts, size)
        levels = jnp.clip(jnp.where(jnp.isnan(means), levels, means), floor, ceiling)
    x, levels = lax.optimization_barrier((x, levels))
    return _cell(widen(x), cuts), levels


def _cell(x: Array, cuts: Array) -> Array:
    first, second, third = ((x > cut).astype(jnp.int32) for cut in jnp.split(cuts, 3, 1))
    return first + second + third


def _means(x: Array, cuts: Array, size: Array) -> Array:
    """Of each row's finite values between its cuts, or NaN for none. None is beyond `size`."""
    fixed = (x * _inverse(size) * _FIXED_POINT).astype(jnp.int32)
    cell = jnp.where(jnp.isfinite(x), _cell(x, cuts), -1)
    parts = [jnp.where(cell == i, value, 0) for value in (fixed, np.int32(1)) for i in range(4)]
    totals = jnp.stack(_reduce(parts, [(lax.add, 0)] * len(parts)), 1).astype(x.dtype)
    return totals[:, :4] / totals[:, 4:] / _FIXED_POINT * size


def _pick(level: Array, levels: Array) -> Array:
    a, b, c, d = jnp.split(levels, 4, -1)
    return jnp.where(level < 2, jnp.where(level == 0, a, b), jnp.where(level == 2, c, d))


def _inverse(x: Array) -> Array:
    return jnp.where(x > 0, 1 / x, 0)


def _noise(shape: tuple[int, ...], seed: Array) -> Array:
    """Uniform in [0, 1), from a hash of the position. Threefry would cost more than the rest."""
    rows, columns = (lax.broadcasted_iota(jnp.uint32, shape, axis) for axis in (0, 1))
    state = (rows * GROUP + columns + seed.astype(jnp.uint32)) * np.uint32(0x9E3779B1)
    state = (state ^ (state >> 15)) * np.uint32(0x85EBCA6B)
    return (state >> 17).astype(jnp.int32).astype(jnp.float32) / 2**15
