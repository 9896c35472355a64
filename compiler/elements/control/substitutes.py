"""Functions that no protocol lets a proxy intercept, and what is called in their place."""

import contextlib
import functools
import math
import numbers
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from loopgrad.compiler.elements.control import extremes
from loopgrad.compiler.elements.library import numpy_calls, torch_tensors
from loopgrad.compiler.elements.library.leaving import item
from loopgrad.compiler.elements.operations import arithmetic
from loopgrad.compiler.elements.operations.standins import like_proxy, proxies_in
from loopgrad.compiler.elements.tracing.lanes import Lanes, apply
from loopgrad.compiler.elements.tracing.lifting import lift, lift_all
from loopgrad.compiler.elements.tracing.proxy import Proxy, TracedFloat, TracedTensor
from loopgrad.compiler.elements.tracing.tracer import Tracer
from loopgrad.interop.torch_internals import without_torch_function

# From `math`'s name to the rule, and the comparison with a bound that makes a domain error.
_MATH: dict[str, tuple[str, Any]] = {
    **{name: (name, None) for name in ("exp", "expm1", "sinh", "cosh", "tanh", "erf", "hypot")},
    **{name: (name, ("eq", math.inf)) for name in ("sin", "cos", "tan")},  # of either sign
    **{name: (name, ("less_equal", 0)) for name in ("log", "log2", "log10")},
    "sqrt": ("sqrt", ("less", 0)),
    "fabs": ("abs", None),
    "atan": ("arctan", None),
    "atan2": ("arctan2", None),
}
_MAY_OVERFLOW = ("exp", "expm1", "sinh", "cosh")


def substitute_for(tracer: Tracer, fn: Any) -> Callable[..., Any] | None:
    """What stands in for `fn` during a trace, if anything."""
    numba = sys.modules.get("numba")
    if numba is not None and fn is numba.prange:
        return range
    if fn is max or fn is min:
        return functools.partial(extremes.extreme, tracer, fn)
    if isinstance(fn, type(torch.FloatTensor)) or fn is torch.Tensor:
        substitute: Any = _of(_legacy_tensor, fn)
    else:
        substitute = _SUBSTITUTES.get(id(fn))
    return substitute and functools.partial(_run, substitute, tracer)


def _run(substitute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with without_torch_function():
        return substitute(*args, **kwargs)


def _float(tracer: Tracer, value: Any = 0.0) -> Any:
    value = lift(tracer, value)
    if isinstance(value, TracedFloat):
        return value
    number = item(tracer, value) if isinstance(value, Proxy) else value
    return number if isinstance(number, Proxy) else apply(float, number)


def _whole(tracer: Tracer, fn: Callable[..., int], *args: Any) -> Any:
    """`int`, or a function that rounds."""
    values = lift_all(tracer, args)
    return apply(fn, *(x.number() if isinstance(x, Proxy) else x for x in values))


def _math(tracer: Tracer, name: str, *args: Any) -> Any:
    if not any(isinstance(x, Proxy | torch.Tensor) for x in args):
        return apply(getattr(math, name), *args)
    floats = [_float(tracer, x) for x in args]
    traced = proxies_in(floats)
    rule, outside = _MATH[name]
    if not traced or len(args) != 1 + (name in ("hypot", "atan2")):
        return getattr(math, name)(*floats)
    if outside:
        comparison, bound = outside
        tested = abs(floats[0]) if bound else floats[0]
        arithmetic.require(tracer, comparison, tested, bound, ValueError("math domain error"))
    result = arithmetic.pointwise(tracer, rule, like_proxy(traced[0]), *floats)
    if name in _MAY_OVERFLOW:
        arithmetic.require_no_overflow(tracer, result, *floats)
    return result


def _real_type(value: Any) -> type:
    if isinstance(value, Lanes):
        return type(value.single()) if value.mixed else value.kind
    if isinstance(value, Proxy):
        return value.dtype.type if value.imitates is np.generic else value.imitates  # type: ignore[attr-defined]
    return type(value)


def _isinstance(value: Any, kinds: Any) -> bool:
    if isinstance(value, TracedTensor):  # `torch.FloatTensor` and its kin look at the instance.
        return isinstance(torch.empty(0, dtype=value.dtype, device=value.device), kinds)
    if isinstance(value, Proxy | Lanes):
        return issubclass(_real_type(value), kinds)
    return isinstance(value, kinds)


def _legacy_tensor(tracer: Tracer, kind: Any, *args: Any) -> Any:
    if kind is torch.Tensor:
        return torch_tensors.legacy_tensor(tracer, torch.get_default_dtype(), "cpu", *args)
    return torch_tensors.legacy_tensor(tracer, kind.dtype, "cuda" if kind.is_cuda else "cpu", *args)


def _of(substitute: Callable[..., Any], original: Any) -> Callable[..., Any]:
    """A substitute that serves several functions, and is told which one after the tracer."""
    return lambda tracer, *args, **kwargs: substitute(tracer, original, *args, **kwargs)


def _table() -> dict[Any, Callable[..., Any]]:
    """Each substitute takes the tracer, and then its function's arguments."""
    fills = [
        getattr(np, name + end)
        for name in ("zeros", "empty", "ones", "full")
        for end in ("", "_like")
    ]
    converters = (np.array, np.asarray, np.ascontiguousarray, np.float32, np.float64)
    return {
        float: _float,
        **{fn: _of(_whole, fn) for fn in (int, math.floor, math.ceil, math.trunc)},
        isinstance: lambda _, value, kinds: _isinstance(value, kinds),
        type: lambda _, value: _real_type(value),
        torch.is_tensor: lambda _, value: _isinstance(value, torch.Tensor),
        np.isscalar: lambda _, value: _isinstance(
            value, (*np.ScalarType, np.generic, numbers.Number)
        ),
        torch.profiler.record_function: lambda *_: contextlib.nullcontext(),
        torch.from_numpy: torch_tensors.from_numpy,
        torch.autograd.Variable: torch_tensors.variable,
        **{getattr(math, name): _of(_math, name) for name in _MATH},
        **{fn: _of(numpy_calls.fill, fn) for fn in fills},
        **{fn: _of(numpy_calls.convert, fn) for fn in converters},
    }


REPLACED = _table()
_SUBSTITUTES = {id(fn): substitute for fn, substitute in REPLACED.items()}
