"""`mode`: the switch between compiled and plain. This module imports no torch."""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Literal, cast, get_args

from loopgrad.interop.naming import public

Mode = Literal["auto", "compiled", "plain"]

_VARIABLE = "LOOPGRAD_MODE"
_MODES = get_args(Mode)

_chosen: ContextVar[Mode | None] = ContextVar("loopgrad_mode", default=None)


@public
def mode(name: Mode) -> contextlib.AbstractContextManager[None]:
    """Choose how functions under `compile` run, in a `with` block and on this thread.

    "auto" runs whichever of the compiled and the plain function is faster. "compiled" never goes
    plain for speed. "plain" runs the Python as written, for `print`, `breakpoint` and anomaly mode.
    Outside any block, `LOOPGRAD_MODE` decides, and the default is "auto".

    >>> import loopgrad as lg
    >>> with lg.mode("plain"):
    ...     lg.compile(lambda x: print(x.tolist()))(torch.ones(2))
    [1.0, 1.0]
    """
    return _entered(_checked(name, "`name`"))


def current_mode() -> Mode:
    if chosen := _chosen.get():
        return chosen
    return _checked(os.environ.get(_VARIABLE, "").strip().lower() or "auto", _VARIABLE)


@contextlib.contextmanager
def _entered(name: Mode) -> Iterator[None]:
    token = _chosen.set(name)
    try:
        yield
    finally:
        _chosen.reset(token)


def _checked(name: object, source: str) -> Mode:
    if not isinstance(name, str) or name not in _MODES:
        raise ValueError(f"{source} is {name!r}. Choose from {', '.join(map(repr, _MODES))}.")
    return cast(Mode, name)
