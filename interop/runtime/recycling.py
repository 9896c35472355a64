"""Spare large CPU outputs the cost of faulting in fresh pages.

The allocator hands a large block back to the system at once, and faulting it in again costs
several times as much as a copying kernel itself. So each large output is written into a donated
array. That is an earlier output of its shape that torch has dropped, or else new memory in huge
pages. XLA declines a donation that anything else still refers to, so a live tensor is never
overwritten.
"""

import ctypes
import functools
import math
import mmap
import sys
import weakref
from collections.abc import Callable
from typing import Any

import jax
import torch
from jax.experimental.buffer_callback import buffer_callback
from torch import Tensor

from loopgrad.interop.runtime.devices import jax_device
from loopgrad.interop.runtime.process import is_forked
from loopgrad.interop.specs import JAX_DTYPES, Spec
from loopgrad.interop.torch_internals import capsule_to_tensor
from loopgrad.ops.tracing.jax_internals import array_to_capsule, runtime_has_started

_SMALLEST_BYTES = 4 << 20
_MOST_BYTES_KEPT, _MOST_SHAPES = 256 << 20, 256

# Oldest first. Finalizers may interrupt any thread at any point, so there is no lock: every
# change is one atomic call.
_dropped: dict[int, jax.Array] = {}


def is_worthwhile(spec: Spec) -> bool:
    """Whether outputs of this size are written into a donated array."""
    return math.prod(spec.shape) * spec.dtype.itemsize >= _SMALLEST_BYTES


def watch(array: jax.Array, tensor: Tensor) -> None:
    """Keep `array` once the last view of `tensor`, which shares its memory, is gone."""
    if array.nbytes <= _MOST_BYTES_KEPT:
        weakref.finalize(tensor.untyped_storage(), _keep, array).atexit = False


def supply(aval: Any, sharding: Any) -> Callable[[], jax.Array]:
    """Gives arrays to donate: the latest dropped one of this shape and dtype, or a new one."""
    # A callback that writes nothing leaves its output's pages untouched. `lax.empty` fills them.
    unwritten = buffer_callback(lambda _context, _output: None, aval)
    allocate = jax.jit(unwritten, out_shardings=sharding).lower().compile()

    def spare() -> jax.Array:
        for key, array in reversed(_dropped.copy().items()):
            fits = array.shape == aval.shape and array.dtype == aval.dtype
            if fits and _dropped.pop(key, None) is not None:
                return array
        with jax.debug_nans(False), jax.debug_infs(False):  # It may hold any bits.
            array = allocate().block_until_ready()
        ask_for_huge_pages(array.unsafe_buffer_pointer(), array.nbytes)
        return array

    return spare


def dense_copy(tensor: Tensor) -> Tensor:
    """A contiguous clone, which lies in recycled memory if it is large."""
    is_large = tensor.nbytes >= _SMALLEST_BYTES and tensor.is_cpu and tensor.dtype in JAX_DTYPES
    if not (is_large and runtime_has_started()) or is_forked():
        return torch.empty_like(tensor, memory_format=torch.contiguous_format).copy_(tensor)
    # Each size needs an allocator of its own, so sizes are rounded up, by a quarter at most.
    count = tensor.numel()
    unit = 1 << (count.bit_length() - 3)
    with jax.enable_x64(True):
        array = _supply_of(Spec((count + -count % unit,), tensor.dtype))()
    watch(array, memory := capsule_to_tensor(array_to_capsule(array)))
    return memory[:count].view(tensor.shape).detach().copy_(tensor)


@functools.lru_cache(_MOST_SHAPES)
def _supply_of(spec: Spec) -> Callable[[], jax.Array]:
    return supply(
        spec.aval(), jax.sharding.make_single_device_sharding(jax_device(torch.device("cpu")))
    )


def clear() -> None:
    """Free the dropped outputs."""
    _dropped.clear()


def ask_for_huge_pages(start: int, size: int) -> None:
    """NumPy gives the same advice for its large arrays, and the system is free to ignore it."""
    if sys.platform == "linux":
        skipped = -start % mmap.PAGESIZE
        length = ctypes.c_size_t((size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start + skipped), length, mmap.MADV_HUGEPAGE)


def _keep(array: jax.Array) -> None:
    _dropped[id(array)] = array
    held = _dropped.copy().items()
    excess = sum(array.nbytes for _, array in held) - _MOST_BYTES_KEPT
    for key, oldest in held:
        if excess <= 0:
            return
        excess -= oldest.nbytes
        _dropped.pop(key, None)
