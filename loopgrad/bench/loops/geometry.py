"""Loops over points, graphs and particles."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def zbuffer_render(
    points: Tensor, colours: Tensor, height: int, width: int, focal: float
) -> tuple[Tensor, Tensor]:
    """Project coloured points to a picture and a depth map; the nearest point wins."""
    depth = points.new_full((height, width), float("inf"))
    picture = colours.new_zeros(3, height, width)
    for point, colour in zip(points, colours, strict=True):
        x, y, z = point
        if z <= 0:
            continue
        u = torch.round(focal * x / z + width / 2).long()
        v = torch.round(focal * y / z + height / 2).long()
        if u < 0 or u >= width or v < 0 or v >= height:
            continue
        if z < depth[v, u]:
            depth[v, u] = z
            picture[:, v, u] = colour
    depth[torch.isinf(depth)] = 0
    return picture, depth


def zbuffer_render_inputs(n: int) -> tuple[Any, ...]:
    count = 150 * n * n
    points = torch.randn(count, 3)
    points[:, 2] = torch.randperm(count) * (5.0 / count) - 0.51
    return points, torch.rand(count, 3), 8 * n, 10 * n, 5.0 * n


def voxel_mean(points: Tensor, features: Tensor, side: int) -> Tensor:
    """Average the features of the points in each cell of the unit cube."""
    sums = features.new_zeros(side, side, side, features.shape[1])
    counts = features.new_zeros(side, side, side, 1)
    for p in range(len(points)):
        i, j, k = (int(c * side) for c in points[p])
        sums[i, j, k] += features[p] * (1 + points[p, 2])
        counts[i, j, k] += 1
    return sums / counts.clamp(min=1)


def voxel_mean_inputs(n: int) -> tuple[Any, ...]:
    return 0.999 * torch.rand(150 * n * n, 3), torch.randn(150 * n * n, 8), 2 * n


def ball_query(points: Tensor, features: Tensor, centres: Tensor, radius: float) -> Tensor:
    """Max-pool the first eight points that lie near each centre, as PointNet++ does."""
    pooled = features.new_zeros(len(centres), features.shape[1])
    for c, centre in enumerate(centres):
        found = []
        for p in range(len(points)):
            distance = (points[p] - centre).norm()
            if distance < radius:
                found.append(features[p] * (radius - distance))
                if len(found) == 8:
                    break
        if found:
            pooled[c] = torch.stack(found).max(0).values
    return pooled


def ball_query_inputs(n: int) -> tuple[Any, ...]:
    return torch.rand(60 * n, 3), torch.randn(60 * n, 8), torch.rand(20 * n, 3), 0.25


def message_passing(nodes: Tensor, edges: Tensor, weight: Tensor) -> Tensor:
    """Send a message along each edge of a list, and average at the receivers."""
    inbox, degree = torch.zeros_like(nodes), [0] * len(nodes)
    for sender, receiver in edges.tolist():
        inbox[receiver] += torch.relu(weight @ (nodes[sender] - nodes[receiver]))
        degree[receiver] += 1
    for node in range(len(nodes)):
        if degree[node]:
            inbox[node] /= degree[node]
    return inbox


def message_passing_inputs(n: int) -> tuple[Any, ...]:
    count = 20 * n * n
    return torch.randn(count, 16), torch.randint(count, (8 * count, 2)), torch.randn(16, 16) / 4


def graph_attention(nodes: Tensor, query: Tensor, neighbours: list[list[int]]) -> Tensor:
    """Let each node of a fixed graph attend to its neighbours."""
    rows: list[Any] = []
    for node, near in enumerate(neighbours):
        scores = [F.leaky_relu(query @ torch.cat([nodes[node], nodes[other]])) for other in near]
        weights = torch.softmax(torch.stack(scores), 0)
        rows.append(sum(w * nodes[other] for w, other in zip(weights, near, strict=True)))
    return torch.stack(rows)


def graph_attention_inputs(n: int) -> tuple[Any, ...]:
    count = 20 * n * n
    neighbours = [[(i * i + 3 * k) % count for k in range(1 + i % 9)] for i in range(count)]
    return torch.randn(count, 16), torch.randn(32) / 4, neighbours


def soft_spheres(positions: Tensor, stiffness: Tensor, diameter: float) -> Tensor:
    """The force on each particle from those that overlap it."""
    forces = torch.zeros_like(positions)
    for i in range(len(positions)):
        for j in range(i):
            gap = positions[i] - positions[j]
            distance = torch.sqrt((gap**2).sum())
            if distance >= diameter:
                continue
            push = stiffness * (diameter - distance) * gap / distance
            forces[i] += push
            forces[j] -= push
    return forces


def soft_spheres_inputs(n: int) -> tuple[Any, ...]:
    return torch.rand(30 * n, 3), torch.tensor(2.0), 0.3


def ray_march(density: Tensor, colour: Tensor) -> Tensor:
    """Composite the samples of each ray front to back, until it is nearly opaque."""
    picture = colour.new_zeros(len(density), 3)
    for ray in range(len(density)):
        clear = density.new_ones(())
        for sample in range(density.shape[1]):
            alpha = 1 - torch.exp(-density[ray, sample])
            picture[ray] += clear * alpha * colour[ray, sample]
            clear = clear * (1 - alpha)
            if clear < 0.01:
                break
    return picture


def ray_march_inputs(n: int) -> tuple[Any, ...]:
    return torch.rand(16 * n * n, 24) / 2, torch.rand(16 * n * n, 24, 3)
