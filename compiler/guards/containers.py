"""Read and refill Python's containers without running the methods that a subclass overrides."""

import array
import collections
from typing import Any

SEQUENCES = (list, set, collections.deque, bytearray, array.array)
# An OrderedDict keeps its order apart from the dict that it is, so it comes first.
_BASES = (collections.OrderedDict, dict, *SEQUENCES, tuple, frozenset)


def base_of(container: Any) -> Any:
    """The built-in type whose methods see what a container really holds."""
    kind = type(container)
    return kind if kind in _BASES else next((b for b in _BASES if issubclass(kind, b)), kind)


def items_of(container: Any) -> list[Any]:
    return list(base_of(container).__iter__(container))


def entries_of(mapping: Any) -> dict[Any, Any]:
    base = base_of(mapping)
    return {key: base.__getitem__(mapping, key) for key in base.__iter__(mapping)}


def refill(container: Any, items: list[Any]) -> None:
    """Replace all that a container holds. A dict's items are pairs."""
    base = base_of(container)
    if base is array.array:  # It has no `clear` before Python 3.13.
        base.__delitem__(container, slice(None))
    else:
        base.clear(container)
    if isinstance(container, dict):
        for key, value in items:
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, items)
