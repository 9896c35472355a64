"""Surround an image with a constant, or with copies of its own pixels."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from loopgrad.ops.pieces import copy_loops, multilinear
from loopgrad.ops.pieces.blocking import sum_of
from loopgrad.ops.pieces.dtypes import widen
from loopgrad.ops.pieces.fusion import fence
from loopgrad.ops.pieces.gather import Gather

Widths = tuple[tuple[int, int], ...]  # before and after, for the last axes in their order


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def with_margins(x: Array, widths: Widths, filler: bytes) -> Array:
    """Pad with the value whose bytes those are. A negative width crops."""
    return multilinear.apply(_Margins(widths, filler), x)


@with_margins.defjvp
def _margins_jvp(
    widths: Widths, filler: bytes, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    zeros = _Margins(widths, bytes(len(filler)))
    return with_margins(*primals, widths, filler), multilinear.apply(zeros, *tangents)


@dataclass(frozen=True)
class _Margins:
    """Slots: the image, and the padded image. It is linear only if the filler is zero."""

    widths: Widths
    filler: bytes
    slots = 2

    def solve(self, slot: int, others: Sequence[Array], blocked: bool) -> Array:
        (x,), widths = others, [(*pair, 0) for pair in self._widths(slot)]
        return lax.pad(x, self._filler(x), [(0, 0, 0)] * (x.ndim - len(widths)) + widths)

    def solve_in_tasks(self, slot: int, others: Sequence[Array], batch: int) -> Array:
        (x,), axes = others, []
        widths = [*itertools.dropwhile(lambda pair: not any(pair), self._widths(slot))]
        if not (widths and copy_loops.have_work(x, len(widths), batch)):
            return self.solve(slot, others, blocked=True)
        for size, (before, after) in zip(x.shape[-len(widths) :], widths, strict=True):
            start, kept = max(before, 0), size + min(before, 0) + min(after, 0)
            runs = (0, start, None), (start, kept, start - before), (start + kept, after, None)
            axes.append([copy_loops.Run(*run) for run in runs if run[1] > 0])
        return copy_loops.extended(x, axes, self._filler(x))

    def _widths(self, slot: int) -> Widths:
        return self.widths if slot else tuple((-before, -after) for before, after in self.widths)

    def _filler(self, x: Array) -> np.ndarray:
        return np.frombuffer(self.filler, x.dtype).reshape(())


def with_borders(x: Array, tables: Sequence[np.ndarray]) -> Array:
    """Index each of the last axes with its table, most of which is one run of pixels."""
    if not all(map(len, tables)):
        return jnp.zeros((*x.shape[: -len(tables)], *map(len, tables)), x.dtype)
    return multilinear.apply(_Borders(tuple(map(Gather, tables, x.shape[-len(tables) :]))), x)


@dataclass(frozen=True)
class _Borders:
    """Slots: the image, and the image with its borders."""

    axes: tuple[Gather, ...]
    slots = 2

    def solve(self, slot: int, others: Sequence[Array], blocked: bool) -> Array:
        (x,) = others
        if slot == 0:
            return self._fold_in(widen(x), -1).astype(x.dtype)
        for axis, gather in enumerate(self.axes, -len(self.axes)):
            x = gather.read(x, axis)
        return x

    def solve_in_tasks(self, slot: int, others: Sequence[Array], batch: int) -> Array:
        (x,), axes = others, [copy_loops.runs_in(gather.index) for gather in self.axes]
        if not copy_loops.have_work(x, len(axes), batch):
            return self.solve(slot, others, blocked=True)
        sizes = tuple(gather.sources for gather in self.axes)
        return copy_loops.extended(x, axes) if slot else copy_loops.folded_in(x, axes, sizes)

    def _fold_in(self, y: Array, axis: int) -> Array:
        """The run is a slice, and the strips beside it are small. So the sum is one pass."""
        if -axis > len(self.axes):
            return y
        index, size = self.axes[axis].index, self.axes[axis].sources
        ends = np.flatnonzero(np.diff(index, prepend=-2, append=-2) != 1)
        longest = np.diff(ends).argmax()
        start, stop = map(int, ends[longest : longest + 2])

        def part(first: int, end: int) -> Array:
            low, high = int(index[first:end].min()), int(index[first:end].max()) + 1
            total = self._fold_in(lax.slice_in_dim(y, first, end, axis=axis), axis - 1)
            if first != start:
                strip = Gather(index[first:end] - low, high - low)
                total = fence(strip.sum_readers(fence(total), axis))
            widths = [(0, 0)] * y.ndim
            widths[axis] = low, size - high
            return jnp.pad(total, widths)

        spans = (start, stop), (0, start), (stop, len(index))
        return sum_of(part(*span) for span in spans if span[0] < span[1])
