"""Keep threads that call one function from losing each other's changes to objects.

A trace undoes the function's changes, and a compiled call writes back whole contents. Neither may
overlap with another call's changes. A function that changes no object needs no turns.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from loopgrad.compiler.choice.planner import LOCK
from loopgrad.compiler.trees import Arguments


class Turns:
    def __init__(self) -> None:
        self._are_needed: bool | None = None  # not known before the first call has been judged
        self._in_plain: list[int] = []  # the threads that are running the plain function

    def note(self, may_change_objects: bool) -> None:
        self._are_needed = self._are_needed or may_change_objects

    @contextlib.contextmanager
    def taken(self) -> Iterator[bool]:
        """Around all of a call but a plain run. It gives False if the call has to run plain.

        Plain runs hold no lock and are not waited for, since they may be waiting for this thread.
        """
        with contextlib.nullcontext() if self._are_needed is False else LOCK:
            yield not {*self._in_plain} - {threading.get_ident()}

    def run_plain(self, fn: Callable[..., Any], call: Arguments) -> Any:
        if self._are_needed is False:
            return fn(*call[0], **call[1])
        with LOCK:
            self._in_plain.append(thread := threading.get_ident())
        try:
            return fn(*call[0], **call[1])
        finally:
            self._in_plain.remove(thread)
