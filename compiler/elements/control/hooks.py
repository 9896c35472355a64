"""What rewritten code calls, with the tracer first. `callee` is here, and the rest are gathered."""

import functools
import sys
from collections.abc import Callable
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from loopgrad.compiler.elements.admission import allowed, caches, layer_calls, library_calls
from loopgrad.compiler.elements.admission.access import declared as declared
from loopgrad.compiler.elements.admission.access import holder as holder
from loopgrad.compiler.elements.admission.access import itself as itself
from loopgrad.compiler.elements.admission.access import made as made
from loopgrad.compiler.elements.admission.access import matched_by_class as matched_by_class
from loopgrad.compiler.elements.admission.access import owner as owner
from loopgrad.compiler.elements.admission.access import source as source
from loopgrad.compiler.elements.admission.access import target as target
from loopgrad.compiler.elements.admission.access import updated as updated
from loopgrad.compiler.elements.admission.catching import Attempt as Attempt
from loopgrad.compiler.elements.admission.catching import caught as caught
from loopgrad.compiler.elements.admission.implicit import Admit
from loopgrad.compiler.elements.control.branches import UNSET as UNSET
from loopgrad.compiler.elements.control.branches import Branch as Branch
from loopgrad.compiler.elements.control.carry import Appended
from loopgrad.compiler.elements.control.loops import Running as Running
from loopgrad.compiler.elements.control.series import BUILDERS
from loopgrad.compiler.elements.control.substitutes import substitute_for
from loopgrad.compiler.elements.source import rewrite
from loopgrad.compiler.elements.tracing.lanes import Lanes
from loopgrad.compiler.elements.tracing.proxy import Proxy
from loopgrad.compiler.elements.tracing.tracer import Tracer
from loopgrad.compiler.guards.names import is_generated, is_library, is_shared, wraps_function
from loopgrad.compiler.guards.state import NewName, cell_value

_CACHED = type(functools.cache(abs))


def callee(tracer: Tracer, fn: Any) -> Any:
    """What to call in place of `fn`."""
    kind = type(fn)
    if kind is FunctionType:
        return _function(tracer, fn)
    bound = getattr(fn, "__self__", None)
    if isinstance(bound, Proxy | Lanes | Appended) or isinstance(fn, Proxy):
        return fn
    if kind is MethodType and not _is_librarys_method(fn):
        return MethodType(callee(tracer, fn.__func__), bound)
    if wraps_function(fn):
        if getattr(fn, "through_numpy", tracer.through_numpy) != tracer.through_numpy:
            tracer.refuse(
                f"`{fn.__name__}` is compiled with another `through_numpy` than its caller",
                "Give both the same setting.",
            )
        return callee(tracer, fn.py_func)
    if kind is _CACHED:
        tracer.nest.diverge("it calls a cached function")
        return functools.partial(caches.look_up, tracer, fn, callee(tracer, fn.__wrapped__))
    if isinstance(fn, torch.nn.Module) or _has_own_call(kind):
        return callee(tracer, MethodType(kind.__call__, fn))
    if isinstance(fn, functools.partial):
        return functools.partial(callee(tracer, fn.func), *fn.args, **fn.keywords)
    if isinstance(fn, type) and not is_library(fn.__module__):
        return library_calls.constructor(tracer, fn)
    if fn is getattr or fn is hasattr:
        return functools.partial(
            _by_name, tracer, library_calls.checked(tracer, _admit(tracer), fn, None)
        )
    if fn is max or fn is min:
        return functools.partial(
            library_calls.with_admitted_key, _admit(tracer), substitute_for(tracer, fn)
        )
    bound = None if isinstance(bound, ModuleType) else bound
    return substitute_for(tracer, fn) or library_calls.checked(tracer, _admit(tracer), fn, bound)


