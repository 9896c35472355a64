"""What rewritten code calls: the gate for every call, loop and write of the user's."""

import functools
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from loopgrad.compiler import rewrite
from loopgrad.compiler.branches import UNSET as UNSET
from loopgrad.compiler.branches import Branch as Branch
from loopgrad.compiler.carry import Appended
from loopgrad.compiler.frames import Diverged, Unmasked
from loopgrad.compiler.lanes import Lanes, apply, singles
from loopgrad.compiler.loops import Running as Running
from loopgrad.compiler.names import is_library, is_shared
from loopgrad.compiler.proxy import Proxy
from loopgrad.compiler.series import BUILDERS
from loopgrad.compiler.state import NewName, has_hooks
from loopgrad.compiler.substitutes import substitute_for
from loopgrad.compiler.torch_calls import lift
from loopgrad.compiler.tracer import current
from loopgrad.compiler.trees import leaves, replace
from loopgrad.interop.torch_internals import buffers_of

# Libraries whose functions give the same result on every call, apart from the names below.
_PURE = frozenset((
    "builtins", "math", "cmath", "itertools", "functools", "operator", "_operator", "_functools",
    "collections", "_collections", "bisect", "_bisect", "heapq", "_heapq", "typing", "enum", "copy",
    "contextlib", "dataclasses", "types", "statistics", "fractions", "numpy", "scipy", "torch",
    "loopgrad",
))  # fmt: skip
_IMPURE = frozenset((
    "open", "print", "input", "exec", "eval", "breakpoint", "globals", "locals", "id", "__import__",
    "load", "save", "savez", "savetxt", "loadtxt", "fromfile", "tofile", "manual_seed", "seed",
    "rvs",
))  # fmt: skip
# What may be called while lanes are running, because it changes nothing on the host.
_READ_ONLY = frozenset((
    "range", "len", "int", "float", "bool", "abs", "min", "max", "sum", "round", "divmod", "pow",
    "zip", "enumerate", "reversed", "sorted", "list", "tuple", "slice", "any", "all", "isinstance",
    "get", "items", "keys", "values", "index", "count", "item", "tolist", "astype", "reshape",
    "numel",
))  # fmt: skip
_CHANGES_OWNER = frozenset(("append", "extend", "insert", "pop", "add", "setdefault", "reverse"))
_ON_DATA = frozenset(("len", "abs", "round", "divmod", "pow", "range", "get"))
_WRITES_ARRAYS = frozenset(("copyto", "put", "place", "putmask", "fill_diagonal", "put_along_axis"))


def callee(fn: Any) -> Any:
    """What to call in place of `fn`."""
    if isinstance(fn, MethodType) and isinstance(fn.__self__, Appended):
        return fn
    if isinstance(fn, MethodType) and not is_library(fn.__func__.__module__):  # also a compiled one
        return MethodType(callee(fn.__func__), fn.__self__)
    if isinstance(fn, FunctionType) and not is_library(fn.__globals__.get("__name__")):
        return _with_hooks(fn)
    bound = getattr(fn, "__self__", None)
    if isinstance(bound, Proxy | Lanes) or isinstance(fn, Proxy):
        return fn
    kind = type(fn)
    if kind.__module__.startswith(("numba", "loopgrad")) and hasattr(fn, "py_func"):
        if getattr(fn, "through_numpy", current().through_numpy) != current().through_numpy:
            current().refuse(
                f"`{fn.__name__}` is compiled with another `through_numpy` than its caller",
                "Give both the same setting.",
            )
        return callee(fn.py_func)
    if isinstance(fn, torch.nn.Module):
        return _forward_of(fn)
    if isinstance(fn, functools.partial):
        return functools.partial(callee(fn.func), *fn.args, **fn.keywords)
    if not is_library(kind.__module__) and not isinstance(fn, type) and callable(fn):
        return callee(fn.__call__)
    if fn is getattr or fn is hasattr:
        return functools.partial(_by_name, _checked(fn, bound))
    return substitute_for(fn) or _checked(fn, bound)


def builder(fn: Any) -> Any:
    """What to call in place of `fn` in the head of a `for`."""
    fn = range if substitute_for(fn) is range else fn
    return (isinstance(fn, type) and BUILDERS.get(fn)) or callee(fn)


def _with_hooks(fn: FunctionType) -> Callable[..., Any]:
    hooked = rewrite.with_hooks(fn, sys.modules[__name__])
    if hooked is None:
        current().refuse(
            f"the source of `{fn.__qualname__}` cannot be found, or has changed since its import",
            "Define it in a file or a notebook cell, and reload it after an edit.",
        )
    return hooked


def _forward_of(layer: torch.nn.Module) -> Callable[..., Any]:
    if has_hooks(layer):
        current().refuse(
            f"this {type(layer).__name__} has hooks, which would run only once",
            "Remove them, or call the layer outside the compiled function.",
        )
    if type(layer).forward is torch.nn.Sequential.forward:
        return lambda x: functools.reduce(lambda y, part: callee(part)(y), layer.children(), x)
    return callee(layer.forward)


