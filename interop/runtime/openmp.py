"""Put torch's threads to work, or else keep them from spinning on the cores that XLA needs.

After each of torch's ops, its OpenMP threads wait for the next one by spinning, for some
milliseconds. So they can take a native kernel's tasks at once, where XLA's would have to be woken.
They cannot run XLA's own code, and the spinning can be turned off only before torch is loaded. So
around a program with much of that, we open a parallel region in which they sleep on a semaphore.
"""

import ctypes
import functools
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from loopgrad.interop.torch_internals import EXTENSION_FILE
from loopgrad.ops.fused.runtime import TEAM

_T = TypeVar("_T")

# Waking a thread again takes some tens of microseconds, which a short kernel cannot repay.
_FEWEST_SECONDS, _SECONDS_PER_THREAD = 3e-4, 5e-5
_SEMAPHORE_WORDS = 8


@functools.cache
def _runtime() -> Any:
    """The OpenMP and C libraries that torch is linked to, if it has GNU's interface."""
    library = ctypes.CDLL(EXTENSION_FILE) if sys.platform == "linux" else None
    return library if hasattr(library, "GOMP_parallel_start") else None


def with_torchs_threads(run: Callable[..., _T]) -> Callable[..., _T]:
    """`run`, whose kernels torch's threads help with. They sleep if the rest has been long."""
    if (omp := _runtime()) is None:
        return run
    parallel, seconds = ctypes.cast(omp.GOMP_parallel, ctypes.c_void_p).value, 0.0

    def timed(helpers: int | None, arguments: Sequence[Any]) -> _T:
        nonlocal seconds
        TEAM.leader, TEAM.parallel = threading.get_ident(), helpers
        start = time.perf_counter_ns() - TEAM.nanoseconds
        result = run(*arguments)
        seconds = (time.perf_counter_ns() - TEAM.nanoseconds - start) / 1e9
        return result

    def quiet(*arguments: Any) -> _T:
        if seconds < _FEWEST_SECONDS or seconds < _SECONDS_PER_THREAD * torch.get_num_threads():
            return timed(parallel, arguments)
        if omp.omp_in_parallel():  # A finalizer or a callback has called an op.
            return run(*arguments)
        semaphore = (ctypes.c_long * _SEMAPHORE_WORDS)()
        omp.sem_init(semaphore, 0, 0)
        level = omp.omp_get_level()
        try:
            omp.GOMP_parallel_start(omp.sem_wait, semaphore, 0)
            return timed(None, arguments)
        finally:
            if omp.omp_get_level() > level:
                for _ in range(omp.omp_get_num_threads() - 1):
                    omp.sem_post(semaphore)
                omp.GOMP_parallel_end()

    return quiet
