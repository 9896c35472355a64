"""The rows of the sampling ops, and the usual ways to write those in torch."""

import itertools
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from loopgrad import functional, sampling
from loopgrad.bench.op_workloads import beside, flops, off_kinks
from loopgrad.bench.workload import Workload, normal

_LEVELS = (48, 48), (24, 24), (12, 12), (6, 6)


def splat_by_scatter_add(x: Tensor, flow: Tensor) -> Tensor:
    h, w = x.shape[2:]
    rows = torch.arange(h, device=x.device)[:, None] + flow[:, 1:]
    cols = torch.arange(w, device=x.device) + flow[:, :1]
    out = torch.zeros_like(x).flatten(2)
    for down, right in itertools.product((0, 1), repeat=2):
        i, j = rows.detach().floor() + down, cols.detach().floor() + right
        share = (1 - (rows - i).abs()) * (1 - (cols - j).abs())
        inside = (i >= 0) & (i < h) & (j >= 0) & (j < w)
        index = torch.where(inside, i * w + j, 0).long().flatten(2).expand_as(out)
        out = out.scatter_add(2, index, (x * (share * inside)).flatten(2))
    return out.view_as(x)


def lookup_by_volume(a: Tensor, b: Tensor, coordinates: Tensor, radius: int) -> Tensor:
    (batch, channels, *sizes), (h, w) = a.shape, b.shape[2:]
    volume = torch.bmm(a.flatten(2).mT / channels, b.flatten(2)).view(-1, 1, h, w)
    steps = torch.arange(-radius, radius + 1, device=a.device)
    window = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1)
    places = coordinates.movedim(1, -1).reshape(-1, 1, 1, 2) + window
    grid = places * coordinates.new_tensor([2 / (w - 1), 2 / (h - 1)]) - 1
    return F.grid_sample(volume, grid, align_corners=True).view(batch, *sizes, -1).movedim(-1, 1)


def neighborhood_by_windows(q: Tensor, k: Tensor, v: Tensor, size: int) -> Tensor:
    rows, cols = (
        (torch.arange(n, device=q.device) - size // 2).clamp(0, n - size)[:, None]
        + torch.arange(size, device=q.device)
        for n in q.shape[1:3]
    )
    keys, values = (x[:, rows[:, None, :, None], cols[:, None]].flatten(3, 4) for x in (k, v))
    scores = (q[:, :, :, None] * keys).sum(-1, keepdim=True) * q.shape[-1] ** -0.5
    return (scores.softmax(3) * values).sum(3)


def _splat_inputs() -> list[Tensor]:
    return [torch.randn(4, 32, 128, 128), off_kinks(4, 2, 128, 128, spread=3)]


def _lookup_inputs() -> list[Tensor]:
    here = torch.stack(torch.meshgrid(torch.arange(96), torch.arange(64), indexing="xy"))
    return [*normal(*[(1, 128, 64, 96)] * 2)(), here + off_kinks(1, 2, 64, 96, spread=3)]


def _deformable_inputs() -> list[Tensor]:
    """An encoder's, in which each pixel of each level is a query. It looks all over the image."""
    sizes = torch.tensor(_LEVELS).flip(1)[:, None]
    places = sizes // 2 + off_kinks(2, 3060, 8, 4, 4, 2, spread=sizes / 5)
    return [torch.randn(2, 3060, 8, 32), (places + 0.5) / sizes, torch.rand(2, 3060, 8, 4, 4)]


def _deformable(value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    return sampling.deformable_attention(value, _LEVELS, locations, weights)


SAMPLING = [
    Workload("splat", _splat_inputs, beside(sampling.splat, splat_by_scatter_add), 2),
    Workload(
        "correlation_lookup",
        _lookup_inputs,
        beside(sampling.correlation_lookup, lookup_by_volume, radius=4),
        batched=3,
        flops=flops(128, 64, 96, 100),
    ),
    Workload(
        "correlation_groups",
        normal(*[(2, 320, 64, 128)] * 2),
        beside(partial(functional.correlation, max_displacement=(0, (-47, 0)), groups=40)),
        batched=2,
        flops=flops(2, 320, 64, 128, 48),
    ),
    Workload(
        "deformable_attention",
        _deformable_inputs,
        beside(_deformable),
        batched=3,
        flops=flops(2, 3060, 8, 64, 32),
    ),
    Workload(
        "neighborhood_attention",
        normal(*[(2, 56, 56, 2, 32)] * 3),
        beside(sampling.neighborhood_attention, neighborhood_by_windows, size=7),
        batched=3,
        flops=2 * flops(2, 56, 56, 2, 32, 49),
    ),
]
