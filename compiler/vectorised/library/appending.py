"""Lists of tensors that a loop appends to, and that are then stacked."""

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from loopgrad.compiler.vectorised.ir import statements as ir
from loopgrad.compiler.vectorised.ir.formulas import Axis, Formula, count, sizes
from loopgrad.compiler.vectorised.ir.statements import Buffer, Place, Unfit
from loopgrad.compiler.vectorised.library import containers
from loopgrad.compiler.vectorised.library.containers import Packed, Pile
from loopgrad.compiler.vectorised.values import arithmetic, dispatch, merging, tensors
from loopgrad.compiler.vectorised.values import symbols as s
from loopgrad.compiler.vectorised.values.builder import Builder, Restart
from loopgrad.compiler.vectorised.values.tensors import Storage, Traced
from loopgrad.interop.specs import dense_strides

_SHORT = 4  # A loop that appends this many items is unrolled.


def append(b: Builder, items: Any, x: Any) -> None:
    outline = merging.outline_of(x := tensors.definite(b, x))
    is_tensor = outline is not None and outline.kind is Tensor and not outline.is_loose
    if isinstance(items, Packed):
        if not is_tensor:
            raise Unfit("a branch appends what is no tensor")
        return _pack(b, items, x)
    owned = b.owned.get(id(items))
    axes = b.loops[len(owned.loops) :] if owned else ()
    if not (owned and axes and is_tensor):
        return containers.changing(b, items).append(x)
    if not containers.is_same_mask(owned.mask, b.mask):
        if items or owned.origin in b.lessons.packed:
            raise Unfit("a branch appends to a list that is not empty")
        b.lessons.packed.add(owned.origin)
        raise Restart
    pile = owned.piles[-1] if owned.piles and owned.piles[-1].axes[0] is axes[0] else None
    is_odd = pile is not None and pile.axes != axes
    if is_odd or not owned.read_in.isdisjoint(axes) or count(axes) <= _SHORT:
        b.needs_unrolled(axes[:1], "a loop both reads a list and appends to it")
    if pile is None:
        owned.piles.append(pile := Pile(axes))
        items.append(pile)
        b.undos += owned.piles.pop, items.pop
    pile.parts.append(_rows(b, x, sizes(axes), owned.loops))
    b.undos.append(pile.parts.pop)
    return _store(b, pile.parts[-1], [*map(Formula.of, axes)], x, None)


def _rows(b: Builder, like: Traced, counts: tuple[int, ...], loops: tuple[Axis, ...]) -> Traced:
    buffer = Buffer((*counts, *like.shape), like.dtype, loops, is_pythons=True)
    b.prologue.append(ir.Make(buffer, None, loops=loops))
    storage = Storage(buffer, None)
    return Traced(storage, Place.whole(buffer), dense_strides(buffer.shape), like.device)


def _store(b: Builder, rows: Traced, row: list[Formula], x: Traced, mask: Any) -> None:
    """The row is a copy, where Python's list would hold the tensor itself."""
    buffer, own = rows.storage.buffer, tuple(map(Axis, x.shape))
    for source in x.storage.family:
        source.is_listed = True
        if not source.written_in.isdisjoint({*b.loops} - {*source.buffer.loops}):
            raise Unfit(tensors.SHARED)
    place = Place(buffer, buffer.shape, (*row, *map(Formula.of, own)), own)
    b.add(ir.Write(place, tensors.held(b, x), mask))
    rows.storage.version += 1
    rows.storage.copy_of([x.storage])


def _pack(b: Builder, items: Packed, x: Traced) -> None:
    length = tensors.number(b, items.count)
    more = arithmetic.compute(b, operator.add, length, 1)
    bound = count(b.loops[len(items.loops) :])
    key: Hashable = b.path, items.origin, bound
    if items.rows is None:
        items.rows = _rows(b, x, (arithmetic.guessed_room(b, key, bound),), items.loops)
    if (x.shape, x.dtype) != (items.rows.shape[1:], items.rows.dtype):
        raise Unfit("a branch appends tensors of different shapes")
    fits = arithmetic.compute(b, operator.le, more, items.rows.shape[0])
    s.require(b, fits, s.value_of(b, more), room=key)
    _store(b, items.rows, [s.formula_of(length)], x, s.mask_value(b, b.mask))
    dispatch.assign(b, items.count, more)


def is_filled_by_loops(b: Builder, x: Any) -> bool:
    return isinstance(x, Packed) or (id(x) in b.owned and bool(b.owned[id(x)].piles))


def join(b: Builder, fn: Any, items: Any, dim: int = 0) -> Traced:
    """`torch.stack` or `torch.cat`, of such a list."""
    if isinstance(items, Packed):
        return _stacked(b, fn, items, dim)
    owned = b.owned[id(items)]
    owned.read_in.update(b.loops)
    if any(pile.axes[0] in b.loops for pile in owned.piles):
        containers.used(b, items)

    def whole(parts: list[Tensor], rank: int) -> Tensor:
        rows = torch.stack(parts, rank).flatten(0, rank)
        at = dim % (rows.ndim - (fn is not torch.stack))
        rows = rows.movedim(0, at)
        return (rows if fn is torch.stack else rows.flatten(at, at + 1)).contiguous()

    blocks = [
        dispatch.run(b, whole, (x.parts, len(x.axes)), {}, x.parts[0].device)
        if isinstance(x, Pile)
        else dispatch.run(b, fn, ([x], dim), {}, x.device)
        for x in (tensors.lift(b, item) for item in items)
    ]
    return dispatch.run(b, torch.cat, (blocks, dim), {}, blocks[0].device)


def _stacked(b: Builder, fn: Any, items: Packed, dim: int) -> Traced:
    if fn is not torch.stack or items.rows is None or dim != 0:
        raise Unfit("a list that a branch fills is joined otherwise than along a new first axis")
    length, (room, *others) = tensors.number(b, items.count), items.rows.shape
    s.require(b, arithmetic.compute(b, operator.gt, length, 0))
    axes = Axis(room, length=length), *map(Axis, others)
    return tensors.new(b, tensors.read(b, items.rows), axes, device=items.rows.device)