def _by_name(fn: Callable[..., Any], holder: Any, name: Any, *default: Any) -> Any:
    """`getattr` or `hasattr`. Of a class or a module, the guards follow only what is named."""
    names = current().state.names
    if isinstance(name, str) and name not in names and is_shared(holder, name):
        names.add(name)
        raise NewName
    return fn(holder, name, *default)


def _checked(fn: Any, bound: Any) -> Any:
    tracer, name = current(), getattr(fn, "__name__", "")
    is_method = bound is not None and not isinstance(bound, ModuleType)
    module = type(bound).__module__ if is_method else getattr(fn, "__module__", None)
    module = module or type(fn).__module__
    if not is_library(module):  # a class of the user's
        tracer.nest.diverge("it makes an object")
        return fn
    package = module.partition(".")[0]
    if package not in _PURE or name in _IMPURE or ".random" in module:
        tracer.refuse(
            f"`{name or fn}` is random, has a side effect or cannot be traced, so a compiled call "
            "could not repeat it",
            "Call it outside the compiled function, and pass its result in.",
        )
    if tracer.nest.is_plain or package == "torch":
        return fn
    if name in _CHANGES_OWNER and tracer.nest.owns(bound):
        return fn
    is_free = package in ("math", "numpy") and not is_method and name not in _WRITES_ARRAYS
    if not (is_free or name in _READ_ONLY or package == "itertools"):
        tracer.nest.diverge(f"it calls `{name}`")
    if is_free or name in _ON_DATA:
        return functools.partial(_in_each_lane, fn)
    return fn


def _in_each_lane(fn: Any, *args: Any, **kwargs: Any) -> Any:
    if "out" in kwargs or len(args) > getattr(fn, "nin", len(args)):
        current().nest.diverge("it changes a Python object")
    if leaves((args, kwargs), (Proxy, torch.Tensor)):
        return fn(*args, **kwargs)
    return apply(functools.partial(fn, **singles(kwargs)) if kwargs else fn, *args)


def source(value: Any) -> Any:
    """An object whose item is about to be read."""
    if isinstance(value, Proxy):
        return value
    if isinstance(value, torch.Tensor):
        return lift(value)
    nest = current().nest
    if not nest.is_plain and hasattr(value, "__missing__"):
        nest.diverge("a lookup may change a dict")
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


def target(value: Any) -> Any:
    """An object whose item or attribute is about to be set."""
    if not isinstance(value, Proxy | torch.Tensor) and not current().nest.owns(value):
        current().nest.diverge("it changes a Python object")
    return lift(value)


def made(container: Any) -> Any:
    """A new list, dict or set."""
    nest = current().nest
    if not nest.is_plain:
        nest.note_made(container)
    return container


def itself(value: Any) -> Any:
    """An operand of `is`, or the subject of a `match`."""
    return lift(singles(value) if leaves(value, Lanes) else value)


def context(manager: Any) -> Any:
    """What a `with` enters. It might swallow an exception that only some lanes would raise."""
    if not type(manager).__module__.startswith(("torch.autograd", "numpy")):
        current().nest.diverge("it has a `with`")
    return manager


class owner:
    """An object whose attribute is about to be set. A layer would refuse a proxy as a buffer."""

    def __init__(self, value: Any) -> None:
        object.__setattr__(self, "value", target(value))

    def __getattribute__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "value"), name)

    def __delattr__(self, name: str) -> None:
        delattr(object.__getattribute__(self, "value"), name)

    def __setattr__(self, name: str, new: Any) -> None:
        value = object.__getattribute__(self, "value")
        if isinstance(value, torch.nn.Module) and isinstance(new, Proxy):
            if new is lift(getattr(value, name, None)):
                return  # `+=` stores the tensor that it has just changed.
            if name in buffers_of(value):
                buffers_of(value)[name] = new
                return
        setattr(value, name, new)


def updated(value: Any) -> None:
    """The left side of `+=` and its kin."""
    kind = value.kind if isinstance(value, Lanes) else type(value)
    if not issubclass(kind, int | float | np.generic | tuple):
        target(value)


def imports(module: str) -> None:
    """An import inside the function, which the guards do not follow."""
    if not is_library(module):
        current().refuse(f"`{module}` is imported inside the function", "Import it at the top.")


def caught() -> None:
    """The start of an `except` block, which must not see what running as lanes has raised."""
    error = sys.exception()
    if error is not None and not isinstance(error, Exception):
        raise error
    tracer = current()
    if tracer.masked:
        raise Unmasked(tracer.last_masked())
    if tracer.as_lanes:
        raise Diverged([*tracer.as_lanes][-1], "the function catches an exception")
