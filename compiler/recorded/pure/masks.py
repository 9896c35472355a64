"""Turn `x[mask] = f(y[mask])` into `where`, whose shapes are the same for any mask."""

from typing import Any

import torch

from loopgrad.compiler.ir import primitives as p
from loopgrad.compiler.ir.aten import Aten, of
from loopgrad.compiler.ir.graphs import Call, Graph, Value, operands, substitute

_WHERE = of(torch.ops.aten.where.self, 3)


def without_masks(graph: Graph) -> Graph:
    """What a mask has selected is also computed for every element. The old calls stay."""
    new = Graph(graph.inputs, [], graph.outputs, graph.constants)
    wholes: dict[Value, tuple[Value, Value]] = {}  # the mask, and the values at every element
    for call in graph.calls:
        op = call.op.inner if isinstance(call.op, p.OnCopies) else call.op
        mask = _mask_of(call) if op.name in ("index", "index_put") else None
        if mask is not None and op.name == "index":
            wholes[call.outs[0]] = mask, call.args[0]
        elif mask is not None and (where := _as_where(call, mask, wholes, new)) is not None:
            call = where
        elif wholes and (op is p.DETACH or (isinstance(op, Aten) and op.is_pointwise)):
            _widen(call, wholes, new)
        new.calls.append(call)
    return new


def _mask_of(call: Call) -> Value | None:
    """The index, if it is one mask over the leading axes."""
    mask, *others = call.args[1]
    return mask if mask is not None and mask.meta.dtype == torch.bool and not others else None


def _spread(mask: Value, like: Value, call: Call, graph: Graph) -> Value:
    shape = mask.shape + (1,) * (len(like.shape) - len(mask.shape))
    mask = graph.emit(p.RESHAPE, (mask, shape), mask.meta.shaped(shape), call.site)
    meta = mask.meta._replace(device=like.meta.device)
    return mask if meta == mask.meta else graph.emit(p.ASSIGN, (mask, meta), meta, call.site)


def _as_where(call: Call, mask: Value, wholes: dict[Value, Any], graph: Graph) -> Call | None:
    old, _, new, *accumulates = call.args
    if any(accumulates):
        return None
    if new in wholes:
        source, new = wholes[new]
        if source is not mask or new.meta != old.meta:
            return None
    elif len(new.shape) > len(old.shape) - len(mask.shape) or new.meta.dtype != old.meta.dtype:
        return None
    args = _spread(mask, old, call, graph), new, old
    return Call(_WHERE, args, call.outs, call.site, call.grad)


def _widen(call: Call, wholes: dict[Value, Any], graph: Graph) -> None:
    """Ones stand in for what is not selected, where a function or its slope may not be finite."""
    tensors = operands(call.args)
    if len(call.outs) != 1 or not tensors or not all(x in wholes for x in tensors):
        return
    mask, first = wholes[tensors[0]]
    if any(wholes[x][0] is not mask or wholes[x][1].shape != first.shape for x in tensors):
        return
    if call.op.is_ordered or not first.meta.dtype.is_floating_point:
        return

    def safe(x: Value) -> Value:
        whole = wholes[x][1]
        one = graph.emit(p.FULL, (1, whole.meta.shaped(())), whole.meta.shaped(()), call.site)
        args = _spread(mask, whole, call, graph), whole, one
        return graph.emit(_WHERE, args, whole.meta, call.site)

    out = Value(call.outs[0].meta.shaped(first.shape))
    graph.calls.append(Call(call.op, substitute(call.args, safe), (out,), call.site, call.grad))
    wholes[call.outs[0]] = mask, out
