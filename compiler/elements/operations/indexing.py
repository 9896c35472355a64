"""`x[index]` and `x[index] = value`."""

import functools
import operator
from typing import Any, NamedTuple

import numpy as np
import torch

from loopgrad.compiler.elements.operations import movement
from loopgrad.compiler.elements.operations.arithmetic import shaped, wrap
from loopgrad.compiler.elements.operations.selections import Selection
from loopgrad.compiler.elements.operations.standins import like_proxy, numbered
from loopgrad.compiler.elements.tracing.frames import Unmasked
from loopgrad.compiler.elements.tracing.lanes import Lanes, apply, is_whole, of
from loopgrad.compiler.elements.tracing.memory import View, relative_cells
from loopgrad.compiler.elements.tracing.proxy import (
    Proxy,
    TracedArray,
    TracedScalar,
    TracedTensor,
    is_contiguous,
)
from loopgrad.compiler.elements.tracing.stack import running_site
from loopgrad.compiler.elements.tracing.tracer import Tracer

_MOST_PADDING = 4
_TAKEN = slice(None)  # in place of an index tensor, and told apart by its identity


def getitem(tracer: Tracer, x: Proxy, index: Any) -> Any:
    index = index if isinstance(index, tuple) else (index,)
    if all(map(_is_basic, index)):
        view = _select(tracer, x, index, [])
        if isinstance(x, TracedTensor) or view.shape or any(i is ... for i in index):
            return movement.view_of(tracer, x, view)
        if not view.storage.dtype.is_floating_point:
            return TracedScalar(view).number()
        ids, grad = tracer.heap.read(view)  # A NumPy scalar is a copy.
        return TracedScalar(tracer.heap.new(ids, view.storage.dtype, grad))
    if (taken := _take(tracer, x, index, may_pad=True)) is None:
        return movement.move(tracer, "getitem", operator.getitem, x, index)
    if taken.counts is not None:
        return Selection(tracer, taken.view, taken.cells, taken.axis, taken.counts, like_proxy(x))
    ids, grad = tracer.heap.read(taken.view, taken.cells)
    return wrap(tracer, ids, grad, shaped(like_proxy(x), ids.shape[1:]))


def setitem(tracer: Tracer, x: Proxy, index: Any, value: Any) -> None:
    view, cells = target(tracer, x, index if isinstance(index, tuple) else (index,), value)
    if cells is None and isinstance(value, Proxy) and _is_written(view, value.region):
        return
    movement.assign(
        tracer, view, value, cells, RuntimeError if isinstance(x, TracedTensor) else ValueError
    )


def _is_written(view: View, value: View) -> bool:
    """Whether the value is the target itself, as `x[i] += y` leaves it."""
    if view.storage is not value.storage or view[2:] != value[2:] or not view.storage.writes:
        return False
    ours, theirs = (x.now() if isinstance(x, Lanes) else x for x in (view.offset, value.offset))
    return np.array_equal(ours, theirs)


def target(
    tracer: Tracer, x: Proxy, index: tuple[Any, ...], value: Any = None
) -> tuple[View, np.ndarray | None]:
    """The view that an index selects, or the cells of one, (lanes or 1, *shape)."""
    if all(map(_is_basic, index)):
        return _select(tracer, x, index, []), None
    if (taken := _take(tracer, x, index, may_pad=value is not None)) is not None:
        if taken.counts is not None:  # Padding repeats a cell, which must get the same value again.
            shape = value.region.shape if isinstance(value, Proxy) else np.shape(value)
            if ((1,) * taken.cells.ndim + tuple(shape))[taken.axis + 1 - taken.cells.ndim] != 1:
                raise Unmasked(running_site())
        return taken.view, taken.cells
    stand_in, _, origin = numbered(tracer, x)
    return x.region, np.asarray(stand_in[movement.known(index)])[None].astype(np.intp) - origin


def _is_basic(i: Any) -> bool:
    if type(i) is slice or i is None or i is ...:
        return True
    if isinstance(i, TracedTensor | TracedScalar):
        return not i.region.shape and i.region.storage.dtype not in (torch.bool, torch.uint8)
    return is_whole(i)


def _select(tracer: Tracer, x: Proxy, index: tuple[Any, ...], taken: list[int]) -> View:
    """The view that ints, slices, None and `...` select. Notes the axes that are `_TAKEN`."""
    view = x.region
    used = sum([i is not None and i is not ... for i in index])
    if used > len(view.shape):
        raise IndexError(f"too many indices for a tensor of dimension {len(view.shape)}")
    steps, axis = [(view.offset, 1)], 0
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
                if i is _TAKEN:
                    taken.append(len(shape))
                i, count, step = _bounds(tracer, i, size)
                if step < 0 and isinstance(x, TracedTensor):
                    raise ValueError("step must be greater than zero")
                shape.append(count)
                strides.append(stride * step)
            else:
                i = _position(tracer, i, size, axis)
            steps.append((i, stride))
            axis += 1
    shape += view.shape[axis:]
    strides += view.strides[axis:]
    offset: Any = sum([(i.now() if type(i) is Lanes else i) * stride for i, stride in steps])
    if type(offset) is not int:
        offset = Lanes(offset, tracer.nest.top, int)
    return View(view.storage, offset, tuple(shape), tuple(strides), view.access, view.detach)


def _whole(i: Any) -> Any:
    if isinstance(i, Proxy):
        if i.region.storage.dtype.is_floating_point:
            raise IndexError("tensors used as indices must be long, int, byte or bool tensors")
        i = i.number()
    return i if isinstance(i, Lanes) and is_whole(i) else operator.index(i)


