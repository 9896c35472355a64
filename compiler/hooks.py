"""What rewritten code calls. This file has the gate for every call, and gathers the other hooks."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import torch

from loopgrad.compiler import allowed, caches, rewrite
from loopgrad.compiler.access import declared as declared
from loopgrad.compiler.access import holder as holder
from loopgrad.compiler.access import itself as itself
from loopgrad.compiler.access import made as made
from loopgrad.compiler.access import matched_by_class as matched_by_class
from loopgrad.compiler.access import owner as owner
from loopgrad.compiler.access import set_attribute, settable
from loopgrad.compiler.access import source as source
from loopgrad.compiler.access import target as target
from loopgrad.compiler.access import updated as updated
from loopgrad.compiler.branches import UNSET as UNSET
from loopgrad.compiler.branches import Branch as Branch
from loopgrad.compiler.carry import Appended
from loopgrad.compiler.catching import Attempt as Attempt
from loopgrad.compiler.catching import caught as caught
from loopgrad.compiler.draws import without_draws
from loopgrad.compiler.lanes import Lanes, apply, singles
from loopgrad.compiler.loops import Running as Running
from loopgrad.compiler.names import (
    inherited_names,
    is_generated,
    is_library,
    is_shared,
    wraps_function,
)
from loopgrad.compiler.proxy import Proxy
from loopgrad.compiler.series import BUILDERS
from loopgrad.compiler.state import NewName, cell_value, has_hooks
from loopgrad.compiler.substitutes import substitute_for
from loopgrad.compiler.tracer import current
from loopgrad.compiler.trees import leaves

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
_CALLS_BACK = frozenset((
    "map", "filter", "sorted", "sort", "iter", "reduce", "accumulate", "starmap",
    "takewhile", "dropwhile", "filterfalse", "groupby", "nsmallest", "nlargest", "merge", "call",
    "cmp_to_key", "bisect_left", "bisect_right", "insort_left", "insort_right",
))  # fmt: skip
_CACHED = type(functools.cache(abs))
_OUTSIDE = "Call it outside the compiled function, and pass its result in."


def callee(fn: Any) -> Any:
    """What to call in place of `fn`."""
    kind = type(fn)
    if kind is FunctionType:
        return _function(fn)
    bound = getattr(fn, "__self__", None)
    if isinstance(bound, Proxy | Lanes | Appended) or isinstance(fn, Proxy):
        return fn
    if kind is MethodType and not _is_librarys_method(fn):
        return MethodType(callee(fn.__func__), bound)
    if wraps_function(fn):
        if getattr(fn, "through_numpy", current().through_numpy) != current().through_numpy:
            current().refuse(
                f"`{fn.__name__}` is compiled with another `through_numpy` than its caller",
                "Give both the same setting.",
            )
        return callee(fn.py_func)
    if kind is _CACHED:
        current().nest.diverge("it calls a cached function")
        return functools.partial(caches.look_up, fn, callee(fn.__wrapped__))
    if isinstance(fn, torch.nn.Module) or (not is_library(kind.__module__) and _has_own_call(kind)):
        return callee(MethodType(kind.__call__, fn))
    if isinstance(fn, functools.partial):
        return functools.partial(callee(fn.func), *fn.args, **fn.keywords)
    if isinstance(fn, type) and not is_library(fn.__module__):
        return _constructor(fn)
    if fn is getattr or fn is hasattr:
        return functools.partial(_by_name, _checked(fn, None))
    if fn is max or fn is min:
        return functools.partial(_extreme, substitute_for(fn))
    return substitute_for(fn) or _checked(fn, None if isinstance(bound, ModuleType) else bound)


def builder(fn: Any) -> Any:
    """What to call in place of `fn` in the head of a `for`."""
    fn = range if substitute_for(fn) is range else fn
    return (isinstance(fn, type) and BUILDERS.get(fn)) or callee(fn)


def context(manager: Any) -> Any:
    """What a `with` enters. It might swallow an exception that only some lanes would raise."""
    module = type(manager).__module__
    if is_library(module) and hasattr(manager, "__enter__"):
        _check_allowed(manager.__enter__, manager, module)
    if module.startswith(("torch.autograd", "numpy")):
        return manager
    current().nest.diverge("it has a `with`")
    return Attempt(manager)


def imports(module: str) -> None:
    """An import inside the function, which the guards do not follow."""
    if not is_library(module):
        current().refuse(f"`{module}` is imported inside the function", "Import it at the top.")


def _has_own_call(kind: type) -> bool:
    call = kind.__call__
    return not isinstance(call, MethodType) and not is_library(getattr(call, "__module__", None))


def _is_librarys_method(method: MethodType) -> bool:
    fn = method.__func__
    if not isinstance(fn, FunctionType) or allowed.is_plain_wrapper(fn) or _is_of_layer(fn):
        return False
    return is_library(fn.__module__)


def _is_of_layer(fn: FunctionType) -> bool:
    return fn.__name__ in ("forward", "_wrapped_call_impl") and fn.__module__.startswith("torch.nn")


def _function(fn: FunctionType) -> Callable[..., Any]:
    home = fn.__globals__.get("__name__")
    if not is_library(home):
        return _with_hooks(fn)
    if allowed.is_plain_wrapper(fn):
        return _around_hooks(fn)
    if _is_of_layer(fn):
        return functools.partial(_run_layer, fn)
    if home is not None and home.startswith("loopgrad.compiler"):
        return fn
    return substitute_for(fn) or _checked(fn, None)


def _with_hooks(fn: FunctionType) -> Callable[..., Any]:
    if rewrite.has_hooks(fn):
        return fn
    if is_generated(fn):
        current().nest.diverge("it makes an object")
        return fn
    if id(fn) not in current().state.seen:
        names = current().state.names
        if not (parts := set(fn.__code__.co_qualname.split(".")[-2:])) <= names:
            names |= parts  # The guards pass over a method until it and its class are named.
            raise NewName
        current().refuse(
            f"`{fn.__qualname__}` is reached in a way that the guards cannot follow",
            "Call it by its own name.",
        )
    hooked = rewrite.with_hooks(fn, sys.modules[__name__])
    if hooked is None:
        current().refuse(
            f"the source of `{fn.__qualname__}` cannot be found, or has changed since its import",
            "Define it in a file or a notebook cell, and reload it after an edit.",
        )
    return hooked


def _around_hooks(wrapper: FunctionType) -> Callable[..., Any]:
    """A copy of a decorator's wrapper, whose function goes through the gate."""
    cells = tuple(
        CellType(callee(wrapper.__wrapped__)) if cell_value(cell) is wrapper.__wrapped__ else cell  # type: ignore[attr-defined]
        for cell in wrapper.__closure__ or ()
    )
    return FunctionType(wrapper.__code__, wrapper.__globals__, closure=cells)


