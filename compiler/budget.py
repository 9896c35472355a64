"""How much time and memory an attempt may take before it is stopped."""

import contextlib
import gc
import math
import time
from collections.abc import Iterator

import psutil

# About what the passes hold, at their peak, for each value that a trace has numbered.
_BYTES_PER_VALUE = 32
_SECONDS_BETWEEN_LOOKS = 0.02


class OverBudget(BaseException):
    """Its text says what ran out. No `except Exception` of the user's catches it."""


class GivesWay(BaseException):
    """A trace has found steps of whole tensors, which the recorder takes at less cost."""


class Budget:
    """It counts from its making. With `is_measured` off, no clock or gauge has a say."""

    def __init__(
        self, seconds: float = math.inf, memory: float = math.inf, is_measured: bool = True
    ) -> None:
        self._seconds, self._memory = seconds, memory
        self._is_measured = is_measured and min(seconds, memory) < math.inf
        self._start = self._last_look = time.perf_counter()
        self._resident = _resident() if self._is_measured else 0
        self.may_give_way = False
        self.steps = 0.0  # that the plain function is known to make

    def lift(self) -> None:
        """Allow anything from now on."""
        self._memory, self._is_measured, self.may_give_way = math.inf, False, False

    def check(self, seconds_to_come: float = 0) -> None:
        if not self._is_measured:
            return
        now = time.perf_counter()
        if now + seconds_to_come - self._start > self._seconds:
            raise OverBudget(f"more than {self._seconds:.0f} seconds")
        if now - self._last_look > _SECONDS_BETWEEN_LOOKS:
            self._last_look = now
            self._check_memory(_resident() - self._resident)

    def check_values(self, count: float) -> None:
        self._check_memory(count * _BYTES_PER_VALUE)

    def _check_memory(self, size: float) -> None:
        if size > self._memory:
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
