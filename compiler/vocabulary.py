"""What torch and NumPy calls have in common: the dispatch, and the handlers that both use.

A handler gets the `Call` and then the call's own arguments, under torch's or NumPy's names.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from loopgrad.compiler import arithmetic, movement, rules
from loopgrad.compiler.memory import Access, Grad
from loopgrad.compiler.proxy import Proxy, TracedArray, TracedFloat, TracedTensor
from loopgrad.compiler.standins import Like, device_of, probe, proxies_in, replace
from loopgrad.compiler.tracer import current

Handlers = dict[str, Callable[..., Any]]

_ALIASES = {
    "sub": "subtract", "mul": "multiply", "div": "true_divide", "divide": "true_divide",
    "neg": "negative", "absolute": "abs", "fabs": "abs", "power": "pow", "mod": "remainder",
    "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "ne": "not_equal",
    "asin": "arcsin", "acos": "arccos", "atan": "arctan", "atan2": "arctan2", "rint": "round",
    "invert": "bitwise_not", "clip": "clamp", "mm": "matmul", "bmm": "matmul", "mv": "matmul",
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
            "Write it with the operations that docs/compile.md lists, or call it outside the "
            "compiled function.",
        )


def dispatch(handlers: Handlers, call: Call) -> Any:
    """Run a call through its handler. A name that ends in one underscore writes its result back."""
    if call.kwargs.get("out") is not None:
        call.refuse(" with `out=`")
    name = _ALIASES.get(call.name, call.name)
    handler, in_place = handlers.get(name), False
    if handler is None and name.endswith("_"):
        handler, in_place = handlers.get(_ALIASES.get(name[:-1], name[:-1])), True
    if handler is None or (in_place and not getattr(handler, "has_in_place", False)):
        return on_host(call)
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


def on_host(call: Call, what: str = "") -> Any:
    """Run a function that has no handler for real, if it only works on indices or constants."""
    tracer = current()
    for x in proxies_in((call.args, call.kwargs)):
        is_float = x.region.storage.dtype.is_floating_point
        if is_float and (x.region.grad or tracer.evaluate(x.region)[1]):
            call.refuse(what)
    args, kwargs = movement.known((call.args, call.kwargs))
    before = movement.known((call.args, call.kwargs))
    device = kwargs.pop("device", None) or device_of(call.args)
    result = call.fn(*args, **kwargs)
    pairs = zip(_arrays_in((args, kwargs)), _arrays_in(before), strict=True)
    if not all(np.array_equal(a, b, equal_nan=a.dtype.kind == "f") for a, b in pairs):
        call.refuse(what)
    if any(np.may_share_memory(y, x) for y in _arrays_in(result) for x in _arrays_in(args)):
        call.refuse(what)  # It made a view, which a constant could not stand for.

    def lift(leaf: Any) -> Any:
        if isinstance(leaf, tuple) and type(leaf) is not tuple and not isinstance(leaf, torch.Size):
            return (
                type(leaf)(map(lift, leaf)) if leaf and isinstance(leaf[0], torch.Tensor) else leaf
            )
        return arithmetic.constant(leaf, device) if isinstance(leaf, torch.Tensor) else leaf

    return replace(result, lift)


def _arrays_in(tree: Any) -> list[np.ndarray]:
    found: list[np.ndarray] = []

    def note(leaf: Any) -> None:
        if isinstance(leaf, torch.Tensor):
            found.append((leaf.float() if leaf.dtype is torch.bfloat16 else leaf.detach()).numpy())
        elif isinstance(leaf, np.ndarray):
            found.append(leaf)

    replace(tree, note)
    return found


def leave_torch(x: Proxy) -> Any:
    """The view through which NumPy or Python sees a tensor: with its gradient, or cut from it."""
    tracer = current()
    if tracer.through_numpy and not tracer.cuts_gradients():
        return x.region._replace(access=Access.RESTORE)
    if x.region.grad is not Grad.NONE and not tracer.cuts_gradients():
        tracer.cuts[tracer.site(), x.region.storage] = None
    return x.region._replace(access=Access.CUT)


def item(call: Call | None, x: Proxy) -> Any:
    """A Python number. Only a float can have a gradient, so only a float stays traced."""
    if np.prod(x.region.shape) != 1:
        raise (RuntimeError if isinstance(x, TracedTensor) else ValueError)(
            f"a tensor of shape {x.region.shape} cannot be converted to a scalar"
        )
    if not x.region.storage.dtype.is_floating_point:
        return x.value().item()
    view = leave_torch(x) if isinstance(x, TracedTensor) else x.region
    single = TracedArray(view._replace(shape=(), strides=()))
    return arithmetic.cast(single, Like(TracedFloat, (), (), torch.float64))


def _tolist(call: Call, x: Any) -> Any:
    if not x.region.storage.dtype.is_floating_point:
        return x.value().tolist()
    return [_tolist(call, row) for row in x] if x.region.shape else item(call, x)


def with_in_place(handler: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a handler as also serving the name with a trailing underscore."""
    handler.has_in_place = True  # type: ignore[attr-defined]
    return handler