def _position(tracer: Tracer, i: Any, size: int, axis: int) -> Any:
    i = i if type(i) is int else _whole(i)
    if type(i) is Lanes:
        return Lanes(_in_range(tracer, i.now(), size, axis), tracer.nest.top, int)
    if not -size <= i < size:
        raise IndexError(f"index {i} is out of bounds for dimension {axis} with size {size}")
    return i % size


def _in_range(tracer: Tracer, indices: np.ndarray, size: int, axis: int) -> np.ndarray:
    indices = indices.astype(np.intp, copy=False)
    low, high = (int(indices.min()), int(indices.max())) if indices.size else (0, -1)
    if low < -size or high >= size:
        _position(tracer, low if low < -size else high, size, axis)
    return indices % size if low < 0 else indices


def _bounds(tracer: Tracer, cut: slice, size: int) -> tuple[Any, int, int]:
    """A slice's start, length and step. Only the start may differ between the lanes that go on."""
    ends = [None if end is None else _whole(end) for end in (cut.start, cut.stop)]
    step = 1 if cut.step is None else operator.index(cut.step)
    if step <= 0 or not any(type(end) is Lanes for end in ends):
        chosen = range(*slice(ends[0], ends[1], step).indices(size))
        return chosen.start if chosen else 0, len(chosen), chosen.step
    top = tracer.nest.top
    start, stop = (
        np.full(top.size, default)
        if end is None
        else end.now().astype(np.intp)
        if type(end) is Lanes
        else np.full(top.size, end)
        for end, default in zip(ends, (0, size), strict=True)
    )
    start, stop = (np.clip(np.where(end < 0, end + size, end), 0, size) for end in (start, stop))
    count = apply(int, of(np.maximum(-((start - stop) // step), 0), top, int))
    return Lanes(start, top, int), operator.index(count), step


class _Taken(NamedTuple):
    view: View
    cells: np.ndarray
    axis: int
    counts: Lanes | None  # of the cells along `axis` that are no padding, if those differ


def _take(tracer: Tracer, x: Proxy, index: tuple[Any, ...], may_pad: bool) -> _Taken | None:
    """The cells that index tensors and masks select in each lane, where the result is dense."""
    tensors = [i for i in index if not _is_basic(i)]
    kinds = (torch.int64, torch.int32, torch.bool)
    if not all(
        type(i) in (TracedTensor, TracedArray) and i.region.storage.dtype in kinds for i in tensors
    ):
        return None
    if not all(i.ndim == 1 or (i.ndim and is_contiguous(i.region)) for i in tensors):
        return None
    if not isinstance(x, TracedTensor) and len(tensors) < len(index):  # NumPy has other rules.
        return None
    ranks = {id(i): i.ndim if i.region.storage.dtype is torch.bool else 1 for i in tensors}
    axes: list[int] = []
    view = _select(
        tracer, x, tuple(j for i in index for j in [_TAKEN] * ranks.get(id(i), 0) or [i]), axes
    )
    moving = [stride for n, stride in zip(view.shape, view.strides, strict=True) if n > 1]
    if axes[-1] - axes[0] >= len(axes) or moving != sorted(moving, reverse=True):
        return None

    axis, parts, counts = axes[0], [], None
    may_pad = may_pad and len(tensors) == 1 and isinstance(x, TracedTensor)
    for i in tensors:
        top, values = tracer.nest.top, tracer.evaluate(i.region)
        indexed = slice(axis, axis + ranks[id(i)])
        if values.dtype != bool:
            parts.append(
                (_in_range(tracer, values, view.shape[axis], axis) * view.strides[axis], top)
            )
        elif values.shape[1:] != view.shape[indexed]:
            raise IndexError(
                f"a mask of shape {values.shape[1:]} does not fit {view.shape[indexed]}"
            )
        else:
            cells = relative_cells(view.shape[indexed], view.strides[indexed]).ravel()
            cells, counts = _under_mask(tracer, values, cells, may_pad)
            parts.append((cells, tracer.nest.top))
        axis = indexed.stop
    rows = [tracer.nest.top.take(part, top).T for part, top in parts]
    try:
        rank = max(row.ndim for row in rows)
        aligned = [np.expand_dims(row, tuple(range(row.ndim - 1, rank - 1))) for row in rows]
        picked = functools.reduce(np.add, aligned).T
    except ValueError:
        raise IndexError("the indexing tensors could not be broadcast together") from None
    before, after = (
        relative_cells(view.shape[s], view.strides[s]) for s in (slice(axes[0]), slice(axis, None))
    )
    picked = picked.reshape(len(picked), *[1] * before.ndim, *picked.shape[1:], *[1] * after.ndim)
    cells = picked + before.reshape(*before.shape, *[1] * (rank - 1 + after.ndim))
    return _Taken(view, cells + after if after.ndim else cells, axes[0], counts)


def _under_mask(
    tracer: Tracer, mask: np.ndarray, cells: np.ndarray, may_pad: bool
) -> tuple[np.ndarray, Lanes | None]:
    """The chosen cells in each lane that goes on, and their counts if they had to be padded."""
    top, chosen = tracer.nest.top, np.flatnonzero(mask)
    starts = np.searchsorted(chosen, np.arange(top.size + 1) * cells.size)
    counts = np.diff(starts)
    may_pad = may_pad and top.size > 1 and running_site() not in tracer.choices.branching
    # Far longer selections go apart, so that the padding is bounded.
    sizes = np.sign(counts) + (counts > _MOST_PADDING * counts.mean())
    tracer.nest.split(sizes if may_pad else counts)
    starts, counts = (tracer.nest.top.take(x, top) for x in (starts[:-1], counts))
    steps = np.minimum(np.arange(counts.max()), counts[:, None] - 1)
    picked = cells[chosen[starts[:, None] + steps] % max(1, cells.size)]
    return picked, Lanes(counts, tracer.nest.top, int) if np.ptp(counts) else None
