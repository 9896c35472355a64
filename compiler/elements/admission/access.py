"""The hooks at the user's lookups and writes: items, attributes, and operands of `is`."""

import operator
from collections import OrderedDict
from types import CellType, ModuleType
from typing import Any

import numpy as np
import torch

from loopgrad.compiler.elements.admission import allowed
from loopgrad.compiler.elements.tracing.lanes import Lanes, apply, singles
from loopgrad.compiler.elements.tracing.lifting import lift
from loopgrad.compiler.elements.tracing.proxy import Proxy
from loopgrad.compiler.elements.tracing.tracer import Tracer
from loopgrad.compiler.guards.effects import Writes
from loopgrad.compiler.guards.names import is_library
from loopgrad.compiler.trees import leaves, replace
from loopgrad.interop.torch_internals import buffers_of


def holder(tracer: Tracer, value: Any, name: str) -> Any:
    """An object whose attribute is about to be read."""
    if issubclass(type(value), ModuleType):
        if is_library(value.__name__):
            is_guarded = allowed.may_read(value, getattr(value, name, 0))
        else:
            is_guarded = id(value) in tracer.state.seen
        if not is_guarded:
            tracer.refuse(
                f"`{value.__name__}.{name}` may change from call to call, and is not guarded",
                "Read it outside the compiled function, and pass the value in.",
            )
    elif name == "__class__" and isinstance(value, Proxy | Lanes):
        tracer.refuse("`__class__` of a traced value is read", "Use `type` or `isinstance`.")
    return value


def source(tracer: Tracer, value: Any) -> Any:
    """An object whose item is about to be read."""
    if isinstance(value, Proxy):
        return value
    if isinstance(value, torch.Tensor):
        return lift(tracer, value)
    nest = tracer.nest
    if hasattr(type(value), "__missing__"):
        nest.diverge("a lookup may change a dict")
        tracer.writes.note(value)
    is_table = type(value) in (list, tuple, dict, OrderedDict, range, np.ndarray, np.matrix)
    return _Table(value) if nest.loops and is_table else value


class _Table:
    """Plain data, which each lane may read at another place."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(self._value, dict):
            index = replace(index, _position)
        if leaves(index, Lanes) and not leaves(index, Proxy):
            return apply(operator.getitem, self._value, index)
        return self._value[index]


def _position(value: Any) -> Any:
    if isinstance(value, Proxy) and not value.region.shape:
        dtype = value.region.storage.dtype
        return value if dtype.is_floating_point or dtype is torch.bool else value.number()
    return value


def _changing(tracer: Tracer, value: Any) -> Any:
    if not isinstance(value, Proxy | torch.Tensor) and not tracer.nest.owns(value):
        tracer.nest.diverge("it changes a Python object")
    return lift(tracer, value)


def target(tracer: Tracer, value: Any) -> Any:
    """An object whose item is about to be set."""
    value = _changing(tracer, value)
    return (
        value
        if isinstance(value, Proxy) or not tracer.nest.is_plain
        else _Items(value, tracer.writes)
    )


class _Items:
    """Notes which items of a Python container are set, or read to be changed by `+=`."""

    def __init__(self, container: Any, writes: Writes) -> None:
        self._container, self._writes = container, writes

    def __getitem__(self, key: Any) -> Any:
        self._writes.note(item := self._container[key])
        return item

    def __setitem__(self, key: Any, item: Any) -> None:
        self._note(key)
        self._container[key] = item

    def __delitem__(self, key: Any) -> None:
        self._note(key)
        del self._container[key]

    def _note(self, key: Any) -> None:
        if isinstance(self._container, dict):
            self._writes.keys.add(key)
        else:
            self._writes.note(self._container)


class owner:
    """An object whose attribute is about to be set. A layer would refuse a proxy as a buffer."""

    def __init__(self, tracer: Tracer, value: Any) -> None:
        object.__setattr__(self, "parts", (tracer, _changing(tracer, value)))

    def __getattribute__(self, name: str) -> Any:
        tracer, value = object.__getattribute__(self, "parts")
        tracer.writes.note(old := getattr(value, name))
        return old

    def __delattr__(self, name: str) -> None:
        tracer, value = object.__getattribute__(self, "parts")
        delattr(settable(tracer, value, name), name)

    def __setattr__(self, name: str, new: Any) -> None:
        tracer, value = object.__getattribute__(self, "parts")
        set_attribute(tracer, value, name, new)


def set_attribute(tracer: Tracer, value: Any, name: str, new: Any) -> None:
    settable(tracer, value, name)
    if isinstance(value, torch.nn.Module) and isinstance(new, Proxy):
        is_computed = hasattr(type(value), name)  # A property's getter is not to run here.
        if not is_computed and new is lift(tracer, getattr(value, name, None)):
            return  # `+=` stores the tensor that it has just changed.
        if name in buffers_of(value):
            buffers_of(value)[name] = new
            return
    setattr(value, name, new)


def settable(tracer: Tracer, value: Any, name: str) -> Any:
    """The object, if a change to this attribute of it could be undone."""
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    is_librarys = isinstance(value, ModuleType | type) and is_library(home)
    if is_librarys or name[:2] == name[-2:] == "__":
        tracer.refuse(f"setting `{name}` here could not be undone", "Set it outside the function.")
    tracer.writes.keys.add(name)
    return value


def updated(tracer: Tracer, value: Any) -> None:
    """The left side of `+=` and its kin."""
    kind = value.kind if isinstance(value, Lanes) else type(value)
    if not issubclass(kind, int | float | np.generic | tuple):
        tracer.writes.note(_changing(tracer, value))


def declared(tracer: Tracer, *names: str) -> None:
    """A `global` statement with its names, or a `nonlocal` with none."""
    writes = tracer.writes
    _changing(tracer, None)
    writes.keys.update(names)
    if not names:
        writes.kinds.add(CellType)


def made(tracer: Tracer, container: Any) -> Any:
    """A new list, dict or set."""
    nest = tracer.nest
    if not nest.is_plain:
        nest.note_made(container)
    return container


def itself(tracer: Tracer, value: Any) -> Any:
    """An operand of `is`, or the subject of a `match`."""
    return lift(tracer, singles(value) if leaves(value, Lanes) else value)


def matched_by_class(tracer: Tracer, value: Any) -> Any:
    """The subject of a `match` with a pattern that a tensor, an array or a float would fit."""
    if leaves(value, Proxy):
        tracer.refuse("`match` asks for the class of a traced value", "Use `isinstance`.")
    return singles(value) if leaves(value, Lanes) else value
