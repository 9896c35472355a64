"""Spare the copies where a loop meets the calls around it, which torch runs.

Each of them is a pass over a whole stack, and takes about as long as the loop's kernel.
"""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from loopgrad.compiler.ir import primitives as p
from loopgrad.compiler.ir.graphs import Call, Graph, Value, operands, prune


def without_copies(graph: Graph) -> Graph:
    if not any(isinstance(call.op, p.Loop) for call in graph.calls):
        return graph
    return _split(prune(_cloned_late(_joined(_reversed(graph)))))


def _like(graph: Graph) -> Graph:
    return Graph(graph.inputs, [], graph.outputs, graph.constants)


def _resized(x: Value, dim: int, size: int) -> Any:
    return x.meta.shaped((*x.shape[:dim], size, *x.shape[dim + 1 :]))


def _span(call: Call) -> range | None:
    """The rows that a call takes, if they lie side by side."""
    if not call.grad or call.op not in (p.SELECT, p.NARROW, p.ROWS):
        return None
    start, *extent = call.args[2:]
    if call.op is p.ROWS:
        is_dense = extent == [None] and start.stride in (1, -1)
        return range(min(start.places), max(start.places) + 1) if is_dense else None
    length, step = extent or (1, 1)
    return (
        range(start, start + length)
        if type(start) is int and start >= 0 < length and step == 1
        else None
    )


def _goes_down(call: Call | None) -> bool:
    return (
        call is not None and call.op is p.ROWS and bool(_span(call)) and call.args[2].stride == -1
    )


def _reversed(graph: Graph) -> Graph:
    """A loop that takes and gives its rows last to first runs backwards, and nothing is flipped."""
    new, makers = _like(graph), {y: call for call in graph.calls for y in call.outs}
    users: dict[Value, list[Any]] = collections.defaultdict(list)
    for user in (*graph.calls, None):
        for x in operands(user.args) if user else graph.outputs:
            users[x].append(user)

    def flipped(x: Value, out: Value, call: Call) -> Value:
        new.calls.append(
            Call(p.ROWS, (x, 0, p.Starts(range(x.shape[0])[::-1]), None), (out,), call.site)
        )
        return out

    def upwards(x: Value, call: Call) -> Value:
        if not _goes_down(makers.get(x)):
            return flipped(x, Value(x.meta), call)
        source, dim, starts, _ = makers[x].args
        return new.emit(
            p.ROWS, (source, dim, p.Starts(starts.places[::-1]), None), x.meta, call.site
        )

    def is_read_down(y: Value) -> bool:
        return all(_goes_down(user) and user.args[1] == 0 for user in users[y])

    for call in graph.calls:
        if not isinstance(loop := call.op, p.Loop):
            new.calls.append(call)
            continue
        first_row, stacks = loop.constants + loop.carries, call.outs[loop.carries : -1]
        votes = [(x, _goes_down(makers.get(x))) for x in call.args[first_row:]]
        votes += [(y, is_read_down(y)) for y in stacks if users[y]]
        if sum(x.size if is_down else -x.size for x, is_down in votes) <= 0:
            new.calls.append(call)
            continue
        args = *call.args[:first_row], *[upwards(x, call) for x in call.args[first_row:]]
        turned = [Value(y.meta) for y in stacks]
        outs = *call.outs[: loop.carries], *turned, call.outs[-1]
        new.calls.append(Call(dataclasses.replace(loop, reverse=True), args, outs, call.site))
        for old, y in zip(stacks, turned, strict=True):
            flipped(y, old, call)
            for user in users[old] if is_read_down(old) else ():
                user.args = y, 0, p.Starts([loop.length - 1 - i for i in user.args[2].places]), None
    return new