def unary(name: str) -> Callable[..., Any]:
    return with_in_place(lambda call, input: arithmetic.pointwise(name, call.result(), input))


def _binary(name: str) -> Callable[..., Any]:
    def handler(call: Call, input: Any, other: Any) -> Any:
        if name in ("true_divide", "floor_divide", "remainder"):
            _check_divisor(call, other)
        return arithmetic.pointwise(name, call.result(2), input, other)

    return with_in_place(handler)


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
        return bool(result) if found.cls is TracedFloat else result

    return handler


def common_dtype(a: Any, b: Any = None) -> torch.dtype:
    """The dtype in which the library compares two values."""
    return probe("common", operator.add, (a, a if b is None else b), {}, 2).dtype


@with_in_place
def _subtract(call: Call, input: Any, other: Any) -> Any:
    return arithmetic.subtract(call.result(2), input, other)


@with_in_place
def _power(call: Call, input: Any, exponent: Any) -> Any:
    found = call.result()
    if found.cls is TracedFloat:
        if isinstance(exponent, Proxy) or exponent % 1:
            arithmetic.require("less", input, 0, ValueError("a negative float has no real root"))
        if not isinstance(exponent, Proxy) and exponent < 0:
            arithmetic.require("eq", input, 0, ZeroDivisionError("0.0 has no negative power"))
    return arithmetic.power(found, input, exponent)


@with_in_place
def _clamp(call: Call, input: Any, min: Any = None, max: Any = None) -> Any:
    return arithmetic.clamp(call.result(), input, min, max)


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
        return arithmetic.reduce(name, call.result(), input, axes, compute)

    return handler


def along_axis(name: str) -> Callable[..., Any]:
    def handler(call: Call, input: Any, dim: Any = None, *, axis: Any = None, **rest: Any) -> Any:
        chosen = axis if dim is None else dim
        if chosen is None or not input.region.shape:
            call.refuse(" without an axis")
        return arithmetic.block(name, call.result(), input, static=(int(chosen),))

    return handler


def _einsum(call: Call, equation: str, *operands: Any) -> Any:
    operands = tuple(operands[0]) if isinstance(operands[0], list | tuple) else operands
    return arithmetic.block("einsum", call.result(), *operands, static=(equation,))


def _dot(call: Call, input: Any, other: Any) -> Any:
    found = call.result()
    if not all(len(x.shape) in (1, 2) for x in (input, other)):
        call.refuse(" above two dimensions")
    return arithmetic.block("matmul", found, input, other)


def mover(call: Call, x: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(x, Proxy):  # a real array, indexed by traced values
        return on_host(call)
    return movement.move(call.fn, x, *args, **kwargs)


def joiner(call: Call, parts: Any, *args: Any, **kwargs: Any) -> Any:
    if "dtype" in kwargs:
        call.refuse(" with `dtype=`")
    return movement.join(call.fn, parts, *args, **kwargs)


SHARED: Handlers = {
    **{name: unary(name) for name in (*rules.UNARY, "abs")},
    **{name: _binary(name) for name in rules.BINARY},
    **{name: _predicate(name) for name in rules.PREDICATES},
    **{
        name: reduction(name)
        for name in ("sum", "mean", "prod", "amax", "amin", "argmax", "argmin")
    },
    "eq": _predicate("eq"),
    "subtract": _subtract,
    "pow": _power,
    "clamp": _clamp,
    "where": _where,
    "cumsum": along_axis("cumsum"),
    "matmul": lambda call, input, other: arithmetic.block("matmul", call.result(), input, other),
    "dot": _dot,
    "einsum": _einsum,
    "item": item,
    "tolist": _tolist,
    "getitem": lambda call, x, index: movement.getitem(x, index),
    "setitem": lambda call, x, index, value: movement.setitem(x, index, value),
}
