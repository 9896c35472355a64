"""The `with` blocks that can be read: those of the grad mode, of autocast, and of the profiler."""

import contextlib
from typing import Any

import torch

from loopgrad.compiler.vectorised.ir.statements import Unfit
from loopgrad.compiler.vectorised.library import containers
from loopgrad.compiler.vectorised.values.builder import Builder

_IDLE = contextlib.nullcontext, torch.profiler.record_function


def context_for(b: Builder, fn: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """What to enter while the block of `with fn(*args, **kwargs)` is read."""
    if containers.is_plain((args, kwargs)):
        is_on = bool((*args, *kwargs.values(), True)[0])
        if fn is torch.no_grad or (fn is torch.inference_mode and is_on):
            return b.grad_mode(False)
        if fn is torch.enable_grad or fn is torch.set_grad_enabled:
            if not is_on or torch.is_grad_enabled():
                return b.grad_mode(is_on)
        elif isinstance(fn, type) and issubclass(fn, torch.autocast):
            return fn(*args, **kwargs)
        elif any(fn is idle for idle in _IDLE):
            return contextlib.nullcontext()
    raise Unfit(
        f"it enters `{getattr(fn, '__name__', 'a context')}`",
        "Put the whole loop inside that `with`.",
    )
