"""What a function does to Python objects: found after the trace, undone, and replayed per call.

The guards have compared the old contents, so replaying the new ones is what the loop would do.
"""

import collections
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from loopgrad.compiler.names import is_library, slots_of
from loopgrad.compiler.state import Globals, Table, cell_value

Change = tuple[int, Any]  # an object's position in the state, and its new contents


class Missing:
    """Stands for an entry that is not there."""


def snapshot(objects: list[Any]) -> dict[int, Any]:
    """A shallow copy of the contents of each object that has some."""
    copies = {position: _contents(holder) for position, holder in enumerate(objects)}
    return {position: copy for position, copy in copies.items() if copy is not None}


def undo(objects: list[Any], before: dict[int, Any]) -> list[Change]:
    """Put the old contents back, and return the changes that had been made."""
    now = {position: _contents(objects[position]) for position in before}
    changes = []
    for position, old in before.items():
        new = now[position]
        if isinstance(old, dict):
            keys = [k for k in {**old, **new} if old.get(k, Missing) is not new.get(k, Missing)]
            old, new = ({k: side.get(k, Missing) for k in keys} for side in (old, new))
            changed = bool(keys)
        elif isinstance(objects[position], np.ndarray | Table):
            changed = any(a.tobytes() != b.tobytes() for a, b in zip(old, new, strict=True))
        else:
            changed = len(old) != len(new) or any(a is not b for a, b in zip(old, new, strict=True))
        if changed:
            changes.append((position, new))
            apply(objects[position], old)
    return changes


def apply(holder: Any, contents: Any) -> None:
    """Give an object these entries, or these items."""
    if isinstance(holder, np.ndarray | Table):
        for array, values in zip(_arrays(holder), contents, strict=True):
            array[...] = values
    elif isinstance(holder, CellType):
        (holder.cell_contents,) = contents
    elif isinstance(contents, list):
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(contents)
    else:
        for key, value in contents.items():
            put, remove = _accessors(holder, key)
            remove(key) if value is Missing else put(key, value)


def _arrays(holder: Any) -> Any:
    return holder.arrays if isinstance(holder, Table) else [holder]


def _accessors(holder: Any, key: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    if isinstance(holder, type):
        return type.__setattr__.__get__(holder), type.__delattr__.__get__(holder)
    if isinstance(holder, Globals | dict):
        entries = holder.namespace if isinstance(holder, Globals) else holder
    elif key in slots_of(type(holder)):
        return object.__setattr__.__get__(holder), object.__delattr__.__get__(holder)
    else:
        entries = vars(holder)
    return entries.__setitem__, entries.__delitem__


def _contents(holder: Any) -> Any:
    if isinstance(holder, Globals):
        return {name: holder.namespace.get(name, Missing) for name in holder.names}
    if isinstance(holder, np.ndarray | Table):
        return [array.copy() for array in _arrays(holder)]
    if isinstance(holder, list | set | collections.deque):
        return list(holder)
    if isinstance(holder, dict):
        return dict(holder)
    if isinstance(holder, CellType):
        return [cell_value(holder)]
    if isinstance(holder, ModuleType | type):
        module = holder.__name__ if isinstance(holder, ModuleType) else holder.__module__
        return (
            None if is_library(module) else {k: v for k, v in vars(holder).items() if k[:2] != "__"}
        )
    if (
        isinstance(holder, Tensor | FunctionType)
        or hasattr(holder, "py_func")
        or hasattr(holder, "aval")
    ):
        return None
    slots = {name: getattr(holder, name, Missing) for name in slots_of(type(holder))}
    return {**getattr(holder, "__dict__", {}), **slots}
