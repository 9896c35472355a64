"""A result with holes: rebuilt on each call around that call's tensors and objects.

Pickle already knows how to take any object apart and rebuild it. The bytes never leave memory.
"""

import io
import pickle
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from loopgrad.compiler.proxy import Proxy
from loopgrad.compiler.state import State


class Template(NamedTuple):
    data: bytes
    kept: list[Any]  # classes and functions, which pickle could find only by their names

    def fill(self, values: Sequence[Any], state: State) -> Any:
        """Rebuild the value, given one real value for each proxy."""
        sources = values, state.objects, self.kept

        class Loader(pickle.Unpickler):
            def persistent_load(self, hole: Any) -> Any:
                return sources[hole[0]][hole[1]]

        return Loader(io.BytesIO(self.data)).load()


def make_template(
    value: Any, state: State, refuse: Callable[[str], Any]
) -> tuple[Template, list[Proxy]]:
    """The template of a value, and the proxies that were in it."""
    proxies: dict[int, tuple[int, Proxy]] = {}
    kept: list[Any] = []

    class Saver(pickle.Pickler):
        def persistent_id(self, part: Any) -> Any:
            if isinstance(part, Proxy):
                return 0, proxies.setdefault(id(part), (len(proxies), part))[0]
            if id(part) in state.seen:
                return 1, state.seen[id(part)]
            if isinstance(part, Tensor) or (isinstance(part, FunctionType) and part.__closure__):
                refuse(
                    f"a {type(part).__name__} that was made outside the trace or holds a part of it"
                )
            if isinstance(part, type | FunctionType | ModuleType):
                kept.append(part)
                return 2, len(kept) - 1
            return None

    file = io.BytesIO()
    try:
        Saver(file).dump(value)
    except (pickle.PicklingError, TypeError) as error:
        refuse(f"a value that cannot be rebuilt ({error})")
    return Template(file.getvalue(), kept), [proxy for _, proxy in proxies.values()]
