"""Compute the values that an index or a branch needs while the function is traced."""

import bisect
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from loopgrad.compiler.elements.ir.ids import CUT, FIRST, spread, without_broadcasts
from loopgrad.compiler.elements.ir.log import Event, Kind, Log
from loopgrad.compiler.elements.ir.rules import IN_NUMPY, as_numpy, on_host
from loopgrad.compiler.elements.tracing.frames import Diverged

# What is known of a value. One from a floating-point input may not leave the trace as data.
_UNKNOWN, _KNOWN, _FROM_FLOATS = 0, 1, 2
_MOST_SWEEPS = 64
_MOST_LOOKED_AT = 16
_LARGEST_EXACT = 1 << 53
# NumPy converts between these as torch does.
_NUMPY_DTYPES = {getattr(torch, x): np.dtype(x) for x in ("float32", "float64", "int64", "bool")}


class TooDeep(Exception):
    """The values come out of a long recurrence between lanes."""


class Host:
    """The values of some of a log's ids, as float64. Integers too large for that are kept apart."""

    def __init__(self, log: Log, read_input: Callable[[int], Tensor]) -> None:
        self._log, self._read_input = log, read_input
        self._state, self._values = np.full(FIRST, _KNOWN, np.int8), np.zeros(FIRST)
        self._large: dict[int, int] = {}

    @np.errstate(all="ignore")
    def evaluate(self, ids: np.ndarray, dtype: torch.dtype) -> np.ndarray:
        """The values that the eager loop would have, in the dtype that `as_numpy` gives."""
        lean = _plain(ids)
        self._learn(lean)
        values = self._fetch(lean, dtype)
        return values if lean.shape == ids.shape else spread(values, ids.shape).copy()

    def from_floats(self, ids: np.ndarray) -> bool:
        """Whether these values, once evaluated, came from a floating-point input."""
        return bool(self._state[_plain(ids)].max(initial=0) == _FROM_FLOATS)

    def may_read_floats(self, ids: np.ndarray) -> bool:
        """Whether a short look, which evaluates nothing, fails to rule that out."""
        events = self._owners(_plain(ids))
        for event in events:
            if _is_data(event) or len(events) > _MOST_LOOKED_AT:
                return True
            events += [owner for x in event.operands for owner in self._owners(_plain(x))]
        return False

    def _learn(self, ids: np.ndarray) -> None:
        if len(self._state) < self._log.size:
            self._grow(4 * self._log.size)
        needed: dict[Event, list[np.ndarray]] = {}
        pending = self._unknown(ids)
        while pending:
            event = pending.pop()
            if event not in needed:
                if event.kind is Kind.ALIAS and not event.operands:  # Its loop has not ended.
                    raise Diverged(event.detail, "its branches depend on what iterations write")
                needed[event] = [*map(_plain, event.operands)]
                pending += [owner for x in needed[event] for owner in self._unknown(x)]
        events = sorted(needed, key=lambda event: event.first)
        # Only an alias can read a later event, and so need a second sweep.
        if all(event.kind is not Kind.ALIAS for event in events):
            for event in events:
                self._store(event, event.span, event.shape, needed[event])
            return
        for _ in range(_MOST_SWEEPS):
            events = [event for event in events if not self._advance(event, needed[event])]
            if not events or self._state.take(ids).all():
                return
        raise TooDeep

    def _grow(self, size: int) -> None:
        """Most of a log is never evaluated, so most of the new memory is never touched."""
        (known,) = self._state.nonzero()
        state, values = np.zeros(size, np.int8), np.empty(size)
        state[known], values[known] = self._state[known], self._values[known]
        self._state, self._values = state, values

    def _unknown(self, ids: np.ndarray) -> list[Event]:
        if ids.size == 1:
            return [] if self._state[ids.item()] else self._owners(ids)
        state = self._state.take(ids)
        known = np.count_nonzero(state)
        return [] if known == ids.size else self._owners(ids[state == _UNKNOWN] if known else ids)

    def _owners(self, ids: np.ndarray) -> list[Event]:
        log = self._log
        ends = [ids.item()] * 2 if ids.size == 1 else [ids.min(initial=CUT), ids.max(initial=0)]
        low, high = (bisect.bisect_right(log.firsts, int(end)) for end in ends)
        if low >= high:
            return [log.events[high - 1]] if high else []
        if ids.size < high - low:
            numbers = {bisect.bisect_right(log.firsts, i) for i in ids.ravel().tolist()}
        else:
            numbers = set(low + np.unique(np.searchsorted(log.firsts[low:high], ids, "right")))
        return [log.events[i - 1] for i in numbers if i]

    def _advance(self, event: Event, operands: list[np.ndarray]) -> bool:
        """Compute the lanes whose operands are known, and say whether that was all of them."""
        ready = np.ones(event.shape[0], bool)
        for x in operands:
            ready &= self._state.take(x).reshape(len(x), -1).all(1)
        if ready.all():
            self._store(event, event.span, event.shape, operands)
            return True
        if ready.any():
            ids = event.ids[ready]
            rows = [x[ready] if len(x) > 1 else x for x in operands]
            self._store(event, ids.ravel(), ids.shape, rows)
        return False

    def _store(
        self, event: Event, where: slice | np.ndarray, shape: tuple[int, ...], ids: list[np.ndarray]
    ) -> None:
        values = self._compute(event, shape[0], ids)
        array = (
            spread(values, shape) if ids and values.size < math.prod(shape) else values
        ).ravel()
        self._values[where] = array
        if array.dtype == np.int64 and (
            self._large or np.abs(self._values[where]).max() >= _LARGEST_EXACT
        ):
            self._large.update(zip(np.r_[where].tolist(), array.tolist(), strict=True))
        inherited = [self._state.take(x).max(initial=_KNOWN) for x in ids]
        self._state[where] = _FROM_FLOATS if _is_data(event) else max(inherited, default=_KNOWN)

    def _compute(self, event: Event, lanes: int, ids: list[np.ndarray]) -> np.ndarray:
        if event.kind is Kind.INPUT:
            return as_numpy(self._read_input(event.detail))
        if event.kind is Kind.CONSTANT:
            return as_numpy(event.detail)
        if event.kind is Kind.ALIAS:
            return self._fetch(ids[0], event.dtype)
        rule = event.detail
        arrays = [self._fetch(x, rule.compute) for x in ids]
        if rule.name in IN_NUMPY and {rule.compute, event.dtype} <= _NUMPY_DTYPES.keys():
            return np.asarray(IN_NUMPY[rule.name](*arrays), _NUMPY_DTYPES[event.dtype])

        def compute(*values: Tensor) -> Tensor:
            return on_host(rule.name)(*values, *rule.static)

        values = [torch.from_numpy(x).to(rule.compute) for x in arrays]
        if event.kind is not Kind.POINTWISE:
            pairs = zip(values, event.operands, strict=True)
            values = [x.expand(lanes, *whole.shape[1:]) for x, whole in pairs]
        batched = torch.vmap(compute) if event.kind is Kind.BLOCK else compute
        return as_numpy(batched(*values).to(event.dtype))

    def _fetch(self, ids: np.ndarray, dtype: torch.dtype) -> np.ndarray:
        values: np.ndarray = np.asarray(self._values.take(ids))
        if not dtype.is_floating_point and dtype is not torch.bool:
            values = values.astype(np.int64)
            if self._large:
                pairs = zip(ids.ravel().tolist(), values.ravel().tolist(), strict=True)
                exact = [self._large.get(i, rounded) for i, rounded in pairs]
                values = np.array(exact, np.int64).reshape(ids.shape)
        if dtype in _NUMPY_DTYPES:
            return values.astype(_NUMPY_DTYPES[dtype], copy=False)
        return as_numpy(torch.from_numpy(values).to(dtype))


def _plain(ids: np.ndarray) -> np.ndarray:
    return without_broadcasts(ids) & ~CUT


def _is_data(event: Event) -> bool:
    return event.kind in (Kind.INPUT, Kind.ALIAS) and event.dtype.is_floating_point
