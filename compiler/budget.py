"""How much time and memory an attempt may take before it is stopped."""

import contextlib
import gc
import math
import time
from collections.abc import Iterator

import psutil

_SECONDS_BETWEEN_LOOKS = 0.02


class OverBudget(BaseException):
    """Its text says what ran out. No `except Exception` of the user's catches it."""


class Budget:
    """Seconds and bytes, which count from its making."""

    def __init__(self, seconds: float = math.inf, memory: float = math.inf) -> None:
        self._seconds, self._memory = seconds, memory
        self._is_measured = min(seconds, memory) < math.inf
        self._start = self._last_look = time.perf_counter()
        self._resident = _resident() if self._is_measured else 0

    def check(self) -> None:
        """Raise `OverBudget` if the time or the memory has run out."""
        if not self._is_measured:
            return
        now = time.perf_counter()
        if now - self._start > self._seconds:
            raise OverBudget(f"more than {self._seconds:.0f} seconds")
        if now - self._last_look > _SECONDS_BETWEEN_LOOKS:
            self._last_look = now
            if _resident() - self._resident > self._memory:
                raise OverBudget(f"more than {self._memory / 1e9:.1f} GB of memory")


def affordable(memory: float) -> float:
    """That many bytes, or half of those that are free."""
    return min(memory, psutil.virtual_memory().available / 2)


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Hold off the garbage collector, which would walk a growing log again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _resident() -> int:
    return psutil.Process().memory_info().rss
