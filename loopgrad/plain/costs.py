"""How a plain form compares with its kernel, from a call's sizes alone."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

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

# By op, whether torch's own kernel wins on a CPU. `docs/performance.md` has the figures.
_QUICKER: dict[str, Callable[[Any], bool]] = {}


def held_values(op: str, arguments: dict[str, Any]) -> float:
    """The arguments are not checked yet, so a rule may not fail on any shape."""
    return _HELD[op](SimpleNamespace(**arguments)) if op in _HELD else 0


def _taps(size: Any, rank: int) -> float:
    sizes = size if isinstance(size, tuple) else (size,) * rank
    return math.prod(n for n in sizes if isinstance(n, int))


def is_quicker(op: str, arguments: dict[str, Any]) -> bool:
    return op in _QUICKER and _QUICKER[op](SimpleNamespace(**arguments))
