"""Carry each complex array as a pair of real ones, since a kernel computes on real numbers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from loopgrad.ops.fused.nests import Declined
from loopgrad.ops.fused.views import VIEWS
from loopgrad.ops.tracing import equations
from loopgrad.ops.tracing.equations import Loop, aval

# These act on the two parts alike, and on each alone.
_LINEAR = frozenset((
    *VIEWS, "split", "unstack", "stack", "concatenate", "pad", "dynamic_update_slice", "scatter",
    "scatter-add", "scatter-sub", "select_n", "add", "add_any", "sub", "neg", "reduce_sum",
    "cumsum",
))  # fmt: skip


class _Pair(NamedTuple):
    real: Array
    imag: Array


def call(closed: ClosedJaxpr) -> list[Array]:
    """Run a function of no arguments, with complex values only at its two ends."""
    return [
        lax.complex(*y) if isinstance(y, _Pair) else y for y in equations.call(closed, (), _bind)
    ]


def _pair(x: Any) -> Any:
    if isinstance(x, _Pair) or not jnp.iscomplexobj(x):
        return x
    x = x if isinstance(x, jax.core.Tracer) else np.asarray(x, jax.typeof(x).dtype)
    return _Pair(x.real, x.imag)


def _bind(equation: JaxprEqn, args: Sequence[Any]) -> Sequence[Any]:
    name, params, args = equation.primitive.name, equation.params, [*map(_pair, args)]
    if name == "scan":
        return Loop.of(equation).scan(args, _bind, _pair)
    dtypes = [aval(x).dtype for x in (*equation.invars, *equation.outvars)]
    if not any(jnp.issubdtype(dtype, jnp.complexfloating) for dtype in dtypes):
        return equations.bind(equation, args)
    if name == "convert_element_type":
        return [_converted(args[0], params["new_dtype"])]
    if name == "dot_general" and all(isinstance(x, _Pair) for x in args):
        return [_product(lambda a, b: lax.dot_general(a, b, params["dimension_numbers"]), *args)]
    if name == "integer_pow":
        return [_power(args[0], params["y"])]
    if name in _RULES:
        return [_RULES[name](*args)]
    if name not in (*_LINEAR, "gather") or name == "iota":
        raise Declined(f"it takes `{name}` of complex numbers")
    parts = [_part(equation, args, side) for side in _Pair._fields]
    return [*map(_Pair, *parts)]


def _part(equation: JaxprEqn, args: Sequence[Any], side: str) -> Sequence[Array]:
    if (fill := equation.params.get("fill_value")) is not None:
        equation = equation.replace(
            params=equation.params | {"fill_value": getattr(complex(fill), side)}
        )
    return equations.bind(equation, [getattr(x, side) if isinstance(x, _Pair) else x for x in args])


def _converted(x: Any, dtype: Any) -> Any:
    real, imag = x if isinstance(x, _Pair) else (x, jnp.zeros_like(x))
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return _Pair(*(jnp.asarray(part).astype(jnp.finfo(dtype).dtype) for part in (real, imag)))
    return (real != 0) | (imag != 0) if dtype == jnp.bool_ else real.astype(dtype)


def _product(times: Callable[[Array, Array], Array], x: _Pair, y: _Pair) -> _Pair:
    real = times(x.real, y.real) - times(x.imag, y.imag)
    return _Pair(real, times(x.real, y.imag) + times(x.imag, y.real))


_times = functools.partial(_product, jnp.multiply)


def _quotient(x: _Pair, y: _Pair) -> _Pair:
    """Smith's method, which does not square the divisor."""
    is_wide = abs(y.real) >= abs(y.imag)
    large, small = jnp.where(is_wide, y.real, y.imag), jnp.where(is_wide, y.imag, y.real)
    ratio = jnp.where(large == 0, 0, small / large)
    scale = large + small * ratio
    real = jnp.where(is_wide, x.real + x.imag * ratio, x.real * ratio + x.imag)
    imag = jnp.where(is_wide, x.imag - x.real * ratio, x.imag * ratio - x.real)
    return _Pair(real / scale, imag / scale)


def _power(x: _Pair, n: int) -> _Pair:
    one = _Pair(jnp.ones_like(x.real), jnp.zeros_like(x.real))
    if n < 2:
        return x if n == 1 else _quotient(one, _power(x, -n)) if n else one
    return _times(_power(x, n - 1), x) if n % 2 else _power(_times(x, x), n // 2)


def _size(x: _Pair) -> Array:
    return jnp.where(jnp.isinf(x.real) | jnp.isinf(x.imag), jnp.inf, jnp.hypot(*x))


def _exp(x: _Pair) -> _Pair:
    size = jnp.exp(x.real)
    return _Pair(size * jnp.cos(x.imag), jnp.where(x.imag == 0, x.imag, size * jnp.sin(x.imag)))


_RULES: dict[str, Callable[..., Any]] = {
    "complex": lambda real, imag: _Pair(*jnp.broadcast_arrays(real, imag)),
    "real": lambda x: x.real,
    "imag": lambda x: x.imag,
    "conj": lambda x: (
        _Pair(x.real, -x.imag) if isinstance(x, _Pair) else _Pair(x, jnp.zeros_like(x))
    ),
    "mul": _times,
    "square": lambda x: _times(x, x),
    "div": _quotient,
    "abs": _size,
    "exp": _exp,
    "log": lambda x: _Pair(jnp.log(_size(x)), jnp.arctan2(x.imag, x.real)),
    "eq": lambda x, y: (x.real == y.real) & (x.imag == y.imag),
    "ne": lambda x, y: (x.real != y.real) | (x.imag != y.imag),
}
