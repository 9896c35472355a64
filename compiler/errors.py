"""How the compiler points at the user's code. This module imports no torch."""

import inspect
import itertools
import linecache
import warnings
from types import CodeType
from typing import Any, NamedTuple

from loopgrad.interop.python_internals import frame_at

FEEDS_OTHERS = "a tensor that it returns or stores would miss the gradient of what is made from it"
CLONE_IT = "Stack such tensors into one, or return a clone, whose gradient is its own."


class Site(NamedTuple):
    """One instruction of the user's code."""

    code: CodeType
    offset: int

    @property
    def line(self) -> int:
        positions = itertools.islice(self.code.co_positions(), self.offset // 2, None)
        return next(positions)[0] or self.code.co_firstlineno

    @property
    def text(self) -> str:
        return linecache.getline(self.code.co_filename, self.line).strip()

    def __str__(self) -> str:
        where = f'  File "{self.code.co_filename}", line {self.line}, in {self.code.co_name}'
        return f"{where}\n    {self.text}"


def start_of(fn: Any) -> Site:
    """The head of a function, a method or a callable object."""
    parts: Any = inspect.unwrap(fn), getattr(fn, "func", None), type(fn).__call__, start_of
    return Site(next(part.__code__ for part in parts if hasattr(part, "__code__")), 0)


class CompileError(Exception):
    """`loopgrad.compile` cannot keep the meaning of the Python function. Nothing was changed."""

    __module__ = "loopgrad"  # for pickles


class CompileWarning(UserWarning):
    """A function under `loopgrad.compile` runs as plain Python, for the reason that this gives."""

    __module__ = "loopgrad"  # for pickles


class Tied(Exception):
    """This call's data has a tie that only torch itself can break. Nothing was changed."""


def refusal(cause: str, site: Site | None, cure: str) -> CompileError:
    """The error that shows the cause, the user's line and the cure."""
    return CompileError("\n".join(str(part) for part in (cause, site, cure) if part is not None))


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's call."""
    level, frame = 1, frame_at()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("loopgrad.", "torch.")):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)
