"""Lists whose layout data decides: a branch appends to them, or their items' lengths change.

Each `append` has a row for every iteration, with a flag that says whether it has happened. So no
iteration waits for another, and the list is what a mask selects from those rows.
"""

import functools
import itertools
import operator as op
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loopgrad.compiler.trees import replace
from loopgrad.compiler.vectorised.ir.formulas import Axis, count, sizes
from loopgrad.compiler.vectorised.ir.statements import Unfit
from loopgrad.compiler.vectorised.values import (
    dispatch,
    indexing,
    ragged,
    rows,
    selections,
    tensors,
    views,
)
from loopgrad.compiler.vectorised.values import symbols as s
from loopgrad.compiler.vectorised.values.arithmetic import compute
from loopgrad.compiler.vectorised.values.builder import Builder
from loopgrad.compiler.vectorised.values.tensors import Traced


class Column(NamedTuple):
    """One tensor or number of each item, which may be a tuple of several."""

    rows: Traced  # with zeros for padding, and one position where an item only repeats it
    shape: tuple[int, ...]  # of an item, by its capacities
    lengths: dict[int, Traced]  # by dimension, for each row
    kind: type  # of the items


class Rows(NamedTuple):
    """Those of one `append`, with a dimension for each loop, or those of all, with just one."""

    axes: tuple[Axis, ...]
    present: Traced
    is_full: bool  # Every row is present.
    columns: list[Column]
    outline: Any  # an item, with each column's number in the place of its value
    source: Any = None  # the mask and the item of its `append`


@dataclass(eq=False)
class Packed:
    """In place of such a list."""

    loops: tuple[Axis, ...]
    mask: tuple[Any, ...]
    count: Traced
    parts: list[Rows] = field(default_factory=list)
    read_in: set[Axis] = field(default_factory=set)
    result: tuple[Any, ...] = ()  # the arguments of `_real_list`, once it is handed on

    def __reduce__(self) -> Any:
        """A result's template holds this call, with holes for the tensors."""
        return _real_list, self.result


def new(b: Builder, items: Sequence[Any]) -> Packed:
    packed = Packed(b.loops, b.mask, tensors.new(b, b.known(0, torch.int64), kind=list))
    for x in items:
        append(b, packed, x)
    return packed


def can_hold(x: Any) -> bool:
    """Whether it is a tensor, an array or a number, or a tuple or a list of those."""
    parts = x if type(x) in (tuple, list) else [x]
    return bool(parts) and all(
        s.is_number(y) or (isinstance(y, Traced) and y.kind is not list and not y.is_loose)
        for y in parts
    )


def append(b: Builder, items: Packed, x: Any) -> None:
    axes, columns = b.loops[len(items.loops) :], list[Column]()
    if type(x) is list and (owned := b.owned.pop(id(x), None)):  # The rows would miss a change.
        b.undos.append(functools.partial(b.owned.__setitem__, id(x), owned))
    if not can_hold(x := replace(x, lambda y: tensors.definite(b, tensors.lift(b, y)))):
        raise Unfit(f"a branch appends a {s.kind_of(x).__name__}", "Append tensors or numbers.")
    if not items.read_in.isdisjoint(axes):
        b.needs_unrolled(axes[:1], "a loop reads a list, and then appends to it under a branch")

    def stored(y: Traced, values: Any = None) -> Traced:
        return rows.stored(b, y, tensors.held(b, y) if values is None else values, items.loops)

    def add_column(y: Any) -> int:
        kind = y.kind if isinstance(y, Traced) else s.kind_of(y)
        y = y if isinstance(y, Traced) else tensors.new(b, s.value_of(b, y))
        tensors.check_unaligned(y.place.axes)
        shape, lengths = y.shape, dict[int, Traced]()
        for dim, axis in enumerate(y.place.axes):
            if axis.length is not None:
                lengths[dim] = stored(ragged.as_tensor(b, axis.length, y.device))
                if not any(axis in index.strides for index in y.place.index):
                    y = y.but(place=views.resized(y.place, dim, Axis(1)))
        values = tensors.held(b, y)
        for real in filter(None, (mask, tensors.real_positions(b, y.place.axes))):
            values = b.op("where", real, values, ragged.padding_of(0, y.dtype))
        columns.append(Column(stored(y, values), shape, lengths, kind))
        return len(columns) - 1

    is_full = len(b.mask) == len(items.mask) and all(map(op.is_, b.mask, items.mask))
    mask = s.mask_value(b, b.mask)
    outline = replace(x, add_column)
    flag = tensors.new(b, mask or b.known(True, torch.bool), device=columns[0].rows.device)
    items.parts.append(Rows(axes, stored(flag), is_full, columns, outline, (b.mask, x)))
    b.undos.append(items.parts.pop)
    dispatch.assign(b, items.count, compute(b, op.add, tensors.number(b, items.count), 1))


