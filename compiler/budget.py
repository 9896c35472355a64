"""How much time and memory an attempt may take before it is stopped."""

import math
import time

import psutil

# About what the passes hold, at their peak, for each value that a trace has numbered.
_BYTES_PER_VALUE = 32
_SECONDS_BETWEEN_LOOKS = 0.02


class OverBudget(BaseException):
    """Its text says what ran out. No `except Exception` of the user's catches it."""


class Budget:
    """It counts from its making. With `is_measured` off, no clock or gauge has a say."""

    def __init__(
        self, seconds: float = math.inf, memory: float = math.inf, is_measured: bool = True
    ) -> None:
        self._seconds, self._memory = seconds, memory
        self._is_measured = is_measured and min(seconds, memory) < math.inf
        self._start = self._last_look = time.perf_counter()
        self._resident = _resident() if self._is_measured else 0

    def lift(self) -> None:
        """Allow anything from now on."""
        self._memory, self._is_measured = math.inf, False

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


def _resident() -> int:
    return psutil.Process().memory_info().rss
