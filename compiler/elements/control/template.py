"""A result with holes: rebuilt on each call around that call's tensors and objects.

Pickle already knows how to take any object apart and rebuild it. The bytes never leave memory.
"""

import io
import pickle
from collections.abc import Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from loopgrad.compiler.elements.tracing.proxy import Proxy
from loopgrad.compiler.errors import Site, refusal
from loopgrad.compiler.guards.state import State


class Template(NamedTuple):
    data: bytes
    kept: list[Any]  # classes and functions, which pickle could find only by their names

    def fill(self, values: Sequence[Any], state: State) -> Any:
        """Rebuild the value, given one real value for each proxy."""
        loader = _Loader(io.BytesIO(self.data))
        loader.sources = values, state.objects, self.kept
        return loader.load()


class _Loader(pickle.Unpickler):
    sources: tuple[Sequence[Any], ...]

    def persistent_load(self, hole: tuple[int, int]) -> Any:
        return self.sources[hole[0]][hole[1]]


class _Saver(pickle.Pickler):
    def __init__(self, file: io.BytesIO, state: State) -> None:
        super().__init__(file)
        self.seen = state.seen
        self.proxies: dict[int, tuple[int, Proxy]] = {}
        self.kept: list[Any] = []

    def persistent_id(self, part: object) -> tuple[int, int] | None:
        if isinstance(part, Proxy):
            return 0, self.proxies.setdefault(id(part), (len(self.proxies), part))[0]
        if id(part) in self.seen:
            return 1, self.seen[id(part)]
        if isinstance(part, Tensor) or (isinstance(part, FunctionType) and part.__closure__):
            name = type(part).__name__
            raise TypeError(f"a {name} was made outside the trace, or holds a part of it")
        if isinstance(part, type | FunctionType | ModuleType):
            self.kept.append(part)
            return 2, len(self.kept) - 1
        return None


def make_template(value: Any, state: State, start: Site) -> tuple[Template, list[Proxy]]:
    """The template of a value, and the proxies that were in it."""
    file = io.BytesIO()
    saver = _Saver(file, state)
    try:
        saver.dump(value)
    except (pickle.PicklingError, TypeError) as error:
        cause = f"the function returns or stores a value that cannot be rebuilt ({error})"
        raise refusal(cause, start, "Return tensors and plain data.") from None
    return Template(file.getvalue(), saver.kept), [proxy for _, proxy in saver.proxies.values()]
