"""What torch and NumPy calls have in common: the dispatch, and the handlers that both use.

A handler gets the `Call` and then the call's own arguments, under torch's or NumPy's names.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from loopgrad.compiler.elements.admission import allowed
from loopgrad.compiler.elements.ir import rules
from loopgrad.compiler.elements.library.draws import without_draws
from loopgrad.compiler.elements.operations import arithmetic, indexing, movement
from loopgrad.compiler.elements.operations.standins import (
    Like,
    device_of,
    like_proxy,
    probe,
    proxies_in,
)
from loopgrad.compiler.elements.tracing.host import as_numpy
from loopgrad.compiler.elements.tracing.lanes import Lanes, is_whole, singles
from loopgrad.compiler.elements.tracing.memory import Access, Grad
from loopgrad.compiler.elements.tracing.proxy import Proxy, TracedArray, TracedFloat, TracedTensor
from loopgrad.compiler.elements.tracing.tracer import current
from loopgrad.compiler.trees import replace

Handlers = dict[str, Callable[..., Any]]

ALIASES = {
    "sub": "subtract", "mul": "multiply", "div": "true_divide", "divide": "true_divide",
    "neg": "negative", "absolute": "abs", "fabs": "abs", "power": "pow", "mod": "remainder",
    "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "ne": "not_equal",
    "asin": "arcsin", "acos": "arccos", "atan": "arctan", "atan2": "arctan2", "rint": "round",
    "invert": "bitwise_not", "clip": "clamp", "mm": "matmul", "bmm": "matmul", "mv": "matmul",
    "asinh": "arcsinh", "acosh": "arccosh", "atanh": "arctanh", "fix": "trunc", "sgn": "sign",
    "left_shift": "bitwise_left_shift", "right_shift": "bitwise_right_shift",
}  # fmt: skip


class Call(NamedTuple):
    """One call of a torch or NumPy function."""

    name: str
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def result(self, operands: int = 0) -> Any:
        """What the real function would give, as a `Like`. It raises what the real one would."""
        return probe(self.name, self.fn, self.args, self.kwargs, operands)

    def refuse(self, what: str = "") -> NoReturn:
        current().refuse(
            f"`{self.name}` cannot be traced{what}",
            "Write it with the operations that docs/operations.md lists, or call it outside the "
            "compiled function.",
        )


def dispatch(handlers: Handlers, call: Call) -> Any:
    """Run a call through its handler. A name that ends in one underscore writes its result back."""
    if call.kwargs.get("out") is not None:
        call.refuse(" with `out=`")
    name = ALIASES.get(call.name, call.name)
    handler, in_place = handlers.get(name), False
    if handler is None and name.endswith("_"):
        handler, in_place = handlers.get(ALIASES.get(name[:-1], name[:-1])), True
    if handler is None or (in_place and not getattr(handler, "has_in_place", False)):
        return on_host(call)
    if current().nest.loops:
        kept = getattr(handler, "takes_lanes", False)
        args, kwargs = replace((call.args, call.kwargs), _numbers_only if kept else singles)
        call = call._replace(args=args, kwargs=kwargs)
    if in_place and _adds_under_mask(name, call):
        return _add_masked(handlers, call)
    try:
        result = handler(call, *call.args, **call.kwargs)
    except TypeError as error:
        if error.__traceback__ is None or error.__traceback__.tb_next is not None:
            raise
        return on_host(call, " with these arguments")  # The handler's signature did not fit.
    if not in_place:
        return result
    movement.assign(call.args[0].region, result)
    return call.args[0]


def _adds_under_mask(name: str, call: Call) -> bool:
    if not current().nest.masks or len(call.args) != 2 or call.kwargs:
        return False
    target, term = call.args
    storage = target.region.storage
    if ALIASES.get(name[:-1], name[:-1]) not in ("add", "subtract") or storage.dtype is torch.bool:
        return False
    fits = term.region.storage.dtype is storage.dtype if isinstance(term, Proxy) else is_whole(term)
    return fits and current().is_masked(storage)


def _add_masked(handlers: Handlers, call: Call) -> Any:
    """Add zero where the mask is off. A chain of such additions is a sum, and no recurrence."""
    (target, term), nest = call.args, current().nest
    shape = term.region.shape if isinstance(term, Proxy) else ()
    term = arithmetic.masked(term, arithmetic.shaped(like_proxy(target), shape))
    masks, nest.masks = nest.masks, []
    try:
        return dispatch(handlers, call._replace(args=(target, term)))
    finally:
        nest.masks = masks


def _numbers_only(leaf: Any) -> Any:
    return leaf.single() if isinstance(leaf, Lanes) and leaf.items is not None else leaf


def on_host(call: Call, what: str = "") -> Any:
    """Run a function that has no handler for real, if no gradient passes through it."""
    if not allowed.is_about_values(call.name):
        call.refuse(what)
    needs_gradient = any(map(_may_have_gradient, proxies_in((call.args, call.kwargs))))
    args, kwargs = movement.known((call.args, call.kwargs))
    before = movement.known((call.args, call.kwargs))
    device = kwargs.pop("device", None) or device_of(call.args)
    before[1].pop("device", None)
    with without_draws(call.name, (args, kwargs)):
        result = call.fn(*args, **kwargs)
    if needs_gradient and not _is_discrete(result):
        call.refuse(what)
    pairs = zip(_arrays_in((args, kwargs)), _arrays_in(before), strict=True)
    if not all(np.array_equal(a, b, equal_nan=a.dtype.kind == "f") for a, b in pairs):
        call.refuse(what)
    if any(np.may_share_memory(y, x) for y in _arrays_in(result) for x in _arrays_in(args)):
        call.refuse(what)  # It made a view, which a constant could not stand for.
    return replace(result, lambda leaf: _constants(leaf, device))


def _constants(value: Any, device: Any) -> Any:
    if isinstance(value, tuple) and value and isinstance(value[0], torch.Tensor):  # a named one
        return type(value)([_constants(part, device) for part in value])
    return arithmetic.constant(value, device) if isinstance(value, torch.Tensor) else value


def _may_have_gradient(x: Proxy) -> bool:
    """A detached array counts: its loss would go unreported, and `through_numpy` restores it."""
    tracer = current()
    if x.region.grad is Grad.NONE or tracer.cuts_gradients():
        return False
    return x.region.grad is Grad.LIVE or tracer.through_numpy or not isinstance(x, TracedTensor)


def _is_discrete(result: Any) -> bool:
    if isinstance(result, tuple | list):
        return all(map(_is_discrete, result))
    if isinstance(result, torch.Tensor):
        return not result.is_floating_point() and not result.is_complex()
    return np.asarray(result).dtype.kind in "biu"


def _arrays_in(tree: Any) -> list[np.ndarray]:
    found: list[np.ndarray] = []

    def note(leaf: Any) -> None:
        if isinstance(leaf, torch.Tensor):
            found.append(as_numpy(leaf))
        elif isinstance(leaf, np.ndarray):
            found.append(leaf)

    replace(tree, note)
    return found


def leave_torch(x: Proxy) -> Any:
    """The view through which NumPy or Python sees a tensor: with its gradient, or cut from it."""
    tracer = current()
    if tracer.through_numpy and not tracer.cuts_gradients():
        return x.region._replace(access=Access.RESTORE, detach=None)
    if x.region.grad is not Grad.NONE and not tracer.cuts_gradients():
        tracer.cuts[tracer.site(), x.region.storage] = None
    return x.region._replace(access=Access.CUT)


def item(call: Call | None, x: Proxy) -> Any:
    """A Python number. Only a float can have a gradient, so only a float stays traced."""
    if math.prod(x.region.shape) != 1:
        raise (RuntimeError if isinstance(x, TracedTensor) else ValueError)(
            f"a tensor of shape {x.region.shape} cannot be converted to a scalar"
        )
    if not x.region.storage.dtype.is_floating_point:
        return TracedArray(x.region).number()
    view = leave_torch(x) if isinstance(x, TracedTensor) else x.region
    single = TracedArray(view._replace(shape=(), strides=()))
    return arithmetic.cast(single, Like(TracedFloat, (), (), torch.float64))


def _tolist(call: Call, x: Any) -> Any:
    if not x.region.storage.dtype.is_floating_point and current().lanes == 1:
        return x.value().tolist()
    x = TracedArray(leave_torch(x) if isinstance(x, TracedTensor) else x.region)
    return [_tolist(call, x[i, ...]) for i in range(len(x))] if x.ndim else item(call, x)


def with_in_place(handler: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a handler as also serving the name with a trailing underscore."""
    handler.has_in_place = True  # type: ignore[attr-defined]
    return handler


