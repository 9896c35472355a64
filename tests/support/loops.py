"""What each op means, as plain loops that share nothing with the kernels."""

import math
from itertools import product

import torch


def depth_to_space(x, blocks, order):
    area = math.prod(blocks)
    maps = x.shape[1] // area
    out = x.new_zeros(len(x), maps, *(n * b for n, b in zip(x.shape[2:], blocks, strict=True)))
    for m in range(maps):
        for cell, offsets in enumerate(product(*map(range, blocks))):
            channel = m * area + cell if order == "CRD" else cell * maps + m
            pixels = (slice(o, None, b) for o, b in zip(offsets, blocks, strict=True))
            out[(slice(None), m, *pixels)] = x[:, channel]
    return out


def expand_patches(x, rows, cols):
    h, w, kh, kw = rows.shape
    out = x.new_zeros(*x.shape[:2], h * kh, w * kw)
    for i, j, p, q in product(*map(range, rows.shape)):
        out[:, :, i * kh + p, j * kw + q] = x[:, :, rows[i, j, p, q], cols[i, j, p, q]]
    return out


def table_conv(x, rows, cols, weight, bias):
    out = x.new_zeros(len(x), len(weight), *rows.shape[:2])
    for i, j, p, q in product(*map(range, rows.shape)):
        out[:, :, i, j] += x[:, :, rows[i, j, p, q], cols[i, j, p, q]] @ weight[:, :, p, q].T
    return out if bias is None else out + bias[:, None, None]


def local_conv(x, kernels):
    (h, w), (kh, kw) = x.shape[2:], kernels.shape[2:]
    out = torch.zeros_like(x)
    for i, j, p, q in product(range(h), range(w), range(kh), range(kw)):
        row, col = i + p - kh // 2, j + q - kw // 2
        if 0 <= row < h and 0 <= col < w:
            out[:, :, i, j] += x[:, :, row, col] * kernels[:, i * w + j, p, q, None]
    return out


def kde(samples, points, bandwidth):
    out = torch.zeros_like(points)
    for i, point in enumerate(points):
        out[i] = torch.exp(-(((point - samples) / bandwidth) ** 2) / 2).mean()
    return out / (bandwidth * math.sqrt(2 * math.pi))
