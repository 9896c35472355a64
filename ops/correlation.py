"""The cost volume of FlowNet and PWC-Net."""

import functools
from typing import Any

import jax
from jax import Array

from loopgrad.ops.pieces.checks import (
    check_divides,
    check_entries,
    check_shape,
    check_spatial,
    is_sequence,
    per_axis,
    whole_number,
)
from loopgrad.ops.pieces.dtypes import promote, widen
from loopgrad.ops.pieces.images import reshape_images
from loopgrad.ops.pieces.shifts import match_windows
from loopgrad.ops.pieces.window import Displacements, Window


def correlation(a: Array, b: Array, max_displacement: Any, step: Any, groups: int) -> Array:
    """The kernel of `loopgrad.correlation`."""
    return correlate(a, b, check_correlation(a, b, max_displacement, step, groups), groups)


def check_correlation(a: Array, b: Array, max_displacement: Any, step: Any, groups: int) -> Window:
    check_spatial("a", a)
    check_shape("b", b, a.shape, f"`a` has shape {a.shape}")
    if a.shape[1] == 0:
        raise ValueError(f"`a` has shape {a.shape}, so no channels to average. Pass at least one.")
    check_divides("`groups`", whole_number("groups", groups), "a", a.shape[1])
    rank = a.ndim - 2
    ranges, steps = _ranges(max_displacement, rank), per_axis("step", step, rank)
    axes = [*zip(ranges, steps, strict=True)]
    if any((high if low == -high else high - low) % each for (low, high), each in axes):
        raise ValueError(
            f"`max_displacement` is {max_displacement}, which `step` {step} does not divide. "
            "Make it a multiple of the step."
        )
    kernel = tuple((high - low) // each + 1 for (low, high), each in axes)
    check_entries(kernel)
    return Displacements(a.shape[2:], kernel, (1,) * rank, steps, tuple(-low for low, _ in ranges))


def _ranges(reach: Any, rank: int) -> list[tuple[int, int]]:
    """The least and the greatest displacement along each axis."""
    if not is_sequence(reach):
        far = whole_number("max_displacement", reach, 0)
        return [(-far, far)] * rank
    if len(reach) != rank:
        raise ValueError(
            f"`max_displacement` is {reach!r}, but there are {rank} spatial axes. "
            "Pass one int, or an int or a (low, high) pair for each axis."
        )
    return [_range(f"max_displacement[{i}]", each) for i, each in enumerate(reach)]


def _range(name: str, reach: Any) -> tuple[int, int]:
    if not is_sequence(reach):
        return -whole_number(name, reach, 0), reach
    ends = [whole_number(f"{name}[{i}]", end, None) for i, end in enumerate(reach)]
    if len(ends) != 2 or ends[0] > ends[1]:
        raise ValueError(f"`{name}` is {reach!r}. Pass a pair (low, high), with the lesser first.")
    return ends[0], ends[1]


@functools.partial(jax.jit, static_argnums=(2, 3))
def correlate(a: Array, b: Array, window: Window, groups: int) -> Array:
    """The mean product over each group's channels, of `a` with each tap of `b`."""
    a, b = promote(a=a, b=b)
    channels = a.shape[1] // groups
    a, b = (reshape_images(x, groups, channels, *window.sizes) for x in (a, b))
    means = match_windows(window, widen(b), widen(a), 1 / channels)
    return reshape_images(means, groups * window.taps, *window.sizes).astype(a.dtype)
