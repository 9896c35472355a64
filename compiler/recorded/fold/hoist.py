"""Take out of a loop's body what is the same in every iteration, and its walks along an axis."""

from collections.abc import Hashable

from loopgrad.compiler.ir import primitives as p
from loopgrad.compiler.ir.graphs import Call, Renamed, Value, operands, prune, spelled, substitute
from loopgrad.compiler.recorded.fold.build import Draft

_MOST_COPIED = 1 << 24  # elements in rows that overlap
_OVERLAP = 2  # Rows that hold each element no more often than this are never too many.


def hoist(draft: Draft) -> None:
    outside = draft.constants | {x: x for x in draft.body.constants}
    draft.before.constants |= draft.body.constants
    known: dict[Hashable, tuple[Value, ...]] = {}
    same = Renamed()
    kept = []
    for call in draft.body.calls:
        call.args = substitute(call.args, same.__getitem__)
        if not call.op.is_ordered:
            key = call.op, spelled(call.args, Renamed()), call.grad
            if known.setdefault(key, call.outs) is not call.outs:
                same.update(zip(call.outs, known[key], strict=True))
                continue
        if not call.op.is_ordered and all(x in outside for x in operands(call.args)):
            outs = tuple(y and Value(y.meta) for y in call.outs)
            args = substitute(call.args, outside.__getitem__)
            draft.before.calls.append(Call(call.op, args, outs, call.site, call.grad))
            outside |= zip(call.outs, outs, strict=True)
            if call.op is p.FULL or call.op.name == "expand":  # These cost nothing where they are.
                kept.append(call)
        elif not _as_rows(call, draft, outside):
            kept.append(call)
    body = draft.body
    body.calls, body.outputs = kept, [same[y] for y in body.outputs]
    body.calls, body.constants = prune(body).calls, {}
    made = {y for call in body.calls for y in call.outs}
    used = dict.fromkeys([*[x for call in body.calls for x in operands(call.args)], *body.outputs])
    draft.constants = {x: outside[x] for x in used if x in outside and x not in made}
    draft.rows = {x: draft.rows[x] for x in used if x in draft.rows}
    draft.tables = {x: draft.tables[x] for x in used if x in draft.tables}


def _as_rows(call: Call, draft: Draft, outside: dict[Value, Value]) -> bool:
    if call.op not in (p.SELECT, p.NARROW):
        return False
    (x, dim, start, *extent), (row,) = call.args, call.outs
    width, step = extent or (None, 1)
    if x not in outside or start not in draft.tables or step != 1 or not row.size:
        return False
    if draft.length * row.size > max(_MOST_COPIED, _OVERLAP * x.size):
        return False
    args = outside[x], dim, p.Starts(draft.tables[start]), width
    draft.rows[row] = draft.before.emit(p.ROWS, args, draft.stacked(row.meta), call.site)
    return True
