"""Operations that only move data: assignment, views, copies and joins."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from loopgrad.compiler.elements.ir.ids import ZERO, spread
from loopgrad.compiler.elements.ir.log import Kind, Rule
from loopgrad.compiler.elements.operations.arithmetic import (
    cast_ids,
    check_fits,
    operand,
    shaped,
    wrap,
)
from loopgrad.compiler.elements.operations.standins import (
    Like,
    device_of,
    like_value,
    numbered,
    remembered,
)
from loopgrad.compiler.elements.tracing.lanes import Lanes
from loopgrad.compiler.elements.tracing.memory import Access, Grad, View
from loopgrad.compiler.elements.tracing.proxy import Proxy, TracedArray, TracedScalar, TracedTensor
from loopgrad.compiler.elements.tracing.tracer import Tracer
from loopgrad.compiler.trees import replace


def known(tree: Any) -> Any:
    """Arguments that say where or how much, with real values in place of their traced parts."""
    return replace(tree, _known)


def _known(leaf: Any) -> Any:
    if isinstance(leaf, Proxy):
        return leaf.value()
    return leaf.single(typed=False) if isinstance(leaf, Lanes) else leaf


def view_of(tracer: Tracer, x: Proxy, view: View) -> Proxy:
    """Another proxy on the same storage."""
    if view.access is Access.KEEP and tracer.heap.cuts_gradients():
        view = view._replace(access=Access.CUT)
    return (TracedTensor if isinstance(x, TracedTensor) else TracedArray)(view, x.device)


def assign(
    tracer: Tracer,
    view: View,
    value: Any,
    cells: np.ndarray | None = None,
    error: type[Exception] = RuntimeError,
) -> None:
    """Broadcast a value into a view, or into some of its cells."""
    if 0 in view.strides and any(
        n > 1 and not s for n, s in zip(view.shape, view.strides, strict=True)
    ):
        raise error("more than one element of the written-to tensor refers to one memory location")
    top = tracer.nest.top
    ids, grad = _fitted(
        tracer, value, view, view.shape if cells is None else cells.shape[1:], error
    )
    if cells is not None and len(cells) > 1:
        cells = tracer.nest.top.take(cells, top)
    tracer.heap.write(view, ids, grad, cells)


def accumulate(tracer: Tracer, view: View, cells: np.ndarray, value: Any) -> None:
    """Add a value into some cells, the same in each lane, as often as they are listed."""
    dtype = view.storage.dtype
    ids, grad = _fitted(tracer, value, view, cells.shape, RuntimeError)
    ids = spread(ids, (tracer.lanes, *cells.shape)).reshape(tracer.lanes, -1)
    order = np.argsort(cells, axis=None, kind="stable")
    distinct, starts, counts = np.unique(
        cells.ravel()[order], return_index=True, return_counts=True
    )
    old, old_grad = tracer.heap.read(view, distinct[None])
    rule = Rule("amax" if dtype is torch.bool else "sum", (-1,), dtype)
    for count in np.unique(counts).tolist():
        (chosen,) = np.nonzero(counts == count)
        added = ids[:, order[starts[chosen, None] + np.arange(count)]]
        terms = np.concatenate([old[:, chosen, None], added], -1)
        sums = tracer.journal.record(Kind.REDUCE, rule, [terms], chosen.shape, dtype)
        tracer.heap.write(view, sums, max(grad, old_grad), distinct[None, chosen])


def _fitted(
    tracer: Tracer, value: Any, view: View, shape: tuple[int, ...], error: type[Exception]
) -> tuple[np.ndarray, Grad]:
    check_fits(value, view.storage.dtype, in_numpy=error is ValueError)
    ids, grad, given = operand(tracer, value, view.storage.dtype)
    ids, value_shape = cast_ids(tracer, ids, given, view.storage.dtype), ids.shape[1:]
    if value_shape != shape:
        padded = (1,) * (len(shape) - len(value_shape)) + value_shape
        extra = len(padded) - len(shape)
        if any(n not in (1, m) for n, m in zip(padded, (1,) * extra + shape, strict=True)):
            raise error(
                f"a value of shape {value_shape} cannot be broadcast to a target of shape {shape}"
            )
        ids = ids.reshape(len(ids), *padded[extra:])
    return ids, grad


class _Moved(NamedTuple):
    """One result of a function that rearranges a tensor: a view of it, or a copy of some cells."""

    like: Like
    offset: int
    cells: np.ndarray | None
    padding: np.ndarray | None


def move(
    tracer: Tracer,
    name: str,
    fn: Callable[..., Any],
    x: Proxy,
    *args: Any,
    fill: float = 0,
    **kwargs: Any,
) -> Any:
    """Apply a function that rearranges one tensor, and perhaps pads it with `fill`."""
    numbers, (args, kwargs) = kwargs.pop("numbers", np.int32), known((args, kwargs))

    def find() -> tuple[Any, list[_Moved]]:
        stand_in, memory, origin = numbered(tracer, x, numbers)
        result = fn(stand_in, *args, **kwargs)
        if result is stand_in:
            return None, []
        several = isinstance(result, tuple | list)
        parts = result if several else [result]
        return type(result) if several else None, [
            _moved(tracer, y, x, memory, origin) for y in parts
        ]

    kind, parts = remembered(tracer, ("move", name, x, args, kwargs), find)
    results = [_apply(tracer, part, x, fill) for part in parts]
    return kind(results) if kind else results[0] if results else x


def _moved(tracer: Tracer, result: Any, x: Proxy, memory: np.ndarray, origin: int) -> _Moved:
    like, numbers = (
        like_value(tracer, result, x.device)._replace(dtype=x.region.storage.dtype),
        np.asarray(result),
    )
    if np.may_share_memory(numbers, memory):
        return _Moved(like, int(numbers.flat[0]) - origin, None, None)
    padding = numbers == 0
    cells = np.where(padding, 0, numbers.astype(np.intp) - origin)[None]
    return _Moved(like, 0, cells, padding if padding.any() or not padding.size else None)


def _apply(tracer: Tracer, moved: _Moved, x: Proxy, fill: float) -> Any:
    view, (like, offset, cells, padding) = x.region, moved
    if cells is None:
        offset = view.offset + offset if offset else view.offset
        return view_of(
            tracer, x, view._replace(offset=offset, shape=like.shape, strides=like.strides)
        )
    if padding is not None and padding.all():
        ids, grad = np.zeros((tracer.lanes, *like.shape), np.int32), view.grad
    else:
        ids, grad = tracer.heap.read(view, cells)
    if padding is not None:
        ids = np.where(padding, tracer.journal.number(fill, like.dtype)[0] if fill else ZERO, ids)
    result = wrap(tracer, ids, grad, like)
    return (
        result.number() if like.cls is TracedScalar and not like.dtype.is_floating_point else result
    )


def pad(tracer: Tracer, x: Proxy, widths: Sequence[int], fill: float, like: Like) -> Proxy:
    """Put a constant border around the last axes, whose widths come in torch's order."""
    tracer.limits.check_size(tracer.lanes * math.prod(like.shape))
    ids, grad = tracer.heap.read(x.region)
    padded = np.full((len(ids), *like.shape), tracer.journal.number(fill, like.dtype)[0])
    inside = [slice(w, w + n) for w, n in zip(widths[::2], ids.shape[::-1], strict=False)]
    padded[(slice(None),) * (ids.ndim - len(inside)) + tuple(inside[::-1])] = ids
    return wrap(tracer, padded, grad, like)


