"""Under `through_numpy`, a function that takes a tensor's values to NumPy or Python is one unit."""

import math
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from loopgrad.compiler.errors import Site, refusal
from loopgrad.compiler.guards.names import is_library, names_in, wraps_function
from loopgrad.compiler.guards.state import cell_value
from loopgrad.compiler.lifting.kinds import LEAVING
from loopgrad.compiler.watching import tensor_uses
from loopgrad.interop.python_internals import frame_at

_RETURNING = frozenset(("from_numpy", "as_tensor", "tensor", "new_tensor", "Tensor", "FloatTensor"))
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
    for x in found:
        x = (
            x.py_func
            if wraps_function(x)
            else getattr(x, "fget", None)
            if type(x) is property
            else x
        )
        x = x.__func__ if type(x) in (staticmethod, classmethod) else x
        if isinstance(x, FunctionType) and not is_library(x.__globals__.get("__name__")):
            yield x


class Observer(TorchFunctionMode):
    """It shows each torch call that computes something to `notice`, before that is made."""

    def __init__(self, notice: Callable[[str, Any], None]) -> None:
        super().__init__()
        self._notice = notice

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = tensor_uses.name_of(fn)
        if name not in tensor_uses.SIZES and name not in tensor_uses.PROPERTIES:
            self._notice(name, args)
        return fn(*args, **(kwargs or {}))


def check_stays(name: str, args: Any) -> None:
    """Refuse a detour that starts in code which no call has been followed into, such as a property."""
    x = args[0] if args else None
    if (
        name in _SEEN_LEAVING
        and isinstance(x, Tensor)
        and x.is_floating_point()
        and torch.is_grad_enabled()
    ):
        frame = frame_at()
        while frame.f_back and is_library(frame.f_globals.get("__name__")):
            frame = frame.f_back
        cause = f"`{name}` would cut the gradient, in code that `through_numpy` does not reach"
        cure = "Move it into a function or a `forward`, or put it under `torch.no_grad()`."
        raise refusal(cause, Site(frame.f_code, frame.f_lasti), cure)
