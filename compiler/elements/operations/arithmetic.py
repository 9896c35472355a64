"""Operations that compute, for tensors, arrays and floats alike. Each logs events."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from loopgrad.compiler.elements.ir.ids import CUT, spread
from loopgrad.compiler.elements.ir.log import BRANCH, Kind, Rule
from loopgrad.compiler.elements.ir.rules import clamp_rules
from loopgrad.compiler.elements.operations.standins import Like, like, like_proxy
from loopgrad.compiler.elements.tracing.frames import Restart
from loopgrad.compiler.elements.tracing.lanes import Lanes, apply
from loopgrad.compiler.elements.tracing.memory import Grad
from loopgrad.compiler.elements.tracing.proxy import Proxy, TracedTensor
from loopgrad.compiler.elements.tracing.tracer import current
from loopgrad.compiler.errors import refusal
from loopgrad.interop.specs import dense_strides

_MOST_SHAPES = 3


def wrap(ids: np.ndarray, grad: Grad, found: Like) -> Any:
    """A new proxy that holds `ids`."""
    return found.cls(current().new(ids, found.dtype, grad, found.strides), found.device)


def zeros(found: Like) -> Any:
    current().check_size(current().lanes * math.prod(found.shape))
    return wrap(np.zeros((current().lanes, *found.shape), np.int32), Grad.NONE, found)


def unset(found: Like) -> Any:
    """What `empty` gives."""
    current().check_size(current().lanes * math.prod(found.shape))
    return wrap(_spread(current().unset_value(found.dtype), found.shape), Grad.NONE, found)


def shaped(found: Like, shape: Sequence[int], dtype: torch.dtype | None = None) -> Like:
    """The same kind of proxy, dense, with another shape or dtype."""
    return found._replace(
        shape=tuple(shape), strides=dense_strides(tuple(shape)), dtype=dtype or found.dtype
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
        if dtype is None or x.items is not None:
            return operand(x.single(), dtype)
        return tracer.constant(torch.from_numpy(x.now()).to(dtype)), Grad.NONE, dtype
    if dtype is not None and isinstance(x, numbers.Real | np.bool_):
        return tracer.number(x.item() if isinstance(x, np.generic) else x, dtype), Grad.NONE, dtype
    values = x if isinstance(x, torch.Tensor) else torch.from_numpy(_numeric(x))
    first = values.flatten()[:1]
    if first.count_nonzero() and (values == first).all():  # One id serves a whole fill.
        one = tracer.number(first.item(), values.dtype)
        return _spread(one, tuple(values.shape)), Grad.NONE, values.dtype
    return tracer.constant(values[None]), Grad.NONE, values.dtype


def cast_ids(ids: np.ndarray, given: torch.dtype, wanted: torch.dtype) -> np.ndarray:
    """The same values' ids in another dtype. A cut stays on the ids, where it can be undone."""
    if given == wanted or not ids.any():
        return ids
    tracer = current()
    rule = Rule("cast", (), wanted)
    result = tracer.record(Kind.POINTWISE, rule, [ids & ~CUT], ids.shape[1:], wanted)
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
    if isinstance(b, Lanes):
        return pointwise(
            "add", found, a, -apply(float if found.dtype.is_floating_point else int, b)
        )
    if isinstance(b, Proxy) or not found.dtype.is_floating_point:
        own = like_proxy(b) if isinstance(b, Proxy) else shaped(found, np.shape(b))
        return pointwise(
            "add", found, a, pointwise("negative", shaped(own, own.shape, found.dtype), b)
        )
    return pointwise("add", found, a, -(float(b) if np.ndim(b) == 0 else np.asarray(b, float)))


def power(found: Like, x: Any, exponent: Any) -> Any:
    if isinstance(exponent, numbers.Real) and float(exponent) in range(-2, 5):
        return pointwise("whole_power", found, x, static=(int(float(exponent)),))
    if isinstance(exponent, float) and abs(exponent) == 0.5:
        return pointwise("sqrt" if exponent > 0 else "rsqrt", found, x)
    return pointwise("pow", found, x, exponent)


def clamp(found: Like, x: Any, low: Any, high: Any) -> Any:
    for side, bound in enumerate((low, high)):
        if bound is not None:
            is_tensor = isinstance(bound, TracedTensor | torch.Tensor)
            x = pointwise(clamp_rules(is_tensor)[side], found, x, bound)
    return x


def require(name: str, x: Any, bound: Any, error: Exception) -> None:
    """Have each call raise `error` unless `name(x, bound)` is false for every element."""
    if isinstance(x, Proxy):
        tracer, found = current(), shaped(like_proxy(x), x.region.shape, torch.bool)
        failed = masked(pointwise(name, found, x, bound, compute=x.region.storage.dtype), found)
        if tracer.handlers:
            cause = f"this line may raise {error!r} on some data, where the function could catch it"
            error = refusal(cause, tracer.site(), "Test the value with `if` in place of `try`.")
        tracer.checks.append((tracer.nest.top, tracer.read(failed.region)[0], error))


