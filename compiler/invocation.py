"""One call of a function that is to be compiled."""

import inspect
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import jax

from loopgrad.compiler.trees import leaves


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
        return any(isinstance(x, jax.Array) for x in leaves((*self.args, self.kwargs), object))


def _positional_parameters(fn: Callable[..., Any]) -> Sequence[str]:
    if isinstance(fn, FunctionType) and not hasattr(fn, "__wrapped__"):
        return fn.__code__.co_varnames[: fn.__code__.co_argcount]
    try:
        parameters = inspect.signature(fn).parameters.values()
    except ValueError:  # It is built in.
        return []
    return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
