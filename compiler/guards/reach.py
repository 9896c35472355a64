"""The code that a function has been seen to run, which narrows the walk to what that can read."""

import functools
import sys
from dataclasses import dataclass, field
from types import CodeType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from loopgrad.compiler.guards.names import names_in
from loopgrad.interop.python_internals import cached_answers, imports_in

_CACHE = type(functools.cache(int))


@dataclass
class Reach:
    names: set[str] = field(default_factory=set)
    codes: dict[int, tuple[CodeType, dict[str, Any]]] = field(default_factory=dict)  # by id
    imported: dict[str, None] = field(default_factory=dict)  # inside a function
    reads_identities: bool = False  # It has called `id` or `hash`, on an unknown object.
    pinned: set[int] = field(default_factory=set)  # the ids of objects whose identity counts

    def add(self, code: CodeType, namespace: dict[str, Any]) -> bool:
        """Note code with its globals, and say whether it is new."""
        if id(code) in self.codes:
            return False
        self.codes[id(code)] = code, namespace
        self.names |= names_in(code)[0]
        for name in imports_in(code, namespace.get("__package__")):
            self.add_module(name)
        if "modules" in code.co_names:  # as in `sys.modules[__name__].limit`
            own = [namespace.get("__name__")] * ("__name__" in code.co_names)
            for found in filter(sys.modules.__contains__, {*own, *map(str, code.co_consts)}):
                self.add_module(str(found))
        return True

    def add_module(self, name: str) -> bool:
        """Note a module, and the packages above it."""
        is_new = name not in self.imported
        while name:
            self.imported[name], name = None, name.rpartition(".")[0]
        return is_new

    @property
    def size(self) -> int:
        """It grows whenever there is more to walk."""
        return len(self.codes) + len(self.imported) + len(self.pinned) + self.reads_identities

    def modules(self) -> list[ModuleType]:
        return [module for name in self.imported if (module := sys.modules.get(name)) is not None]


def is_cache(value: object) -> bool:
    """Whether this is a function under `functools.cache` or `lru_cache`."""
    return type(value) is _CACHE


def changeable_answers(cache: Any) -> list[Any]:
    """The tensors, arrays and containers that a cache holds."""
    answers = cached_answers(cache)
    inside = [x for answer in answers if isinstance(answer, tuple) for x in answer]
    changeable = [x for x in answers if isinstance(x, list | dict | set)]
    arrays = [x for x in answers + inside if isinstance(x, Tensor | np.ndarray)]
    return sorted(changeable + arrays, key=id)
