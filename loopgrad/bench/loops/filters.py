"""Loops that filter an image."""

import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def per_pixel_filter(feat: Tensor, kernels: Tensor) -> Tensor:
    """Filter a feature map with a different kernel at every position."""
    b, c, h, w = feat.size()
    k = kernels.size(-1)
    half = int((k - 1) / 2)
    result = torch.empty([b, c, h, w], dtype=feat.dtype, device=feat.device)
    for s in range(b):
        for y in range(h):
            for x in range(w):
                total: Any = 0
                for dy in range(-half, half + 1):
                    for dx in range(-half, half + 1):
                        if y + dy < 0 or y + dy >= h or x + dx < 0 or x + dx >= w:
                            continue
                        tap = kernels[s, y * w + x, dy + half, dx + half]
                        total += feat[s, :, y + dy, x + dx] * tap
                result[s, :, y, x] = total
    return result


def per_pixel_filter_inputs(n: int) -> tuple[Any, ...]:
    h, w = 5 * n, 6 * n
    feat = torch.randn(2, 32, h, w)
    return feat, torch.randn(2, h * w, 3, 3)


def demosaic(raw: Tensor) -> Tensor:
    """Bilinear RGB reconstruction of the interior of an RGGB mosaic."""
    rows, cols = raw.shape
    rgb = torch.zeros((rows, cols, 3), dtype=raw.dtype, device=raw.device)
    for i in range(1, rows - 1):
        for j in range(1, cols - 1):
            across = (raw[i][j - 1] + raw[i][j + 1]) / 2
            down = (raw[i - 1][j] + raw[i + 1][j]) / 2
            if i % 2 == j % 2:
                corners = raw[i - 1 : i + 2 : 2, j - 1 : j + 2 : 2].mean()
                green = (across + down) / 2
                if i % 2 == 0:
                    red, blue = raw[i][j], corners
                else:
                    red, blue = corners, raw[i][j]
            elif i % 2 == 0:
                red, green, blue = across, raw[i][j], down
            else:
                red, green, blue = down, raw[i][j], across
            rgb[i][j][0] = red
            rgb[i][j][1] = green
            rgb[i][j][2] = blue
    return rgb


def demosaic_inputs(n: int) -> tuple[Any, ...]:
    return (torch.rand(12 * n, 16 * n),)


def _bell(squared: int, sigma: float) -> float:
    return math.exp(-squared / (2 * sigma**2))


def bilateral_filter(img: Tensor, sigma_range: Tensor, radius: int, sigma_space: float) -> Tensor:
    """Edge-preserving blur with a learnable range width and border-clipped windows."""
    H, W = img.shape
    out = img.clone()
    for i in range(H):
        for j in range(W):
            num: Any = 0.0
            den: Any = 0.0
            for p in range(max(0, i - radius), min(H, i + radius + 1)):
                for q in range(max(0, j - radius), min(W, j + radius + 1)):
                    diff = img[p, q] - img[i, j]
                    weight = torch.exp(-0.5 * (diff / sigma_range) ** 2)
                    weight = weight * _bell((p - i) ** 2 + (q - j) ** 2, sigma_space)
                    num = num + weight * img[p, q]
                    den += weight
            out[i, j] = num / den
    return out


def bilateral_filter_inputs(n: int) -> tuple[Any, ...]:
    return torch.rand(6 * n, 7 * n), torch.tensor(0.3), 2, 1.5


def integral_box_mean(img: Tensor, radius: int) -> Tensor:
    """Box blur with border-clipped windows, read from a summed-area table."""
    h, w = img.shape
    sat = torch.zeros_like(img)
    for y in range(h):
        for x in range(w):
            sat[y, x] = img[y, x]
            if y > 0:
                sat[y, x] += sat[y - 1, x]
            if x > 0:
                sat[y, x] += sat[y, x - 1]
            if y > 0 and x > 0:
                sat[y, x] -= sat[y - 1, x - 1]
    sat = F.pad(sat, (1, 0, 1, 0))
    out = torch.zeros_like(img)
    for y, x in itertools.product(range(h), range(w)):
        y0, y1 = max(y - radius, 0), min(y + radius + 1, h)
        x0, x1 = max(x - radius, 0), min(x + radius + 1, w)
        total = sat[y1, x1] - sat[y0, x1] - sat[y1, x0] + sat[y0, x0]
        out[y, x] = total / ((y1 - y0) * (x1 - x0))
    return out


def integral_box_mean_inputs(n: int) -> tuple[Any, ...]:
    return torch.randn(10 * n, 12 * n), 2


def heat_flow(plate: Tensor, conductivity: Tensor, steps: int) -> Tensor:
    """Step the heat equation on a plate whose edges keep their temperature."""
    h, w = plate.shape
    for _ in range(steps):
        later = plate.clone()
        for i in range(1, h - 1):
            for j in range(1, w - 1):
                around = plate[i - 1, j] + plate[i + 1, j] + plate[i, j - 1] + plate[i, j + 1]
                later[i, j] += conductivity[i, j] * (around - 4 * plate[i, j])
        plate = later
    return plate


def heat_flow_inputs(n: int) -> tuple[Any, ...]:
    return torch.rand(4 * n, 5 * n), 0.2 * torch.rand(4 * n, 5 * n), 5 * n
