"""What each recorded op means, in JAX. At kinks and ties the gradients are torch's.

A rule is named after the torch function that computes it on the host, unless `_ON_HOST` has it.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from loopgrad.compiler import exact
from loopgrad.compiler.elements.ir.log import BRANCH

# The same function in torch, NumPy and jax.numpy.
UNARY = (
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "square", "reciprocal",
    "sin", "cos", "tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "tanh", "arcsinh",
    "arccosh", "arctanh", "sinc", "negative", "floor", "ceil", "round", "trunc", "sign",
    "deg2rad", "rad2deg", "bitwise_not",
)  # fmt: skip
BINARY = (
    "add", "multiply", "true_divide", "floor_divide", "remainder", "fmod", "maximum", "minimum",
    "arctan2", "hypot", "logaddexp", "bitwise_and", "bitwise_or", "bitwise_xor",
    "bitwise_left_shift", "bitwise_right_shift",
)  # fmt: skip
# These compute in their operands' dtype, and give booleans.
PREDICATES = (
    "less", "less_equal", "greater", "greater_equal", "not_equal", "isnan", "isinf", "isfinite",
    "logical_and", "logical_or", "logical_xor", "logical_not",
)  # fmt: skip
# These only pick, add or drop their operands, so no value makes their gradient infinite or NaN.
HAS_FINITE_SLOPES = frozenset((
    "add", "negative", "cast", "sum", "cumsum", "choose", BRANCH, "abs", "relu", "sign", "floor",
    "ceil", "round", "trunc", "floor_divide", "deg2rad", "rad2deg", "maximum", "minimum", "sorted",
    "clamp_min", "clamp_max", "open_clamp_min", "open_clamp_max", "first_max", "first_min",
    "cummax", "cummin", "sgn", "eq", *PREDICATES,
))  # fmt: skip


def _first(choose: Callable[..., Array]) -> Callable[..., Array]:
    """An extreme along the last axis whose gradient goes to the first of equal values."""

    def extreme(x: Array, _: int) -> Array:
        chosen = jnp.arange(x.shape[-1]) == choose(x, -1)[..., None]
        return jnp.where(chosen, x, jnp.zeros((), x.dtype)).sum(-1, dtype=x.dtype)

    return extreme


def _argsort(x: Array, axis: int, descending: bool) -> Array:
    return jnp.argsort(x, axis, stable=True, descending=descending)


def _running_argument(beats: Callable[..., Array], x: Array, axis: int) -> Array:
    """Where each running extreme stands. The last of equal values wins, and NaN beats them all."""

    def later(a: Any, b: Any) -> Any:
        wins = jnp.isnan(b[0]) | beats(b[0], a[0])
        return jnp.where(wins, b[0], a[0]), jnp.where(wins, b[1], a[1])

    places = lax.broadcasted_iota(jnp.int32, x.shape, axis % x.ndim)
    return lax.associative_scan(later, (lax.stop_gradient(x), places), axis=axis % x.ndim)[1]


def _running(beats: Callable[..., Array], x: Array, axis: int) -> Array:
    return jnp.take_along_axis(x, _running_argument(beats, x, axis), axis)


def _convolve(x: Array, weight: Array, stride: Any, dilation: Any, groups: int) -> Array:
    return lax.conv_general_dilated(
        x, weight, stride, "VALID", rhs_dilation=dilation, feature_group_count=groups
    )


def _convolve_on_host(x: Any, weight: Any, stride: Any, dilation: Any, groups: int) -> Any:
    return getattr(torch, f"conv{len(stride)}d")(x, weight, None, stride, 0, dilation, groups)


def _choose(where: Callable[..., Any], condition: Any, a: Any, b: Any) -> Any:
    return where(condition != 0, a, b)


IN_JAX: dict[str, Callable[..., Array]] = {
    **{name: getattr(jnp, name) for name in UNARY + BINARY + PREDICATES},
    **{name: getattr(jnp, name) for name in ("prod", "argmax", "argmin")},
    **{name: getattr(jnp, name) for name in ("matmul", "cumsum", "cumprod")},
    **{name: getattr(lax, name) for name in ("rsqrt", "erf", "erfc")},
    **{name: getattr(jax.nn, name) for name in ("sigmoid", "softmax", "log_softmax")},
    **{name: getattr(exact, name) for name in ("maximum", "minimum", "hypot", "arctan2", "sinc")},
    **{name: getattr(exact, name) for name in ("arccosh", "lgamma", "logaddexp", "logsumexp")},
    **{name: getattr(exact, name) for name in ("amax", "amin", "tanh", "log")},
    **{name: exact.rounded(getattr(jnp, name)) for name in ("add", "multiply", "square")},
    "true_divide": exact.divide,
    "pow": exact.power,
    "sgn": exact.sign,
    "sum": exact.total,
    "cast": lambda x: x,
    "eq": jnp.equal,
    "abs": exact.absolute,
    "whole_power": exact.rounded(lax.integer_pow),
    "root_of_squares": exact.root_of_squares,
    "relu": exact.relu,
    **exact.CLAMPS,
    **dict.fromkeys(("choose", BRANCH), functools.partial(_choose, jnp.where)),
    "einsum": lambda *args: jnp.einsum(args[-1], *args[:-1]),
    "first_max": _first(jnp.argmax),
    "first_min": _first(jnp.argmin),
    "argsort": _argsort,
    "sorted": lambda x, axis, descending: jnp.take_along_axis(
        x, _argsort(x, axis, descending), axis
    ),
    "cummax": functools.partial(_running, jnp.greater_equal),
    "cummin": functools.partial(_running, jnp.less_equal),
    "arg_cummax": functools.partial(_running_argument, jnp.greater_equal),
    "arg_cummin": functools.partial(_running_argument, jnp.less_equal),
    "convolve": _convolve,
}

_ON_HOST: dict[str, Callable[..., Any]] = {
    "cast": lambda x: x,
    "whole_power": torch.pow,
    "open_clamp_min": torch.clamp_min,
    "open_clamp_max": torch.clamp_max,
    "root_of_squares": torch.sqrt,
    **dict.fromkeys(("choose", BRANCH), functools.partial(_choose, torch.where)),
    "einsum": lambda *args: torch.einsum(args[-1], *args[:-1]),
    "first_max": torch.amax,
    "first_min": torch.amin,
    "argsort": lambda x, axis, descending: x.argsort(dim=axis, descending=descending, stable=True),
    "sorted": lambda x, axis, descending: x.sort(axis, descending).values,
    "cummax": lambda x, axis: x.cummax(axis).values,
    "cummin": lambda x, axis: x.cummin(axis).values,
    "arg_cummax": lambda x, axis: x.cummax(axis).indices,
    "arg_cummin": lambda x, axis: x.cummin(axis).indices,
    "convolve": _convolve_on_host,
}


# These have one right answer, so NumPy's is torch's, and a call takes a third of the time.
IN_NUMPY: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("add", "multiply", "true_divide", "negative")},
    **{name: getattr(np, name) for name in ("floor", "ceil", "round", *PREDICATES)},
    "cast": np.asarray,
    "eq": np.equal,
}


def on_host(name: str) -> Callable[..., Any]:
    """The rule in torch."""
    return _ON_HOST.get(name) or getattr(torch, name)


def clamp_rules(is_tensor: bool) -> tuple[str, str]:
    """The rules for a lower and an upper bound that is a tensor, or else a number."""
    return exact.CLAMPS_BY_SHARE[exact.share_at_bound(is_tensor)]


def identity(name: str, dtype: torch.dtype) -> float:
    """The value that a reduction can be padded with."""
    if name in ("sum", "prod"):
        return int(name == "prod")
    is_minimum = name.endswith("min")
    if dtype.is_floating_point:
        return float("inf" if is_minimum else "-inf")
    if dtype is torch.bool:
        return is_minimum
    limits = jnp.iinfo(jax.dtypes.canonicalize_dtype(str(dtype).removeprefix("torch.")))
    return limits.max if is_minimum else limits.min


def as_numpy(values: torch.Tensor) -> np.ndarray:
    """A tensor's memory or, since NumPy has no bfloat16, a float32 copy."""
    return (values.float() if values.dtype is torch.bfloat16 else values).detach().numpy()
