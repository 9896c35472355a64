"""The plain torch forms that the ops are measured against."""

import functools
import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from loopgrad.ops.taps import TapTable


def pixel_index(taps: TapTable, device: torch.device) -> Tensor:
    """The flat pixel that each tap reads: (height, width, kernel height, kernel width)."""
    return torch.tensor(taps.rows * taps.image_shape[1] + taps.cols, device=device).long()


def expand_by_index_select(x: Tensor, patches: Tensor) -> Tensor:
    """`patches` is `pixel_index` as (height, kernel height, width, kernel width)."""
    h, kh, w, kw = patches.shape
    return x.flatten(2).index_select(2, patches.flatten()).view(*x.shape[:2], h * kh, w * kw)


def read_by_gather(x: Tensor, index: Tensor) -> Tensor:
    """`x.flatten(2)[:, :, index]`, with a quicker backward."""
    flat = index.flatten().expand(*x.shape[:2], -1)
    return x.flatten(2).gather(2, flat).view(*x.shape[:2], *index.shape)


def expand_by_gather(x: Tensor, patches: Tensor) -> Tensor:
    return read_by_gather(x, patches.flatten(2).flatten(0, 1))


def table_conv_by_conv2d(x: Tensor, weight: Tensor, patches: Tensor) -> Tensor:
    return F.conv2d(expand_by_gather(x, patches), weight, stride=weight.shape[2:])


def _filter_columns(columns: Tensor, weight: Tensor) -> Tensor:
    """`columns` is (batch, channels, *taps, height, width)."""
    batch, (h, w) = len(columns), columns.shape[-2:]
    matrices = weight.flatten(1).expand(batch, -1, -1)
    return torch.bmm(matrices, columns.view(batch, -1, h * w)).view(batch, -1, h, w)


def blended_conv_by_gathers(x: Tensor, weight: Tensor, index: Tensor, shares: Tensor) -> Tensor:
    terms = [read_by_gather(x, i) * share for i, share in zip(index, shares, strict=True)]
    return _filter_columns(functools.reduce(torch.add, terms), weight)


def tap_grid(taps: TapTable, device: torch.device) -> Tensor:
    """Where bilinear taps lie in the image with its first column repeated at its end."""
    (h, w), cols = taps.image_shape, taps.cols[..., :1] + np.array([0, 1, 0, 1])
    places = np.stack([(taps.weights * v).sum(-1) for v in (cols / w, taps.rows / (h - 1))], -1)
    return torch.tensor(2 * places - 1, device=device).float().permute(2, 3, 0, 1, 4).contiguous()


def blended_conv_by_grid_sample(x: Tensor, weight: Tensor, grid: Tensor) -> Tensor:
    wrapped, points = torch.cat([x, x[..., :1]], -1), grid.flatten(0, 2).expand(len(x), -1, -1, -1)
    columns = F.grid_sample(wrapped, points, align_corners=True)
    return _filter_columns(columns.unflatten(2, grid.shape[:3]), weight)


def remap_by_gathers(x: Tensor, weights: Tensor, index: Tensor) -> Tensor:
    taps = zip(index.unbind(-1), weights.movedim(-1, 0).contiguous(), strict=True)
    return functools.reduce(torch.add, [read_by_gather(x, i) * w for i, w in taps])


def remap_by_embedding_bag(x: Tensor, weights: Tensor, index: Tensor) -> Tensor:
    rows, shares = x.flatten(2).flatten(0, 1).T.contiguous(), weights.flatten(0, -2)
    sums = F.embedding_bag(index.flatten(0, -2), rows, mode="sum", per_sample_weights=shares)
    return sums.T.contiguous().view(*x.shape[:2], *index.shape[:-1])