def length(b: Builder, items: Packed) -> Any:
    is_done = not any(part.axes and part.axes[0] in b.loops for part in items.parts)
    if is_done and b.loops == items.loops and all(part.is_full for part in items.parts):
        return sum(count(part.axes) for part in items.parts)
    return tensors.number(b, items.count)


def _run(b: Builder, fn: Callable[..., Any], *args: Any) -> Any:
    device = next(x for x in (args[0] if type(args[0]) is list else args)).device
    args = replace(args, lambda x: x.but(kind=Tensor) if isinstance(x, Traced) else x)
    with b.grad_mode(True):
        return dispatch.run(b, fn, args, {}, device)


def _type_of(column: Column) -> Any:
    return column.kind, column.rows.dtype, column.rows.device, len(column.shape)


def all_rows(b: Builder, items: Packed) -> Rows:
    """In the order of their appending."""
    parts = items.parts
    items.read_in.update(b.loops)
    if not parts:
        raise Unfit("it looks into a list to which nothing has been appended")
    groups = [[*group] for _, group in itertools.groupby(parts, lambda part: part.axes[:1])]
    kinds = {(repr(x.outline), *map(_type_of, x.columns)) for x in parts}
    if len(kinds) > 1 or any(part.axes != group[0].axes for group in groups for part in group):
        raise Unfit("a list gets items of different kinds, or from loops of different depths")

    def in_order(of: Callable[[Rows], Traced]) -> Traced:
        def interleaved(stacks: list[Tensor], rank: int) -> Tensor:
            if len(stacks) > 1 or not rank:
                return torch.stack(stacks, rank).flatten(0, rank)
            return stacks[0].flatten(0, rank - 1)

        blocks = [_run(b, interleaved, [*map(of, x)], len(x[0].axes)) for x in groups]
        return _run(b, torch.cat, blocks) if blocks[1:] else blocks[0]

    def column(i: int) -> Column:
        own = {id(part): part.columns[i] for part in parts}
        shape = tuple(map(max, zip(*(x.shape for x in own.values()), strict=True)))
        held = (part.columns[i].rows.shape[len(part.axes) :] for part in parts)
        stored = tuple(n if max(found) > 1 else 1 for n, *found in zip(shape, *held, strict=True))

        def values(part: Rows) -> Traced:
            x, lead = part.columns[i], sizes(part.axes)
            whole = _run(b, Tensor.expand, x.rows, (*lead, *map(min, x.shape, stored)))
            fitted = ragged.refitted(b, tensors.held(b, whole), (*lead, *stored))
            return tensors.new(b, fitted, device=whole.device)

        def lengths(dim: int, part: Rows) -> Traced:
            x = part.columns[i]
            if dim in x.lengths:
                return x.lengths[dim]
            return _run(
                b, lambda y: torch.full_like(y, x.shape[dim], dtype=torch.int64), part.present
            )

        changing = (
            dim
            for dim, size in enumerate(shape)
            if any(dim in x.lengths or x.shape[dim] != size for x in own.values())
        )
        found = {dim: in_order(functools.partial(lengths, dim)) for dim in changing}
        joined = in_order(values)
        joined.storage.copy_of(
            x.rows.storage for x in own.values() if x.rows.storage is not joined.storage
        )
        return Column(joined, shape, found, parts[0].columns[i].kind)

    present = in_order(lambda part: part.present)
    is_full = all(x.is_full and not (x.axes and x.axes[0] in b.loops) for x in parts)
    columns = [*map(column, range(len(parts[0].columns)))]
    return Rows((), present, is_full, columns, parts[0].outline)


