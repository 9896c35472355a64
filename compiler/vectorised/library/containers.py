"""Lists, tuples and dicts. Only those that the function has made may change."""

import enum
import operator
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loopgrad.compiler.trees import leaves, replace
from loopgrad.compiler.vectorised.ir.formulas import Axis
from loopgrad.compiler.vectorised.ir.statements import CPU, Unfit
from loopgrad.compiler.vectorised.values import assignments, dispatch, indexing, merging, tensors
from loopgrad.compiler.vectorised.values import symbols as s
from loopgrad.compiler.vectorised.values.arithmetic import compute
from loopgrad.compiler.vectorised.values.builder import Builder, Restart
from loopgrad.compiler.vectorised.values.tensors import Traced

_ATOMS = (bool, int, float, str, type(None), type(...), range, torch.dtype, torch.device, type)
_SHORT = 16  # Up to this length, a loop that needs a list's own items is unrolled.
_MOST_CHOICES = 64


@dataclass(eq=False)
class Pile:
    """Stands in a list for all the tensors that one loop appends."""

    axes: tuple[Axis, ...]
    parts: list[Traced] = field(default_factory=list)  # for each `append`, its iterations' tensors


@dataclass(eq=False)
class Packed:
    """In place of a list that only some iterations append to."""

    origin: Hashable
    loops: tuple[Axis, ...]
    count: Traced
    rows: Traced | None = None


@dataclass(eq=False)
class Owned:
    container: Any
    origin: Hashable
    loops: tuple[Axis, ...]
    mask: tuple[Any, ...]
    read_in: set[Axis] = field(default_factory=set)
    piles: list[Pile] = field(default_factory=list)


def is_plain(x: Any) -> bool:
    """Whether it is data, on which Python's own functions run no code of the user's."""
    kind = type(x)
    if kind in (tuple, list, torch.Size, set, frozenset) or is_record(x):
        return all(map(is_plain, x))
    if kind is dict:
        return all(map(is_plain, x.items()))
    if kind is slice:
        return is_plain((x.start, x.stop, x.step))
    if kind in (np.ndarray, np.matrix):
        return x.dtype != object
    is_member = isinstance(x, enum.Enum) and kind.__eq__ is object.__eq__
    return kind in _ATOMS or is_member or isinstance(x, np.generic | np.dtype)


def is_record(x: Any) -> bool:
    """Whether it is a named tuple, or what torch gives for several results."""
    if not isinstance(x, tuple) or type(x).__bases__ != (tuple,):
        return False
    return "_make" in vars(type(x)) or type(x).__module__.startswith("torch")


def made(b: Builder, x: Any, origin: Hashable) -> Any:
    """Note a new container. A list of numbers that loops write to becomes a buffer."""
    if type(x) is list and origin in b.lessons.tabled:
        return _as_table(b, x).but(overlaps=False)
    if type(x) is list and not x and origin in b.lessons.packed:
        return Packed(origin, b.loops, tensors.new(b, b.known(0, torch.int64), kind=list))
    if type(x) in (list, dict) and id(x) not in b.state.seen:
        b.owned.setdefault(id(x), Owned(x, origin, b.loops, b.mask))
    return x


def _as_table(b: Builder, items: Any) -> Traced:
    kinds = {*map(type, leaves([*items], object))}
    if not kinds or not (kinds <= {int, float} or kinds == {bool}):
        raise Unfit("a list of more than numbers is indexed by data, or written to in a loop")
    values = np.array(items)
    table = b.known(values, s.dtype_of(values.dtype.type))
    return tensors.new(b, table, kind=list, overlaps=True)


def used(b: Builder, x: Any) -> Any:
    """Note that a container is looked at, for which it must hold its real items."""
    if (owned := b.owned.get(id(x))) is not None:
        owned.read_in.update(b.loops)
        for pile in owned.piles:
            b.needs_unrolled(pile.axes, "a list that a loop fills is used for more than a stack")
    return x


def changing(b: Builder, x: Any) -> Any:
    """A container that is about to change, which must be seen to happen just once."""
    owned = b.owned.get(id(used(b, x)))
    if owned is None:
        raise Unfit("it changes an object of the caller's")
    if owned.loops != b.loops or not is_same_mask(owned.mask, b.mask):
        axes = b.loops[len(owned.loops) :] or s.axes_of(b.mask[len(owned.mask) :])
        b.needs_unrolled(axes[:1], "a loop or a branch changes a list or a dict")
    return x


