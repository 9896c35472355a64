"""Put a scan around each cycle of statements. All others run for every iteration at once.

This is Allen and Kennedy's vectorisation (ACM TOPLAS 9(4), 1987).
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from scipy.sparse import coo_array, csgraph

from loopgrad.compiler.vectorised.ir.formulas import Axis
from loopgrad.compiler.vectorised.ir.statements import Buffer, Name, Read, Scan, Statement, Write
from loopgrad.compiler.vectorised.passes import flow
from loopgrad.compiler.vectorised.passes.sharing import Sharing, sharings
from loopgrad.compiler.vectorised.passes.winners import with_last_writes

Edge = tuple[int, int]


def scheduled(statements: Sequence[Statement]) -> list[Statement | Scan]:
    found = sharings(statements)
    recurrent = [key for key, sharing in found.items() if sharing is Sharing.RECURRENT]
    return with_last_writes(_ordered(statements, recurrent), statements, found)


def _ordered(
    statements: Sequence[Statement], recurrent: list[tuple[Buffer, Axis]]
) -> list[Statement | Scan]:
    returns: dict[
        tuple[Buffer, Axis], Edge
    ] = {}  # from one iteration's last access to the next's first
    for buffer, loop in recurrent:
        inside = [
            i
            for i, x in enumerate(statements)
            if isinstance(x, Read | Write) and x.place.buffer is buffer and loop in x.loops
        ]
        if inside:
            returns[buffer, loop] = inside[-1], inside[0]
    if not returns:
        return [*statements]
    edges = [*_forward_edges(statements, {buffer for buffer, _ in recurrent}), *returns.values()]
    body: list[Statement | Scan] = []
    for members in _components(len(statements), edges):
        loops = [loop for (_, loop), (last, _) in returns.items() if last in members]
        if not loops:
            body.append(statements[members[0]])
            continue
        loop = min(loops, key=lambda axis: axis.number)
        inner = [key for key in recurrent if key[1] is not loop]
        body.append(Scan(loop, _ordered([statements[i] for i in members], inner)))
    return body


def _forward_edges(statements: Sequence[Statement], chained: set[Name]) -> list[Edge]:
    """From each value to its uses, and between the accesses to a buffer that is written to."""
    chained = chained | flow.written(statements)
    latest: dict[object, int] = {}
    edges = []
    for i, x in enumerate(statements):
        edges += [(latest[name], i) for name in x.uses if name in latest]
        latest |= dict.fromkeys([*x.gives, *chained.intersection(x.uses)], i)
    return edges


def _components(count: int, edges: list[Edge]) -> list[list[int]]:
    """The strongly connected ones, each after all that it needs, and otherwise as written."""
    graph = coo_array((np.ones(len(edges)), tuple(np.transpose(edges))), (count, count))
    labels = csgraph.connected_components(graph, connection="strong")[1].tolist()
    members, following, waits = defaultdict(list), defaultdict(set), Counter[int]()
    for i, label in enumerate(labels):
        members[label].append(i)
    for a, b in {(labels[i], labels[j]) for i, j in edges if labels[i] != labels[j]}:
        following[a].add(b)
        waits[b] += 1
    ready, done = sorted(group for label, group in members.items() if not waits[label]), []
    while ready:
        done.append(heapq.heappop(ready))
        for label in following[labels[done[-1][0]]]:
            waits[label] -= 1
            if not waits[label]:
                heapq.heappush(ready, members[label])
    return done
