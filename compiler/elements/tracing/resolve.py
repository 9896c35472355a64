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


class _History:
    """Reads and writes, sorted once by address and time."""

    def __init__(self, before: np.ndarray, reads: list[_Timed], writes: list[_Timed]) -> None:
        self.reads, self._writes = reads, writes
        entries = [_entries(use, rows) for use, rows, _ in (*writes, *reads)]
        where = np.concatenate([addresses for addresses, _ in entries])
        self._ends = np.cumsum([0, *(len(addresses) for addresses, _ in entries)])
        self._before = before.take(where)
        self._written = [ids for _, ids in entries[: len(writes)]]
        if writes:
            self._order = stable_order(_keys([*writes, *reads]))
            ordered = where.take(self._order)
            self._is_first = np.diff(ordered, prepend=-1) != 0

    def last_writes(self) -> list[np.ndarray]:
        """The ids that each read gets, if recalled lanes write nothing."""
        latest, ends = self._before, self._ends
        if self._writes:
            latest, is_write = latest.copy(), np.zeros(len(latest), bool)
            for (use, rows, _), ids, start in zip(self._writes, self._written, ends, strict=False):
                counts = np.zeros(use.addresses.shape, bool)
                counts[use.frame.unrecalled()] = True
                span = slice(start, start + len(ids))
                is_write[span] = counts[rows].ravel()
                np.copyto(latest[span], ids, where=is_write[span])
            # A read gets what the entry before it got, unless it is the first at its address.
            order = self._order
            is_source = is_write.take(order) | self._is_first
            sources = np.maximum.accumulate(np.arange(len(order)) * is_source)
            latest[order] = latest.take(order.take(sources))
        spans = itertools.pairwise(ends[len(self._writes) :])
        return [
            memory.seen_through(use.access, latest[start:end].reshape(-1, *use.addresses.shape[1:]))
            for (use, _, _), (start, end) in zip(self.reads, spans, strict=True)
        ]


@dataclass
class Traffic:
    """What the lanes of one loop do to one storage from outside it."""

    storage: Storage
    uses: list[Use] = field(default_factory=list)
    read_directly: bool = False  # in the hope that the loop never writes to it
    weakest: Grad = Grad.LIVE  # the least that a read has been told about the gradient
    guessed: list[Use] = field(default_factory=list)
    _earlier: list[_Timed] = field(default_factory=list)  # the writes of the last round
    _history: _History | None = None

    def guess(self, read: Use) -> np.ndarray:
        """The ids that a read would get if the loop wrote what it did in the last round."""
        self.guessed.append(read)
        reads = [self._timed(read, slice(None))]
        (ids,) = _History(self.storage.ids, reads, self._earlier).last_writes()
        return ids

    def resolve(self) -> None:
        """Give each alias its operand. The storage stays as it was."""
        if self._history is None:
            if all(use.alias is None for use in self.uses):
                return
            timed = [self._timed(use, use.frame.finished(self._depth)) for use in self.uses]
            reads = [x for x in timed if x.use.alias is not None]
            self._earlier = [x for x in timed if x.use.alias is None]
            self._history = _History(self.storage.ids, reads, self._earlier)
        for (use, rows, _), ids in zip(
            self._history.reads, self._history.last_writes(), strict=True
        ):
            assert use.alias is not None
            use.alias.detail = None
            use.alias.operands = [np.zeros(use.addresses.shape, np.int32)]
            use.alias.operands[0][rows] = ids

    def start_over(self) -> None:
        """Make ready for another round."""
        self.uses, self.guessed, self._history = [], [], None

    def commit(self) -> bool:
        """Leave the last write to each cell in the storage, and say whether there were any."""
        writes = [use for use in self.uses if use.alias is None]
        if not writes:
            return False
        cells = memory.own_cells(self.storage)
        stayed = [(use, use.frame.stayed(self._depth)) for use in writes]
        kept = [_entries(*pair) for pair in stayed]
        for where, ids in kept:
            cells[where] = ids
        if not all(np.array_equal(cells.take(where), ids) for where, ids in kept):
            where, ids = (np.concatenate(column) for column in zip(*kept, strict=True))
            order = stable_order(_keys([self._timed(*pair) for pair in stayed]))
            cells[where[order]] = ids[order]
        return True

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
