"""Sums of a few terms, and the broadcasts whose backward they are.

A chain of additions fuses with what feeds it, and XLA's CPU reduction does not.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from loopgrad.ops.pieces import multilinear
from loopgrad.ops.pieces.blocking import sum_of
from loopgrad.ops.pieces.fusion import fence

_LONGEST, _LINKS = 32, 8
_LARGE = 1 << 15  # Below this, JAX's own backward will do.

Ints = tuple[int, ...]


def _chain(x: Array, axes: Ints) -> Array:
    parts = [x]
    for axis in reversed(axes):
        parts = [y for part in parts for y in jnp.unstack(part, axis=axis)]
    return sum_of(parts)


def _in_chains(x: Array, axes: Ints) -> Array:
    """One chain, or else a short one that leaves the reduction less to write out."""
    if math.prod(x.shape[axis] for axis in axes) <= _LONGEST:
        return _chain(x, axes)
    axis = max(axes, key=x.shape.__getitem__)
    step, rest = divmod(x.shape[axis], _LINKS)
    *parts, last = jnp.split(x, step * np.arange(1, _LINKS + 1), axis)
    total = fence(sum_of(parts)).sum(axes)
    return total + last.sum(axes) if rest else total


@dataclass(frozen=True)
class _Repeats:
    """Slots: an array without `axes`, and one of `shape`."""

    shape: Ints
    axes: Ints
    slots, fusing_slots = 2, (1,)

    def solve(self, slot: int, others: Sequence[Array], blocked: bool) -> Array:
        (x,) = others
        if slot == 1:
            return jnp.broadcast_to(jnp.expand_dims(x, self.axes), self.shape)
        return _in_chains(x, self.axes) if blocked else x.sum(self.axes)


def _is_worthwhile(dtype: Any, shape: Ints) -> bool:
    """A chain of 16-bit floats would round each sum."""
    return dtype in (jnp.float32, jnp.float64) and math.prod(shape) >= _LARGE


def total(x: Array, axes: Ints) -> Array:
    terms = math.prod(x.shape[axis] for axis in axes)
    if terms > _LONGEST:
        return x.sum(axes, x.dtype)
    if terms > 1 and _is_worthwhile(x.dtype, x.shape):
        return multilinear.apply(_Repeats(x.shape, axes), x, slot=0)
    return _chain(x, axes)


def broadcast(x: Any, shape: Ints) -> Array:
    """`x` has as many dimensions as the shape."""
    axes = tuple(axis for axis, n in enumerate(shape) if x.shape[axis] < n)
    terms, row = math.prod(shape) // x.size, math.prod(shape[max(axes, default=0) + 1 :])
    if terms == 1 or x.size == 1 or not _is_worthwhile(x.dtype, shape) or (terms > _LONGEST > row):
        return jnp.broadcast_to(x, shape)
    return multilinear.apply(_Repeats(shape, axes), jnp.squeeze(x, axes))
