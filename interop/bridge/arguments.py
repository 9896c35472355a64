"""Bring a call's tensors to one device, and name the argument that cannot cross the bridge."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from loopgrad.interop.naming import leaf_names
from loopgrad.interop.specs import JAX_DTYPES

_NARROWED = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def common_device(tensors: list[Tensor]) -> torch.device:
    """Where the call runs. As in torch, a 0-d CPU tensor goes along with any device."""
    return next((t for t in tensors if t.ndim or not t.is_cpu), tensors[0]).device


def from_numpy(array: np.ndarray, tensors: list[Tensor]) -> Tensor:
    """A constant for the call. As in JAX, it is float64 only if the call is."""
    tensor = torch.as_tensor(array.copy())
    wide = any(t.dtype in _NARROWED for t in tensors)
    dtype = tensor.dtype if wide else _NARROWED.get(tensor.dtype, tensor.dtype)
    return tensor.to(common_device(tensors), dtype)


def check_arguments(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Raise for the first argument that the bridge cannot take."""
    named = dict(zip(leaf_names(fn, args, kwargs), jax.tree.leaves((args, kwargs)), strict=True))
    tensors = {name: leaf for name, leaf in named.items() if isinstance(leaf, Tensor)}
    device = common_device(list(tensors.values()))
    for name, leaf in named.items():
        if isinstance(leaf, Tensor):
            check_tensor(name, leaf)
            if leaf.device != device and (leaf.ndim or not leaf.is_cpu):
                other = next(other for other, t in tensors.items() if t.device == device)
                raise ValueError(
                    f"`{name}` is on '{leaf.device}', but `{other}` is on '{device}'. "
                    "Move them to one device with .to()."
                )
        elif isinstance(leaf, jax.Array):
            raise TypeError(
                f"`{name}` is a JAX array, but `{next(iter(tensors))}` is a torch tensor. "
                "Pass one framework's arrays: torch.from_dlpack converts without a copy."
            )
        elif not isinstance(leaf, np.ndarray | torch.SymInt | torch.SymFloat):
            _check_static(name, leaf)


def check_tensor(name: str, tensor: Tensor) -> None:
    """Raise unless the tensor is dense, and of a dtype that can cross."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else tensor.layout
        raise TypeError(f"`{name}` is a {kind} tensor. Pass a dense one, as from .to_dense().")
    if tensor.dtype not in JAX_DTYPES:
        raise TypeError(f"`{name}` has dtype {tensor.dtype}, which JAX lacks. Cast it with .to().")


def _check_static(name: str, value: Any) -> None:
    try:
        hash(value)
    except TypeError:
        raise TypeError(
            f"`{name}` is a {type(value).__name__}, which is neither a tensor nor hashable. "
            "Pass a dict, a tuple or a frozen dataclass, or register the class as a JAX pytree."
        ) from None
