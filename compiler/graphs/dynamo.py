"""The entry for `torch.compile`. Dynamo traces `call_in_graph`, and the rest runs as it does so.

This module is imported on first use, since importing Dynamo takes a second or two.
"""

import itertools
import threading
import types
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from loopgrad.compiler.choice.terms import Subject
from loopgrad.compiler.choice.variants import LOCK
from loopgrad.compiler.errors import CompileError
from loopgrad.compiler.graphs.node import Node, TensorType, loop, new_token, nodes, without_tensors
from loopgrad.compiler.graphs.outline import NoOutline, Outline, outline, plain_run, vectorised_run
from loopgrad.compiler.guards.names import names_in
from loopgrad.compiler.guards.state import State
from loopgrad.compiler.guards.walk import capture
from loopgrad.compiler.invocation import Invocation
from loopgrad.interop import dynamo_internals as dynamo
from loopgrad.interop.bridge.dynamo import decode, encode_object
from loopgrad.interop.dynamo_internals import comptime
from loopgrad.interop.runtime.progress import logger
from loopgrad.interop.torch_internals import is_func_wrapper, share_storage, tree_leaves, tree_map

_TENSOR = "\0loopgrad tensor"
_ATOMS = (bool, int, float, str, type(None), slice, range, torch.dtype, torch.device)
# A fake call takes about a tenth of a millisecond, and the compiler reads a long loop sooner.
_FEW_CALLS, _MOST_CALLS = 5_000, 300_000
# Dynamo gives up on a frame at its eighth graph. A graph break keeps the rest of it compiled.
_MOST_GRAPHS = 4

# By token, the tensors that a call reads beside its arguments. Dynamo makes them inputs.
# Beside them stands its result, with a hole for each tensor.
_held = types.ModuleType("held")
_pending = threading.local()


