"""Detours, which take a tensor's values to NumPy or Python.

Under `through_numpy`, a function that holds one is compiled as one unit. Otherwise it is reported.
"""

import math
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from loopgrad.compiler.errors import Site, refusal
from loopgrad.compiler.guards.names import is_library, names_in, wraps_function
from loopgrad.compiler.guards.state import cell_value
from loopgrad.compiler.lifting.kinds import LEAVING
from loopgrad.compiler.trees import leaves
from loopgrad.compiler.watching import tensor_uses
from loopgrad.interop.python_internals import frame_at

_RETURNING = frozenset(("from_numpy", "as_tensor", "tensor", "new_tensor", "Tensor", "FloatTensor"))
_CURE = (
    "To take a tensor through NumPy or numba and keep its gradient, use "
    "loopgrad.compile(through_numpy=True)."
)
_SEEN_LEAVING = frozenset((*LEAVING, "__array__", "__float__"))


def holds_detour(fn: FunctionType, owner: Any) -> bool:
    """Whether it may leave torch, or calls a helper that does so and may not come back."""
    names, globals_ = names_in(fn.__code__)
    modules = (fn.__globals__.get(name) for name in globals_)
    may_leave = names & LEAVING or "float" in globals_ or any(x is np or x is math for x in modules)
    return bool(may_leave) or any(_stays_out(x, owner, {fn}) for x in _helpers(fn, owner))


def _stays_out(fn: FunctionType, owner: Any, seen: set[FunctionType]) -> bool:
    names = names_in(fn.__code__)[0]
    if fn in seen or names & _RETURNING:
        return False
    seen.add(fn)
    return bool(names & LEAVING) or any(_stays_out(x, owner, seen) for x in _helpers(fn, owner))


def _helpers(fn: FunctionType, owner: Any) -> Iterator[FunctionType]:
    """The user's functions that it names, as globals, in its closure or as methods of `owner`."""
    names, globals_ = names_in(fn.__code__)
    found = [*map(fn.__globals__.get, globals_), *map(cell_value, fn.__closure__ or ())]
    found += [vars(base).get(name) for base in type(owner).__mro__ for name in names]
    for x in map(_function_in, found):
        if isinstance(x, FunctionType) and not is_library(x.__globals__.get("__name__")):
            yield x


def _function_in(x: Any) -> Any:
    if wraps_function(x):
        return x.py_func
    if type(x) is property:
        return x.fget
    return x.__func__ if type(x) in (staticmethod, classmethod) else x


class Observer(TorchFunctionMode):
    """It shows each torch call that computes something to `notice`, before that is made."""

    def __init__(self, notice: Callable[[str, Any], None]) -> None:
        super().__init__()
        self._notice = notice

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = tensor_uses.name_of(fn)
        if name == "data" or not (name in tensor_uses.SIZES or name in tensor_uses.PROPERTIES):
            self._notice(name, args)
        return fn(*args, **(kwargs or {}))


def check_stays(name: str, args: Any) -> None:
    """Refuse a detour in code that no call has been followed into, such as a property."""
    x = args[0] if args else None
    is_float = isinstance(x, Tensor) and x.is_floating_point()
    if name in _SEEN_LEAVING and is_float and torch.is_grad_enabled():
        cause = f"`{name}` would cut the gradient, in code that `through_numpy` does not reach"
        cure = "Move it into a function or a `forward`, or put it under `torch.no_grad()`."
        raise refusal(cause, _users_line(), cure)


def add_cure(error: Exception) -> None:
    """Note on an error of plain Python's that `through_numpy` is there for its cause."""
    is_of_numba = type(error).__module__.startswith("numba") and "torch" in str(error)
    is_of_numpy = type(error) is RuntimeError and "numpy() on Tensor that requires" in str(error)
    if (is_of_numba or is_of_numpy) and _CURE not in getattr(error, "__notes__", ()):
        error.add_note(_CURE)


def goes_through_numpy(code: CodeType) -> bool:
    """Whether it may turn a tensor into an array, and an array into a tensor."""
    names = names_in(code)[0]
    return "numpy" in names and bool(names & _RETURNING)


class Cuts:
    """Finds where plain Python gives NumPy the values of a tensor that had a gradient."""

    def __init__(self) -> None:
        self._sites: list[Site] = []
        self._has_detached = False

    def notice(self, name: str, args: Any) -> None:
        x = args[0] if args else None
        if isinstance(x, Tensor) and x.is_floating_point() and torch.is_grad_enabled():
            self._has_detached |= name in ("detach", "data", "numpy") and x.requires_grad
            if name == "numpy" and self._has_detached:
                self._sites.append(_users_line())

    def that_reach(self, result: Any) -> list[Site]:
        """They are harmless if every float that the function returns has a gradient."""
        is_cut = any(x.is_floating_point() and not x.requires_grad for x in leaves(result, Tensor))
        return [*dict.fromkeys(self._sites)] * is_cut


def _users_line() -> Site:
    frame = frame_at()
    while frame.f_back and is_library(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return Site(frame.f_code, frame.f_lasti)
