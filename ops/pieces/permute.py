"""Transposes, in the forms that are quick on a CPU."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax import Array

from loopgrad.ops.fused import tasks
from loopgrad.ops.pieces import multilinear

_FEWEST = 1 << 16  # elements that repay a pass of their own
_TILE = 1 << 16  # elements of a task, which stay in a core's cache


def permute(x: Array, order: Sequence[int]) -> Array:
    """`x.transpose(order)`, on a CPU in a pass of its own."""
    return multilinear.apply(_Permute(tuple(order)), x)


def transposed(x: Array) -> Array:
    """Swap the last two axes, as between planes and rows of channels."""
    return permute(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


@dataclass(frozen=True)
class _Permute:
    order: tuple[int, ...]
    slots, fusing_slots = 2, (0, 1)

    def solve(self, slot: int, others: Sequence[Array], blocked: bool) -> Array:
        return others[0].transpose(self._order(slot))

    def _order(self, slot: int) -> list[int]:
        return [*self.order] if slot else np.argsort(self.order).tolist()

    def solve_in_tasks(self, slot: int, others: Sequence[Array], batch: int) -> Array:
        (x,), order = others, self._order(slot)
        shape, moves = _simplified(x.shape, order)
        if batch * x.size < _FEWEST or len(moves) < 2:
            return x.transpose(order)
        tile, source = _tile(shape, moves), x.reshape(shape)

        def move(place: list[Array], y: Array) -> Array:
            starts = {axis: i * tile[axis] for axis, i in zip(moves, place, strict=True)}
            block = tasks.part(source, *((starts[axis], size) for axis, size in enumerate(tile)))
            return tasks.put(y, block.transpose(moves), *starts.values())

        grid = tuple(-(-shape[axis] // tile[axis]) for axis in moves)
        y = tasks.in_tasks(move, grid, jax.ShapeDtypeStruct([shape[i] for i in moves], x.dtype))
        return y.reshape([x.shape[axis] for axis in order])


def _simplified(shape: Sequence[int], order: list[int]) -> tuple[list[int], list[int]]:
    """Without axes of size 1, and with one axis for any that stay side by side."""
    kept = [axis for axis, size in enumerate(shape) if size > 1]
    places = enumerate(axis for axis in order if axis in kept)
    groups = itertools.groupby(places, lambda pair: kept.index(pair[1]) - pair[0])
    runs = [[axis for _, axis in group] for _, group in groups]
    sizes = [math.prod(shape[axis] for axis in run) for run in sorted(runs)]
    return sizes, [*map(sorted(runs).index, runs)]


def _tile(shape: list[int], order: list[int]) -> list[int]:
    """A block whose stretches in memory are about as long on the way in as on the way out."""
    tile = [1] * len(shape)

    def stretch(axes: Sequence[int]) -> tuple[int, int]:
        """Its length, and the axis that ends it."""
        last = next(i for i, axis in enumerate(axes) if tile[axis] < shape[axis])
        return math.prod(tile[axis] for axis in axes[: last + 1]), axes[last]

    while math.prod(tile) < min(_TILE, math.prod(shape)):
        _, axis = min(stretch(range(len(shape))[::-1]), stretch(order[::-1]))
        tile[axis] = min(2 * tile[axis], shape[axis])
    return [
        tasks.pieces(size, most, 16)[1] if most >= 16 else most
        for size, most in zip(shape, tile, strict=True)
    ]
