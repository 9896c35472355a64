"""The plain torch forms that the ops are measured against."""

import math
from typing import Any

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


def expand_by_gather(x: Tensor, patches: Tensor) -> Tensor:
    h, kh, w, kw = patches.shape
    index = patches.flatten().expand(*x.shape[:2], -1)
    return x.flatten(2).gather(2, index).view(*x.shape[:2], h * kh, w * kw)


def table_conv_by_conv2d(x: Tensor, weight: Tensor, patches: Tensor) -> Tensor:
    return F.conv2d(expand_by_gather(x, patches), weight, stride=weight.shape[2:])


def table_conv_by_matmul(x: Tensor, weight: Tensor, planes: Tensor) -> Tensor:
    """`planes` is `pixel_index` as (kernel height, kernel width, height, width)."""
    batch, (h, w) = len(x), planes.shape[2:]
    index = planes.flatten().expand(*x.shape[:2], -1)
    columns = x.flatten(2).gather(2, index).view(batch, -1, h * w)
    return torch.bmm(weight.flatten(1).expand(batch, -1, -1), columns).view(batch, -1, h, w)


def local_conv_by_unfold(x: Tensor, kernels: Tensor) -> Tensor:
    size = kernels.shape[-1]
    windows = F.unfold(x, size, padding=size // 2).unflatten(1, (x.shape[1], -1))
    return (windows * kernels.flatten(2).mT.unsqueeze(1)).sum(2).view_as(x)


def local_conv_by_shifts(x: Tensor, kernels: Tensor) -> Tensor:
    size, (h, w) = kernels.shape[-1], x.shape[2:]
    padded = F.pad(x, [size // 2] * 4)
    weights = kernels.flatten(2).mT.contiguous().unflatten(2, (h, w)).split(1, dim=1)
    total = padded[..., :h, :w] * weights[0]
    for tap in range(1, size * size):
        p, q = divmod(tap, size)
        total = total + padded[..., p : p + h, q : q + w] * weights[tap]
    return total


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
