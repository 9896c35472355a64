"""Merge nests over the same box, so that a value goes from one to the next in a register."""

from collections.abc import Sequence
from dataclasses import replace

from loopgrad.ops.fused import expressions as e
from loopgrad.ops.fused import nests
from loopgrad.ops.fused.nests import Nest, Repeat, Statement


def merged(body: Sequence[Statement]) -> list[Statement]:
    """Each nest joins the last one that it must follow if it can, or else one after that."""
    done: list[Statement] = []
    for x in body:
        if isinstance(x, Repeat):
            done.append(replace(x, body=merged(x.body)))
            continue
        first = next((i for i in reversed(range(len(done))) if nests.conflict(done[i], x)), 0)
        for i, earlier in enumerate(done[first:], first):
            if isinstance(earlier, Nest) and _can_merge(earlier, x):
                done[i] = _joined(earlier, x)
                break
        else:
            done.append(x)
    return done


def _is_regular(nest: Nest) -> bool:
    is_ordered = nest.inner and not nest.reduces
    return not (is_ordered or nest.is_product or any(store.mask for store in nest.stores))


def _can_merge(a: Nest, b: Nest) -> bool:
    """Each point must touch, of the buffers that both use, the same cell, and one of its own."""
    if a.axes != b.axes or not (_is_regular(a) and _is_regular(b)):
        return False
    if a.reduces and b.reduces and a.inner != b.inner:
        return False
    own = {*map(e.along, a.axes)}
    for shared in nests.conflict(a, b):
        first, *others = {index for x, index in (*a.accesses, *b.accesses) if x is shared}
        if others or not own <= {*first}:
            return False
    return True


def _joined(a: Nest, b: Nest) -> Nest:
    stored = {e.load(s.buffer, s.place): s.value for s in a.stores if s.buffer in b.reads}
    later = nests.rewritten(b, stored.get).stores if stored else b.stores
    kept = [store for store in a.stores if store.buffer not in b.writes]
    return Nest(a.axes, (*kept, *later), a.inner or b.inner)
