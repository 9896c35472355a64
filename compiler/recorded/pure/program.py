"""A whole recording as a pure graph, with what it takes to hand its results back."""

from typing import NamedTuple

import torch

from loopgrad.compiler.recorded import primitives as p
from loopgrad.compiler.recorded.aten import of
from loopgrad.compiler.recorded.ir import Call, Graph, Value, substitute
from loopgrad.compiler.recorded.pure.masks import without_masks
from loopgrad.compiler.recorded.pure.memory import Node
from loopgrad.compiler.recorded.pure.translate import Translator
from loopgrad.compiler.recorded.record.runs import Recording


class Block(NamedTuple):
    """An output of the graph, which is all that some block of memory holds in the end."""

    input: int | None  # the caller's tensor that it is written to
    strides: tuple[int, ...] | None  # of a new tensor
    has_gradient: bool
    is_statistic: bool = False


class Program(NamedTuple):
    graph: Graph
    blocks: list[Block]  # by output
    views: Graph  # from the inputs and then the blocks, to the tensors that the function gives


def purify(recording: Recording, has_gradients: bool) -> Program:
    log = recording.log
    translator = Translator(log, has_gradients)
    graph, memory = translator.graph, translator.memory
    inputs = [translator.node(x) for x in log.inputs]
    translator.translate(log.calls)
    views = Graph([Value(x.meta) for x in log.inputs], [], [])
    known: dict[Node, Value] = dict(zip(inputs, views.inputs, strict=True))
    strides = {translator.node(x): log.strides.get(x) for x in reversed(translator.defined())}
    blocks: list[Block] = []

    def output(value: Value, block: Block) -> Value:
        graph.outputs.append(value)
        blocks.append(block)
        views.inputs.append(Value(value.meta))
        return views.inputs[-1]

    def find(node: Node) -> Value:
        if node in known:
            return known[node]
        if node.parent is None or node.op is None:
            block = Block(None, strides[node], node.store.is_live)
            return known.setdefault(node, output(memory.read(node), block))
        args = (
            find(node.parent),
            *substitute(node.args, lambda x: output(x, Block(None, None, False))),
        )
        return known.setdefault(node, views.emit(node.op, args, node.meta, None))

    for i, node in enumerate(inputs):
        if node.store.version:
            output(memory.read(node), Block(i, None, node.store.is_live, node.store.is_statistic))
            # Backward may read the old values, which the call overwrites in the end.
            old, graph.inputs[i] = graph.inputs[i], Value(node.meta)
            graph.calls.insert(
                0, Call(of(torch.ops.aten.clone.default, 1), (graph.inputs[i],), (old,))
            )
    for hole, needs_gradient in recording.holes:
        node = translator.node(hole)
        node.store.is_live |= needs_gradient and all(x.op is not p.DETACH for x in node.lineage())
    views.outputs = [find(translator.node(hole)) for hole, _ in recording.holes]
    return Program(without_masks(graph), blocks, views)
