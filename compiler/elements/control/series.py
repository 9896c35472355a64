"""Iterables whose items can be had by position, which is what lanes need."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from loopgrad.compiler.elements.tracing.lanes import Lanes, apply, is_whole
from loopgrad.compiler.elements.tracing.lifting import lift
from loopgrad.compiler.elements.tracing.proxy import Proxy
from loopgrad.compiler.elements.tracing.tracer import Tracer

_DICT_VIEWS: tuple[type, ...] = (type({}.items()), type({}.keys()), type({}.values()))
_TABLES = (list, tuple, np.ndarray, dict, *_DICT_VIEWS)


@dataclass(frozen=True)
class Series:
    """`count` and the argument of `at` may be `Lanes`. `plain` is what Python iterates over."""

    count: Any
    at: Callable[[Any], Any]
    plain: Callable[[], Any]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.plain())


def series_of(tracer: Tracer, value: Any) -> Series | None:
    """None for an iterator, and for a list of tensors, which would only split the lanes again."""
    if isinstance(value, Series):
        return value
    if type(value) is range:
        return _range(tracer, value.start, value.stop, value.step)
    if isinstance(value, Tensor | Proxy):
        return Series(len(lift(tracer, value)), lift(tracer, value).__getitem__, lambda: value)
    if isinstance(value, Lanes) and value.items is not None and value.kind is not dict:
        return Series(apply(len, value), value.__getitem__, lambda: value)
    if type(value) not in _TABLES or not len(value):
        return None
    first = next(iter(value))
    if isinstance(first, Tensor | Proxy) or callable(first):
        return None
    return Series(len(value), lambda i: apply(operator.getitem, _listed(value), i), lambda: value)


def _series_among(tracer: Tracer, iterables: Iterable[Any]) -> list[Series]:
    return [series for x in iterables if (series := series_of(tracer, x)) is not None]


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple | np.ndarray) else list(value)


def _range(tracer: Tracer, *args: Any) -> Any:
    bounds = [x.number() if isinstance(x, Proxy) else x for x in (lift(tracer, x) for x in args)]
    if not (0 < len(bounds) < 4 and all(map(is_whole, bounds))):
        return range(*args)
    start, stop, step = [apply(int, x) for x in (*(0,) * (len(bounds) == 1), *bounds, 1)[:3]]
    step = operator.index(step)
    range(0, 0, step)  # It may not be zero.
    count = apply(max, -((start - stop) // step), 0)

    def at(i: Any) -> Any:
        return i if type(start) is int and (start, step) == (0, 1) else start + i * step

    def plain() -> Iterable[Any]:
        if isinstance(start, Lanes):
            return map(at, range(count))
        return range(start, start + operator.index(count) * step, step)

    return Series(count, at, plain)


def _enumerate(tracer: Tracer, iterable: Any, start: Any = 0) -> Any:
    inner = series_of(tracer, iterable)
    if inner is None or type(start) is not int:
        return enumerate(iterable, start)
    return Series(inner.count, lambda i: (i + start, inner.at(i)), lambda: enumerate(inner, start))


def _zip(tracer: Tracer, *iterables: Any, strict: bool = False) -> Any:
    parts = _series_among(tracer, iterables)
    if not parts or len(parts) < len(iterables):
        return zip(*iterables, strict=strict)
    count = functools.reduce(functools.partial(apply, min), (part.count for part in parts))
    if strict and any(part.count != count for part in parts):
        return zip(*iterables, strict=True)
    return Series(
        count, lambda i: tuple(part.at(i) for part in parts), lambda: zip(*parts, strict=strict)
    )


def _reversed(tracer: Tracer, sequence: Any) -> Any:
    if not isinstance(sequence, Series):
        return reversed(sequence)
    last = sequence.count - 1
    return Series(sequence.count, lambda i: sequence.at(last - i), lambda: [*sequence][::-1])


def _product(tracer: Tracer, *iterables: Any, repeat: int = 1) -> Any:
    parts = _series_among(tracer, iterables) * repeat
    if not parts or len(parts) < len(iterables) * repeat:
        return itertools.product(*iterables, repeat=repeat)

    def at(i: Any) -> Any:
        items = []
        for part in reversed(parts):
            items.append(part.at(i % part.count))
            i = i // part.count
        return tuple(reversed(items))

    return Series(math.prod(part.count for part in parts), at, lambda: itertools.product(*parts))


# What stands in for each of these functions in the head of a `for`.
BUILDERS: dict[Any, Callable[..., Any]] = {
    range: _range,
    enumerate: _enumerate,
    zip: _zip,
    reversed: _reversed,
    itertools.product: _product,
}
