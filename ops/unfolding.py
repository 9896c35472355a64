"""`unfold` and `fold`, which are each other's transposes."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array

from loopgrad.ops.pieces import copy_loops, multilinear
from loopgrad.ops.pieces.checks import is_sequence, like_torch, per_axis
from loopgrad.ops.pieces.images import reshape_images
from loopgrad.ops.pieces.separable import Axis, Separable
from loopgrad.ops.pieces.window import Window


def unfold(input: Array, kernel_size: Any, dilation: Any, padding: Any, stride: Any) -> Array:
    """The kernel of `loopgrad.unfold`."""
    window = check_unfold(input, kernel_size, dilation, padding, stride)
    has_batch = input.ndim == len(window.sizes) + 2
    return _unfold(input, window) if has_batch else _unfold(input[None], window)[0]


def fold(
    input: Array, output_size: Any, kernel_size: Any, dilation: Any, padding: Any, stride: Any
) -> Array:
    """The kernel of `loopgrad.fold`."""
    window = check_fold(input, output_size, kernel_size, dilation, padding, stride)
    return _fold(input, window) if input.ndim == 3 else _fold(input[None], window)[0]


@like_torch
def check_unfold(
    input: Array, kernel_size: Any, dilation: Any, padding: Any, stride: Any
) -> Window:
    rank = _rank(kernel_size, dilation, padding, stride, default=max(2, input.ndim - 2))
    _check_input(input, rank + 1, f"channels and {rank} spatial axes")
    return Window.of(input.shape[-rank:], kernel_size, stride, dilation, padding)


@like_torch
def check_fold(
    input: Array, output_size: Any, kernel_size: Any, dilation: Any, padding: Any, stride: Any
) -> Window:
    rank = _rank(output_size, kernel_size, dilation, padding, stride, default=2)
    _check_input(input, 2, "channels * taps and positions")
    sizes = per_axis("output_size", output_size, rank)
    window = Window.of(sizes, kernel_size, stride, dilation, padding)
    positions = math.prod(window.positions)
    if input.shape[-2] % window.taps != 0 or input.shape[-1] != positions:
        raise ValueError(
            f"`input` has shape {input.shape}, but `kernel_size` {window.kernel} on an "
            f"`output_size` of {sizes} needs it to end in (channels * {window.taps}, {positions}). "
            "Pass the settings that it was unfolded with."
        )
    return window


def _rank(*settings: Any, default: int) -> int:
    """The first setting that has an entry for each axis says how many there are."""
    return next((len(value) for value in settings if is_sequence(value) and value), default)


def _check_input(input: Array, axes: int, names: str) -> None:
    if input.ndim not in (axes, axes + 1) or 0 in input.shape[-axes:]:
        raise ValueError(
            f"`input` has shape {input.shape}, but it needs {names}, none of them empty, after an "
            "optional batch axis. Reshape it, or give each setting an entry per spatial axis."
        )


@functools.partial(jax.jit, static_argnums=1)
def _unfold(x: Array, window: Window) -> Array:
    return multilinear.apply(_Columns(window), x)


@functools.partial(jax.jit, static_argnums=1)
def _fold(columns: Array, window: Window) -> Array:
    return multilinear.apply(_Columns(window), columns, slot=0)


@dataclass(frozen=True)
class _Columns:
    """Slots: images (batch, channels, *sizes) and columns (batch, channels * taps, positions)."""

    window: Window
    slots = 2

    def solve(self, slot: int, others: Sequence[Array], blocked: bool) -> Array:
        (x,), window = others, self.window
        gather = Separable(tuple(map(Axis.of, window.tables(), window.sizes)))
        if slot == 1:
            return reshape_images(gather(x), x.shape[1] * window.taps, math.prod(window.positions))
        shape = x.shape[1] // window.taps, *window.kernel, *window.positions
        return gather.transposed(reshape_images(x, *shape))

    def solve_in_tasks(self, slot: int, others: Sequence[Array], batch: int) -> Array:
        (x,), window = others, self.window
        planes = x if slot else x.reshape(len(x), -1, window.taps, *window.positions)
        if not copy_loops.have_work(planes, planes.ndim - 2, batch):
            return self.solve(slot, others, blocked=True)
        if slot == 1:
            return copy_loops.unfolded(x, window).reshape(len(x), -1, math.prod(window.positions))
        return copy_loops.folded(planes, window)