def call_in_graph(compiled: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`compiled(*args, **kwargs)` as one node, or else as a graph break."""
    if dynamo.is_exporting():
        return compiled.py_func(*args, **kwargs)
    comptime(_look_around)
    if _latest()[0]:
        return torch.compiler.disable(compiled.__call__)(*args, **kwargs)
    leaves = tree_leaves((args, kwargs))
    if any(isinstance(leaf, np.ndarray) for leaf in leaves):
        return _outside(compiled, "a NumPy array is passed to it")(*args, **kwargs)
    skeleton = encode_object(compiled), tree_map(_encode, (args, kwargs))  # noqa: F841
    comptime(_begin)
    token, cause = _latest()[:2]
    if cause is None:
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)] + getattr(_held, token)
        comptime(_describe)
        token, cause, written = _latest()
    if cause is not None:
        return _outside(compiled, cause)(*args, **kwargs)
    on = ([x for x in tensors if x.device.type != "cpu"] or tensors)[0]
    _, *outputs = loop(token, on.detach(), tensors)
    for (i, has_gradient), y in zip(written, outputs[len(outputs) - len(written) :], strict=True):
        (tensors[i] if has_gradient else tensors[i].detach()).copy_(y)
    return _filled(getattr(_held, f"{token}_result"), outputs)


def _outside(compiled: Any, cause: str) -> Any:
    dynamo.graph_break(msg=f"A function under loopgrad.compile is no node, because {cause}.")
    return torch.compiler.disable(compiled.__call__)


def _encode(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return _TENSOR
    if isinstance(leaf, (bool, int, float)):
        return guard_scalar(leaf)
    return leaf if isinstance(leaf, _ATOMS) else encode_object(leaf)


def _filled(template: Any, tensors: Sequence[Tensor]) -> Any:
    rest = iter(tensors)
    return tree_map(lambda x: next(rest) if isinstance(x, str) and x == _TENSOR else x, template)


@torch.compiler.assume_constant_result
def _latest() -> tuple[Any, ...]:
    return _pending.answer


def _look_around(frame: Any) -> None:
    """After a break in the caller, Dynamo starts again in our own frames, to no gain."""
    is_alone = dynamo.root_module(frame).startswith("loopgrad.compiler")
    is_restless = dynamo.graphs_of_frame() >= _MOST_GRAPHS
    _pending.answer = ((is_alone or is_restless) and dynamo.may_break(frame),)


def _begin(frame: Any) -> None:
    """Find what the call reads, and have the graph guard all of it."""
    compiled, skeleton = tree_map(decode, dynamo.pinned_local(frame, "skeleton"))
    bare, token = Invocation(compiled.py_func, *skeleton), new_token()
    _pending.call = compiled.loops.subject, bare
    try:
        state = _walk(bare, names := set[str]())
        if state.has_jax_arrays:
            raise NoOutline("it reads a JAX array")
        if any("id" in names_in(code)[1] for code in state.codes):
            raise NoOutline("it calls `id`, and a node is handed copies of its tensors")
        if dynamo.has_changed(frame, state.objects, state.names):
            raise NoOutline("the graph has just changed an object that it reads")
    except (CompileError, NoOutline) as error:
        return _refuse(error)

    def run(tensors: Sequence[Tensor]) -> Any:
        args, kwargs = _filled(skeleton, tensors)
        return compiled(*args, **kwargs)

    def still_holds() -> bool:
        try:
            now = _walk(bare, names)
        except CompileError:
            return False
        if is_same := now.key == node.state.key:
            node.state, held[:] = now, now.arrays
        return is_same

    node, held = Node(run, state), [*state.arrays]
    nodes[token] = node
    setattr(_held, token, held)
    dynamo.add_guard(still_holds, f"what `{compiled.loops.subject.name}` reads has not changed")
    _pending.answer = token, None


def _walk(call: Invocation, names: set[str]) -> State:
    """A guard runs in the grad mode of the frame's start, which may not be the call's."""
    with LOCK, torch.enable_grad():
        return capture(call.fn, call.named, names)


def _describe(frame: Any) -> None:
    """Give the node its outputs."""
    token, fakes = _pending.answer[0], dynamo.fakes_of_local(frame, "tensors")
    (subject, bare), node = _pending.call, nodes[token]
    given = fakes[: len(fakes) - len(node.state.arrays)]
    try:
        if not fakes or any(map(is_func_wrapper, fakes)):
            raise NoOutline("it has no tensor, or is under torch.func")
        call, tensors = Invocation(bare.fn, *_filled(bare[1:], given)), [*given, *node.state.arrays]
        found = _outline(subject, call, tensors, fakes, dynamo.may_break(frame))
        _check(found, fakes, dynamo.are_inputs(frame, "tensors"))
    except NoOutline as error:
        return _refuse(error)
    result = tree_map(lambda y: int(y) if isinstance(y, torch.SymInt) else y, found.result)
    outputs = [y for y in tree_leaves(result) if isinstance(y, Tensor)]
    node.differentiable = [y.requires_grad for y in outputs] + [*found.written.values()]
    outputs += [fakes[i] for i in found.written]
    node.inputs, node.outputs = [*map(TensorType.of, fakes)], [*map(TensorType.of, outputs)]
    node.firsts = [next(i for i, other in enumerate(fakes) if other is x) for x in fakes]
    node.requires_grad = [x.requires_grad for x in fakes]
    node.wanted = [
        node.has_grad and is_reached and node.firsts[i] == i
        for i, is_reached in enumerate(found.reached)
    ]
    node.written, node.others = [*found.written], without_tensors(result)
    template = tree_map(lambda y: _TENSOR if isinstance(y, Tensor) else y, result)
    setattr(_held, f"{token}_result", template)
    _pending.answer = token, None, tuple(found.written.items())


def _outline(
    subject: Subject, call: Invocation, tensors: list[Tensor], fakes: list[Tensor], may_break: bool
) -> Outline:
    for run in (plain_run(subject, _FEW_CALLS), vectorised_run(subject, may_break)):
        try:
            return outline(call, tensors, fakes, run)
        except NoOutline as error:
            logger.debug("`%s` has no outline: %s", subject.name, error)
    return outline(call, tensors, fakes, plain_run(subject, _MOST_CALLS))


def _check(found: Outline, fakes: list[Tensor], are_inputs: list[bool]) -> None:
    if found.changes_objects:
        raise NoOutline("it sets an attribute, or changes a list or a dict")
    if found.returns_input:
        raise NoOutline("it returns one of its tensors, or a view of one")
    if any(has_gradient and are_inputs[i] for i, has_gradient in found.written.items()):
        raise NoOutline("it fills a buffer that is kept, whose history it may have to drop")
    pairs = itertools.product(found.written, range(len(fakes)))
    if any(i != j and share_storage(fakes[i], fakes[j]) for i, j in pairs):
        raise NoOutline("it writes to a tensor that shares its memory with another")
    for y in tree_leaves(found.result):
        if any(map(dynamo.is_from_data, y.shape if isinstance(y, Tensor) else [y])):
            raise NoOutline("it returns a shape or a number that depends on data")
        if not isinstance(y, (Tensor, torch.SymInt, *_ATOMS)):
            raise NoOutline(f"it returns a {type(y).__name__}")


def _refuse(error: Exception) -> None:
    _pending.answer = None, str(error), ()
