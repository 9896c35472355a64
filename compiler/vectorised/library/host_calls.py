"""Calls of Python's and NumPy's pure functions on plain data, which are simply made."""

import functools
import itertools
import pickle
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import numpy as np

from loopgrad.compiler.errors import OUTSIDE
from loopgrad.compiler.trees import leaves
from loopgrad.compiler.vectorised.ir.statements import Unfit
from loopgrad.compiler.vectorised.library import containers, operators, series
from loopgrad.compiler.vectorised.values import symbols as s
from loopgrad.compiler.vectorised.values.builder import Builder

_CHANGEABLE = list, dict, set, np.ndarray
# These hand on their items without a look at them, so the items may be stand-ins.
REARRANGING = (
    itertools.chain, itertools.islice, itertools.pairwise, itertools.combinations,
    itertools.combinations_with_replacement, itertools.permutations, itertools.zip_longest,
)  # fmt: skip


def call(fn: Callable[..., Any], b: Builder, /, *args: Any, **kwargs: Any) -> Any:
    """Once for each case of the numbers among its arguments that change with the loops."""
    name = getattr(fn, "__name__", "a function")
    if not containers.is_plain(kwargs):
        b.needs_unrolled(
            s.axes_of(leaves(kwargs, s.Symbol)), f"`{name}` gets a keyword that changes"
        )
    given = [
        x
        for x in (*args, *kwargs.values())
        if isinstance(x, _CHANGEABLE) and containers.is_plain(x)
    ]
    before = [*map(pickle.dumps, given)]
    for x in given:
        b.sandbox.writes.note(x)
    # Some of SciPy's functions draw, as `kmeans` does.
    stream = np.random.get_state() if isinstance(fn, FunctionType) else None
    if any(isinstance(x, s.Symbol) for x in args) or not leaves(args, s.Symbol):
        result = operators.on_data(b, functools.partial(fn, **kwargs) if kwargs else fn, *args)
    else:
        result = _with_nested_symbols(b, functools.partial(fn, **kwargs), args)
    if stream is not None and pickle.dumps(stream) != pickle.dumps(np.random.get_state()):
        np.random.set_state(stream)
        raise Unfit(f"`{name}` draws from NumPy's random stream", OUTSIDE)
    if before != [*map(pickle.dumps, given)]:
        raise Unfit(f"`{name}` changes its argument", "Use a form that returns the new value.")
    return result


def _with_nested_symbols(b: Builder, fn: Callable[..., Any], args: Any) -> Any:
    symbols = leaves(args, s.Symbol)
    if not containers.is_plain(containers.filled(args, [0] * len(symbols))):
        return operators.on_data(b, fn, *args)
    return operators.on_data(b, lambda *parts: fn(*containers.filled(args, parts)), *symbols)


def rearranged(fn: Callable[..., Any], b: Builder, /, *args: Any, **kwargs: Any) -> series.Series:
    parts = (x if x is None or s.is_number(x) else series.items_of(b, x) for x in args)
    items = tuple(fn(*parts, **kwargs))
    return series.Series(len(items), lambda i: containers.item(b, items, i), made_in=b.loops)


def iterator(b: Builder, x: Any) -> Iterator[Any]:
    """`iter(x)`."""
    return iter(x if type(x) is range else series.items_of(b, x))


def following(b: Builder, x: Any, *default: Any) -> Any:
    """`next(x)`."""
    if isinstance(x, series.Series):
        raise Unfit("it calls `next` on what `zip` or `enumerate` gives", "Use a `for` loop.")
    return next(containers.changing(b, x), *default)
