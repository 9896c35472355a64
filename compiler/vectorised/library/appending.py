"""Lists of tensors that a loop appends to, and that are then stacked."""

import functools
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loopgrad.compiler.vectorised.ir import statements as ir
from loopgrad.compiler.vectorised.ir.formulas import Axis, Formula, count, sizes
from loopgrad.compiler.vectorised.ir.statements import Buffer, Place, Unfit
from loopgrad.compiler.vectorised.library import containers
from loopgrad.compiler.vectorised.library.containers import Packed, Pile
from loopgrad.compiler.vectorised.values import arithmetic, dispatch, merging, rows, tensors
from loopgrad.compiler.vectorised.values import symbols as s
from loopgrad.compiler.vectorised.values.builder import Builder, Restart
from loopgrad.compiler.vectorised.values.tensors import Storage, Traced
from loopgrad.interop.specs import dense_strides

_NUMBERS = bool, int, float, np.float32, np.float64, np.int64
_SHORT = 4  # A loop that appends this many items is unrolled.


def append(b: Builder, items: Any, x: Any) -> None:
    value_type = merging.type_of(x := tensors.definite(b, x))
    is_tensor = value_type is not None and value_type.kind is Tensor and not value_type.is_loose
    if isinstance(items, Packed):
        if not is_tensor:
            raise Unfit("a branch appends what is no tensor")
        return _pack(b, items, x)
    owned = containers.owner_of(b, items)
    axes = b.loops[len(owned.loops) :] if owned else ()
    is_array = value_type is not None and value_type.kind is np.ndarray
    is_number = s.is_number(x) and s.kind_of(x) in _NUMBERS and not s.is_static(x)
    if not (owned and axes and (is_tensor or is_array or is_number)):
        return containers.changing(b, items).append(x)
    if not containers.is_same_mask(owned.mask, b.mask):
        if items or not is_tensor or owned.origin is None or owned.origin in b.hints.packed:
            raise Unfit("a branch appends to a list that is not empty")
        b.hints.packed.add(owned.origin)
        raise Restart
    pile = owned.piles[-1] if owned.piles and owned.piles[-1].axes[0] is axes[0] else None
    is_odd = pile is not None and pile.axes != axes
    if is_odd or not owned.read_in.isdisjoint(axes) or count(axes) <= _SHORT:
        b.needs_unrolled(axes[:1], "a loop both reads a list and appends to it")
    if pile is None:
        b.undos += (functools.partial(_refill, x, [*x]) for x in (items, owned.piles))
        owned.piles.append(pile := Pile(axes))
        items.append(pile)
        if id(items) in b.state.seen:
            b.has_changed_objects = True
            b.sandbox.writes.note(items)
    if is_number:
        pile.kinds[len(pile.parts)], x = s.kind_of(x), tensors.new(b, s.value_of(b, x))
    pile.parts.append(_rows(b, x, sizes(axes), owned.loops))
    b.undos.append(pile.parts.pop)
    return _store(b, pile.parts[-1], [*map(Formula.of, axes)], x, None)


def _refill(target: list[Any], items: list[Any]) -> None:
    target[:] = items


def _rows(b: Builder, like: Traced, counts: tuple[int, ...], loops: tuple[Axis, ...]) -> Traced:
    buffer = Buffer((*counts, *like.shape), like.dtype, loops, is_pythons=True)
    b.prologue.append(ir.Make(buffer, None, loops=loops))
    storage = Storage(buffer, None)
    return Traced(storage, Place.whole(buffer), dense_strides(buffer.shape), like.device, like.kind)


def _store(b: Builder, stack: Traced, row: list[Formula], x: Traced, mask: Any) -> None:
    """The row is a copy, where Python's list would hold the tensor itself."""
    buffer, own = stack.storage.buffer, tuple(map(Axis, x.shape))
    for source in x.storage.family:
        source.is_listed = True
        if not source.written_in.isdisjoint({*b.loops} - {*source.buffer.loops}):
            raise Unfit(*tensors.SHARED)
    place = Place(buffer, buffer.shape, (*row, *map(Formula.of, own)), own)
    b.add(ir.Write(place, tensors.held(b, x), mask))
    stack.storage.version += 1
    stack.storage.copy_of([x.storage])


