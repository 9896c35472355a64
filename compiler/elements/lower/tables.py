"""The cheapest way to read a table of positions from a flat array.

Axes along which the table is affine become reshapes, slices and transposes. What is left becomes
one gather over the remaining axes, whose backward is a gather too.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from loopgrad.ops.pieces import multilinear
from loopgrad.ops.pieces.gather import Gather, RowGather
from loopgrad.ops.pieces.permute import permute

EMPTY = -1  # a table entry that stands for zero

_SHORTEST_ROW = 16
_SMALLEST_TILING = 1 << 18  # Fewer elements do not repay `permute`.

Axis = tuple[int, int]  # size and stride


@dataclass(frozen=True, eq=False)
class Read:
    """A table, factored. `axes` are the affine ones; the gather's comes last."""

    shape: tuple[int, ...]
    offset: int
    axes: tuple[Axis, ...]
    gather: Gather | None
    sizes: tuple[int, ...]  # of the affine axes, then of the gathered ones
    order: tuple[int, ...]  # which of those comes where in the table
    is_result: bool

    def _takes_rows(self) -> bool:
        """Whether the table's last axes are affine and long, so that an index can move a vector."""
        last = itertools.takewhile(lambda i: i < len(self.axes) - 1, reversed(self.order))
        return math.prod(self.sizes[i] for i in last) >= _SHORTEST_ROW

    def __call__(self, flat: Array) -> Array:
        x = _strided(flat, self.offset, self.axes, self.is_result and self.gather is None)
        if self.gather is not None and self._takes_rows():
            rows = lax.optimization_barrier(jnp.moveaxis(x, -1, 0).reshape(x.shape[-1], -1))
            rows = multilinear.apply(RowGather(self.gather), rows)
            x = jnp.moveaxis(rows.reshape(-1, *x.shape[:-1]), 0, -1)
        elif self.gather is not None:
            x = multilinear.apply(self.gather, x)
        return x.reshape(self.sizes).transpose(self.order).reshape(self.shape)

    def __str__(self) -> str:
        if self.gather is None:
            return "reshape, transpose and slice (the indices are affine)"
        shared = math.prod(size for size, _ in self.axes[:-1])
        entries = f"{self.gather.index.size:,} entries for {shared:,} planes"
        return f"a gather of {entries} (the indices are not affine)"


