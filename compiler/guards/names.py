"""Which globals and attributes a piece of code, or a class, can read."""

import dis
import functools
import inspect
import re
import sys
import weakref
from collections.abc import Callable
from types import (
    CodeType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any, TypeVar

import torch

_T = TypeVar("_T")

_LIBRARIES = sys.stdlib_module_names - {"__main__", "test"} | {"torch", "numpy", "scipy", "numba"}
_LIBRARIES |= {"jax", "jaxlib", "loopgrad"}

# Code that has one of these names can read attributes that it does not name.
REFLECTION = frozenset((
    "getattr", "hasattr", "setattr", "vars", "__dict__", "__getattribute__", "attrgetter",
    "methodcaller", "asdict", "astuple",
))  # fmt: skip
_WITH_LOOPS = ("loopgrad.bench.", "loopgrad.doctor")  # Their loops are compiled as a user's are.
_ON_ANY_CLASS = ("__dict__", "__weakref__")


def cached_by_class(fn: Callable[[type], _T]) -> Callable[[type], _T]:
    """A cache that lets its classes go, as torch's `parametrize` makes one that holds its layer."""
    answers: weakref.WeakKeyDictionary[type, _T] = weakref.WeakKeyDictionary()

    @functools.wraps(fn)
    def cached(kind: type) -> _T:
        try:
            return answers[kind]
        except KeyError:
            return answers.setdefault(kind, fn(kind))

    return cached


@functools.cache
def is_library(module: str | None) -> bool:
    """Whether a module's code is taken as given, and not read."""
    if module is None or module.startswith(_WITH_LOOPS):
        return False
    return module.partition(".")[0] in _LIBRARIES


@functools.lru_cache(1024)
def names_in(code: CodeType) -> tuple[frozenset[str], tuple[str, ...]]:
    """Every name in the code, and the globals among them."""
    names, instructions = set(code.co_names), list(dis.get_instructions(code))
    read_globals = [i.argval for i in instructions if i.opname.endswith(("_GLOBAL", "_NAME"))]
    if any(i.opname == "MATCH_CLASS" for i in instructions):
        names.add("getattr")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            more, globals_ = names_in(inner)
            names |= more
            read_globals += globals_
        elif isinstance(inner, str) and "{" in inner:  # as in "{0.mode}".format(options)
            names.update(re.findall(r"\.(\w+)", " ".join(re.findall(r"{[^{}]*", inner))))
    # Tools that rewrite code, as pytest does to `assert`, use names that no source could.
    return frozenset(names), tuple(
        name for name in dict.fromkeys(read_globals) if name.isidentifier()
    )


@cached_by_class
def inherited_names(kind: type) -> frozenset[str]:
    """The names in the methods that a class has from libraries, as an enum's `_value_`."""
    bases = (b for b in kind.__mro__ if is_library(b.__module__) and b is not torch.nn.Module)
    members = (getattr(m, "fget", m) for base in bases for m in vars(base).values())
    codes = (getattr(member, "__code__", None) for member in members)
    return frozenset().union(*(names_in(code)[0] for code in codes if isinstance(code, CodeType)))


@cached_by_class
def built_in_repr(kind: type) -> Any:
    """What shows the value that an instance has from a base such as `int`, if it has one."""
    bases = (base for base in kind.__mro__ if base not in (object, SimpleNamespace))
    shows = (vars(base).get("__repr__") for base in bases)
    return next((show for show in shows if isinstance(show, WrapperDescriptorType)), None)


@cached_by_class
def is_extension(kind: type) -> bool:
    """Whether a class that is no library's is written in C, so that `vars` misses its state."""
    bases = [base for base in kind.__mro__ if not is_library(base.__module__)]
    members = (m for base in bases for n, m in vars(base).items() if n not in _ON_ANY_CLASS)
    in_c = GetSetDescriptorType, MethodDescriptorType, WrapperDescriptorType
    return any(isinstance(member, in_c) and member.__objclass__ in bases for member in members)


def slots_of(kind: type) -> tuple[str, ...]:
    bases = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return tuple(n for base in bases for n, m in base.items() if type(m) is MemberDescriptorType)


def wraps_function(value: object) -> bool:
    """Whether this is a function under numba's decorator or ours, which keep it as `py_func`."""
    return type(value).__module__.startswith(("numba", "loopgrad")) and hasattr(value, "py_func")


def is_generated(fn: Any) -> bool:
    """Whether this is a method that was made for a dataclass or a named tuple, and moves fields."""
    code = getattr(inspect.unwrap(fn), "__code__", None)
    return code is not None and code.co_filename == "<string>" and fn.__name__[:2] == "__"
