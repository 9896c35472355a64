"""Spread a long reduction over the threads of a GPU's block, most of which would be idle."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from loopgrad.ops.fused import expressions as e
from loopgrad.ops.fused import nests
from loopgrad.ops.fused.expressions import Axis, Buffer
from loopgrad.ops.fused.nests import Nest, Statement, Store

_BARRIER, _JOIN = 20, 2  # in ops


def spread(body: Sequence[Statement], threads: int) -> list[Statement]:
    """Where it pays, a nest becomes two: each thread reduces a part, and one joins the parts."""
    names = (f"part{n}" for n in itertools.count())

    def changed(body: Sequence[Statement]) -> Iterator[Statement]:
        for x in body:
            if not isinstance(x, Nest):
                yield replace(x, body=[*changed(x.body)])
            elif x.reduces and (parts := _parts(x, threads)) > 1:
                yield from _halves(x, parts, names)
            else:
                yield x

    return [*changed(body)]


def _longest(nest: Nest) -> Axis:
    return max(reversed(nest.inner), key=lambda axis: axis.size)


def _parts(nest: Nest, threads: int) -> int:
    size, work = _longest(nest).size, nests.size_of(nest.inner) * len(nest.nodes)
    most = threads // math.prod(axis.size for axis in nest.outer if axis.lane is None)
    options = [n for n in range(2, most + 1) if not size % n]
    return min([1, *options], key=lambda n: work / n + (_BARRIER + _JOIN * n) * (n > 1))


def _halves(nest: Nest, parts: int, names: Iterator[str]) -> tuple[Nest, Nest]:
    """Neighbouring threads take neighbouring elements."""
    long = _longest(nest)
    rest, part = long._replace(size=long.size // parts), Axis(len(nest.axes), parts)
    whole = nests.with_axes(nest, {x: [rest, part] if x == long else [x] for x in nest.axes})
    axes = *nest.outer, part
    shape, lanes = tuple(x.size for x in axes), tuple(x.lane for x in axes)
    index = tuple(map(e.along, axes))
    first, second = list[Store](), list[Store]()
    for store in whole.stores:
        if store.reduction is None:
            first.append(store)
            continue
        buffer = Buffer(next(names), shape, store.buffer.dtype, None, lanes)
        first.append(store._replace(buffer=buffer, place=index))
        join = "add" if store.reduction == "dot" else store.reduction
        second.append(store._replace(value=e.load(buffer, index), reduction=join))
    inner = tuple(x for x in whole.inner if x != part)
    return Nest(whole.axes, tuple(first), inner), Nest(axes, tuple(second), (part,))
