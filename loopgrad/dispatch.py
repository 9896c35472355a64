"""Send an op's arguments to its JAX kernel, or on to `choice` if they are tensors."""

import numbers
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Array = TypeVar("Array")
Sizes = int | Sequence[int]

_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")


def is_tensor(value: Any) -> bool:
    """Whether this is a torch tensor, without importing torch to find out."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


class Channels(NamedTuple):
    """Which of an op's arrays are images, and the axis on which its kernel has their channels."""

    are_last: bool
    images: tuple[str, ...]
    axis: int = 1
    axis_of_result: int = 1


def dispatch(
    kernel: Callable[..., Any],
    arrays: dict[str, Any],
    channels: Channels | None = None,
    **static: Any,
) -> Any:
    """Call `kernel` with keyword arguments, in the framework of its `arrays`."""
    if channels is not None and channels.are_last is not False:
        return _with_channels_last(kernel, arrays, channels, static)
    static = {name: plain(setting) for name, setting in static.items()}
    tensors = [name for name, value in arrays.items() if is_tensor(value)]
    if len(tensors) == len(arrays):
        from loopgrad.choice import call

        return call(kernel, {**arrays, **static})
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


def _with_channels_last(
    kernel: Callable[..., Any], arrays: dict[str, Any], channels: Channels, static: dict[str, Any]
) -> Any:
    if channels.are_last is not True:
        raise TypeError(f"`channels_last` is {channels.are_last!r}. Pass True or False.")
    firsts = {
        name: _move_axis(x, x.ndim - 1, channels.axis)
        for name, x in arrays.items()
        if name in channels.images and getattr(x, "ndim", 0) > channels.axis
    }
    try:
        y = dispatch(kernel, {**arrays, **firsts}, **static)
    except ValueError as error:
        error.add_note("Though `channels_last` is True, this gives each image's channels first.")
        raise
    y = _move_axis(y, channels.axis_of_result, y.ndim - 1)
    return y.contiguous() if is_tensor(y) else y


def _move_axis(x: Any, source: int, destination: int) -> Any:
    return x.movedim(source, destination) if is_tensor(x) else jnp.moveaxis(x, source, destination)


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
        eligible = kind in _AUTOCAST_DEVICES and x.is_floating_point() and x.dtype != torch.float64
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
