"""The record of a trace: every value that the function computed, in program order.

Each scalar has a number, its id. A tensor is an array of ids, so moving, viewing and overwriting
data only moves ids and records nothing. Only arithmetic makes an `Event`, which takes ids and
hands out new ones.
"""

import bisect
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loopgrad.compiler.errors import Site
from loopgrad.compiler.rules import ON_HOST

ZERO = 0  # the id of zero, in every dtype
CUT = 1 << 30  # added to an id whose value is read without its gradient
MOST_VALUES = 1 << 28


class Kind(Enum):
    INPUT = "input"  # `detail` is the tensor's position among the call's
    CONSTANT = "constant"  # `detail` is the values
    POINTWISE = "pointwise"  # `detail` is a `Rule`; the operands have the result's shape
    SUM = "sum"  # one operand, whose last axis is added up
    BLOCK = "block"  # `detail` is a `Rule` on whole operands


@dataclass(frozen=True)
class Rule:
    """A named JAX function in `rules`, its static arguments, and the dtype of its operands."""

    name: str
    static: tuple[Hashable, ...] = ()
    compute: torch.dtype | None = None


@dataclass(eq=False, slots=True)
class Event:
    """One execution of one op, on all the lanes that were running. Its ids start at `first`."""

    kind: Kind
    detail: Any
    site: Site | None
    operands: list[np.ndarray]  # ids, each with one leading axis for the lanes
    shape: tuple[int, ...]  # with that axis too
    dtype: torch.dtype
    first: int

    @property
    def span(self) -> slice:
        return slice(self.first, self.first + math.prod(self.shape))

    @property
    def ids(self) -> np.ndarray:
        return np.arange(self.first, self.span.stop, dtype=np.int32).reshape(self.shape)


@dataclass
class Log:
    """The events, and the values of those that control flow has asked for."""

    read_input: Callable[[int], Tensor]
    events: list[Event] = field(default_factory=list)
    size: int = 1
    _firsts: list[int] = field(default_factory=list)
    _values: dict[Event, Tensor] = field(default_factory=dict)
    _from_floats: set[Event] = field(default_factory=set)

    def add(self, event: Event) -> np.ndarray:
        """Append an event that starts at `size`, and return its ids."""
        if event.span.stop > self.size:
            self.events.append(event)
            self._firsts.append(event.first)
            self.size = event.span.stop
        return event.ids

    def evaluate(self, ids: np.ndarray, dtype: torch.dtype) -> Tensor:
        """Compute these values with torch, as the eager loop would have."""
        pending = self._owners(ids)
        while pending:
            event = pending[-1]
            if event not in self._values:
                owners = [owner for x in event.operands for owner in self._owners(x)]
                missing = [owner for owner in owners if owner not in self._values]
                if missing:
                    pending += missing
                    continue
                self._values[event] = self._compute(event).flatten()
                inexact = event.kind is Kind.INPUT and event.dtype.is_floating_point
                if inexact or not self._from_floats.isdisjoint(owners):
                    self._from_floats.add(event)
            pending.pop()
        return self._collect(ids, dtype)

    def depends_on_floats(self, ids: np.ndarray) -> bool:
        """Whether these values, once evaluated, came from a floating-point input."""
        return not self._from_floats.isdisjoint(self._owners(ids))

    def _owners(self, ids: np.ndarray) -> list[Event]:
        if ids.size == 1:
            found = [bisect.bisect_right(self._firsts, ids.item() & ~CUT)]
        else:
            found = np.unique(np.searchsorted(self._firsts, ids & ~CUT, "right")).tolist()
        return [self.events[i - 1] for i in found if i > 0]

    def _compute(self, event: Event) -> Tensor:
        if event.kind is Kind.INPUT:
            return self.read_input(event.detail)
        if event.kind is Kind.CONSTANT:
            return event.detail
        operands = [self._collect(ids, None) for ids in event.operands]
        if event.kind is Kind.SUM:
            return operands[0].to(event.dtype).sum(-1, dtype=event.dtype)
        rule = event.detail
        fn = ON_HOST.get(rule.name) or getattr(torch, rule.name)
        operands = [x.to(rule.compute) for x in operands]
        lanes = [fn(*(x[lane] for x in operands), *rule.static) for lane in range(event.shape[0])]
        return torch.stack(lanes).to(event.dtype)

    def _collect(self, ids: np.ndarray, dtype: torch.dtype | None) -> Tensor:
        owners, plain = self._owners(ids), (ids & ~CUT).ravel()
        result = torch.zeros(plain.size, dtype=dtype or (owners[0].dtype if owners else None))
        for event in owners:
            (own,) = np.nonzero((plain >= event.first) & (plain < event.span.stop))
            result[own] = self._values[event][plain[own] - event.first].to(result.dtype)
        return result.reshape(ids.shape)
