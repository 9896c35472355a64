"""Loops that relate two images, or pairs of positions."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _group_similarity(a: Tensor, b: Tensor, groups: int) -> Tensor:
    batch, channels, height, width = a.shape
    assert channels % groups == 0
    return (a * b).reshape(batch, groups, -1, height, width).mean(2)


def stereo_cost_volume(left: Tensor, right: Tensor, max_disp: int, groups: int) -> Tensor:
    """Group-wise similarity of two feature maps at every horizontal disparity."""
    B, _, H, W = left.shape
    cost = left.new_zeros([B, groups, max_disp, H, W])
    for d in range(max_disp):
        if d == 0:
            cost[:, :, d] = _group_similarity(left, right, groups)
        else:
            cost[:, :, d, :, d:] = _group_similarity(left[..., d:], right[..., :-d], groups)
    return cost.contiguous()


def stereo_cost_volume_inputs(n: int) -> tuple[Any, ...]:
    left = torch.randn(2, 16, 8 * n, 16 * n)
    right = torch.randn(2, 16, 8 * n, 16 * n)
    return left, right, 6 * n, 4


def flow_correlation(f1: Tensor, f2: Tensor, radius: int) -> Tensor:
    """Correlate two feature maps over a square of displacements."""
    b, _, h, w = f1.shape
    f1 = f1 / torch.norm(f1, dim=1, keepdim=True)
    f2 = f2 / torch.norm(f2, dim=1, keepdim=True)
    corr = torch.zeros(b, (2 * radius + 1) ** 2, h, w, dtype=f1.dtype).to(f1.device)
    k = 0
    for dy in range(-radius, radius + 1):
        y0, y1 = max(0, -dy), min(h, h - dy)
        for dx in range(-radius, radius + 1):
            x0, x1 = max(0, -dx), min(w, w - dx)
            here = f1[:, :, y0:y1, x0:x1]
            there = f2[:, :, y0 + dy : y1 + dy, x0 + dx : x1 + dx]
            corr[:, k, y0:y1, x0:x1] = torch.sum(here * there, dim=1)
            k = k + 1
    return F.leaky_relu(corr, 0.1)


def flow_correlation_inputs(n: int) -> tuple[Any, ...]:
    f1 = torch.randn(2, 32, 6 * n, 8 * n)
    f2 = torch.randn(2, 32, 6 * n, 8 * n)
    return f1, f2, 4


def forward_splat(img: Tensor, flow: Tensor) -> Tensor:
    """Push every pixel along its flow vector onto its four nearest targets."""
    out = torch.zeros_like(img)
    N = img.shape[0]
    H = img.shape[2]
    W = img.shape[3]
    for s in range(N):
        for i in range(H):
            for j in range(W):
                ty = i + flow[s, 1, i, j]
                tx = j + flow[s, 0, i, j]
                base = (int(torch.floor(ty)), int(torch.floor(tx)))
                if 0 <= base[0] < H - 1 and 0 <= base[1] < W - 1:
                    fy = ty - base[0]
                    fx = tx - base[1]
                    value = img[s, :, i, j]
                    out[s, :, base[0], base[1]] += (1 - fy) * (1 - fx) * value
                    out[s, :, base[0], base[1] + 1] += (1 - fy) * fx * value
                    out[s, :, base[0] + 1, base[1]] += fy * (1 - fx) * value
                    out[s, :, base[0] + 1, base[1] + 1] += fy * fx * value
    return out


def forward_splat_inputs(n: int) -> tuple[Any, ...]:
    img = torch.randn(2, 3, 6 * n, 8 * n)
    return img, 1.5 * torch.randn(2, 2, 6 * n, 8 * n)


def relative_position_bias(scores: Tensor, biases: Tensor, rows: int, cols: int) -> Tensor:
    """Add to attention scores one learned bias per distinct absolute 2-D offset."""
    cells = list(itertools.product(range(rows), range(cols)))
    slot_of: dict[tuple[int, int], int] = {}
    out = scores.clone()
    for q, here in enumerate(cells):
        for k, there in enumerate(cells):
            gap = (abs(here[0] - there[0]), abs(here[1] - there[1]))
            if gap not in slot_of:
                slot_of[gap] = len(slot_of)
            out[:, :, q, k] += biases[:, slot_of[gap]]
    return out.softmax(dim=-1)


def relative_position_bias_inputs(n: int) -> tuple[Any, ...]:
    rows, cols = 2 * n, 3 * n
    scores = torch.randn(2, 4, rows * cols, rows * cols)
    return scores, torch.randn(4, rows * cols), rows, cols


def field_interactions(latent: Tensor, fields: Tensor, used: Tensor) -> Tensor:
    """Sum field-aware dot products over all pairs of each sample's active features."""
    score = torch.zeros(latent.size(0), dtype=latent.dtype, device=latent.device)
    for b in range(latent.size(0)):
        count = int(used[b])
        for i in range(count):
            for j in range(i + 1, count):
                fi, fj = fields[b][i], fields[b][j]
                score[b] += torch.dot(latent[b, i, fj], latent[b, j, fi])
    return score


def field_interactions_inputs(n: int) -> tuple[Any, ...]:
    m = 5 * n
    latent = torch.randn(16, m, m, 8)
    fields = torch.randint(m, (16, m))
    return latent, fields, torch.randint(1, m + 1, (16,))
