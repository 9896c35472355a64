"""What happens when XLA runs out of memory."""

import gc
from collections.abc import Callable
from typing import TypeVar

import jax
import torch

T = TypeVar("T")

_ON_A_GPU = " JAX takes at most 75% of a GPU, unless XLA_CLIENT_MEM_FRACTION gives another share."


def has_run_out(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)


def retried(run: Callable[[], T], device: torch.device) -> T:
    """Free torch's cache and run again. A second failure is the error that torch's users catch."""
    gc.collect()
    torch.cuda.empty_cache()
    try:
        return run()
    except jax.errors.JaxRuntimeError as error:
        if not has_run_out(error):
            raise
        cause = str(error).partition("\n")[0]
    raise torch.OutOfMemoryError(
        f"XLA is out of memory on '{device}', even with torch's cache freed. {cause}\n"
        f"Use a smaller batch.{_ON_A_GPU * (device.type == 'cuda')}"
    )
