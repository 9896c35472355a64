"""Operations that only move data: indexing, assignment, views, copies and joins."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from loopgrad.compiler.arithmetic import cast_ids, operand, wrap
from loopgrad.compiler.lanes import Lanes
from loopgrad.compiler.log import ZERO
from loopgrad.compiler.memory import Access, Grad, View
from loopgrad.compiler.proxy import Proxy, TracedArray, TracedScalar, TracedTensor
from loopgrad.compiler.standins import Like, device_of, like, numbered, replace
from loopgrad.compiler.tracer import current


def known(tree: Any) -> Any:
    """Arguments that say where or how much, with their traced parts replaced by real values."""
    return replace(tree, lambda leaf: leaf.value() if isinstance(leaf, Proxy) else leaf)


def view_of(x: Proxy, view: View) -> Proxy:
    """Another proxy on the same storage."""
    if view.access is Access.KEEP and current().cuts_gradients():
        view = view._replace(access=Access.CUT)
    return (TracedTensor if isinstance(x, TracedTensor) else TracedArray)(view, x.device)


def getitem(x: Proxy, index: Any) -> Proxy:
    index = index if isinstance(index, tuple) else (index,)
    view = _select(x, index)
    if view is None:
        return move(operator.getitem, x, index)
    if isinstance(x, TracedArray) and not view.shape and not any(i is ... for i in index):
        ids, grad = current().read(view)  # A NumPy scalar is a copy.
        return TracedScalar(current().new(ids, view.storage.dtype, grad))
    return view_of(x, view)


def setitem(x: Proxy, index: Any, value: Any) -> None:
    index = index if isinstance(index, tuple) else (index,)
    view, cells = _select(x, index), None
    if view is None:
        stand_in, _, origin = numbered(x)
        view, cells = x.region, np.asarray(stand_in[known(index)]).astype(np.int64) - origin
    assign(view, value, cells, RuntimeError if isinstance(x, TracedTensor) else ValueError)


def assign(
    view: View, value: Any, cells: Any = None, error: type[Exception] = RuntimeError
) -> None:
    """Broadcast a value into a view, or into some of its cells."""
    tracer, dtype = current(), view.storage.dtype
    if 0 in view.strides and any(
        n > 1 and not s for n, s in zip(view.shape, view.strides, strict=True)
    ):
        raise error("more than one element of the written-to tensor refers to one memory location")
    ids, grad, given = operand(value, dtype)
    ids, depth = cast_ids(ids, given, dtype), len(tracer.loops)
    shape, own = view.shape if cells is None else cells.shape, ids.shape[depth:]
    if own != shape:
        padded = (1,) * (len(shape) - len(own)) + own
        extra = len(padded) - len(shape)
        if any(n not in (1, m) for n, m in zip(padded, (1,) * extra + shape, strict=True)):
            raise error(f"a value of shape {own} cannot be broadcast to a target of shape {shape}")
        ids = ids.reshape(ids.shape[:depth] + padded[extra:])
    tracer.write(view, ids, grad, cells)


def move(fn: Callable[..., Any], x: Proxy, *args: Any, fill: Any = 0, **kwargs: Any) -> Any:
    """Apply a function that rearranges one tensor, and perhaps pads it with `fill`."""
    stand_in, memory, origin = numbered(x, kwargs.pop("numbers", np.int32))
    result = fn(stand_in, *known(args), **known(kwargs))
    if result is stand_in:
        return x

    def one(moved: Any) -> Proxy:
        found, numbers = like(moved, x.device), np.asarray(moved)
        if np.may_share_memory(numbers, memory):
            offset = x.region.offset + (int(numbers.flat[0]) - origin)
            return view_of(
                x, x.region._replace(offset=offset, shape=found.shape, strides=found.strides)
            )
        found = found._replace(dtype=x.region.storage.dtype)
        ids, grad = np.zeros(current().lanes + found.shape, np.int32), x.region.grad
        if numbers.any():
            padding = numbers == 0
            ids, grad = current().read(
                x.region, np.where(padding, 0, numbers.astype(np.int64) - origin)
            )
        if not numbers.all():
            filler = current().number(fill, found.dtype).flat[0] if fill else ZERO
            ids = np.where(numbers == 0, filler, ids).astype(np.int32)
        return wrap(ids, grad, found)

    return type(result)(map(one, result)) if isinstance(result, tuple | list) else one(result)


def join(fn: Callable[..., Any], parts: Any, *args: Any, **kwargs: Any) -> Proxy:
    """Apply a function that arranges a sequence of tensors into one."""
    tracer, parts = current(), list(parts)
    is_torch = any(isinstance(part, TracedTensor) for part in parts)
    read = [operand(part, None) for part in parts]
    dtypes = {dtype for _, _, dtype in read}
    if is_torch:
        dtype = torch.cat([torch.empty(0, dtype=d) for d in dtypes]).dtype
    else:
        dtype = like(np.concatenate([torch.empty(0, dtype=d).numpy() for d in dtypes])).dtype
    depth = len(tracer.loops)
    flat = [cast_ids(ids, own, dtype).reshape((*tracer.lanes, -1)) for ids, _, own in read]
    ends = list(itertools.accumulate(ids.shape[-1] for ids in flat))
    numbers: list[Any] = [
        np.arange(end - row.shape[-1], end).reshape(ids.shape[depth:])
        for (ids, _, _), row, end in zip(read, flat, ends, strict=True)
    ]
    joined = fn([torch.from_numpy(n) for n in numbers] if is_torch else numbers, *args, **kwargs)
    found = like(joined, device_of(parts))._replace(dtype=dtype)
    ids = np.concatenate(flat, -1)[..., np.asarray(joined)]
    return wrap(ids, max(grad for _, grad, _ in read), found)


def nested(data: Any, found: Like) -> Proxy:
    """A new tensor from nested lists of numbers and proxies."""
    grads = [Grad.NONE]

    def ids_of(item: Any) -> np.ndarray:
        if isinstance(item, list | tuple) and item:
            return np.stack([ids_of(part) for part in item], len(current().loops))
        ids, grad, dtype = operand(item, found.dtype)
        grads.append(grad)
        return cast_ids(ids, dtype, found.dtype)

    ids = ids_of(data).reshape(current().lanes + found.shape)
    return wrap(ids, max(grads), found)


def _select(x: Proxy, index: tuple[Any, ...]) -> View | None:
    """The view that ints, slices, None and `...` select. None for any other index."""
    view = x.region
    if not all(map(_is_basic, index)):
        return None
    used = sum([i is not None and i is not ... for i in index])
    if used > len(view.shape):
        raise IndexError(f"too many indices for a tensor of dimension {len(view.shape)}")
    offset, axis = view.offset, 0
    shape: list[int] = []
    strides: list[int] = []
    for i in index:
        if i is None:
            shape.append(1)
            strides.append(1)
        elif i is ...:
            end = axis + len(view.shape) - used
            shape += view.shape[axis:end]
            strides += view.strides[axis:end]
            axis, used = end, len(view.shape)
        else:
            size, stride = view.shape[axis], view.strides[axis]
            if type(i) is slice:
                i, count, step = _bounds(i, size)
                if step < 0 and isinstance(x, TracedTensor):
                    raise ValueError("step must be greater than zero")
                shape.append(count)
                strides.append(stride * step)
            else:
                i = _position(i, size, axis)
            offset, axis = offset + i * stride, axis + 1
    shape += view.shape[axis:]
    strides += view.strides[axis:]
    return View(view.storage, offset, tuple(shape), tuple(strides), view.access)


def _is_basic(i: Any) -> bool:
    if isinstance(i, int | np.integer | slice | Lanes):
        return type(i) is not bool
    if isinstance(i, TracedTensor | TracedScalar):
        return (
            not i.region.shape
            and i.region.storage.dtype not in (torch.bool, torch.uint8)
            or (isinstance(i, TracedScalar) and i.region.storage.dtype is torch.uint8)
        )
    return i is None or i is ...


def _position(i: Any, size: int, axis: int) -> Any:
    if isinstance(i, Lanes):
        if not -size <= i.values.min() <= i.values.max() < size:
            i.diverge()
        return Lanes(i.values % size, i.loops) if size > 1 else 0
    if isinstance(i, Proxy) and i.region.storage.dtype.is_floating_point:
        raise IndexError("tensors used as indices must be long, int, byte or bool tensors")
    i = operator.index(i)
    if not -size <= i < size:
        raise IndexError(f"index {i} is out of bounds for dimension {axis} with size {size}")
    return i % size


def _bounds(cut: slice, size: int) -> tuple[Any, int, int]:
    """A slice's start, length and step."""
    if not isinstance(cut.start, Lanes):
        chosen = range(*cut.indices(size))
        return chosen.start if chosen else 0, len(chosen), chosen.step
    length, starts = None if cut.stop is None else cut.stop - cut.start, cut.start.values
    if type(length) is not int or length < 1 or starts.min() < 0 or starts.max() + length > size:
        cut.start.diverge(reason="its slices differ in length")
    chosen = range(*slice(0, length, cut.step).indices(length))
    return cut.start, len(chosen), chosen.step
