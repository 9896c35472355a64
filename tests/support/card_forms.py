"""Make the CPU run the forms that are written for a GPU, so that their arithmetic is tested."""

import functools
import math
from unittest import mock

import jax
from jax import lax
from jax.interpreters import mlir

import emulated_gpu
from loopgrad.compiler.lowering.scans import residuals, staged
from loopgrad.compiler.recorded.lower import kernels
from loopgrad.interop.bridge import entry
from loopgrad.interop.kernels import call
from loopgrad.ops.fused import cuda
from loopgrad.ops.pieces import multilinear

_BY_PLATFORM, _LARGE_STACK_BYTES = lax.platform_dependent, residuals.LARGE_STACK_BYTES


def _on_a_card(*args, **branches):
    is_ours = branches.keys() == {"cpu", "default"}
    return branches["default"](*args) if is_ours else _BY_PLATFORM(*args, **branches)


def _emulated(*args, **kwargs):
    """Only in a program for the CPU, since a real GPU may be there too."""
    with mock.patch.object(cuda, "launch", emulated_gpu.launch):
        return staged._lower("cuda", *args, **kwargs)


def switch(is_on):
    whole = mlir.lower_fun(multilinear._whole, multiple_results=False)
    scans = _emulated if is_on else functools.partial(staged._lower, "cpu")
    mlir.register_lowering(
        multilinear._solve_p, whole if is_on else multilinear._lower_for_cpu, platform="cpu"
    )
    mlir.register_lowering(staged._staged_p, scans, platform="cpu")
    residuals.LARGE_STACK_BYTES = math.inf if is_on else _LARGE_STACK_BYTES
    lax.platform_dependent = _on_a_card if is_on else _BY_PLATFORM
    jax.clear_caches()
    for cached in (call.specialise, entry._cached, kernels._kernels, residuals.halves_of):
        cached.cache_clear()
