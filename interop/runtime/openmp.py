"""Keep torch's threads from spinning on the cores that XLA needs.

After each of torch's ops, its OpenMP threads wait for the next one by spinning, for some
milliseconds. That can be turned off only before torch is loaded. So around a long kernel we open a
parallel region of our own, in which every thread but this one sleeps on a semaphore.
"""

import ctypes
import functools
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from loopgrad.interop.torch_internals import EXTENSION_FILE

_T = TypeVar("_T")

# Waking a thread again takes some tens of microseconds, which a short kernel cannot repay.
_FEWEST_SECONDS, _SECONDS_PER_THREAD = 3e-4, 5e-5
_SEMAPHORE_WORDS = 8


@functools.cache
def _runtime() -> Any:
    """The OpenMP and C libraries that torch is linked to, if it has GNU's interface."""
    library = ctypes.CDLL(EXTENSION_FILE) if sys.platform == "linux" else None
    return library if hasattr(library, "GOMP_parallel_start") else None


def with_threads_asleep(run: Callable[..., _T]) -> Callable[..., _T]:
    """`run`, during which torch's threads sleep once it is known to be long."""
    omp, seconds = _runtime(), 0.0

    def timed(*arguments: Any) -> _T:
        nonlocal seconds
        start = time.perf_counter()
        result = run(*arguments)
        seconds = time.perf_counter() - start
        return result

    def quiet(*arguments: Any) -> _T:
        if seconds < _FEWEST_SECONDS or seconds < _SECONDS_PER_THREAD * torch.get_num_threads():
            return timed(*arguments)
        if omp.omp_in_parallel():  # A finalizer or a callback has called an op.
            return run(*arguments)
        semaphore = (ctypes.c_long * _SEMAPHORE_WORDS)()
        omp.sem_init(semaphore, 0, 0)
        level = omp.omp_get_level()
        try:
            omp.GOMP_parallel_start(omp.sem_wait, semaphore, 0)
            return timed(*arguments)
        finally:
            if omp.omp_get_level() > level:
                for _ in range(omp.omp_get_num_threads() - 1):
                    omp.sem_post(semaphore)
                omp.GOMP_parallel_end()

    return quiet if omp else run
