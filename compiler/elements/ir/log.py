"""The record of a trace: every value that the function computed.

Only arithmetic makes an `Event`, which takes ids and hands out new ones. Moving data makes none.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch

from loopgrad.compiler.elements.ir.ids import FIRST, translate
from loopgrad.compiler.errors import Site

BRANCH = "branch"  # the rule that picks a side of an `if`, where eager torch would run only one


class Kind(Enum):
    INPUT = "input"  # `detail` is the tensor's position among the call's
    CONSTANT = "constant"  # `detail` is the values
    POINTWISE = "pointwise"  # `detail` is a `Rule`; the operands have the result's shape
    REDUCE = "reduce"  # `detail` is a `Rule` on the last axis of the one operand
    BLOCK = "block"  # `detail` is a `Rule` on whole operands
    ALIAS = "alias"  # what lanes have read; the operand comes when their loop ends


class Rule(NamedTuple):
    """A named JAX function in `rules`, its static arguments, and the dtype of its operands."""

    name: str
    static: tuple[Hashable, ...]
    compute: torch.dtype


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
    """The events that have values, in the order of their ids."""

    events: list[Event] = field(default_factory=list)
    firsts: list[int] = field(default_factory=list)
    size: int = FIRST

    def add(self, event: Event) -> np.ndarray:
        """Append an event that starts at `size`, and return its ids."""
        ids = event.ids
        if ids.size:
            self.events.append(event)
            self.firsts.append(event.first)
            self.size += ids.size
        return ids

    def resolver(self) -> Callable[[np.ndarray], np.ndarray]:
        """A function that replaces each alias in a table with the id that it stands for."""
        aliases = [event for event in self.events if event.kind is Kind.ALIAS]
        if not aliases:
            return lambda table: table
        final = np.arange(self.size, dtype=np.int32)
        pending = np.concatenate([final[event.span] for event in aliases])
        final[pending] = np.concatenate([event.operands[0].ravel() for event in aliases])
        while pending.size:
            targets = final[pending]
            final[pending] = jumped = translate(targets, final)
            pending = pending[jumped != targets]
        return lambda table: translate(table, final)
