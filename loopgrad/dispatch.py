"""Send an op's arguments to its JAX kernel: directly, or over the bridge if they are tensors."""

import numbers
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Array = TypeVar("Array")
Sizes = int | Sequence[int]


def is_tensor(value: Any) -> bool:
    """Whether this is a torch tensor, without importing torch to find out."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def dispatch(kernel: Callable[..., Any], arrays: dict[str, Any], **static: Any) -> Any:
    """Call `kernel` with keyword arguments, in the framework of its `arrays`."""
    static = {name: plain(setting) for name, setting in static.items()}
    tensors = [name for name, value in arrays.items() if is_tensor(value)]
    if len(tensors) == len(arrays):
        from loopgrad.interop.bridge.op import call

        return call(kernel, (), {**arrays, **static})
    for name, value in arrays.items():
        if name in tensors:
            continue
        if not isinstance(value, jax.Array | np.ndarray):
            raise TypeError(
                f"`{name}` is a {type(value).__name__}. Pass a torch tensor or a JAX array."
            )
        if tensors:
            kind = "JAX" if isinstance(value, jax.Array) else "NumPy"
            raise TypeError(
                f"`{name}` is a {kind} array, but `{tensors[0]}` is a torch tensor. "
                "Pass one framework's arrays: torch.from_dlpack converts without a copy."
            )
    return kernel(**arrays, **static)


def given(**arrays: Any) -> dict[str, Any]:
    """The optional arrays that are not None."""
    return {name: value for name, value in arrays.items() if value is not None}


def plain(setting: Any) -> Any:
    """A size or a constant as Python numbers, though it came in a list, an array or a tensor."""
    if isinstance(setting, (list, tuple)):  # Dynamo cannot trace a union of types.
        return tuple([plain(item) for item in setting])
    if is_tensor(setting) and setting.requires_grad:
        raise TypeError(
            f"The setting {setting} requires grad, but would get none. Pass it as a number."
        )
    if is_tensor(setting) or isinstance(setting, (np.ndarray, np.generic)):
        return plain(setting.tolist())
    return setting


def autocast(arrays: dict[str, Any], full_precision: bool = False) -> dict[str, Any]:
    """Cast tensors as `torch.autocast` casts a convolution's arguments, or else to float32."""
    if not all(is_tensor(value) for value in arrays.values()):
        return arrays
    import torch

    def cast(x: torch.Tensor) -> torch.Tensor:
        kind = x.device.type
        eligible = kind in ("cpu", "cuda") and x.is_floating_point() and x.dtype != torch.float64
        return (
            x.to(torch.float32 if full_precision else torch.get_autocast_dtype(kind))
            if eligible and torch.is_autocast_enabled(kind)
            else x
        )

    return {name: cast(x) for name, x in arrays.items()}


def positive_scalar(name: str, value: Any, *beside: Any) -> Any:
    """A number as an array in the others' framework, so that a new value does not compile again.

    An array passes through. It is checked where reading it makes no device or tracer wait.
    """
    number = _known_value(value)
    if number is not None and not 0 < number < float("inf"):
        raise ValueError(f"`{name}` is {number}. Pass a positive, finite number.")
    if not isinstance(value, numbers.Real):
        return value
    if not all(is_tensor(x) for x in beside):
        return jnp.asarray(float(value))
    import torch

    dtype = torch.float64 if any(x.dtype == torch.float64 for x in beside) else torch.float32
    return torch.ones((), dtype=dtype, device=beside[0].device) * float(value)


def _known_value(value: Any) -> Any:
    if isinstance(value, numbers.Real):
        return value
    if is_tensor(value):
        from loopgrad.interop.bridge.op import is_untraced

        at_hand = is_untraced(value) and value.is_cpu
        readable = at_hand and value.numel() == 1 and not value.is_complex()
    else:
        concrete = isinstance(value, jax.Array | np.ndarray) and not isinstance(
            value, jax.core.Tracer
        )
        readable = concrete and value.size == 1 and not jnp.iscomplexobj(value)
    return value.item() if readable else None
