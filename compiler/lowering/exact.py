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

from loopgrad.compiler.lowering.opaque import mended, opaque
from loopgrad.interop import torch_internals as internals
from loopgrad.ops.pieces.blocking import sum_of

Function = Callable[..., Array]

_CPU = torch.device("cpu")

_LONGEST_CHAIN = 8


def with_slopes(fn: Function, *slopes: Function) -> Function:
    """Each slope is a function of the result and the operands."""
    rule = jax.custom_jvp(fn)

    def jvp(args: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
        y, pairs = rule(*args), zip(slopes, tangents, strict=True)
        terms = [t * slope(y, *args) for slope, t in pairs if not isinstance(t, SymbolicZero)]
        return y, sum_of(terms)

    rule.defjvp(jvp, symbolic_zeros=True)
    return lambda *args: (rule if jnp.issubdtype(args[0].dtype, jnp.floating) else fn)(*args)


@jax.custom_jvp
def with_slopes_of(other: Array, x: Array) -> Array:
    """The values of `x`, with the derivatives of `other`."""
    return x


with_slopes_of.defjvp(lambda args, tangents: (with_slopes_of(*args), tangents[0]))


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


def _tanh(x: Array) -> Array:
    """XLA's own reaches 1 at 8, and torch's at 9. Near 1, this series rounds as torch does.

    A form with a division would cost an LSTM's step a fifth more.
    """
    near_one, far = 1 - 2 * jnp.exp(-2 * jnp.abs(x)), -math.log(jnp.finfo(x.dtype).eps / 16) / 4
    return jnp.where(jnp.abs(x) > far, jnp.where(x > 0, near_one, -near_one), jnp.tanh(x))


def _log(x: Array) -> Array:
    """XLA's arithmetic takes a subnormal number for zero, so the value is read from its bits."""
    about = jnp.finfo(x.dtype)
    bits = lax.bitcast_convert_type(x, f"int{about.bits}")
    is_subnormal = (bits > 0) & (bits < 1 << about.nmant)
    shift = np.array((about.minexp - about.nmant) * math.log(2), x.dtype)
    y = jnp.log(jnp.where(is_subnormal, bits.astype(x.dtype), x))
    return jnp.where(is_subnormal, y + shift, y)


def _on_floats(ours: Function, otherwise: Function) -> Function:
    return lambda x: (ours if jnp.issubdtype(x.dtype, jnp.floating) else otherwise)(x)


tanh = _on_floats(mended(lax.tanh, _tanh, lambda y, x: 1 - y * y), jnp.tanh)
log = _on_floats(mended(lax.log, _log, lambda y, x: 1 / x), jnp.log)


def is_subnormal(number: Any) -> bool:
    """For a NumPy scalar."""
    return isinstance(number, np.floating) and bool(0 < abs(number) < np.finfo(number.dtype).tiny)


def add(a: Array, b: Array) -> Array:
    """A subnormal constant is added to keep zeros from `log`, and XLA's addition would drop it."""
    if not is_subnormal(b):
        return a + b
    return with_slopes(lambda x: jnp.where(x == 0, b, x), lambda y, x: jnp.ones_like(x))(a)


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


def _greater(a: Array, b: Array) -> Array:
    """JAX 0.10 may hand `maximum` and `max` to the YNNPACK library, which drops a NaN."""
    return jnp.where((a > b) | (a != a), a, b)


def _lesser(a: Array, b: Array) -> Array:
    return jnp.where((a < b) | (a != a), a, b)


maximum = _picking(_greater, lambda a, b: jnp.where(a == b, 0.5, ~(a < b)))
minimum = _picking(_lesser, lambda a, b: jnp.where(a == b, 0.5, ~(a > b)))


def _extreme(fn: Function) -> Function:
    """A reduction that keeps a NaN. Equal values share its gradient.

    With `nan_wins`, as in torch's `max()` of a whole tensor, NaNs count as equal values.
    """

    @functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
    def of_floats(x: Array, axes: Any, nan_wins: bool) -> Array:
        return jnp.where(jnp.isnan(x).any(axes), jnp.nan, fn(x, axes))

    @of_floats.defjvp
    def jvp(axes: Any, nan_wins: bool, args: Any, tangents: Any) -> tuple[Array, Array]:
        x, y = args[0], of_floats(args[0], axes, nan_wins)
        is_best = x == jnp.expand_dims(y, axes)
        shares = (is_best | jnp.isnan(x) if nan_wins else is_best).astype(x.dtype)
        return y, (tangents[0] * shares).sum(axes) / shares.sum(axes)

    def extreme(x: Array, axes: Any, nan_wins: bool = False) -> Array:
        is_float = jnp.issubdtype(x.dtype, jnp.floating)
        return of_floats(x, axes, nan_wins) if is_float else fn(x, axes)

    return extreme


amax, amin = _extreme(jnp.max), _extreme(jnp.min)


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
        return sum_of(jnp.unstack(x, axis=axis))
    return jnp.sum(x, axis)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def logsumexp(x: Array, axis: int) -> Array:
    return jax.nn.logsumexp(x, axis)


@logsumexp.defjvp
def _logsumexp_jvp(axis: int, args: Any, tangents: Any) -> tuple[Array, Array]:
    y = logsumexp(args[0], axis)
    return y, (tangents[0] * jnp.exp(args[0] - jnp.expand_dims(y, axis))).sum(axis)


def convert(x: Array, dtype: np.dtype, device: torch.device = _CPU) -> Array:
    """A cast. XLA takes NaN to 0, and any other float to the nearest integer that there is.

    Torch leaves that to the processor, and goes to a short integer through a long one.
    """
    if not (jnp.issubdtype(x.dtype, jnp.floating) and jnp.issubdtype(dtype, jnp.integer)):
        return x.astype(dtype)
    long = np.dtype(dtype) if np.dtype(dtype).itemsize >= 4 else np.dtype(np.int32)
    if long.kind == "u":
        return x.astype(dtype)
    x, limit = x.astype(jnp.promote_types(x.dtype, np.float32)), -float(np.iinfo(long).min)
    for_nan, for_large = _out_of_range(x.dtype, long, device if device.type == "cuda" else _CPU)
    y = jnp.where(x >= limit, for_large, x.astype(long))
    return jnp.where(jnp.isnan(x), for_nan, y).astype(dtype)


@functools.cache
def _out_of_range(source: np.dtype, dtype: np.dtype, device: torch.device) -> np.ndarray:
    """What torch makes of NaN and of infinity there."""
    with internals.outside_transforms(), internals.without_torch_function():
        odd = torch.from_numpy(np.array([np.nan, np.inf], source)).to(device)
        return odd.to(getattr(torch, dtype.name)).cpu().numpy()
