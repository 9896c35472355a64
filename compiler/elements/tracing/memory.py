"""Storages of ids, and the strided views through which the traced code reads and writes them."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch

from loopgrad.compiler.elements.ir.ids import CUT, spread
from loopgrad.compiler.elements.tracing.frames import Frame, Mask
from loopgrad.compiler.elements.tracing.lanes import Lanes
from loopgrad.compiler.errors import Site
from loopgrad.interop.specs import dense_strides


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
    """The current id in each cell, for each lane of the frame that made it."""

    ids: np.ndarray  # (lanes, cells). Readers share it until the first write.
    frame: Frame
    dtype: torch.dtype
    grad: Grad
    origin: Hashable  # names it from one trace to the next
    mask: Mask | None = None  # under which it was made
    is_leaf: bool = False  # Torch forbids writing to it.
    writes: int = 0
    is_private: bool = False  # No reader shares `ids`.
    bypassed: bool = False  # It has a gradient, but was written through a view that has none.
    watcher: Callable[["Storage"], None] | None = None  # may object to each use
    copies: list["Storage"] = field(default_factory=list)  # which stand in for views of this one
    sources: Sequence["Storage"] = ()  # of which it is such a copy
    is_stale: bool = False  # It is such a copy, and the original has been written since.

    def note_use(self) -> None:
        if self.watcher is not None:
            self.watcher(self)


@dataclass(eq=False, slots=True)
class Detach:
    """One call of `detach`. Its result, and no other view, has the gradient of what it is given."""

    site: Site | None
    depth: int  # of the frame that made it
    was_read: bool = False
    was_given_gradient: bool = False


class View(NamedTuple):
    """A tensor: its cells in a storage, counted in elements."""

    storage: Storage
    offset: Any  # an int, or `Lanes`
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    access: Access = Access.KEEP
    detach: Detach | None = None  # that this is the result of, or a view of that

    @property
    def grad(self) -> Grad:
        stored = self.storage.grad
        if self.access is Access.KEEP or not stored:
            return stored
        return Grad.CUT if self.access is Access.CUT else Grad.LIVE


def extent(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """The first cell of a view and the one after its last, counted from its offset."""
    if 0 in shape:
        return 0, 0
    reaches = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
    return sum(r for r in reaches if r < 0), 1 + sum(r for r in reaches if r > 0)


def allocate(
    ids: np.ndarray, strides: Sequence[int] | None, make: Callable[[np.ndarray], Storage]
) -> View:
    """A new tensor that holds `ids`, (lanes, *shape), in the storage that `make` gives."""
    shape = ids.shape[1:]
    dense = dense_strides(shape)
    if strides is None or tuple(strides) == dense:
        cells = np.ascontiguousarray(ids).reshape(len(ids), -1)
        return View(make(cells), 0, shape, dense)
    low, high = extent(shape, strides)
    view = View(make(np.zeros((len(ids), high - low), np.int32)), -low, shape, tuple(strides))
    _window(view)[...] = ids
    return view


def read(view: View, frame: Frame, cells: np.ndarray | None = None) -> np.ndarray:
    """The ids, (lanes, *shape), not to be changed. `cells`, if given, replace the view's own."""
    storage = view.storage
    if cells is not None or isinstance(view.offset, Lanes):
        ids = storage.ids.take(addresses(view, frame, cells))
    elif len(storage.ids) > 1 and frame is not storage.frame:
        ids = frame.take(_window(view), storage.frame)
    else:
        ids = _window(view).copy() if storage.is_private else _window(view)
    return spread(seen_through(view.access, ids), (frame.size, *ids.shape[1:]))


def write(view: View, frame: Frame, ids: np.ndarray, cells: np.ndarray | None = None) -> None:
    """Overwrite the view's cells with `ids`, in a storage that the running lanes do not share."""
    flat = own_cells(view.storage)
    if cells is None and not isinstance(view.offset, Lanes) and frame is view.storage.frame:
        _window(view)[...] = ids
    else:
        flat[addresses(view, frame, cells)] = ids


def own_cells(storage: Storage) -> np.ndarray:
    """All the cells, flat, to be written."""
    if not storage.is_private:
        storage.ids, storage.is_private = storage.ids.copy(), True
    return storage.ids.reshape(-1)


def seen_through(access: Access, ids: np.ndarray) -> np.ndarray:
    if access is Access.KEEP:
        return ids
    return ids & ~CUT if access is Access.RESTORE else np.where(ids == 0, ids, ids | CUT)


def addresses(view: View, frame: Frame, cells: np.ndarray | None = None) -> np.ndarray:
    """Where each element is in the flat storage, (lanes, *shape)."""
    rows, size = view.storage.ids.shape
    start = view.offset.now() if isinstance(view.offset, Lanes) else view.offset
    if rows > 1:
        start = start + size * frame.rows_in(view.storage.frame)
    if cells is None:
        cells = relative_cells(view.shape, view.strides)[None]
    places = np.reshape(start, (-1,) + (1,) * (cells.ndim - 1)) + cells
    return spread(places, (frame.size, *cells.shape[1:]))


def relative_cells(shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    """The cell of each element of a view, counted from its offset."""
    cells = np.zeros((), np.intp)
    for size, stride in zip(shape, strides, strict=True):
        cells = cells[..., None] + stride * np.arange(size)
    return cells


def _window(view: View) -> np.ndarray:
    ids = view.storage.ids
    shape = (len(ids), *view.shape)
    if 0 in shape:
        return np.zeros(shape, np.int32)
    strides = (ids.strides[0], *[4 * stride for stride in view.strides])
    return np.ndarray(shape, np.int32, ids, 4 * int(view.offset), strides)
