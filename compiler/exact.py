"""The rules for which JAX's own function would part from torch's, in its value or its slope.

The slopes are the formulas of torch's autograd, so they agree at zero, at infinity and at kinks.
"""

import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from loopgrad.compiler.opaque import opaque

Function = Callable[..., Array]

_LONGEST_CHAIN = 8


def with_slopes(fn: Function, *slopes: Function) -> Function:
    """Each slope is a function of the result and the operands."""
    rule = jax.custom_jvp(fn)

    def jvp(args: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
        y, pairs = rule(*args), zip(slopes, tangents, strict=True)
        terms = [t * slope(y, *args) for slope, t in pairs if not isinstance(t, SymbolicZero)]
        return y, functools.reduce(jnp.add, terms)

    rule.defjvp(jvp, symbolic_zeros=True)
    return lambda *args: (rule if jnp.issubdtype(args[0].dtype, jnp.floating) else fn)(*args)


def rounded(fn: Function) -> Function:
    """Keep a result from being merged with the next op, as into a fused multiply-add.

    That changes its last digit, which shows in `floor`, in a comparison, and in `a * a - b * b`.
    """

    def rule(*args: Array) -> Array:
        y = fn(*args)
        return opaque(y, y) if jnp.issubdtype(y.dtype, jnp.floating) else y

    return rule


# XLA would multiply by the reciprocal of a divisor that is shared, and 41 * (1 / 41) is below 1.
divide: Function = with_slopes(
    rounded(lambda a, b: a / opaque(b, a)),
    lambda y, a, b: 1 / b,
    lambda y, a, b: -divide(y, b),
)

_float_power: Function = with_slopes(
    jnp.power,
    lambda y, a, b: jnp.where(b == 0, 0, b * _float_power(a, jnp.where(b == 0, 1, b - 1))),
    lambda y, a, b: y * jnp.log(jnp.where((a == 0) & (b >= 0), 1, a)),
)


def power(a: Array, b: Array) -> Array:
    """JAX looks at just six bits of a whole exponent, and at none of its sign."""
    if jnp.issubdtype(a.dtype, jnp.floating):
        return _float_power(a, b)

    def square(_: Any, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        total, base, bits = state
        return jnp.where(bits & 1 != 0, total * base, total), base * base, bits >> 1

    total, _, _ = lax.fori_loop(0, 8 * a.dtype.itemsize, square, (jnp.ones_like(a), a, b))
    return jnp.where((b < 0) & (jnp.abs(a) != 1), 0, total)


def sign(x: Array) -> Array:
    return jnp.where(jnp.isnan(x), 0, jnp.sign(x)).astype(x.dtype)


absolute = with_slopes(jnp.abs, lambda y, x: sign(x))
arccosh = with_slopes(jnp.arccosh, lambda y, x: lax.rsqrt(x * x - 1))
hypot = with_slopes(jnp.hypot, lambda y, a, b: a / y, lambda y, a, b: b / y)
lgamma = with_slopes(lax.lgamma, lambda y, x: jnp.where(x == 0, -jnp.inf, lax.digamma(x)))
logaddexp = with_slopes(
    jnp.logaddexp, lambda y, a, b: jax.nn.sigmoid(a - b), lambda y, a, b: jax.nn.sigmoid(b - a)
)


def _over_squares(top: Array, a: Array, b: Array) -> Array:
    squares = a * a + b * b
    return jnp.where(squares == 0, 0, top / jnp.where(squares == 0, 1, squares))


arctan2 = with_slopes(
    jnp.arctan2, lambda y, a, b: _over_squares(b, a, b), lambda y, a, b: _over_squares(-a, a, b)
)


def _sinc_slope(y: Array, x: Array) -> Array:
    is_tiny = jnp.abs(x) < jnp.finfo(x.dtype).eps ** 0.25
    series = -(math.pi**2) / 3 * x * (1 - (math.pi * x) ** 2 / 10)
    return jnp.where(is_tiny, series, (jnp.cos(math.pi * x) - y) / jnp.where(is_tiny, 1, x))


sinc = with_slopes(
    lambda x: jnp.where(x == 0, 1, jnp.sin(math.pi * x) / (math.pi * x)), _sinc_slope
)


def _picking(fn: Function, share: Function) -> Function:
    """One of two operands. `share(a, b)` is the part of the gradient that goes to the first."""
    return with_slopes(
        fn,
        lambda y, a, b: share(a, b).astype(y.dtype),
        lambda y, a, b: share(b, a).astype(y.dtype),
    )


maximum = _picking(jnp.maximum, lambda a, b: jnp.where(a == b, 0.5, ~(a < b)))
minimum = _picking(jnp.minimum, lambda a, b: jnp.where(a == b, 0.5, ~(a > b)))


def _clamp(fn: Function, passes: Function, stops: Function) -> Function:
    """A NaN comes through, but neither it nor its bound gets a gradient."""

    def rule(x: Array, bound: Array) -> Array:
        rest = lax.stop_gradient(fn(x, bound))
        return jnp.where(passes(x, bound), x, jnp.where(stops(x, bound), bound, rest))

    return rule


CLAMPS = {
    "clamp_min": _clamp(jnp.maximum, jnp.greater_equal, jnp.less),
    "clamp_max": _clamp(jnp.minimum, jnp.less_equal, jnp.greater),
    "open_clamp_min": _clamp(jnp.maximum, jnp.greater, jnp.less_equal),
    "open_clamp_max": _clamp(jnp.minimum, jnp.less, jnp.greater_equal),
    "maximum": maximum,
    "minimum": minimum,
}
# The rules for a lower and an upper bound, by the gradient that a value at its bound gets.
CLAMPS_BY_SHARE = {
    0.0: ("open_clamp_min", "open_clamp_max"),
    0.5: ("maximum", "minimum"),
    1.0: ("clamp_min", "clamp_max"),
}


@functools.cache
def share_at_bound(is_tensor: bool) -> float:
    """Torch's releases differ on the gradient of a value that equals its bound, so this asks torch.

    A new thread is free of the caller's hooks, modes and transforms.
    """

    def ask() -> float:
        x = torch.zeros((), device="cpu", requires_grad=True)
        y = x.clamp(min=x.detach()) if is_tensor else x.clamp(min=0)
        return torch.autograd.grad(y, x)[0].item()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(ask).result()


def relu(x: Array) -> Array:
    return jnp.where(x <= 0, 0, x)


def root_of_squares(x: Array) -> Array:
    """The last step of a norm, whose slope at zero is zero."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def total(x: Array, axis: int) -> Array:
    """A short chain of additions fuses with what feeds it, and XLA's CPU reduction does not."""
    if 0 < x.shape[axis] <= _LONGEST_CHAIN and x.dtype != bool:
        return functools.reduce(jnp.add, jnp.unstack(x, axis=axis))
    return jnp.sum(x, axis)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def logsumexp(x: Array, axis: int) -> Array:
    return jax.nn.logsumexp(x, axis)


@logsumexp.defjvp
def _logsumexp_jvp(axis: int, args: Any, tangents: Any) -> tuple[Array, Array]:
    y = logsumexp(args[0], axis)
    return y, (tangents[0] * jnp.exp(args[0] - jnp.expand_dims(y, axis))).sum(axis)


def convert(x: Array, dtype: np.dtype) -> Array:
    """A float goes to a short integer through a long one, so it wraps where XLA would saturate."""
    is_short = jnp.issubdtype(dtype, jnp.integer) and jnp.dtype(dtype).itemsize < 4
    return (x.astype(jnp.int32) if is_short else x).astype(dtype)
