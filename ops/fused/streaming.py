"""Which results of a CPU kernel are written past the cache.

An ordinary store first reads its cache line, which is a third of a copy's traffic. A non-temporal
store does not, but it is slow unless it fills whole lines.
"""

import math

from loopgrad.ops.fused import expressions as e
from loopgrad.ops.fused import nests
from loopgrad.ops.fused.expressions import Buffer
from loopgrad.ops.fused.nests import Program, Store
from loopgrad.ops.fused.tiling import CACHE_LINE

# A smaller result and its source may both stay in the last cache, for whatever reads them next.
_FEWEST_BYTES = 16 << 20
_FEWEST_LINES = 4


def streamed(program: Program) -> set[Buffer]:
    """The large results that the kernel only copies rows into."""
    found = [nest for nest, _ in nests.nests_in(program.body, 1)] if program.tasks else []
    stores = [store for nest in found for store in nest.stores]
    large = {
        x
        for x, *_ in stores
        if not x.is_local and math.prod(x.shape) * x.dtype.itemsize >= _FEWEST_BYTES
    }
    others = {store.buffer for store in stores if not _copies_lines(store)}
    return large.difference(others, *[nest.reads for nest in found])


def _copies_lines(store: Store) -> bool:
    """In a program of tasks, a buffer has at most one axis."""
    if store.reduction or store.mask or store.value.op != "load" or not store.place:
        return False
    terms, offset = e.terms_of(store.place[0])
    source, _ = e.terms_of(e.linear((i, 1) for i in store.value.args))
    rows = [x for x, factor in terms if factor == 1 and x.op == "axis" and (x, 1) in source]
    if len(rows) != 1:
        return False
    line, length = CACHE_LINE // store.buffer.dtype.itemsize, rows[0].value.size
    steps = [factor for x, factor in terms if x is not rows[0]]
    return length >= _FEWEST_LINES * line and not math.gcd(length, offset, *steps) % line