def require_no_overflow(result: Proxy, *operands: Any) -> None:
    """Python raises where finite floats give an infinity."""
    found = like_proxy(result)
    size = pointwise("abs", found, result)
    for x in operands:  # One that is not finite makes this NaN, which equals nothing.
        size = pointwise("add", found, size, pointwise("multiply", found, x, 0))
    require("eq", size, math.inf, OverflowError("math range error"))


def check_fits(value: Any, dtype: torch.dtype, in_numpy: bool = False) -> None:
    """Arithmetic wraps a number beyond a dtype, but storing one raises. The library says what."""
    if isinstance(value, Lanes) and value.items is None:
        for end in (value.now().min(), value.now().max()):
            check_fits(value.real(end), dtype, in_numpy)
    elif type(value) in (int, float):
        low, high = (-65504, 65504) if dtype.is_floating_point else (0, 127)
        if not low <= value <= high:
            cell = torch.empty(1, dtype=dtype, device="cpu")
            (cell.numpy() if in_numpy else cell)[0] = value


def masked(x: Any, found: Like) -> Any:
    """`x` where the running side of an `if` is taken, and zero elsewhere."""
    mask = current().nest.mask
    return x if mask is None else pointwise(BRANCH, found, found.cls(mask.condition), x, 0)


def reduce(name: str, found: Like, x: Proxy, axes: Any, compute: torch.dtype | None = None) -> Any:
    """Reduce over some axes (None: all) with a rule on the last axis, or with "mean"."""
    tracer, shape = current(), x.region.shape
    ids, grad = tracer.read(x.region)
    every = range(len(shape))
    chosen = (
        every if axes is None or not shape else [a % len(shape) for a in np.ravel(axes).tolist()]
    )
    order = [0, *(1 + a for a in every if a not in chosen), *(1 + a for a in sorted(chosen))]
    count = math.prod(shape[a] for a in chosen)
    terms = ids.transpose(order).reshape((tracer.lanes, *found.shape, count))
    if name == "mean":
        total = _reduced("sum", found._replace(dtype=wide(found.dtype)), terms, grad, compute)
        return pointwise("true_divide", found, total, count)
    return _reduced(name, found, terms, grad, compute)


def _reduced(name: str, found: Like, terms: np.ndarray, grad: Grad, compute: Any) -> Any:
    rule = Rule(name, (-1,), compute or wide(found.dtype))
    return wrap(current().record(Kind.REDUCE, rule, [terms], found.shape, found.dtype), grad, found)


def block(name: str, found: Like, *args: Any, static: Any = (), compute: Any = None) -> Any:
    """Apply a rule to whole operands."""
    read = [operand(x, None) for x in args]
    rule = Rule(name, static, compute or wide(found.dtype))
    ids = current().record(Kind.BLOCK, rule, [ids for ids, _, _ in read], found.shape, found.dtype)
    return wrap(ids, max(grad for _, grad, _ in read), found)


def is_ragged(name: str, *args: Any) -> bool:
    """Whether this line's operands come in many shapes. Each would be a step of its own."""
    tracer = current()
    key = tracer.site(), name
    if key not in tracer.choices.ragged:
        tracer.shapes[key].add(tuple(tuple(x.shape) for x in args))
        if len(tracer.shapes[key]) <= _MOST_SHAPES:
            return False
        tracer.choices.ragged.add(key)
        raise Restart
    return True


def matmul(found: Like, a: Any, b: Any) -> Any:
    """As one op or, where that suits, as sums of products, which may have any lengths."""
    is_dot = a.ndim == b.ndim == 1
    is_thin = math.prod(found.shape) * a.shape[-1] <= 8 * (math.prod(a.shape) + math.prod(b.shape))
    if not is_dot and not (is_thin and is_ragged("matmul", a, b)):
        return block("matmul", found, a, b)
    if b.ndim > 1:
        a, b = (
            (a, b.swapaxes(-1, -2))
            if a.ndim == 1
            else (a[..., None, :], b.swapaxes(-1, -2)[..., None, :, :])
        )
    products = shaped(found, (*found.shape, a.shape[-1]), wide(found.dtype))
    return reduce("sum", found, pointwise("multiply", products, a, b), -1)


def _numeric(value: Any) -> np.ndarray:
    array = np.array(value, order="C")
    like(array)
    return array


def _spread(ids: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    lanes, own = len(ids), ids.shape[1:]
    if own == shape:
        return ids
    return spread(ids.reshape((lanes, *(1,) * (len(shape) - len(own)), *own)), (lanes, *shape))
