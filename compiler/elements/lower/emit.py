"""From a scheduled program to a JAX function, and a note on what each step became."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from jax import Array

from loopgrad.compiler.elements.ir.ids import PAD
from loopgrad.compiler.elements.ir.log import Kind
from loopgrad.compiler.elements.ir.rules import as_numpy, identity
from loopgrad.compiler.elements.lower import scan
from loopgrad.compiler.elements.lower.dots import find_dots
from loopgrad.compiler.elements.lower.reads import Reader
from loopgrad.compiler.elements.lower.steps import (
    TABLES,
    Apply,
    Argument,
    Compute,
    Fixed,
    Routine,
    Segments,
    Step,
)
from loopgrad.compiler.elements.lower.windows import find_window
from loopgrad.compiler.elements.schedule.graph import Op
from loopgrad.compiler.elements.schedule.stages import Node, Program, Sizes, Stage
from loopgrad.compiler.errors import Site
from loopgrad.ops.pieces.gather import Gather

_MOST_ROUTINES = 16


class Executable(NamedTuple):
    """A function of the inputs and then the extras. JAX and the bridge know it by its identity."""

    function: Callable[..., list[Array]]
    jitted: Callable[..., list[Array]]


def executable_of(routine: Callable[..., list[Array]]) -> Executable:
    def compiled_loop(*arrays: Array) -> list[Array]:
        return routine(*arrays)

    return Executable(compiled_loop, jax.jit(compiled_loop))


@dataclass
class Family:
    """What successive plans for one kind of call share, so that they can share a program."""

    sizes: Sizes
    executable: Any = field(
        default_factory=lambda: functools.lru_cache(_MOST_ROUTINES)(executable_of)
    )
    # Each output's shape, or None if it varies.
    shapes: dict[int, tuple[int, ...] | None] = field(default_factory=dict)
    spared: set[Op] = field(default_factory=set)  # the ops that need `sparing`


@dataclass(frozen=True)
class Emitted:
    executable: Executable
    inputs: list[int]  # positions among the call's arrays
    extras: list[torch.Tensor]  # the constants and tables of a padded program
    trimmed: dict[int, tuple[int, ...]]  # the shapes of the outputs that come flat and padded
    notes: list[tuple[Site | None, str]]
    has_64_bits: bool
    nodes: int
    values: int  # that the nodes compute
    entries: int  # of the tables in the program
    uploaded: dict[torch.device, list[torch.Tensor]] = field(default_factory=dict)  # `extras`


class Output(NamedTuple):
    dtype: torch.dtype
    site: Site | None  # of the last write


def emit(program: Program, outputs: Sequence[Output], inputs: list[int], family: Family) -> Emitted:
    reader = Reader([node for stage in program.stages for node in stage.nodes], family.sizes)
    lowering, results, trimmed = _Lowering(reader, family.spared), [], {}
    for i, (table, (dtype, site)) in enumerate(zip(program.outputs, outputs, strict=True)):
        shape = table.shape
        if family.shapes.setdefault(i, shape) != shape:
            family.shapes[i], trimmed[i] = None, shape
            padding = family.sizes.fit(("output", i), table.size) - table.size
            table = np.pad(table.ravel(), (0, padding), constant_values=PAD)
        step, how = reader.read(table, dtype, is_result=True)
        results.append((step, table.shape))
        lowering.notes.append((site, f"a result of shape {shape}: {how}"))
    stages = [
        (tuple((node.first, node.op.dtype) for node in stage.nodes), lowering.lower(stage))
        for stage in reversed(program.stages)
        if not reader.needed.isdisjoint(stage.nodes)  # A kernel leaves its products unread.
    ]
    extras, nodes = lowering.constants, lowering.nodes
    if reader.tables:
        # Torch's memory is aligned as JAX wants it, and NumPy's is not.
        extras[TABLES] = torch.empty(sum(map(len, reader.tables)), dtype=torch.int32, device="cpu")
        np.concatenate(reader.tables, out=extras[TABLES].numpy())
    routine = Routine((*inputs, *extras), tuple(stages[::-1]), tuple(results))
    return Emitted(
        executable=family.executable(routine),
        inputs=inputs,
        extras=list(extras.values()),
        trimmed=trimmed,
        notes=lowering.notes[::-1],
        has_64_bits=any(dtype.itemsize == 8 for dtype in reader.dtypes),
        nodes=len(nodes),
        values=sum(node.size for node in nodes),
        entries=reader.entries,
    )


class _Lowering:
    def __init__(self, reader: Reader, spared: set[Op]) -> None:
        self.reader, self._spared = reader, spared
        self.nodes: list[Node] = []  # that have been lowered
        self.constants: dict[Hashable, torch.Tensor] = {}
        self.notes: list[tuple[Site | None, str]] = []

    def lower(self, stage: Stage) -> Step:
        node = stage.nodes[0]
        self.nodes += stage.nodes
        self.reader.dtypes.add(node.op.dtype)
        if stage.is_recurrence:
            how = (
                f"a scan of {node.shape[0]:,} steps, because iterations read earlier ones' results"
            )
            self.notes += [(member.op.site, how) for member in stage.nodes]
            return scan.lower(stage.nodes, self.reader, self._spared)
        if node.op.kind is Kind.INPUT:
            return Argument(node.op.detail)
        if node.values is not None and self.reader.sizes.padded:
            self.constants[node.op.dtype] = node.values
            return Argument(node.op.dtype)
        if node.values is not None:
            return Fixed(as_numpy(node.values))
        step, how = self._segments(node) or self._products(node) or self._rule(node)
        self.notes.append((node.op.site, how))
        return step

    def _rule(self, node: Node) -> tuple[Step, str]:
        rule, kind = node.op.detail, node.op.kind
        fill = identity(rule.name, rule.compute) if kind is Kind.REDUCE else 1
        reads, hows = zip(
            *(self.reader.read(x, rule.compute, fill) for x in node.operands), strict=True
        )
        if kind is Kind.BLOCK:
            what = f"on {node.shape[0]:,} sets of operands"
        else:
            terms = f" of {node.operands[0].shape[-1]:,} terms" if kind is Kind.REDUCE else ""
            what = f"for {node.size:,} values{terms}"
        shapes = tuple(x.shape for x in node.operands)
        compute = Compute(rule, kind, shapes, node.op in self._spared)
        return Apply(compute, reads), f"one {rule.name} {what}, from {' and '.join(hows)}"

    def _segments(self, node: Node) -> tuple[Step, str] | None:
        if node.counts is None:
            return None
        (terms,), counts = node.operands, np.zeros(node.size, np.intp)
        counts[: len(node.counts)] = node.counts
        counts[-1] += len(terms) - counts.sum()  # the padding
        which = np.repeat(np.arange(node.size, dtype=np.int32), counts)
        read, how = self.reader.read(terms, node.op.detail.compute)
        table = self.reader.table(which) if self.reader.sizes.padded else Gather(which, node.size)
        how = f"{len(node.counts):,} sums of different lengths, from {how}"
        return Segments(read, table, node.size, len(terms)), how

    def _products(self, node: Node) -> tuple[Step, str] | None:
        """A sum of products as one of the kernels that never hold the products."""
        rule, reader, dtype = node.op.detail, self.reader, node.op.dtype
        if rule.name != "sum" or reader.sizes.padded or not dtype.is_floating_point:
            return None
        terms = node.operands[0].reshape(math.prod(node.shape), node.operands[0].shape[-1])
        products = reader.only_source(terms)
        if products is None or products.op.kind is not Kind.POINTWISE:
            return None
        if products.op.detail.name != "multiply" or products.op.dtype != dtype:
            return None
        if products.op in self._spared:
            return None
        a, b = (table.ravel()[terms - products.first] for table in products.operands)
        if terms.shape[1] % 2 and (window := find_window(a, b) or find_window(b, a)):
            reads = tuple(reader.read(x, dtype)[0] for x in (window.image, window.kernels))
            size = "x".join(map(str, window.kernels.shape[-2:]))
            return Apply(window, reads), f"local_conv, because its products slide a {size} window"
        if dots := find_dots(*(x.reshape(node.shape[0], -1, x.shape[1]) for x in (a, b))):
            reads = tuple(reader.read(x, dtype)[0] for x in dots.tables)
            return Apply(dots, reads), f"{node.size:,} dot products, because they share their rows"
        return None
