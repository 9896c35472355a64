"""Ops along axes: sums, extremes, norms and orders."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from loopgrad.compiler.lowering import exact
from loopgrad.compiler.lowering.rules.table import rule, rules, unless

Dims = int | tuple[int, ...] | None


def _axes(x: Array, dims: Dims) -> tuple[int, ...]:
    given = (dims,) if isinstance(dims, int) else dims or range(x.ndim)
    return tuple(sorted(dim % x.ndim for dim in given)) if x.ndim else ()


def total(x: Array, dims: Dims) -> Array:
    axes = _axes(x, dims)
    return exact.total(x, axes[0]) if len(axes) == 1 else jnp.sum(x, axes)


def _reduction(fn: Callable[..., Array], casts: bool = False) -> Callable[..., Array]:
    def reduce(x: Array, dims: Dims = None, _keeps: bool = False, *, out: Any) -> Array:
        x = exact.convert(x, out.dtype) if casts else x
        return fn(x, _axes(x, dims)).reshape(out.shape)

    return reduce


def _count(x: Array, axes: tuple[int, ...]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _logsumexp(x: Array, axes: tuple[int, ...]) -> Array:
    unless(jnp.iscomplexobj(x), "complex numbers")
    return functools.reduce(exact.logsumexp, axes[::-1], x)


rule("sum")(_reduction(total, casts=True))
rule("mean")(_reduction(lambda x, axes: total(x, axes) / _count(x, axes), casts=True))
rule("prod")(_reduction(jnp.prod, casts=True))
rule("logsumexp")(_reduction(_logsumexp, casts=True))
rule("amax")(_reduction(exact.amax))
rule("amin")(_reduction(exact.amin))
rule("max.default")(_reduction(functools.partial(exact.amax, nan_wins=True)))
rule("min.default")(_reduction(functools.partial(exact.amin, nan_wins=True)))
rule("any.default", "any.dim")(_reduction(jnp.any))
rule("all.default", "all.dim", "_is_all_true")(_reduction(jnp.all))


def _argument(choose: Callable[..., Array]) -> Callable[..., Array]:
    def argument(x: Array, dim: int | None, _keeps: bool, *, out: Any) -> Array:
        return choose(x, dim if x.ndim else None).reshape(out.shape)

    return argument


def _extreme(choose: Callable[..., Array]) -> Callable[..., Any]:
    """The gradient goes to the first of equal values."""

    def extreme(x: Array, dim: int, _keeps: bool, *, out: Any) -> tuple[Array, Array]:
        x = jnp.atleast_1d(x)
        index = choose(x, dim, keepdims=True)
        is_chosen = lax.broadcasted_iota(index.dtype, x.shape, dim % x.ndim) == index
        return jnp.where(is_chosen, x, 0).sum(dim).reshape(out.shape), index.reshape(out.shape)

    return extreme


rule("argmax")(_argument(jnp.argmax))
rule("argmin")(_argument(jnp.argmin))
rule("max.dim")(_extreme(jnp.argmax))
rule("min.dim")(_extreme(jnp.argmin))


@rule("aminmax")
def _aminmax(x: Array, *, dim: int | None, keepdim: bool, out: Any) -> list[Array]:
    return [fn(x, _axes(x, dim)).reshape(out.shape) for fn in (exact.amin, exact.amax)]


@rule("var.correction")
def _var(x: Array, dims: Dims, *, correction: Any, keepdim: bool) -> Array:
    unless(jnp.iscomplexobj(x), "complex numbers")
    axes = _axes(x, dims)
    squares = jnp.square(x - x.mean(axes, keepdims=True)).sum(axes, keepdims=keepdim)
    return squares / max(0, _count(x, axes) - (1 if correction is None else correction))


@rule("std.correction")
def _std(x: Array, dims: Dims, *, correction: Any, keepdim: bool) -> Array:
    return exact.root_of_squares(_var(x, dims, correction=correction, keepdim=keepdim))


@rule("var_mean.correction")
def _var_mean(x: Array, dims: Dims, *, correction: Any, keepdim: bool) -> tuple[Array, Array]:
    mean = x.mean(_axes(x, dims), keepdims=keepdim)
    return _var(x, dims, correction=correction, keepdim=keepdim), mean


@rule("linalg_vector_norm")
def _norm(x: Array, order: float, dims: Dims, _keeps: bool, *, out: Any) -> Array:
    x = jnp.abs(x) if jnp.iscomplexobj(x) else x
    x, axes = x.astype(jnp.promote_types(x.dtype, out.dtype)), _axes(x, dims)
    if order == 2:
        return exact.root_of_squares(total(x * x, axes)).reshape(out.shape)
    if order == 0:
        return (x != 0).sum(axes, out.dtype).reshape(out.shape)
    unless(order < 1, "an order below 1")
    if order == math.inf:
        return exact.amax(exact.absolute(x), axes).reshape(out.shape)
    sums = total(exact.absolute(x) ** order, axes).reshape(out.shape)
    return jnp.where(sums == 0, 0, jnp.where(sums == 0, 1, sums) ** (1 / order))


def _running(fn: Callable[..., Array]) -> Callable[..., Array]:
    def running(x: Array, dim: int, *, out: Any) -> Array:
        return fn(jnp.atleast_1d(exact.convert(x, out.dtype)), dim).reshape(x.shape)

    return running


def _running_extreme(reaches: Callable[..., Array]) -> Callable[..., Any]:
    """The last of equal values wins, and so does NaN."""

    def pick(old: tuple[Array, Array], new: tuple[Array, Array]) -> Any:
        wins = reaches(new[0], old[0]) | (new[0] != new[0])
        return tuple(jnp.where(wins, *pair) for pair in zip(new, old, strict=True))

    def running(x: Array, dim: int) -> tuple[Array, Array]:
        rows = jnp.atleast_1d(x)
        steps = lax.broadcasted_iota(jnp.int32, rows.shape, dim % rows.ndim)
        _, index = lax.associative_scan(pick, (lax.stop_gradient(rows), steps), axis=dim)
        return jnp.take_along_axis(rows, index, dim).reshape(x.shape), index.reshape(x.shape)

    return running


rule("cumsum")(_running(jnp.cumsum))
rule("cumprod")(_running(jnp.cumprod))
rule("cummax")(_running_extreme(jnp.greater_equal))
rule("cummin")(_running_extreme(jnp.less_equal))


@rule("median.dim")
def _median(x: Array, dim: int, _keeps: bool, *, out: Any) -> tuple[Array, Array]:
    """The lower of the two in the middle, or else the first NaN."""
    x = jnp.moveaxis(jnp.atleast_1d(x), dim, -1)
    middle = jnp.argsort(lax.stop_gradient(x), stable=True)[..., (x.shape[-1] - 1) // 2]
    index = jnp.where((x != x).any(-1), (x != x).argmax(-1), middle)
    return jnp.take_along_axis(x, index[..., None], -1).reshape(out.shape), index.reshape(out.shape)


@rule("median.default")
def _median_of_all(x: Array, *, out: Any) -> Array:
    """Equal values share the gradient."""
    median = lax.stop_gradient(_median(x.ravel(), 0, False, out=out)[0])
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return median
    is_chosen = (x == median) | (x != x)
    return exact.with_slopes_of(jnp.where(is_chosen, x, 0).sum() / is_chosen.sum(), median)


def _first_sorted(x: Array, dim: int, descending: bool, count: int, checks: list[Array]) -> Any:
    """Torch's order among equal values is its own, so a tie that matters is left to torch."""
    values, order = _stable_sort(x, stable=True, dim=dim, descending=descending)
    head = jnp.moveaxis(values, dim, 0)[: count + 1]
    checks.append((head[1:] < head[:-1]) | (head[1:] > head[:-1]))
    return [lax.slice_in_dim(y, 0, count, axis=dim % x.ndim) for y in (values, order)]


@rule("sort.stable")
def _stable_sort(x: Array, *, stable: bool | None, dim: int, descending: bool) -> Any:
    unless(not stable, "stable=False")
    order = jnp.argsort(lax.stop_gradient(x), dim, stable=True, descending=descending)
    if x.dtype.kind == "i":  # Without their order, XLA sorts them much more quickly.
        return jnp.sort(x, dim, stable=False, descending=descending), order
    return jnp.take_along_axis(x, order, dim), order


@rule("sort.default")
def _sort(x: Array, dim: int, descending: bool, *, checks: list[Array]) -> Any:
    return _first_sorted(x, dim, descending, x.shape[dim], checks)


@rule("topk")
def _topk(
    x: Array, k: int, dim: int, largest: bool, is_sorted: bool, *, checks: list[Array]
) -> Any:
    unless(not is_sorted, "sorted=False")
    return _first_sorted(x, dim, largest, k, checks)


def _softmax(fn: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, dim, _widens=False: fn(jnp.atleast_1d(x), dim).reshape(x.shape)


rules({
    "_softmax": _softmax(jax.nn.softmax),
    "_log_softmax": _softmax(jax.nn.log_softmax),
    "trace": jnp.trace,
})  # fmt: skip
