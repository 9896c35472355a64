"""Tell XLA's CPU compiler where one kernel ends and the next begins."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

from loopgrad.ops.pieces import multilinear


def fence(x: Array) -> Array:
    """`x`, written to memory if it is on a CPU. So are its tangent and its cotangent.

    XLA would otherwise fuse a transpose or a padding into the loop that reads it, and repeat its
    index arithmetic for every read. JAX 0.10 drops `lax.optimization_barrier` before it fuses.
    """
    return multilinear.apply(_Fence(), x)


@dataclass(frozen=True)
class _Fence:
    slots = 2

    def solve(self, slot: int, others: Sequence[Array], blocked: bool) -> Array:
        if not blocked:
            return others[0]
        return set_xla_metadata(_identity(others[0]), inlineable="false")


@jax.jit
def _identity(x: Array) -> Array:
    return lax.optimization_barrier(x)
