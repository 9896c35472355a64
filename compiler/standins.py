"""Ask torch or NumPy itself what an operation does, by running it on stand-ins.

Tensors of ones tell a result's shape, dtype and strides, and raise the library's own errors.
Tensors of cell numbers tell where an operation moves data, and whether it makes a view.
"""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from loopgrad.compiler.memory import View, extent
from loopgrad.compiler.proxy import CPU, Proxy, TracedArray, TracedFloat, TracedScalar, TracedTensor
from loopgrad.compiler.tracer import current
from loopgrad.interop.specs import JAX_DTYPES, TORCH_DTYPES


class Like(NamedTuple):
    """What kind of proxy an operation gives."""

    cls: type[Proxy]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device = CPU


def replace(tree: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to the leaves of nested arguments."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind([replace(item, change) for item in tree])
    if kind is dict:
        return {key: replace(item, change) for key, item in tree.items()}
    if kind is slice:
        return slice(change(tree.start), change(tree.stop), change(tree.step))
    return change(tree)


def proxies_in(tree: Any) -> list[Proxy]:
    found: list[Proxy] = []
    replace(tree, lambda leaf: found.append(leaf) if isinstance(leaf, Proxy) else None)
    return found


def device_of(tree: Any) -> torch.device:
    return next((x.device for x in proxies_in(tree) if x.device != CPU), CPU)


def like(value: Any, device: torch.device = CPU) -> Like:
    """The proxy that would stand for a real value."""
    if isinstance(value, Tensor):
        found = Like(TracedTensor, tuple(value.shape), value.stride(), value.dtype, device)
    elif isinstance(value, np.ndarray | np.generic) and value.dtype in TORCH_DTYPES:
        cls = TracedScalar if isinstance(value, np.generic) else TracedArray
        strides = tuple(stride // value.itemsize for stride in value.strides)
        found = Like(cls, value.shape, strides, TORCH_DTYPES[value.dtype])
    elif isinstance(value, float | bool):
        found = Like(TracedFloat, (), (), torch.float64 if isinstance(value, float) else torch.bool)
    else:
        kind = getattr(value, "dtype", type(value).__name__)
        current().refuse(f"a value of type {kind} cannot be traced", "Use a numeric dtype.")
    if found.dtype.is_complex:
        current().refuse("complex values cannot be traced", "Keep real and imaginary parts apart.")
    return found


def like_proxy(x: Proxy) -> Like:
    return Like(type(x), x.region.shape, x.region.strides, x.region.storage.dtype, x.device)


def probe(name: str, fn: Callable[..., Any], args: Any, kwargs: Any, operands: int = 0) -> Any:
    """The `Like` of each result of `fn`. The values of the first `operands` do not matter."""
    head = [type(x) if type(x) is float else x for x in args[:operands]]
    key = name, repr(replace((head, args[operands:], kwargs), _signature))
    cache = current().probes
    if key not in cache:
        with np.errstate(all="ignore"):
            result = fn(*replace(args, _ones), **replace(kwargs, _ones))
        device = device_of((args, kwargs))
        several = isinstance(result, tuple | list)
        cache[key] = [like(x, device) for x in result] if several else like(result, device)
    return cache[key]


def numbered(x: Proxy, dtype: Any = np.int32) -> tuple[Any, np.ndarray, int]:
    """A stand-in that holds its own cells' numbers, the memory that it views, and their origin.

    Cell c, counted from the view's offset, has the number c + origin. No cell has the number 0.
    """
    view, tracer = x.region, current()
    low, high = extent(view.shape, view.strides)
    if len(tracer.numbers) < high - low:
        tracer.numbers = np.arange(1, high - low + 1, dtype=np.int32)
    cells = tracer.numbers[: max(1, high - low)].astype(dtype, copy=False)
    return _strided(cells, view, -low, type(x)), cells, 1 - low


def _strided(cells: np.ndarray, view: View, offset: int, cls: type) -> Any:
    if cls is TracedTensor:
        return torch.from_numpy(cells).as_strided(view.shape, view.strides, offset)
    strides = [stride * cells.itemsize for stride in view.strides]
    return np.ndarray(view.shape, cells.dtype, cells, offset * cells.itemsize, strides)


def _ones(leaf: Any) -> Any:
    if not isinstance(leaf, Proxy):
        return leaf
    if isinstance(leaf, TracedFloat):
        return 1.0
    view = leaf.region
    dtype = view.storage.dtype
    # A small view of a large tensor needs only the order of its strides.
    order = sorted(range(len(view.shape)), key=lambda axis: -abs(view.strides[axis]))
    shape, back = [view.shape[axis] for axis in order], np.argsort(order).tolist()
    if isinstance(leaf, TracedTensor):
        return torch.ones(shape, dtype=dtype).permute(back)
    ones = np.ones(shape, JAX_DTYPES[dtype]).transpose(back)
    return ones[()] if isinstance(leaf, TracedScalar) else ones


def _signature(leaf: Any) -> Any:
    if isinstance(leaf, Proxy):
        view = leaf.region
        return type(leaf).__name__, view.shape, view.strides, view.storage.dtype, leaf.device
    if isinstance(leaf, np.ndarray | np.generic):
        return (
            leaf.shape,
            leaf.dtype.str,
            leaf.item() if isinstance(leaf, numbers.Integral) else None,
        )
    return leaf
