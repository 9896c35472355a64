"""Walk the nested tuples, lists, dicts and slices that a call's arguments come in."""

from collections.abc import Callable, Sequence
from typing import Any

Arguments = tuple[Sequence[Any], dict[str, Any]]  # a call's args and kwargs


def replace(tree: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to the leaves."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind([replace(item, change) for item in tree])
    if kind is dict:
        return {key: replace(item, change) for key, item in tree.items()}
    if kind is slice:
        return slice(change(tree.start), change(tree.stop), change(tree.step))
    return change(tree)


def leaves(tree: Any, kinds: type | tuple[type, ...]) -> list[Any]:
    """The leaves that are instances of `kinds`."""
    matches, pending = [], [tree]
    for item in pending:
        kind = type(item)
        if kind is tuple or kind is list:
            pending += item
        elif kind is dict:
            pending += item.values()
        elif kind is slice:
            pending += item.start, item.stop, item.step
        elif issubclass(kind, kinds):
            matches.append(item)
    return matches
