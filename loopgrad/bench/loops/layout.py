"""Loops that move pixels to other places."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

RING = [(0, 0), (0, 1), (0, 2), (1, 2), (2, 2), (2, 1), (2, 0), (1, 0)]


def reorg(x: Tensor, stride: int) -> Tensor:
    """Move each stride x stride block of pixels into channels, via flat indices."""
    b, c, h, w = x.size()
    out_c, out_h, out_w = c * stride * stride, int(h / stride), int(w / stride)
    flat = x.contiguous().view(-1)
    out = torch.zeros(flat.numel(), dtype=x.dtype, device=x.device)
    for n in range(b):
        for k in range(out_c):
            phase = int(k / c)
            for i in range(out_h):
                for j in range(out_w):
                    row = i * stride + int(phase / stride)
                    col = j * stride + phase % stride
                    src = ((n * c + k % c) * h + row) * w + col
                    dst = ((n * out_c + k) * out_h + i) * out_w + j
                    out[dst] = flat[src]
    return out.view(b, out_c, out_h, out_w)


def reorg_inputs(n: int) -> tuple[Any, ...]:
    return torch.randn(2, 4, 6 * n, 8 * n), 2


def channels_to_tiles(settings: SimpleNamespace, x: Tensor) -> Tensor:
    """Spread every group of tile**2 channels over a tile x tile block of pixels."""
    batch, depth, rows, cols = x.shape
    area = settings.tile**2
    maps = int(depth / area)
    canvas = torch.empty(batch, maps, rows * settings.tile, cols * settings.tile)
    canvas = canvas.fill_(0.0).to(x.device, x.dtype)
    for m in range(maps):
        first, last = m * area, (m + 1) * area
        for r in range(rows):
            for c in range(cols):
                block = x[:, first:last, r, c].view(batch, settings.tile, settings.tile)
                top = r * settings.tile
                bottom = top + settings.tile
                left = c * settings.tile
                right = left + settings.tile
                canvas[:, m, top:bottom, left:right] = block
    return canvas


def channels_to_tiles_inputs(n: int) -> tuple[Any, ...]:
    x = torch.randn(2, 48, 4 * n, 5 * n)
    return SimpleNamespace(tile=4), x


def table_patches(image: Tensor, table: dict[tuple[int, int], np.ndarray]) -> Tensor:
    """Blow each pixel up to 3x3, filling its ring from a dict of coordinates."""
    b, c, h, w = image.size()
    patches = image.reshape(b, c, h * w, 1, 1).repeat(1, 1, 1, 3, 3)
    a = 0
    for i in range(h):
        for j in range(w):
            where = np.asarray(table[(i, j)])
            for k, (u, v) in enumerate(RING):
                patches[:, :, a, u, v] = image[:, :, where[0, k], where[1, k]]
            a += 1
    patches = patches.view(b, c, h, w, 3, 3).permute(0, 1, 2, 4, 3, 5)
    return patches.contiguous().view(b, c, 3 * h, 3 * w)


def table_patches_inputs(n: int) -> tuple[Any, ...]:
    size = 8 * n
    coords = torch.randint(size, (size, size, 2, 8)).numpy()
    table = {(i, j): coords[i, j] for i in range(size) for j in range(size)}
    return torch.randn(2, 3, size, size), table


def _window_starts(length: int, size: int, step: int) -> list[int]:
    starts = list(range(0, length - size + 1, step))
    if starts[-1] + size < length:
        starts.append(length - size)
    return starts


def stitch_patches(patches: Tensor, out_size: tuple[int, int], overlap: int) -> Tensor:
    """Average overlapping patches back into one image, last ones flush to the edge."""
    height, width = out_size
    size = patches.shape[-1]
    image = patches.new_zeros((patches.shape[1], height, width))
    hits = torch.zeros(height, width, dtype=patches.dtype, device=patches.device)
    idx = 0
    for top in _window_starts(height, size, size - overlap):
        for left in _window_starts(width, size, size - overlap):
            image[:, top : top + size, left : left + size] += patches[idx]
            hits[top : top + size, left : left + size] += 1
            idx += 1
    return image / hits.clamp(min=1)


def stitch_patches_inputs(n: int) -> tuple[Any, ...]:
    h, w = 24 * n, 32 * n
    count = len(_window_starts(h, 8, 5)) * len(_window_starts(w, 8, 5))
    return torch.randn(count, 3, 8, 8), (h, w), 3


def log_polar(img: Tensor, n_rings: int, n_angles: int) -> Tensor:
    """Resample an image on a log-polar grid with nearest-neighbour lookup."""
    b, c, h, w = img.size()
    cy, cx = (h - 1) / 2.0, (w - 1) / 2.0
    log_max = math.log(math.hypot(cy, cx))
    out = torch.zeros(b, c, n_rings, n_angles).type_as(img)
    for ring in range(n_rings):
        radius = math.exp(log_max * ring / (n_rings - 1))
        for a in range(n_angles):
            angle = 2 * math.pi * (a + 0.5) / n_angles
            y = math.floor(cy - radius * math.sin(angle) + 0.5)
            x = math.floor(cx + radius * math.cos(angle) + 0.5)
            if not (0 <= y < h and 0 <= x < w):
                continue
            out[:, :, ring, a] = img[:, :, y, x]
    return out


def log_polar_inputs(n: int) -> tuple[Any, ...]:
    return torch.randn(2, 3, 16 * n, 20 * n), 8 * n, 24 * n


def zigzag_blocks(coeffs: Tensor, block: int, keep: int) -> Tensor:
    """Walk each block in zigzag order and keep its first coefficients."""
    sequences = []
    for top in range(0, coeffs.size(2), block):
        for left in range(0, coeffs.size(3), block):
            tile = coeffs[:, :, top : top + block, left : left + block]
            picked = []
            r = c = 0
            for _ in range(block * block):
                picked.append(tile[:, :, r, c])
                if len(picked) == keep:
                    break
                if (r + c) % 2 == 0:
                    if c == block - 1:
                        r += 1
                    else:
                        r, c = max(r - 1, 0), c + 1
                elif r == block - 1:
                    c += 1
                else:
                    r, c = r + 1, max(c - 1, 0)
            sequences.append(torch.stack(picked, dim=-1))
    return torch.stack(sequences, dim=2)


def zigzag_blocks_inputs(n: int) -> tuple[Any, ...]:
    return torch.randn(2, 3, 16 * n, 24 * n), 8, 48
