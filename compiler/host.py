"""Compute, with torch, the values that an index or a branch needs while the function is traced."""

import bisect
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from loopgrad.compiler.log import CUT, FIRST, Event, Kind, Log, without_broadcasts
from loopgrad.compiler.rules import on_host

# What is known of a value. One from a floating-point input may not leave the trace as data.
_UNKNOWN, _KNOWN, _FROM_FLOATS = 0, 1, 2
_MOST_SWEEPS = 64


class TooDeep(Exception):
    """The values come out of a long recurrence between lanes."""


class Host:
    """The values of some of a log's ids, each kept as a float64 and as an int64."""

    def __init__(self, log: Log, read_input: Callable[[int], Tensor]) -> None:
        self._log, self._read_input = log, read_input
        self._state = np.full(FIRST, _KNOWN, np.int8)
        self._reals, self._wholes = np.zeros(FIRST), np.zeros(FIRST, np.int64)

    def evaluate(self, ids: np.ndarray, dtype: torch.dtype) -> Tensor:
        """The values, as the eager loop would have them."""
        ids = ids & ~CUT
        self._learn(ids)
        return self._fetch(ids, dtype)

    def from_floats(self, ids: np.ndarray) -> bool:
        """Whether these values, once evaluated, came from a floating-point input."""
        return bool(self._state[ids & ~CUT].max(initial=0) == _FROM_FLOATS)

    def _learn(self, ids: np.ndarray) -> None:
        if len(self._state) < self._log.size:
            self._state, self._reals, self._wholes = (
                _grown(x, 4 * self._log.size) for x in (self._state, self._reals, self._wholes)
            )
        needed: dict[Event, list[np.ndarray]] = {}
        pending = self._unknown(ids)
        while pending:
            event = pending.pop()
            if event not in needed:
                unresolved = event.kind is Kind.ALIAS and not event.operands
                operands = [event.detail()] if unresolved else event.operands
                needed[event] = [x & ~CUT for x in operands]
                pending += [owner for x in needed[event] for owner in self._unknown(x)]
        # Only an alias can read a later event, and so need a second sweep.
        events = sorted(needed, key=lambda event: event.first)
        for _ in range(_MOST_SWEEPS):
            events = [event for event in events if not self._advance(event, needed[event])]
            if not events or self._state[ids].all():
                return
        raise TooDeep

    def _unknown(self, ids: np.ndarray) -> list[Event]:
        lean, log = without_broadcasts(ids), self._log
        missing = lean[self._state[lean] == _UNKNOWN]
        if not missing.size:
            return []
        low, high = (bisect.bisect_right(log.firsts, end) for end in (missing.min(), missing.max()))
        if low == high:
            return [log.events[low - 1]]
        found = np.unique(np.searchsorted(log.firsts[low:high], missing, "right"))
        return [log.events[low - 1 + i] for i in found.tolist()]

    def _advance(self, event: Event, operands: list[np.ndarray]) -> bool:
        """Compute the lanes whose operands are known, and say whether that was all of them."""
        states = [self._state[x].reshape(len(x), -1) for x in operands]
        is_done = all(state.all() for state in states)
        where: slice | np.ndarray = event.span
        if not is_done:
            ready = np.logical_and.reduce([state.all(1) for state in states])
            if not ready.any():
                return False
            where, operands = event.ids[ready].ravel(), [x[ready] for x in operands]
        values = self._compute(event, operands).flatten()
        if values.is_floating_point():
            self._reals[where] = values.double().numpy()
            self._wholes[where] = values.long().numpy()
        else:
            self._reals[where] = self._wholes[where] = values.numpy()
        is_data = event.kind in (Kind.INPUT, Kind.ALIAS) and event.dtype.is_floating_point
        inherited = (state.max(initial=_KNOWN) for state in states)
        self._state[where] = _FROM_FLOATS if is_data else max(inherited, default=_KNOWN)
        return is_done

    def _compute(self, event: Event, operands: list[np.ndarray]) -> Tensor:
        if event.kind is Kind.INPUT:
            return self._read_input(event.detail)
        if event.kind is Kind.CONSTANT:
            return event.detail
        if event.kind is Kind.ALIAS:
            return self._fetch(operands[0], event.dtype)
        rule = event.detail

        def compute(*values: Tensor) -> Tensor:
            return on_host(rule.name)(*values, *rule.static)

        values = [self._fetch(x, rule.compute) for x in operands]
        return (torch.vmap(compute) if event.kind is Kind.BLOCK else compute)(*values).to(
            event.dtype
        )

    def _fetch(self, ids: np.ndarray, dtype: torch.dtype) -> Tensor:
        store = self._reals if dtype.is_floating_point or dtype is torch.bool else self._wholes
        return torch.from_numpy(np.asarray(store.take(ids))).to(dtype)


def _grown(store: np.ndarray, size: int) -> np.ndarray:
    larger = np.zeros(size, store.dtype)
    larger[: len(store)] = store
    return larger
