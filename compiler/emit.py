"""From a scheduled program to a JAX function, and a note on what each step became."""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from loopgrad.compiler.errors import Site
from loopgrad.compiler.log import CUT, Kind
from loopgrad.compiler.rules import IN_JAX
from loopgrad.compiler.schedule import Node, Program, without_broadcasts
from loopgrad.compiler.tables import EMPTY, plan_read
from loopgrad.compiler.windows import find_window
from loopgrad.interop.specs import JAX_DTYPES
from loopgrad.ops import multilinear
from loopgrad.ops.dtypes import widen
from loopgrad.ops.gather import Gather

Values = dict[Any, Array]  # each node's, flat; and each input's, by its position
Step = Callable[[Values], Array]


@dataclass(frozen=True)
class Emitted:
    """`function` maps the arrays at the positions `inputs` to the outputs."""

    function: Callable[..., list[Array]]
    jitted: Any
    inputs: list[int]
    notes: list[tuple[Site | None, str]]
    has_64_bits: bool


def emit(
    program: Program, dtypes: Sequence[torch.dtype], sites: Sequence[Site | None], inputs: list[int]
) -> Emitted:
    """Lower a program whose outputs have these dtypes and were last written at these sites."""
    lowering = _Lowering(program.nodes)
    outputs = []
    for table, dtype, site in zip(program.outputs, dtypes, sites, strict=True):
        step, how = lowering.read(table, dtype)
        outputs.append(step)
        lowering.notes.append((site, f"a result of shape {table.shape}: {how}"))
    steps: list[tuple[Node, Step]] = []
    for node in reversed(program.nodes):  # A window leaves its products unread.
        if node in lowering.needed:
            steps.insert(0, (node, lowering.lower(node)))

    def compiled_loop(*arrays: Array) -> list[Array]:
        values: Values = dict(zip(inputs, arrays, strict=False))
        for node, step in steps:
            values[node] = step(values).astype(_in_jax(node.op.dtype)).ravel()
        return [output(values) for output in outputs]

    has_64_bits = any(dtype.itemsize == 8 for dtype in lowering.dtypes)
    for node in program.nodes:
        node.operands = []  # The steps keep the nodes, but have factored these tables.
    return Emitted(compiled_loop, jax.jit(compiled_loop), inputs, lowering.notes[::-1], has_64_bits)


def _in_jax(dtype: torch.dtype) -> Any:
    return jax.dtypes.canonicalize_dtype(JAX_DTYPES[dtype])


def _on_host(values: torch.Tensor) -> np.ndarray:
    return (values.float() if values.dtype is torch.bfloat16 else values).numpy()


