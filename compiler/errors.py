"""The compiler's errors, and how they point at the user's code. This module imports no torch."""

import inspect
import itertools
import linecache
import logging
import warnings
from types import CodeType
from typing import Any, NamedTuple, NoReturn

from loopgrad.interop.python_internals import frame_at

FEEDS_OTHERS = "a tensor that it returns or stores would miss the gradient of what is made from it"
CLONE_IT = "Stack such tensors into one, or return a clone, whose gradient is its own."
OUTSIDE = "Move it out of the loop."
REPORT = "This is a bug in loopgrad. Please report it, with the function and its arguments."

FAULTS = logging.getLogger("loopgrad.faults")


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
    """`loopgrad.compile` cannot compile a loop and keep its meaning. The loop has not run."""

    __module__ = "loopgrad"  # for pickles


class CompileWarning(UserWarning):
    """A loop under `loopgrad.compile` runs as plain Python, for the reason that this gives."""

    __module__ = "loopgrad"  # for pickles


class Unfolded(CompileError):
    """Nothing in a loop stands in the compiler's way, but it has found nothing to run in XLA."""


class Idle(Unfolded):
    """A loop computes no tensor that is used, so there is nothing to compile or to report."""


class Fleeting(CompileError):
    """The refused loop keeps its results on many objects, such as a tree's nodes.

    Those are seldom the same twice, and a recording holds only for one set of them.
    """


class Suspect(CompileError):
    """Reading a loop has raised an error. Unless the plain loop raises too, that is our fault."""

    raised: Exception | None = None


class Missed(Exception):
    """A call's data goes where its plan does not, or raises. Nothing has been changed.

    `outcome` is what Python would have read from a tensor, where the plan has read another value.
    `refusal` says why no plan of this front end takes such data, unless plain Python raises for it.
    `error` is what plain Python raises, if that is known.
    """

    def __init__(
        self,
        outcome: Any = None,
        refusal: CompileError | None = None,
        error: Exception | None = None,
    ) -> None:
        self.outcome, self.refusal, self.error = outcome, refusal, error


class Outgrown(Missed):
    """The front end has learnt from this call's data, and can now make a plan that takes it."""


class NoMemory(Missed):
    """A plan could not be checked. A later call may find the memory."""


class Raises(Exception):
    """The plain function raises for these arguments, so there is nothing to compile."""


class Postponed(Exception):
    """A loop that has been read is not planned until its plain runs have taken `price` seconds."""

    def __init__(self, reason: str, price: float, reading: Any) -> None:
        self.reason, self.price, self.reading = reason, price, reading


class Stopped(BaseException):
    """A run of the user's code is given up. No `except Exception` of theirs catches it."""

    def __init__(self, error: CompileError) -> None:
        self.error = error


def refusal(
    cause: str, site: Site | None, cure: str, kind: type[CompileError] = CompileError
) -> CompileError:
    """The error that shows the cause, the user's line and the cure."""
    return kind("\n".join(str(part) for part in (cause, site, cure) if part is not None))


def stop(cause: str, site: Site | None, cure: str = OUTSIDE) -> NoReturn:
    raise Stopped(refusal(cause, site, cure))


def fault(error: BaseException, site: Site | None) -> CompileError:
    """Log a fault of ours, on which the tests fail, and give the refusal that asks for a report."""
    FAULTS.debug("the compiler has raised %r", error, exc_info=error)
    return refusal(f"compiling it raises {error!r}", site, REPORT)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's call."""
    level, frame = 1, frame_at()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("loopgrad.", "torch.")):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


def warn_of_cuts(sites: list[Site]) -> None:
    where = "\n".join(map(str, sites))
    warn(
        f"The gradient is cut where a tensor goes to NumPy or Python:\n{where}\n"
        "To keep it, use loopgrad.compile(through_numpy=True)."
    )
