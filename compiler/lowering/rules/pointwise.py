"""Ops on each element. A number among their arguments arrives as a NumPy scalar, or traced."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import special

from loopgrad.compiler.lowering import exact
from loopgrad.compiler.lowering.rules.table import rule, rules, unless

_SAME = (
    "exp", "exp2", "expm1", "log2", "log10", "log1p", "sqrt", "sin", "cos", "tan", "asin",
    "acos", "atan", "sinh", "cosh", "asinh", "atanh", "floor", "ceil", "trunc", "deg2rad",
    "rad2deg", "bitwise_not", "bitwise_and", "bitwise_or", "bitwise_xor", "isnan", "isinf",
    "isposinf", "isneginf", "signbit", "logical_and", "logical_or", "logical_xor", "logical_not",
)  # fmt: skip

multiply = exact.rounded(jnp.multiply)
_sigmoid = exact.with_slopes(jax.nn.sigmoid, lambda y, x: y * (1 - y))
_softplus = exact.with_slopes(jax.nn.softplus, lambda y, x: _sigmoid(x))


def is_constant(x: Any, *numbers: float) -> bool:
    return isinstance(x, np.generic | int | float) and x in numbers


def _is_real(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _scaled(x: Array, factor: Array) -> Array:
    return x if is_constant(factor, 1) else multiply(x, factor)


def _paired(fn: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *args: fn(*jnp.broadcast_arrays(*args))


def _real(fn: Callable[..., Array]) -> Callable[..., Array]:
    def checked(*args: Any) -> Array:
        unless(jnp.iscomplexobj(args[0]), "complex numbers")
        return fn(*args)

    return checked


def _quotient(a: Array, b: Array) -> Array:
    return _paired(exact.divide)(a, b) if _is_real(a) else a / b


@rule("div", promotes=True)
def _div(a: Array, b: Array, *, rounding_mode: str | None = None, checks: list[Array]) -> Array:
    if rounding_mode is None:
        return _quotient(a, b)
    if rounding_mode == "floor":
        return _floor_divide(a, b, checks=checks)
    if _is_real(a):
        return jnp.trunc(_quotient(a, b))
    checks.append(b != 0)
    return _paired(lax.div)(a, b)


@rule("floor_divide", promotes=True)
def _floor_divide(a: Array, b: Array, *, checks: list[Array]) -> Array:
    if _is_real(a):
        return lax.stop_gradient(jnp.where(b == 0, a / b, jnp.floor_divide(a, b)))
    checks.append(b != 0)
    return jnp.floor_divide(a, b)


def _remainder(fn: Callable[..., Array]) -> Callable[..., Array]:
    def remainder(a: Array, b: Array, *, checks: list[Array]) -> Array:
        checks += [] if _is_real(a) else [b != 0]
        return fn(a, b)

    return remainder


rule("remainder", promotes=True)(_remainder(jnp.remainder))
rule("fmod", promotes=True)(_remainder(jnp.fmod))


@rule("pow", promotes=True)
def _pow(a: Array, b: Array) -> Array:
    if is_constant(b, *range(-4, 5)) and (b >= 0 or not jnp.issubdtype(a.dtype, jnp.integer)):
        return exact.rounded(lax.integer_pow)(a, int(b.real))
    if is_constant(b, 0.5, -0.5):
        return jnp.sqrt(a) if b.real > 0 else lax.rsqrt(a)
    return _real(_paired(exact.power))(a, b)


def _clamp(is_tensor: bool) -> Callable[..., Array]:
    def clamp(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
        for name, bound in zip(
            exact.CLAMPS_BY_SHARE[exact.share_at_bound(is_tensor)], (low, high), strict=True
        ):
            x = x if bound is None else _paired(exact.CLAMPS[name])(x, bound)
        return x

    return clamp


def _between(x: Array, low: Any, high: Any) -> Array:
    """A clamp with no slope at its bounds."""
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


def _lerp(a: Array, b: Array, weight: Array) -> Array:
    return jnp.where(abs(weight) < 0.5, a + weight * (b - a), b - (b - a) * (1 - weight))


def _logit(x: Array, eps: Any = None) -> Array:
    x = x if eps is None else jnp.where(x < eps, eps, jnp.where(x > 1 - eps, 1 - eps, x))
    return jnp.log(x / (1 - x))


def _nan_to_num(x: Array, nan: Any, high: Any, low: Any) -> Array:
    return jnp.nan_to_num(x, nan=0.0 if nan is None else nan, posinf=high, neginf=low)


def _round(x: Array, *, decimals: int = 0) -> Array:
    scale = 10.0 ** abs(decimals)
    if decimals > 0:
        return _quotient(jnp.round(x * scale), jnp.asarray(scale, x.dtype))
    return (
        jnp.round(_quotient(x, jnp.asarray(scale, x.dtype))) * scale if decimals else jnp.round(x)
    )


def _elu(x: Array, alpha: Any, scale: Any = 1, input_scale: Any = 1) -> Array:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x) * input_scale))


_hardswish = exact.with_slopes(
    lambda x: x * jnp.clip(x + 3, 0, 6) / 6,
    lambda y, x: jnp.where(x <= -3, 0, jnp.where(x < 3, x / 3 + 0.5, 1)),
)


def _absolute(x: Array) -> Array:
    return jnp.abs(x) if jnp.iscomplexobj(x) else exact.absolute(x)


rules({name: getattr(jnp, name) for name in _SAME}, promotes=True)
rules(
    {
        "add": lambda a, b, alpha=1: exact.add(a, _scaled(b, alpha)),
        "sub": lambda a, b, alpha=1: a - _scaled(b, alpha),
        "rsub": lambda a, b, alpha=1: b - _scaled(a, alpha),
        "mul": multiply,
        "neg": jnp.negative,
        "reciprocal": jnp.reciprocal,
        "rsqrt": lax.rsqrt,
        "abs": _absolute,
        "sign sgn": _real(exact.sign),
        "round": _round,
        "frac": lambda x: x - jnp.trunc(x),
        "tanh": exact.tanh,
        "log": exact.log,
        "sigmoid": _sigmoid,
        "acosh": exact.arccosh,
        "sinc": _real(exact.sinc),
        "erf": lax.erf,
        "erfc": lax.erfc,
        "erfinv": lax.erf_inv,
        "lgamma": exact.lgamma,
        "logit": _logit,
        "xlogy": _paired(exact.with_slopes(
            special.xlogy,
            lambda y, a, b: jnp.where((a == 0) & (b <= 0), 0, jnp.log(b)),
            lambda y, a, b: a / b,
        )),
        "atan2": _paired(exact.arctan2),
        "hypot": _paired(exact.hypot),
        "logaddexp": _real(_paired(exact.logaddexp)),
        "maximum": _paired(exact.maximum),
        "minimum": _paired(exact.minimum),
        "copysign": lambda a, b: jnp.where(jnp.signbit(b), -_absolute(a), _absolute(a)),
        "heaviside": lambda x, at_zero: jnp.where(x == 0, at_zero, x > 0),
        "eq": jnp.equal,
        "ne": jnp.not_equal,
        "lt": jnp.less,
        "le": jnp.less_equal,
        "gt": jnp.greater,
        "ge": jnp.greater_equal,
        "bitwise_left_shift lshift": jnp.left_shift,
        "bitwise_right_shift rshift": jnp.right_shift,
        "clamp clamp_min": _clamp(is_tensor=False),
        "clamp.Tensor clamp_min.Tensor": _clamp(is_tensor=True),
        "clamp_max": lambda x, high: _clamp(is_tensor=False)(x, None, high),
        "clamp_max.Tensor": lambda x, high: _clamp(is_tensor=True)(x, None, high),
        "lerp": _lerp,
        "addcmul": lambda x, a, b, value: x + multiply(_scaled(a, value), b),
        "addcdiv": lambda x, a, b, value: x + _quotient(_scaled(a, value), b),
        "nan_to_num": _real(_nan_to_num),
        "relu": exact.relu,
        "leaky_relu": lambda x, slope: jnp.where(x > 0, x, x * slope),
        "_prelu_kernel": lambda x, slope: jnp.where(x > 0, x, x * slope),
        "threshold": lambda x, level, value: jnp.where(x <= level, value, x),
        "elu": _elu,
        "celu": lambda x, alpha: _elu(x, alpha, 1, 1 / alpha),
        "gelu": lambda x, approximate: jax.nn.gelu(x, approximate == "tanh"),
        "silu": lambda x: x * _sigmoid(x),
        "mish": lambda x: x * exact.tanh(_softplus(x)),
        "softplus": lambda x, beta, top: jnp.where(x * beta > top, x, _softplus(x * beta) / beta),
        "hardtanh": _between,
        "hardsigmoid": lambda x: (_between(x, -3, 3) + 3) / 6,
        "hardswish": _hardswish,
        "hardshrink": lambda x, size: jnp.where(abs(x) <= size, 0, x),
        "softshrink": lambda x, size: jnp.where(abs(x) <= size, 0, x - size * jnp.sign(x)),
    },
    promotes=True,
)  # fmt: skip
rules({
    "complex": _paired(lax.complex),
    "polar": lambda size, angle: lax.complex(size * jnp.cos(angle), size * jnp.sin(angle)),
    "angle": lambda x: jnp.angle(x) if jnp.iscomplexobj(x) else math.pi * (x < 0) + 0 * x,
})  # fmt: skip


@rule("log_sigmoid_forward")
def _log_sigmoid(x: Array) -> tuple[Array, None]:
    return -_softplus(-x), None


@rule("where")
def _where(condition: Array, a: Any, b: Any, *, out: Any) -> Array:
    return jnp.where(condition, jnp.asarray(a).astype(out.dtype), jnp.asarray(b).astype(out.dtype))


@rule("masked_fill")
def _masked_fill(x: Array, mask: Array, value: Any, *, out: Any) -> Array:
    return _where(mask, value, x, out=out)
