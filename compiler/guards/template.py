"""A result with holes: rebuilt on each call around that call's tensors and objects.

Pickle already knows how to take any object apart and rebuild it. The bytes never leave memory.
"""

import io
import pickle
from collections.abc import Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from loopgrad.compiler.errors import Site, refusal
from loopgrad.compiler.guards.state import State

Kinds = type | tuple[type, ...]


class Template(NamedTuple):
    data: bytes
    kept: list[Any]  # classes and functions, which pickle could find only by their names

    def fill(self, values: Sequence[Any], state: State) -> Any:
        """Rebuild the value, given one real value for each hole."""
        loader = _Loader(io.BytesIO(self.data))
        loader.sources = values, state.objects, self.kept
        return loader.load()


class _Loader(pickle.Unpickler):
    sources: tuple[Sequence[Any], ...]

    def persistent_load(self, hole: tuple[int, int]) -> Any:
        return self.sources[hole[0]][hole[1]]


class _Saver(pickle.Pickler):
    def __init__(self, file: io.BytesIO, state: State, kind: Kinds) -> None:
        super().__init__(file)
        self.seen, self.kind = state.seen, kind
        self.holes: dict[int, tuple[int, Any]] = {}
        self.kept: list[Any] = []

    def persistent_id(self, part: object) -> tuple[int, int] | None:
        if id(part) in self.seen:
            return 1, self.seen[id(part)]
        if isinstance(part, self.kind):
            return 0, self.holes.setdefault(id(part), (len(self.holes), part))[0]
        if isinstance(part, Tensor) or (isinstance(part, FunctionType) and part.__closure__):
            name = type(part).__name__
            raise TypeError(
                f"a {name} was made out of the compiler's sight, or holds variables of the loop"
            )
        if isinstance(part, type | FunctionType | ModuleType):
            self.kept.append(part)
            return 2, len(self.kept) - 1
        return None


def make_template(value: Any, state: State, start: Site, kind: Kinds) -> tuple[Template, list[Any]]:
    """The template of a value, and its new instances of `kind`, each of which leaves a hole."""
    file = io.BytesIO()
    saver = _Saver(file, state, kind)
    try:
        saver.dump(value)
    except (pickle.PicklingError, TypeError) as error:
        cause = f"it hands on a value that cannot be rebuilt ({error})"
        raise refusal(
            cause, start, "Use only tensors and plain data from the loop after it."
        ) from None
    return Template(file.getvalue(), saver.kept), [part for _, part in saver.holes.values()]
