"""Convolution with another kernel at every position, shared by a group of channels."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from loopgrad.ops.pieces.checks import (
    check_divides,
    check_shape,
    check_spatial,
    per_axis,
    whole_number,
)
from loopgrad.ops.pieces.dtypes import promote
from loopgrad.ops.pieces.images import reshape_images
from loopgrad.ops.pieces.permute import transposed
from loopgrad.ops.pieces.shifts import filter_windows
from loopgrad.ops.pieces.window import Window


def local_conv(
    x: Array,
    kernels: Array,
    stride: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Array:
    """The kernel of `loopgrad.local_conv`."""
    return _convolve(x, kernels, check_local_conv(x, kernels, stride, dilation, groups), groups)


def check_local_conv(x: Array, kernels: Array, stride: Any, dilation: Any, groups: int) -> Window:
    check_spatial("x", x)
    batch, channels, *sizes = x.shape
    rank, groups = len(sizes), whole_number("groups", groups)
    check_divides("`groups`", groups, "x", channels)
    if kernels.ndim - rank not in (2, 3):
        raise ValueError(
            f"`kernels` has shape {kernels.shape}, but `x` has {rank} spatial axes. Reshape it to "
            "(batch, positions, *kernel size), or (batch, groups, positions, *kernel size)."
        )
    kernel = kernels.shape[-rank:]
    if any(size % 2 != 1 for size in kernel):
        raise ValueError(
            f"`kernels` has kernel size {kernel}, which has no centre. "
            "Pad the kernels with zeros to an odd size."
        )
    dilation = per_axis("dilation", dilation, rank)
    padding = tuple(size // 2 * step for size, step in zip(kernel, dilation, strict=True))
    window = Window(tuple(sizes), kernel, per_axis("stride", stride, rank), dilation, padding)
    grouped = (groups,) if groups > 1 or kernels.ndim - rank == 3 else ()
    check_shape(
        "kernels",
        kernels,
        (batch, *grouped, math.prod(window.positions), *kernel),
        f"`x` has shape {x.shape}, `stride` is {window.stride} and `groups` is {groups}",
    )
    return window


@functools.partial(jax.jit, static_argnums=(2, 3))
def _convolve(x: Array, kernels: Array, window: Window, groups: int) -> Array:
    x, kernels = promote(x=x, kernels=kernels)
    channels = x.shape[1]
    by_tap = transposed(reshape_images(kernels, groups, math.prod(window.positions), window.taps))
    by_tap = reshape_images(by_tap, groups, window.taps, *window.positions)
    grouped = reshape_images(x, groups, channels // groups, *window.sizes)
    return reshape_images(filter_windows(window, grouped, by_tap), channels, *window.positions)
