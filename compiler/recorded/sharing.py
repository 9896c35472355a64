"""Copy what both a loop and the caller hold, so that a change in place cannot reach backward."""

import dataclasses

from loopgrad.compiler.ir import primitives as p
from loopgrad.compiler.ir.aten import Aten
from loopgrad.compiler.ir.graphs import Graph, Op, Value, operands


def with_copies(graph: Graph) -> Graph:
    """A loop saves its operands for backward, so those that the caller may change are copied.

    So is a result that is part of a loop's stack, if another op may have saved a part of that.
    """
    roots: dict[Value, Value] = {}
    for call in graph.calls:
        if _may_alias(call.op) and (given := operands(call.args)):
            roots |= dict.fromkeys(call.outs, roots.get(given[0], given[0]))
    shared = {roots.get(x, x) for x in (*graph.inputs, *graph.outputs)}
    new, stacks, used = Graph(graph.inputs, [], [], graph.constants), set[Value](), set[Value]()
    for call in graph.calls:
        if isinstance(call.op, p.Loop):
            stacks.update(call.outs)
            args = (
                new.emit(p.TO_SAVE, (x,), x.meta, call.site) if roots.get(x, x) in shared else x
                for x in call.args
            )
            call = dataclasses.replace(call, args=tuple(args))
        elif not (_may_alias(call.op) or call.op.is_ordered or call.op is p.RESULT):
            used.update(roots.get(x, x) for x in operands(call.args))
        new.calls.append(call)
    new.outputs = [
        new.emit(p.RESULT, (y, None), y.meta, None) if roots.get(y, y) in stacks & used else y
        for y in graph.outputs
    ]
    return new


def _may_alias(op: Op) -> bool:
    return op in p.ALIASES or isinstance(op, p.Custom) or (isinstance(op, Aten) and op.is_view)
