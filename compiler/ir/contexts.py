"""What it takes to call the backward of a user's `autograd.Function`, without its forward."""

import functools
import types
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from loopgrad.compiler.errors import CompileError
from loopgrad.compiler.guards.walk import capture
from loopgrad.compiler.ir.graphs import Value
from loopgrad.compiler.trees import leaves, replace
from loopgrad.interop import torch_internals as internals


class Settings(NamedTuple):
    """All that a backward can read beside its arguments, to compare with a later reading."""

    key: Any
    tensors: list[tuple[int, int]]  # each one's identity and version


@dataclass(frozen=True, eq=False)
class Context:
    """Backward may read a setting that has changed since forward, so torch calls the real one."""

    kind: Any
    attributes: dict[str, Any]  # of `ctx`, with a value in the place of each tensor
    are_tensors: tuple[bool, ...]  # by argument of forward
    gives_tensors: tuple[bool, ...]  # by result of forward

    @functools.cached_property
    def values(self) -> list[Value]:
        return [*dict.fromkeys(leaves(self.attributes, Value))]

    @property
    def key(self) -> Hashable:
        """Equal for contexts that differ only in their tensors."""
        spelled = replace(
            self.attributes, lambda x: self.values.index(x) if type(x) is Value else x
        )
        objects = [id(x) for x in leaves(spelled, object) if hasattr(x, "__dict__")]
        return self.kind, repr(spelled), *objects

    def settings(self) -> Settings:
        given = {"ctx": replace(self.attributes, lambda x: None if type(x) is Value else x)}
        try:
            state = capture(internals.backward_of(self.kind), given, set())
        except CompileError:
            return Settings(object(), [])
        versions = [(id(x), x.is_inference() or internals.version(x)) for x in state.arrays]
        return Settings(state.key, versions)

    def backward(self, tensors: Sequence[Tensor], cotangents: Sequence[Tensor]) -> list[Any]:
        """A gradient for each tensor argument. `tensors` stand for `values`."""
        known, rest = dict(zip(self.values, tensors, strict=True)), iter(cotangents)
        held = replace(self.attributes, lambda x: known[x] if type(x) is Value else x)
        given = [next(rest) if is_tensor else None for is_tensor in self.gives_tensors]
        gradients = internals.backward_of(self.kind)(types.SimpleNamespace(**held), *given)
        gradients = gradients if isinstance(gradients, tuple | list) else (gradients,)
        return [g for g, is_tensor in zip(gradients, self.are_tensors, strict=False) if is_tensor]