def _joined(graph: Graph) -> Graph:
    """Writes that replace most of a tensor, slab by slab, become a `cat` with the rest of it."""
    new = _like(graph)
    for call in graph.calls:
        if call.op is not p.PUT or call.args[0] is None or not (found := _slabs(call)):
            new.calls.append(call)
            continue
        (dim, slabs), base, parts = found, call.args[0], []
        for span in _cut(base.shape[dim], [*slabs]):
            meta = _resized(base, dim, len(span))
            if span in slabs:
                parts.append(new.emit(p.RESHAPE, (slabs[span], meta.shape), meta, call.site))
            else:
                parts.append(
                    new.emit(p.NARROW, (base, dim, span.start, len(span), 1), meta, call.site)
                )
        new.calls.append(Call(p.CAT, (tuple(parts), dim), call.outs, call.site))
    return new


def _slabs(put: Call) -> tuple[int, dict[range, Value]] | None:
    """The one dimension that a `PUT` does not write whole, and what it writes where along that."""
    base, pieces, starts, layout = put.args
    is_plain = isinstance(layout, p.Layout) and all(type(start) is int for start in starts)
    if not (is_plain and put.grad) or layout.overlaps or base.meta != layout.meta:
        return None
    boxes = layout.boxes(starts)
    dims = {k for box in boxes for k, span in enumerate(box) if span[:2] != (0, base.shape[k])}
    if len(dims) != 1 or any(x.meta.shaped(()) != base.meta.shaped(()) for x in pieces):
        return None
    (dim,) = dims
    spans = [
        range(start, start + length * step, step)
        for start, length, step in (box[dim] for box in boxes)
    ]
    is_most = all(x.step == 1 and x for x in spans) and 2 * sum(map(len, spans)) > base.shape[dim]
    return (dim, dict(zip(spans, pieces, strict=True))) if is_most else None


def _cut(size: int, spans: Sequence[range]) -> list[range]:
    """The pieces that a dimension falls into, when it is cut at both ends of each span."""
    ends = sorted({0, size, *(x.start for x in spans), *(x.stop for x in spans)})
    return [*itertools.starmap(range, itertools.pairwise(ends))]


def _is_clone(call: Call) -> bool:
    formats = None, torch.preserve_format, torch.contiguous_format  # These suit any rank.
    return call.op.name == "clone" and call.grad and all(x in formats for x in call.args[1:])


def _cloned_late(graph: Graph) -> Graph:
    """Where only a few rows of a clone are read, just those are cloned."""
    new, read = _like(graph), collections.Counter[Value]()
    clones = {call.outs[0]: call for call in graph.calls if _is_clone(call)}
    for call in graph.calls:
        for x in operands(call.args):
            read[x] += call.outs[0].size if _span(call) else x.size
    for call in graph.calls:
        source: Any = call.args[0] if _span(call) else None
        if source in clones and 2 * read[source] < source.size and source not in graph.outputs:
            clone = clones[source]
            part = new.emit(call.op, (clone.args[0], *call.args[1:]), call.outs[0].meta, call.site)
            call = Call(clone.op, (part, *clone.args[1:]), call.outs, call.site)
        new.calls.append(call)
    return new


def _split(graph: Graph) -> Graph:
    """Where a loop takes most rows of a tensor and other calls the rest, split the tensor once.

    Backward then joins the parts' gradients, and makes no gradient of the whole for each of them.
    """
    spans = {call: span for call in graph.calls if (span := _span(call))}
    groups: dict[Any, list[Call]] = collections.defaultdict(list)
    for call in spans:
        groups[call.args[:2]].append(call)
    new, parts = _like(graph), dict[Call, Value]()
    for call in graph.calls:
        group = groups.pop(call.args[:2], []) if call in spans else []
        if len(group) > 1 and any(x.op is p.ROWS for x in group):
            (source, dim), taken = call.args[:2], [spans[x] for x in group]
            if {*taken} <= {*(pieces := _cut(source.shape[dim], taken))}:
                outs = tuple(Value(_resized(source, dim, len(x))) for x in pieces)
                sizes = tuple(map(len, pieces))
                new.calls.append(Call(p.SPLIT, (source, sizes, dim), outs, call.site))
                parts |= {x: outs[pieces.index(spans[x])] for x in group}
        if call in parts:
            first, (_, dim, start, *rest) = spans[call].start, call.args
            start = p.Starts([row - first for row in start.places]) if call.op is p.ROWS else 0
            call.args = parts[call], dim, start, *rest
        new.calls.append(call)
    return new
