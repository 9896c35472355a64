"""Reads and writes of buffers, each by the cheapest form that fits."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from loopgrad.compiler.vectorised.ir.formulas import Axis, Formula, count, in_order
from loopgrad.compiler.vectorised.ir.statements import Place
from loopgrad.compiler.vectorised.ir.strides import Strides, strides_of
from loopgrad.compiler.vectorised.lower import lanes, scatters, slices
from loopgrad.compiler.vectorised.lower.lanes import Label, Lanes
from loopgrad.compiler.vectorised.lower.scatters import Corners
from loopgrad.ops.pieces.dtypes import widen
from loopgrad.ops.pieces.fusion import fence
from loopgrad.ops.pieces.permute import permute

_LONG, _FEW_REPEATS = 8, 4


@dataclass(frozen=True)
class Surroundings:
    count: Callable[[Formula], Lanes]  # gives a formula's numbers
    stepped: Collection[Axis]  # the loops that run one iteration at a time
    note: Callable[[str], None]
    picked: Collection[Label] = ()  # the axes that a list of positions stands for, and the list's


@dataclass(frozen=True)
class Cells:
    """A buffer's array, with a formula for each of its dimensions."""

    contents: Lanes
    index: list[Formula]


def _reshaped(x: Lanes, shape: tuple[int, ...]) -> Lanes:
    axes = x.axes
    array = x.aligned([*axes, *lanes.dims(len(x.labels) - len(axes))])
    return Lanes(
        array.reshape((*array.shape[: len(axes)], *shape)), (*axes, *lanes.dims(len(shape)))
    )


def _cells(contents: Lanes, place: Place) -> Cells:
    if place.shape != place.buffer.shape:
        contents = _reshaped(contents, place.shape)
    index = [Formula.of(y) if isinstance(y, Axis) else place.index[y] for y in contents.labels]
    return Cells(Lanes(jnp.asarray(contents.array), contents.labels), index)


def _strides(cells: Cells, context: Surroundings) -> Strides | None:
    moving = {*context.stepped, *context.picked}
    if any(axis in moving for formula in cells.index for axis in formula.axes):
        return None
    strides = strides_of(cells.contents.array.shape, cells.index)
    if strides is None:
        return None
    # Long slices that overlap are moved more quickly whole than cell by cell.
    odd = [
        *(dim for x in strides.lookups for dim in x.dims),
        *(x.dim for x in strides.lines if x.taps),
    ]
    slices = (
        a
        for dim in odd
        for a, n in cells.index[dim].strides.items()
        if n == 1 and isinstance(a, Axis)
    )
    return None if any(a.loop is a.length is None and a.size >= _LONG for a in slices) else strides


def _described(strides: Strides) -> str:
    return "a fixed table" if strides.lookups else "slices and reshapes"


def read(contents: Lanes, place: Place, context: Surroundings, in_rows: bool) -> Lanes:
    """With `in_rows`, each iteration's values lie together, as a scatter wants them."""
    if place.is_whole and not context.picked:
        return contents
    cells = _cells(contents, place)
    array = cells.contents.array
    if (strides := _strides(cells, context)) is not None:
        loops = in_order(*(x.axes for x in cells.index))
        order = [*(axis for axis in loops if axis not in place.axes), *place.axes]
        found = slices.read(array, strides, order if in_rows else ())
        found = Lanes(fence(found.array), found.labels) if in_rows else found
        context.note(f"a read by {_described(strides)}")
    else:
        cells, corners = _in_rows(cells, context, context.stepped)
        found = scatters.gather(cells.contents.array, corners)
        context.note("a gather")
    found = found.spread(lanes.layout([found], {axis: axis.size for axis in place.axes}))
    return found.renamed(dict(zip(place.axes, lanes.dims(len(place.axes)), strict=True)))


def _in_rows(
    cells: Cells, context: Surroundings, barred: Collection[Label]
) -> tuple[Cells, Corners]:
    """With the dimensions that pass through last, if enough is moved to pay for that."""
    contents, index = cells.contents, cells.index
    barred = {*barred, *context.picked}
    corners = scatters.corners_of(contents.array.shape, index, context.count, barred)
    passing = [dim for dim in corners.windows if dim not in corners.starts]
    order = sorted(range(len(index)), key=passing.__contains__)
    is_paid = count(corners.axes) >= contents.array.size / 2
    if (
        order == sorted(order)
        or context.stepped
        or not is_paid
        or len(corners.windows) > len(passing)
    ):
        return cells, corners
    moved = Lanes(permute(contents.array, order), tuple(contents.labels[dim] for dim in order))
    return _in_rows(Cells(moved, [index[dim] for dim in order]), context, barred)


def in_terms_of(place: Place, x: Lanes | None) -> Any:
    """A value with the view's axes for its own dimensions."""
    return x and x.squeezed().renamed(
        dict(zip(lanes.dims(len(place.axes)), place.axes, strict=True))
    )


def unindexed(place: Place, loops: tuple[Axis, ...], context: Surroundings) -> list[Axis]:
    """The loops, and the view's axes, along which the cells stay the same."""
    used: set[Label] = {*context.stepped, *(y for x in place.index for y in x.axes)}
    used |= {y for x in place.values for y in context.count(Formula.of(x)).labels}
    axes = *loops[len(place.buffer.loops) :], *(axis for axis in place.axes if axis.size > 1)
    return [axis for axis in axes if axis not in used]


