"""Operations that compute, for tensors, arrays and floats alike. Each logs events."""

import math
import numbers
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from loopgrad.compiler.elements.ir.ids import CUT, spread
from loopgrad.compiler.elements.ir.log import BRANCH, Kind, Rule
from loopgrad.compiler.elements.ir.rules import clamp_rules
from loopgrad.compiler.elements.operations.standins import Like, like_proxy, like_value
from loopgrad.compiler.elements.tracing.frames import Restart
from loopgrad.compiler.elements.tracing.lanes import Lanes, apply
from loopgrad.compiler.elements.tracing.memory import Grad
from loopgrad.compiler.elements.tracing.proxy import Proxy, TracedTensor
from loopgrad.compiler.elements.tracing.stack import running_site
from loopgrad.compiler.elements.tracing.tracer import Tracer
from loopgrad.compiler.errors import Tied, refusal
from loopgrad.interop.specs import dense_strides

_MOST_SHAPES = 3


def wrap(tracer: Tracer, ids: np.ndarray, grad: Grad, like: Like) -> Any:
    """A new proxy that holds `ids`."""
    return like.cls(tracer.heap.new(ids, like.dtype, grad, like.strides), like.device)


def zeros(tracer: Tracer, like: Like) -> Any:
    tracer.limits.check_size(tracer.lanes * math.prod(like.shape))
    return wrap(tracer, np.zeros((tracer.lanes, *like.shape), np.int32), Grad.NONE, like)


def unset(tracer: Tracer, like: Like) -> Any:
    """What `empty` gives."""
    tracer.limits.check_size(tracer.lanes * math.prod(like.shape))
    return wrap(
        tracer, _spread(tracer.journal.unset_value(like.dtype), like.shape), Grad.NONE, like
    )


def shaped(like: Like, shape: Sequence[int], dtype: torch.dtype | None = None) -> Like:
    """The same kind of proxy, dense, with another shape or dtype."""
    return like._replace(
        shape=tuple(shape), strides=dense_strides(tuple(shape)), dtype=dtype or like.dtype
    )


def wide(dtype: torch.dtype) -> torch.dtype:
    """Torch computes 16-bit floats in float32."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def constant(tracer: Tracer, value: Any, device: torch.device | str | None = None) -> Any:
    """A proxy for a real tensor or array that depends on no input."""
    like = (
        like_value(tracer, value)
        if device is None
        else like_value(tracer, value, torch.device(device))
    )
    ids, grad, _ = operand(tracer, value, None)
    return wrap(tracer, ids, grad, shaped(like, like.shape))


def operand(
    tracer: Tracer, x: Any, dtype: torch.dtype | None
) -> tuple[np.ndarray, Grad, torch.dtype]:
    """The ids, gradient and dtype of a proxy or a real value. A Python number takes `dtype`."""
    if isinstance(x, Proxy):
        return *tracer.heap.read(x.region), x.region.storage.dtype
    if isinstance(x, Lanes):
        if dtype is None or x.items is not None:
            return operand(tracer, x.single(), dtype)
        return tracer.journal.constant(torch.from_numpy(x.now()).to(dtype)), Grad.NONE, dtype
    if dtype is not None and isinstance(x, numbers.Real | np.bool_):
        tiny = torch.finfo(dtype).tiny if dtype.is_floating_point and dtype.itemsize > 2 else 0
        if tiny and 0 < abs(float(x)) < tiny:
            tracer.refuse(f"XLA would take {x} for zero", "Use `torch.finfo(dtype).tiny`.")
        return (
            tracer.journal.number(x.item() if isinstance(x, np.generic) else x, dtype),
            Grad.NONE,
            dtype,
        )
    values = x if isinstance(x, torch.Tensor) else torch.from_numpy(_numeric(tracer, x))
    first = values.flatten()[:1]
    if first.count_nonzero() and (values == first).all():  # One id serves a whole fill.
        one = tracer.journal.number(first.item(), values.dtype)
        return _spread(one, tuple(values.shape)), Grad.NONE, values.dtype
    return tracer.journal.constant(values[None]), Grad.NONE, values.dtype


def cast_ids(
    tracer: Tracer, ids: np.ndarray, given: torch.dtype, wanted: torch.dtype
) -> np.ndarray:
    """The same values' ids in another dtype. A cut stays on the ids, where it can be undone."""
    if given == wanted or not ids.any():
        return ids
    rule = Rule("cast", (), wanted)
    result = tracer.journal.record(Kind.POINTWISE, rule, [ids & ~CUT], ids.shape[1:], wanted)
    return result | (ids & CUT)


