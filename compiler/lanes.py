"""Run all iterations of a `for` at once, with the loop variable standing for all its values.

This only makes tracing faster. Whatever could tell the iterations apart raises `Diverged`, and
the trace starts again with that loop run one iteration at a time.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from loopgrad.compiler.errors import Site

_LARGEST = 1 << 31  # Products of such numbers still fit an int64.


class Restart(BaseException):
    """Trace again, with another choice of loops. No `except Exception` of the user's catches it."""


@dataclass(eq=False)
class Loop:
    """A loop whose iterations are running as lanes."""

    site: Site
    size: int
    accesses: list[tuple[Any, Callable[[], np.ndarray]]] = field(default_factory=list)
    written: set[Any] = field(default_factory=set)


class Diverged(Restart):
    """The lanes of a loop cannot go on together."""

    def __init__(self, site: Site, reason: str) -> None:
        self.site, self.reason = site, reason


class Lanes:
    """A Python int that differs between lanes. `values` has one axis for each loop in `loops`."""

    __array_ufunc__ = None

    def __init__(self, values: np.ndarray, loops: tuple[Loop, ...]) -> None:
        self.values, self.loops = values, loops

    def over(self, depth: int) -> np.ndarray:
        """The values, with axes for `depth` loops."""
        return self.values.reshape(self.values.shape + (1,) * (depth - self.values.ndim))

    def diverge(self, *_: Any, reason: str = "its variable is used as a plain number") -> NoReturn:
        axis = max(i for i, size in enumerate(self.values.shape) if size > 1)
        raise Diverged(self.loops[axis].site, reason)

    def _combine(self, other: Any, op: Callable[..., Any], swap: bool) -> Any:
        if type(other) is int and abs(other) < _LARGEST:
            other = Lanes(np.array(other), ())
        if not isinstance(other, Lanes):
            self.diverge()
        loops = max(self.loops, other.loops, key=len)
        a, b = (x.over(len(loops)) for x in ((other, self) if swap else (self, other)))
        if op in (operator.floordiv, operator.mod) and not b.all():
            self.diverge()
        values = op(a, b)
        if (values == values.flat[0]).all():
            return values.flat[0].item()
        if values.dtype == bool:
            Lanes(values, loops).diverge(reason="it branches on its variable")
        if np.abs(values).max() >= _LARGEST:
            self.diverge()
        return Lanes(values, loops)

    def __neg__(self) -> "Lanes":
        return Lanes(-self.values, self.loops)

    def __getattr__(self, name: str) -> NoReturn:
        self.diverge()


def _define(name: str, op: Callable[..., Any], swap: bool = False) -> None:
    setattr(Lanes, f"__{name}__", lambda self, other: self._combine(other, op, swap))


for _name in ("add", "sub", "mul", "floordiv", "mod"):
    _define(_name, getattr(operator, _name))
    _define(f"r{_name}", getattr(operator, _name), swap=True)
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    _define(_name, getattr(operator, _name))
for _name in ("bool", "index", "int", "float", "hash", "repr", "str", "format"):
    setattr(Lanes, f"__{_name}__", Lanes.diverge)
