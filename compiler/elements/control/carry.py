"""Python variables that one iteration hands to the next, when the iterations are lanes.

A tensor goes through a cell of memory, a counter is extrapolated, and a list is put together
when the loop ends. Each check here raises `Diverged` if Python could tell the difference.
"""

from typing import Any, NoReturn, Protocol

import numpy as np
import torch

from loopgrad.compiler.elements.tracing.frames import Diverged, Frame
from loopgrad.compiler.elements.tracing.lanes import Lanes
from loopgrad.compiler.elements.tracing.memory import Access, Storage, View
from loopgrad.compiler.elements.tracing.proxy import Proxy
from loopgrad.compiler.elements.tracing.tracer import Tracer
from loopgrad.compiler.errors import Site
from loopgrad.interop.specs import dense_strides


class Carry(Protocol):
    """One variable. `done` counts the iterations that have run as lanes before this point."""

    def value(self, done: Any) -> Any: ...

    def accept(self, value: Any, done: Any) -> None: ...


def carry(tracer: Tracer, before: Any, after: Any, site: Site, name: str) -> Carry:
    """How to carry a variable that had these values before and after one plain iteration."""
    if _is_int(before) and _is_int(after):
        return _Counter(after, after - before, site, name)
    if isinstance(after, Proxy) and after is not before:
        return _Cell(tracer, after, site, name)
    return _Same(after, site, name)


def _is_int(value: object) -> bool:
    return (value.kind if isinstance(value, Lanes) else type(value)) is int


def _give_up(site: Site, name: str) -> NoReturn:
    raise Diverged(site, f"`{name}` is carried from one iteration to the next")


class _Same:
    def __init__(self, value: Any, site: Site, name: str) -> None:
        self._value, self._where = value, (site, name)

    def value(self, done: Any) -> Any:
        return self._value

    def accept(self, value: Any, done: Any) -> None:
        if value is not self._value:
            _give_up(*self._where)


class _Counter:
    def __init__(self, start: Any, step: Any, site: Site, name: str) -> None:
        self._start, self._step, self._where = start, step, (site, name)

    def value(self, done: Any) -> Any:
        return self._start + done * self._step

    def accept(self, value: Any, done: Any) -> None:
        if not _is_int(value) or (value == self.value(done)) is not True:
            _give_up(*self._where)


class _Cell:
    """Copies stand in for the tensor, so nothing else may ever use the one that was copied."""

    def __init__(self, tracer: Tracer, first: Proxy, site: Site, name: str) -> None:
        self._tracer, self._where, self._like = tracer, (site, name), first
        self._cell = self._copy(first.region)
        self._cell.storage.origin = site, name
        tracer.choices.carried.setdefault((site, (site, name)), self._cell.grad)
        self._retire(first)

    def value(self, done: Any) -> Any:
        return type(self._like)(self._copy(self._cell), self._like.device)

    def accept(self, value: Any, done: Any) -> None:
        if not isinstance(value, Proxy) or _outline(value) != _outline(self._like):
            _give_up(*self._where)
        self._tracer.heap.write(self._cell, *self._tracer.heap.read(value.region))
        self._retire(value)

    def _copy(self, view: View) -> View:
        ids, grad = self._tracer.heap.read(view)
        return self._tracer.heap.new(ids, view.storage.dtype, grad)

    def _retire(self, value: Proxy) -> None:
        view, storage = value.region, value.region.storage
        if view.access is not Access.KEEP or view.strides != dense_strides(view.shape):
            _give_up(*self._where)
        # A selected value stands in for its sources, so they go with it.
        tracer, where, storages = self._tracer, self._where, [storage]
        for held in storages:
            is_local = held.frame.depth == tracer.nest.top.depth and type(held.origin) is not int
            is_outside = held.mask is not tracer.nest.mask and held.mask in [
                None,
                *tracer.nest.masks,
            ]
            if not is_local or is_outside or (held.watcher and (not held.sources or held.writes)):
                _give_up(*self._where)
            storages += [source for source in held.sources if source not in storages]
        for held in storages:
            held.watcher, held.sources = lambda _: _give_up(*where), ()


def _outline(x: Proxy) -> tuple[type, tuple[int, ...], torch.dtype, torch.device]:
    return type(x), x.region.shape, x.region.storage.dtype, x.device


class Appended:
    """In place of a list that lanes only append tensors to. No one may then write to those."""

    def __init__(self, tracer: Tracer, items: list[Any], site: Site, name: str) -> None:
        self._tracer = tracer
        self._items, self._where, self._entry = items, (site, name), self._tracer.nest.top
        self._parts: list[tuple[Frame, int, np.ndarray, Proxy]] = []
        self._frozen: set[Storage] = set()
        self._mask = self._tracer.nest.mask
        if not self._tracer.nest.owns(items):
            self._tracer.nest.unmask()

    def append(self, value: Any) -> None:
        tracer = self._tracer
        if tracer.nest.mask is not self._mask:
            tracer.nest.unmask()
        if not isinstance(value, Proxy) or value.region.access is not Access.KEEP:
            _give_up(*self._where)
        storage = value.region.storage
        traffic = [loop.shared[storage] for loop in tracer.nest.loops if storage in loop.shared]
        if any(t.uses for t in traffic):
            _give_up(*self._where)
        ids, _ = tracer.heap.read(value.region)
        self._freeze(storage)
        self._parts.append((tracer.nest.top, tracer.nest.tick(), ids, value))

    def finish(self) -> list[Any]:
        """The real list, after the loop."""
        if not self._parts:
            return self._items
        values, tracer = [part[-1] for part in self._parts], self._tracer
        if len({(_outline(x), x.region.grad) for x in values}) > 1:
            _give_up(*self._where)
        owners, ids = self._in_order()
        counts = np.bincount(owners, minlength=self._entry.size)
        tracer.nest.split(counts)
        rows = tracer.nest.top.rows_in(self._entry)
        ids = ids[(np.cumsum(counts) - counts)[rows, None] + np.arange(counts[rows[0]])]
        like = values[0]
        whole = tracer.heap.new(ids, like.region.storage.dtype, like.region.grad)
        self._freeze(whole.storage)
        one = whole._replace(shape=whole.shape[1:], strides=whole.strides[1:])
        views = (one._replace(offset=i * whole.strides[0]) for i in range(whole.shape[0]))
        self._items.extend(type(like)(view, like.device) for view in views)
        return self._items

    def _in_order(self) -> tuple[np.ndarray, np.ndarray]:
        keys, ids, depth = [], [], self._entry.depth
        levels = 2 * max(frame.depth - depth for frame, *_ in self._parts)
        for frame, moment, appended, _ in self._parts:
            rows, times = frame.finished(depth), frame.times(moment, depth)
            columns = frame.rows_in(self._entry), *times, *[0] * (levels - len(times))
            keys.append(np.stack(np.broadcast_arrays(*columns))[:, rows])
            ids.append(appended[rows])
        key = np.concatenate(keys, 1)
        order = np.lexsort(key[::-1])
        return key[0, order], np.concatenate(ids)[order]

    def _freeze(self, storage: Storage) -> None:
        if storage not in self._frozen:
            if storage.watcher is not None:
                _give_up(*self._where)
            writes, where = storage.writes, self._where
            storage.watcher = lambda frozen: None if frozen.writes == writes else _give_up(*where)
            self._frozen.add(storage)