def join(
    tracer: Tracer, name: str, fn: Callable[..., Any], parts: Any, *args: Any, **kwargs: Any
) -> Proxy:
    """Apply a function that arranges a sequence of tensors into one."""
    parts = list(parts)
    read = _read_together(tracer, parts) or [operand(tracer, part, None) for part in parts]
    shapes, dtypes = [ids.shape[1:] for ids, _, _ in read], {dtype for _, _, dtype in read}
    is_torch = any(isinstance(part, TracedTensor) for part in parts)

    def find() -> tuple[Like, np.ndarray | None]:
        convert: Any = torch.from_numpy if is_torch else np.asarray
        ends = itertools.accumulate(map(math.prod, shapes))
        numbers = [
            np.arange(end - math.prod(s), end).reshape(s)
            for s, end in zip(shapes, ends, strict=True)
        ]
        joined = fn([convert(n) for n in numbers], *args, **kwargs)
        empties = [torch.empty(0, dtype=dtype) for dtype in dtypes]
        promoted = torch.cat(empties) if is_torch else np.concatenate([e.numpy() for e in empties])
        order = np.asarray(joined)
        is_in_order = (np.diff(order.ravel()) == 1).all()
        return like_value(tracer, joined)._replace(
            dtype=like_value(tracer, promoted).dtype
        ), None if is_in_order else order

    key = "join", name, is_torch, repr(shapes), repr(dtypes), args, kwargs
    like, order = remembered(tracer, key, find)
    flat = [
        cast_ids(tracer, ids, given, like.dtype).reshape(tracer.lanes, -1) for ids, _, given in read
    ]
    ids = np.concatenate(flat, 1)
    ids = ids.reshape(len(ids), *like.shape) if order is None else ids.take(order, 1)
    return wrap(
        tracer, ids, max(grad for _, grad, _ in read), like._replace(device=device_of(parts))
    )


def _read_together(tracer: Tracer, parts: list[Any]) -> list[tuple[np.ndarray, Grad, torch.dtype]]:
    """With one read, views that are evenly spaced in one storage, as a loop's slices often are."""
    if len(parts) < 3 or not all(isinstance(x, Proxy) for x in parts):
        return []
    first, *_ = views = [x.region for x in parts]
    alike = (v.storage is first.storage and v[2:] == first[2:] for v in views)
    if not all(alike) or not all(type(view.offset) is int for view in views):
        return []
    step = views[1].offset - first.offset
    if any(view.offset != first.offset + i * step for i, view in enumerate(views)):
        return []
    whole = first._replace(shape=(len(views), *first.shape), strides=(step, *first.strides))
    ids, grad = tracer.heap.read(whole)
    return [(part, grad, first.storage.dtype) for part in ids.swapaxes(0, 1)]


def nested(tracer: Tracer, data: Any, like: Like) -> Proxy:
    """A new tensor from nested lists of numbers and proxies."""
    grads = [Grad.NONE]

    def ids_of(item: Any) -> np.ndarray:
        if isinstance(item, list | tuple) and item:
            return np.stack([ids_of(part) for part in item], 1)
        ids, grad, dtype = operand(tracer, item, like.dtype)
        grads.append(grad)
        return cast_ids(tracer, ids, dtype, like.dtype)

    ids = ids_of(data).reshape((tracer.lanes, *like.shape))
    return wrap(tracer, ids, max(grads), shaped(like, like.shape))
