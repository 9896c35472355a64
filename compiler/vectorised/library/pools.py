"""Adaptive pooling and resizing, whose bins follow from sizes that may come from data."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array
from torch import Tensor

from loopgrad.compiler.ir.graphs import Call
from loopgrad.compiler.ir.kernels import JaxFunction
from loopgrad.compiler.vectorised.ir import statements as ir
from loopgrad.compiler.vectorised.ir.formulas import Formula, count, sizes
from loopgrad.compiler.vectorised.ir.statements import Place
from loopgrad.compiler.vectorised.values import dispatch, ragged, tensors
from loopgrad.compiler.vectorised.values import symbols as s
from loopgrad.compiler.vectorised.values.arithmetic import compute
from loopgrad.compiler.vectorised.values.builder import Builder
from loopgrad.compiler.vectorised.values.tensors import Traced
from loopgrad.ops.pieces.boxes import pool_box


def _along(is_max: bool, dim: int, bins: int, x: Tensor, length: Tensor) -> Tensor:
    x, edges = x.movedim(dim, -1), torch.arange(bins, device=x.device)[:, None] * length
    starts, stops = edges // bins, (edges + length + bins - 1) // bins
    cells = starts + torch.arange(-(-x.shape[-1] // bins) + 1, device=x.device)
    values = x[..., cells.minimum(stops - 1).clamp(0, x.shape[-1] - 1)]
    if is_max:
        return values.max(-1).values.movedim(-1, dim)
    return (values.where(cells < stops, 0).sum(-1) / (stops - starts)[:, 0]).movedim(-1, dim)


def _in_place(b: Builder, x: Traced, bins: tuple[int, ...]) -> Traced | None:
    """The maxima of a box of one image's channels, or None if the view is no such box."""
    place, rank = x.place, len(bins)
    lead, axes = len(place.shape) - rank, place.axes[-rank:]
    if lead < 0 or not x.is_ragged or any(axis.lead is not None for axis in axes):
        return None
    corner = [i - Formula.of(axis) for i, axis in zip(place.index[lead:], axes, strict=True)]
    channels = [axis for axis in place.axes[:-rank] if axis.size > 1]
    first = lead - len(channels)
    own = {axis for axis in place.axes if axis.size > 1}
    is_box = first >= 0 and [*map(place.passes, range(first, lead))] == channels
    if not is_box or any(own.intersection(i.axes) for i in (*place.index[:first], *corner)):
        return None
    image = Formula()
    for i, size in zip(place.index[:first], place.shape, strict=False):
        image = image * size + i
    for axis in (axis for axis in place.axes if axis not in own):
        image, *corner = (i.replacing(axis, Formula()) for i in (image, *corner))
    for length in x.lengths[-rank:]:
        s.require(b, compute(b, operator.gt, length, 0))
    shape = math.prod(place.shape[:first]), count(channels), *place.shape[lead:]

    def pool(whole: Array, image: Array, *numbers: Array) -> list[Array]:
        box = jnp.stack(numbers[:rank]), jnp.stack(numbers[rank : 2 * rank])
        y = pool_box(whole.reshape(shape), image, *box, bins, sizes(axes))
        return [y.reshape(out.shape)]

    numbers = (*map(s.whole, (image, *corner)), *x.lengths[-rank:])
    whole = tensors.read(b, x.but(place=Place.whole(place.buffer)))
    operands = whole, *(s.value_of(b, n, torch.int64) for n in numbers)
    out = ir.value(x.dtype, (*x.shape[:-rank], *bins))
    call = Call(JaxFunction(name="pool_box", run=pool, function=pool), operands, (out,))
    return tensors.new(b, b.apply(call).call.outs[0], device=x.device)


def _pool(
    is_max: bool, rank: int, b: Builder, x: Traced, /, output_size: Any, return_indices: Any = False
) -> Any:
    bins = output_size if isinstance(output_size, tuple | list) else [output_size] * rank
    is_usual = len(x.shape) - rank in (1, 2) and x.dtype in (torch.float32, torch.float64)
    if not is_usual or len(bins) != rank or not all(type(n) is int and n > 0 for n in bins):
        return None
    if return_indices or any(axis.length is not None for axis in x.place.axes[:-rank]):
        return None
    if is_max and (pooled := _in_place(b, x, tuple(bins))) is not None:
        return pooled
    result = tensors.padded(b, x, 0)
    for dim in range(-1, -rank - 1, -1):  # The last first, so that a tie goes as in torch.
        s.require(b, compute(b, operator.gt, x.lengths[dim], 0))
        pool = functools.partial(_along, is_max, dim, bins[dim])
        result = dispatch.run(
            b, pool, (result, ragged.as_tensor(b, x.lengths[dim], x.device)), {}, x.device
        )
    return dispatch.run(b, Tensor.contiguous, [result], {}, x.device)


def _resampled(
    is_linear: bool, has_corners: bool, dim: int, size: int, x: Tensor, length: Tensor
) -> Tensor:
    """Each source's place is worked out in the precision that torch uses."""
    steps, last = (
        torch.arange(size, dtype=x.dtype, device=x.device),
        (length - 1).clamp(0, x.shape[dim] - 1),
    )
    if not is_linear:
        places = steps.float() * (length.float() / size)
        return x.index_select(dim, places.long().minimum(last))
    scale = last.to(x.dtype) / max(1, size - 1) if has_corners else length.to(x.dtype) / size
    places = scale * steps if has_corners else (scale * (steps + 0.5) - 0.5).clamp(min=0)
    low = places.long().minimum(last)
    share = (places - low).clamp(0, 1).reshape(-1, *[1] * (-1 - dim))
    return (1 - share) * x.index_select(dim, low) + share * x.index_select(
        dim, (low + 1).minimum(last)
    )


def _interpolate(
    b: Builder, x: Traced, /, size: Any, *, mode: str = "nearest", align_corners: Any = None
) -> Any:
    rank = len(x.shape) - 2
    sizes = size if isinstance(size, tuple | list) else [size] * rank
    is_linear = mode == ("linear", "bilinear", "trilinear")[(rank - 1) % 3]
    is_known = is_linear or (
        mode == "nearest" and align_corners is None and x.dtype is torch.float32
    )
    is_fixed = len(sizes) == rank > 0 and all(type(n) is int and n > 0 for n in sizes)
    if not (x.is_ragged and is_known and is_fixed and x.dtype in (torch.float32, torch.float64)):
        return None
    result = tensors.padded(b, x, 0)
    for dim in range(-1, -rank - 1, -1):
        s.require(b, compute(b, operator.gt, x.lengths[dim], 0))
        resample = functools.partial(_resampled, is_linear, bool(align_corners), dim, sizes[dim])
        length = ragged.as_tensor(b, x.lengths[dim], x.device)
        result = dispatch.run(b, resample, (result, length), {}, x.device)
    return tensors.with_lengths(b, result, (*x.place.axes[:2], *result.place.axes[2:]))


HANDLERS: dict[str, Callable[..., Any]] = {
    f"adaptive_{kind}_pool{rank}d": functools.partial(_pool, kind == "max", rank)
    for kind in ("max", "avg")
    for rank in (1, 2, 3)
}
HANDLERS["interpolate"] = HANDLERS["upsample"] = _interpolate
HANDLERS["upsample_bilinear"] = functools.partial(_interpolate, mode="bilinear", align_corners=True)
