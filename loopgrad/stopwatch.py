"""Time a step of an op on a GPU, where the host's clock alone sees only the launches."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import torch
from torch import Tensor

from loopgrad.interop import torch_internals as internals
from loopgrad.interop.bridge.entry import call_with_tensors

_STEPS = 4  # The first pays for what is set up lazily.


def step_seconds(form: Callable[[dict[str, Any]], Tensor], arguments: dict[str, Any]) -> float:
    """Of forward, and of backward if the call would have one. It is infinite if memory runs out."""
    apart = {
        name: x.detach().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x
        for name, x in arguments.items()
    }
    tensors = [x for x in apart.values() if isinstance(x, Tensor)]
    gpu = next(x.device for x in tensors if x.is_cuda)
    leaves = [x for x in tensors if x.requires_grad]

    def step() -> float:
        torch.cuda.synchronize(gpu)
        start = time.perf_counter()
        if (y := form(apart)).requires_grad:
            internals.gradients_of([y], leaves, [y.detach()])
        torch.cuda.synchronize(gpu)
        return time.perf_counter() - start

    try:
        with internals.outside_saved_hooks():
            return min(step() for _ in range(_STEPS))
    except torch.OutOfMemoryError:
        return math.inf


@functools.cache
def bridge_seconds(gpu: torch.device, has_backward: bool) -> float:
    """The step of a kernel that does next to nothing. No other is quicker."""
    x = torch.zeros(8, dtype=torch.float32, device=gpu, requires_grad=has_backward)
    return step_seconds(lambda given: call_with_tensors(jnp.negative, [given["x"]], {}), {"x": x})
