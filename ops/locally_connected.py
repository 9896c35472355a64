"""A convolution whose weights are not shared between positions."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from loopgrad.ops.fused import tasks
from loopgrad.ops.fused.tasks import part, put, stored
from loopgrad.ops.pieces import multilinear
from loopgrad.ops.pieces.blocking import CARD_STEP_BYTES
from loopgrad.ops.pieces.checks import check_entries, check_shape, check_spatial
from loopgrad.ops.pieces.dtypes import accumulator, add_bias, contract, promote, widen
from loopgrad.ops.pieces.fusion import fence
from loopgrad.ops.pieces.gather import Gather
from loopgrad.ops.pieces.permute import permute
from loopgrad.ops.pieces.window import Window

_POSITIONS_PER_TASK, _CHANNELS_PER_TASK = 8, 16


def locally_connected(
    x: Array,
    weight: Array,
    stride: int | Sequence[int],
    padding: int | Sequence[int],
    dilation: int | Sequence[int],
    bias: Array | None = None,
) -> Array:
    """The kernel of `loopgrad.locally_connected`."""
    window = check_locally_connected(x, weight, stride, padding, dilation, bias)
    return _connect(x, weight, bias, window)


def check_locally_connected(
    x: Array, weight: Array, stride: Any, padding: Any, dilation: Any, bias: Array | None
) -> Window:
    check_spatial("x", x)
    rank = x.ndim - 2
    if weight.ndim != 2 * rank + 2:
        raise ValueError(
            f"`weight` has shape {weight.shape}, but `x` has {rank} spatial axes. Reshape it to "
            "(*positions, out channels, in channels, *kernel size)."
        )
    window = Window.of(x.shape[2:], weight.shape[-rank:], stride, dilation, padding)
    check_entries((*window.positions, window.taps))
    outputs, reason = weight.shape[rank], f"`x` of shape {x.shape} has {window.positions} positions"
    check_shape("weight", weight, (*window.positions, outputs, x.shape[1], *window.kernel), reason)
    check_shape("bias", bias, (outputs, *window.positions), reason)
    return window


@functools.partial(jax.jit, static_argnums=3)
def _connect(x: Array, weight: Array, bias: Array | None, window: Window) -> Array:
    x, weight, bias = promote(x=x, weight=weight, bias=bias)
    positions, outputs = window.positions, weight.shape[len(window.sizes)]
    margins = [(0, 0), *((pad, pad) for pad in window.padding), (0, 0)]
    padded = fence(jnp.pad(permute(x, (*range(1, x.ndim), 0)), margins))
    matrices = weight.reshape(math.prod(positions), outputs, x.shape[1] * window.taps)
    y = multilinear.apply(_Unshared(window), padded, matrices)
    return add_bias(permute(y, (2, 1, 0)).reshape(x.shape[0], outputs, *positions), bias)


@dataclass(frozen=True)
class _Unshared:
    """Slots: x (in, *padded sizes, batch), weight (positions, out, in * taps) and y (positions,
    out, batch).

    The batch comes last, so that a tap reads a vector and a position is one matmul. XLA's
    form gathers the windows for a band of the first axis at a time.
    """

    window: Window
    slots = 3

    def solve(self, slot: int, others: Sequence[Array], blocked: bool) -> Array:
        a, b = others
        window, rows = self.window, self.window.positions[0]
        per_row = math.prod(window.positions[1:])
        terms = a.shape[2] if slot == 0 else len(a) * window.taps
        columns = per_row * terms * (b if slot < 2 else a).shape[-1]
        most = CARD_STEP_BYTES // accumulator(a.dtype).itemsize
        if isinstance(columns, int):
            height = min(rows, max(1, most // max(1, columns)))
        else:  # The batch is symbolic. A band then has as many columns as the image has values.
            height = -(-rows // window.taps)
        band = (self._image_gradient, self._weight_gradient, self._forward)[slot]
        axis, pitch, size = (
            (1, window.stride[0], self._padded[0]) if slot == 0 else (0, per_row, rows * per_row)
        )
        first = rows % height or height

        def step(i: Array, whole: Array) -> Array:
            row = first + i * height
            made = band(a, b, row, height)
            if slot == 0:  # These bands overlap.
                made += lax.dynamic_slice_in_dim(whole, row * pitch, made.shape[axis], axis)
            return lax.dynamic_update_slice_in_dim(whole, made, row * pitch, axis)

        start = band(a, b, jnp.int32(0), first)
        widths = [(0, (size - n) * (i == axis)) for i, n in enumerate(start.shape)]
        whole = lax.fori_loop(0, (rows - first) // height, step, jnp.pad(start, widths))
        return whole.astype(a.dtype)

    def solve_in_tasks(self, slot: int, others: Sequence[Array], batch: int) -> Array:
        (a, b), window = others, self.window
        positions, taps = math.prod(window.positions), window.taps
        table = self._gather(window.positions[0]).index.reshape(positions, taps)
        pixels, channels = jnp.asarray(table, np.uint32), len(a) if slot else a.shape[2] // taps
        images = a.reshape(len(a), -1, a.shape[-1])  # unless it is the weights

        def columns(position: Array) -> Array:
            return widen(jnp.take(images, part(pixels, position), 1, mode="clip")).reshape(
                channels * taps, -1
            )

        def forward(position: Array) -> Array:
            return widen(part(b, position)) @ stored(columns(position))

        def weight_gradient(position: Array) -> Array:
            return widen(part(b, position)) @ stored(stored(columns(position)).T)

        def by_positions(place: list[Array], result: Array) -> Array:
            def one(i: Array, result: Array) -> Array:
                position = jnp.minimum(place[0] * _POSITIONS_PER_TASK + i, positions - 1)
                return put(result, (weight_gradient, forward)[slot - 1](position), position)

            return tasks.repeat(_POSITIONS_PER_TASK, one, result)

        if slot:
            shape = positions, b.shape[1], channels * taps if slot == 1 else a.shape[-1]
            grid = (-(-positions // _POSITIONS_PER_TASK),)
            return tasks.in_tasks(by_positions, grid, jax.ShapeDtypeStruct(shape, a.dtype))
        blocks, block = tasks.pieces(channels, _CHANNELS_PER_TASK)
        shape = channels, math.prod(self._padded), b.shape[2]

        def by_channels(place: list[Array], x: Array) -> Array:
            first = jnp.minimum(place[0] * block, channels - block)

            def add(position: Array, total: Array) -> Array:
                weights = widen(part(a, position, None, (first * taps, block * taps)))
                terms = (weights.T @ widen(part(b, position))).reshape(block, taps, -1)
                return total.at[:, part(pixels, position)].add(terms, mode="clip")

            zeros = jnp.zeros((block, *shape[1:]), accumulator(a.dtype))
            return put(x, tasks.repeat(positions, add, zeros), first)

        x = tasks.in_tasks(by_channels, (blocks,), jax.ShapeDtypeStruct(shape, a.dtype))
        return x.reshape(channels, *self._padded, b.shape[2])

    @property
    def _padded(self) -> tuple[int, ...]:
        return tuple(n + 2 * p for n, p in zip(self.window.sizes, self.window.padding, strict=True))

    def _reach(self, height: int) -> int:
        return (height - 1) * self.window.stride[0] + self.window.spans[0]

    def _gather(self, height: int) -> Gather:
        """What a band reads, in the order (positions, taps)."""
        window = self.window
        sizes = (self._reach(height), *self._padded[1:])
        positions = np.indices((height, *window.positions[1:])).reshape(len(sizes), -1).T
        pixels = positions[:, None] * window.stride + window.offsets() + window.padding
        flat = np.ravel_multi_index(tuple(np.moveaxis(pixels, -1, 0)), sizes)
        return Gather(flat.ravel(), math.prod(sizes))

    def _part(self, x: Array, row: Array, height: int) -> Array:
        per_row = math.prod(self.window.positions[1:])
        return lax.dynamic_slice_in_dim(x, row * per_row, height * per_row)

    def _columns(self, x: Array, row: Array, height: int) -> Array:
        """(positions, in * taps, batch)."""
        channels, batch, taps = x.shape[0], x.shape[-1], self.window.taps
        gather = self._gather(height)
        band = lax.dynamic_slice_in_dim(x, row * self.window.stride[0], self._reach(height), 1)
        read = gather.read(band.reshape(channels, gather.sources, batch), -2)
        by_position = read.reshape(channels, gather.outputs // taps, taps, batch).swapaxes(0, 1)
        return by_position.reshape(gather.outputs // taps, channels * taps, batch)

    def _forward(self, x: Array, weight: Array, row: Array, height: int) -> Array:
        matrices = self._part(weight, row, height)
        return contract("pok,pkb->pob", matrices, self._columns(x, row, height))

    def _weight_gradient(self, x: Array, y: Array, row: Array, height: int) -> Array:
        results, columns = self._part(y, row, height), self._columns(x, row, height)
        return contract("pob,pkb->pok", results, columns, replicated=True)

    def _image_gradient(self, weight: Array, y: Array, row: Array, height: int) -> Array:
        taps, batch = self.window.taps, y.shape[-1]
        channels = weight.shape[2] // taps
        columns = contract("pok,pob->pkb", *(self._part(v, row, height) for v in (weight, y)))
        by_channel = columns.reshape(len(columns), channels, taps, batch).swapaxes(0, 1)
        sums = self._gather(height).sum_readers(lax.collapse(by_channel, 1, 3), -2)
        return sums.reshape(channels, self._reach(height), *self._padded[1:], batch)
