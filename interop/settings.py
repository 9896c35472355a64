"""The JAX settings under which a kernel is traced, compiled and run.

They are entered per call and per thread, so JAX's global settings never change, and backward,
which may run on another thread, sees what forward saw.
"""

import contextlib
from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

import jax
import torch

from loopgrad.ops.tracing.jax_internals import explicit_x64_dtypes


class Width(Enum):
    """How JAX treats 64-bit dtypes."""

    NARROW = "no 64-bit arrays"
    WIDE = "64-bit arrays, and new arrays default to them"
    EXPLICIT = "64-bit arrays, but new arrays default to 32 bits"


class Target(NamedTuple):
    """Where a kernel runs, and how exact its float32 products are there."""

    device: torch.device
    precision: str
    is_loop: bool = False  # Its steps are small, and are repeated many times.
    runs_once: bool = False  # So its compile counts for more than its speed.


def matmul_precision() -> str:
    """Torch's TF32 switch for CUDA, in JAX's words. JAX's own default would always use TF32."""
    return "tensorfloat32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "highest"


def autocast_dtypes() -> tuple[torch.dtype | bool, ...]:
    """The dtype that autocast picks on the CPU and on a GPU, or False where it is off."""
    return (
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
    )


def target_for(device: torch.device) -> Target:
    """The target that torch's switches select now."""
    return Target(device, matmul_precision() if device.type == "cuda" else "highest")


@contextlib.contextmanager
def entered(target: Target, width: Width) -> Iterator[None]:
    """Make these JAX's settings on this thread.

    XLA makes any GPU that it touches the thread's current one, so torch's is put back afterwards.
    """
    with (
        torch.cuda.device(torch.cuda.current_device() if torch.cuda.is_initialized() else -1),
        jax.enable_x64(width is Width.WIDE),
        explicit_x64_dtypes("allow") if width is Width.EXPLICIT else contextlib.nullcontext(),
        jax.default_matmul_precision(target.precision),
    ):
        yield
