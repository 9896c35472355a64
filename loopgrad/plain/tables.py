"""The ops that read an image through a table of its pixels."""

import functools
import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from loopgrad.ops import overlapping_tiles as tiling
from loopgrad.ops.remap import FixedIndex, check_remap
from loopgrad.ops.table_conv import check_table_conv
from loopgrad.ops.table_pool import check_table_max_pool
from loopgrad.ops.taps import TapTable, check_image
from loopgrad.plain.arguments import (
    add_bias,
    cast,
    checked,
    constant,
    copied,
    planes,
    promoted,
    take,
    widen_floats,
)


def expand_patches(x: Tensor, taps: TapTable) -> Tensor:
    checked(check_image, x, taps)
    return cast(_expanded(x, taps), x.dtype)


def table_conv(x: Tensor, taps: TapTable, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    checked(check_table_conv, x, taps, weight, bias)
    dtype, (x, weight, bias) = promoted(x=x, weight=weight, bias=bias)
    columns = _read_taps(x, taps, (2, 3, 0, 1)).flatten(4).flatten(1, 3)
    y = torch.bmm(weight.flatten(1).expand(x.shape[0], -1, -1), columns)
    return cast(add_bias(y.reshape(*y.shape[:2], *taps.output_shape), bias), dtype)


def table_max_pool(x: Tensor, taps: TapTable) -> Tensor:
    checked(check_table_max_pool, x, taps)
    if x.is_floating_point() and checked(lambda x: x.shape[1] > 0, x):
        return cast(F.max_pool2d(_expanded(x, taps), taps.kernel_size), x.dtype)
    return cast(_read_taps(x, taps, (0, 1, 2, 3)).flatten(4).amax(4), x.dtype)


def remap(x: Tensor, index: Tensor | FixedIndex, weights: Tensor | None = None) -> Tensor:
    checked(check_remap, x, index, weights)
    if isinstance(index, FixedIndex):
        x, inside = planes(x, (index.gather.sources,)), None
        index = constant(index.gather.index, x).reshape(index.shape)
    else:
        x, index = x.flatten(2), index.long()
        inside = (index >= 0) & (index < x.shape[2])
        index = torch.where(inside, index, 0)
    if weights is None:
        y = cast(_read(widen_floats(x), index), x.dtype)
        if inside is None:
            return y
        if x.is_floating_point() or x.is_complex():
            return y * cast(torch.where(inside, 1, math.nan), x.dtype)
        return torch.where(inside, y, y.new_zeros(()))
    dtype, (x, shares) = promoted(x=x, weights=weights)
    shares = shares if inside is None else torch.where(inside, shares, math.nan)
    taps = _read(x, index.movedim(-1, 0)) * shares.movedim(-1, 0)
    return cast(taps.sum(2), dtype)


def split_tiles(x: Tensor, size: Any, overlap: Any) -> Tensor:
    cuts = checked(tiling.check_split_tiles, x, size, overlap)
    lengths, tables = [length for length, _, _ in cuts], [tiling.tile_pixels(*cut) for cut in cuts]
    grid = widen_floats(x).reshape(*x.shape[:2], *lengths)
    for axis, table in enumerate(tables, 2):
        grid = take(grid, axis, constant(table.ravel(), x))
    grid = grid.reshape(*x.shape[:2], *(n for table in tables for n in table.shape))
    return cast(copied(grid.permute(_by_tile(len(cuts)))).flatten(1, len(cuts)), x.dtype)


def merge_tiles(tiles: Tensor, shape: Any, overlap: Any) -> Tensor:
    cuts = checked(tiling.check_merge_tiles, tiles, shape, overlap)
    dtype, (tiles,) = promoted(tiles=tiles)
    tables = [tiling.tile_pixels(*cut) for cut in cuts]
    grid = tiles.reshape(tiles.shape[0], *map(len, tables), *tiles.shape[2:])
    grid = grid.permute(np.argsort(_by_tile(len(cuts))).tolist())
    y = grid.reshape(*grid.shape[:2], *(table.size for table in tables))
    for axis, (cut, table) in enumerate(zip(cuts, tables, strict=True), 2):
        along = -1, *(1,) * (y.ndim - 1 - axis)
        shares = constant(tiling.tile_weights(*cut).reshape(along), y)
        zeros = y.new_zeros(*y.shape[:axis], cut[0], *y.shape[axis + 1 :])
        y = zeros.scatter_add(axis, constant(table.reshape(along), y).expand_as(y), y * shares)
    return cast(y, dtype)


def _by_tile(rank: int) -> list[int]:
    """Where (batch, *tiles, channels, *size) stand in (batch, channels, tiles 0, size 0, ...)."""
    return [0, *range(2, 2 + 2 * rank, 2), 1, *range(3, 3 + 2 * rank, 2)]


def _read(x: Tensor, index: Tensor) -> Tensor:
    """`x[:, :, index]`, with a quicker backward."""
    return take(x, 2, index.flatten()).reshape(*x.shape[:2], *index.shape)


def _read_taps(x: Tensor, taps: TapTable, order: tuple[int, ...]) -> Tensor:
    """After the batch and the channels come the table's four axes, in this order."""
    x = planes(widen_floats(x), taps.image_shape)
    if taps._weights is None:
        return _read(x, constant(taps._pixels.transpose(order), x))
    tables = (table.transpose(4, *order) for table in (taps._pixels, taps._weights))
    terms = (_read(x, constant(i, x)) * constant(w, x) for i, w in zip(*tables, strict=True))
    return functools.reduce(torch.add, terms)


def _expanded(x: Tensor, taps: TapTable) -> Tensor:
    return _read_taps(x, taps, (0, 2, 1, 3)).flatten(4).flatten(2, 3)
