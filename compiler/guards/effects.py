"""What a function does to Python objects: found after a run, undone, and replayed per call.

The guards have compared the old contents, so replaying the new ones is what the loop would do.
"""

import operator
import threading
from collections import ChainMap, UserDict, UserList
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from types import CellType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np
from torch import Tensor

from loopgrad.compiler.guards.containers import SEQUENCES, base_of, entries_of, items_of, refill
from loopgrad.compiler.guards.names import is_library, slots_of, wraps_function
from loopgrad.compiler.guards.state import Arrays, Globals, cell_value
from loopgrad.interop.runtime.progress import Reporter

# An object's position in the state, and a dict of its changed entries or a list of all its items.
Change = tuple[int, Any]
# Whether a change at this position and key, which is None for a list of items, is the function's.
Authorship = Callable[[int, Hashable], bool]

CONTAINERS = dict, *SEQUENCES, np.ndarray, Arrays


class Missing:
    """Stands for an entry that is not there."""


def is_alone() -> bool:
    """Whether no other thread could change an object."""
    return sum(not isinstance(thread, Reporter) for thread in threading.enumerate()) == 1


@dataclass
class Writes:
    """What the user's code has set out to change. Other threads' changes are not to be undone."""

    objects: list[Any]  # those of the state
    was_alone: bool = field(default_factory=is_alone)
    keys: set[Hashable] = field(default_factory=set)  # attributes, globals and keys of dicts
    wholes: set[int] = field(default_factory=set)  # the ids of objects that may change anywhere
    kinds: set[type] = field(default_factory=set)  # all objects of which may, as arrays by views
    suspects: set[Hashable] = field(default_factory=set)  # instructions that may change a container

    def note(self, value: Any) -> None:
        if issubclass(type(value), np.ndarray):
            self.kinds |= {np.ndarray, Arrays}
        else:
            self.wholes.add(id(value))
        if issubclass(type(value), UserDict | UserList | ChainMap):  # which wrap other containers
            self.kinds |= {dict, list}

    def is_author(self, position: int, key: Hashable) -> bool:
        """Whether a change to one of the objects is the function's, or another thread's."""
        if self.was_alone:
            return True
        holder = self.objects[position]
        ids = id(holder), id(getattr(holder, "__dict__", holder))
        kinds = *self.kinds, *(CONTAINERS if self.suspects else ())
        is_noted = not self.wholes.isdisjoint(ids) or isinstance(holder, kinds)
        return is_noted or (key is not None and key in self.keys)


def snapshot(objects: list[Any]) -> dict[int, Any]:
    """A shallow copy of the contents of each object that has some."""
    copies = {position: contents(holder) for position, holder in enumerate(objects)}
    return {position: copy for position, copy in copies.items() if copy is not None}


def undo(objects: list[Any], before: dict[int, Any], is_ours: Authorship) -> list[Change]:
    """Put the old contents back, and return the changes that had been made."""
    changed = differences(objects, before, is_ours)
    for position, old, _ in changed:
        apply(objects[position], old)
    return [(position, new) for position, _, new in changed]


def keys_of(changes: list[Change]) -> dict[int, tuple[Any, ...] | None]:
    """The objects that have changed, by position, each with its keys if it has any."""
    return {p: tuple(new) if isinstance(new, dict) else None for p, new in changes}


def differences(
    objects: list[Any], before: dict[int, Any], is_ours: Authorship
) -> list[tuple[int, Any, Any]]:
    """The position of each object that has changed, with what it held and what it holds."""
    changes = []
    for position, old in before.items():
        holder = objects[position]
        new = contents(holder)
        if isinstance(old, dict):
            both = {**old, **new}
            keys = [k for k in both if old.get(k, Missing) is not new.get(k, Missing)]
            keys = [k for k in keys if is_ours(position, k)]
            if isinstance(holder, dict) and not are_same(list(old), list(new)[: len(old)]):
                changed = bool(keys) or is_ours(position, None)  # Its order is to be kept too.
                old, new = list(old.items()), list(new.items())
            else:
                old, new = ({k: side.get(k, Missing) for k in keys} for side in (old, new))
                changed = bool(keys)
        elif isinstance(holder, np.ndarray | Arrays):
            differs = any(a.tobytes() != b.tobytes() for a, b in zip(old, new, strict=True))
            changed = differs and is_ours(position, None)
        else:
            is_same = are_same(old, new) or (isinstance(holder, SEQUENCES[-2:]) and old == new)
            changed = not is_same and is_ours(position, None)
        if changed:
            changes.append((position, old, new))
    return changes


def are_same(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and all(map(operator.is_, old, new))


def apply(holder: Any, new: Any) -> None:
    """Give an object these entries, or these items."""
    if isinstance(holder, np.ndarray | Arrays):
        for array, values in zip(arrays_of(holder), new, strict=True):
            array[...] = values
    elif isinstance(holder, CellType):
        (holder.cell_contents,) = new
    elif isinstance(new, list):
        refill(holder, new)
    else:
        for key, value in new.items():
            owner, put, remove = _accessors(holder, key)
            if value is not Missing:
                put(owner, key, value)
            elif (
                contents(holder).get(key, Missing) is not Missing
            ):  # An object may be listed twice.
                remove(owner, key)


def arrays_of(holder: np.ndarray | Arrays) -> list[np.ndarray]:
    return holder.arrays if isinstance(holder, Arrays) else [holder]


def _accessors(holder: Any, key: Any) -> tuple[Any, Callable[..., Any], Callable[..., Any]]:
    if isinstance(holder, type):
        return holder, type.__setattr__, type.__delattr__
    if isinstance(holder, Globals | dict):
        entries = holder.namespace if isinstance(holder, Globals) else holder
    elif key in slots_of(type(holder)):
        return holder, object.__setattr__, object.__delattr__
    else:
        entries = vars(holder)
    return entries, base_of(entries).__setitem__, base_of(entries).__delitem__


def contents(holder: Any) -> Any:
    """A dict of an object's entries, a list of its items, or None if it has neither."""
    if isinstance(holder, Globals):
        return {name: holder.namespace.get(name, Missing) for name in holder.names}
    if isinstance(holder, np.ndarray | Arrays):
        return [array.copy() for array in arrays_of(holder)]
    if isinstance(holder, SEQUENCES):
        return items_of(holder)
    if isinstance(holder, dict):
        return entries_of(holder)
    if isinstance(holder, CellType):
        return [cell_value(holder)]
    if isinstance(holder, ModuleType | type):
        module = holder.__name__ if isinstance(holder, ModuleType) else holder.__module__
        return (
            None if is_library(module) else {k: v for k, v in vars(holder).items() if k[:2] != "__"}
        )
    if isinstance(holder, Tensor | jax.Array | FunctionType) or wraps_function(holder):
        return None
    slots = {name: getattr(holder, name, Missing) for name in slots_of(type(holder))}
    return {**getattr(holder, "__dict__", {}), **slots}
