"""Find a cost volume: the dot product of one image with another, at each of a loop's shifts.

    for i0 < 9:                                   v0 = correlate(b0, b1, ...)
      v1 = b1[a, b, c - 4 + i0]          ──►      for i0 < 9:
      v2 = sum(mul(b0, v1), [1])                    v2 = v0[i0, a, b]

The kernel of `loopgrad.correlation` then does the work, and never writes out the shifted copies.
"""

import math
from typing import Any, NamedTuple

from loopgrad.compiler.ir.graphs import Call, Value
from loopgrad.compiler.ir.primitives import CORRELATE
from loopgrad.compiler.vectorised.ir import statements as ir
from loopgrad.compiler.vectorised.ir.formulas import Axis, Formula
from loopgrad.compiler.vectorised.ir.statements import Buffer, Place, Program, Statement
from loopgrad.compiler.vectorised.passes import flow

_FEWEST_SHIFTS = 4


class _Shift(NamedTuple):
    """Along one dimension, iteration `i` reads `offset + i * stride` cells further on."""

    loop: Axis | None = None
    stride: int = 1
    offset: int = 0

    @property
    def size(self) -> int:
        return 1 if self.loop is None else self.loop.size

    @property
    def least(self) -> int:
        return self.offset + min(0, self.stride * (self.size - 1))

    @property
    def tap(self) -> Formula:
        """Its number, counting from the least shift."""
        steps = Formula() if self.loop is None else Formula.of(self.loop)
        return steps if self.stride > 0 else Formula(self.size - 1) - steps


def with_correlations(program: Program) -> Program:
    makers, written = flow.makers(program.statements), flow.written(program.statements)
    sums = (x for x in program.statements if isinstance(x, ir.Apply) and x.loops)
    found = {x: _correlation(x, makers, written) for x in sums if x.call.op.name in ("sum", "mean")}
    return flow.rewritten(program, {x: new for x, new in found.items() if new})


def _correlation(
    total: ir.Apply, makers: dict[Any, Statement], written: set[Any]
) -> list[Statement]:
    """The statements that replace a sum, or none."""
    (terms,), (out,) = total.operands, total.call.outs
    product = makers[_before_reshape(terms, makers, written)]
    if not (isinstance(product, ir.Apply) and product.call.op.name == "mul" and flow.is_float(out)):
        return []
    images = [_image(x, makers, written) for x in product.operands]
    metas = {x.meta for x in (*product.operands, *product.call.outs)}
    if len(images) != 2 or None in images or len(metas) > 1 or len(total.summed) != 1:
        return []
    (still, fixed), (moving, shifts) = sorted(filter(None, images), key=lambda x: _taps(x[1]))
    rank = -1 - total.summed[0]
    loops = [x.loop for x in shifts if x.loop is not None]
    is_plain = {*fixed, *shifts[:-rank]} == {_Shift()} and len({*loops}) == len(loops)
    is_kept = still.shape[-rank:] == terms.shape[-rank:] and terms.meta.dtype == out.meta.dtype
    if not (rank and is_plain and is_kept) or _taps(shifts) < _FEWEST_SHIFTS:
        return []
    shifts, dtype = shifts[-rank:], out.meta.dtype
    counts = tuple(x.size for x in shifts)
    window = counts, tuple(abs(x.stride) for x in shifts), tuple(-x.least for x in shifts)
    batch, cells = out.shape[: len(terms.shape) - rank - 1], out.shape[-rank:]
    volume = Buffer((*batch, *counts, *cells), dtype, ())
    axes = tuple(map(Axis, out.shape))
    index = (
        *map(Formula.of, axes[: len(batch)]),
        *(x.tap for x in shifts),
        *map(Formula.of, axes[-rank:]),
    )
    channels = terms.shape[-rank - 1]
    scale = channels if total.call.op.name == "sum" else 1
    call = Call(
        CORRELATE, (moving, still, channels, window, scale), (ir.value(dtype, volume.shape),)
    )
    return [
        ir.Apply(call, site=total.site),
        ir.Make(volume, call.outs[0]),
        ir.Read(out, Place(volume, volume.shape, index, axes), loops=total.loops, site=total.site),
    ]


def _taps(shifts: list[_Shift]) -> int:
    return math.prod(x.size for x in shifts)


def _before_reshape(x: Value, makers: dict[Any, Statement], written: set[Any]) -> Value:
    read = makers[x]
    if isinstance(read, ir.Read) and read.place.is_reshape and read.place.buffer not in written:
        return getattr(makers[read.place.buffer], "value", None) or x
    return x


def _image(
    x: Value, makers: dict[Any, Statement], written: set[Any]
) -> tuple[Value, list[_Shift]] | None:
    """The tensor from outside all loops of which this is a shifted copy, if there is one."""
    read = makers[x]
    if not read.loops:
        return x, [_Shift()] * len(x.shape)
    if not isinstance(read, ir.Read) or (buffer := read.place.buffer) in written or buffer.loops:
        return None
    place, whole, shifts = read.place, getattr(makers[buffer], "value", None), []
    if whole is None or not (place.shape == buffer.shape == x.shape):
        return None
    for axis, index in zip(place.axes, place.index, strict=True):
        rest = index - Formula.of(axis) if axis.size > 1 else index
        match [*rest.strides.items()]:
            case [] if not rest.tables:
                shifts.append(_Shift(offset=rest.constant))
            case [(Axis() as loop, stride)] if loop in read.loops and not rest.tables:
                shifts.append(_Shift(loop, stride, rest.constant))
            case _:
                return None
    return whole, shifts
