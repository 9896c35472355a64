"""Where the user's code is, read from Python's call stack."""

import itertools
from collections.abc import Iterator
from types import FrameType, SimpleNamespace
from typing import Any

from loopgrad.compiler.errors import Site
from loopgrad.compiler.guards.names import is_library
from loopgrad.interop.python_internals import frame_at

_MOST_LOOKED_INTO = 8


def user_frame() -> FrameType:
    """The innermost Python frame of the user's. Keeping it would tie its variables in a cycle."""
    frame: Any = frame_at(1)
    while frame is not None and is_library(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return frame


def running_site() -> Site | None:
    """The innermost instruction of the user's that is running."""
    frame = user_frame()
    return frame and Site(frame.f_code, frame.f_lasti)


def has_iterator_in_reach() -> bool:
    """Whether a variable of the user's is an iterator, or holds one near its top.

    Lanes would take one item for all of them, and a masked branch one that Python leaves.
    """
    values = list(user_frame().f_locals.values())
    for value in values[:]:
        kind = type(value)
        if kind is list or kind is tuple:
            values += value[:_MOST_LOOKED_INTO]
        elif kind is dict or kind is SimpleNamespace or not is_library(kind.__module__):
            members = value if kind is dict else getattr(value, "__dict__", {})
            values += itertools.islice(members.values(), 8 * _MOST_LOOKED_INTO)
    return any(issubclass(kind, Iterator) for kind in set(map(type, values)))
