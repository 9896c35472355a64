"""Loops over parts of an image that the data chooses."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def roi_max_pool(settings: SimpleNamespace, fmap: Tensor, boxes: Tensor) -> Tensor:
    """Max-pool each box of a feature map to a fixed grid; empty bins give zero."""
    _, channels, height, width = fmap.size()
    pooled = fmap.new_zeros(boxes.size()[0], channels, settings.bins, settings.bins)
    for r, box in enumerate(boxes):
        img = int(box[0].item())
        x1, y1, x2, y2 = np.round(box[1:].cpu().numpy() * settings.scale).astype(int)
        step_y = float(max(y2 - y1 + 1, 1)) / settings.bins
        step_x = float(max(x2 - x1 + 1, 1)) / settings.bins
        for i in range(settings.bins):
            top = min(max(y1 + int(np.floor(i * step_y)), 0), height)
            bottom = min(max(y1 + int(np.ceil((i + 1) * step_y)), 0), height)
            for j in range(settings.bins):
                left = min(max(x1 + int(np.floor(j * step_x)), 0), width)
                right = min(max(x1 + int(np.ceil((j + 1) * step_x)), 0), width)
                if bottom <= top or right <= left:
                    pooled[r, :, i, j] = 0
                else:
                    cell = fmap[img][:, top:bottom, left:right]
                    pooled[r, :, i, j] = torch.max(torch.max(cell, 2)[0], 1)[0]
    return pooled


def roi_max_pool_inputs(n: int) -> tuple[Any, ...]:
    size, count = 8 * n, 6 * n
    fmap = torch.randperm(2 * 8 * size * size).float()
    fmap = (fmap / fmap.numel() - 0.5).view(2, 8, size, size)
    corner = torch.randint(-2 * size, 14 * size, (count, 2))
    extent = torch.randint(2 * size, 10 * size, (count, 2))
    img = torch.randint(2, (count, 1))
    boxes = torch.cat([img, corner, corner + extent], dim=1)
    return SimpleNamespace(bins=7, scale=1 / 16), fmap, boxes


def hough_vote(edges: Tensor, n_theta: int, threshold: float) -> Tensor:
    """Let every strong edge pixel vote its strength into a (rho, theta) table."""
    h, w = edges.shape
    diag = int(np.ceil(np.sqrt(h**2 + w**2)))
    thetas = np.deg2rad(np.linspace(-90, 90, n_theta, endpoint=False))
    cos_t, sin_t = np.cos(thetas), np.sin(thetas)
    votes = edges.new_zeros(2 * diag + 1, n_theta)
    for y in range(h):
        for x in range(w):
            if edges[y][x] > threshold:
                for t in range(len(thetas)):
                    rho = int(np.round(x * cos_t[t] + y * sin_t[t]))
                    votes[rho + diag][t] += edges[y][x]
    return votes / (h * w)


def hough_vote_inputs(n: int) -> tuple[Any, ...]:
    return torch.rand(10 * n, 12 * n), 16 * n, 0.75


def superpixel_mean(features: Tensor, segments: Tensor) -> Tensor:
    """Replace every pixel's features by the mean over its superpixel."""
    out = torch.zeros_like(features)
    for b in range(len(features)):
        for label in torch.unique(segments[b]):
            if label.item() == 255:
                continue
            inside = segments[b] == label
            centre = features[b][:, inside].mean(dim=1)
            out[b][:, inside] = centre.unsqueeze(1)
    return out


def superpixel_mean_inputs(n: int) -> tuple[Any, ...]:
    size = 16 * n
    coarse = torch.randint(12 * n, (2, size // 4, size // 2))
    segments = coarse.repeat_interleave(4, 1).repeat_interleave(2, 2)
    segments[:, 0] = 255
    return torch.randn(2, 16, size, size), segments


def glimpses(settings: SimpleNamespace, images: Tensor, centres: Tensor) -> Tensor:
    """Crop growing squares around one point per sample and shrink them to one size."""
    scales = []
    size = settings.size
    for _ in range(settings.levels):
        padded = F.pad(images, [size // 2] * 4)
        crops = []
        for i in range(images.shape[0]):
            row, col = centres[i, 0].item(), centres[i, 1].item()
            crops.append(padded[i, :, row : row + size, col : col + size].unsqueeze(0))
        scales.append(F.avg_pool2d(torch.cat(crops), size // settings.size))
        size = int(size * settings.zoom)
    return torch.stack(scales, dim=1)


def glimpses_inputs(n: int) -> tuple[Any, ...]:
    images = torch.randn(32, 3, 12 * n, 12 * n)
    centres = torch.randint(12 * n, (32, 2))
    return SimpleNamespace(size=2 * n, levels=3, zoom=2), images, centres
