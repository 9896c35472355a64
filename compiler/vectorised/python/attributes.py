"""Look up names and attributes, where the guards have looked too."""

import builtins
import enum
import functools
import inspect
from collections.abc import Callable
from types import FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from loopgrad.compiler.elements.admission.allowed import may_read
from loopgrad.compiler.guards.names import is_library
from loopgrad.compiler.vectorised.ir.statements import Unfit
from loopgrad.compiler.vectorised.library import containers, numpy_calls, operators, torch_calls
from loopgrad.compiler.vectorised.python.frames import UNSET, Frame, Method
from loopgrad.compiler.vectorised.values import merging
from loopgrad.compiler.vectorised.values import symbols as s
from loopgrad.compiler.vectorised.values.builder import Builder
from loopgrad.compiler.vectorised.values.tensors import Traced

_DATA = frozenset(("shape", "dtype", "ndim", "size", "T", "start", "stop", "step", "type", "value"))
_LOOKUPS = ("__getattr__", "__getattribute__")


def variable(frame: Frame, name: str) -> Any:
    scope: Frame | None = frame
    while scope is not None:
        if name in scope.names:
            return merging.known(scope.variables.get(name, UNSET))
        scope = scope.outer
    fn = frame.function
    if name in fn.__code__.co_freevars:
        return (fn.__closure__ or ())[fn.__code__.co_freevars.index(name)].cell_contents
    return fn.__globals__[name] if name in fn.__globals__ else getattr(builtins, name)


def attribute(b: Builder, x: Any, name: str, call: Callable[..., Any]) -> Any:
    """`call` reads a function of the user's, such as a property's."""
    if name.startswith("__"):
        raise Unfit(f"it reads `.{name}`")
    if isinstance(x, Traced):
        library = torch_calls if x.kind is torch.Tensor else numpy_calls
        found = None if x.kind is list else library.attribute(b, x, name)
        return Method(x, name) if found is None else found
    if isinstance(x, ModuleType):
        member = getattr(x, name)
        if not (may_read(x, member) if is_library(x.__name__) else id(x) in b.state.seen):
            raise Unfit(f"`{x.__name__}.{name}` is not guarded")
        return member
    if containers.is_record(x) and not callable(getattr(type(x), name)):
        return getattr(x, name)
    if isinstance(x, enum.Enum) and name in ("value", "name"):
        return getattr(x, name)
    is_data = type(x) in (list, tuple, dict, np.ndarray, np.matrix, s.Symbol, containers.Packed)
    if is_data or (containers.is_plain(x) and not isinstance(x, type | enum.Enum)):
        return (
            operators.on_data(b, lambda y: getattr(y, name), x)
            if name in _DATA
            else Method(x, name)
        )
    return _of_object(b, x, name, call)


def _of_object(b: Builder, x: Any, name: str, call: Callable[..., Any]) -> Any:
    kind, is_layer = type(x), isinstance(x, torch.nn.Module)
    is_known = is_layer or kind is SimpleNamespace or not is_library(kind.__module__)
    is_known |= isinstance(x, type) and not is_library(x.__module__)
    bases = [base for base in kind.__mro__ if not is_library(base.__module__)]
    has_lookup = any(lookup in vars(base) for base in bases for lookup in _LOOKUPS)
    if not is_known or has_lookup or id(x) not in b.state.seen:
        raise Unfit(f"it reads `.{name}` of a {kind.__name__}")
    member = inspect.getattr_static(x, name, None)
    if type(member) is property and not isinstance(x, type):
        return call(member.fget, x)
    is_simple = (FunctionType, staticmethod, classmethod, MemberDescriptorType, functools.partial)
    is_ours = type(member).__module__.startswith(("loopgrad", "numba"))
    if hasattr(type(member), "__get__") and not (isinstance(member, is_simple) or is_ours):
        raise Unfit(f"`.{name}` is computed in an unknown way")
    return getattr(x, name)
