"""The ops that only rearrange or surround an image."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from loopgrad.ops import padding, shuffles, tiling
from loopgrad.ops.tiling import Order
from loopgrad.plain.arguments import cast, checked, constant, copied, take, widen


def depth_to_space(x: Tensor, block: Any, order: Order) -> Tensor:
    return _spread(x, checked(tiling.check_depth_to_space, x, block, order), order)


def space_to_depth(x: Tensor, block: Any, order: Order) -> Tensor:
    return _collect(x, checked(tiling.check_space_to_depth, x, block, order), order)


def pixel_shuffle(input: Tensor, upscale_factor: Any) -> Tensor:
    return _spread(input, checked(shuffles.check_pixel_shuffle, input, upscale_factor), "CRD")


def pixel_unshuffle(input: Tensor, downscale_factor: Any) -> Tensor:
    return _collect(input, checked(shuffles.check_pixel_unshuffle, input, downscale_factor), "CRD")


def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    groups = checked(shuffles.check_channel_shuffle, input, groups)
    batch, channels, *sizes = input.shape
    runs = input.reshape(batch, groups, channels // groups, math.prod(sizes))
    return copied(runs.transpose(1, 2)).reshape(input.shape)


def pad(input: Tensor, pad: Any, mode: str, value: Any) -> Tensor:
    widths, filler = checked(padding.check_pad, input, pad, mode, value)
    if mode == "constant":
        return torch.constant_pad_nd(input, pad, filler.item())
    if input.is_floating_point() and min(pad) >= 0:
        return cast(F.pad(widen(input), pad, mode), input.dtype)
    for axis, (before, after) in enumerate(widths, -len(widths)):
        table = padding.sources(int(input.shape[axis]), before, after, mode)
        input = take(input, axis, constant(table, input))
    return input


def _spread(x: Tensor, blocks: Sequence[int], order: Order) -> Tensor:
    rank = len(blocks)
    leading, channels, sizes = x.shape[: -1 - rank], x.shape[-1 - rank], x.shape[-rank:]
    if _is_torchs(x, blocks, order):
        return F.pixel_shuffle(x, blocks[0])
    maps = channels // math.prod(blocks)
    depth = (maps, *blocks) if order == "CRD" else (*blocks, maps)
    tiles = x.reshape(math.prod(leading), *depth, *sizes).permute(tiling.interleaving(rank, order))
    fine = [size * block for size, block in zip(sizes, blocks, strict=True)]
    return copied(tiles).reshape(*leading, maps, *fine)


def _collect(x: Tensor, blocks: Sequence[int], order: Order) -> Tensor:
    rank = len(blocks)
    leading, maps, sizes = x.shape[: -1 - rank], x.shape[-1 - rank], x.shape[-rank:]
    coarse = [size // block for size, block in zip(sizes, blocks, strict=True)]
    split = [n for pair in zip(coarse, blocks, strict=True) for n in pair]
    axes = np.argsort(tiling.interleaving(rank, order)).tolist()
    stacked = x.reshape(math.prod(leading), maps, *split).permute(axes)
    return copied(stacked).reshape(*leading, maps * math.prod(blocks), *coarse)


def _is_torchs(x: Tensor, blocks: Sequence[int], order: Order) -> bool:
    """ONNX has one operator for this case."""
    is_square = x.ndim == 4 and tuple(blocks) == (blocks[0],) * 2
    return is_square and order == "CRD" and torch.compiler.is_exporting()
