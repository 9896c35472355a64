"""Tell XLA where one kernel ends and the next begins, and how an array lies between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from loopgrad.ops.pieces import multilinear
from loopgrad.ops.tracing.jax_internals import is_exported, is_on_one_device


def fence(x: Array) -> Array:
    """`x`, written to memory if it is on a CPU. So are its tangent and its cotangent.

    XLA would otherwise fuse a transpose or a padding into the loop that reads it, and repeat its
    index arithmetic for every read. JAX 0.10 drops `lax.optimization_barrier` before it fuses.
    """
    return multilinear.apply(_Fence(), x)


@dataclass(frozen=True)
class _Fence:
    slots, fusing_slots = 2, (0, 1)

    def solve(self, slot: int, others: Sequence[Array], blocked: bool) -> Array:
        if not blocked:
            return others[0]
        return set_xla_metadata(_identity(others[0]), inlineable="false")


@jax.jit
def _identity(x: Array) -> Array:
    return lax.optimization_barrier(x)


def row_major(x: Array) -> Array:
    """`x`, with its last axis innermost in memory if it is on a GPU.

    XLA would otherwise fold a transpose into the gather or scatter beside it. Neighbouring threads
    then touch cells that lie far apart.
    """
    return _row_major_p.bind(x)


def _lower_row_major(context: Any, x: Any) -> Any:
    def constrained(x: Array) -> Array:
        return with_layout_constraint(x, Layout(tuple(range(x.ndim))))

    is_free = is_on_one_device(context) and not is_exported(context)
    return mlir.lower_fun(constrained, multiple_results=False)(context, x) if is_free else [x]


_row_major_p = Primitive("loopgrad_row_major")
_row_major_p.def_impl(lambda x: x)
_row_major_p.def_abstract_eval(lambda x: x)
ad.deflinear2(_row_major_p, lambda cotangent, _: [cotangent])
batching.primitive_batchers[_row_major_p] = lambda xs, axes: (
    row_major(jnp.moveaxis(xs[0], axes[0], 0)),
    0,
)
mlir.register_lowering(_row_major_p, lambda _, x: [x])
mlir.register_lowering(_row_major_p, _lower_row_major, platform="cuda")
