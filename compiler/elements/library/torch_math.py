"""Torch's arithmetic that NumPy does not share: norms, sorting and compound ops.

A `compound` is written with other traced operations, so it needs no rule of its own.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from loopgrad.compiler.elements.library import common
from loopgrad.compiler.elements.library.handlers import Handlers, LibraryCall, with_in_place
from loopgrad.compiler.elements.library.on_host import on_host
from loopgrad.compiler.elements.operations import arithmetic, movement
from loopgrad.compiler.elements.operations.arithmetic import pointwise, shaped, wide
from loopgrad.compiler.elements.operations.standins import like_proxy
from loopgrad.compiler.elements.tracing.proxy import Proxy, TracedTensor
from loopgrad.compiler.elements.tracing.tracer import Tracer, current
from loopgrad.compiler.errors import Tied


def compound(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A handler that runs `fn` in at least float32, and gives its result torch's layout."""

    @with_in_place
    def handler(call: LibraryCall, *args: Any, **kwargs: Any) -> Any:
        like = call.result()

        def widened(x: Any) -> Any:
            is_float = isinstance(x, TracedTensor) and x.dtype.is_floating_point
            return x.to(wide(x.dtype)) if is_float else x

        try:
            result = fn(*map(widened, args), **{k: widened(x) for k, x in kwargs.items()})
        except TypeError as error:
            if error.__traceback__ is None or error.__traceback__.tb_next is not None:
                raise
            result = NotImplemented
        if result is NotImplemented:
            return on_host(call, " with these arguments")
        if isinstance(like, list):
            return tuple(
                arithmetic.cast(call.tracer, x, part) for x, part in zip(result, like, strict=True)
            )
        return arithmetic.cast(call.tracer, result.reshape(like.shape), like)

    return handler


def _named(function: str, values_and_indices: Any) -> Any:
    return getattr(torch.return_types, function)(values_and_indices)


def _extreme(which: str) -> Callable[..., Any]:
    def handler(
        call: LibraryCall, input: Any, dim: Any = None, keepdim: bool = False, *,
        other: Any = None, axis: Any = None, keepdims: bool = False,
    ) -> Any:  # fmt: skip
        like, dim = call.result(), axis if dim is None else dim
        if isinstance(dim, Proxy) or other is not None:
            return pointwise(
                call.tracer, f"{which}imum", like, input, dim if other is None else other
            )
        if dim is None:
            return arithmetic.reduce(call.tracer, f"a{which}", like, input, None)
        values = arithmetic.reduce(call.tracer, f"first_{which}", like[0], input, dim)
        indices = arithmetic.reduce(call.tracer, f"arg{which}", like[1], input, dim, input.dtype)
        return _named(which, (values, indices))

    return handler


def vector_norm(x: Any, ord: Any = 2, dim: Any = None, keepdim: bool = False) -> Any:
    """With no gradient where the norm is zero, as in torch."""
    dim = tuple(range(x.ndim)) if dim is None else dim
    if ord == 0:
        return (x != 0).to(x.dtype).where(x != 0, x * 0).sum(dim, keepdim)
    if abs(ord) == math.inf:
        return (abs(x).amax if ord > 0 else abs(x).amin)(dim, keepdim)
    if ord == 1:
        return abs(x).sum(dim, keepdim)
    if ord == 2:
        squares = (x * x).sum(dim, keepdim)
        return pointwise(current(), "root_of_squares", like_proxy(squares), squares)
    return _power_off_zero(_power_off_zero(abs(x), ord).sum(dim, keepdim), 1 / ord)


def _power_off_zero(x: Any, exponent: float) -> Any:
    return (x.where(x != 0, 1.0) ** exponent).where(x != 0, 0.0 if exponent > 0 else math.inf)


def _norm(
    input: Any, p: Any = "fro", dim: Any = None, keepdim: bool = False, out: Any = None,
    dtype: torch.dtype | None = None,
) -> Any:  # fmt: skip
    if p == "nuc" or dtype is not None:
        return NotImplemented
    return vector_norm(input, 2 if p in ("fro", None) else p, dim, keepdim)


def _linalg_norm(input: Any, ord: Any = None, dim: Any = None, keepdim: bool = False) -> Any:
    is_vector = input.ndim == 1 if dim is None else np.size(dim) == 1
    return _norm(input, ord, dim, keepdim) if is_vector or ord in (None, "fro") else NotImplemented


def _sorted(tracer: Tracer, x: Any, dim: int, descending: bool) -> tuple[Any, Any]:
    if not x.ndim:
        return tuple(part[0] for part in _sorted(tracer, x[None], 0, descending))
    like, static = shaped(like_proxy(x), x.shape), (dim, bool(descending))
    indices = like._replace(dtype=torch.int64)
    return (
        arithmetic.block(tracer, "sorted", like, x, static=static),
        arithmetic.block(tracer, "argsort", indices, x, static=static, compute=wide(x.dtype)),
    )


def _require_no_tie(tracer: Tracer, ordered: Any, dim: int, first: int) -> None:
    """Torch's order among equal values is its own."""
    count = min(first, ordered.shape[dim] - 1) if ordered.ndim else 0
    if count > 0 and not (tracer.through_numpy or tracer.state.has_jax_arrays):
        before, after = (ordered.narrow(dim, start, count) for start in (0, 1))
        arithmetic.require(tracer, "eq", (before < after) | (before > after), 0, Tied())


def _sort(
    call: LibraryCall, input: Any, dim: int = -1, descending: bool = False, stable: Any = 0
) -> Any:
    call.result()
    values, indices = _sorted(call.tracer, input, dim, descending)
    if not stable:
        _require_no_tie(call.tracer, values, dim, values.numel())
    return indices if call.name == "argsort" else _named("sort", (values, indices))


