"""Rules in which a cotangent of zero gives a gradient of zero, even where the slope is infinite.

They are JVPs around one linear op, so they keep forward mode and every higher order.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from loopgrad.ops.pieces import multilinear
from loopgrad.ops.pieces.blocking import sum_of

Function = Callable[..., Array]

# Where these give an infinity, their slopes are still finite.
_BEAR_INFINITY = frozenset(("amax", "amin", "log_softmax"))
# In these, a shared value that is not finite spoils every row. So it can be replaced without a look
# at the rows, which would tie a kernel's lanes together.
_PRODUCTS = frozenset(("dot", "mv", "mm", "bmm", "addmv", "addmm"))


@dataclass(frozen=True)
class _Scale:
    """Slots: a slope, a tangent and their product. Zero in either of the last two gives zero."""

    slots, fusing_slots = 3, (0, 1, 2)

    def solve(self, slot: int, others: Sequence[Array], blocked: bool) -> Array:
        a, b = others
        return jnp.where(b == 0 if slot else (a == 0) | (b == 0), 0, a * b)


def _scaled(slope: Array, tangent: Array) -> Array:
    return multilinear.apply(_Scale(), slope, tangent)


def pointwise(fn: Function) -> Function:
    """The same function of operands that all have one shape."""
    masked = jax.custom_jvp(fn)

    def slope(which: int, *args: Array) -> Array:
        def of_one(x: Array) -> Array:
            return fn(*args[:which], x, *args[which + 1 :])

        return jax.jvp(of_one, (args[which],), (jnp.ones_like(args[which]),))[1]

    def jvp(args: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
        y = masked(*args)
        terms = [
            _scaled(pointwise(functools.partial(slope, i))(*args), tangent.astype(y.dtype))
            for i, tangent in enumerate(tangents)
            if not isinstance(tangent, SymbolicZero)
        ]
        return y, sum_of(terms)

    masked.defjvp(jvp, symbolic_zeros=True)
    return masked


def by_rows(name: str, fn: Function, rank: int) -> Function:
    """The same function of rows, which the first `rank` axes count. An operand may have just one.

    A row whose result is not finite is differentiated at harmless values, with NaN as its slope.
    """
    masked = jax.custom_jvp(fn)

    def jvp(args: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
        y = masked(*args)
        is_odd = jnp.isnan(y) if name in _BEAR_INFINITY else ~jnp.isfinite(y)
        is_odd = is_odd.any(range(rank, y.ndim))

        def by_row(x: Array) -> Array:
            odd_rows = (
                is_odd if x.shape[:rank] == is_odd.shape else is_odd.all().reshape((1,) * rank)
            )
            return odd_rows.reshape(*odd_rows.shape, *(1,) * (x.ndim - rank))

        varying = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
        is_shared = [name in _PRODUCTS and x.shape[:rank] != is_odd.shape for x in args]
        pairs = zip(args, is_shared, strict=True)
        harmless = [jnp.where(~jnp.isfinite(x) if alone else by_row(x), 1, x) for x, alone in pairs]

        def of_varying(*values: Array) -> Array:
            given = dict(zip(varying, values, strict=True))
            return fn(*(given.get(i, x) for i, x in enumerate(harmless)))

        _, tangent = jax.jvp(
            of_varying, [harmless[i] for i in varying], [tangents[i] for i in varying]
        )
        return y, _scaled(jnp.where(by_row(y), jnp.nan, jnp.ones_like(y)), tangent)

    masked.defjvp(jvp, symbolic_zeros=True)
    return masked
