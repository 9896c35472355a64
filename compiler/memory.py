"""Storages of ids, and the strided views through which the traced code reads and writes them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch

from loopgrad.compiler.lanes import Diverged, Lanes, Loop
from loopgrad.compiler.log import CUT


class Grad(IntEnum):
    """What a storage's values have to do with the gradients that the caller wants."""

    NONE = 0
    CUT = 1  # They come from such values, but through a detach.
    LIVE = 2


class Access(IntEnum):
    """What a view does to the gradient of what it reads."""

    KEEP = 0
    CUT = 1
    RESTORE = 2  # NumPy under `through_numpy`, which undoes the detach that led to it


@dataclass(eq=False, slots=True)
class Storage:
    """The current id in each cell. One made inside running lanes has a copy for each lane."""

    ids: np.ndarray  # (*lanes, cells)
    dtype: torch.dtype
    grad: Grad
    is_leaf: bool = False  # Torch forbids writing to it.
    written: bool = False
    bypassed: bool = False  # It has a gradient, but was written through a view that has none.
    owners: np.ndarray | None = None  # scratch for `check_independent`


class View(NamedTuple):
    """A tensor: its cells in a storage, counted in elements."""

    storage: Storage
    offset: Any  # an int, or `Lanes`
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    access: Access = Access.KEEP

    @property
    def grad(self) -> Grad:
        own = self.storage.grad
        if self.access is Access.KEEP or not own:
            return own
        return Grad.CUT if self.access is Access.CUT else Grad.LIVE


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(n, 1) for n in shape[i + 1 :]) for i in range(len(shape)))


def extent(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """The first cell of a view and the one after its last, counted from its offset."""
    if 0 in shape:
        return 0, 0
    reaches = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
    return sum(r for r in reaches if r < 0), 1 + sum(r for r in reaches if r > 0)


def allocate(
    ids: np.ndarray,
    depth: int,
    dtype: torch.dtype,
    grad: Grad,
    strides: Sequence[int] | None = None,
) -> View:
    """A new tensor that holds `ids`, whose first `depth` axes are lanes."""
    lanes, shape = ids.shape[:depth], ids.shape[depth:]
    strides = dense_strides(shape) if strides is None else tuple(strides)
    low, high = extent(shape, strides)
    view = View(
        Storage(np.zeros((*lanes, high - low), np.int32), dtype, grad), -low, shape, strides
    )
    _window(view)[...] = ids
    return view


def read(view: View, loops: Sequence[Loop], cells: np.ndarray | None = None) -> np.ndarray:
    """A copy of the ids, (*lanes, *shape). `cells`, if given, replace the view's own."""
    storage, depth = view.storage, len(loops)
    own = storage.ids.ndim - 1
    if cells is None and type(view.offset) is int:
        ids = _window(view).copy()
        if own < depth:
            ids = ids.reshape(ids.shape[:own] + (1,) * (depth - own) + view.shape)
    else:
        ids = np.asarray(storage.ids.ravel()[_addresses(view, depth, cells)])
    if view.access is Access.CUT:
        ids = cut(ids)
    elif view.access is Access.RESTORE:
        ids &= ~CUT
    if own == depth:
        return ids
    _note(view, loops, cells)
    return np.broadcast_to(ids, tuple(loop.size for loop in loops) + ids.shape[depth:])


def write(
    view: View, loops: Sequence[Loop], ids: np.ndarray, cells: np.ndarray | None = None
) -> None:
    """Overwrite the view's cells with `ids`, (*lanes, *shape)."""
    storage, depth = view.storage, len(loops)
    own = storage.ids.ndim - 1
    storage.written = True
    if cells is None and type(view.offset) is int and own == depth:
        _window(view)[...] = ids
        return
    addresses = _addresses(view, depth, cells)
    for axis in range(own, depth):
        if addresses.shape[axis] == 1:
            raise Diverged(loops[axis].site, "its iterations write to the same place")
        loops[axis].written.add(storage)
    _note(view, loops, cells)
    storage.ids.ravel()[addresses] = ids


def cut(ids: np.ndarray) -> np.ndarray:
    """The same values without their gradient."""
    return np.where(ids == 0, ids, ids | CUT)


def check_independent(loop: Loop, axis: int) -> None:
    """Require that no lane touched a cell that another lane wrote."""
    for storage in loop.written:
        if storage.owners is None:
            storage.owners = np.full(storage.ids.size, -1, np.int32)
        touched = [where() for other, where in loop.accesses if other is storage]
        lanes = [np.arange(loop.size).reshape(-1, *[1] * (a.ndim - axis - 1)) for a in touched]
        # Reads count as claims too. That only refuses lanes that share a read of a written tensor.
        for addresses, lane in zip(touched, lanes, strict=True):
            storage.owners[np.broadcast_arrays(addresses, lane)[0]] = lane
        if any((storage.owners[a] != lane).any() for a, lane in zip(touched, lanes, strict=True)):
            raise Diverged(loop.site, "an iteration uses what another one writes")


def relative_cells(shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    """The cell of each element of a view, counted from its offset."""
    steps = (np.arange(n) * stride for n, stride in zip(shape, strides, strict=True))
    return np.asarray(sum(np.ix_(*steps), 0))


def _window(view: View) -> np.ndarray:
    ids = view.storage.ids
    shape = ids.shape[:-1] + view.shape
    if 0 in shape:
        return np.zeros(shape, np.int32)
    strides = ids.strides[:-1] + tuple([4 * stride for stride in view.strides])
    return np.ndarray(shape, np.int32, ids, 4 * view.offset, strides)


def _addresses(view: View, depth: int, cells: np.ndarray | None) -> np.ndarray:
    *lanes, size = view.storage.ids.shape
    start = (np.arange(math.prod(lanes)) * size).reshape(*lanes, *[1] * (depth - len(lanes)), -1)[
        ..., 0
    ]
    start = start + (view.offset.over(depth) if isinstance(view.offset, Lanes) else view.offset)
    if cells is None:
        cells = relative_cells(view.shape, view.strides)
    return np.reshape(start, np.shape(start) + (1,) * cells.ndim) + cells


def _note(view: View, loops: Sequence[Loop], cells: np.ndarray | None) -> None:
    access = view.storage, lambda depth=len(loops): _addresses(view, depth, cells)
    for loop in loops[view.storage.ids.ndim - 1 :]:
        loop.accesses.append(access)
