"""The user's methods that Python or a library calls with no call in the user's source.

Properties, constructors, operators and overridden methods would run without hooks, so nothing
would stop them from printing, or from running once for all lanes. While a trace runs, their
classes hold a relay in their place. On other threads it calls the method itself.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from loopgrad.compiler.elements.tracing.tracer import current, is_tracing
from loopgrad.compiler.guards.names import inherited_names, is_generated, is_library
from loopgrad.compiler.guards.state import State

Admit = Callable[[Any], Any]  # gives what to call in place of a function

_LOOKUPS = ("__getattr__", "__getattribute__")


@contextlib.contextmanager
def relayed(state: State, admit: Admit) -> Iterator[None]:
    """Send the implicit methods of each class that the guards have found through `admit`."""
    classes = (kind for kind in state.objects if isinstance(kind, type))
    names: dict[type, set[str]] = {}
    for kind in classes:
        for base in (base for base in kind.__mro__ if not is_library(base.__module__)):
            names.setdefault(base, set()).update(inherited_names(kind))
    with contextlib.ExitStack() as stack:
        for base, overridden in names.items():
            for name, member in list(vars(base).items()):
                is_implicit = name in overridden or (name[:2] == "__" and name != "__del__")
                if is_implicit or not isinstance(member, FunctionType | staticmethod):
                    relay = _relay_for(member, functools.partial(_relay, admit, name))
                    if relay is not member:
                        stack.callback(type.__setattr__, base, name, member)
                        type.__setattr__(base, name, relay)
        yield


def _relay_for(member: Any, relay: Callable[[Any], Any]) -> Any:
    if isinstance(member, property) and type(member).__get__ is property.__get__:
        return property(relay(member.fget), relay(member.fset), relay(member.fdel))
    if type(member) is functools.cached_property:
        cached = functools.cached_property(functools.partial(_store, member, relay(member.func)))
        cached.attrname = member.attrname
        return cached
    if type(member) is staticmethod and (inner := relay(member.__func__)) is not member.__func__:
        return staticmethod(inner)
    return relay(member) if isinstance(member, FunctionType) else member


def _store(member: functools.cached_property[Any], fn: Callable[..., Any], holder: Any) -> Any:
    if is_tracing():
        current().nest.diverge("it changes a Python object")
        current().writes.keys.add(member.attrname)
    return fn(holder)


def _relay(admit: Admit, name: str, fn: Any) -> Any:
    if fn is None or is_library(getattr(fn, "__module__", None)) or is_generated(fn):
        return fn

    @functools.wraps(fn)
    def relay(*args: Any, **kwargs: Any) -> Any:
        # The tracer's own `isinstance` looks up `__class__`, and would come back here for ever.
        if not is_tracing() or (name in _LOOKUPS and args[1][:2] == "__"):
            return fn(*args, **kwargs)
        return admit(fn)(*args, **kwargs)

    return relay