def _pack(b: Builder, items: Packed, x: Traced) -> None:
    length = tensors.number(b, items.count)
    more = arithmetic.compute(b, operator.add, length, 1)
    bound = count(b.loops[len(items.loops) :])
    key = items.key
    if items.rows is None:
        bound = max(bound, b.hints.capacities.get(key, 0))  # Another `append` may add to it.
        is_dense = b.of_sizes and all(s.is_static(y) or y.form in b.of_sizes for y in b.mask)
        capacity = max(2, bound) if is_dense else arithmetic.guessed_capacity(b, key, bound)
        items.rows = _rows(b, x, (capacity,), items.loops)
    if (x.shape, x.dtype) != (items.rows.shape[1:], items.rows.dtype):
        raise Unfit("a branch appends tensors of different shapes")
    fits = arithmetic.compute(b, operator.le, more, items.rows.shape[0])
    s.require(b, fits, s.value_of(b, more), capacity=key)
    _store(b, items.rows, [s.formula_of(length)], x, s.mask_value(b, b.mask))
    dispatch.assign(b, items.count, more)


def is_filled_by_loops(b: Builder, x: Any) -> bool:
    if type(x) in (list, tuple) and len(x) > _SHORT and rows.row_at(x, Formula()) is not None:
        return True
    return isinstance(x, Packed) or (id(x) in b.owned and bool(b.owned[id(x)].piles))


def join(b: Builder, fn: Any, items: Any, dim: int = 0) -> Traced:
    """`torch.stack` or `torch.cat`, of such a list."""
    if isinstance(items, Packed):
        return _stacked(b, fn, items, dim)
    if any(isinstance(x, Pile) and (x.kinds or x.parts[0].kind is not Tensor) for x in items):
        raise Unfit(f"`{fn.__name__}` gets numbers or NumPy arrays", "Use `torch.tensor`.")
    if (owned := containers.owner_of(b, items)) is not None:
        owned.read_in.update(b.loops)
        if any(pile.axes[0] in b.loops for pile in owned.piles):
            containers.used(b, items)
    if rows.row_at(items, Formula()) is not None:
        items = [Pile((Axis(len(items)),), [rows.stacked(b, items)])]

    def whole(parts: list[Tensor], rank: int) -> Tensor:
        flat = torch.stack(parts, rank).flatten(0, rank)
        at = dim % (flat.ndim - (fn is not torch.stack))
        flat = flat.movedim(0, at)
        return (flat if fn is torch.stack else flat.flatten(at, at + 1)).contiguous()

    blocks = [
        dispatch.run(b, whole, (x.parts, len(x.axes)), {}, x.parts[0].device)
        if isinstance(x, Pile)
        else dispatch.run(b, fn, ([x], dim), {}, x.device)
        for x in (tensors.lift(b, item) for item in items)
    ]
    return dispatch.run(b, torch.cat, (blocks, dim), {}, blocks[0].device)


def _stacked(b: Builder, fn: Any, items: Packed, dim: int) -> Traced:
    if fn is not torch.stack or items.rows is None:
        raise Unfit("a list that a branch fills is joined otherwise than by `stack`")
    length, (capacity, *others) = tensors.number(b, items.count), items.rows.shape
    s.require(b, arithmetic.compute(b, operator.gt, length, 0))
    moved = dispatch.run(b, Tensor.movedim, (items.rows, 0, dim), {}, items.rows.device)
    axes = [*map(Axis, others)]
    axes.insert(dim % len(moved.shape), Axis(capacity, length=length))
    return tensors.new(b, tensors.read(b, moved), axes, device=moved.device)
