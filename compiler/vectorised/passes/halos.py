"""Pad a tensor once for all the reads that reach over its border, where each would pad a copy."""

import dataclasses
from collections import defaultdict

import numpy as np
import torch

from loopgrad.compiler.ir import aten
from loopgrad.compiler.ir.graphs import Call
from loopgrad.compiler.vectorised.ir import statements as ir
from loopgrad.compiler.vectorised.ir.statements import Buffer, Program, Statement
from loopgrad.compiler.vectorised.passes import flow

_WIDEST, _FEWEST_READS = 8, 3


def with_halos(program: Program) -> Program:
    written = flow.written(program.statements)
    reads, new = defaultdict(list), dict[Statement, list[Statement]]()
    for x in program.statements:
        if isinstance(x, ir.Read) and x.place.buffer not in written and _is_near(x.place):
            reads[x.place.buffer].append(x)
    for x in (x for x in program.statements if isinstance(x, ir.Make) and x.value is not None):
        if sum(_overhang(y.place).any() for y in reads[x.out]) >= _FEWEST_READS:
            new |= _padded(x, reads[x.out])
    return flow.rewritten(program, new)


def _overhang(place: ir.Place) -> np.ndarray:
    """For each dimension, before it and after it."""
    spans = zip((index.span() for index in place.index), place.shape, strict=True)
    return np.array([(-low, high + 1 - size) for (low, high), size in spans]).clip(0)


def _is_near(place: ir.Place) -> bool:
    is_strided = not any(index.values or index.tables for index in place.index)
    is_plain = bool(place.shape) and place.shape == place.buffer.shape and is_strided
    return is_plain and _overhang(place).max() <= _WIDEST


def _padded(made: ir.Make, reads: list[ir.Read]) -> dict[Statement, list[Statement]]:
    old, widths = made.out, np.max([_overhang(x.place) for x in reads], 0)
    buffer = Buffer(tuple((old.shape + widths.sum(1)).tolist()), old.dtype, old.loops)
    pad, out = aten.of(torch.ops.aten.constant_pad_nd.default, 3), ir.value(old.dtype, buffer.shape)
    call = Call(pad, (made.value, tuple(widths[::-1].ravel().tolist()), 0), (out,))
    new: dict[Statement, list[Statement]] = {
        made: [made, ir.Apply(call, loops=made.loops), ir.Make(buffer, out, loops=made.loops)]
    }
    for x in reads:
        index = tuple(y + int(n) for y, n in zip(x.place.index, widths[:, 0], strict=True))
        new[x] = [dataclasses.replace(x, place=ir.Place(buffer, buffer.shape, index, x.place.axes))]
    return new