def _run_layer(fn: FunctionType, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`Module.__call__`, or the `forward` of one of torch's layers."""
    if fn.__name__ != "forward":
        _check_no_hooks(layer)
        return callee(layer.forward)(*args, **kwargs)
    if fn is torch.nn.Sequential.forward:
        (x,) = (*args, *kwargs.values())
        return functools.reduce(lambda y, part: callee(part)(y), layer, x)
    if not fn.__module__.startswith("torch.nn.modules"):
        _refuse_call(type(layer).__name__)
    called = inherited_names(layer.__class__) | {"parametrizations"}
    parts = (
        part for name, child in layer.named_children() if name in called for part in child.modules()
    )
    for part in parts:
        _check_no_hooks(part)
        if not is_library(type(part).__module__) or allowed.holds_users_code(part):
            _refuse_hidden(layer)
    if any(allowed.is_users_function(vars(layer).get(name)) for name in called - {"forward"}):
        _refuse_hidden(layer)
    return fn(layer, *args, **kwargs)


def _refuse_hidden(layer: torch.nn.Module) -> NoReturn:
    current().refuse(
        f"this {type(layer).__name__} calls your code from inside torch, where it is not traced",
        _OUTSIDE,
    )


def _check_no_hooks(layer: torch.nn.Module) -> None:
    if has_hooks(layer):
        current().refuse(
            f"this {type(layer).__name__} has hooks, which would run only once",
            "Remove them, or call the layer outside the compiled function.",
        )


def _constructor(kind: type) -> type:
    """A class of the user's. `implicit` brings its own methods through the gate."""
    current().nest.diverge("it makes an object")
    for base in kind.__mro__:
        if "__del__" in vars(base):
            current().refuse(f"`{base.__name__}.__del__` would run only once", _OUTSIDE)
        if is_library(base.__module__) and base.__module__ != "abc":
            _check_allowed(base, None, base.__module__)
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        factory = field.default_factory
        if factory is not dataclasses.MISSING:
            _check_allowed(factory, None, allowed.module_of(factory, None))
    return kind


def _by_name(fn: Callable[..., Any], value: Any, name: Any, *default: Any) -> Any:
    """`getattr` or `hasattr`. Of a class or a module, the guards follow only what is named."""
    names = current().state.names
    if isinstance(name, str) and name not in names and is_shared(value, name):
        names.add(name)
        raise NewName
    return fn(holder(value, name), name, *default)


def _refuse_call(name: Any) -> NoReturn:
    current().refuse(
        f"`{name}` is random, has a side effect or cannot be traced, so a compiled call could not "
        "repeat it",
        _OUTSIDE,
    )


def _check_allowed(fn: Any, bound: Any, module: str) -> None:
    if isinstance(bound, type) and issubclass(bound, torch.autograd.Function):
        current().refuse(
            f"`{bound.__name__}` is a custom autograd.Function, whose backward cannot be traced",
            "Apply it outside the loop, or write its gradient with `detach`, as in "
            "`x + (x.round() - x).detach()`.",
        )
    if not allowed.may_call(fn, bound, module):
        _refuse_call(getattr(fn, "__name__", type(fn).__name__))


def _checked(fn: Any, bound: Any) -> Any:
    """A library's function, or a method of `bound`."""
    if not callable(fn):
        return fn  # Python will say so.
    tracer, name, module = current(), getattr(fn, "__name__", ""), allowed.module_of(fn, bound)
    _check_allowed(fn, bound, module)
    package = module.partition(".")[0]
    if package == "torch" and name not in ("__init__", "__setattr__"):
        return fn
    if tracer.nest.is_plain:
        is_inert = name in _READ_ONLY and name not in _CALLS_BACK
        return fn if is_inert else functools.partial(_in_library, fn, bound, package)
    if name in _CHANGES_OWNER and tracer.nest.owns(bound):
        return fn
    is_free = package in ("math", "numpy") and bound is None and name not in _WRITES_ARRAYS
    if not (is_free or name in _READ_ONLY or package == "itertools"):
        tracer.nest.diverge(f"it calls `{name}`")
    if is_free or name in _ON_DATA:
        return functools.partial(_in_each_lane, fn)
    return functools.partial(_in_library, fn, bound, package) if name in _CALLS_BACK else fn


def _in_library(fn: Any, bound: Any, package: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that may change what it is handed, or call a function among that."""
    name, writes = getattr(fn, "__name__", ""), current().writes
    if name in ("setattr", "delattr", "__setattr__", "__delattr__"):
        value, attribute, *_ = args if bound is None else (bound, *args)
        if isinstance(value, torch.Tensor):
            current().refuse(f"`.{attribute}` of a tensor is set", "Set it outside the function.")
        settable(value, attribute)
        return (set_attribute if fn is setattr else fn)(*args)
    if fn is vars and not args:
        _refuse_call("vars")
    if name not in _READ_ONLY and not isinstance(fn, type):
        for value in (bound, *args, *kwargs.values()):
            writes.note(value)
    if name in _CALLS_BACK or package in ("numpy", "scipy"):
        kept = () if name in _CALLS_BACK and package != "numpy" else type  # which is a dtype there
        args = tuple(x if isinstance(x, kept) else _gated(x) for x in args)
        kwargs = {key: x if isinstance(x, kept) else _gated(x) for key, x in kwargs.items()}
    if package != "scipy":
        return fn(*args, **kwargs)
    with without_draws(name, (args, kwargs), in_numpy=True):
        return fn(*args, **kwargs)


def _gated(value: Any) -> Any:
    """A function that a library will call, perhaps much later."""
    if not callable(value) or hasattr(
        type(value), "__iter__"
    ):  # A Sequential is there for its parts.
        return value
    return lambda *args, **kwargs: callee(value)(*args, **kwargs)


def _extreme(fn: Any, *args: Any, **kwargs: Any) -> Any:
    if "key" in kwargs:
        kwargs["key"] = _gated(kwargs["key"])
    return fn(*args, **kwargs)


def _in_each_lane(fn: Any, *args: Any, **kwargs: Any) -> Any:
    if "out" in kwargs or len(args) > getattr(fn, "nin", len(args)):
        current().nest.diverge("it changes a Python object")
    if any(map(allowed.is_users_function, (*args, *kwargs.values()))):
        current().nest.diverge("it hands a function to NumPy")
    if leaves((args, kwargs), (Proxy, torch.Tensor)):
        return fn(*args, **kwargs)
    return apply(functools.partial(fn, **singles(kwargs)) if kwargs else fn, *args)
