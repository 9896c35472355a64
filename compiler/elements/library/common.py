"""The handlers that torch and NumPy share."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from loopgrad.compiler.elements.ir import rules
from loopgrad.compiler.elements.library.handlers import (
    Handlers,
    LibraryCall,
    with_in_place,
    with_lanes,
)
from loopgrad.compiler.elements.library.leaving import item, tolist
from loopgrad.compiler.elements.library.on_host import on_host
from loopgrad.compiler.elements.operations import arithmetic, indexing, movement
from loopgrad.compiler.elements.operations.standins import probe
from loopgrad.compiler.elements.tracing.lanes import singles
from loopgrad.compiler.elements.tracing.proxy import Proxy, TracedFloat, TracedTensor
from loopgrad.compiler.elements.tracing.tracer import Tracer


def unary(name: str) -> Callable[..., Any]:
    return with_in_place(
        lambda call, input: arithmetic.pointwise(call.tracer, name, call.result(), input)
    )


@with_in_place
def _round(call: LibraryCall, input: Any, decimals: int = 0) -> Any:
    like = call.result()
    if not decimals:
        return arithmetic.pointwise(call.tracer, "round", like, input)
    scale = 10.0 ** abs(decimals)
    there, back = ("multiply", "true_divide")[:: 1 if decimals > 0 else -1]
    exact = like._replace(dtype=torch.promote_types(like.dtype, torch.float32))
    whole = arithmetic.pointwise(
        call.tracer, "round", exact, arithmetic.pointwise(call.tracer, there, exact, input, scale)
    )
    return arithmetic.pointwise(call.tracer, back, like, whole, scale, compute=exact.dtype)


def _binary(name: str) -> Callable[..., Any]:
    def handler(
        call: LibraryCall, input: Any, other: Any, *, alpha: Any = 1, rounding_mode: Any = None
    ) -> Any:
        like, rule = call.result(2), "floor_divide" if rounding_mode == "floor" else name
        if name in ("true_divide", "floor_divide", "remainder", "fmod"):
            _check_divisor(call, other)
        if rounding_mode == "trunc":
            if like.dtype.is_floating_point:
                return arithmetic.pointwise(call.tracer, name, like, input, other).trunc()
            input, rule = input - input.fmod(other), "floor_divide"
        return arithmetic.pointwise(call.tracer, rule, like, input, _scaled(other, alpha))

    return with_lanes(with_in_place(handler))


def _scaled(x: Any, alpha: Any) -> Any:
    return x if type(alpha) is int and alpha == 1 else x * alpha


def _check_divisor(call: LibraryCall, divisor: Any) -> None:
    like = call.result(2)
    if like.cls is TracedFloat:
        if not isinstance(divisor, Proxy):
            call.fn(1.0, divisor)
        arithmetic.require(
            call.tracer, "eq", divisor, 0, ZeroDivisionError("float division by zero")
        )
    elif not like.dtype.is_floating_point:
        if like.cls is not TracedTensor and isinstance(divisor, Proxy):
            call.refuse(" with traced integers as the divisor")
        arithmetic.require(call.tracer, "eq", divisor, 0, RuntimeError("ZeroDivisionError"))


def _predicate(name: str) -> Callable[..., Any]:
    def handler(call: LibraryCall, *args: Any) -> Any:
        if args[-1] is None or isinstance(args[-1], str):
            return NotImplemented
        like = call.result(2)
        compute = torch.bool if name.startswith("logical") else common_dtype(call.tracer, *args)
        result = arithmetic.pointwise(call.tracer, name, like, *args, compute=compute)
        return result.truth() if like.cls is TracedFloat else result

    return with_lanes(handler)


def common_dtype(tracer: Tracer, a: Any, b: Any = None) -> torch.dtype:
    """The dtype in which the library compares two values."""
    return probe(tracer, "common", operator.add, (a, a if b is None else b), {}, 2).dtype


@with_lanes
@with_in_place
def _subtract(call: LibraryCall, input: Any, other: Any, *, alpha: Any = 1) -> Any:
    return arithmetic.subtract(call.tracer, call.result(2), input, _scaled(other, alpha))


@with_lanes
@with_in_place
def _power(call: LibraryCall, input: Any, exponent: Any) -> Any:
    like = call.result()
    if like.cls is TracedFloat or not like.dtype.is_floating_point:
        input, exponent = singles((input, exponent))
    if like.cls is TracedFloat:
        if isinstance(exponent, Proxy) or exponent % 1:
            arithmetic.require(
                call.tracer, "less", input, 0, ValueError("a negative float has no real root")
            )
        result = arithmetic.power(call.tracer, like, input, exponent)
        if isinstance(exponent, Proxy) or exponent < 0:
            pole = arithmetic.pointwise(
                call.tracer, "choose", like, input, 0, result
            )  # at a base of zero
            arithmetic.require(
                call.tracer, "eq", pole, math.inf, ZeroDivisionError("0.0 has no negative power")
            )
        arithmetic.require_no_overflow(call.tracer, result, input, exponent)
        return result
    return arithmetic.power(call.tracer, like, input, exponent)


@with_lanes
@with_in_place
def _clamp(call: LibraryCall, input: Any, min: Any = None, max: Any = None) -> Any:
    return arithmetic.clamp(call.tracer, call.result(), input, min, max)


@with_lanes
def _where(call: LibraryCall, condition: Any, input: Any, other: Any) -> Any:
    return arithmetic.pointwise(call.tracer, "choose", call.result(), condition, input, other)


def reduction(name: str) -> Callable[..., Any]:
    """A handler that takes the axes as torch or as NumPy names them."""

    def handler(
        call: LibraryCall, input: Any, dim: Any = None, keepdim: bool = False, *,
        axis: Any = None, keepdims: bool = False, dtype: Any = None,
    ) -> Any:  # fmt: skip
        axes = axis if dim is None else dim
        if isinstance(input, TracedTensor) and isinstance(axes, tuple | list) and not axes:
            axes = None
        compute = input.region.storage.dtype if name.startswith("arg") else None
        return arithmetic.reduce(
            call.tracer, name, call.result(), input, movement.known(axes), compute
        )

    return handler


def along_axis(name: str) -> Callable[..., Any]:
    def handler(
        call: LibraryCall, input: Any, dim: Any = None, *, axis: Any = None, **rest: Any
    ) -> Any:
        chosen = axis if dim is None else dim
        if chosen is None and input.ndim != 1:
            call.refuse(" without an axis")
        like, chosen = call.result(), int(chosen or 0)
        if not input.ndim:
            whole = arithmetic.shaped(like, (1,))
            return arithmetic.block(call.tracer, name, whole, input[None], static=(0,))[0]
        if (
            "softmax" not in name
            or 0 in input.shape
            or not arithmetic.is_ragged(call.tracer, name, input)
        ):
            return arithmetic.block(call.tracer, name, like, input, static=(chosen,))
        exact = input.to(arithmetic.wide(like.dtype))
        shifted = exact - exact.detach().amax(chosen, True)
        total = shifted.exp().sum(chosen, True)
        return (shifted.exp() / total if name == "softmax" else shifted - total.log()).to(
            like.dtype
        )

    return handler


def _einsum(call: LibraryCall, equation: str, *operands: Any) -> Any:
    operands = tuple(operands[0]) if isinstance(operands[0], list | tuple) else operands
    return arithmetic.block(call.tracer, "einsum", call.result(), *operands, static=(equation,))


def _dot(call: LibraryCall, input: Any, other: Any) -> Any:
    like = call.result()
    if not all(len(x.shape) in (1, 2) for x in (input, other)):
        call.refuse(" above two dimensions")
    return arithmetic.matmul(call.tracer, like, input, other)


def _spread(root: bool) -> Callable[..., Any]:
    """The variance, or its root. NumPy's default has no correction, and torch's has."""

    def handler(
        call: LibraryCall, input: Any, dim: Any = None, unbiased: Any = None,
        keepdim: bool = False, *,
        correction: Any = None, axis: Any = None, ddof: Any = None, keepdims: bool = False,
    ) -> Any:  # fmt: skip
        like, is_torch = call.result(), isinstance(input, TracedTensor)
        dim, unbiased = (None, dim) if type(dim) is bool else (dim, unbiased)
        axes = axis if dim is None else dim or None if isinstance(dim, tuple | list) else dim
        given = (x for x in (correction, ddof, unbiased) if x is not None)
        exact = arithmetic.shaped(like, input.shape, arithmetic.wide(like.dtype))
        x = arithmetic.cast(call.tracer, input, exact._replace(cls=type(input)))
        if is_torch and math.prod(x.shape):  # Equal values then have no deviation at all.
            x = x - x.detach().amax(() if axes is None else axes, True)
        deviation = x - x.mean(axis=axes, keepdims=True)
        total = arithmetic.reduce(
            call.tracer, "sum", like._replace(dtype=exact.dtype), deviation**2, axes
        )
        count = math.prod(input.shape) // max(1, math.prod(like.shape))
        variance = total / max(0, count - next(given, int(is_torch)))
        return arithmetic.pointwise(
            call.tracer, "root_of_squares" if root else "cast", like, variance
        )

    return handler


def _quantifier(name: str) -> Callable[..., Any]:
    """`any` or `all`, by counting."""

    def handler(
        call: LibraryCall, input: Any, dim: Any = None, keepdim: bool = False, *,
        axis: Any = None, keepdims: bool = False,
    ) -> Any:  # fmt: skip
        like, odd = call.result(), input != 0 if name == "any" else input == 0
        counted = like._replace(dtype=torch.int32)
        count = arithmetic.reduce(call.tracer, "sum", counted, odd, axis if dim is None else dim)
        rule = "greater" if name == "any" else "eq"
        return arithmetic.pointwise(call.tracer, rule, like, count, 0, compute=torch.int32)

    return handler


def _outer(call: LibraryCall, input: Any, vec2: Any) -> Any:
    return arithmetic.pointwise(
        call.tracer, "multiply", call.result(), input.reshape(-1, 1), vec2.reshape(1, -1)
    )


def _diff(
    call: LibraryCall, input: Any, n: int = 1, dim: int = -1, prepend: Any = None,
    append: Any = None, *,
    axis: Any = None,
) -> Any:  # fmt: skip
    if prepend is not None or append is not None:
        return on_host(call, " with `prepend` or `append`")
    call.result()
    ahead = (slice(None),) * ((dim if axis is None else axis) % input.ndim)
    for _ in range(n):
        later, earlier = input[(*ahead, slice(1, None))], input[(*ahead, slice(-1))]
        input = later ^ earlier if input.region.storage.dtype is torch.bool else later - earlier
    return input


def mover(call: LibraryCall, x: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(x, Proxy):  # a real array, indexed by traced values
        return on_host(call)
    return movement.move(call.tracer, call.name, call.fn, x, *args, **kwargs)


def joiner(call: LibraryCall, parts: Any, *args: Any, **kwargs: Any) -> Any:
    if "dtype" in kwargs:
        call.refuse(" with `dtype=`")
    return movement.join(call.tracer, call.name, call.fn, parts, *args, **kwargs)


SHARED: Handlers = {
    **{name: unary(name) for name in (*rules.UNARY, "abs")},
    **{name: _binary(name) for name in rules.BINARY},
    **{name: _predicate(name) for name in rules.PREDICATES},
    **{
        name: reduction(name)
        for name in ("sum", "mean", "prod", "amax", "amin", "argmax", "argmin")
    },
    "eq": _predicate("eq"),
    "round": _round,
    "subtract": _subtract,
    "pow": _power,
    "clamp": _clamp,
    "where": _where,
    **{name: along_axis(name) for name in ("cumsum", "cumprod")},
    **{name: _quantifier(name) for name in ("any", "all")},
    "var": _spread(root=False),
    "std": _spread(root=True),
    "outer": _outer,
    "diff": _diff,
    "matmul": lambda call, input, other: arithmetic.matmul(
        call.tracer, call.result(), input, other
    ),
    "dot": _dot,
    "einsum": _einsum,
    "item": lambda call, x: item(call.tracer, x),
    "tolist": lambda call, x: tolist(call.tracer, x),
    "getitem": with_lanes(lambda call, x, index: indexing.getitem(call.tracer, x, index)),
    "setitem": with_lanes(
        lambda call, x, index, value: indexing.setitem(call.tracer, x, index, value)
    ),
}
