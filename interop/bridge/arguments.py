"""Bring a call's tensors to one device, and name the argument that cannot cross the bridge."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from loopgrad.interop.kernels.call import Key
from loopgrad.interop.naming import leaf_names
from loopgrad.interop.runtime.transfers import moved
from loopgrad.interop.specs import JAX_DTYPES
from loopgrad.interop.torch_internals import outside_transforms

_NARROWED = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def common_device(tensors: list[Tensor]) -> torch.device:
    """Where the call runs. As in torch, a 0-d CPU tensor goes along with any device."""
    return next((t for t in tensors if t.ndim or not t.is_cpu), tensors[0]).device


def from_numpy(array: np.ndarray, tensors: list[Tensor]) -> Tensor:
    """A constant for the call. As in JAX, it is float64 only if the call is."""
    tensor = torch.from_numpy(array.copy())
    wide = any(t.dtype in _NARROWED for t in tensors)
    dtype = tensor.dtype if wide else _NARROWED.get(tensor.dtype, tensor.dtype)
    return moved(tensor.to(dtype), common_device(tensors))


def is_jax_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def from_jax_array(array: jax.Array) -> Tensor:
    """A copy of an array, or of a random key's bits."""
    bits = jax.random.key_data(array) if is_key(array) else array
    with outside_transforms():
        return torch.from_dlpack(bits).clone()


def as_argument(array: jax.Array, tensors: list[Tensor]) -> Any:
    """A constant for the call, which the function gets back as the array or the key that it is."""
    tensor = torch.ops.aten.lift_fresh(from_jax_array(array)).to(common_device(tensors))
    return Key(tensor, jax.random.key_impl(array)) if is_key(array) else tensor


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
        elif isinstance(leaf, jax.core.Tracer):
            raise TypeError(
                f"`{name}` is a JAX array under a JAX transformation, but `{next(iter(tensors))}` "
                "is a torch tensor. There, pass JAX arrays only: jnp.from_dlpack converts."
            )
        elif not isinstance(leaf, np.ndarray | torch.SymInt | torch.SymFloat):
            _check_static(name, leaf)


def is_regular(tensor: Tensor) -> bool:
    """Whether `check_tensor` would pass."""
    return tensor.layout is torch.strided and not tensor.is_nested and tensor.dtype in JAX_DTYPES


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
