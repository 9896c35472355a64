"""Call a NumPy function on torch tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from loopgrad.interop.bridge.arguments import common_device
from loopgrad.interop.foreign import first_order
from loopgrad.interop.foreign.black_box import BlackBox, UsersVjp, is_float


def call(fn: Callable[..., Any], vjp: UsersVjp, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    box = BlackBox(fn, vjp, args, kwargs, lambda leaf: isinstance(leaf, Tensor | jax.Array))
    tensors = dict(zip(box.split.names, box.split.inputs(args, kwargs), strict=True))
    first_order.check_inputs(box.name, tensors)
    inputs = list(tensors.values())
    box.check_wanted(inputs, [x.requires_grad and torch.is_grad_enabled() for x in inputs])
    return box.result(first_order.apply(box.name, functools.partial(_run, box), inputs))


def _run(box: BlackBox, tensors: Sequence[Tensor]) -> tuple[list[Tensor], first_order.Pullback]:
    inputs, device = list(map(_to_numpy, tensors)), common_device(list(tensors))
    places = [(x.device, x.dtype) for x in tensors]
    floats = [x.dtype for x in tensors if x.is_floating_point()]
    dtype = functools.reduce(torch.promote_types, floats) if floats else None
    outputs = box.forward(inputs)

    def pullback(cotangents: Sequence[Tensor | None], wanted: Sequence[bool]) -> list[Any]:
        given = [
            np.zeros_like(y) if g is None else _to_numpy(g).astype(y.dtype, copy=False)
            for g, y in zip(cotangents, outputs, strict=True)
        ]
        gradients = box.backward(inputs, outputs, given, wanted)
        return [
            None if g is None else torch.from_numpy(g).to(*place)
            for g, place in zip(gradients, places, strict=True)
        ]

    results = [
        torch.tensor(y, dtype=dtype if is_float(y) else None, device=device) for y in outputs
    ]
    return results, pullback


def _to_numpy(tensor: Tensor) -> np.ndarray:
    """A copy. NumPy lacks bfloat16, and SciPy takes no float16."""
    is_short = tensor.is_floating_point() and tensor.itemsize < 4
    return tensor.to("cpu", torch.float32 if is_short else tensor.dtype, copy=True).numpy()