def item(b: Builder, items: Packed, index: Any) -> Any:
    """`items[index]`, for an integer."""
    if type(index) is int and index == -1 and items.parts:
        (mask, latest), axes = items.parts[-1].source, items.parts[-1].axes
        is_sure = len(mask) <= len(b.mask) and all(map(op.is_, mask, b.mask))
        if is_sure and b.loops == (*items.loops, *axes):
            return latest
    found = all_rows(b, items)
    row = s.whole(indexing.within(b, index, length(b, items), None))
    if not found.is_full:
        rank = ragged.as_tensor(b, row, found.present.device)
        row = tensors.number(b, _run(b, lambda x, n: (x.cumsum(0) <= n).sum(), found.present, rank))
    return row_of(b, found, row)


def row_of(b: Builder, found: Rows, row: Any) -> Any:
    """The item that a row holds."""

    def part(column: Column) -> Any:
        x = rows.at(column.rows, row)
        for dim, lengths in column.lengths.items():
            axis = Axis(max(2, column.shape[dim]), length=tensors.number(b, rows.at(lengths, row)))
            resize = views.repeated if x.shape[dim] == 1 else views.resized
            x = x.but(place=resize(x.place, dim, axis))
        is_number = issubclass(column.kind, s.NUMBERS)
        return (
            tensors.number(b, x, column.kind)
            if is_number
            else x.but(kind=column.kind, overlaps=True)
        )

    return replace(found.outline, lambda i: part(found.columns[i]))


def _only_column(found: Rows) -> Column:
    if type(found.outline) is not int:
        raise Unfit("a list of tuples is joined", "Keep a list for each of their parts.")
    return found.columns[0]


def _with_one_shape(b: Builder, found: Rows, column: Column, but: int | None = None) -> Traced:
    """The rows, with a check that all items have the same length in each dimension but one."""
    x = column.rows
    for dim in column.lengths.keys() - {but}:
        longest = _run(b, lambda n, on: (n * on).max(), column.lengths[dim], found.present)
        is_so = _run(
            b, lambda n, on, m: ((n == m) | ~on).all(), column.lengths[dim], found.present, longest
        )
        s.require(b, tensors.number(b, is_so))
        axis = Axis(max(2, column.shape[dim]), length=tensors.number(b, longest))
        resize = views.repeated if x.shape[dim + 1] == 1 else views.resized
        x = x.but(place=resize(x.place, dim + 1, axis))
    return x


def _selected(b: Builder, found: Rows, x: Traced) -> Traced:
    x = x.but(kind=Tensor)
    return (
        tensors.with_lengths(b, x, x.place.axes)
        if found.is_full
        else indexing.get(b, x, found.present)
    )


def as_table(b: Builder, items: Packed) -> Traced | None:
    """A list of numbers, or of tuples of them, as one stand-in. None for any other."""
    found = all_rows(b, items)
    kinds = {column.kind for column in found.columns}
    if not all(issubclass(kind, s.NUMBERS) for kind in kinds):
        return None
    dtype = functools.reduce(torch.promote_types, (x.rows.dtype for x in found.columns))
    columns = [_run(b, Tensor.to, x.rows, dtype) for x in found.columns]
    x = columns[0] if type(found.outline) is int else _run(b, torch.stack, columns, 1)
    return _selected(b, found, x).but(kind=list, overlaps=True)