def cast(tracer: Tracer, x: Proxy, like: Like) -> Any:
    """A copy of `x` with `like`'s class, dtype and strides."""
    ids, grad, dtype = operand(tracer, x, None)
    return wrap(tracer, cast_ids(tracer, ids, dtype, like.dtype), grad, like)


def pointwise(
    tracer: Tracer,
    name: str,
    like: Like,
    *args: Any,
    compute: torch.dtype | None = None,
    static: tuple[Hashable, ...] = (),
) -> Any:
    """Apply a rule to each element of the broadcast operands."""
    compute = compute or wide(like.dtype)
    if any(isinstance(x, np.matrix) for x in args):
        tracer.refuse("np.matrix is used in arithmetic with traced values", "Use np.asarray.")
    read = [operand(tracer, x, compute) for x in args]
    operands = [_spread(ids, like.shape) for ids, _, _ in read]
    rule = Rule(name, static, compute)
    ids = tracer.journal.record(Kind.POINTWISE, rule, operands, like.shape, like.dtype)
    return wrap(tracer, ids, max([grad for _, grad, _ in read]), like)


def subtract(tracer: Tracer, like: Like, a: Any, b: Any) -> Any:
    """As an addition, so that a chain of `-=` is a sum too."""
    if isinstance(b, Lanes):
        return pointwise(
            tracer, "add", like, a, -apply(float if like.dtype.is_floating_point else int, b)
        )
    if isinstance(b, Proxy) or not like.dtype.is_floating_point:
        negated = like_proxy(b) if isinstance(b, Proxy) else shaped(like, np.shape(b))
        return pointwise(
            tracer,
            "add",
            like,
            a,
            pointwise(tracer, "negative", shaped(negated, negated.shape, like.dtype), b),
        )
    return pointwise(
        tracer, "add", like, a, -(float(b) if np.ndim(b) == 0 else np.asarray(b, float))
    )


def power(tracer: Tracer, like: Like, x: Any, exponent: Any) -> Any:
    if isinstance(exponent, numbers.Real) and float(exponent) in range(-2, 5):
        return pointwise(tracer, "whole_power", like, x, static=(int(float(exponent)),))
    if isinstance(exponent, float) and abs(exponent) == 0.5:
        return pointwise(tracer, "sqrt" if exponent > 0 else "rsqrt", like, x)
    return pointwise(tracer, "pow", like, x, exponent)


def clamp(tracer: Tracer, like: Like, x: Any, low: Any, high: Any) -> Any:
    for side, bound in enumerate((low, high)):
        if bound is not None:
            is_tensor = isinstance(bound, TracedTensor | torch.Tensor)
            x = pointwise(tracer, clamp_rules(is_tensor)[side], like, x, bound)
    return x


def require(tracer: Tracer, name: str, x: Any, bound: float, error: Exception) -> None:
    """Have each call raise `error` unless `name(x, bound)` is false for every element."""
    if isinstance(x, Proxy):
        like = shaped(like_proxy(x), x.region.shape, torch.bool)
        failed = masked(
            tracer, pointwise(tracer, name, like, x, bound, compute=x.region.storage.dtype), like
        )
        if tracer.nest.handlers and not isinstance(error, Tied):
            cause = f"this line may raise {error!r} on some data, where the function could catch it"
            error = refusal(cause, running_site(), "Test the value with `if` in place of `try`.")
        tracer.findings.checks.append((tracer.nest.top, tracer.heap.read(failed.region)[0], error))


def require_no_overflow(tracer: Tracer, result: Proxy, *operands: Any) -> None:
    """Python raises where finite floats give an infinity."""
    like = like_proxy(result)
    size = pointwise(tracer, "abs", like, result)
    for x in operands:  # One that is not finite makes this NaN, which equals nothing.
        size = pointwise(tracer, "add", like, size, pointwise(tracer, "multiply", like, x, 0))
    require(tracer, "eq", size, math.inf, OverflowError("math range error"))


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


