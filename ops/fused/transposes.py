"""Transpose in registers, where a nest's vectors lie across the rows of a buffer.

A gather moves one element at a time. But if neighbouring points take neighbouring elements, a
load of four from each row serves four points, after a few shuffles.
"""

from collections.abc import Sequence

from llvmlite import ir

from loopgrad.ops.fused.emit import I64, Emitter, Point, Value, type_of
from loopgrad.ops.fused.expressions import Buffer, Index

GROUP = 4  # points that share their loads or stores


def load(emitter: Emitter, points: Sequence[Point], buffer: Buffer, index: Index) -> list[Value]:
    """A vector for each point of a group."""
    count, width = len(points), points[0].width
    kind, size = ir.VectorType(type_of(buffer.dtype), count), buffer.dtype.itemsize
    rows = [
        emitter.builder.load(x, typ=kind, align=size)
        for x in _rows(emitter, points[0], buffer, index)[0]
    ]
    rows += rows[-1:] * (-width % GROUP)
    quarters = [_joined(emitter, rows[first::GROUP], GROUP) for first in range(GROUP)]
    return [emitter.pick(x, range(width)) for x in _transposed(emitter, quarters)[:count]]


def store(
    emitter: Emitter, points: Sequence[Point], buffer: Buffer, index: Index, values: Sequence[Value]
) -> None:
    """The inverse of `load`."""
    b, count, width, size = emitter.builder, len(points), points[0].width, buffer.dtype.itemsize
    rows, step = _rows(emitter, points[0], buffer, index)
    values = [emitter.spread(x, width) for x in values]
    if step == count < GROUP:  # The rows have no gaps between them.
        order = [k * width + i for i in range(width) for k in range(count)]
        b.store(emitter.pick(_joined(emitter, values, width), order), rows[0], align=size)
        return
    padded = [_joined(emitter, [x], width + -width % GROUP) for x in values]
    quarters = _transposed(emitter, padded + padded[-1:] * (GROUP - count))
    for i, row in enumerate(rows):
        start = i - i % GROUP
        b.store(emitter.pick(quarters[i % GROUP], range(start, start + count)), row, align=size)


def _rows(emitter: Emitter, point: Point, buffer: Buffer, index: Index) -> tuple[list[Value], int]:
    """A pointer for each element of a point's vector, and how far apart they lie."""
    first, step, _ = point.address(buffer, index)
    kind = type_of(buffer.dtype)
    return [
        emitter.builder.gep(first, [I64(i * step)], source_etype=kind) for i in range(point.width)
    ], step


def _joined(emitter: Emitter, parts: Sequence[Value], each: int) -> Value:
    """One vector, in which each part has `each` places."""
    size, count = each * len(parts), parts[0].type.count
    whole, *others = (
        emitter.pick(x, [min(i % each, count - 1) for i in range(size)]) for x in parts
    )
    for k, part in enumerate(others, 1):
        whole = emitter.pick(whole, [i + size * (i // each == k) for i in range(size)], part)
    return whole


def _transposed(emitter: Emitter, vectors: Sequence[Value]) -> list[Value]:
    """Four vectors are a row of 4x4 matrices, and each of those is transposed."""
    size = vectors[0].type.count

    def mixed(a: Value, b: Value, pattern: Sequence[int]) -> Value:
        places = [k // GROUP * size + k % GROUP for k in pattern]
        return emitter.pick(a, [start + k for start in range(0, size, GROUP) for k in places], b)

    low, high = (
        [mixed(a, b, pattern) for a, b in (vectors[:2], vectors[2:])]
        for pattern in ((0, 4, 1, 5), (2, 6, 3, 7))
    )
    return [
        mixed(a, b, pattern) for a, b in (low, high) for pattern in ((0, 1, 4, 5), (2, 3, 6, 7))
    ]
