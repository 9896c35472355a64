"""What each recorded op means, in JAX. At kinks and ties the gradients are torch's.

A rule is named after the torch function that computes it on the host, unless `ON_HOST` has it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax

# The same function in torch, NumPy and jax.numpy.
UNARY = (
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "square", "reciprocal",
    "sin", "cos", "tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "tanh", "negative",
    "floor", "ceil", "round", "trunc", "sign", "deg2rad", "rad2deg", "bitwise_not",
)  # fmt: skip
BINARY = (
    "add", "multiply", "true_divide", "floor_divide", "remainder", "maximum", "minimum",
    "arctan2", "hypot", "bitwise_and", "bitwise_or", "bitwise_xor",
)  # fmt: skip
# These compute in their operands' dtype, and give booleans.
PREDICATES = (
    "less", "less_equal", "greater", "greater_equal", "not_equal", "isnan", "isinf", "isfinite",
    "logical_and", "logical_or", "logical_xor", "logical_not",
)  # fmt: skip


def _abs(x: Array) -> Array:
    return jnp.where(x == 0, 0, jnp.abs(x))


def _whole_power(x: Array, n: int) -> Array:
    return lax.integer_pow(x, n)


def _root_of_squares(x: Array) -> Array:
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def _first(choose: Callable[..., Array]) -> Callable[[Array], Array]:
    """An extreme along the last axis whose gradient goes to the first of equal values."""

    def extreme(x: Array) -> Array:
        chosen = jnp.arange(x.shape[-1]) == choose(x, -1)[..., None]
        return jnp.where(chosen, x, 0).sum(-1, dtype=x.dtype)

    return extreme


IN_JAX: dict[str, Callable[..., Array]] = {
    **{name: getattr(jnp, name) for name in UNARY + BINARY + PREDICATES},
    "cast": lambda x: x,
    "eq": jnp.equal,
    "abs": _abs,
    "pow": jnp.power,
    "whole_power": _whole_power,
    "root_of_squares": _root_of_squares,
    "rsqrt": lax.rsqrt,
    "erf": lax.erf,
    "sigmoid": jax.nn.sigmoid,
    "relu": lambda x: jnp.where(x <= 0, 0, x),
    "clamp_min": lambda x, low: jnp.where((x >= low) | jnp.isnan(x), x, low),
    "clamp_max": lambda x, high: jnp.where((x <= high) | jnp.isnan(x), x, high),
    "choose": lambda condition, a, b: jnp.where(condition != 0, a, b),
    "matmul": jnp.matmul,
    "einsum": lambda *args: jnp.einsum(args[-1], *args[:-1]),
    "softmax": jax.nn.softmax,
    "log_softmax": jax.nn.log_softmax,
    "cumsum": jnp.cumsum,
    "prod": jnp.prod,
    "amax": jnp.max,
    "amin": jnp.min,
    "argmax": jnp.argmax,
    "argmin": jnp.argmin,
    "logsumexp": jax.nn.logsumexp,
    "first_max": _first(jnp.argmax),
    "first_min": _first(jnp.argmin),
}

ON_HOST: dict[str, Callable[..., Any]] = {
    "cast": lambda x: x,
    "whole_power": torch.pow,
    "root_of_squares": torch.sqrt,
    "choose": lambda condition, a, b: torch.where(condition != 0, a, b),
    "einsum": lambda *args: torch.einsum(args[-1], *args[:-1]),
    "first_max": lambda x: x.amax(-1),
    "first_min": lambda x: x.amin(-1),
}
