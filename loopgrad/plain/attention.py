"""Attention to a few places. Unlike the kernels, these hold every sample."""

import math
from typing import Any

import torch
from torch import Tensor

from loopgrad.ops.deformable_attention import check_deformable_attention
from loopgrad.ops.neighborhood_attention import check_neighborhood_attention, neighbours
from loopgrad.plain.arguments import cast, checked, constant, promoted, take
from loopgrad.plain.grid_sample import grid_sample


def deformable_attention(value: Tensor, shapes: Any, locations: Tensor, weights: Tensor) -> Tensor:
    levels = checked(check_deformable_attention, value, shapes, locations, weights)
    dtype, (value, locations, weights) = promoted(value=value, locations=locations, weights=weights)
    (batch, _, heads, channels), queries = value.shape, weights.shape[1]
    grids = 2 * torch.where(locations > -1, locations.clamp(max=2), -1) - 1
    grids, weights = (x.transpose(1, 2).flatten(0, 1) for x in (grids, weights))
    sums = []
    for i, part in enumerate(value.split([*map(math.prod, levels)], 1)):
        image = part.permute(0, 2, 3, 1).reshape(batch * heads, channels, *levels[i])
        samples = grid_sample(image, grids[:, :, i], "bilinear", "zeros", False)
        sums.append((samples * weights[:, None, :, i]).sum(3))
    y = torch.stack(sums).sum(0).reshape(batch, heads * channels, queries)
    return cast(y.transpose(1, 2), dtype)


def neighborhood_attention(q: Tensor, k: Tensor, v: Tensor, size: Any, dilation: Any) -> Tensor:
    axes = checked(check_neighborhood_attention, q, k, v, size, dilation)
    dtype, (q, k, v) = promoted(q=q, k=k, v=v)
    (firsts, offsets), lengths = neighbours(axes), [axis.length for axis in axes]
    index = (constant(firsts, q)[:, None] + constant(offsets, q)).flatten()

    def by_head(x: Tensor) -> Tensor:
        x = x.reshape(x.shape[0], *lengths, *x.shape[-2:])
        return x.flatten(1, len(axes)).transpose(1, 2).contiguous()

    def windows(x: Tensor) -> Tensor:
        read = take(by_head(x), 2, index)
        return read.reshape(*read.shape[:2], len(firsts), len(offsets), x.shape[-1])

    scale = checked(lambda x: x.shape[-1] ** -0.5, q)
    scores = (by_head(q) * scale)[:, :, :, None] @ windows(k).transpose(3, 4)
    y = (scores.softmax(4) @ windows(v))[:, :, :, 0].transpose(1, 2)
    return cast(y.reshape(v.shape), dtype)
