"""The names by which errors and pickles refer to functions and their arguments."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

_Function = TypeVar("_Function", bound=Callable[..., Any])


def public(fn: _Function) -> _Function:
    """Have pickles name a function as `loopgrad.<name>`, wherever its code may move."""
    fn.__module__ = "loopgrad"
    return fn


def name_of(fn: Any) -> str:
    if isinstance(fn, functools.partial):
        return name_of(fn.func)
    return getattr(fn, "__name__", type(fn).__name__)


def pickled_name(op: Any) -> str | None:
    """As a decorator an op has taken its function's name, so pickle can find only the op by it."""
    name = getattr(op, "__qualname__", "")
    holder: Any = sys.modules.get(op.__module__)
    for part in name.split("."):
        holder = getattr(holder, part, None)
    return name if holder is op else None


def leaf_names(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> list[str]:
    """A name for each leaf of `(args, kwargs)`, in the order of `jax.tree.leaves`."""
    try:
        parameters = inspect.signature(fn).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    except (TypeError, ValueError):  # It has no signature.
        names = []
    names += [f"args[{i}]" for i in range(len(names), len(args))]
    return [
        (argument.key if group.idx else names[argument.idx]) + jax.tree_util.keystr(tuple(rest))
        for (group, argument, *rest), _ in jax.tree.leaves_with_path((args, kwargs))
    ]
