"""What the guards' walk finds: a call's key, its tensors, and the objects that it may change."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from types import CellType, CodeType
from typing import Any, NamedTuple

import numpy as np
import torch

from loopgrad.compiler.guards.reach import Reach
from loopgrad.interop.bridge.op import is_transformed
from loopgrad.interop.torch_internals import is_fake

# What to ask again before each later call, and the answer that a front end got.
Probes = dict[Hashable, tuple[Callable[[], Any], Any]]


class Described(NamedTuple):
    """All that a front end may know of an input without reading its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    dtype: torch.dtype
    device: torch.device
    differentiable: bool
    is_leaf: bool
    is_jax: bool
    overlaps: bool = False  # Its elements share memory, so it is read as a dense copy.
    requires_grad: bool = False  # as the tensor says, whatever the grad mode


@dataclass
class State:
    """The result of one walk. Walks with equal keys list their objects in the same order."""

    names: set[str]  # grows as code is found; a function keeps it from call to call
    fn: Callable[..., Any]
    reach: Reach | None = None  # Without one, any code that is found is taken to run.
    arguments: dict[str, Any] = field(default_factory=dict)
    key: list[object] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)  # where each part of the key was found
    arrays: list[Any] = field(default_factory=list)
    described: list[Described] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    array_parts: list[int] = field(default_factory=list)  # where each is described in the key
    argument_parts: list[int] = field(default_factory=list)  # where each begins in the key
    arguments_end: int = 0  # where the last one ends
    objects: list[Any] = field(default_factory=list)  # those that have an identity
    seen: dict[int, int] = field(default_factory=dict)  # from id to position in `objects`
    positions: dict[int, int] = field(default_factory=dict)  # from id to position in `arrays`
    codes: list[CodeType] = field(default_factory=list)
    owners: dict[int, tuple[int, np.ndarray]] = field(default_factory=dict)  # of NumPy's memory
    family: Any = None  # what `sizes.family_of` has found
    has_jax_arrays: bool = False
    is_transformed: bool = field(default_factory=is_transformed)

    @property
    def is_for_a_graph(self) -> bool:
        """Whether its plan may run where no value can be read, as under `jax.jit` or an export."""
        return self.has_jax_arrays or any(map(is_fake, self.arrays))


class Arrays(NamedTuple):
    """Many arrays that were compared together."""

    arrays: list[np.ndarray]


class Globals(NamedTuple):
    """The globals that one function names."""

    namespace: dict[str, Any]
    names: tuple[str, ...]


def cell_value(cell: CellType) -> Any:
    """A cell's value, or `...` if it has none."""
    try:
        return cell.cell_contents
    except ValueError:
        return ...
