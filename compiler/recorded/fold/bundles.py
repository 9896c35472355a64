"""Carry many tensors of one shape as one, as the column of a table that an inner loop fills."""

from loopgrad.compiler.ir import primitives as p
from loopgrad.compiler.ir.graphs import Call, Meta, Value
from loopgrad.compiler.recorded.fold.build import Draft

_FEWEST = 20  # more than the longest lag


def bundle_carries(draft: Draft) -> None:
    body, count = draft.body, len(draft.firsts)
    nexts = dict(zip(draft.firsts, body.outputs, strict=False))
    lasts = dict(zip(draft.firsts, draft.lasts, strict=True))
    order = {y: i for i, call in enumerate(body.calls) for y in call.outs}
    groups: dict[Meta, list[Value]] = {}
    for carry in sorted(nexts, key=lambda carry: order.get(nexts[carry], -1)):
        groups.setdefault(carry.meta, []).append(carry)
    for meta, carries in groups.items():
        if len(carries) < _FEWEST:
            continue
        meta = meta.shaped((len(carries), *meta.shape))
        bundle, last = Value(meta), Value(meta)
        firsts = tuple(map(draft.firsts.pop, carries))
        draft.firsts[bundle] = draft.before.emit(p.STACK, (firsts, 0), meta, draft.site)
        body.calls[:0] = _picks(bundle, carries)
        nexts[bundle] = body.emit(p.STACK, (tuple(map(nexts.pop, carries)), 0), meta, draft.site)
        draft.after[:0], lasts[bundle] = _picks(last, [*map(lasts.pop, carries)]), last
    draft.lasts = [*lasts.values()]
    body.inputs = [*draft.constants, *draft.firsts, *draft.rows, *draft.tables]
    body.outputs[:count] = nexts.values()


def _picks(stack: Value, rows: list[Value]) -> list[Call]:
    return [Call(p.SELECT, (stack, 0, i), (row,)) for i, row in enumerate(rows)]