def _topk(
    call: LibraryCall, input: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    k = movement.known(k)
    call._replace(args=(input, k, dim), kwargs={}).result()
    if not sorted:
        call.refuse(" with sorted=False, which leaves the order open")
    parts = _sorted(call.tracer, input, dim, largest)
    _require_no_tie(call.tracer, parts[0], dim, k)
    return _named("topk", [x.narrow(dim, 0, k).clone() if x.ndim else x for x in parts])


def _median(call: LibraryCall, input: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    like = call.result()
    x, axis = (input.flatten(), 0) if dim is None or not input.ndim else (input, dim)
    if not x.shape[axis]:
        return on_host(call)
    values, indices = _sorted(call.tracer, x, axis, False)
    last, middle = values.select(axis, -1), (x.shape[axis] - 1) // 2
    median = values.select(axis, middle).where(last == last, last)  # NaN sorts last, and wins.
    if dim is None:  # Equal values share the gradient.
        if not x.dtype.is_floating_point:
            return median
        is_tied = (x == median) | (x != x)
        shared = x.where(is_tied, 0.0).sum() / is_tied.sum()
        return (median.detach() + (shared - shared.detach())).where(shared.isfinite(), median)
    index = indices.select(axis, middle).where(last == last, x.argmax(axis))
    return _named("median", [y.reshape(like[0].shape) for y in (median, index)])


def _running_extreme(call: LibraryCall, input: Any, dim: int) -> Any:
    values, indices = call.result()
    if not input.ndim or 0 in input.shape:
        return _named(call.name, (input.clone(), arithmetic.zeros(call.tracer, indices)))
    where = arithmetic.block(
        call.tracer, f"arg_{call.name}", indices, input, static=(dim,), compute=input.dtype
    )
    return _named(
        call.name, (arithmetic.block(call.tracer, call.name, values, input, static=(dim,)), where)
    )


def _cross(input: Any, other: Any, dim: int | None = None) -> Any:
    axis = list(input.shape).index(3) if dim is None else dim
    return input.roll(-1, axis) * other.roll(1, axis) - input.roll(1, axis) * other.roll(-1, axis)


def _nan_to_num(
    call: LibraryCall, input: Any, nan: Any = 0, posinf: Any = None, neginf: Any = None
) -> Any:
    like = call.result()
    if not like.dtype.is_floating_point:
        return input.clone()
    largest = torch.finfo(like.dtype).max
    x = input.where(input == input, nan or 0.0)
    x = x.where(x != math.inf, largest if posinf is None else posinf)
    return x.where(x != -math.inf, -largest if neginf is None else neginf)


def _lerp(input: Any, end: Any, weight: Any) -> Any:
    """From the nearer end, so that a weight of 1 gives that end exactly."""
    step = end - input
    if not hasattr(weight, "where"):  # It is a number.
        return input + weight * step if abs(weight) < 0.5 else end - (1 - weight) * step
    is_near = abs(weight) < 0.5
    return input.where(is_near, end) + weight.where(is_near, weight - 1) * step


def _addmm(input: Any, a: Any, b: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if not input.dtype.is_floating_point:
        alpha, beta = int(alpha), int(beta)
    return alpha * (a @ b) + beta * input if beta else alpha * (a @ b)


def _kron(input: Any, other: Any) -> Any:
    rank = max(input.ndim, other.ndim)
    left, right = ((1,) * (rank - x.ndim) + tuple(x.shape) for x in (input, other))
    outer = input.reshape([m for n in left for m in (n, 1)])
    return outer * other.reshape([m for n in right for m in (1, n)])


def _cdist(x1: Any, x2: Any, p: float = 2, compute_mode: Any = None) -> Any:
    return vector_norm(x1[..., :, None, :] - x2[..., None, :, :], p, -1)


_COMPOUNDS: dict[str, Callable[..., Any]] = {
    "norm": _norm,
    "linalg_norm": _linalg_norm,
    "linalg_vector_norm": vector_norm,
    "dist": lambda input, other, p=2: vector_norm(input - other, p),
    "cdist": _cdist,
    "kron": _kron,
    "cross": _cross,
    "linalg_cross": functools.partial(_cross, dim=-1),
    "trace": lambda input: input.diagonal().sum(),
    "frac": lambda input: input - input.detach().trunc(),
    "lerp": _lerp,
    "addcmul": lambda input, tensor1, tensor2, *, value=1: input + value * tensor1 * tensor2,
    "addcdiv": lambda input, tensor1, tensor2, *, value=1: input + value * tensor1 / tensor2,
    **dict.fromkeys(("addmm", "addmv", "baddbmm"), _addmm),
    "count_nonzero": lambda input, dim=None: (input != 0).sum(dim),
}

HANDLERS: Handlers = {
    **{name: compound(fn) for name, fn in _COMPOUNDS.items()},
    **{name: common.unary(name) for name in ("rsqrt", "erf", "erfc", "lgamma", "sigmoid", "relu")},
    "sign": common.unary("sgn"),  # NumPy's sign of NaN is NaN, and torch's is zero.
    **{name: common.along_axis(name) for name in ("softmax", "log_softmax")},
    **{name: _extreme(name) for name in ("max", "min")},
    **dict.fromkeys(("sort", "argsort"), _sort),
    **dict.fromkeys(("cummax", "cummin"), _running_extreme),
    "topk": _topk,
    "median": _median,
    "nan_to_num": with_in_place(_nan_to_num),
    "logsumexp": common.reduction("logsumexp"),
    "clamp_min": with_in_place(
        lambda call, x, min: arithmetic.clamp(call.tracer, call.result(), x, min, None)
    ),
    "clamp_max": with_in_place(
        lambda call, x, max: arithmetic.clamp(call.tracer, call.result(), x, None, max)
    ),
}
