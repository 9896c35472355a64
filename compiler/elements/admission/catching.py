"""The hooks at `try` and `with`, which must never catch what only tracing has raised."""

import sys
import traceback
from types import TracebackType
from typing import Any

from loopgrad.compiler.elements.tracing.frames import Diverged, Unmasked
from loopgrad.compiler.elements.tracing.tracer import Tracer
from loopgrad.compiler.errors import Site
from loopgrad.compiler.guards.names import is_library

_FORWARDING = ("hooks", "access", "library_calls")  # What these raise comes from Python itself.


class Attempt:
    """Entered around a block whose exceptions may be caught, and by a `with`'s own `manager`."""

    def __init__(self, tracer: Tracer, manager: Any = None) -> None:
        self._tracer, self._manager = tracer, manager

    def __enter__(self) -> Any:
        entered = None if self._manager is None else type(self._manager).__enter__(self._manager)
        self._tracer.nest.handlers += 1
        return entered

    def __exit__(self, kind: Any, error: BaseException | None, where: TracebackType | None) -> Any:
        tracer = self._tracer
        tracer.nest.handlers -= 1
        if self._manager is None or not type(self._manager).__exit__(
            self._manager, kind, error, where
        ):
            return False
        if error is not None:
            caught(self._tracer, error)
        return True


def caught(tracer: Tracer, error: BaseException | None = None) -> None:
    """The start of an `except` block, which must see only what Python would have raised."""
    error = error or sys.exception()
    if error is not None and not isinstance(error, Exception):
        raise error
    if tracer.nest.masked:
        raise Unmasked(tracer.nest.last_masked())
    if tracer.nest.as_lanes:
        raise Diverged([*tracer.nest.as_lanes][-1], "the function catches an exception")
    if error is not None and comes_from_tracing(error):
        tracer.refuse(*unsupported(error), site_of(error))


def comes_from_tracing(error: Exception) -> bool:
    """Whether this may have been raised only because a proxy did not pass for the real thing."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    home = frames[-1].f_globals.get("__name__", "")
    is_ours = home.startswith("loopgrad.") and home.rpartition(".")[2] not in _FORWARDING
    deliberate = isinstance(error, IndexError | ValueError | RuntimeError | ArithmeticError)
    return "Traced" in str(error) or (is_ours and not deliberate)


def unsupported(error: Exception) -> tuple[str, str]:
    """The cause and the cure for such an error."""
    return (
        f"this use of a traced value is not supported ({error})",
        "See docs/compile.md for what is.",
    )


def site_of(error: BaseException) -> Site | None:
    """The innermost instruction of the user's that an exception has passed."""
    site, entry = None, error.__traceback__
    while entry is not None:
        if not is_library(entry.tb_frame.f_globals.get("__name__")):
            site = Site(entry.tb_frame.f_code, entry.tb_lasti)
        entry = entry.tb_next
    return site
