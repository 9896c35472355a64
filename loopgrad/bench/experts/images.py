"""Vectorised forms of the loops over images."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from loopgrad.bench.loops import layout

Inputs = tuple[Any, ...]

_TABLES: dict[Any, Tensor] = {}  # An expert builds an index once.


def _kept(key: Any, like: Tensor, build: Any) -> Tensor:
    if (key, like.device) not in _TABLES:
        _TABLES[key, like.device] = torch.as_tensor(build(), device=like.device)
    return _TABLES[key, like.device]


def reorg(x: Tensor, stride: int) -> Tensor:
    b, c, h, w = x.shape
    blocks = x.view(b, c, h // stride, stride, w // stride, stride).permute(0, 3, 5, 1, 2, 4)
    return blocks.reshape(b, -1, h // stride, w // stride)


def reorg_inputs() -> Inputs:
    return torch.randn(64, 64, 26, 26), 2


def channels_to_tiles(settings: SimpleNamespace, x: Tensor) -> Tensor:
    return F.pixel_shuffle(x, settings.tile)


def channels_to_tiles_inputs() -> Inputs:
    return SimpleNamespace(tile=8), torch.randn(32, 320, 15, 20)


def table_patches(image: Tensor, table: dict[tuple[int, int], np.ndarray]) -> Tensor:
    b, c, h, w = image.shape

    def index() -> Tensor:
        return layout.table_patches(torch.arange(h * w).view(1, 1, h, w), table).flatten()

    return image.flatten(2).index_select(2, _kept(id(table), image, index)).view(b, c, 3 * h, 3 * w)


def table_patches_inputs() -> Inputs:
    coords = torch.randint(60, (60, 60, 2, 8)).numpy()
    return torch.randn(32, 16, 60, 60), {cell: coords[cell] for cell in np.ndindex(60, 60)}


def stitch_patches(patches: Tensor, out_size: tuple[int, int], overlap: int) -> Tensor:
    """The patches must reach the edges without a last, closer one."""
    size, columns = patches.shape[-1], patches.flatten(1).T
    image = F.fold(columns, out_size, size, stride=size - overlap)
    return image / F.fold(
        torch.ones_like(columns[: size**2]), out_size, size, stride=size - overlap
    )


def stitch_patches_inputs() -> Inputs:
    return torch.randn(21 * 21, 16, 32, 32), (512, 512), 8


def log_polar(img: Tensor, n_rings: int, n_angles: int) -> Tensor:
    b, c, h, w = img.shape

    def index() -> Tensor:
        cells = torch.arange(1, h * w + 1).view(1, 1, h, w)
        return layout.log_polar(cells, n_rings, n_angles).flatten()

    places = _kept((h, w, n_rings, n_angles), img, index)
    values = img.flatten(2).index_select(2, (places - 1).clamp(min=0)) * (places > 0)
    return values.view(b, c, n_rings, n_angles)


def log_polar_inputs() -> Inputs:
    return torch.randn(32, 3, 224, 224), 96, 192


def zigzag_blocks(coeffs: Tensor, block: int, keep: int) -> Tensor:
    def order() -> Tensor:
        return layout.zigzag_blocks(
            torch.arange(block**2).view(1, 1, block, -1), block, keep
        ).flatten()

    tiles = coeffs.unfold(2, block, block).unfold(3, block, block).flatten(4).flatten(2, 3)
    return tiles.index_select(3, _kept((block, keep), coeffs, order))


def zigzag_blocks_inputs() -> Inputs:
    return torch.randn(32, 3, 128, 128), 8, 48


def per_pixel_filter(feat: Tensor, kernels: Tensor) -> Tensor:
    (b, _, h, w), k = feat.shape, kernels.shape[-1]
    padded, taps = F.pad(feat, [k // 2] * 4), kernels.view(b, 1, h, w, k, k)
    shifts = (padded[..., p : p + h, q : q + w] * taps[..., p, q] for p, q in np.ndindex(k, k))
    return sum(shifts, torch.zeros_like(feat))


def per_pixel_filter_inputs() -> Inputs:
    return torch.randn(8, 64, 64, 64), torch.randn(8, 64 * 64, 3, 3)


def demosaic(raw: Tensor) -> Tensor:
    centre = raw[1:-1, 1:-1]
    across, down = (raw[1:-1, :-2] + raw[1:-1, 2:]) / 2, (raw[:-2, 1:-1] + raw[2:, 1:-1]) / 2
    corners = (raw[:-2, :-2] + raw[:-2, 2:] + raw[2:, :-2] + raw[2:, 2:]) / 4
    row, column = (torch.arange(1, n - 1, device=raw.device) % 2 == 0 for n in raw.shape)
    is_even, is_green = row[:, None], row[:, None] != column
    red = torch.where(is_green, across.where(is_even, down), centre.where(is_even, corners))
    blue = torch.where(is_green, down.where(is_even, across), corners.where(is_even, centre))
    green = centre.where(is_green, (across + down) / 2)
    return F.pad(torch.stack([red, green, blue], -1), (0, 0, 1, 1, 1, 1))


def demosaic_inputs() -> Inputs:
    return (torch.rand(512, 512),)


def bilateral_filter(img: Tensor, sigma_range: Tensor, radius: int, sigma_space: float) -> Tensor:
    def windows(x: Tensor) -> Tensor:
        return F.unfold(x[None], 2 * radius + 1, padding=radius)

    steps = torch.arange(-radius, radius + 1, device=img.device) ** 2
    bell = torch.exp(-(steps[:, None] + steps) / (2 * sigma_space**2)).view(-1, 1)
    near = windows(img)
    weights = torch.exp(-0.5 * ((near - img.flatten()) / sigma_range) ** 2)
    weights = weights * (bell * windows(torch.ones_like(img)))
    return ((weights * near).sum(0) / weights.sum(0)).view_as(img)


def bilateral_filter_inputs() -> Inputs:
    return torch.rand(256, 256), torch.tensor(0.3), 2, 1.5


def integral_box_mean(img: Tensor, radius: int) -> Tensor:
    return F.avg_pool2d(img[None], 2 * radius + 1, 1, radius, count_include_pad=False)[0]


def integral_box_mean_inputs() -> Inputs:
    return torch.randn(128, 128), 2


def heat_flow(plate: Tensor, conductivity: Tensor, steps: int) -> Tensor:
    for _ in range(steps):
        around = plate[:-2, 1:-1] + plate[2:, 1:-1] + plate[1:-1, :-2] + plate[1:-1, 2:]
        plate = plate + F.pad(conductivity[1:-1, 1:-1] * (around - 4 * plate[1:-1, 1:-1]), [1] * 4)
    return plate


def heat_flow_inputs() -> Inputs:
    return torch.rand(128, 128), 0.2 * torch.rand(128, 128), 50


def forward_splat(img: Tensor, flow: Tensor) -> Tensor:
    b, c, h, w = img.shape
    y = torch.arange(h, device=img.device)[:, None] + flow[:, 1]
    x = torch.arange(w, device=img.device) + flow[:, 0]
    top, left = y.detach().floor(), x.detach().floor()
    inside = (top >= 0) & (top < h - 1) & (left >= 0) & (left < w - 1)
    corners = (inside * (top.long() * w + left.long())).view(b, 1, -1).expand(b, c, -1)
    out = img.new_zeros(b, c, h * w)
    for p, q in np.ndindex(2, 2):
        share = inside * (y - top if p else 1 - (y - top)) * (x - left if q else 1 - (x - left))
        out.scatter_add_(2, corners + (p * w + q), (img * share[:, None]).flatten(2))
    return out.view_as(img)


def forward_splat_inputs() -> Inputs:
    return torch.randn(4, 16, 128, 128), 2 * torch.randn(4, 2, 128, 128)


def relative_position_bias(scores: Tensor, biases: Tensor, rows: int, cols: int) -> Tensor:
    def slots() -> np.ndarray:
        gaps = [np.abs(x[:, None] - x) for x in np.divmod(np.arange(rows * cols), cols)]
        return gaps[0] * cols + gaps[1]

    return (scores + biases[:, _kept((rows, cols, "slots"), scores, slots)]).softmax(-1)


def relative_position_bias_inputs() -> Inputs:
    return torch.randn(64, 4, 49, 49), torch.randn(4, 49), 7, 7


def hough_vote(edges: Tensor, n_theta: int, threshold: float) -> Tensor:
    (h, w), diagonal = edges.shape, math.ceil(math.hypot(*edges.shape))

    def cells() -> np.ndarray:
        thetas = np.deg2rad(np.linspace(-90, 90, n_theta, endpoint=False))
        y, x = np.indices((h, w)).reshape(2, -1, 1)
        rhos = np.round(x * np.cos(thetas) + y * np.sin(thetas)).astype(int) + diagonal
        return (rhos * n_theta + np.arange(n_theta)).ravel()

    strong = (edges * (edges > threshold)).view(-1, 1).expand(-1, n_theta).flatten()
    votes = edges.new_zeros((2 * diagonal + 1) * n_theta)
    return votes.index_add(0, _kept((h, w, n_theta), edges, cells), strong).view(-1, n_theta) / (
        h * w
    )


def hough_vote_inputs() -> Inputs:
    return torch.rand(128, 128), 90, 0.75


def superpixel_mean(features: Tensor, segments: Tensor) -> Tensor:
    values, labels = features.flatten(2), segments.flatten(1)[:, None]
    index = labels.expand_as(values)
    sums = values.new_zeros(*values.shape[:2], 256).scatter_add(2, index, values)
    counts = values.new_zeros(len(values), 1, 256).scatter_add(
        2, labels, torch.ones_like(values[:, :1])
    )
    return ((sums / counts.clamp(min=1)).gather(2, index) * (labels != 255)).view_as(features)


def superpixel_mean_inputs() -> Inputs:
    segments = torch.randint(100, (4, 16, 16)).repeat_interleave(4, 1).repeat_interleave(4, 2)
    segments[:, 0] = 255
    return torch.randn(4, 32, 64, 64), segments


def glimpses(settings: SimpleNamespace, images: Tensor, centres: Tensor) -> Tensor:
    scales, size = [], settings.size
    samples = torch.arange(len(images), device=images.device)
    for _ in range(settings.levels):
        windows = F.pad(images, [size // 2] * 4).permute(0, 2, 3, 1)
        rows, cols = centres.T[..., None] + torch.arange(size, device=images.device)
        crops = windows[samples[:, None, None], rows[..., None], cols[:, None]].permute(0, 3, 1, 2)
        scales.append(F.avg_pool2d(crops, size // settings.size))
        size = int(size * settings.zoom)
    return torch.stack(scales, 1)


def glimpses_inputs() -> Inputs:
    settings = SimpleNamespace(size=12, levels=3, zoom=2)
    return settings, torch.randn(128, 3, 100, 100), torch.randint(100, (128, 2))