def local_conv_by_unfold(x: Tensor, kernels: Tensor, groups: int) -> Tensor:
    size = kernels.shape[-1]
    windows = F.unfold(x, size, padding=size // 2).unflatten(1, (groups, -1, size * size))
    return (windows * kernels.view(len(x), groups, 1, -1, size * size).mT).sum(3).view_as(x)


def unshared_by_unfold(x: Tensor, weight: Tensor) -> Tensor:
    return _by_position(F.unfold(x, weight.shape[-2:]).permute(2, 1, 0).contiguous(), weight)


@torch.compiler.disable  # Compiled by torch 2.13, its backward corrupts the heap.
def unshared_by_views(x: Tensor, weight: Tensor) -> Tensor:
    pixels = x.permute(2, 3, 1, 0).contiguous()
    windows = pixels.unfold(0, weight.shape[-2], 1).unfold(1, weight.shape[-1], 1)
    return _by_position(windows.movedim(3, -1).flatten(2, 4).flatten(0, 1), weight)


def _by_position(columns: Tensor, weight: Tensor) -> Tensor:
    y = torch.bmm(weight.flatten(3).flatten(0, 1), columns)
    return y.permute(2, 1, 0).contiguous().unflatten(2, weight.shape[:2])


def correlation_by_unfold(a: Tensor, b: Tensor, max_displacement: int) -> Tensor:
    columns = F.unfold(b, 2 * max_displacement + 1, padding=max_displacement)
    return (a.unsqueeze(2) * columns.view(*b.shape[:2], -1, *b.shape[2:])).mean(1)


def deform_by_grid_sample(x: Tensor, offset: Tensor, mask: Tensor, weight: Tensor) -> Tensor:
    """With the padding that keeps the size."""
    (batch, _, h, w), size = x.shape, weight.shape[-1]
    taps, rows, cols = (torch.arange(n, device=x.device) for n in (size * size, h, w))
    down = offset[:, ::2] + (taps // size - size // 2)[:, None, None] + rows[:, None]
    right = offset[:, 1::2] + (taps % size - size // 2)[:, None, None] + cols
    grid = torch.stack([right * (2 / (w - 1)) - 1, down * (2 / (h - 1)) - 1], -1)
    columns = F.grid_sample(x, grid.view(batch, -1, w, 2), align_corners=True)
    return _filter_columns(columns.unflatten(2, (-1, h)) * mask.unsqueeze(1), weight)


@functools.cache
def _tiles_along(length: int, size: int, overlap: int, device: torch.device) -> list[Tensor]:
    """The pixels of each tile along an axis, and their weights in the blend."""
    starts = torch.arange(0, length - overlap, size - overlap).clamp(max=length - size)
    within = torch.arange(size)
    index = starts[:, None] + within
    ramps = (within.minimum(within.flip(0)).clamp(max=overlap) + 1.0).expand_as(index)
    totals = torch.zeros(length).index_add(0, index.flatten(), ramps.flatten())
    return [index.to(device), (ramps / totals[index]).to(device)]


@functools.cache
def _flat_tiles(shape: tuple[int, ...], size: int, overlap: int, device: torch.device) -> Any:
    """As `_tiles_along`, for (channels, height, width): each (tiles, channels, size, size)."""
    channels, h, w = shape
    (rows, down), (cols, across) = (_tiles_along(n, size, overlap, device) for n in (h, w))
    pixels = (rows[:, None, None, :, None] * w + cols[:, None, None]).flatten(0, 1)
    weights = (down[:, None, None, :, None] * across[:, None, None]).flatten(0, 1)
    return pixels + h * w * torch.arange(channels, device=device)[:, None, None], weights


def split_by_gather(x: Tensor, size: int, overlap: int) -> Tensor:
    return read_by_gather(x.unsqueeze(1), _flat(tuple(x.shape[1:]), size, overlap, x.device)[0])[
        :, 0
    ]


def merge_by_index_add(tiles: Tensor, shape: tuple[int, int], overlap: int) -> Tensor:
    (batch, _, channels, size, _), device = tiles.shape, tiles.device
    (rows, down), (cols, across) = (_along(n, size, overlap, device) for n in shape)
    grid = tiles.unflatten(1, (len(rows), -1)).permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)
    strips = tiles.new_zeros(batch, channels, shape[0], cols.numel())
    strips = strips.index_add_(2, rows.flatten(), grid * down.view(-1, 1)) * across.flatten()
    return tiles.new_zeros(batch, channels, *shape).index_add_(3, cols.flatten(), strips)


def merge_by_scatter_add(tiles: Tensor, shape: tuple[int, int], overlap: int) -> Tensor:
    batch, _, channels, size, _ = tiles.shape
    index, weights = _flat((channels, *shape), size, overlap, tiles.device)
    images = tiles.new_zeros(batch, channels * math.prod(shape))
    images.scatter_add_(1, index.flatten().expand(batch, -1), (tiles * weights).flatten(1))
    return images.view(batch, channels, *shape)


# The tables are built once, and `torch.compile` does not trace that.
_along, _flat = map(torch.compiler.disable, (_tiles_along, _flat_tiles))


def kde_by_broadcast(samples: Tensor, points: Tensor, bandwidth: float) -> Tensor:
    squares = (points.unsqueeze(1) - samples).square()
    return torch.exp(squares * (-0.5 / bandwidth**2)).mean(1) / (bandwidth * math.sqrt(math.tau))


class BareDouble(torch.autograd.Function):
    """The least that any op written in Python costs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return 2 * x

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Tensor:
        return 2 * cotangent
