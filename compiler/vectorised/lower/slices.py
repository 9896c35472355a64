"""Read at an index that the loops alone decide, by slices, reshapes and fixed tables."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from loopgrad.compiler.vectorised.ir.formulas import Axis, sizes
from loopgrad.compiler.vectorised.ir.strides import Digit, Line, Lookup, Strides
from loopgrad.compiler.vectorised.lower.lanes import Lanes
from loopgrad.ops.pieces import multilinear
from loopgrad.ops.pieces.gather import Gather, RowGather
from loopgrad.ops.pieces.permute import permute


def read(x: Array, strides: Strides, order: Sequence[Any] = ()) -> Lanes:
    """It is linear, and gives zeros outside `x`. Its labels are the axes, in `order` if given."""
    labels: list[Any] = [*range(x.ndim)]
    for lookup in strides.lookups:
        x, labels = _looked_up(x, labels, lookup)
    x, labels = _tapped(x, labels, strides.lines)
    unread = [digit for parts in strides.digits.values() for digit in parts if digit not in labels]
    if unread:
        x, labels = jnp.broadcast_to(x, [*(d.size for d in unread), *x.shape]), [*unread, *labels]
    found = [*dict.fromkeys(y.axis if isinstance(y, Digit) else y for y in labels[::-1])][::-1]
    axes: list[Axis] = sorted(found, key=order.index) if order else found
    moves = [labels.index(part) for axis in axes for part in strides.digits.get(axis, [axis])]
    return Lanes(
        (x if moves == sorted(moves) else permute(x, moves)).reshape(sizes(axes)), (*axes,)
    )


def _looked_up(x: Array, labels: list[Any], lookup: Lookup) -> tuple[Array, list[Any]]:
    chosen = [labels.index(dim) for dim in lookup.dims]
    others = [i for i in range(x.ndim) if i not in chosen]
    gather = Gather(lookup.table.values.ravel(), math.prod(x.shape[i] for i in chosen))
    kept, shape = [labels[i] for i in others], [x.shape[i] for i in others]
    if others and max(chosen) < min(others):
        rows = multilinear.apply(
            RowGather(gather), x.transpose(chosen + others).reshape(gather.sources, -1)
        )
        return rows.reshape(*lookup.table.values.shape, *shape), [*lookup.table.axes, *kept]
    columns = multilinear.apply(gather, x.transpose(others + chosen).reshape(*shape, -1))
    return columns.reshape(*shape, *lookup.table.values.shape), [*kept, *lookup.table.axes]


def _tapped(x: Array, labels: list[Any], lines: list[Line]) -> tuple[Array, list[Any]]:
    """The taps come first, where a sum over them is a sum of whole slices."""
    digits, parts = [digit for line in lines for digit, _ in line.taps], []
    for position in itertools.product(*(range(digit.size) for digit in digits)):
        at = dict(zip(digits, position, strict=True))
        offsets = {
            y.dim: y.offset + sum(at[digit] * stride for digit, stride in y.taps) for y in lines
        }
        parts.append(_along(x, labels, [y._replace(offset=offsets[y.dim]) for y in lines]))
    if not digits:
        return parts[0]
    (first, names), stack = parts[0], jnp.stack([part for part, _ in parts])
    return stack.reshape(*(digit.size for digit in digits), *first.shape), [*digits, *names]


def _along(x: Array, labels: list[Any], lines: list[Line]) -> tuple[Array, list[Any]]:
    """Give each line's dimension up for one for each of its steps, the longest first."""
    backwards = [digit for line in lines for digit, stride in line.steps if stride < 0]
    left = {
        y.dim: (
            y.offset + sum((d.size - 1) * min(n, 0) for d, n in y.steps),
            [(d, abs(n)) for d, n in y.steps],
        )
        for y in lines
    }
    while left:
        cuts, made = [], list[tuple[Any, int]]()
        for label, size in zip(labels, x.shape, strict=True):
            offset, steps = left.pop(label, (0, [(label, 1)]))
            if not steps:
                cuts.append((offset, 1, 1))
                continue
            (digit, stride), *inner = steps
            count = size if digit is label else digit.size
            made.append((digit, count))
            if not inner:
                cuts.append((offset, count, stride))
                continue
            reach = sum((other.size - 1) * step for other, step in inner)
            shift = offset % stride if offset % stride + reach < stride else 0
            cuts.append((offset - shift, count * stride, 1))
            made.append((label, stride))
            left[label] = shift, inner
        x, labels = _cut(x, cuts).reshape([size for _, size in made]), [label for label, _ in made]
    return jnp.flip(x, [*map(labels.index, backwards)]) if backwards else x, labels


def _cut(x: Array, cuts: list[tuple[int, int, int]]) -> Array:
    """A start, a count and a stride for each dimension. XLA fuses one slice better than several."""
    starts, counts, strides = np.transpose(cuts)
    stops = starts + (counts - 1) * strides + 1
    before, after = np.maximum(-starts, 0), np.maximum(stops - x.shape, 0)
    if before.any() or after.any():
        x = jnp.pad(x, np.stack([before, after], 1))
    return lax.slice(x, (starts + before).tolist(), (stops + before).tolist(), strides.tolist())
