"""Calls of code that gets no hooks: whether it may run, under lanes too, and what it may change."""

import dataclasses
import functools
from typing import Any, NoReturn

import torch

from loopgrad.compiler.elements.admission import allowed
from loopgrad.compiler.elements.admission.access import set_attribute, settable
from loopgrad.compiler.elements.admission.implicit import Admit
from loopgrad.compiler.elements.library.draws import without_draws
from loopgrad.compiler.elements.tracing.lanes import apply, singles
from loopgrad.compiler.elements.tracing.proxy import Proxy
from loopgrad.compiler.elements.tracing.tracer import Tracer
from loopgrad.compiler.guards.libraries import module_of
from loopgrad.compiler.guards.names import is_library
from loopgrad.compiler.trees import leaves

OUTSIDE = "Call it outside the compiled function, and pass its result in."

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


def constructor(tracer: Tracer, kind: type) -> type:
    """A class of the user's. `implicit` brings its own methods to `admit`."""
    tracer.nest.diverge("it makes an object")
    for base in kind.__mro__:
        if "__del__" in vars(base):
            tracer.refuse(f"`{base.__name__}.__del__` would run only once", OUTSIDE)
        if is_library(base.__module__):
            check_allowed(tracer, base, None, base.__module__)
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        factory = field.default_factory
        if factory is not dataclasses.MISSING:
            check_allowed(tracer, factory, None, module_of(factory, None))
    return kind


def refuse_call(tracer: Tracer, name: Any) -> NoReturn:
    tracer.refuse(
        f"`{name}` is random, has a side effect or cannot be traced, so a compiled call could not "
        "repeat it",
        OUTSIDE,
    )


def check_allowed(tracer: Tracer, fn: Any, bound: Any, module: str) -> None:
    if isinstance(bound, type) and issubclass(bound, torch.autograd.Function):
        tracer.refuse(
            f"`{bound.__name__}` is a custom autograd.Function, whose backward cannot be traced",
            "Apply it outside the loop, or write its gradient with `detach`, as in "
            "`x + (x.round() - x).detach()`.",
        )
    if not allowed.may_call(fn, bound, module):
        refuse_call(tracer, getattr(fn, "__name__", type(fn).__name__))


def checked(tracer: Tracer, admit: Admit, fn: Any, bound: Any) -> Any:
    """A library's function, or a method of `bound`."""
    if not callable(fn):
        return fn  # Python will say so.
    name, module = getattr(fn, "__name__", ""), module_of(fn, bound)
    check_allowed(tracer, fn, bound, module)
    package = module.partition(".")[0]
    if package == "torch" and name not in ("__init__", "__setattr__"):
        return fn
    if tracer.nest.is_plain:
        is_inert = name in _READ_ONLY and name not in _CALLS_BACK
        return fn if is_inert else functools.partial(_in_library, tracer, admit, fn, bound, package)
    if name in _CHANGES_OWNER and tracer.nest.owns(bound):
        return fn
    is_free = package in ("math", "numpy") and bound is None and name not in _WRITES_ARRAYS
    if not (is_free or name in _READ_ONLY or package == "itertools"):
        tracer.nest.diverge(f"it calls `{name}`")
    if is_free or name in _ON_DATA:
        return functools.partial(_in_each_lane, tracer, fn)
    return (
        functools.partial(_in_library, tracer, admit, fn, bound, package)
        if name in _CALLS_BACK
        else fn
    )


def _in_library(
    tracer: Tracer, admit: Admit, fn: Any, bound: Any, package: str, /, *args: Any, **kwargs: Any
) -> Any:
    """Call a function that may change what it is handed, or call a function among that."""
    name, writes = getattr(fn, "__name__", ""), tracer.writes
    if name in ("setattr", "delattr", "__setattr__", "__delattr__"):
        value, attribute, *_ = args if bound is None else (bound, *args)
        if isinstance(value, torch.Tensor):
            tracer.refuse(f"`.{attribute}` of a tensor is set", "Set it outside the function.")
        settable(tracer, value, attribute)
        return set_attribute(tracer, *args) if fn is setattr else fn(*args)
    if fn is vars and not args:
        refuse_call(tracer, "vars")
    if name not in _READ_ONLY and not isinstance(fn, type):
        for value in (bound, *args, *kwargs.values()):
            writes.note(value)
    if name in _CALLS_BACK or package in ("numpy", "scipy"):
        kept = () if name in _CALLS_BACK and package != "numpy" else type  # which is a dtype there
        args = tuple(x if isinstance(x, kept) else _admitted(admit, x) for x in args)
        kwargs = {
            key: x if isinstance(x, kept) else _admitted(admit, x) for key, x in kwargs.items()
        }
    if package != "scipy":
        return fn(*args, **kwargs)
    with without_draws(tracer, name, (args, kwargs), in_numpy=True):
        return fn(*args, **kwargs)


def _admitted(admit: Admit, value: Any) -> Any:
    """A function that a library will call, perhaps later. A Sequential is there for its parts."""
    if not callable(value) or hasattr(type(value), "__iter__"):
        return value
    return lambda *args, **kwargs: admit(value)(*args, **kwargs)


def with_admitted_key(admit: Admit, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    if "key" in kwargs:
        kwargs["key"] = _admitted(admit, kwargs["key"])
    return fn(*args, **kwargs)


def _in_each_lane(tracer: Tracer, fn: Any, *args: Any, **kwargs: Any) -> Any:
    if "out" in kwargs or len(args) > getattr(fn, "nin", len(args)):
        tracer.nest.diverge("it changes a Python object")
    if any(map(allowed.is_users_function, (*args, *kwargs.values()))):
        tracer.nest.diverge("it hands a function to NumPy")
    if leaves((args, kwargs), (Proxy, torch.Tensor)):
        return fn(*args, **kwargs)
    return apply(functools.partial(fn, **singles(kwargs)) if kwargs else fn, *args)
