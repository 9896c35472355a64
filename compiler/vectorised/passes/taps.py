"""Write a sum over a small sliding window as a sum of shifted slices, which XLA fuses."""

import dataclasses
import functools
import itertools
import math
from collections import defaultdict
from typing import Any

import torch

from loopgrad.compiler.ir.graphs import Call, Value, substitute
from loopgrad.compiler.lowering.calls import is_pointwise
from loopgrad.compiler.vectorised.ir import statements as ir
from loopgrad.compiler.vectorised.ir.formulas import Axis, Formula
from loopgrad.compiler.vectorised.ir.statements import Place, Program, Statement
from loopgrad.compiler.vectorised.ir.strides import strides_of
from loopgrad.compiler.vectorised.passes import flow

_MOST_ADDED = 400  # statements, for one sum

Tap = tuple[tuple[int, int], ...]  # a position along some dimensions, which count from -1


def with_taps(program: Program) -> Program:
    splitter = _Splitter(program.statements)
    for x in program.statements:
        if (
            isinstance(x, ir.Apply)
            and x.call.op.name in ("sum", "mean")
            and flow.is_float(x.gives[0])
        ):
            splitter.split(x)
    return flow.rewritten(program, splitter.new)


class _Splitter:
    def __init__(self, statements: list[Statement]) -> None:
        self._makers = flow.makers(statements)
        self.new: dict[Statement, list[Statement]] = {}
        self._parts: dict[Tap, dict[Value, Value]] = defaultdict(dict)

    def _chain(self, x: Any) -> list[Statement]:
        """The pointwise statements that make a value, and what they start from."""
        chain = [self._makers[x]]
        for y in chain:
            if isinstance(y, ir.Apply) and is_pointwise(y.call.op) and y.fault is None:
                chain += {self._makers[z]: None for z in y.uses}.keys() - {*chain}
        return chain

    def split(self, total: ir.Apply) -> None:
        (source,), (out,) = total.operands, total.call.outs
        summed, chain = {*total.summed}, self._chain(source)
        dims = sorted(
            summed & {d for x in chain if isinstance(x, ir.Read) for d in _sliding(x.place)}
        )
        count = math.prod(source.shape[dim] for dim in dims)
        if not dims or count * (len(chain) + 2) > _MOST_ADDED:
            return
        added, wide = list[Statement](), torch.promote_types(out.meta.dtype, torch.float32)

        def apply(call: Call) -> Value:
            added.append(dataclasses.replace(total, call=call))
            return call.outs[0]

        positions = itertools.product(*(range(source.shape[dim]) for dim in dims))
        parts = [self._at(source, (*zip(dims, x, strict=True),)) for x in positions]
        sums = [
            apply(Call(total.call.op, (x, *total.call.args[1:]), (Value(out.meta),))) for x in parts
        ]
        whole = functools.reduce(lambda a, b: apply(ir.pointwise("add", (a, b), wide)), sums)
        if total.call.op.name == "mean":
            whole = apply(ir.pointwise("mul", (whole, 1 / count), wide))
        apply(dataclasses.replace(ir.pointwise("_to_copy", [whole], wide), outs=(out,)))
        self.new[total] = added
        self._makers[out] = ir.Given(out, -1, loops=total.loops)  # so that no chain goes through it
        self.new[self._makers[out]] = self.new[total]

    def _at(self, x: Value, tap: Tap) -> Value:
        """A value at one tap, with dimensions of one. It is made where the value itself is."""
        fixed = {dim: i for dim, i in tap if len(x.shape) >= -dim and x.shape[dim] > 1}
        if not fixed or x in self._parts[tap]:
            return self._parts[tap].get(x, x)
        maker = self._makers[x]
        shape = (1 if dim in fixed else n for dim, n in enumerate(x.shape, -len(x.shape)))
        part = self._parts[tap][x] = Value(x.meta.shaped(shape))
        after = self.new.setdefault(maker, [maker])
        if isinstance(maker, ir.Read):
            after.append(dataclasses.replace(maker, out=part, place=_narrowed(maker.place, fixed)))
        elif isinstance(maker, ir.Apply) and is_pointwise(maker.call.op) and maker.fault is None:
            args = substitute(maker.call.args, lambda y: self._at(y, tap))
            after.append(dataclasses.replace(maker, call=Call(maker.call.op, args, (part,))))
        else:
            place = _narrowed(Place.whole(ir.Buffer(x.shape, x.meta.dtype, maker.loops)), fixed)
            after += (
                ir.Make(place.buffer, x, loops=maker.loops),
                ir.Read(part, place, loops=maker.loops),
            )
        return part


def _sliding(place: Place) -> list[int]:
    """The dimensions of a view along which it overlaps the next iteration's."""
    strides = strides_of(place.shape, place.index)
    taps = {digit.axis for line in (strides.lines if strides else ()) for digit, _ in line.taps}
    return [dim for dim, axis in enumerate(place.axes, -len(place.axes)) if axis in taps]


def _narrowed(place: Place, fixed: dict[int, int]) -> Place:
    index, axes = place.index, [*place.axes]
    for dim, position in fixed.items():
        index = tuple(formula.replacing(axes[dim], Formula(position)) for formula in index)
        axes[dim] = Axis(1)
    return Place(place.buffer, place.shape, index, (*axes,))
