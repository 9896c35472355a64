"""The code that a function has been seen to run, which narrows the walk to what that can read."""

import dis
import functools
import gc
import importlib.util
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from loopgrad.compiler.guards.names import names_in

_CACHE = type(functools.cache(int))


@dataclass
class Reach:
    names: set[str] = field(default_factory=set)
    codes: dict[int, tuple[CodeType, dict[str, Any]]] = field(default_factory=dict)  # by id
    imported: dict[str, None] = field(default_factory=dict)  # inside a function

    def add(self, code: CodeType, namespace: dict[str, Any]) -> bool:
        """Note code with its globals, and say whether it is new."""
        if id(code) in self.codes:
            return False
        self.codes[id(code)] = code, namespace
        self.names |= names_in(code)[0]
        for name in _imports(code, namespace.get("__package__")):
            self.add_module(name)
        return True

    def add_module(self, name: str) -> bool:
        """Note a module, and the packages above it."""
        is_new = name not in self.imported
        while name:
            self.imported[name], name = None, name.rpartition(".")[0]
        return is_new

    def modules(self) -> list[ModuleType]:
        return [module for name in self.imported if (module := sys.modules.get(name)) is not None]


def _imports(code: CodeType, package: str | None) -> Iterator[str]:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, step in zip(steps, steps[2:], strict=False):
        if step.opname == "IMPORT_NAME" and (package or not level.argval):
            yield importlib.util.resolve_name("." * level.argval + step.argval, package)


def is_cache(value: object) -> bool:
    """Whether this is a function under `functools.cache` or `lru_cache`."""
    return type(value) is _CACHE


def changeable_answers(cache: Any) -> list[Any]:
    """The tensors, arrays and containers that a cache holds. Only the collector can list them."""
    parts = [x for x in gc.get_referents(cache) if x is not vars(cache)]
    store = [x for x in parts if type(x) is dict][-1]
    answers = [x for x in parts if x is not store]
    answers += store.values() if cache.cache_parameters()["maxsize"] is None else ()
    inside = [x for answer in answers if isinstance(answer, tuple) for x in answer]
    changeable = [x for x in answers if isinstance(x, list | dict | set)]
    arrays = [x for x in answers + inside if isinstance(x, Tensor | np.ndarray)]
    return sorted(changeable + arrays, key=id)
