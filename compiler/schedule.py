"""From a log of events to a program whose size does not grow with the trip counts.

Events that nothing uses are dropped. All events of one source site become one node. Chains of
additions become sums. Any other cycle between sites is cut into wavefronts.
"""

import graphlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse

from loopgrad.compiler.errors import Site, refusal
from loopgrad.compiler.log import CUT, Kind, Log

MOST_NODES = 200


class Op(NamedTuple):
    """What the events of one node have in common."""

    kind: Kind
    detail: Any
    site: Site | None
    dtype: torch.dtype
    shapes: tuple[tuple[int, ...], ...] = ()  # of a block op's operands


class Piece(NamedTuple):
    """The live lanes of one event. A sum's operands are its terms, flat, and their counts."""

    op: Op
    ids: np.ndarray
    operands: list[np.ndarray]

    @property
    def reads(self) -> list[np.ndarray]:
        return self.operands[:1] if self.op.kind is Kind.SUM else self.operands


@dataclass(eq=False)
class Node:
    """One batched op. Its values have the places from `first` on, which its readers' tables hold."""

    op: Op
    first: int
    shape: tuple[int, ...]
    operands: list[np.ndarray]
    wavefront: int
    values: torch.Tensor | None = None  # of a constant


@dataclass
class Program:
    """Nodes in an order that can run, and tables of the places that make up each output."""

    nodes: list[Node]
    outputs: list[np.ndarray]
    used: np.ndarray  # for each id, whether the outputs depend on its value
    used_cut: np.ndarray  # the same, but through a cut


def schedule(log: Log, outputs: Sequence[np.ndarray]) -> Program:
    """The program that computes these ids."""
    pieces, used, used_cut = _live_pieces(log, outputs)
    groups, cycles = _order(pieces, log.size)
    if cycles:
        pieces = _merge_additions(pieces, cycles, outputs, log.size)
        groups, cycles = _order(pieces, log.size)
    batches: list[tuple[int, list[Piece]]] = []
    for ops in groups:
        own = [piece for piece in pieces if piece.op in ops]
        batches += _wavefronts(own, log.size) if ops & cycles else [(0, own)]
        if len(batches) > MOST_NODES:
            raise refusal(
                f"the program needs more than the limit of {MOST_NODES} steps, because each "
                "iteration uses the last one's result or has another shape",
                own[-1].op.site,
                "Only sums may be carried through a long loop. Keep the recurrence outside.",
            )

    places, nodes, first = np.zeros(log.size, np.int32), [], 1

    def placed(ids: np.ndarray) -> np.ndarray:
        lean = without_broadcasts(ids)
        return np.broadcast_to(places[lean & ~CUT] | (lean & CUT), ids.shape)

    for wavefront, batch in batches:
        op, ids = batch[0].op, _join([piece.ids for piece in batch])
        places[ids.ravel()] = np.arange(first, first + ids.size)
        columns = [_join(column) for column in zip(*(p.operands for p in batch), strict=True)]
        operands = (
            [placed(columns[0]), columns[1]] if op.kind is Kind.SUM else list(map(placed, columns))
        )
        values = log.evaluate(ids, op.dtype).flatten() if op.kind is Kind.CONSTANT else None
        nodes.append(Node(op, first, ids.shape, operands, wavefront, values))
        first += ids.size
    return Program(nodes, [placed(ids) for ids in outputs], used, used_cut)


def without_broadcasts(table: np.ndarray) -> np.ndarray:
    """The table with one entry along each axis that NumPy has broadcast."""
    return table[(..., *(slice(None if stride else 1) for stride in table.strides))]


def _join(arrays: Sequence[np.ndarray]) -> np.ndarray:
    if len(arrays) == 1:
        return arrays[0]
    if len({x.shape[1:] for x in arrays}) == 1:
        return np.concatenate(arrays)
    return np.concatenate([x.ravel() for x in arrays])


def _live_pieces(
    log: Log, outputs: Sequence[np.ndarray]
) -> tuple[list[Piece], np.ndarray, np.ndarray]:
    used, used_cut = np.zeros((2, log.size), bool)

    def use(ids: np.ndarray) -> None:
        lean = without_broadcasts(ids)
        if lean.size and lean.max() >= CUT:
            used_cut[lean[lean >= CUT] - CUT] = True
            lean = lean & ~CUT
        used[lean] = True

    for ids in outputs:
        use(ids)
    pieces = []
    for event in reversed(log.events):
        lanes = used[event.span].reshape(event.shape[0], -1).any(1)
        if not lanes.any():
            continue
        ids, operands = event.ids, event.operands
        if not lanes.all():
            ids, operands = ids[lanes], [x[lanes] for x in operands]
        for x in operands:
            use(x)
        if event.kind is Kind.POINTWISE and event.detail.name == "cast":  # It moved a cut past it.
            used_cut[operands[0][used_cut[ids]] & ~CUT] = True
        shapes = tuple(x.shape[1:] for x in operands) if event.kind is Kind.BLOCK else ()
        if event.kind is Kind.SUM:
            operands = [operands[0].ravel(), np.full(ids.size, operands[0].shape[-1])]
        detail = None if event.kind is Kind.CONSTANT else event.detail
        pieces.append(Piece(Op(event.kind, detail, event.site, event.dtype, shapes), ids, operands))
    return pieces[::-1], used, used_cut


