"""The cost volume of FlowNet and PWC-Net."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array

from loopgrad.ops.pieces.by_images import bilinear_by_images
from loopgrad.ops.pieces.checks import check_entries, check_shape, check_spatial, per_axis
from loopgrad.ops.pieces.dtypes import promote, widen
from loopgrad.ops.pieces.shifts import match_windows
from loopgrad.ops.pieces.window import Window


def correlation(
    a: Array, b: Array, max_displacement: int | Sequence[int], step: int | Sequence[int] = 1
) -> Array:
    """The kernel of `loopgrad.correlation`."""
    return _correlate(a, b, check_correlation(a, b, max_displacement, step))


def check_correlation(a: Array, b: Array, max_displacement: Any, step: Any) -> Window:
    check_spatial("a", a)
    check_shape("b", b, a.shape, f"`a` has shape {a.shape}")
    if a.shape[1] == 0:
        raise ValueError(f"`a` has shape {a.shape}, so no channels to average. Pass at least one.")
    rank = a.ndim - 2
    reach = per_axis("max_displacement", max_displacement, rank, least=0)
    steps = per_axis("step", step, rank)
    if any(far % each for far, each in zip(reach, steps, strict=True)):
        raise ValueError(
            f"`max_displacement` is {max_displacement}, which `step` {step} does not divide. "
            "Make it a multiple of the step."
        )
    kernel = tuple(2 * far // each + 1 for far, each in zip(reach, steps, strict=True))
    check_entries(kernel)
    return Window(a.shape[2:], kernel, (1,) * rank, steps, reach)


@functools.partial(jax.jit, static_argnums=2)
def _correlate(a: Array, b: Array, window: Window) -> Array:
    a, b = promote(a=a, b=b)
    work = (2 * a.shape[1] + window.taps) * math.prod(window.sizes)
    return bilinear_by_images(_Match(window), a, b, work=work)


@dataclass(frozen=True)
class _Match:
    window: Window

    def __call__(self, a: Array, b: Array) -> Array:
        sums = match_windows(self.window, widen(b)[:, None], widen(a)[:, None])[:, 0]
        return (sums * (1 / a.shape[1])).astype(a.dtype)
