"""Undo the reshapes that merge dimensions, by splitting axes and buffers where they were merged.

That takes the divisions out of indices, and lets a batch that a matmul has flattened be lanes.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from loopgrad.ops.fused import expressions as e
from loopgrad.ops.fused import nests
from loopgrad.ops.fused.expressions import Axis, Buffer, Expr, Index
from loopgrad.ops.fused.nests import Nest, Statement

_MOST_ROUNDS = 64


def split(body: Sequence[Statement]) -> list[Statement]:
    for _ in range(_MOST_ROUNDS):
        body = nests.mapped(body, _with_split_axes)
        if not (cuts := _cuts(body)):
            break
        body = nests.mapped(body, functools.partial(_with_split_buffers, cuts))
    return [*body]


def _with_split_axes(nest: Nest) -> Nest:
    """An axis that is divided by a factor of its size becomes two."""
    for x in nest.nodes:
        for term, factor in e.terms_of(x.args[0])[0] if x.op in ("quotient", "remainder") else ():
            size, whole = x.value // factor, term.value.size if term.op == "axis" else 0
            if not x.value % factor and 1 < size < whole and not whole % size:
                return _with_split_axes(_with_split_axis(nest, term.value, size))
    return nest


def _with_split_axis(nest: Nest, axis: Axis, size: int) -> Nest:
    positions = itertools.count()
    sizes = {a: (a.size // size, size) if a == axis else (a.size,) for a in nest.axes}
    return nests.with_axes(nest, {a: [Axis(next(positions), n) for n in sizes[a]] for a in sizes})


def _cuts(body: Sequence[Statement]) -> dict[Buffer, tuple[Buffer, int]]:
    """By buffer to be split: the new buffer, and the dimension that becomes two."""
    indices: dict[tuple[Buffer, int], list[Expr]] = defaultdict(list)
    for nest, _ in nests.nests_in(body):
        for buffer, index in nest.accesses:
            for dim, i in enumerate(index if buffer.is_local else ()):
                indices[buffer, dim].append(i)
    cuts = {}
    for (buffer, dim), found in indices.items():
        sums = [terms for terms, _ in map(e.terms_of, found) if len(terms) > 1]
        size, whole = max((terms[0][1] for terms in sums), default=0), buffer.shape[dim]
        if 1 < size < whole and not whole % size and all(_splits(i, size) for i in found):
            shape = *buffer.shape[:dim], whole // size, size, *buffer.shape[dim + 1 :]
            cuts[buffer] = replace(buffer, shape=shape), dim
    return cuts


def _splits(index: Expr, size: int) -> bool:
    """Whether an index needs no division in a dimension that is cut into rows of this size."""
    rest = e.divided(index, size)[1]
    if rest.op != "remainder":
        return True
    return rest.args[0].op == "axis" and not rest.args[0].value.size % size


def _with_split_buffers(cuts: dict[Buffer, tuple[Buffer, int]], nest: Nest) -> Nest:
    def move(buffer: Buffer, index: Index) -> tuple[Buffer, Index]:
        if buffer not in cuts:
            return buffer, index
        new, dim = cuts[buffer]
        return new, (*index[:dim], *e.divided(index[dim], new.shape[dim + 1]), *index[dim + 1 :])

    return nest if cuts.keys().isdisjoint(nest.reads | nest.writes) else nests.moved(nest, move)
