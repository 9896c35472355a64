"""`grid_sample`: torch's own kernel where it has one, and otherwise gathers."""

import functools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from loopgrad.interop.bridge.op import is_transformed, is_untraced
from loopgrad.interop.saved.tolerance import keep_exact
from loopgrad.ops.grid_sample import MODES, Sample, check_grid_sample
from loopgrad.plain.arguments import cast, checked, constant, take, widen
from loopgrad.plain.interpolation import interpolate, with_zeros_around

# As ATen numbers them.
_ATEN_MODES, _ATEN_PADDINGS = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")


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
        keep_exact(grid)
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
            padded = take(padded, axis, constant(table, x))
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
