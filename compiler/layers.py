"""Compile a layer's `forward` in place.

The layer gets a subclass of its own class. A bound method on the instance would be simpler, but a
shallow copy or a replica of `DataParallel` would then go on running the original.
"""

import copyreg
import types
from collections.abc import Callable
from typing import Any

import torch

_BASE = "_loopgrad_base"


def compile_layer(layer: torch.nn.Module, compile: Callable[[Any], Any]) -> torch.nn.Module:
    """`compile` takes a function or a layer, and can be pickled."""
    if "forward" in vars(layer) or not callable(forward := _forward_of(type(layer))):
        layer.forward = compile(layer.forward)  # type: ignore[method-assign]
        return layer
    base = vars(type(layer)).get(_BASE, type(layer))

    def reduce(self: Any, protocol: int) -> Any:
        build, args, *rest = base.__reduce_ex__(self, protocol)
        if build is copyreg.__newobj__:  # type: ignore[attr-defined]
            build = object.__new__
        return compile, (_Built(build, tuple(base if x is kind else x for x in args)),), *rest

    def shallow_copy(self: Any) -> Any:
        twin: Any = object.__new__(kind)
        twin.__setstate__(self.__getstate__())
        return twin

    members = {
        _BASE: base,
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__reduce_ex__": reduce,
        "__copy__": getattr(base, "__copy__", shallow_copy),
        "forward": compile(forward),
    }
    kind = layer.__class__ = types.new_class(
        base.__name__, (base,), None, lambda x: x.update(members)
    )
    return layer


def _forward_of(kind: type) -> Any:
    """The method, unless the class makes `forward` in another way, as a scripted layer does."""
    member = next(vars(base)["forward"] for base in kind.__mro__ if "forward" in vars(base))
    return member if hasattr(member, "__get__") and not isinstance(member, staticmethod) else None


class _Built:
    """Unpickles as an empty layer of the original class."""

    def __init__(self, build: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self._recipe = build, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe
