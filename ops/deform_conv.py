"""Deformable convolution (Dai et al. 2017), with the modulation of Zhu et al. 2019."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from loopgrad.ops.pieces.blocking import CARD_STEP_BYTES
from loopgrad.ops.pieces.checks import check_divides, check_rank, check_shape, like_torch
from loopgrad.ops.pieces.dtypes import accumulator, add_bias, check_real, promote, widen
from loopgrad.ops.pieces.fusion import fence
from loopgrad.ops.pieces.images import reshape_images
from loopgrad.ops.pieces.interpolation import LINEAR, interpolate, with_zeros_around
from loopgrad.ops.pieces.permute import transposed
from loopgrad.ops.pieces.window import Window


def deform_conv2d(
    input: Array,
    offset: Array,
    weight: Array,
    stride: int | Sequence[int],
    padding: int | Sequence[int],
    dilation: int | Sequence[int],
    bias: Array | None = None,
    mask: Array | None = None,
) -> Array:
    """The kernel of `loopgrad.deform_conv2d`."""
    window = check_deform_conv2d(input, offset, weight, stride, padding, dilation, bias, mask)
    return _convolve(input, offset, weight, bias, mask, window)


@like_torch
def check_deform_conv2d(
    input: Array,
    offset: Array,
    weight: Array,
    stride: Any,
    padding: Any,
    dilation: Any,
    bias: Array | None,
    mask: Array | None,
) -> Window:
    check_rank("input", input, "batch", "channels", "height", "width")
    check_rank("offset", offset, "batch", "2 * offset groups * taps", "out height", "out width")
    check_rank("weight", weight, "out channels", "in channels / groups", "height", "width")
    batch, channels, *sizes = input.shape
    window = Window.of(tuple(sizes), weight.shape[2:], stride, dilation, padding)
    if 0 in (channels, weight.shape[1]) or channels % weight.shape[1] != 0:
        raise ValueError(
            f"`weight` has shape {weight.shape}, but `input` has {channels} channels. Make the "
            "weight's second axis the channels, or the channels of one group."
        )
    groups = channels // weight.shape[1]
    check_divides(f"a convolution in {groups} groups", groups, "weight", weight.shape[0])
    check_shape("bias", bias, weight.shape[:1], f"`weight` has shape {weight.shape}")
    moved = max(1, offset.shape[1] // (2 * window.taps))
    reason = f"the result is {window.positions} for a kernel of {window.kernel}"
    check_shape("offset", offset, (batch, 2 * moved * window.taps, *window.positions), reason)
    check_shape("mask", mask, (batch, moved * window.taps, *window.positions), reason)
    check_divides(f"an `offset` in {moved} groups", moved, "input", channels)
    check_real(input=input, offset=offset, weight=weight, bias=bias, mask=mask)
    return window


@functools.partial(jax.jit, static_argnums=5)
def _convolve(
    x: Array, offset: Array, weight: Array, bias: Array | None, mask: Array | None, window: Window
) -> Array:
    """The positions go in steps, and backward samples each step again.

    On a CPU a step's columns are no larger than the input. A GPU takes as few steps as fit.
    """
    x, offset, weight, bias, mask = promote(
        input=x, offset=offset, weight=weight, bias=bias, mask=mask
    )
    size = math.prod((*x.shape[:2], *window.positions, window.taps)) * accumulator(x.dtype).itemsize
    few = -(-size // CARD_STEP_BYTES) if isinstance(size, int) else window.taps
    cpu, card = (
        functools.partial(_in_steps, window, steps) for steps in (window.taps, max(1, few))
    )
    # Without the checkpoint, backward would be handed what either branch saves.
    either = jax.checkpoint(
        functools.partial(lax.platform_dependent, cpu=cpu, default=card), prevent_cse=False
    )
    return add_bias(either(x, offset, weight, mask), bias).astype(x.dtype)


def _in_steps(
    window: Window, steps: int, x: Array, offset: Array, weight: Array, mask: Array | None
) -> Array:
    """`moved` counts the groups of channels that share their offsets."""
    channels, points, taps = x.shape[1], math.prod(window.positions), window.taps
    groups, moved = channels // weight.shape[1], offset.shape[1] // (2 * taps)
    length = -(-points // steps)
    padded = with_zeros_around(widen(x), LINEAR)
    planes = reshape_images(padded, moved, channels // moved, math.prod(padded.shape[2:]))
    rows = reshape_images(transposed(planes), moved, *padded.shape[2:], channels // moved)
    matrices = widen(weight).reshape(groups, len(weight) // groups, weight.shape[1], taps)
    matrices = fence(matrices.transpose(0, 3, 2, 1))

    def by_step(array: Array, filler: float) -> Array:
        """(batch, moved, taps, points) to (steps, batch, moved, length * taps)."""
        whole = jnp.pad(
            array, [(0, 0)] * 3 + [(0, length * steps - points)], constant_values=filler
        )
        parts = reshape_images(whole.swapaxes(2, 3), moved, steps, length * taps)
        return fence(jnp.moveaxis(parts, 2, 0))

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(some: tuple[list[Array], Array | None]) -> Array:
        sampled = interpolate(rows, some[0], LINEAR, some[1])
        by_tap = reshape_images(sampled, moved, length, taps, channels // moved)
        columns = reshape_images(jnp.moveaxis(by_tap, 1, 3), length, taps, groups, weight.shape[1])
        # An einsum would swap the operands, and transpose the columns.
        return lax.dot_general(columns, matrices, (((2, 4), (1, 2)), ((3,), (0,))))

    shifts = reshape_images(widen(offset), moved, taps, 2, points)
    corners = np.indices(window.positions).reshape(2, points).T * window.stride
    places = (window.offsets()[:, None] + corners).astype(shifts.dtype)
    # Just outside reads the same zeros as far outside, where infinity would have no fraction.
    # The points that fill the last step lie there too.
    coordinates = [
        by_step(jnp.clip(shifts[:, :, :, i] + places[None, None, ..., i], -3, size + 2), -3)
        for i, size in enumerate(x.shape[2:])
    ]
    scales = None if mask is None else by_step(reshape_images(widen(mask), moved, taps, points), 0)
    results = lax.map(step, (coordinates, scales))  # (steps, groups, batch, length, out)
    by_point = reshape_images(results.transpose(2, 0, 3, 1, 4), steps * length, len(weight))
    return reshape_images(transposed(by_point[:, :points]), len(weight), *window.positions)