def plan_read(table: np.ndarray, is_result: bool = False) -> Read:
    """Factor a non-empty table that has at least one entry that is not `EMPTY`.

    A program's result is written to memory in any case, so it may take a pass of its own. An
    operand is quicker where XLA fuses it with its reader.
    """
    factors, rest = factor(table)
    affine = {i: (size, stride) for i, (size, stride) in enumerate(factors) if stride is not None}
    listed = [i for i in range(len(factors)) if i not in affine]
    while True:
        present = rest[rest != EMPTY]
        low = int(present.min())
        step = int(np.gcd.reduce(present - low)) or 1
        span = (int(present.max()) - low) // step + 1
        clash = _overlapping(affine, (span, step))
        if clash is None:
            break
        size, stride = affine.pop(clash)
        listed.append(clash)
        rest = np.where(rest[..., None] == EMPTY, EMPTY, rest[..., None] + stride * np.arange(size))
    axes, flat = tuple(affine.values()), rest.ravel()
    gather = Gather(np.where(flat == EMPTY, EMPTY, (flat - low) // step), span) if listed else None
    arranged = [*affine, *listed]
    return Read(
        shape=table.shape,
        offset=low,
        axes=(*axes, (span, step)) if listed else axes,
        gather=gather,
        sizes=tuple(factors[i][0] for i in arranged),
        order=tuple(np.argsort(arranged).tolist()),
        is_result=is_result,
    )


def factor(table: np.ndarray) -> tuple[list[tuple[int, int | None]], np.ndarray]:
    """Split the axes into (size, stride), with no stride where the table is not affine.

    Also returns the table at the start of every affine axis.
    """
    factors: list[tuple[int, int | None]] = []
    axis, table = 0, table.squeeze()
    while axis < table.ndim:
        size, stride = table.shape[axis], _stride(table, axis)
        if stride is not None:
            factors.append((size, stride))
            table = table[(slice(None),) * axis + (0, ...)]
        elif (split := next(_splits(table, axis), None)) is not None:
            table = split
        else:
            factors.append((size, None))
            axis += 1
            continue
        table = np.ascontiguousarray(table).reshape(table.shape)
    return factors, table


def divisors(n: int) -> list[int]:
    """In rising order."""
    small = [d for d in range(1, math.isqrt(n) + 1) if n % d == 0]
    return sorted({*small, *(n // d for d in small)})


def _splits(table: np.ndarray, axis: int) -> Iterator[np.ndarray]:
    """Ways to split an axis in two of which one is affine, the longest such first."""
    size = table.shape[axis]
    for length in divisors(size)[-2:0:-1]:
        for at, sizes in ((axis + 1, (size // length, length)), (axis, (length, size // length))):
            split = table.reshape(*table.shape[:axis], *sizes, *table.shape[axis + 1 :])
            if _stride(split, at) is not None:
                yield split


def _stride(table: np.ndarray, axis: int) -> int | None:
    moved = np.moveaxis(table, axis, 0)
    # Small corners come first, since most candidates fail there.
    for limit in (4, 32, None):
        part = moved[(slice(limit),) * moved.ndim]
        first = part[:1]
        present = first != EMPTY
        stride = int((part[1:2][present][:1] - first[present][:1]).sum())
        steps = (
            (stride * np.arange(len(part))).astype(part.dtype).reshape(-1, *[1] * (part.ndim - 1))
        )
        wanted = first + steps
        if not present.all():
            if wanted.min(where=present, initial=0) < 0:
                return None
            wanted = np.where(present, wanted, EMPTY)
        elif first.min() + steps.min() < 0:
            return None
        if not np.array_equal(part, wanted):
            return None
    return stride


def _overlapping(affine: dict[int, Axis], gathered: Axis) -> int | None:
    """An affine axis that keeps the axes from nesting as those of a reshape do."""
    axes = {**affine, -1: gathered}
    moving = sorted((i for i, (n, s) in axes.items() if n > 1 and s), key=lambda i: abs(axes[i][1]))
    reach = 1
    for count, i in enumerate(moving):
        size, stride = axes[i]
        if abs(stride) < reach:
            return min(
                (j for j in moving[max(0, count - 1) : count + 1] if j >= 0),
                key=lambda j: axes[j][0],
            )
        reach += (size - 1) * abs(stride)
    return None


def _strided(flat: Array, offset: int, axes: tuple[Axis, ...], is_stored: bool) -> Array:
    """`as_strided`, for axes that nest."""
    offset += sum((size - 1) * stride for size, stride in axes if stride < 0)
    moving = [i for i, (size, stride) in enumerate(axes) if size > 1 and stride]
    moving.sort(key=lambda i: -abs(axes[i][1]))
    x = flat
    for count, i in enumerate(moving):
        size, stride = axes[i][0], abs(axes[i][1])
        reach = 1 + sum((axes[j][0] - 1) * abs(axes[j][1]) for j in moving[count + 1 :])
        inner = offset % stride if offset % stride + reach <= stride else 0
        x = x[..., offset - inner : offset - inner + size * stride]
        if missing := size * stride - x.shape[-1]:
            x = jnp.pad(x, [(0, 0)] * count + [(0, missing)])
        x, offset = x.reshape(*x.shape[:-1], size, stride), inner
    x, order = x[..., offset], np.argsort(moving).tolist()
    is_own_pass = is_stored and x.size == flat.size >= _SMALLEST_TILING and _is_tiling(order)
    x = permute(x, order) if is_own_pass else x.transpose(order)
    x = x.reshape([size if i in moving else 1 for i, (size, _) in enumerate(axes)])
    x = jnp.flip(x, [i for i, (_, stride) in enumerate(axes) if stride < 0])
    return jnp.broadcast_to(x, [size for size, _ in axes])


def _is_tiling(order: list[int]) -> bool:
    """Whether an order of axes does more than transpose matrices, which XLA does well itself."""
    return sum(axis != before + 1 for before, axis in itertools.pairwise([-1, *order])) > 2
