"""One call of a function that is to be compiled."""

import inspect
import itertools
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import jax

_MOST_ITEMS = 16


class Invocation(NamedTuple):
    fn: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        """Make the call in plain Python."""
        return self.fn(*self.args, **self.kwargs)

    @property
    def named(self) -> dict[str, Any]:
        """The arguments, by the names that a message would use."""
        parameters = _positional_parameters(self.fn)
        extra = (f"*args[{i}]" for i in range(len(self.args) - len(parameters)))
        return dict(zip((*parameters, *extra), self.args, strict=False)) | self.kwargs

    @property
    def has_jax_arrays(self) -> bool:
        return any(map(_holds_jax_array, (*self.args, *self.kwargs.values())))


def _holds_jax_array(x: Any) -> bool:
    """Each call asks, so a long table is judged by its first items."""
    if type(x) in (tuple, list, dict):
        items = itertools.islice(x.values() if type(x) is dict else x, _MOST_ITEMS)
        return any(map(_holds_jax_array, items))
    return isinstance(x, jax.Array)


def _positional_parameters(fn: Callable[..., Any]) -> Sequence[str]:
    if isinstance(fn, FunctionType) and not hasattr(fn, "__wrapped__"):
        return fn.__code__.co_varnames[: fn.__code__.co_argcount]
    try:
        parameters = inspect.signature(fn).parameters.values()
    except ValueError:  # It is built in.
        return []
    return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
