"""Read images between their pixels, as `ops/pieces/interpolation.py` does.

Torch's `grid_sample` would scale each coordinate and scale it back. Its rounding then picks the
slope at a whole pixel, which is where offsets and flows start out.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from loopgrad.ops.pieces.interpolation import Interpolation
from loopgrad.plain.arguments import take

Taps = list[tuple[Tensor, Tensor]]  # each tap's row in `rows_of(images)`, and its weight


def with_zeros_around(x: Tensor, how: Interpolation) -> Tensor:
    """(batch, channels, *sizes), with the border that `interpolate` needs."""
    return F.pad(x, [how.width] * 2 * (x.ndim - 2))


def rows_of(images: Tensor) -> Tensor:
    """(batch, channels, *sizes) as (batch * pixels, channels)."""
    return images.flatten(2).transpose(1, 2).flatten(0, 1).contiguous()


def near(coordinate: Tensor, size: int, width: int) -> Tensor:
    """Move a point that is far outside, or NaN, to just outside. There it has a fraction."""
    reach = width // 2 + 1
    return torch.where(coordinate > -reach, coordinate.clamp(max=size + reach - 1), -reach)


def boxes_at(
    sizes: Sequence[int], coordinates: Sequence[Tensor], widths: Sequence[int]
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The flat pixels of a box around each point, whether each is inside, and the fractions.

    The images have no border, and the coordinates are (batch, points).
    """
    index = torch.zeros_like(coordinates[0], dtype=torch.int64)[..., None]
    inside, fractions = index == 0, []
    for size, coordinate, width in zip(sizes, coordinates, widths, strict=True):
        below, steps = coordinate.detach().floor(), torch.arange(width, device=index.device)
        pixels = below.long()[..., None, None] + (steps - (width - 1) // 2)
        index = (index[..., None] * size + pixels.clamp(min=0).clamp(max=size - 1)).flatten(2)
        inside = (inside[..., None] & (pixels >= 0) & (pixels < size)).flatten(2)
        fractions.append(coordinate - below)
    return index, inside, fractions


def taps_at(sizes: Sequence[int], coordinates: Sequence[Tensor], how: Interpolation) -> Taps:
    """For coordinates (batch, points), in images whose `sizes` count their borders."""
    width, like = how.width, coordinates[0]
    first = torch.arange(like.shape[0], device=like.device)[:, None]
    shares: list[Sequence[Tensor]] = []
    for size, coordinate in zip(sizes, coordinates, strict=True):
        below = coordinate.detach().floor()
        start = below + (width - (width - 1) // 2)
        first = first * size + torch.where(start > 0, start, 0).clamp(max=size - width).long()
        shares.append(how.weights(coordinate - below))
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    steps = itertools.product(*([i * stride for i in range(width)] for stride in strides))
    return [
        ((first + sum(step)).flatten(), functools.reduce(torch.mul, factors).reshape(-1, 1))
        for step, factors in zip(steps, itertools.product(*shares), strict=True)
    ]


def interpolate(images: Tensor, coordinates: Sequence[Tensor], how: Interpolation) -> Tensor:
    """Read (batch, channels, *sizes) at coordinates (batch, points): (batch, points, channels)."""
    rows, taps = rows_of(images), taps_at(images.shape[2:], coordinates, how)
    total = functools.reduce(torch.add, (take(rows, 0, i) * weight for i, weight in taps))
    return total.reshape(*coordinates[0].shape, images.shape[1])
