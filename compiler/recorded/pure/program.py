"""A whole recording as a pure graph, with what it takes to hand its results back."""

import collections
from collections.abc import Hashable
from typing import NamedTuple

import torch

from loopgrad.compiler.ir import primitives as p
from loopgrad.compiler.ir.aten import of
from loopgrad.compiler.ir.graphs import Call, Graph, Value, operands, prune, substitute
from loopgrad.compiler.recorded.pure.masks import without_masks
from loopgrad.compiler.recorded.pure.memory import Alias
from loopgrad.compiler.recorded.pure.translate import Translator
from loopgrad.compiler.recorded.record.runs import Recording


class Block(NamedTuple):
    """An output of the graph, which is all that some block of memory holds in the end."""

    input: int | None  # the caller's tensor that it is written to
    strides: tuple[int, ...] | None  # of a new tensor
    has_gradient: bool
    is_unversioned: bool = False  # Autograd does not count the write, as with `.data`.


class PureRecording(NamedTuple):
    graph: Graph
    blocks: list[Block]  # by output
    views: Graph  # from the inputs and then the blocks, to the tensors that the function gives


def purify(recording: Recording, has_gradients: bool) -> PureRecording:
    log = recording.log
    translator = Translator(log, has_gradients)
    graph, memory = translator.graph, translator.memory
    inputs = [translator.node(x) for x in log.inputs]
    translator.translate(log.calls)
    views = Graph([Value(x.meta) for x in log.inputs], [], [])
    known: dict[Alias, Value] = dict(zip(inputs, views.inputs, strict=True))
    strides = {translator.node(x): log.strides.get(x) for x in reversed(translator.defined())}
    blocks: list[Block] = []
    holes = [translator.node(hole) for hole, _ in recording.holes]
    holders = collections.Counter(node.store for node in (*inputs, *holes))
    used = {x for call in graph.calls for x in operands(call.args)}

    def output(value: Value, block: Block) -> Value:
        graph.outputs.append(value)
        blocks.append(block)
        views.inputs.append(Value(value.meta))
        return views.inputs[-1]

    def is_used_view(node: Alias) -> bool:
        """Whether it is all that the caller gets of its memory, and gets later calls' gradient."""
        is_alone = holders[node.store] == 1 and node.store.is_live and all(strides.get(node) or [0])
        is_cut = any(x.op is p.DETACH for x in node.lineage())
        return is_alone and not is_cut and node.version == node.store.version and node.value in used

    def find(node: Alias) -> Value:
        if node in known:
            return known[node]
        if node.parent is None or node.op is None or is_used_view(node):
            block = Block(None, strides[node], node.store.is_live)
            return known.setdefault(node, output(memory.read(node), block))
        args = (
            find(node.parent),
            *substitute(node.args, lambda x: output(x, Block(None, None, False))),
        )
        return known.setdefault(node, views.emit(node.op, args, node.meta, None))

    for i, (node, logged) in enumerate(zip(inputs, log.inputs, strict=True)):
        if node.store.version:
            is_unversioned = logged in log.unversioned
            output(memory.read(node), Block(i, None, node.store.is_live, is_unversioned))
            # Backward may read the old values, which the call overwrites in the end.
            old, graph.inputs[i] = graph.inputs[i], Value(node.meta)
            graph.calls.insert(
                0, Call(of(torch.ops.aten.clone.default, 1), (graph.inputs[i],), (old,))
            )
    for hole, needs_gradient in recording.holes:
        node = translator.node(hole)
        node.store.is_live |= needs_gradient and all(x.op is not p.DETACH for x in node.lineage())
    views.outputs = [*map(find, holes)]
    return PureRecording(_with_results(_pruned(without_masks(graph)), blocks), blocks, views)


def _pruned(graph: Graph) -> Graph:
    """Drop what no output needs, except from lines that are needed at other times.

    A last iteration makes a state that nothing reads. With that, it is like the others, and can be
    folded with them. Whatever is left of it outside a loop is dropped then.
    """
    live = {*prune(graph, optional=p.EXPECT_SHAPE_IF_USED).calls}
    lines = {_line(call) for call in live if call.site and not call.op.is_ordered}
    known, calls = {*graph.inputs, *graph.constants}, []
    for call in graph.calls:
        if call in live or (_line(call) in lines and known.issuperset(operands(call.args))):
            known.update(call.outs)
            calls.append(call)
    return Graph(graph.inputs, calls, graph.outputs, graph.constants)


def _line(call: Call) -> Hashable:
    return call.op, call.site and (id(call.site.code), call.site.offset)


def _with_results(graph: Graph, blocks: list[Block]) -> Graph:
    """Mark each result that later calls use, so that no loop is folded across it.

    The caller may ask for its gradient, which includes what comes back through those calls.
    """
    needed = prune(graph).calls
    used = {x for call in needed if call.grad and call.outs for x in operands(call.args)}
    pairs = zip(graph.outputs, blocks, strict=True)
    marked = {y: b for y, b in pairs if b.has_gradient and b.input is None and y in used}
    calls = []
    for call in graph.calls:
        calls.append(call)
        if not marked.keys().isdisjoint(call.outs):
            inner = {y: Value(y.meta) for y in call.outs if y in marked}
            call.outs = tuple(inner.get(y, y) for y in call.outs)
            calls += [
                Call(p.RESULT, (x, marked[y].strides), (y,), call.site) for y, x in inner.items()
            ]
    return Graph(graph.inputs, calls, graph.outputs, graph.constants)
