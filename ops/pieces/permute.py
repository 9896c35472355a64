"""Transposes, in the forms that are quick on a CPU."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from loopgrad.ops.pieces import multilinear
from loopgrad.ops.pieces.fusion import fence

_FEWEST = 1 << 16  # elements that repay a pass of their own
# Two slabs of up to this many bytes stay in a core's cache.
_MOST_READ_AHEAD = 1 << 18


def permute(x: Array, order: Sequence[int]) -> Array:
    """`x.transpose(order)`, on a CPU in a pass of its own."""
    return multilinear.apply(_Permute(tuple(order)), x)


def transposed(x: Array) -> Array:
    """Swap the last two axes, as between planes and rows of channels."""
    return permute(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


@dataclass(frozen=True)
class _Permute:
    order: tuple[int, ...]
    slots = 2

    def solve(self, slot: int, others: Sequence[Array], blocked: bool) -> Array:
        (x,) = others
        order = self.order if slot == 1 else tuple(np.argsort(self.order).tolist())
        kept = next((i for i, axis in enumerate(order) if axis != i), x.ndim)
        if not blocked or x.size < _FEWEST or order[-1] == x.ndim - 1:
            return x.transpose(order)
        x = fence(x)
        is_plain_float = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize > 1
        if kept == x.ndim - 2 or not is_plain_float:
            return fence(x.transpose(order))
        return fence(_reading_ahead(x.transpose(order), x.reshape(math.prod(x.shape[:kept]), -1)))


def _reading_ahead(y: Array, slabs: Array) -> Array:
    """`y`, bit for bit, from a pass that also reads the next of the `slabs` that it rearranges.

    A slab is read as many short streams, which the processor cannot prefetch. XLA has no prefetch
    instruction, so the next slab is read in order, and masked with a zero that XLA cannot see. Any
    such arithmetic also keeps the pass from XLA's tiled emitter, which is only quick on matrices.
    """

    def bits(values: Array) -> Array:
        return lax.bitcast_convert_type(values, np.dtype(f"u{y.dtype.itemsize}"))

    first = bits(slabs[0, 0])
    zeros = fence(fence(first) ^ first)
    if slabs.shape[1] * y.dtype.itemsize <= _MOST_READ_AHEAD:
        following = lax.pad(slabs, jnp.zeros((), y.dtype), [(-1, 1, 0), (0, 0, 0)])
        zeros = (bits(following) & zeros).reshape(y.shape)
    return lax.bitcast_convert_type(bits(y) | zeros, y.dtype)
