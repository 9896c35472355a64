"""How much memory a step adds at its peak."""

import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path

import torch

from loopgrad.interop.runtime import recycling
from loopgrad.interop.runtime.devices import jax_device


def peak_bytes(step: Callable[[], object], device: torch.device, uses_jax: bool) -> int | None:
    """Run `step` once. None where the system cannot tell."""
    gc.collect()
    recycling.clear()
    return _on_card(step, device, uses_jax) if device.type == "cuda" else _resident(step)


def _on_card(step: Callable[[], object], device: torch.device, uses_jax: bool) -> int:
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    step()
    peak = torch.cuda.max_memory_allocated(device) - before
    # JAX's peak cannot be reset, which is one reason why each workload has its own process.
    stats = jax_device(device).memory_stats() if uses_jax else None
    return peak + (stats["peak_bytes_in_use"] if stats else 0)


def _resident(step: Callable[[], object]) -> int | None:
    """The resident set sees both allocators. Resetting its peak needs Linux and glibc."""
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # or the step would reuse freed memory unseen
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return None
    before = _high_water_mark()
    step()
    return _high_water_mark() - before


def _high_water_mark() -> int:
    (kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kib)
