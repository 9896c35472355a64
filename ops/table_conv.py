"""Patch expansion and convolution through a `TapTable`."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
from jax import Array, lax

from loopgrad.ops.pieces import multilinear
from loopgrad.ops.pieces.blocking import entries_per_step, per_image, sum_in_steps, sum_unrolled
from loopgrad.ops.pieces.checks import check_rank
from loopgrad.ops.pieces.dtypes import add_bias, contract, promote, widen
from loopgrad.ops.pieces.fusion import fence, row_major
from loopgrad.ops.pieces.gather import FixedMap
from loopgrad.ops.pieces.images import flat_planes, reshape, reshape_images
from loopgrad.ops.pieces.table_loops import TableLoops
from loopgrad.ops.taps import TapTable, check_image

_LARGEST_IN_CACHE = 1 << 16  # weights. A CPU leaves a larger product to XLA's matmul.


def expand_patches(x: Array, taps: TapTable) -> Array:
    """The kernel of `loopgrad.expand_patches`."""
    check_image(x, taps)
    return _expand(x, taps)


def table_conv(x: Array, taps: TapTable, weight: Array, bias: Array | None = None) -> Array:
    """The kernel of `loopgrad.table_conv`."""
    check_table_conv(x, taps, weight, bias)
    return _convolve(x, taps, weight, bias)


def check_table_conv(x: Array, taps: TapTable, weight: Array, bias: Array | None) -> None:
    check_image(x, taps)
    check_rank("weight", weight, "out channels", "in channels", "kernel height", "kernel width")
    wanted = (weight.shape[0], x.shape[1], *taps.kernel_size)
    if weight.shape != wanted:
        raise ValueError(
            f"`weight` has shape {weight.shape}, but `x` has {x.shape[1]} channels and `taps` "
            f"has kernel size {taps.kernel_size}. Pass a weight of shape {wanted}."
        )
    if bias is not None and bias.shape != wanted[:1]:
        raise ValueError(
            f"`bias` has shape {bias.shape}, but `weight` has {wanted[0]} output channels. "
            f"Pass a bias of shape {wanted[:1]}, or None."
        )


@functools.partial(jax.jit, static_argnums=1)
def _expand(x: Array, taps: TapTable) -> Array:
    (height, width), (kh, kw) = taps.output_shape, taps.kernel_size
    expanded = multilinear.apply(taps._by_patch, flat_planes(x))
    return reshape_images(expanded, x.shape[1], height * kh, width * kw)


@functools.partial(jax.jit, static_argnums=1)
def _convolve(x: Array, taps: TapTable, weight: Array, bias: Array | None) -> Array:
    x, weight, bias = promote(x=x, weight=weight, bias=bias)
    form = _TableConv(taps._by_position, math.prod(taps.kernel_size))
    matrix = weight.transpose(0, 2, 3, 1).reshape(len(weight), form.taps * x.shape[1])
    y = multilinear.apply(form, flat_planes(x), matrix)
    return add_bias(reshape_images(y, y.shape[1], *taps.output_shape), bias)


@dataclass(frozen=True)
class _TableConv:
    """Slots: x (batch, in, pixels), weight (out, taps * in) and y (batch, out, positions).

    Each kernel is one gather and one matmul per image. Channels go last for the gather, so that
    an index moves a whole vector.
    """

    reader: FixedMap
    taps: int
    slots = 3

    def solve(self, slot: int, others: Sequence[Array], blocked: bool) -> Array:
        kernel = (self._image_gradient, self._weight_gradient, self._forward)[slot]
        return kernel(others[0], others[1], blocked).astype(others[0].dtype)

    def _columns(self, image: Array) -> Array:
        read = fence(self.reader.read(row_major(fence(image.T)), -2))
        return reshape(read, self.reader.outputs // self.taps, self.taps * len(image))

    def _work(self, channels: int) -> int:
        return channels * self.reader.outputs

    def solve_in_tasks(self, slot: int, others: Sequence[Array], batch: int) -> Array:
        a, b = others
        outputs, channels = (
            (len(a), a.shape[1] // self.taps) if slot == 0 else (b.shape[2 - slot], a.shape[1])
        )
        if outputs * channels * self.taps > _LARGEST_IN_CACHE:
            return self.solve(slot, others, blocked=True)
        loops = TableLoops(self.reader, self.taps, channels, batch * len(a if slot else b))
        if slot == 1:
            return sum_unrolled(
                lambda each: each, lax.collapse(jax.vmap(loops.weight_gradient)(a, b), 0, 2)
            ).astype(a.dtype)
        if slot == 0:
            return jax.vmap(functools.partial(loops.image_gradient, widen(a)))(b)
        return jax.vmap(functools.partial(loops.forward, widen(b).T))(a)

    def _forward(self, x: Array, weight: Array, blocked: bool) -> Array:
        matrix = fence(weight.T)

        def one(image: Array) -> Array:
            return fence(contract("pk,ko->po", self._columns(image), matrix)).T.astype(x.dtype)

        return per_image(one, x, blocked=blocked, work=self._work(x.shape[1]))

    def _image_gradient(self, weight: Array, y: Array, blocked: bool) -> Array:
        channels = weight.shape[1] // self.taps

        def one(image: Array) -> Array:
            columns = reshape(
                contract("po,ok->pk", fence(image.T), weight), self.reader.outputs, channels
            )
            return row_major(fence(self.reader.sum_readers(columns, -2))).T

        return per_image(one, y, blocked=blocked, work=self._work(channels))

    def _weight_gradient(self, x: Array, y: Array, blocked: bool) -> Array:
        def some(images: Array, results: Array) -> Array:
            return contract("bop,bpk->bok", results, jax.vmap(self._columns)(images)).sum(0)

        if not blocked:
            return some(x, y)
        return sum_in_steps(some, x, y, step=entries_per_step(self._work(x.shape[1])))
