"""Ways around XLA's arithmetic, which a fused kernel does not need.

They are primitives, so that a pass over a differentiated program can still tell them apart.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from loopgrad.ops.fused.expansions import EXPANSIONS
from loopgrad.ops.tracing.jax_internals import vary_alike

Function = Callable[..., Array]


def opaque(x: Array, beside: Array) -> Array:
    """`x`, unless `beside` is NaN, hidden from XLA's simplifier. Only `x` has a gradient."""
    return opaque_p.bind(*vary_alike(*jnp.broadcast_arrays(x, beside)))


def _value(x: Array, beside: Array) -> Array:
    return jnp.where(jnp.isnan(beside), jnp.nan, x)


def _jvp(args: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Any]:
    return opaque(*args), tangents[0]


def _batch(args: Sequence[Array], axes: Sequence[int | None]) -> tuple[Array, int]:
    pairs = zip(args, axes, strict=True)
    return opaque(*(x[None] if i is None else jnp.moveaxis(x, i, 0) for x, i in pairs)), 0


opaque_p = Primitive("loopgrad_opaque")
opaque_p.def_impl(_value)
opaque_p.def_abstract_eval(lambda x, beside: x)
ad.primitive_jvps[opaque_p] = _jvp
batching.primitive_batchers[opaque_p] = _batch
EXPANSIONS[opaque_p.name] = lambda x, beside: x  # A kernel merges no ops of its own accord.
mlir.register_lowering(opaque_p, mlir.lower_fun(_value, multiple_results=False))


def mended(plain: Function, for_xla: Function, slope: Function) -> Function:
    """An elementwise function with another form for XLA. Its slope takes the result and `x`."""
    return functools.partial(_mended_p.bind, plain=plain, for_xla=for_xla, slope=slope)


def _for_xla(x: Array, *, for_xla: Function, **_: Function) -> Array:
    return for_xla(x)


_mended_p = Primitive("loopgrad_mended")
_mended_p.def_impl(_for_xla)
_mended_p.def_abstract_eval(lambda x, **_: x)
ad.defjvp2(_mended_p, lambda t, y, x, slope, **_: t * slope(y, x))
batching.defvectorized(_mended_p)
EXPANSIONS[_mended_p.name] = lambda x, plain, **_: plain(x)
mlir.register_lowering(_mended_p, mlir.lower_fun(_for_xla, multiple_results=False))
