"""The ops that read at places that come from data."""

import math
from typing import Any

import torch
from torch import Tensor

from loopgrad.interop.bridge.op import is_untraced
from loopgrad.ops.correlation_lookup import check_correlation_lookup
from loopgrad.ops.deform_conv import check_deform_conv2d
from loopgrad.ops.pieces.interpolation import LINEAR
from loopgrad.ops.splat import check_splat
from loopgrad.plain.arguments import add_bias, cast, checked, constant, promoted, take
from loopgrad.plain.interpolation import (
    boxes_at,
    interpolate,
    near,
    rows_of,
    taps_at,
    with_zeros_around,
)

# Of the volume of all pairs, this many values are made at once.
_MOST_PAIRS = 1 << 22


def splat(x: Tensor, flow: Tensor) -> Tensor:
    checked(check_splat, x, flow)
    dtype, (x, flow) = promoted(x=x, flow=flow)
    (batch, channels, *sizes), width = x.shape, LINEAR.width
    coordinates = []
    for axis, size in enumerate(sizes):
        pixels = torch.arange(size, device=x.device)[:, *(None,) * (len(sizes) - 1 - axis)]
        coordinates.append(near(flow[:, -1 - axis] + pixels, size, width).flatten(1))
    padded, values = [size + 2 * width for size in sizes], rows_of(x)
    rows = values.new_zeros(batch * math.prod(padded), channels)
    for index, weight in taps_at(padded, coordinates, LINEAR):
        rows = rows.scatter_add(0, index[:, None].expand_as(values), values * weight)
    inner = rows.reshape(batch, *padded, channels)[:, *(slice(width, -width),) * len(sizes)]
    return cast(inner.movedim(x.ndim - 1, 1), dtype)


def correlation_lookup(
    a: Tensor, b: Tensor, coordinates: Tensor, radius: Any, levels: int
) -> Tensor:
    widths = checked(check_correlation_lookup, a, b, coordinates, radius, levels)
    dtype, (a, b, coordinates) = promoted(a=a, b=b, coordinates=coordinates)
    found = [_around(a, b, coordinates, widths)]
    for level in range(1, levels):
        for axis in range(2, b.ndim):
            half = b.shape[axis] // 2
            b = b.narrow(axis, 0, 2 * half).unflatten(axis, (half, 2)).mean(axis + 1)
        found.append(_around(a, b, coordinates / 2**level, widths))
    return cast(torch.cat(found, 1), dtype)


def _around(a: Tensor, b: Tensor, coordinates: Tensor, widths: tuple[int, ...]) -> Tensor:
    sizes, places = b.shape[2:], coordinates.flatten(2)
    nearby = [near(places[:, -1 - i], sizes[i], width) for i, width in enumerate(widths)]
    index, inside, fractions = boxes_at(sizes, nearby, widths)
    left, right = a.flatten(2).transpose(1, 2) / a.shape[1], b.flatten(2)
    if is_untraced(a) and not (left.detach().sum() + right.detach().sum()).isfinite():
        # The backward of all pairs would carry a NaN to pixels that never met it.
        rows = take(rows_of(b), 0, _in_batch(index, right.shape[2])).reshape(*index.shape, -1)
        dots = (left[:, :, None] * torch.where(inside[..., None], rows, 0)).sum(3)
    elif is_untraced(a):
        step = max(1, _MOST_PAIRS // max(1, right[:, 0].numel()))
        pieces = zip(left.split(step, 1), index.split(step, 1), strict=True)
        dots = torch.cat([_picked(some @ right, at) for some, at in pieces], 1)
    else:
        dots = (left @ right).gather(2, index)
    volume = torch.where(inside, dots, 0 * left.sum(2, keepdim=True)).reshape(
        *dots.shape[:2], *widths
    )
    for axis, (fraction, width) in enumerate(zip(fractions, widths, strict=True), 2):
        share = fraction[..., *(None,) * len(widths)]
        low, high = (volume.narrow(axis, start, width - 1) for start in (0, 1))
        volume = low * (1 - share) + high * share
    y = volume.flatten(2).transpose(1, 2)
    return y.reshape(*y.shape[:2], *a.shape[2:])


def _in_batch(index: Tensor, pixels: int) -> Tensor:
    """Each image's flat pixels, as rows of the whole batch."""
    return (index + pixels * torch.arange(len(index), device=index.device)[:, None, None]).flatten()


def _picked(volume: Tensor, index: Tensor) -> Tensor:
    """`volume.gather(2, index)`, which would keep the volume for backward."""
    batch, points, pixels = volume.shape
    tops = torch.arange(batch * points, device=volume.device).reshape(batch, points, 1) * pixels
    return volume.flatten().index_select(0, (index + tops).flatten()).reshape(index.shape)


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: Any,
    padding: Any,
    dilation: Any,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    settings = stride, padding, dilation
    window = checked(check_deform_conv2d, input, offset, weight, *settings, bias, mask)
    dtype, (x, offset, weight, bias, mask) = promoted(
        input=input, offset=offset, weight=weight, bias=bias, mask=mask
    )
    (batch, channels, *sizes), positions, taps = x.shape, offset.shape[2:], window.taps
    groups, moved = channels // weight.shape[1], offset.shape[1] // (2 * taps)
    shifts = offset.reshape(batch * moved, taps, 2, *positions).permute(2, 0, 3, 4, 1)
    rows, columns = (
        torch.arange(n, dtype=x.dtype, device=x.device)[:, None] * step + constant(first, x)
        for n, step, first in zip(positions, window.stride, 1.0 * window.offsets().T, strict=True)
    )
    # Just outside reads the same zeros as far outside, where infinity would have no fraction.
    coordinates = [
        (shifts[i] + places).clamp(-3, size + 2).flatten(1)
        for i, (places, size) in enumerate(zip((rows[:, None], columns), sizes, strict=True))
    ]
    images = with_zeros_around(x.reshape(batch * moved, channels // moved, *sizes), LINEAR)
    points = math.prod(positions)
    read = interpolate(images, coordinates, LINEAR)
    read = read.reshape(batch, moved, points, taps, channels // moved)
    if mask is not None:
        read = read * mask.reshape(batch, moved, taps, points, 1).transpose(2, 3)
    by_group = read.permute(0, 2, 3, 1, 4).reshape(batch, points, taps, groups, weight.shape[1])
    matrices = weight.reshape(groups, weight.shape[0] // groups, weight.shape[1], taps)
    y = by_group.permute(0, 3, 1, 2, 4).flatten(3) @ matrices.permute(0, 3, 2, 1).flatten(1, 2)
    y = y.transpose(2, 3).reshape(batch, weight.shape[0], *positions)
    return cast(add_bias(y, bias), dtype)