def is_same_mask(a: tuple[Any, ...], b: tuple[Any, ...]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


def item(b: Builder, x: Any, index: Any) -> Any:
    """`x[index]`, for anything but a stand-in for an array."""
    index = replace(index, lambda part: _position(b, part))
    symbols = leaves(index, s.Symbol)
    is_known = type(x) in (list, tuple, dict, torch.Size, np.ndarray, np.matrix, range, str)
    if not (is_known or is_record(x) or isinstance(x, s.Symbol)):
        raise Unfit(f"it indexes a {type(x).__name__}")
    if not all(isinstance(part, s.Symbol) or is_plain(part) for part in leaves(index, object)):
        raise Unfit("a container is indexed by a tensor")
    if not symbols and not isinstance(x, s.Symbol):
        return x[index]
    if s.fits_table([x, *symbols], s.MOST_LOOKED_UP):
        return s.on_host(b, lambda y, *parts: y[_filled(index, parts)], [x, *symbols])
    if type(x) is np.ndarray:
        return indexing.get(
            b, b.once((id(x), item), lambda: (tensors.constant(b, x, type(x)), x))[0], index
        )
    if type(x) not in (list, tuple) or not s.is_integer(index):
        raise Unfit(f"a {s.kind_of(x).__name__} is indexed by data")
    if not leaves(x, (Traced, Tensor)):
        return indexing.get(b, _as_table(b, x), index)
    parts = [tensors.lift(b, part) for part in x]
    if len({*map(merging.outline_of, parts)}) > 1 or parts[0].kind is not Tensor:
        raise Unfit("a list of different tensors is indexed by data")
    chosen = [_if_chosen(b, part, index, i, len(parts)) for i, part in enumerate(parts)]
    stacked = dispatch.run(b, torch.stack, [chosen], {}, parts[0].device)
    stacked.storage.copy_of(part.storage for part in parts)
    return indexing.get(b, stacked, index)


def _if_chosen(b: Builder, x: Traced, index: Any, position: int, count: int) -> Traced:
    """A copy of a list's item, which gets no gradient unless some iteration's index names it."""
    if s.is_static(index) or count > _MOST_CHOICES:
        return x
    with b.under(compute(b, operator.eq, compute(b, operator.mod, index, count), position)):
        return dispatch.run(b, Tensor.clone, [x], {}, x.device)


def _position(b: Builder, x: Any) -> Any:
    position = indexing.integer(b, x) if isinstance(x, Traced) else None
    return x if position is None else position


def _filled(index: Any, parts: tuple[Any, ...]) -> Any:
    if isinstance(index, s.Symbol):
        return parts[0]
    values = iter(parts)
    return replace(index, lambda x: next(values) if isinstance(x, s.Symbol) else x)


def set_item(b: Builder, x: Any, index: Any, new: Any) -> None:
    if isinstance(x, Traced):
        if x.kind is list and not _is_number_of(x, new):
            raise Unfit("a list of numbers is given something else")
        is_data = isinstance(new, np.ndarray) and x.kind is np.ndarray
        new = tensors.constant(b, new, np.ndarray) if is_data else new
        if isinstance(new, Traced) and new.kind is not x.kind:
            new = tensors.number(b, new)
        return assignments.put(b, x, index, new)
    index, owned = _position(b, index), b.owned.get(id(x))
    is_once = owned is not None and owned.loops == b.loops and is_same_mask(owned.mask, b.mask)
    is_numbers = type(x) is list and s.is_number(new) and all(map(s.is_number, x))
    is_varying = isinstance(index, s.Symbol) and (len(x) > _SHORT or not s.is_static(index))
    if owned and is_numbers and is_varying and owned.origin not in b.lessons.tabled:
        b.lessons.tabled.add(owned.origin)
        raise Restart
    if is_once and not is_plain(index):
        b.needs_unrolled(s.axes_of(leaves(index, s.Symbol)), "a key changes")
    changing(b, x)[index] = new
    return None


def _is_number_of(table: Traced, x: Any) -> bool:
    kinds = {torch.float64: (int, float), torch.int64: (int,), torch.bool: (bool,)}
    return s.kind_of(x) in kinds.get(table.dtype, ()) and table.device == CPU
