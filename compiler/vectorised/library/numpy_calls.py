"""NumPy's functions on stand-ins. NumPy decides each dtype, and torch's op does the rest."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loopgrad.compiler.trees import leaves
from loopgrad.compiler.vectorised.ir.statements import CPU, Unfit
from loopgrad.compiler.vectorised.values import arithmetic, dispatch, tensors
from loopgrad.compiler.vectorised.values import symbols as s
from loopgrad.compiler.vectorised.values.builder import Builder
from loopgrad.compiler.vectorised.values.tensors import Traced
from loopgrad.interop.specs import JAX_DTYPES

FILLS = {
    getattr(np, name + like): name + like
    for name in ("zeros", "ones", "empty", "full")
    for like in ("", "_like")
}
_REDUCTIONS: dict[str, Any] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
}
_AS_METHODS = {getattr(np, name): name for name in (*_REDUCTIONS, "reshape", "transpose", "copy")}


def _sample(x: Any) -> Any:
    if isinstance(x, Traced):
        return np.ones((1,) * len(x.shape), JAX_DTYPES[x.dtype])
    return np.ones((1,) * x.ndim, x.dtype) if isinstance(x, np.ndarray) else arithmetic.sample(x)


def _array(b: Builder, x: Any, dtype: torch.dtype) -> Traced:
    """A copy, of an array or a number."""
    x = tensors.constant(b, x, np.ndarray) if type(x) is np.ndarray else x
    if not isinstance(x, Traced):
        return tensors.new(b, s.value_of(b, x, dtype), kind=np.ndarray)
    return tensors.new(b, b.cast(tensors.read(b, x), dtype), x.place.axes, kind=np.ndarray)


def _result(b: Builder, x: Traced) -> Any:
    x = x.but(kind=np.ndarray)
    return x if x.shape else tensors.number(b, x, JAX_DTYPES[x.dtype].type)


def pointwise(b: Builder, fn: Callable[..., Any], args: Sequence[Any]) -> Any:
    name = arithmetic.OPS.get(fn)
    if name is None or any(x.kind is not np.ndarray for x in leaves(args, Traced)):
        raise Unfit(f"it calls `{fn.__name__}` on an array")
    with np.errstate(all="ignore"):
        dtype = s.dtype_of(fn(*map(_sample, args)).dtype.type)
    if dtype is torch.bool:
        dtype = s.dtype_of(np.result_type(*map(_sample, args)).type)
    if name == "pow" and not dtype.is_floating_point:
        raise Unfit("it takes a power of an array of integers")
    operands = [_array(b, x, dtype) for x in args]
    return _result(b, dispatch.run(b, getattr(torch, name), operands, {}, CPU))


def function(b: Builder, fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """One of NumPy's, that makes an array or is given a stand-in for one."""
    x = args[0]
    if fn in FILLS:
        return _filled(b, fn, args, kwargs)
    if fn in _AS_METHODS and isinstance(x, Traced):
        return method(b, x, _AS_METHODS[fn], args[1:], kwargs)
    if fn is np.clip and len(args) == 3 and not kwargs:
        return pointwise(b, np.minimum, (pointwise(b, np.maximum, args[:2]), args[2]))
    if kwargs or len(args) != getattr(fn, "nin", 1):
        raise Unfit(f"it calls `{fn.__name__}` on an array")
    return pointwise(b, fn, args)


def _filled(b: Builder, fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Traced:
    first, *rest = args
    is_like = FILLS[fn].endswith("_like")
    if leaves((rest, kwargs), (Traced, s.Symbol)) or leaves(first, s.Symbol):
        b.needs_unrolled(s.axes_of(leaves(args, s.Symbol)), "an array's shape changes")
    if is_like and (getattr(first, "kind", np.ndarray) is not np.ndarray or "shape" in kwargs):
        raise Unfit(f"it calls `{fn.__name__}` on a tensor")
    one = fn(_sample(first) if is_like else 1, *rest, **kwargs)
    shape = first.shape if is_like else np.broadcast_shapes(first)
    dtype, fill = s.dtype_of(one.dtype.type), 0 if "empty" in FILLS[fn] else one.item()
    axes = tensors.common_axes(b, shape, [first]) if isinstance(first, Traced) else None
    return tensors.new(b, b.cast(b.known(fill, dtype), dtype, shape), axes, kind=np.ndarray)


def attribute(b: Builder, x: Traced, name: str) -> Any:
    """None for a method."""
    if name == "T":
        return method(b, x, "transpose", (), {})
    if name == "size":
        return arithmetic.product(b, x.lengths)
    facts = {"shape": tuple(x.lengths), "dtype": JAX_DTYPES[x.dtype], "ndim": len(x.shape)}
    if name not in facts and not callable(getattr(np.ndarray, name, None)):
        raise Unfit(f"it reads `.{name}` of an array")
    return facts.get(name)


def method(b: Builder, x: Traced, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if x.kind is not np.ndarray or leaves((args, kwargs), (Traced, s.Symbol)):
        raise Unfit(f"it calls `.{name}` on an array")
    if name in _REDUCTIONS:
        return _reduced(b, x, name, *args, **kwargs)
    if name in ("astype", "copy") and not kwargs:
        return _array(b, x, s.dtype_of(getattr(_sample(x), name)(*args).dtype.type))
    if name in ("reshape", "transpose") and not (kwargs or x.is_ragged):
        fn = Tensor.reshape if name == "reshape" else Tensor.permute
        return dispatch.run(b, fn, (x, *(args or range(len(x.shape))[::-1])), {}, CPU).but(
            kind=x.kind
        )
    if name == "item" and not (args or kwargs):
        return tensors.number(b, x)
    raise Unfit(f"it calls `.{name}` on an array")


def _reduced(b: Builder, x: Traced, name: str, axis: Any = None, *, keepdims: bool = False) -> Any:
    dtype = s.dtype_of(getattr(_sample(x), name)().dtype.type)
    dims = tuple(range(len(x.shape))) if axis is None else axis
    if dims == ():
        raise Unfit("it reduces over no axis")
    return _result(
        b, dispatch.run(b, _REDUCTIONS[name], (_array(b, x, dtype), dims, keepdims), {}, CPU)
    )


def update(b: Builder, fn: Callable[..., Any], x: Traced, y: Any) -> Traced:
    """`x += y` and its kin, where `fn` is the plain operator."""
    getattr(operator, f"i{fn.__name__.strip('_')}")(_sample(x), _sample(y))  # It may refuse a cast.
    dispatch.assign(b, x, pointwise(b, fn, (x, y)))
    return x
