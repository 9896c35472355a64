"""Say what a long compile is working on, through `logging` and on a terminal."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Iterator

logger = logging.getLogger("loopgrad")

QUIET_SECONDS = 3.0
_SECONDS_BETWEEN = 10.0

_active = threading.local()


class Reporter(threading.Thread):
    """A thread, because XLA's compiler cannot be asked how far it is."""

    def __init__(self) -> None:
        super().__init__(name="loopgrad progress", daemon=True)
        self.tasks: list[str] = []  # the outermost first
        self.is_done = threading.Event()

    def run(self) -> None:
        start, pause = time.monotonic(), QUIET_SECONDS
        while not self.is_done.wait(pause):
            message = f"{': '.join(self.tasks)} ({time.monotonic() - start:.0f} s so far)"
            logger.info("%s", message)
            if sys.stderr is not None and sys.stderr.isatty():
                print(f"loopgrad: {message}", file=sys.stderr, flush=True)
            pause = _SECONDS_BETWEEN


@contextlib.contextmanager
def working_on(task: str) -> Iterator[None]:
    """Report a task if it takes long. One inside another is a step of that one."""
    outer = getattr(_active, "reporter", None)
    reporter = _active.reporter = outer or Reporter()
    reporter.tasks.append(task)
    try:
        if outer is None:
            reporter.start()
        yield
    finally:
        _active.reporter = outer
        if outer is None:
            reporter.is_done.set()
            reporter.join()
        reporter.tasks.pop()