def write(
    contents: Lanes,
    place: Place,
    values: Lanes,
    mask: Lanes | None,
    kind: str,
    context: Surroundings,
) -> Lanes:
    """Both are `in_terms_of` the place. What is added has been summed over `unindexed` loops."""
    buffer, dtype = place.buffer, contents.array.dtype
    own: dict[Any, int] = {axis: axis.size for axis in buffer.loops if axis not in context.stepped}
    extra = {y for x in (values, mask) if x for y in x.labels} - {*own, *place.axes}
    rows = [*map(place.passes, range(len(place.shape)))] if place.shape == buffer.shape else [None]
    is_full = len({*rows} - {None, *own, *context.stepped, *context.picked}) == len(rows)
    if kind == "set" and mask is None and is_full and extra <= {*rows} and not place.is_whole:
        whole = values.spread(lanes.layout([values], {axis: axis.size for axis in rows if axis}))
        return Lanes(whole.array.astype(dtype), whole.labels).renamed(
            dict(zip(rows, lanes.dims(len(rows)), strict=True))
        )
    if place.is_whole and not extra and not context.picked:
        names = dict(zip(place.axes, lanes.dims(len(place.axes)), strict=True))
        new = _whole(contents, values.renamed(names), mask and mask.renamed(names), kind)
        return Lanes(new.array.astype(dtype), new.labels)
    cells = _cells(contents.spread(lanes.layout([contents], own)), place)
    array, labels = cells.contents
    is_float = jnp.issubdtype(dtype, jnp.floating)
    strides = _strides(cells, context) if is_float and not context.picked else None
    axes: list[Any] = [*dict.fromkeys((*extra, *place.axes, *own))]
    if strides and (kind == "add" or (kind == "set" and strides.is_one_to_one(axes))):
        array = _by_slices(cells, strides, values, mask, kind)
        context.note(f"a {'sum' if kind == 'add' else 'write'} by {_described(strides)}")
    else:
        array, labels = _by_scatter(cells, values, mask, kind, context)
        context.note(f"a scatter{f'-{kind}' * (kind != 'set')}")
    array = array.astype(dtype)
    if place.shape == buffer.shape:
        return Lanes(array, labels)
    return _reshaped(Lanes(array, labels), buffer.shape)


def _whole(old: Lanes, values: Lanes, mask: Lanes | None, kind: str) -> Lanes:
    if kind == "add":
        return lanes.combined(jnp.add, lanes.masked(values, mask), old)
    if kind != "set":
        values = lanes.combined(jnp.maximum if kind == "max" else jnp.minimum, values, old)
    if mask is None:
        return values.spread(
            lanes.layout([values], {k: n for k, n in old.sizes.items() if isinstance(k, int)})
        )
    return lanes.combined(jnp.where, mask, values, old)


def _by_scatter(
    cells: Cells, values: Lanes, mask: Lanes | None, kind: str, context: Surroundings
) -> Lanes:
    if not cells.index:
        one = Cells(Lanes(cells.contents.array[None], (-1,)), [Formula()])
        return Lanes(_by_scatter(one, values, mask, kind, context).array[0], ())
    cells, corners = _in_rows(cells, context, {*context.stepped, *(mask.labels if mask else ())})
    array, labels = cells.contents
    is_sum = kind == "add" and not context.stepped  # A scan would convert all of it at each step.
    return Lanes(
        scatters.scatter(widen(array) if is_sum else array, corners, values, mask, kind), labels
    )


def _placed(like: Any, strides: Strides, values: Lanes) -> Any:
    """The transpose of a read: zeros, with the values added at their cells."""
    axes = [axis for axis, digits in strides.digits.items() if digits]
    axes += [axis for lookup in strides.lookups for axis in lookup.table.axes]
    sizes = lanes.layout([values], {axis: axis.size for axis in in_order(axes)})
    # Values that are repeated are spread straight into the buffer's own order.
    order = [*sizes] if _FEW_REPEATS * values.array.size > math.prod(sizes.values()) else []

    def read(x: Any) -> Any:
        found = slices.read(x, strides, order)
        order[:] = found.labels
        return found.array

    put = jax.linear_transpose(read, like)
    return put(values.spread({label: sizes[label] for label in order}).array.astype(like.dtype))[0]


def _by_slices(cells: Cells, strides: Strides, values: Lanes, mask: Lanes | None, kind: str) -> Any:
    old = cells.contents.array
    like = jax.ShapeDtypeStruct(old.shape, (widen(old) if kind == "add" else old).dtype)
    new = _placed(like, strides, lanes.masked(values, mask))
    if kind == "add":
        return old + new
    axes = {axis for formula in cells.index for axis in formula.axes}
    spans = zip(map(Formula.span, cells.index), old.shape, strict=True)
    if mask is None and count(axes) == old.size and all(a >= 0 and b < n for (a, b), n in spans):
        return new
    # Which cells are written does not change along a dimension that is written whole.
    shape, index = [*old.shape], [*cells.index]
    for dim, formula in enumerate(cells.index):
        if len(formula.axes) == 1 and formula.key() == Formula.of(axis := formula.axes[0]).key():
            is_alone = sum(axis in x.axes for x in cells.index) == 1
            if is_alone and axis.size == shape[dim] and (mask is None or axis not in mask.labels):
                shape[dim], index[dim] = 1, Formula()
    on = mask or Lanes(jnp.ones((), bool), ())
    small = strides_of(shape, index)
    assert small is not None
    return jnp.where(_placed(jax.ShapeDtypeStruct(shape, jnp.float32), small, on) > 0, new, old)