def with_lanes(handler: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a handler as taking numbers that differ between lanes."""
    handler.takes_lanes = True  # type: ignore[attr-defined]
    return handler


def unary(name: str) -> Callable[..., Any]:
    return with_in_place(lambda call, input: arithmetic.pointwise(name, call.result(), input))


@with_in_place
def _round(call: Call, input: Any, decimals: int = 0) -> Any:
    found = call.result()
    if not decimals:
        return arithmetic.pointwise("round", found, input)
    scale = 10.0 ** abs(decimals)
    there, back = ("multiply", "true_divide")[:: 1 if decimals > 0 else -1]
    exact = found._replace(dtype=torch.promote_types(found.dtype, torch.float32))
    whole = arithmetic.pointwise("round", exact, arithmetic.pointwise(there, exact, input, scale))
    return arithmetic.pointwise(back, found, whole, scale, compute=exact.dtype)


def _binary(name: str) -> Callable[..., Any]:
    def handler(
        call: Call, input: Any, other: Any, *, alpha: Any = 1, rounding_mode: Any = None
    ) -> Any:
        found, rule = call.result(2), "floor_divide" if rounding_mode == "floor" else name
        if name in ("true_divide", "floor_divide", "remainder", "fmod"):
            _check_divisor(call, other)
        if rounding_mode == "trunc":
            if found.dtype.is_floating_point:
                return arithmetic.pointwise(name, found, input, other).trunc()
            input, rule = input - input.fmod(other), "floor_divide"
        return arithmetic.pointwise(rule, found, input, _scaled(other, alpha))

    return with_lanes(with_in_place(handler))


def _scaled(x: Any, alpha: Any) -> Any:
    return x if type(alpha) is int and alpha == 1 else x * alpha


def _check_divisor(call: Call, divisor: Any) -> None:
    found = call.result(2)
    if found.cls is TracedFloat:
        if not isinstance(divisor, Proxy):
            call.fn(1.0, divisor)
        arithmetic.require("eq", divisor, 0, ZeroDivisionError("float division by zero"))
    elif not found.dtype.is_floating_point:
        if found.cls is not TracedTensor and isinstance(divisor, Proxy):
            call.refuse(" with traced integers as the divisor")
        arithmetic.require("eq", divisor, 0, RuntimeError("ZeroDivisionError"))


def _predicate(name: str) -> Callable[..., Any]:
    def handler(call: Call, *args: Any) -> Any:
        if args[-1] is None or isinstance(args[-1], str):
            return NotImplemented
        found = call.result(2)
        compute = torch.bool if name.startswith("logical") else common_dtype(*args)
        result = arithmetic.pointwise(name, found, *args, compute=compute)
        return result.truth() if found.cls is TracedFloat else result

    return with_lanes(handler)


def common_dtype(a: Any, b: Any = None) -> torch.dtype:
    """The dtype in which the library compares two values."""
    return probe("common", operator.add, (a, a if b is None else b), {}, 2).dtype


@with_lanes
@with_in_place
def _subtract(call: Call, input: Any, other: Any, *, alpha: Any = 1) -> Any:
    return arithmetic.subtract(call.result(2), input, _scaled(other, alpha))


@with_lanes
@with_in_place
def _power(call: Call, input: Any, exponent: Any) -> Any:
    found = call.result()
    if found.cls is TracedFloat or not found.dtype.is_floating_point:
        input, exponent = singles((input, exponent))
    if found.cls is TracedFloat:
        if isinstance(exponent, Proxy) or exponent % 1:
            arithmetic.require("less", input, 0, ValueError("a negative float has no real root"))
        result = arithmetic.power(found, input, exponent)
        if isinstance(exponent, Proxy) or exponent < 0:
            pole = arithmetic.pointwise("choose", found, input, 0, result)  # at a base of zero
            arithmetic.require("eq", pole, math.inf, ZeroDivisionError("0.0 has no negative power"))
        arithmetic.require_no_overflow(result, input, exponent)
        return result
    return arithmetic.power(found, input, exponent)


@with_lanes
@with_in_place
def _clamp(call: Call, input: Any, min: Any = None, max: Any = None) -> Any:
    return arithmetic.clamp(call.result(), input, min, max)


@with_lanes
def _where(call: Call, condition: Any, input: Any, other: Any) -> Any:
    return arithmetic.pointwise("choose", call.result(), condition, input, other)


def reduction(name: str) -> Callable[..., Any]:
    """A handler that takes the axes as torch or as NumPy names them."""

    def handler(
        call: Call, input: Any, dim: Any = None, keepdim: Any = False, *,
        axis: Any = None, keepdims: Any = False, dtype: Any = None,
    ) -> Any:  # fmt: skip
        axes = axis if dim is None else dim
        if isinstance(input, TracedTensor) and isinstance(axes, tuple | list) and not axes:
            axes = None
        compute = input.region.storage.dtype if name.startswith("arg") else None
        return arithmetic.reduce(name, call.result(), input, movement.known(axes), compute)

    return handler


def along_axis(name: str) -> Callable[..., Any]:
    def handler(call: Call, input: Any, dim: Any = None, *, axis: Any = None, **rest: Any) -> Any:
        chosen = axis if dim is None else dim
        if chosen is None and input.ndim != 1:
            call.refuse(" without an axis")
        found, chosen = call.result(), int(chosen or 0)
        if not input.ndim:
            whole = arithmetic.shaped(found, (1,))
            return arithmetic.block(name, whole, input[None], static=(0,))[0]
        if "softmax" not in name or 0 in input.shape or not arithmetic.is_ragged(name, input):
            return arithmetic.block(name, found, input, static=(chosen,))
        exact = input.to(arithmetic.wide(found.dtype))
        shifted = exact - exact.detach().amax(chosen, True)
        total = shifted.exp().sum(chosen, True)
        return (shifted.exp() / total if name == "softmax" else shifted - total.log()).to(
            found.dtype
        )

    return handler


def _einsum(call: Call, equation: str, *operands: Any) -> Any:
    operands = tuple(operands[0]) if isinstance(operands[0], list | tuple) else operands
    return arithmetic.block("einsum", call.result(), *operands, static=(equation,))


def _dot(call: Call, input: Any, other: Any) -> Any:
    found = call.result()
    if not all(len(x.shape) in (1, 2) for x in (input, other)):
        call.refuse(" above two dimensions")
    return arithmetic.matmul(found, input, other)


def _spread(root: bool) -> Callable[..., Any]:
    """The variance, or its root. NumPy's default has no correction, and torch's has."""

    def handler(
        call: Call, input: Any, dim: Any = None, unbiased: Any = None, keepdim: Any = False, *,
        correction: Any = None, axis: Any = None, ddof: Any = None, keepdims: Any = False,
    ) -> Any:  # fmt: skip
        found, is_torch = call.result(), isinstance(input, TracedTensor)
        dim, unbiased = (None, dim) if type(dim) is bool else (dim, unbiased)
        axes = axis if dim is None else dim or None if isinstance(dim, tuple | list) else dim
        given = (x for x in (correction, ddof, unbiased) if x is not None)
        exact = arithmetic.shaped(found, input.shape, arithmetic.wide(found.dtype))
        x = arithmetic.cast(input, exact._replace(cls=type(input)))
        if is_torch and math.prod(x.shape):  # Equal values then have no deviation at all.
            x = x - x.detach().amax(() if axes is None else axes, True)
        deviation = x - x.mean(axis=axes, keepdims=True)
        total = arithmetic.reduce("sum", found._replace(dtype=exact.dtype), deviation**2, axes)
        count = math.prod(input.shape) // max(1, math.prod(found.shape))
        variance = total / max(0, count - next(given, int(is_torch)))
        return arithmetic.pointwise("root_of_squares" if root else "cast", found, variance)

    return handler


def _quantifier(name: str) -> Callable[..., Any]:
    """`any` or `all`, by counting."""

    def handler(
        call: Call, input: Any, dim: Any = None, keepdim: Any = False, *,
        axis: Any = None, keepdims: Any = False,
    ) -> Any:  # fmt: skip
        found, odd = call.result(), input != 0 if name == "any" else input == 0
        counted = found._replace(dtype=torch.int32)
        count = arithmetic.reduce("sum", counted, odd, axis if dim is None else dim)
        rule = "greater" if name == "any" else "eq"
        return arithmetic.pointwise(rule, found, count, 0, compute=torch.int32)

    return handler


def _outer(call: Call, input: Any, vec2: Any) -> Any:
    return arithmetic.pointwise(
        "multiply", call.result(), input.reshape(-1, 1), vec2.reshape(1, -1)
    )


def _diff(
    call: Call, input: Any, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None, *,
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


def mover(call: Call, x: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(x, Proxy):  # a real array, indexed by traced values
        return on_host(call)
    return movement.move(call.name, call.fn, x, *args, **kwargs)


def joiner(call: Call, parts: Any, *args: Any, **kwargs: Any) -> Any:
    if "dtype" in kwargs:
        call.refuse(" with `dtype=`")
    return movement.join(call.name, call.fn, parts, *args, **kwargs)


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
    "matmul": lambda call, input, other: arithmetic.matmul(call.result(), input, other),
    "dot": _dot,
    "einsum": _einsum,
    "item": item,
    "tolist": _tolist,
    "getitem": with_lanes(lambda call, x, index: indexing.getitem(x, index)),
    "setitem": with_lanes(lambda call, x, index, value: indexing.setitem(x, index, value)),
}