def _flat_reads(pieces: Sequence[Piece]) -> np.ndarray:
    reads = [without_broadcasts(x).ravel() for piece in pieces for x in piece.reads]
    return np.concatenate([np.zeros(0, np.int32), *reads]) & ~CUT


def _order(pieces: list[Piece], size: int) -> tuple[list[set[Op]], set[Op]]:
    """Sets of ops that depend on each other, in an order that can run, and the ops on a cycle."""
    by_op = defaultdict(list)
    for piece in pieces:
        by_op[piece.op].append(piece)
    ops, owner = list(by_op), np.full(size, len(by_op), np.int32)
    for i, op in enumerate(ops):
        owner[np.concatenate([piece.ids.ravel() for piece in by_op[op]])] = i
    needs = [np.flatnonzero(np.bincount(owner[_flat_reads(by_op[op])])[: len(ops)]) for op in ops]
    edges = [(i, int(j)) for i, needed in enumerate(needs) for j in needed]
    ends = np.array(edges, int).reshape(-1, 2).T
    graph = sparse.coo_array((np.ones(len(edges)), ends), (len(ops) + 1,) * 2)
    _, component = sparse.csgraph.connected_components(graph, connection="strong")
    members, sorter = defaultdict(set), graphlib.TopologicalSorter[int]()
    for op, c in zip(ops, component, strict=False):
        members[c].add(op)
        sorter.add(c)
    for i, j in edges:
        if component[i] != component[j]:
            sorter.add(component[i], component[j])
    cycles = {ops[i] for i, j in edges if component[i] == component[j]}
    return [members[c] for c in sorter.static_order()], cycles


def _merge_additions(
    pieces: list[Piece], cycles: set[Op], outputs: Sequence[np.ndarray], size: int
) -> list[Piece]:
    """Fold each addition whose only use is another addition into that one, element by element."""
    links = {op for op in cycles if op.kind is Kind.POINTWISE and op.detail.name == "add"}
    links = {op for op in links if op.dtype is not torch.bool}
    adds = [piece for piece in pieces if piece.op in links]
    if not adds:
        return pieces
    ids = np.concatenate([piece.ids.ravel() for piece in adds])
    terms = np.stack(
        [np.concatenate([p.operands[side].ravel() for p in adds]) for side in (0, 1)], 1
    )
    kinds = {dtype: i for i, dtype in enumerate({op.dtype for op in links})}
    dtypes = np.concatenate([np.full(p.ids.size, kinds[p.op.dtype], np.int8) for p in adds])
    position = np.full(size, -1, np.int32)
    position[ids] = np.arange(ids.size)

    inner = position[terms & ~CUT]
    is_free = np.bincount(inner[inner >= 0], minlength=ids.size) == 1
    others = _flat_reads([piece for piece in pieces if piece.op not in links])
    for reads in (others, *(x & ~CUT for x in outputs)):
        found = position[reads]
        is_free[found[found >= 0]] = False
    is_link = (inner >= 0) & (terms < CUT) & is_free[inner] & (dtypes[inner] == dtypes[:, None])
    if not is_link.any():
        return pieces

    root = np.arange(ids.size)
    root[inner[is_link]] = np.nonzero(is_link)[0]
    while not np.array_equal(jumped := root[root], root):
        root = jumped
    is_term = ~is_link & (terms != 0)
    sums = root[np.nonzero(is_term)[0]]
    ordered = terms[is_term][np.argsort(sums, kind="stable")]
    counts = np.bincount(sums, minlength=ids.size)
    starts, is_root = np.concatenate([[0], np.cumsum(counts)]), root == np.arange(ids.size)

    merged, low = [], 0
    for piece in pieces:
        if piece.op not in links:
            merged.append(piece)
            continue
        high = low + piece.ids.size
        kept = is_root[low:high]
        if kept.any():
            op = piece.op._replace(kind=Kind.SUM, detail=None)
            own = piece.ids if kept.all() else piece.ids.ravel()[kept]
            merged.append(
                Piece(op, own, [ordered[starts[low] : starts[high]], counts[low:high][kept]])
            )
        low = high
    return merged


def _wavefronts(pieces: list[Piece], size: int) -> list[tuple[int, list[Piece]]]:
    """Batch the pieces of a cycle by the length of the longest chain that leads to them."""
    depth, batches = np.zeros(size, np.int32), defaultdict(list)
    for piece in pieces:
        own = 1 + int(depth[_flat_reads([piece])].max(initial=0))
        depth[piece.ids] = own
        batches[own, piece.op].append(piece)
    return [(own, batch) for (own, _), batch in sorted(batches.items(), key=lambda b: b[0][0])]
