"""A recurrence as one `lax.scan`, which carries only the steps that later ones still read."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from loopgrad.compiler.elements.ir.ids import CUT, PAD, ZERO, without_broadcasts
from loopgrad.compiler.elements.ir.log import Kind
from loopgrad.compiler.elements.ir.rules import identity
from loopgrad.compiler.elements.lower.reads import Reader
from loopgrad.compiler.elements.lower.steps import Compute, Step, Values, in_jax
from loopgrad.compiler.elements.lower.tables import EMPTY, Read, plan_read
from loopgrad.compiler.elements.schedule.graph import Op
from loopgrad.compiler.elements.schedule.stages import Node
from loopgrad.compiler.exact import convert
from loopgrad.compiler.scans.staged import staged
from loopgrad.ops.pieces.gather import take

# A ring of up to this many steps is shifted along, so that a lag is always read from one place.
# That is a slice, which XLA fuses, where a place that goes round takes a gather.
_MOST_SHIFTED = 4


@dataclass(frozen=True)
class _Part:
    """The entries of an operand that come from one node of the cycle. Ints name streams."""

    source: int
    is_past: bool  # They are in its ring of earlier steps, and not in this step.
    is_cut: bool
    index: int | Read
    mask: int | None


_Operand = tuple[int | None, tuple[_Part, ...]]  # a stream from outside, overlaid with parts


class _InnerRead(NamedTuple):
    """The entries of a table that read one node of the cycle in one way."""

    source: int
    is_past: bool
    is_cut: bool
    mask: np.ndarray  # which entries
    lags: np.ndarray  # how many steps back each reads
    cells: np.ndarray  # and where in that step


@dataclass(frozen=True)
class _Member:
    """A node of the cycle."""

    compute: Compute
    operands: tuple[_Operand, ...]
    dtype: torch.dtype
    ring: tuple[int, int]  # how many steps are kept, and the size of one


@dataclass(frozen=True)
class Scan:
    """A stream is an array that has an entry for each step, or one for all of them."""

    length: int
    streams: tuple[Step, ...]
    members: tuple[_Member, ...]

    def __call__(self, values: Values) -> list[Array]:
        return staged(self._run, *[stream(values) for stream in self.streams])

    def _run(self, *streams: Array) -> list[Array]:
        shared = {i: x[0] for i, x in enumerate(streams) if len(x) == 1}

        def step(
            rings: list[Array], given: tuple[Array, dict[int, Array]]
        ) -> tuple[list[Array], list[Array]]:
            time, streams_now = given[0], shared | given[1]
            results: list[Array] = []
            for member in self.members:
                dtype = in_jax(member.compute.rule.compute)
                operands = [
                    _operand(*x, streams_now, rings, results, dtype) for x in member.operands
                ]
                results.append(convert(member.compute(*operands), in_jax(member.dtype)).ravel())
            return [_pushed(*pair, time) for pair in zip(rings, results, strict=True)], results

        rings = [jnp.zeros(member.ring, in_jax(member.dtype)) for member in self.members]
        varying = {i: x for i, x in enumerate(streams) if i not in shared}
        return lax.scan(step, rings, (jnp.arange(self.length, dtype=jnp.int32), varying))[1]


def _operand(
    outside: int | None,
    parts: tuple[_Part, ...],
    streams: dict[int, Array],
    rings: list[Array],
    results: list[Array],
    dtype: np.dtype,
) -> Array:
    value: Any = None if outside is None else streams[outside]
    for part in parts:
        flat = (rings if part.is_past else results)[part.source].ravel()
        flat = lax.stop_gradient(flat) if part.is_cut else flat
        picked = (
            part.index(flat) if isinstance(part.index, Read) else take(flat, streams[part.index])
        )
        picked = convert(picked, dtype)
        value = picked if part.mask is None else jnp.where(streams[part.mask] != 0, picked, value)
    return value


def _rows(times: np.ndarray, lags: np.ndarray, depth: int) -> np.ndarray:
    """Where a ring holds, at each time, what was pushed so many steps before."""
    return lags - 1 if depth <= _MOST_SHIFTED else (times - lags) % depth


def _pushed(ring: Array, values: Array, time: Array) -> Array:
    if len(ring) < 2:
        return values[None][: len(ring)]
    if len(ring) <= _MOST_SHIFTED:
        return jnp.concatenate([values[None], ring[:-1]])
    return lax.dynamic_update_index_in_dim(ring, values, time % len(ring), 0)


def lower(nodes: list[Node], reader: Reader, spared: set[Op]) -> Scan:
    """The scan for nodes whose first two axes are the step and the slot."""
    length, padded = nodes[0].shape[0], reader.sizes.padded
    low, high = nodes[0].first, nodes[-1].first + nodes[-1].size
    sizes = [node.size // length for node in nodes]
    streams: list[Step] = []

    def stream(step: Step) -> int:
        streams.append(step)
        return len(streams) - 1

    tables = [[without_broadcasts(table) for table in node.operands] for node in nodes]
    inner_reads = [[_inside(table, nodes) for table in per_operand] for per_operand in tables]
    lags = [0] * len(nodes)
    for source, _, _, _, lag, _ in (
        part for per_operand in inner_reads for parts in per_operand for part in parts
    ):
        lags[source] = max(lags[source], int(lag.max()))
    depths = [
        lag and reader.sizes.fit((node.op, "ring"), lag)
        for node, lag in zip(nodes, lags, strict=True)
    ]

    def operand(node: Node, table: np.ndarray, inside: list[_InnerRead]) -> _Operand:
        rule, places, parts = node.op.detail, table & ~CUT, []
        is_inside = (places >= low) & (places < high)
        is_whole = len(inside) == 1 and not padded and is_inside.all()
        for source, is_past, is_cut, mask, lag, cell in inside:
            index = np.full(table.shape, EMPTY, np.int32)
            rows = _rows(np.nonzero(mask)[0], lag, depths[source]) if is_past else 0
            index[mask] = rows * sizes[source] + cell
            steady = index.max(0)
            if not padded and ((index == steady) | ~mask).all():
                pick: int | Read = plan_read(steady)
            else:
                pick = stream(reader.table(np.maximum(index, 0)))
            where = None if is_whole else stream(reader.table(mask if padded else _lean(mask)))
            parts.append(_Part(source, is_past, is_cut, pick, where))
        if is_whole:
            return None, tuple(parts)
        fill = identity(rule.name, rule.compute) if node.op.kind is Kind.REDUCE else 1
        others = np.where(is_inside, PAD if (table == PAD).any() else ZERO, table).astype(np.int32)
        return stream(
            reader.read(others if padded else _lean(others), rule.compute, fill)[0]
        ), tuple(parts)

    members = []
    for node, per_operand, insides, depth, size in zip(
        nodes, tables, inner_reads, depths, sizes, strict=True
    ):
        reader.dtypes |= {node.op.dtype, node.op.detail.compute}
        shapes = tuple(table.shape[1:] for table in node.operands)
        compute = Compute(node.op.detail, node.op.kind, shapes, node.op in spared)
        operands = tuple(operand(node, *pair) for pair in zip(per_operand, insides, strict=True))
        members.append(_Member(compute, operands, node.op.dtype, (depth, size)))
    return Scan(length, tuple(streams), tuple(members))


def _inside(table: np.ndarray, nodes: list[Node]) -> list[_InnerRead]:
    places, parts = table & ~CUT, []
    for source, node in enumerate(nodes):
        is_read = (places >= node.first) & (places < node.first + node.size)
        if is_read.any():
            steps, cells = np.divmod(places[is_read] - node.first, node.size // node.shape[0])
            lags, cuts = np.nonzero(is_read)[0] - steps, table[is_read] >= CUT
            for is_past, is_cut in np.ndindex(2, 2):
                if (chosen := ((lags > 0) == is_past) & (cuts == is_cut)).any():
                    mask = is_read.copy()
                    mask[is_read] = chosen
                    parts.append(
                        _InnerRead(
                            source, bool(is_past), bool(is_cut), mask, lags[chosen], cells[chosen]
                        )
                    )
    return parts


def _lean(table: np.ndarray) -> np.ndarray:
    """The table with one entry along each axis on which it does not change."""
    for axis in range(table.ndim):
        first = table.take([0], axis) if table.size else table
        table = first if (table == first).all() else table
    return table
