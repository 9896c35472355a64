"""Add to the gradient of a table in place, so that a step of backward costs only what it touches.

The transpose of a read is a table of zeros with a few cells set, which autodiff then adds whole to
the gradient so far. Here such a value waits until it is added, and then updates just those cells.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, Var

from loopgrad.ops.tracing import equations
from loopgrad.ops.tracing.equations import Atom, Bind, aval

# A padded value is a part of a table if that is at least this many times as large.
_SMALL_PART = 4


@dataclass
class _Sparse:
    """Zeros, but for what `updates` add."""

    shape: tuple[int, ...]
    dtype: Any
    updates: Sequence[Callable[[Array], Array]] = ()

    def added_to(self, table: Array) -> Array:
        return functools.reduce(lambda x, update: update(x), self.updates, table)

    @functools.cached_property
    def dense(self) -> Array:
        return self.added_to(jnp.zeros(self.shape, self.dtype))


def run(
    body: Sequence[JaxprEqn], known: dict[Var, Any], wanted: Sequence[Atom], how: Bind
) -> list[Array]:
    """`equations.run`, with such sums in place."""

    def bind(equation: JaxprEqn, args: Sequence[Any]) -> Sequence[Any]:
        result = _sparsely(equation, *args) if args else None
        return how(equation, [*map(_dense, args)]) if result is None else [result]

    return [*map(_dense, equations.run(body, known, wanted, bind))]


def _dense(x: Any) -> Array:
    return x.dense if isinstance(x, _Sparse) else x


def _is_zero(x: Atom) -> bool:
    """Not minus zero, which is another number."""
    is_float = jnp.issubdtype(aval(x).dtype, jnp.inexact)
    is_number = is_float and isinstance(x, Literal) and not aval(x).shape
    return is_number and repr(complex(x.val)) == "0j"  # type: ignore[union-attr]


def _sparsely(equation: JaxprEqn, x: Any, *others: Any) -> Any:
    """The equation's result, or None if it has nothing to do with a sparse value."""
    name, y = equation.primitive.name, aval(equation.outvars[0])
    sparse = functools.partial(_Sparse, y.shape, y.dtype)
    if name == "broadcast_in_dim" and _is_zero(equation.invars[0]):
        return sparse()
    if name == "pad" and _is_zero(equation.invars[1]):
        lows, highs, gaps = zip(*equation.params["padding_config"] or [(0, 0, 1)], strict=True)
        is_part = _SMALL_PART * aval(equation.invars[0]).size <= y.size
        if is_part and min(*lows, *highs) >= 0 and not any(gaps):
            return sparse([functools.partial(_add_slice, _dense(x), [*map(int, lows)])])
    if name == "add_any" and any(isinstance(each, _Sparse) for each in (x, *others)):
        a, b = (x, others[0]) if isinstance(others[0], _Sparse) else (others[0], x)
        return sparse([*a.updates, *b.updates]) if isinstance(a, _Sparse) else b.added_to(a)
    if not isinstance(x, _Sparse):
        return None
    rest = [*map(_dense, others)]
    if name == "scatter-add":
        return sparse([*x.updates, lambda table: equations.bind(equation, [table, *rest])[0]])
    if name == "dynamic_update_slice" and not x.updates:
        return sparse([functools.partial(_add_slice, rest[0], rest[1:])])
    is_reshape = name in ("reshape", "squeeze", "broadcast_in_dim") and math.prod(x.shape) == y.size
    if is_reshape and (name != "reshape" or equation.params["dimensions"] is None):
        return sparse([lambda table: x.added_to(table.reshape(x.shape)).reshape(y.shape)])
    return None


def _add_slice(part: Array, starts: Sequence[Any], table: Array) -> Array:
    old = lax.dynamic_slice(table, starts, part.shape, allow_negative_indices=False)
    return lax.dynamic_update_slice(table, old + part, starts, allow_negative_indices=False)
