"""The ops on sliding windows, from a view of the padded image for each tap."""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from loopgrad.interop.bridge.op import is_untraced
from loopgrad.ops import unfolding
from loopgrad.ops.correlation import check_correlation
from loopgrad.ops.local_conv import check_local_conv
from loopgrad.ops.locally_connected import check_locally_connected
from loopgrad.ops.pieces.window import Window
from loopgrad.plain.arguments import (
    add_bias,
    cast,
    checked,
    constant,
    promoted,
    widen,
    widen_floats,
)


def local_conv(x: Tensor, kernels: Tensor, stride: Any, dilation: Any, groups: int) -> Tensor:
    window = checked(check_local_conv, x, kernels, stride, dilation, groups)
    dtype, (x, kernels) = promoted(x=x, kernels=kernels)
    views = _views(_in_groups(x, groups), window)
    by_position = kernels.reshape(x.shape[0], groups, 1, *views[0].shape[3:], window.taps)
    by_tap = by_position.movedim(by_position.ndim - 1, 0).contiguous().unbind()
    y = functools.reduce(torch.add, map(torch.mul, views, by_tap))
    return cast(y.flatten(1, 2), dtype)


def correlation(a: Tensor, b: Tensor, max_displacement: Any, step: Any, groups: int) -> Tensor:
    window = checked(check_correlation, a, b, max_displacement, step, groups)
    dtype, (a, b) = promoted(a=a, b=b)
    a, views = _in_groups(a, groups), _views(_in_groups(b, groups), window)
    return cast(torch.stack([(a * view).mean(2) for view in views], 2).flatten(1, 2), dtype)


def locally_connected(
    x: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any, bias: Tensor | None = None
) -> Tensor:
    window = checked(check_locally_connected, x, weight, stride, padding, dilation, bias)
    dtype, (x, weight, bias) = promoted(x=x, weight=weight, bias=bias)
    rank = len(window.sizes)
    columns = _columns(x, window).permute(2, 1, 0).contiguous()
    y = torch.bmm(weight.flatten(rank + 1).flatten(0, rank - 1), columns).permute(2, 1, 0)
    return cast(add_bias(y.reshape(*y.shape[:2], *window.positions), bias), dtype)


def unfold(input: Tensor, kernel_size: Any, dilation: Any, padding: Any, stride: Any) -> Tensor:
    window = checked(unfolding.check_unfold, input, kernel_size, dilation, padding, stride)
    has_batch = input.ndim == len(window.sizes) + 2
    x = widen_floats(input)
    if _is_torchs(x, window):
        return cast(F.unfold(x, *_settings(window)), input.dtype)
    return cast(_columns(x, window) if has_batch else _columns(x[None], window)[0], input.dtype)


def fold(
    input: Tensor, output_size: Any, kernel_size: Any, dilation: Any, padding: Any, stride: Any
) -> Tensor:
    settings = kernel_size, dilation, padding, stride
    window = checked(unfolding.check_fold, input, output_size, *settings)
    if _is_torchs(input, window):
        return cast(F.fold(widen(input), window.sizes, *_settings(window)), input.dtype)
    padded = [size + 2 * pad for size, pad in zip(window.sizes, window.padding, strict=True)]
    corners = np.indices(window.positions).reshape(len(padded), -1).T * window.stride
    places = window.offsets()[:, None] + corners + window.padding
    index = np.ravel_multi_index(tuple(np.moveaxis(places, -1, 0)), padded).ravel()
    leading = *input.shape[:-2], input.shape[-2] // window.taps
    values = widen(input).reshape(*leading, index.size)
    sums = values.new_zeros(*leading, math.prod(padded))
    sums = sums.scatter_add(-1, constant(index, values).expand_as(values), values)
    inner: Any = (
        slice(pad, pad + size) for pad, size in zip(window.padding, window.sizes, strict=True)
    )
    return cast(sums.reshape(*leading, *padded)[..., *inner], input.dtype)


def _is_torchs(x: Tensor, window: Window) -> bool:
    """Torch's kernel would tie an exported graph to its sizes, and has no rule for `vmap`."""
    return len(window.sizes) == 2 and x.is_floating_point() and is_untraced(x)


def _settings(window: Window) -> tuple[Any, ...]:
    return window.kernel, window.dilation, window.padding, window.stride


def _in_groups(x: Tensor, groups: int) -> Tensor:
    return x.reshape(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])


def _views(x: Tensor, window: Window) -> list[Tensor]:
    """What each tap reads from the last axes."""
    amounts = [pad for pads in window.margins[::-1] for pad in pads]
    padded = F.pad(x, [max(pad, 0) for pad in amounts])
    if min(amounts) < 0:
        padded = F.pad(padded, [min(pad, 0) for pad in amounts])
    cuts = [
        [slice(i, i + 1 - span or None, stride) for i in range(0, span, dilation)]
        for span, stride, dilation in zip(window.spans, window.stride, window.dilation, strict=True)
    ]
    boxes: Iterable[Any] = itertools.product([...], *cuts)
    return [padded[box] for box in boxes]


def _columns(x: Tensor, window: Window) -> Tensor:
    """(batch, channels * taps, positions)."""
    return torch.stack(_views(x, window), 2).flatten(3).flatten(1, 2)