def masked(tracer: Tracer, x: Any, like: Like) -> Any:
    """`x` where the running side of an `if` is taken, and zero elsewhere."""
    mask = tracer.nest.mask
    return x if mask is None else pointwise(tracer, BRANCH, like, like.cls(mask.condition), x, 0)


def reduce(
    tracer: Tracer, name: str, like: Like, x: Proxy, axes: Any, compute: torch.dtype | None = None
) -> Any:
    """Reduce over some axes (None: all) with a rule on the last axis, or with "mean"."""
    shape = x.region.shape
    ids, grad = tracer.heap.read(x.region)
    every = range(len(shape))
    chosen = (
        every if axes is None or not shape else [a % len(shape) for a in np.ravel(axes).tolist()]
    )
    order = [0, *(1 + a for a in every if a not in chosen), *(1 + a for a in sorted(chosen))]
    count = math.prod(shape[a] for a in chosen)
    terms = ids.transpose(order).reshape((tracer.lanes, *like.shape, count))
    if name == "mean":
        total = _reduced(tracer, "sum", like._replace(dtype=wide(like.dtype)), terms, grad, compute)
        return pointwise(tracer, "true_divide", like, total, count)
    return _reduced(tracer, name, like, terms, grad, compute)


def _reduced(
    tracer: Tracer,
    name: str,
    like: Like,
    terms: np.ndarray,
    grad: Grad,
    compute: torch.dtype | None,
) -> Any:
    rule = Rule(name, (-1,), compute or wide(like.dtype))
    return wrap(
        tracer,
        tracer.journal.record(Kind.REDUCE, rule, [terms], like.shape, like.dtype),
        grad,
        like,
    )


def block(
    tracer: Tracer,
    name: str,
    like: Like,
    *args: Any,
    static: tuple[Hashable, ...] = (),
    compute: torch.dtype | None = None,
) -> Any:
    """Apply a rule to whole operands."""
    read = [operand(tracer, x, None) for x in args]
    rule = Rule(name, static, compute or wide(like.dtype))
    ids = tracer.journal.record(
        Kind.BLOCK, rule, [ids for ids, _, _ in read], like.shape, like.dtype
    )
    return wrap(tracer, ids, max(grad for _, grad, _ in read), like)


def is_ragged(tracer: Tracer, name: str, *args: Any) -> bool:
    """Whether this line's operands come in many shapes. Each would be a step of its own."""
    key = running_site(), name
    if key not in tracer.choices.ragged:
        tracer.findings.shapes[key].add(tuple(tuple(x.shape) for x in args))
        if len(tracer.findings.shapes[key]) <= _MOST_SHAPES:
            return False
        tracer.choices.ragged.add(key)
        raise Restart
    return True


def matmul(tracer: Tracer, like: Like, a: Any, b: Any) -> Any:
    """As one op or, where that suits, as sums of products, which may have any lengths."""
    is_dot = a.ndim == b.ndim == 1
    is_thin = math.prod(like.shape) * a.shape[-1] <= 8 * (math.prod(a.shape) + math.prod(b.shape))
    if not is_dot and not (is_thin and is_ragged(tracer, "matmul", a, b)):
        return block(tracer, "matmul", like, a, b)
    if b.ndim > 1:
        a, b = (
            (a, b.swapaxes(-1, -2))
            if a.ndim == 1
            else (a[..., None, :], b.swapaxes(-1, -2)[..., None, :, :])
        )
    products = shaped(like, (*like.shape, a.shape[-1]), wide(like.dtype))
    return reduce(tracer, "sum", like, pointwise(tracer, "multiply", products, a, b), -1)


def _numeric(tracer: Tracer, value: Any) -> np.ndarray:
    array = np.array(value, order="C")
    like_value(tracer, array)
    return array


def _spread(ids: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    lanes, given = len(ids), ids.shape[1:]
    if given == shape:
        return ids
    return spread(ids.reshape((lanes, *(1,) * (len(shape) - len(given)), *given)), (lanes, *shape))
