"""Sums of a few terms, and the broadcasts whose backward they are.

A chain of additions fuses with what feeds it, and XLA's CPU reduction does not.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from loopgrad.ops.pieces import multilinear

_LONGEST = 32
_LARGE = 1 << 15  # Below this, JAX's own backward will do.

Ints = tuple[int, ...]


def _chain(x: Array, axes: Ints) -> Array:
    parts = [x]
    for axis in reversed(axes):
        parts = [y for part in parts for y in jnp.unstack(part, axis=axis)]
    return functools.reduce(jnp.add, parts)


@dataclass(frozen=True)
class _Repeats:
    """Slots: an array without `axes`, and one of `shape`."""

    shape: Ints
    axes: Ints
    slots = 2

    def solve(self, slot: int, others: Sequence[Array], blocked: bool) -> Array:
        (x,) = others
        if slot == 1:
            return jnp.broadcast_to(jnp.expand_dims(x, self.axes), self.shape)
        return _chain(x, self.axes) if blocked else x.sum(self.axes)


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
    axes = tuple(axis for axis, n in enumerate(shape) if x.shape[axis] < n <= _LONGEST)
    is_short = 1 < math.prod(shape[axis] for axis in axes) <= _LONGEST
    if not (is_short and x.size > 1 and _is_worthwhile(x.dtype, shape)):
        return jnp.broadcast_to(x, shape)
    rest = [n for axis, n in enumerate(shape) if axis not in axes]
    return multilinear.apply(_Repeats(shape, axes), jnp.broadcast_to(jnp.squeeze(x, axes), rest))
