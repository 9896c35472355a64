"""Decide whether `remap`'s index is built into its kernels, or passed to them on each call.

Built in, its backward is a gather, but each table compiles kernels of its own. An index is known
by its content, since neither identity nor torch's version counter sees every change.

An index that lies on the GPU is always passed, because to read it would be to wait for the GPU.
"""

import functools
import math
import sys
from typing import Any

import jax
import numpy as np

from loopgrad.dispatch import is_tensor
from loopgrad.ops.pieces.table_input import checked_indices, numeric_array
from loopgrad.ops.remap import FixedIndex

# After this many tables of one shape, the index is taken to change from call to call.
_MOST_PER_SHAPE = 8
_MOST_SHAPES = 64


def resolve(index: Any, x: Any, channels_last: bool) -> Any:
    """A `FixedIndex`, a checked copy of a changing index, or one without values as it is."""
    if is_tensor(x) and sys.modules["torch"].compiler.is_dynamo_compiling():
        return sys.modules["torch"].as_tensor(index, device=x.device)
    if not _has_values(index):
        return index.to(x.device) if is_tensor(index) and is_tensor(x) else index
    pixels = _pixels(x, slice(1, -1) if channels_last else slice(2, None))
    if not is_tensor(index):
        index = numeric_array("index", index)
    elif index.is_cuda and is_tensor(x) and x.is_cuda and _is_in_range(index, pixels):
        return index.to(x.device, copy=True)
    known = _known(tuple(index.shape), str(index.dtype), str(index.device), pixels)
    for copy, fixed in known:
        if index.equal(copy) if is_tensor(index) else np.array_equal(index, copy):
            return fixed
    name = f"index[{', '.join(['{}'] * index.ndim)}]"
    checked = checked_indices(name, numeric_array("index", index), pixels, "flat pixel")
    if len(known) >= _MOST_PER_SHAPE or checked.size == 0:
        return _beside(x, checked)
    fixed = FixedIndex.of(checked, pixels)
    known.append((index.detach().clone() if is_tensor(index) else index.copy(), fixed))
    return fixed


def _pixels(x: Any, axes: slice) -> int:
    if not is_tensor(x):
        return math.prod(map(int, x.shape[axes]))
    from loopgrad.interop.torch_internals import outside_jit_trace

    with outside_jit_trace():
        return math.prod(map(int, x.shape[axes]))


def _beside(x: Any, index: np.ndarray) -> Any:
    if not is_tensor(x):
        return index
    from loopgrad.interop.runtime.transfers import moved

    return moved(sys.modules["torch"].as_tensor(index, device="cpu"), x.device)


def _is_in_range(index: Any, pixels: int) -> bool:
    """Its bounds are read again only if torch has seen a change. After any other, NaN shows it."""
    from loopgrad.interop.torch_internals import version

    torch = sys.modules["torch"]
    if index.dtype not in (torch.int16, torch.int32, torch.int64) or not index.numel():
        return False
    now = None if index.is_inference() else version(index)
    read_at, least, greatest = _bounds().get(index, (None, 0, 0))
    if now is None or now != read_at:
        least, greatest = torch.stack(torch.aminmax(index)).tolist()
        _bounds()[index] = now, least, greatest
    return 0 <= least <= greatest < pixels


@functools.cache
def _bounds() -> Any:
    from torch.utils.weak import WeakTensorKeyDictionary

    return WeakTensorKeyDictionary()


@functools.lru_cache(_MOST_SHAPES)
def _known(*kind: Any) -> list[tuple[Any, FixedIndex]]:
    return []


def _has_values(index: Any) -> bool:
    if not is_tensor(index):
        return not isinstance(index, jax.core.Tracer)
    from loopgrad.interop.bridge.op import is_untraced

    return is_untraced(index)
