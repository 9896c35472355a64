"""How a plain form compares with its kernel, from a call's sizes alone."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from loopgrad.interop.bridge.op import is_transformed
from loopgrad.ops.fused import runtime

# By op, about how many values its plain form holds that its kernel does not.
_HELD: dict[str, Callable[[Any], float]] = {
    "kde": lambda a: 4 * a.samples.numel() * a.points.numel(),
    "table_conv": lambda a: math.prod(a.x.shape[:2]) * a.taps._pixels.size,
    "table_max_pool": lambda a: math.prod(a.x.shape[:2]) * a.taps._pixels.size,
    "remap": lambda a: math.prod((*a.x.shape[:2], *getattr(a.index, "shape", ()))),
    "locally_connected": lambda a: 2 * a.x.numel() * math.prod(a.weight.shape[2 - a.x.ndim :]),
    "deform_conv2d": lambda a: 6 * a.input.numel() * math.prod(a.weight.shape[2:]),
    "deformable_attention": lambda a: 2 * a.weights.numel() * math.prod(a.value.shape[-1:]),
    "neighborhood_attention": lambda a: 3 * a.k.numel() * _taps(a.size, a.q.ndim - 3),
}

# Left to XLA's gathers and scatters, these take up to twenty times as long as their plain forms.
_NEED_NATIVE_LOOPS = frozenset((
    "local_conv", "correlation", "deform_conv2d", "grid_sample", "splat", "correlation_lookup",
    "deformable_attention", "neighborhood_attention",
))  # fmt: skip

# On fewer values than this, a drop-in's kernel cannot repay the bridge. `pad` goes by its mode.
_FEWEST_VALUES = {
    **dict.fromkeys(("unfold", "fold", "circular"), 1 << 16),
    **dict.fromkeys(("pixel_shuffle", "pixel_unshuffle"), 1 << 17),
    **dict.fromkeys(("reflect", "replicate"), 1 << 20),
}
# Torch does these at the speed of memory, until its allocator takes fresh pages for each result.
_PURE_COPIES, _MOST_BYTES_IN_HEAP = ("channel_shuffle", "constant"), 32 << 20
# Of the result of a 2-D `grid_sample`
_FEWEST_SAMPLES = {"bilinear": 1 << 18, "bicubic": 1 << 14}


def held_values(op: str, arguments: dict[str, Any]) -> float:
    """The arguments are not checked yet, so a rule may not fail on any shape."""
    return _HELD[op](SimpleNamespace(**arguments)) if op in _HELD else 0


def _taps(size: Any, rank: int) -> float:
    sizes = size if isinstance(size, tuple) else (size,) * rank
    return math.prod(n for n in sizes if isinstance(n, int))


def is_quicker(op: str, arguments: dict[str, Any]) -> bool:
    """Whether the plain form wins, as measured on a CPU."""
    x = next(iter(arguments.values()))
    if not x.is_cpu:
        return False
    if op in _NEED_NATIVE_LOOPS and (x.is_complex() or not runtime.is_supported()):
        return True
    if "input" not in arguments:
        return False
    kind = str(arguments.get("mode", op))
    if op == "grid_sample":
        if x.ndim != 4 or is_transformed():
            return False
        # Our sampler gains by moving a pixel's channels together.
        is_small = x.shape[1] * arguments["grid"].numel() < 2 * _FEWEST_SAMPLES.get(kind, math.inf)
        return is_small or (kind == "bilinear" and x.shape[1] == 1)
    if kind in _PURE_COPIES:
        return x.numel() * x.itemsize <= _MOST_BYTES_IN_HEAP
    return x.numel() < _FEWEST_VALUES.get(kind, 0)
