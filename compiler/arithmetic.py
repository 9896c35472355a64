"""Operations that compute, for tensors, arrays and floats alike. Each logs events."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from loopgrad.compiler.lanes import Lanes
from loopgrad.compiler.log import CUT, Kind, Rule
from loopgrad.compiler.memory import Grad, dense_strides
from loopgrad.compiler.proxy import Proxy
from loopgrad.compiler.standins import Like, like, like_proxy
from loopgrad.compiler.tracer import current


def wrap(ids: np.ndarray, grad: Grad, found: Like) -> Any:
    """A new proxy that holds `ids`."""
    return found.cls(current().new(ids, found.dtype, grad, found.strides), found.device)


def zeros(found: Like) -> Any:
    return wrap(np.zeros(current().lanes + found.shape, np.int32), Grad.NONE, found)


def shaped(found: Like, shape: Sequence[int], dtype: torch.dtype | None = None) -> Like:
    """The same kind of proxy, dense, with another shape or dtype."""
    return found._replace(
        shape=tuple(shape), strides=dense_strides(shape), dtype=dtype or found.dtype
    )


def wide(dtype: torch.dtype) -> torch.dtype:
    """Torch computes 16-bit floats in float32."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def constant(value: Any, device: Any = None) -> Any:
    """A proxy for a real tensor or array that depends on no input."""
    found = like(value) if device is None else like(value, torch.device(device))
    ids, grad, _ = operand(value, None)
    return wrap(ids, grad, shaped(found, found.shape))


def operand(x: Any, dtype: torch.dtype | None) -> tuple[np.ndarray, Grad, torch.dtype]:
    """The ids, gradient and dtype of a proxy or a real value. A Python number takes `dtype`."""
    tracer = current()
    if isinstance(x, Proxy):
        return *tracer.read(x.region), x.region.storage.dtype
    if isinstance(x, Lanes):
        x.diverge()
    if dtype is not None and isinstance(x, numbers.Real | np.bool_):
        return tracer.number(x.item() if isinstance(x, np.generic) else x, dtype), Grad.NONE, dtype
    values = x if isinstance(x, torch.Tensor) else torch.from_numpy(_numeric(x))
    if values.numel() and (values == values.flatten()[0]).all():  # One id serves a whole fill.
        one = tracer.number(values.flatten()[0].item(), values.dtype)
        return _spread(one, tuple(values.shape)), Grad.NONE, values.dtype
    return tracer.constant(values), Grad.NONE, values.dtype


def cast_ids(ids: np.ndarray, given: torch.dtype, wanted: torch.dtype) -> np.ndarray:
    """The ids of the same values in another dtype. A cut stays on the ids, where it can be undone."""
    if given == wanted or not ids.any():
        return ids
    tracer = current()
    shape = ids.shape[len(tracer.loops) :]
    result = tracer.record(Kind.POINTWISE, Rule("cast", (), wanted), [ids & ~CUT], shape, wanted)
    return result | (ids & CUT)


def cast(x: Proxy, found: Like) -> Any:
    """A copy of `x` with `found`'s class, dtype and strides."""
    ids, grad, dtype = operand(x, None)
    return wrap(cast_ids(ids, dtype, found.dtype), grad, found)


def pointwise(
    name: str, found: Like, *args: Any, compute: torch.dtype | None = None, static: Any = ()
) -> Any:
    """Apply a rule to each element of the broadcast operands."""
    compute = compute or wide(found.dtype)
    if any(isinstance(x, np.matrix) for x in args):
        current().refuse("np.matrix is used in arithmetic with traced values", "Use np.asarray.")
    read = [operand(x, compute) for x in args]
    operands = [_spread(ids, found.shape) for ids, _, _ in read]
    rule = Rule(name, static, compute)
    ids = current().record(Kind.POINTWISE, rule, operands, found.shape, found.dtype)
    return wrap(ids, max([grad for _, grad, _ in read]), found)


def subtract(found: Like, a: Any, b: Any) -> Any:
    """As an addition, so that a chain of `-=` is a sum too."""
    if isinstance(b, Proxy) or not found.dtype.is_floating_point:
        own = like_proxy(b) if isinstance(b, Proxy) else shaped(found, np.shape(b))
        return pointwise(
            "add", found, a, pointwise("negative", shaped(own, own.shape, found.dtype), b)
        )
    return pointwise("add", found, a, -(float(b) if np.ndim(b) == 0 else np.asarray(b, float)))


def power(found: Like, x: Any, exponent: Any) -> Any:
    if isinstance(exponent, numbers.Real) and float(exponent) in range(-2, 5):
        return pointwise("whole_power", found, x, static=(int(float(exponent)),))
    return pointwise("pow", found, x, exponent)


def clamp(found: Like, x: Any, low: Any, high: Any) -> Any:
    for name, bound in (("clamp_min", low), ("clamp_max", high)):
        x = x if bound is None else pointwise(name, found, x, bound)
    return x


def require(name: str, x: Any, bound: Any, error: Exception) -> None:
    """Have each call raise `error` unless `name(x, bound)` is false for every element."""
    if isinstance(x, Proxy):
        found = shaped(like_proxy(x), x.region.shape, torch.bool)
        failed = pointwise(name, found, x, bound, compute=x.region.storage.dtype)
        current().checks.append((current().read(failed.region)[0], error))


def reduce(name: str, found: Like, x: Proxy, axes: Any, compute: torch.dtype | None = None) -> Any:
    """Reduce over some axes (None: all) with a rule on the last axis, or with "sum" or "mean"."""
    tracer, rank = current(), len(x.region.shape)
    ids, grad = tracer.read(x.region)
    chosen = (
        range(rank) if axes is None or not rank else [a % rank for a in np.ravel(axes).tolist()]
    )
    kept, depth = [a for a in range(rank) if a not in chosen], len(tracer.loops)
    count = math.prod(x.region.shape[a] for a in chosen)
    order = [*range(depth), *(depth + a for a in (*kept, *chosen))]
    rows = ids.transpose(order).reshape((*tracer.lanes, *found.shape, count))
    if name not in ("sum", "mean"):
        rule = Rule(name, () if name.startswith("first") else (-1,), compute or wide(found.dtype))
        return wrap(tracer.record(Kind.BLOCK, rule, [rows], found.shape, found.dtype), grad, found)
    summed = found._replace(dtype=wide(found.dtype)) if name == "mean" else found
    total = wrap(tracer.record(Kind.SUM, None, [rows], found.shape, summed.dtype), grad, summed)
    return pointwise("true_divide", found, total, count) if name == "mean" else total


def block(name: str, found: Like, *args: Any, static: Any = ()) -> Any:
    """Apply a rule to whole operands."""
    read = [operand(x, None) for x in args]
    rule = Rule(name, static, wide(found.dtype))
    ids = current().record(Kind.BLOCK, rule, [ids for ids, _, _ in read], found.shape, found.dtype)
    return wrap(ids, max(grad for _, grad, _ in read), found)


def _numeric(value: Any) -> np.ndarray:
    array = np.array(value, order="C")
    like(array)
    return array


def _spread(ids: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    depth = len(current().loops)
    lanes, own = ids.shape[:depth], ids.shape[depth:]
    if own == shape:
        return ids
    return np.broadcast_to(ids.reshape(lanes + (1,) * (len(shape) - len(own)) + own), lanes + shape)
