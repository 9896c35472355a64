"""Move into a loop the elementwise calls that spread small tensors into its rows.

Mamba's `exp(step[..., None] * rates)` is many times as large as its operands. Inside the loop, each
row of it is made where it is used, and neither it nor its gradient is ever held whole.
"""

import collections
import dataclasses
from collections.abc import Callable

from loopgrad.compiler.ir import primitives as p
from loopgrad.compiler.ir.aten import Aten
from loopgrad.compiler.ir.graphs import Call, Graph, Value, operands, prune, substitute


def sunk(graph: Graph, can_run: Callable[[Call], bool]) -> Graph:
    """`can_run` says whether a call may stand in a loop's body."""
    return _Sinker(graph, can_run).run()


class _Sinker:
    def __init__(self, graph: Graph, can_run: Callable[[Call], bool]) -> None:
        self._old, self._can_run = graph, can_run
        self._new = Graph(graph.inputs, [], graph.outputs, graph.constants)
        self._makers = {y: call for call in graph.calls for y in call.outs}
        self._users: dict[Value, list[Call | None]] = collections.defaultdict(list)
        for call in graph.calls:
            for x in operands(call.args):
                self._users[x].append(call)
        for y in graph.outputs:
            self._users[y].append(None)
        rows = [call for call in graph.calls if call.op is p.ROWS]
        self._trees = {
            x: tree for x in dict.fromkeys(c.args[0] for c in rows) if (tree := self._tree(x))
        }

    def run(self) -> Graph:
        if not self._trees:
            return self._old
        for call in self._old.calls:
            if isinstance(call.op, p.Loop):
                self._new.calls.append(self._loop(call, call.op))
            elif call.op is p.SELECT and call.args[0] in self._trees:
                self._new.calls += self._row(call, call.outs[0], lambda x, _: x)
            else:
                self._new.calls.append(call)
        return prune(self._new)

    def _is_pick(self, call: Call | None) -> bool:
        """Of one row, or of rows that only a loop walks through."""
        if call is None or not call.grad or call.op not in (p.SELECT, p.ROWS):
            return False
        if call.op is p.SELECT:
            return type(call.args[2]) is int
        (user, *others), row = self._users[call.outs[0]], call.outs[0]
        if others or user is None or not isinstance(loop := user.op, p.Loop):
            return False
        return call.args[3] is None and user.args.index(row) >= loop.constants + loop.carries

    def _tree(self, source: Value) -> list[Call]:
        """The calls that make a tensor, in their order, if they take far less than they give."""
        picks = self._users[source]
        if not all(map(self._is_pick, picks)) or len({x and x.args[1] for x in picks}) > 1:
            return []
        calls: list[Call] = []
        leaves: set[Value] = set()

        def visit(x: Value) -> None:
            call = self._makers.get(x)
            is_own = x.meta == source.meta and (x is source or len({*self._users[x]}) == 1)
            if call and is_own and self._is_elementwise(call):
                for y in dict.fromkeys(operands(call.args)):
                    visit(y)
                calls.append(call)
            else:
                leaves.add(x)

        visit(source)
        return calls if 2 * sum(x.size for x in leaves) <= source.size else []

    def _is_elementwise(self, call: Call) -> bool:
        """With one dtype, since a row that has no dimensions would promote in another way."""
        if not (
            isinstance(call.op, Aten) and call.op.is_pointwise and call.grad and len(call.outs) == 1
        ):
            return False
        kinds = {x.meta.shaped(()) for x in (*operands(call.args), *call.outs)}
        return len(kinds) == 1 and call.outs[0].meta.dtype.is_floating_point and self._can_run(call)

    def _row(self, pick: Call, out: Value, inside: Callable[[Value, bool], Value]) -> list[Call]:
        """The calls that make one row. `inside` gives what stands there for rows or a constant."""
        (source, dim, *which), new, calls = pick.args, self._new, []
        known: dict[Value, Value] = {}

        def operand(x: Value) -> Value:
            if x not in known:
                own = dim - len(source.shape) + len(x.shape)
                meta = x.meta.shaped(n for k, n in enumerate(x.shape) if k != own)
                if own >= 0 and x.shape[own] > 1:
                    shape = pick.outs[0].shape[:1] * (pick.op is p.ROWS) + meta.shape
                    known[x] = inside(
                        new.emit(pick.op, (x, own, *which), meta.shaped(shape), pick.site), True
                    )
                else:
                    known[x] = inside(new.emit(p.RESHAPE, (x, meta.shape), meta, pick.site), False)
            return known[x]

        for call in self._trees[source]:
            args, (y,) = substitute(call.args, operand), call.outs
            known[y] = out if y is source else Value(out.meta)
            calls.append(Call(call.op, args, (known[y],), call.site))
        return calls

    def _loop(self, call: Call, loop: p.Loop) -> Call:
        pairs, first_row = (
            [*zip(loop.body.inputs, call.args, strict=True)],
            loop.constants + loop.carries,
        )
        constants, rows, calls = pairs[: loop.constants], pairs[:0], list[Call]()

        def inside(x: Value, is_rows: bool) -> Value:
            inner = Value(x.meta.shaped(x.shape[is_rows:]))
            (rows if is_rows else constants).append((inner, x))
            return inner

        for row, stack in pairs[first_row:]:
            pick = self._makers.get(stack)
            if pick and pick.op is p.ROWS and pick.args[0] in self._trees:
                calls += self._row(pick, row, inside)
            else:
                rows.append((row, stack))
        if not calls:
            return call
        inputs, args = zip(*constants, *pairs[loop.constants : first_row], *rows, strict=True)
        body = Graph([*inputs], calls + loop.body.calls, loop.body.outputs)
        new = dataclasses.replace(loop, body=body, constants=len(constants))
        return dataclasses.replace(call, op=new, args=args)
