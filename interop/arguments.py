"""Bring a call's tensors to one device, and name the argument that cannot cross the bridge."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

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


def check_arguments(fn: Callable[..., Any], args: Any, kwargs: Any) -> None:
    """Raise for the first argument that the bridge cannot take."""
    named = _named_leaves(fn, args, kwargs)
    tensors = {name: leaf for name, leaf in named.items() if isinstance(leaf, Tensor)}
    device = common_device(list(tensors.values()))
    for name, leaf in named.items():
        if isinstance(leaf, Tensor):
            _check_tensor(name, leaf)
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


def _check_tensor(name: str, tensor: Tensor) -> None:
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


def _named_leaves(fn: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    try:
        named = dict(inspect.signature(fn).bind(*args, **kwargs).arguments)
    except (TypeError, ValueError):  # It has no signature, or will itself reject these arguments.
        named = {"args": args, **kwargs}
    return {
        name + jax.tree_util.keystr(path): leaf
        for name, value in named.items()
        for path, leaf in jax.tree.leaves_with_path(value)
    }
