"""Ask torch or NumPy itself what an operation does, by running it on stand-ins.

Tensors of ones tell a result's shape, dtype and strides, and raise the library's own errors.
Tensors of cell numbers tell where an operation moves data, and whether it makes a view.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from loopgrad.compiler.elements.ir.ids import MOST_VALUES
from loopgrad.compiler.elements.ir.rules import as_numpy
from loopgrad.compiler.elements.tracing.lanes import Lanes
from loopgrad.compiler.elements.tracing.memory import View, extent
from loopgrad.compiler.elements.tracing.proxy import (
    CPU,
    Proxy,
    TracedArray,
    TracedFloat,
    TracedScalar,
    TracedTensor,
)
from loopgrad.compiler.elements.tracing.tracer import Tracer
from loopgrad.compiler.trees import leaves, replace
from loopgrad.interop.settings import autocast_dtypes
from loopgrad.interop.specs import JAX_DTYPES, TORCH_DTYPES

_MOST_PROBES = 2048


class Like(NamedTuple):
    """What kind of proxy an operation gives."""

    cls: type[Proxy]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device = CPU


def proxies_in(tree: Any) -> list[Proxy]:
    return leaves(tree, Proxy)


def device_of(tree: Any) -> torch.device:
    return next((x.device for x in proxies_in(tree) if x.device != CPU), CPU)


def like_value(tracer: Tracer, value: Any, device: torch.device = CPU) -> Like:
    """The proxy that would stand for a real value."""
    if isinstance(value, Tensor):
        like = Like(TracedTensor, tuple(value.shape), value.stride(), value.dtype, device)
    elif isinstance(value, np.ndarray | np.generic) and value.dtype in TORCH_DTYPES:
        cls = TracedScalar if isinstance(value, np.generic) else TracedArray
        strides = tuple(stride // value.itemsize for stride in value.strides)
        like = Like(cls, value.shape, strides, TORCH_DTYPES[value.dtype])
    elif isinstance(value, float | bool):
        like = Like(TracedFloat, (), (), torch.float64 if isinstance(value, float) else torch.bool)
    else:
        kind = getattr(value, "dtype", type(value).__name__)
        tracer.refuse(f"a value of type {kind} cannot be traced", "Use a numeric dtype.")
    if like.dtype.is_complex:
        tracer.refuse("complex values cannot be traced", "Keep real and imaginary parts apart.")
    return like


def like_proxy(x: Proxy) -> Like:
    return Like(type(x), x.region.shape, x.region.strides, x.region.storage.dtype, x.device)


def probe(
    tracer: Tracer,
    name: str,
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    operands: int = 0,
) -> Any:
    """The `Like` of each result of `fn`. The values of the first `operands` do not matter."""

    def run() -> Any:
        _check_size(tracer, fn, args, kwargs)
        with np.errstate(all="ignore"):
            result = fn(*replace(args, _ones), **replace(kwargs, _ones))
        device = device_of((args, kwargs))
        several = isinstance(result, tuple | list)
        return (
            [like_value(tracer, x, device) for x in result]
            if several
            else like_value(tracer, result, device)
        )

    head = [type(x) if type(x) is float else x for x in args[:operands]]
    return remembered(tracer, (name, head, args[operands:], kwargs), run)


def _check_size(
    tracer: Tracer, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> None:
    """Refuse a result that broadcasting makes too large, before a stand-in is made for it."""
    proxies = proxies_in((args, kwargs))
    axes = itertools.zip_longest(*(x.region.shape[::-1] for x in proxies), fillvalue=1)
    if math.prod(map(max, axes)) <= MOST_VALUES:
        return

    def empty(x: Any) -> Any:
        if not isinstance(x, Proxy):
            return _ones(x)
        return torch.empty(x.region.shape, dtype=x.region.storage.dtype, device="meta")

    with contextlib.suppress(TypeError, RuntimeError):  # The real call will say what is wrong.
        results = leaves(fn(*replace(args, empty), **replace(kwargs, empty)), Tensor)
        tracer.limits.check_size(sum(result.numel() for result in results))


def remembered(tracer: Tracer, arguments: Any, find: Callable[[], Any]) -> Any:
    """What `find` gave for arguments that looked the same, or gives now."""
    cache, key = tracer.choices.probes, (_signature(arguments), autocast_dtypes())
    answer = cache.get(key)
    if answer is None:
        if len(cache) >= _MOST_PROBES:
            cache.clear()
        answer = cache[key] = find()
    return answer


def numbered(tracer: Tracer, x: Proxy, dtype: DTypeLike = np.int32) -> tuple[Any, np.ndarray, int]:
    """A stand-in that holds its own cells' numbers, the memory that it views, and their origin.

    Cell c, counted from the view's offset, has the number c + origin. No cell has the number 0.
    """
    view = x.region
    low, high = extent(view.shape, view.strides)
    if len(tracer.cell_numbers) < high - low:
        tracer.cell_numbers = np.arange(1, high - low + 1, dtype=np.int32)
    cells = tracer.cell_numbers[: max(1, high - low)].astype(dtype, copy=False)
    return _strided(cells, view, -low, type(x)), cells, 1 - low


def _strided(cells: np.ndarray, view: View, offset: int, cls: type) -> Any:
    if cls is TracedTensor:
        return torch.from_numpy(cells).as_strided(view.shape, view.strides, offset)
    strides = [stride * cells.itemsize for stride in view.strides]
    return np.ndarray(view.shape, cells.dtype, cells, offset * cells.itemsize, strides)


def _ones(leaf: Any) -> Any:
    if isinstance(leaf, Lanes):
        return leaf.kind(1)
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


def _signature(tree: Any) -> object:
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind, *[_signature(item) for item in tree]
    if isinstance(tree, Proxy):
        view = tree.region
        return kind, view.shape, view.strides, view.storage.dtype, tree.device
    if kind is dict:
        return tuple([(key, _signature(item)) for key, item in tree.items()])
    if kind is int or kind is str:
        return tree
    if kind is Lanes:
        return kind, tree.kind
    if kind is slice:
        return kind, _signature((tree.start, tree.stop, tree.step))
    if isinstance(tree, Tensor):
        return tree.dtype, _signature(as_numpy(tree))
    if isinstance(tree, np.ndarray):  # Only whole numbers can say where or how much.
        return kind, tree.shape, tree.dtype, tree.dtype.kind == "f" or tree.tobytes()
    return kind, repr(tree)