def builder(tracer: Tracer, fn: Any) -> Any:
    """What to call in place of `fn` in the head of a `for`."""
    fn = range if substitute_for(tracer, fn) is range else fn
    if isinstance(fn, type) and fn in BUILDERS:
        return functools.partial(BUILDERS[fn], tracer)
    return callee(tracer, fn)


def context(tracer: Tracer, manager: Any) -> Any:
    """What a `with` enters. It might swallow an exception that only some lanes would raise."""
    module = type(manager).__module__
    if is_library(module) and hasattr(manager, "__enter__"):
        library_calls.check_allowed(tracer, manager.__enter__, manager, module)
    if module.startswith(("torch.autograd", "numpy")):
        return manager
    tracer.nest.diverge("it has a `with`")
    return manager if module.startswith("torch") else Attempt(tracer, manager)


def imports(tracer: Tracer, module: str) -> None:
    """An import inside the function, which the guards do not follow."""
    if not is_library(module):
        tracer.refuse(f"`{module}` is imported inside the function", "Import it at the top.")


def _admit(tracer: Tracer) -> Admit:
    return functools.partial(callee, tracer)


def _has_own_call(kind: type) -> bool:
    return any("__call__" in vars(b) and not is_library(b.__module__) for b in kind.__mro__)


def _is_librarys_method(method: MethodType) -> bool:
    fn = method.__func__
    if not isinstance(fn, FunctionType):
        return False
    is_imitated = allowed.is_plain_wrapper(fn) or layer_calls.is_of_layer(fn)
    return is_library(fn.__module__) and not is_imitated


def _function(tracer: Tracer, fn: FunctionType) -> Callable[..., Any]:
    home = fn.__globals__.get("__name__")
    if not is_library(home):
        return _with_hooks(tracer, fn)
    if allowed.is_plain_wrapper(fn):
        return _around_hooks(tracer, fn)
    if layer_calls.is_of_layer(fn):
        return functools.partial(layer_calls.run, tracer, _admit(tracer), fn)
    if home is not None and home.startswith("loopgrad.compiler"):
        return fn
    return substitute_for(tracer, fn) or library_calls.checked(tracer, _admit(tracer), fn, None)


def _with_hooks(tracer: Tracer, fn: FunctionType) -> Callable[..., Any]:
    if rewrite.is_rewritten(fn):
        return fn
    if is_generated(fn):
        tracer.nest.diverge("it makes an object")
        return fn
    if id(fn) not in tracer.state.seen:
        names = tracer.state.names
        if not (parts := set(fn.__code__.co_qualname.split(".")[-2:])) <= names:
            names |= parts  # The guards pass over a method until it and its class are named.
            raise NewName
        tracer.refuse(
            f"`{fn.__qualname__}` is reached in a way that the guards cannot follow",
            "Call it by its own name.",
        )
    hooked = rewrite.with_hooks(fn, sys.modules[__name__], tracer)
    if hooked is None:
        tracer.refuse(
            f"the source of `{fn.__qualname__}` cannot be found, or has changed since its import",
            "Define it in a file or a notebook cell, and reload it after an edit.",
        )
    return hooked


def _around_hooks(tracer: Tracer, wrapper: FunctionType) -> Callable[..., Any]:
    """A copy of a decorator's wrapper, whose function goes through `callee`."""
    inner, cells = vars(wrapper)["__wrapped__"], wrapper.__closure__ or ()
    cells = tuple(CellType(callee(tracer, inner)) if cell_value(c) is inner else c for c in cells)
    return FunctionType(wrapper.__code__, wrapper.__globals__, closure=cells)


def _by_name(tracer: Tracer, fn: Callable[..., Any], value: Any, name: Any, *default: Any) -> Any:
    """`getattr` or `hasattr`. Of a class or a module, the guards follow only what is named."""
    names = tracer.state.names
    if isinstance(name, str) and name not in names and is_shared(value, name):
        names.add(name)
        raise NewName
    return fn(holder(tracer, value, name), name, *default)
