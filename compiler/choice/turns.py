"""Keep threads that call one loop from losing each other's changes to objects.

A front end undoes the loop's changes, and a compiled call writes back whole contents. Neither may
overlap with another call's changes. A function that changes no object needs no turns.
"""

import contextlib
import threading
from collections.abc import Iterator

from loopgrad.compiler.choice.variants import LOCK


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

    def start_plain(self) -> bool:
        """Before a plain run. If it gives True, `stop_plain` has to follow."""
        if self._are_needed is False:
            return False
        with LOCK:
            self._in_plain.append(threading.get_ident())
        return True

    def stop_plain(self) -> None:
        self._in_plain.remove(threading.get_ident())
