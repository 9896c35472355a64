"""Put the reads and writes that lanes made to a shared storage back in the loop's order.

Writes wait until the loop ends, and a read gets an alias: a new id whose meaning is left open.
Sorting by address and time then gives each read its last write.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from loopgrad.compiler.elements.ir.ids import spread
from loopgrad.compiler.elements.ir.log import Event
from loopgrad.compiler.elements.ir.sorting import stable_order
from loopgrad.compiler.elements.tracing import memory
from loopgrad.compiler.elements.tracing.frames import Frame, Selector, Times
from loopgrad.compiler.elements.tracing.memory import Access, Grad, Storage

# An address is below 2**28, so this leaves room for both in an int64.
_LONGEST_TIME = 1 << 34


class Use(NamedTuple):
    """One read or write by all the lanes of a frame."""

    frame: Frame
    moment: int
    addresses: np.ndarray  # (lanes, *shape)
    ids: np.ndarray | None  # what is written
    alias: Event | None = None  # what is read
    access: Access = Access.KEEP


class _Timed(NamedTuple):
    """The lanes of a use that count. Comparing `times`, in order, says which of two came first."""

    use: Use
    rows: Selector
    times: Times


def _last_writes(before: np.ndarray, reads: list[_Timed], writes: list[_Timed]) -> list[np.ndarray]:
    """The ids that each read gets, from cells that held `before`."""
    entries = [_entries(use, rows) for use, rows, _ in (*writes, *reads)]
    where = np.concatenate([addresses for addresses, _ in entries])
    ends = np.cumsum([0, *(len(addresses) for addresses, _ in entries)])[len(writes) :]
    latest = before.take(where)
    if writes:
        latest[: ends[0]] = np.concatenate([ids for _, ids in entries[: len(writes)]])
        order = stable_order(_keys([*writes, *reads]))
        # A read gets what the entry before it got, unless it is the first at its address.
        is_source = (order < ends[0]) | (np.diff(where.take(order), prepend=-1) != 0)
        sources = np.maximum.accumulate(np.arange(len(order)) * is_source)
        latest[order] = latest.take(order.take(sources))
    return [
        memory.seen_through(use.access, latest[start:end].reshape(-1, *use.addresses.shape[1:]))
        for (use, _, _), (start, end) in zip(reads, itertools.pairwise(ends), strict=True)
    ]


@dataclass
class Traffic:
    """What the lanes of one loop do to one storage from outside it."""

    storage: Storage
    uses: list[Use] = field(default_factory=list)
    read_directly: bool = False  # in the hope that the loop never writes to it
    weakest: Grad = Grad.LIVE  # the least that a read has been told about the gradient

    def resolve(self) -> None:
        """Give each alias its operand. The storage stays as it was."""
        if all(use.alias is None for use in self.uses):
            return
        timed = [self._timed(use, use.frame.finished(self._depth)) for use in self.uses]
        reads = [x for x in timed if x.use.alias is not None]
        found = _last_writes(self.storage.ids, reads, [x for x in timed if x.use.alias is None])
        for (use, rows, _), ids in zip(reads, found, strict=True):
            assert use.alias is not None
            use.alias.detail = None
            use.alias.operands = [np.zeros(use.addresses.shape, np.int32)]
            use.alias.operands[0][rows] = ids

    def commit(self) -> None:
        """Leave the last write to each cell in the storage."""
        writes = [use for use in self.uses if use.alias is None]
        if not writes:
            return
        cells = memory.own_cells(self.storage)
        finished = [(use, use.frame.finished(self._depth)) for use in writes]
        kept = [_entries(*pair) for pair in finished]
        for where, ids in kept:
            cells[where] = ids
        if not all(np.array_equal(cells.take(where), ids) for where, ids in kept):
            where, ids = (np.concatenate(column) for column in zip(*kept, strict=True))
            order = stable_order(_keys([self._timed(*pair) for pair in finished]))
            cells[where[order]] = ids[order]

    @property
    def _depth(self) -> int:
        return self.storage.frame.depth

    def _timed(self, use: Use, rows: Selector) -> _Timed:
        times = use.frame.times(use.moment, self._depth)
        return _Timed(use, rows, [x[rows] if np.ndim(x) else x for x in times])


def _entries(use: Use, rows: Selector) -> tuple[np.ndarray, Any]:
    ids = None if use.ids is None else spread(use.ids, use.addresses.shape)[rows].ravel()
    return use.addresses[rows].ravel(), ids


def _keys(uses: Sequence[_Timed]) -> np.ndarray:
    """A number for each element of the uses, which orders them by address and then by time."""
    counts = [len(timed.times[0]) for timed in uses]
    time, span = np.zeros(sum(counts), np.int64), 1
    for level in range(max(len(timed.times) for timed in uses)):
        parts = (timed.times[level] if level < len(timed.times) else 0 for timed in uses)
        digits = np.concatenate([np.full(n, x) for n, x in zip(counts, parts, strict=True)])
        base = int(digits.max(initial=0)) + 1
        time, span = time * base + digits, span * base
        if span > _LONGEST_TIME:
            time, span = np.unique(time, return_inverse=True)[1], len(time)
    keys = [
        (use.addresses[rows].T * span + moments).T.ravel()
        for (use, rows, _), moments in zip(
            uses, np.split(time, np.cumsum(counts)[:-1]), strict=True
        )
    ]
    return np.concatenate(keys)
