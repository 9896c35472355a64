"""The ops that read at places that come from data."""

import functools
import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from loopgrad.interop.bridge.op import is_transformed, is_untraced
from loopgrad.ops.deform_conv import check_deform_conv2d
from loopgrad.ops.grid_sample import MODES, Sample, check_grid_sample
from loopgrad.ops.pieces.interpolation import LINEAR
from loopgrad.plain.arguments import add_bias, cast, checked, constant, promoted, widen
from loopgrad.plain.interpolation import interpolate, with_zeros_around

# As ATen numbers them.
_ATEN_MODES, _ATEN_PADDINGS = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: Any,
    padding: Any,
    dilation: Any,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    settings = stride, padding, dilation
    window = checked(check_deform_conv2d, input, offset, weight, *settings, bias, mask)
    dtype, (x, offset, weight, bias, mask) = promoted(
        input=input, offset=offset, weight=weight, bias=bias, mask=mask
    )
    (batch, channels, *sizes), positions, taps = x.shape, offset.shape[2:], window.taps
    groups, moved = channels // weight.shape[1], offset.shape[1] // (2 * taps)
    shifts = offset.reshape(batch * moved, taps, 2, *positions).permute(2, 0, 3, 4, 1)
    rows, columns = (
        torch.arange(n, dtype=x.dtype, device=x.device)[:, None] * step + constant(first, x)
        for n, step, first in zip(positions, window.stride, 1.0 * window.offsets().T, strict=True)
    )
    # Just outside reads the same zeros as far outside, where infinity would have no fraction.
    coordinates = [
        (shifts[i] + places).clamp(-3, size + 2).flatten(1)
        for i, (places, size) in enumerate(zip((rows[:, None], columns), sizes, strict=True))
    ]
    images = with_zeros_around(x.reshape(batch * moved, channels // moved, *sizes), LINEAR)
    points = math.prod(positions)
    read = interpolate(images, coordinates, LINEAR)
    read = read.reshape(batch, moved, points, taps, channels // moved)
    if mask is not None:
        read = read * mask.reshape(batch, moved, taps, points, 1).transpose(2, 3)
    by_group = read.permute(0, 2, 3, 1, 4).reshape(batch, points, taps, groups, weight.shape[1])
    matrices = weight.reshape(groups, weight.shape[0] // groups, weight.shape[1], taps)
    y = by_group.permute(0, 3, 1, 2, 4).flatten(3) @ matrices.permute(0, 3, 2, 1).flatten(1, 2)
    y = y.transpose(2, 3).reshape(batch, weight.shape[0], *positions)
    return cast(add_bias(y, bias), dtype)


def grid_sample(
    input: Tensor, grid: Tensor, mode: str, padding_mode: str, align_corners: bool | None
) -> Tensor:
    checked(check_grid_sample, input, grid, mode, padding_mode)
    how, x, grid = Sample(mode, padding_mode, bool(align_corners)), widen(input), widen(grid)
    torch_has_it = x.ndim == 4 or (x.ndim == 5 and mode != "bicubic")
    if not torch_has_it or is_transformed():
        y = _by_gathers(x, grid, how)
    elif not is_untraced(x):
        y = F.grid_sample(x, grid, mode, padding_mode, how.aligned)
    elif x.is_cuda or (x.is_cpu and grid.detach().sum().isfinite()):
        y = _TorchsKernel.apply(x, grid, how)
    else:
        y = _by_gathers(x, grid, how)
    return cast(y, input.dtype)


class _TorchsKernel(torch.autograd.Function):
    """Torch 2.11 has no second derivative of its kernel, so that one is taken by gathers."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, grid: Tensor, how: Sample) -> Tensor:
        ctx.save_for_backward(x, grid)
        ctx.how = how
        return F.grid_sample(x, grid, how.mode, how.padding, how.aligned)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        (x, grid), how, wanted = ctx.saved_tensors, ctx.how, ctx.needs_input_grad[:2]
        if torch.is_grad_enabled():
            pull_back = torch.func.vjp(functools.partial(_by_gathers, how=how), x, grid)[1]
            return *pull_back(cotangent), None
        aten = torch.ops.aten
        kernel = aten.grid_sampler_2d_backward if x.ndim == 4 else aten.grid_sampler_3d_backward
        numbers = _ATEN_MODES.index(how.mode), _ATEN_PADDINGS.index(how.padding)
        return *kernel(cotangent, x, grid, *numbers, how.aligned, wanted), None


def _by_gathers(x: Tensor, grid: Tensor, how: Sample) -> Tensor:
    sizes, kernel = x.shape[2:], MODES[how.mode]
    points = grid.flatten(1, -2)
    coordinates = [_coordinate(points[..., -1 - i], size, how) for i, size in enumerate(sizes)]
    if how.border is None:
        padded = with_zeros_around(x, kernel)
    else:
        padded = x
        for axis, size in enumerate(sizes, 2):
            table = np.pad(np.arange(int(size)), kernel.width, how.border)
            padded = padded.index_select(axis, constant(table, x))
    y = interpolate(padded, coordinates, kernel).transpose(1, 2)
    return y.reshape(*x.shape[:2], *grid.shape[1:-1])


def _coordinate(unit: Tensor, size: int, how: Sample) -> Tensor:
    place = (unit + 1) * ((size - 1) / 2) if how.aligned else (unit + 1) * (size / 2) - 0.5
    if how.padding == "reflection":
        low, span = (0, size - 1) if how.aligned else (-0.5, size)
        within = (place - low).abs() % (2 * span) if span else 0 * place.nan_to_num()
        place = low + torch.where(within < span, within, 2 * span - within)
    if how.padding != "zeros" and how.mode != "bicubic":
        place = torch.where(place > 0, torch.where(place < size - 1, place, size - 1), 0)
    return place.round() if how.mode == "nearest" else place