class _Lowering:
    def __init__(self, nodes: list[Node]) -> None:
        self.nodes, self.firsts = nodes, [node.first for node in nodes]
        self.needed: set[Node] = set()
        self.dtypes: set[torch.dtype] = set()
        self.notes: list[tuple[Site | None, str]] = []

    def lower(self, node: Node) -> Step:
        op = node.op
        self.dtypes.add(op.dtype)
        if op.kind is Kind.INPUT:
            return lambda values: values[op.detail]
        if node.values is not None:
            constant = _on_host(node.values)
            return lambda values: jnp.asarray(constant)
        step, how = self._sum(node) if op.kind is Kind.SUM else self._rule(node)
        wavefront = f" in wavefront {node.wavefront} of a recurrence" if node.wavefront else ""
        self.notes.append((op.site, how + wavefront))
        return step

    def _rule(self, node: Node) -> tuple[Step, str]:
        rule, is_block = node.op.detail, node.op.kind is Kind.BLOCK
        reads, hows = zip(*(self.read(table, rule.compute) for table in node.operands), strict=True)

        def apply(*operands: Array) -> Array:
            return IN_JAX[rule.name](*operands, *rule.static)

        batched = jax.vmap(apply) if is_block else apply
        count = node.shape[0] if is_block else math.prod(node.shape)
        how = (
            f"one {rule.name} of {count:,} {'lanes' if is_block else 'values'}, from "
            + " and ".join(hows)
        )
        return lambda values: batched(*(read(values) for read in reads)), how

    def _sum(self, node: Node) -> tuple[Step, str]:
        (terms, counts), dtype = node.operands, node.op.dtype
        if (counts != counts[0]).any():
            read, how = self.read(terms, dtype)
            segments = Gather(np.repeat(np.arange(counts.size), counts), counts.size)
            how = f"{counts.size:,} sums of different lengths, from {how}"
            return lambda values: multilinear.apply(segments, read(values), slot=0), how
        terms = terms.reshape(counts.size, counts[0])
        if window := self._window(terms, dtype):
            return window
        read, how = self.read(terms.reshape(*node.shape, counts[0]), dtype)
        widened = widen if dtype.is_floating_point else jnp.asarray
        how = f"{counts.size:,} sums of {counts[0]:,} terms, from {how}"
        return lambda values: widened(read(values)).sum(-1), how

    def _window(self, terms: np.ndarray, dtype: torch.dtype) -> tuple[Step, str] | None:
        products = self._only_source(terms)
        if (
            products is None
            or products.op.kind is not Kind.POINTWISE
            or not dtype.is_floating_point
        ):
            return None
        if products.op.detail.name != "multiply" or products.op.dtype != dtype:
            return None
        a, b = (table.ravel()[terms - products.first] for table in products.operands)
        window = find_window(a, b) or find_window(b, a)
        if window is None:
            return None
        (image, _), (kernels, _) = self.read(window.image, dtype), self.read(window.kernels, dtype)
        size = "x".join(map(str, window.kernels.shape[-2:]))
        how = f"local_conv, because the products that it sums slide a {size} window"
        return lambda values: window(image(values), kernels(values)), how

    def _only_source(self, table: np.ndarray) -> Node | None:
        if table.size == 0 or table.min() == 0 or table.max() >= CUT:
            return None
        low, high = (bisect.bisect_right(self.firsts, end) for end in (table.min(), table.max()))
        return self.nodes[low - 1] if low == high else None

    def read(self, table: np.ndarray, dtype: torch.dtype) -> tuple[Step, str]:
        """The step that reads a table of places in some dtype, and how it does so."""
        self.dtypes.add(dtype)
        shape, lean = table.shape, without_broadcasts(table)
        sources, local = self._sources(lean)
        if all(node.values is not None for node, _ in sources):
            known = [node.values.to(dtype) for node, _ in sources if node.values is not None]
            constant = _on_host(torch.cat([*known, torch.zeros(1, dtype=dtype)]))[local]
            if local.size and (local == local.flat[0]).all():
                constant = constant.flat[0]
            return lambda values: jnp.broadcast_to(
                jnp.asarray(constant, _in_jax(dtype)), shape
            ), "constants"
        self.needed.update(node for node, _ in sources)
        plan = plan_read(local)

        def step(values: Values) -> Array:
            parts = [
                lax.stop_gradient(values[node]) if cut else values[node] for node, cut in sources
            ]
            flat = jnp.concatenate([part.astype(_in_jax(dtype)) for part in parts])
            return jnp.broadcast_to(plan(flat), shape)

        return step, str(plan)

    def _sources(self, table: np.ndarray) -> tuple[list[tuple[Node, bool]], np.ndarray]:
        """The nodes that a table reads, with or without gradient, and its places in their join."""
        if (node := self._only_source(table)) is not None:
            return [(node, False)], table - node.first
        places = table & ~CUT
        which = 2 * np.searchsorted(self.firsts, places, "right") + (table >= CUT)
        shifts, sources, size = np.full(2 * len(self.nodes) + 2, EMPTY, np.int32), [], 0
        for found in np.flatnonzero(np.bincount(which.ravel())).tolist():
            if found >= 2:
                node = self.nodes[found // 2 - 1]
                sources.append((node, bool(found % 2)))
                shifts[found] = size - node.first
                size += math.prod(node.shape)
        return sources, np.asarray(places + shifts[which])