def stack(b: Builder, items: Packed, dim: int) -> Traced:
    column = _only_column(found := all_rows(b, items))
    s.require(b, compute(b, op.gt, length(b, items), 0))
    x = _selected(b, found, _with_one_shape(b, found, column))
    order = [*range(1, len(x.shape))]
    order.insert(range(len(x.shape))[dim], 0)
    x = x.but(place=views.permute(x.place, order), kind=column.kind)
    return tensors.with_lengths(b, x, x.place.axes)


def padded(
    b: Builder, items: Packed, batch_first: bool = False, padding_value: float = 0.0
) -> Traced:
    """`pad_sequence`."""
    column = _only_column(found := all_rows(b, items))
    if 0 not in column.lengths:
        return stack(b, items, int(not batch_first))
    s.require(b, compute(b, op.gt, length(b, items), 0))
    x, lengths = _with_one_shape(b, found, column, 0), column.lengths[0]

    def filled(rows: Tensor, lengths: Tensor) -> Tensor:
        is_real = torch.arange(column.shape[0], device=rows.device) < lengths[:, None]
        value = rows.new_full((), padding_value)
        return torch.where(is_real[(..., *[None] * (rows.ndim - 2))], rows, value)

    longest = tensors.number(b, _run(b, lambda n, on: (n * on).max(), lengths, found.present))
    axes = x.place.axes[0], Axis(column.shape[0], length=longest), *x.place.axes[2:]
    whole = _run(b, filled, tensors.filled(b, x, 0, ()), lengths)
    x = _selected(b, found, tensors.with_lengths(b, whole, axes))
    order = [int(not batch_first), int(batch_first), *range(2, len(x.shape))]
    return tensors.with_lengths(b, y := x.but(place=views.permute(x.place, order)), y.place.axes)


def cat(b: Builder, items: Packed, dim: int) -> Traced:
    column = _only_column(found := all_rows(b, items))
    s.require(b, compute(b, op.gt, length(b, items), 0))
    dim = range(len(column.shape))[dim]
    x, size = _with_one_shape(b, found, column, dim).but(kind=Tensor), column.shape[dim]
    order = [*range(1, len(x.shape))]
    order.insert(dim, 0)
    x = x.but(place=views.permute(x.place, order), strides=tuple(x.strides[i] for i in order))

    def real(present: Tensor, *lengths: Tensor) -> Tensor:
        steps = torch.arange(size, device=present.device)
        return present[:, None] & (steps < (lengths[0][:, None] if lengths else size))

    mask = _run(b, real, found.present, *[column.lengths[d] for d in column.lengths if d == dim])
    before = [slice(None)] * dim
    if x.shape[dim + 1] == size:
        return indexing.get(b, x, (*before, mask)).but(kind=column.kind)
    x = indexing.get(b, x, (*before, slice(None), 0))
    return indexing.get(b, x, (*before, selections.coordinates(b, mask)[0])).but(kind=column.kind)


def hand_on(b: Builder, items: Packed) -> None:
    """Make ready to be a part of the function's result."""
    if b.state.is_for_a_graph:
        raise Unfit("the length of a list that it hands on depends on data", "Stack the list.")
    if items.parts and not items.result:
        found = all_rows(b, items)
        columns = [(x.rows.but(kind=Tensor), *x[1:]) for x in found.columns]
        items.result = found.outline, found.present, columns


def _real_list(outline: Any = None, present: Any = None, columns: Any = ()) -> list[Any]:
    def items(rows: Tensor, shape: Any, lengths: dict[int, Tensor], kind: Any) -> list[Any]:
        rows = rows[present.to(rows.device)]
        if issubclass(kind, s.NUMBERS):
            return [*map(kind, rows.tolist())]
        found = [*rows.expand(-1, *shape)]
        for dim, each in lengths.items():
            pairs = zip(found, each[present.to(each.device)].tolist(), strict=True)
            found = [x.narrow(dim, 0, n) for x, n in pairs]
        copies = [x.clone(memory_format=torch.contiguous_format) for x in found]
        return copies if kind is Tensor else [x.numpy(force=True) for x in copies]

    return [
        replace(outline, x.__getitem__) for x in zip(*(items(*y) for y in columns), strict=True)
    ]
