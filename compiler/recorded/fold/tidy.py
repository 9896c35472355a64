"""Where the rows of a stack are put together again, use the stack."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from loopgrad.compiler.ir import primitives as p
from loopgrad.compiler.ir.graphs import Call, Graph, Renamed, Value, prune, substitute

_FEWEST_PICKS = 4


class _Pick(NamedTuple):
    source: Value
    dim: int
    row: int


def tidy(graph: Graph) -> Graph:
    return _unbound(prune(_Tidier(graph).graph))


def _pick_of(call: Call) -> _Pick | None:
    return _Pick(*call.args) if call.op is p.SELECT and type(call.args[2]) is int else None


class _Tidier:
    def __init__(self, graph: Graph) -> None:
        self.graph = Graph(graph.inputs, [], graph.outputs, graph.constants)
        self._picks: dict[Value, _Pick] = {}  # A pick may have been reshaped.
        for self._call in graph.calls:
            call = self._call
            if pick := _pick_of(call) or (call.op is p.RESHAPE and self._picks.get(call.args[0])):
                self._picks[call.outs[0]] = pick
            elif call.op in (p.STACK, p.CAT) and len(call.args[0]) >= _FEWEST_PICKS:
                call = self._joined(call)
            elif call.op is p.PUT and all(type(start) is int for start in call.args[2]):
                call = self._put(call)
            self.graph.calls.append(call)

    def _emit(self, op: Any, args: tuple[Any, ...], shape: Sequence[int]) -> Value:
        return self.graph.emit(op, args, args[0].meta.shaped(shape), self._call.site)

    def _reshape(self, x: Value, shape: tuple[int, ...]) -> Value:
        return x if x.shape == shape else self._emit(p.RESHAPE, (x, shape), shape)

    def _kind(self, x: Value) -> Any:
        """Equal for values that one `ROWS` could give."""
        pick = self._picks.get(x)
        return pick and (pick.source, pick.dim, x.shape)

    def _rows(self, values: Sequence[Value], shape: tuple[int, ...], axis: int) -> Value:
        """Picks from one source, each in this shape, stacked on a new axis."""
        (rows, dim, _), places = self._picks[values[0]], [self._picks[x].row for x in values]
        if dim or places != [*range(rows.shape[0])]:
            picked = len(values), *rows.shape[:dim], *rows.shape[dim + 1 :]
            rows = self._emit(p.ROWS, (rows, dim, p.Starts(places), None), picked)
        rows = self._reshape(rows, (len(values), *shape))
        order = *range(1, axis + 1), 0, *range(axis + 1, len(shape) + 1)
        return (
            self._emit(p.PERMUTE, (rows, order), [rows.shape[i] for i in order]) if axis else rows
        )

    def _joined(self, call: Call) -> Call:
        (values, dim), parts = call.args, []
        groups = [(kind, [*group]) for kind, group in itertools.groupby(values, self._kind)]
        if not any(kind and len(group) >= _FEWEST_PICKS for kind, group in groups):
            return call
        for kind, group in groups:
            shape, meta = group[0].shape, group[0].meta
            if call.op is p.CAT and kind:
                length = len(group) * shape[dim]
                rows = self._rows(group, shape, dim)
                parts.append(self._reshape(rows, (*shape[:dim], length, *shape[dim + 1 :])))
            elif call.op is p.CAT:
                parts += group
            elif kind:
                parts.append(self._rows(group, shape, dim))
            else:
                meta = meta.shaped((*shape[:dim], len(group), *shape[dim:]))
                parts.append(self.graph.emit(p.STACK, (tuple(group), dim), meta, call.site))
        if len(parts) == 1 and call.grad:
            return Call(p.RESHAPE, (parts[0], parts[0].shape), call.outs, call.site)
        return Call(p.CAT, (tuple(parts), dim), call.outs, call.site, call.grad)

    def _put(self, call: Call) -> Call:
        base, values, starts, layout = call.args
        pieces = [*zip(values, layout.boxes(starts), strict=True)]
        if not layout.overlaps:
            order = {kind: i for i, kind in enumerate(map(self._kind, values))}
            pieces.sort(key=lambda piece: order[self._kind(piece[0])])
        pieces = [self._merged(run) for run in self._runs(pieces)]
        values, boxes = zip(*pieces, strict=True)
        if len(values) == 1 and base is None:
            return Call(p.RESHAPE, (values[0], layout.meta.shape), call.outs, call.site)
        starts = tuple(start for box in boxes for start, _, _ in box)
        extents = tuple(tuple(span[1:] for span in box) for box in boxes)
        args = base, values, starts, layout._replace(extents=extents)
        return Call(p.PUT, args, call.outs, call.site)

    def _runs(self, pieces: list[Any]) -> Iterator[list[Any]]:
        """Picks from one source that are laid side by side, or at even steps, along one axis."""
        run, last_move = pieces[:1], None
        for piece in pieces[1:]:
            kind, move = self._kind(piece[0]), _move(run[-1][1], piece[1])
            if kind and kind == self._kind(run[0][0]) and move and last_move in (None, move):
                run.append(piece)
                last_move = move
            else:
                yield run
                run, last_move = [piece], None
        yield run

    def _merged(self, run: list[Any]) -> tuple[Value, Any]:
        if len(run) == 1:
            return run[0]
        axis, step = _move(run[0][1], run[1][1]) or (0, 0)
        values, (box, *_) = zip(*run[:: 1 if step > 0 else -1], strict=True)
        rows = self._rows(values, tuple(length for _, length, _ in box), axis)
        start, length, _ = box[axis]
        box = [*box[:axis], (start, length * len(run), abs(step) // length), *box[axis + 1 :]]
        return self._reshape(rows, tuple(length for _, length, _ in box)), box


def _move(a: Any, b: Any) -> tuple[int, int] | None:
    """The axis and the distance from one box to the next, if the two make one box."""
    axes = [i for i, (x, y) in enumerate(zip(a, b, strict=True)) if x != y]
    if len(axes) != 1 or a[axes[0]][1:] != b[axes[0]][1:]:
        return None
    start, length, step = a[axes[0]]
    distance = b[axes[0]][0] - start
    return (axes[0], distance) if length == 1 or (step == 1 and abs(distance) == length) else None


def _unbound(graph: Graph) -> Graph:
    """The backward of each `select` makes a gradient of the whole tensor. `unbind` makes one."""
    counts = collections.Counter(pick[:2] for pick in map(_pick_of, graph.calls) if pick)
    rows: dict[Any, tuple[Value, ...]] = {}
    same = Renamed()
    calls = []
    for call in graph.calls:
        pick = _pick_of(call)
        if same:
            call.args = substitute(call.args, same.__getitem__)
        if pick is None or counts[pick[:2]] < max(_FEWEST_PICKS, pick.source.shape[pick.dim] / 16):
            calls.append(call)
            continue
        if pick[:2] not in rows:
            rows[pick[:2]] = tuple(
                Value(call.outs[0].meta) for _ in range(pick.source.shape[pick.dim])
            )
            calls.append(Call(p.UNBIND, call.args[:2], rows[pick[:2]], call.site))
        same[call.outs[0]] = rows[pick[:2]][pick.row]
    return Graph(graph.inputs, calls, [same[y] for y in graph.outputs], graph.constants)
