"""Update a table in place, where nothing reads its old version afterwards, and drop dead stores."""

from collections.abc import Sequence
from dataclasses import replace

from loopgrad.ops.fused import nests
from loopgrad.ops.fused.expressions import Buffer
from loopgrad.ops.fused.nests import Nest, Repeat, Statement


def coalesced(body: Sequence[Statement]) -> list[Statement]:
    """Where a buffer starts as the copy of one that is then no longer needed, the two are one."""
    done: list[Statement] = []
    rest = [replace(x, body=coalesced(x.body)) if isinstance(x, Repeat) else x for x in body]
    own = set[Buffer]().union(*[x.writes for x in rest])
    seen: set[Buffer] = set()
    while rest:
        x = rest.pop(0)
        pair = _copied(x)
        is_first = pair and pair[0] in own and pair[1] not in seen and _is_new(pair[1], rest)
        if pair and is_first and (shared := _sharing(x, *pair, rest)) is not None:
            rest = shared
            continue
        if not pair or pair[0] is not pair[1]:
            done.append(x)
            seen |= x.reads | x.writes
    return done


def _copied(x: Statement) -> tuple[Buffer, Buffer] | None:
    """The source and the target, if the statement only copies one whole buffer to another."""
    if not isinstance(x, Nest) or len(x.stores) > 1:
        return None
    target, index, value, reduction, mask = x.stores[0]
    if value.op != "load" or reduction or mask or not (target.is_local and value.value.is_local):
        return None
    is_whole = value.args == index == nests.axes_for(target.shape)[1]
    return (value.value, target) if is_whole and value.value.shape == target.shape else None


def _is_new(target: Buffer, rest: Sequence[Statement]) -> bool:
    """A carry is written at the end of a step, and nothing in that step reads it afterwards."""
    return any(target in x.reads for x in rest)


def _sharing(
    copy: Statement, source: Buffer, target: Buffer, rest: Sequence[Statement]
) -> list[Statement] | None:
    """The later statements with `source` in the place of `target`, if that changes nothing.

    Those that read the source are moved ahead of the ones that use the target.
    """
    ahead, behind = list[Statement](), list[Statement]()
    reads, writes = {*copy.reads}, {*copy.writes}
    for x in rest:
        if x.reads & writes or x.writes & writes or x.writes & reads:
            behind.append(x)
            reads |= x.reads
            writes |= x.writes
        else:
            ahead.append(x)
    last = max(i for i, x in enumerate(behind) if target in x.reads | x.writes)
    for i, x in enumerate(behind):
        is_copy_back = i == last and _copied(x) == (target, source)
        if source in x.reads or (source in x.writes and i <= last and not is_copy_back):
            return None

    def renamed(nest: Nest) -> Nest:
        if target not in nest.reads | nest.writes:
            return nest
        return nests.moved(nest, lambda x, index: (source if x is target else x, index))

    return nests.mapped([*ahead, *behind], renamed)


def without_dead_stores(body: Sequence[Statement]) -> list[Statement]:
    """Keep the stores that lead to a result."""
    every = [nest for nest, _ in nests.nests_in(body)]
    live = {buffer for nest in every for buffer in nest.writes if not buffer.is_local}
    live.update(*[x.counted for x in body if isinstance(x, Repeat)])

    def kept(nest: Nest) -> Nest | None:
        stores = tuple(store for store in nest.stores if store.buffer in live)
        if len(stores) == len(nest.stores):
            return nest
        is_reduced = nest.reduces and not any(store.reduction for store in stores)
        return Nest(nest.axes, stores, () if is_reduced else nest.inner) if stores else None

    count = 0
    while count < len(live):
        count = len(live)
        for nest in filter(None, map(kept, reversed(every))):
            live |= nest.reads
    return nests.mapped(body, kept)
