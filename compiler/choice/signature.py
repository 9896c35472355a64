"""A quick summary of a call, by which it can go plain without the guards' whole walk."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loopgrad.compiler.invocation import Invocation
from loopgrad.interop.bridge.op import is_transformed
from loopgrad.interop.settings import autocast_dtypes
from loopgrad.interop.torch_internals import dispatch_modes

_ATOMS = frozenset({int, float, bool, str, type(None)})
_MOST_ITEMS = 8


def torch_settings() -> Hashable:
    """Those that change what a function does, or how its way is chosen."""
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    grad_mode = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    is_observed = is_transformed() or dispatch_modes() > 0
    return grad_mode, torch.get_default_dtype(), autocast_dtypes(), is_deterministic, is_observed


def signature(call: Invocation) -> Hashable:
    values = getattr(call.fn, "__self__", None), *call.args, *call.kwargs.values()
    return torch_settings(), *call.kwargs, *[_summary(value, True) for value in values]


def _summary(value: Any, is_outermost: bool) -> Hashable:
    kind: Any = type(value)
    if kind in _ATOMS:
        return value
    if kind is Tensor or kind is torch.nn.Parameter:
        # A traced size cannot be hashed, and a nested tensor has none.
        return (None if value.is_nested else value.shape), value.dtype, value.requires_grad
    if kind is np.ndarray:
        return value.shape
    if kind is list or kind is tuple:
        items = value[:_MOST_ITEMS] if is_outermost else ()
        return len(value), *[_summary(item, False) for item in items]
    if issubclass(kind, torch.nn.Module):
        return id(value), vars(value).get("training")
    return kind
