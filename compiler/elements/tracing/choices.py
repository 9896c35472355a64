"""What is kept from one attempt at a trace to the next."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from loopgrad.compiler.elements.tracing.memory import Grad
from loopgrad.compiler.errors import Site


@dataclass
class Choices:
    """What earlier attempts have found out about how to trace a function."""

    refused: dict[Site, str] = field(default_factory=dict)  # loops that cannot be lanes, and why
    carried: dict[Hashable, Grad] = field(default_factory=dict)  # storages that lanes pass on
    ragged: set[Hashable] = field(default_factory=set)  # where operands have many shapes
    branching: set[Site | None] = field(default_factory=set)  # where a mask will not do
    detached_apart: set[Site | None] = field(default_factory=set)  # where `detach` must copy
    probes: dict[Hashable, Any] = field(default_factory=dict)  # for `standins`

    def copy(self) -> "Choices":
        return Choices(*(part.copy() for part in vars(self).values()))
