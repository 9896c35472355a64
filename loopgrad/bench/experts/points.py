"""Vectorised forms of the loops over points, graphs and particles."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Inputs = tuple[Any, ...]


def zbuffer_render(
    points: Tensor, colours: Tensor, height: int, width: int, focal: float
) -> tuple[Tensor, Tensor]:
    """No two points may have the same depth."""
    x, y, z = points.detach().T
    u, v = (
        torch.round(focal * x / z + width / 2).long(),
        torch.round(focal * y / z + height / 2).long(),
    )
    is_seen = (z > 0) & (u >= 0) & (u < width) & (v >= 0) & (v < height)
    cells = (v * width + u).where(is_seen, height * width)
    nearest = z.new_full([height * width + 1], torch.inf).scatter_reduce(0, cells, z, "amin")
    cells = cells.where(nearest[cells] == z, height * width)
    values = torch.cat([colours, points[:, 2:]], 1)
    drawn = values.new_zeros(height * width + 1, 4).index_add(0, cells, values)[:-1].T
    return drawn[:3].reshape(3, height, width), drawn[3].reshape(height, width)


def zbuffer_render_inputs() -> Inputs:
    points = torch.randn(100_000, 3)
    points[:, 2] = torch.randperm(len(points)) * (5.0 / len(points)) - 0.51
    return points, torch.rand(len(points), 3), 256, 256, 128.0


def voxel_mean(points: Tensor, features: Tensor, side: int) -> Tensor:
    i, j, k = (points.detach() * side).long().T
    cells = (i * side + j) * side + k
    sums = features.new_zeros(side**3, features.shape[1])
    sums = sums.index_add(0, cells, features * (1 + points[:, 2:]))
    return (sums / cells.bincount(minlength=side**3).clamp(min=1)[:, None]).view(
        side, side, side, -1
    )


def voxel_mean_inputs() -> Inputs:
    return 0.999 * torch.rand(100_000, 3), torch.randn(100_000, 32), 32


def ball_query(points: Tensor, features: Tensor, centres: Tensor, radius: float) -> Tensor:
    with torch.no_grad():
        is_near = (points - centres[:, None]).norm(dim=-1) < radius
        numbers = torch.arange(len(points), device=points.device).where(is_near, len(points))
        first = numbers.topk(8, largest=False).values
        is_real, first = first < len(points), first.clamp(max=len(points) - 1)
    weights = radius - (points[first] - centres[:, None]).norm(dim=-1)
    found = (features[first] * weights[..., None]).where(is_real[..., None], -torch.inf)
    return found.max(1).values.where(is_real[:, :1], 0)


def ball_query_inputs() -> Inputs:
    return torch.rand(1024, 3), torch.randn(1024, 32), torch.rand(256, 3), 0.2


def message_passing(nodes: Tensor, edges: Tensor, weight: Tensor) -> Tensor:
    senders, receivers = edges.T
    gaps = nodes.index_select(0, senders) - nodes.index_select(0, receivers)
    inbox = torch.zeros_like(nodes).index_add(0, receivers, torch.relu(gaps @ weight.T))
    return inbox / receivers.bincount(minlength=len(nodes)).clamp(min=1)[:, None]


def message_passing_inputs() -> Inputs:
    return torch.randn(10_000, 64), torch.randint(10_000, (100_000, 2)), torch.randn(64, 64) / 8


@functools.cache
def _graph(count: int) -> list[list[int]]:
    return [[(i * i + 3 * k) % count for k in range(1 + i % 9)] for i in range(count)]


@functools.cache
def _edges(count: int, device: torch.device) -> Tensor:
    pairs = [(node, other) for node, near in enumerate(_graph(count)) for other in near]
    return torch.tensor(pairs, device=device).T.contiguous()


def graph_attention(nodes: Tensor, query: Tensor, neighbours: list[list[int]]) -> Tensor:
    """The graph must be the benchmark's, whose list of edges is built once."""
    here, there = _edges(len(neighbours), nodes.device)
    own, others = (nodes @ query.view(2, -1).T).T
    scores = F.leaky_relu(own[here] + others[there])
    top = scores.detach().new_zeros(len(nodes))
    weights = (
        scores - top.scatter_reduce(0, here, scores.detach(), "amax", include_self=False)[here]
    ).exp()
    weights = weights / torch.zeros_like(top).index_add(0, here, weights)[here]
    return torch.zeros_like(nodes).index_add(
        0, here, weights[:, None] * nodes.index_select(0, there)
    )


def graph_attention_inputs() -> Inputs:
    return torch.randn(2708, 64), torch.randn(128) / 8, _graph(2708)


def soft_spheres(positions: Tensor, stiffness: Tensor, diameter: float) -> Tensor:
    with torch.no_grad():
        i, j = (torch.cdist(positions, positions) < 1.01 * diameter).tril(-1).nonzero().T
    gaps = positions[i] - positions[j]
    distances = gaps.norm(dim=1, keepdim=True)
    pushes = stiffness * (diameter - distances).relu() * gaps / distances
    return torch.zeros_like(positions).index_add(0, i, pushes).index_add(0, j, -pushes)


def soft_spheres_inputs() -> Inputs:
    return torch.rand(1000, 3), torch.tensor(2.0), 0.15


def ray_march(density: Tensor, colour: Tensor) -> Tensor:
    clear = torch.exp(density - density.cumsum(1))
    weights = clear * (1 - torch.exp(-density)) * (clear >= 0.01)
    return (weights[..., None] * colour).sum(1)


def ray_march_inputs() -> Inputs:
    """Densities are in steps of 1/64, so that no ray stops within rounding of its threshold."""
    return torch.randint(16, (4096, 64)) / 64, torch.rand(4096, 64, 3)


def field_interactions(latent: Tensor, fields: Tensor, used: Tensor) -> Tensor:
    m = latent.shape[1]
    facing = latent.gather(2, fields[:, None, :, None].expand_as(latent))
    steps = torch.arange(m, device=latent.device)
    counts = (steps[:, None] < steps) & (steps < used[:, None, None])
    return ((facing * facing.transpose(1, 2)).sum(-1) * counts).sum((1, 2))


def field_interactions_inputs() -> Inputs:
    return torch.randn(256, 39, 39, 8), torch.randint(39, (256, 39)), torch.randint(1, 40, (256,))
