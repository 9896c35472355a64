"""The operator that stands for a compiled function in a graph of `torch.compile`.

It makes the very call that eager code would, so the guards, the check and the choice of way all
hold. That call's autograd graph is kept for a second operator, which runs it backward.
"""

import contextlib
import itertools
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loopgrad.compiler.choice.variants import LOCK
from loopgrad.compiler.graphs.lending import dressed, lent
from loopgrad.compiler.guards.state import State
from loopgrad.interop import torch_internals as internals
from loopgrad.interop.kernels.derivations import spread
from loopgrad.interop.naming import name_of
from loopgrad.interop.settings import autocast_dtypes
from loopgrad.interop.specs import Spec


class TensorType(NamedTuple):
    """A dense tensor without its values. Its sizes may be symbolic."""

    spec: Spec
    device: torch.device
    order: list[int]  # of its axes in memory, so that a view of it works as it does in eager

    @classmethod
    def of(cls, x: Tensor) -> "TensorType":
        strides = [*map(internals.size_hint, x.stride())]
        order = sorted(range(x.ndim), key=lambda axis: -strides[axis])
        return cls(Spec(tuple(x.shape), x.dtype), x.device, order)

    def empty(self, shape: Sequence[int]) -> Tensor:
        return torch.empty_permuted(shape, self.order, dtype=self.spec.dtype, device=self.device)


def _fakes(forms: Iterable[TensorType]) -> list[Tensor]:
    return [form.empty(form.spec.shape) for form in forms]


def _copies(tensors: Iterable[Tensor], forms: Iterable[TensorType]) -> list[Tensor]:
    """Inductor may write over a tensor that it takes for its own, though a kept graph reads it."""
    pairs = zip(tensors, forms, strict=True)
    return [form.empty(x.shape).copy_(x.detach().to_dense()) for x, form in pairs]


@dataclass
class Node:
    """One call in one graph. Its tensors are the arguments', and then those of `state`."""

    run: Callable[[Sequence[Tensor]], Any]  # given the arguments' tensors
    state: State  # of all but the arguments' tensors; the graph's guard keeps it current
    inputs: list[TensorType] = field(default_factory=list)
    firsts: list[int] = field(default_factory=list)  # by input, the first that is the same tensor
    requires_grad: list[bool] = field(default_factory=list)
    wanted: list[bool] = field(default_factory=list)  # the inputs that get a gradient
    written: list[int] = field(default_factory=list)
    outputs: list[TensorType] = field(default_factory=list)  # with the written last
    differentiable: list[bool] = field(default_factory=list)  # by output
    others: Any = None  # the result, with `...` for each tensor
    has_grad: bool = field(default_factory=torch.is_grad_enabled)
    autocast: tuple[Any, ...] = field(default_factory=autocast_dtypes)


# A graph may outlive everything else that knows its function, so nodes stay.
nodes: dict[str, Node] = {}

_kept: dict[int, tuple[list[Tensor], list[Tensor]]] = {}  # the outputs and leaves of live calls
_numbers = itertools.count()


def call_as_node(
    fn: Callable[..., Any],
    run: Callable[[Sequence[Tensor]], Tensor],
    outline: Callable[[Sequence[Tensor]], Tensor],
    tensors: list[Tensor],
) -> Tensor:
    """For a function that reads only these tensors. `outline` gives its one result on fakes."""
    node, token = (
        Node(run, State(set(), fn), [*map(TensorType.of, tensors)], others=...),
        new_token(),
    )
    with internals.on_fakes(tensors):
        node.outputs = [TensorType.of(outline(_fakes(node.inputs)))]
    node.firsts, node.requires_grad = [*range(len(tensors))], [x.requires_grad for x in tensors]
    node.wanted = [x.requires_grad and node.has_grad for x in tensors]
    node.differentiable = [any(node.wanted) and node.outputs[0].spec.differentiable]
    nodes[token] = node
    return loop(token, tensors[0].detach(), tensors)[1]


def new_token() -> str:
    return f"call_{uuid.uuid4().hex}"


def without_tensors(result: Any) -> Any:
    return internals.tree_map(lambda y: ... if isinstance(y, Tensor) else y, result)


@torch.library.custom_op(
    "loopgrad::loop",
    mutates_args=(),
    tags=(torch.Tag.cudagraph_unsafe, torch.Tag.nondeterministic_seeded),
)
def loop(token: str, on: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    """A ticket for backward, the results, and the new values of the tensors that are written.

    By `on`, a checkpoint finds the device whose random state it has to restore.
    """
    node = nodes[token]
    with _as_in_eager(node):
        outputs, leaves = _call(node, tensors)
    ticket = torch.tensor(number := next(_numbers), device="cpu")
    if any(node.wanted):
        _kept[number] = outputs, leaves
        weakref.finalize(ticket.untyped_storage(), _kept.pop, number).atexit = False
    return [ticket, *_copies(outputs, node.outputs)]


def _call(node: Node, tensors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    held = node.state.arrays
    count = len(tensors) - len(held)
    leaves = [
        x.detach().requires_grad_(w) for x, w in zip(tensors, node.requires_grad, strict=True)
    ]
    is_copied = [i in node.written or (i < count and any(node.wanted)) for i in range(len(leaves))]
    given = [x.clone() if copied else x for x, copied in zip(leaves, is_copied, strict=True)]
    given = [*map(dressed, given, (*tensors[:count], *held))]
    given = [given[first] for first in node.firsts]
    substitutes = dict(zip(map(id, held), given[count:], strict=True))
    with LOCK if held else contextlib.nullcontext(), lent(node.state, substitutes):
        result = node.run(given[:count])
    outputs = [y for y in internals.tree_leaves(result) if isinstance(y, Tensor)]
    if without_tensors(result) != node.others:
        raise _unforeseen(node, without_tensors(result), node.others)
    outputs += [given[i] for i in node.written]
    for y, (spec, *_) in zip(outputs, node.outputs, strict=True):
        sizes = zip(y.shape, spec.shape, strict=False)
        is_same = (y.dtype, y.ndim) == (spec.dtype, len(spec.shape))
        if not is_same or any(isinstance(b, int) and a != b for a, b in sizes):
            raise _unforeseen(node, Spec(tuple(y.shape), y.dtype), spec)
    for y, has_gradient in zip(outputs, node.differentiable, strict=True):
        if y.grad_fn is not None and not has_gradient and not any(y is x for x in given):
            raise _unforeseen(node, "a tensor with a gradient", "one without")
    return outputs, leaves


def _unforeseen(node: Node, got: Any, expected: Any) -> RuntimeError:
    return RuntimeError(
        f"`{name_of(node.state.fn)}` returns {got}, but the compiled graph expects {expected}. "
        "Put torch.compiler.disable on its caller, so that it runs outside the graph."
    )


@contextlib.contextmanager
def _as_in_eager(node: Node) -> Iterator[None]:
    """A graph runs its operators below autograd, and with autocast off."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(internals.above_autograd())
        stack.enter_context(internals.outside_saved_hooks())
        stack.enter_context(torch.set_grad_enabled(node.has_grad))
        for device, dtype in zip(("cpu", "cuda"), node.autocast, strict=True):
            if dtype:
                stack.enter_context(torch.autocast(device, dtype))
        yield


@loop.register_fake
def _(token: str, on: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    return [torch.empty((), dtype=torch.int64, device="cpu"), *_fakes(nodes[token].outputs)]


@torch.library.custom_op(
    "loopgrad::loop_backward", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _loop_backward(
    token: str, ticket: Tensor, cotangents: list[Tensor], sizes: list[int]
) -> list[Tensor]:
    """The gradients of the wanted tensors, for a cotangent of each output that can have one.

    `sizes` are the gradients'. A backward graph knows only the dynamic sizes that it is passed.
    """
    node = nodes[token]
    if int(ticket) not in _kept:
        raise RuntimeError(
            f"What `{name_of(node.state.fn)}` has saved for backward is gone, since a saved-tensor "
            "hook has copied its ticket. Let the hook return a 0-d integer tensor as it is."
        )
    outputs, leaves = _kept[int(ticket)]
    floats = compress(outputs, node.differentiable)
    pairs = [(y, g) for y, g in zip(floats, cotangents, strict=True) if y.requires_grad]
    leaves = [*compress(leaves, node.wanted)]
    with internals.above_autograd():
        ys, gs = zip(*pairs or [(leaves[0], torch.zeros_like(leaves[0]))], strict=True)
        gradients = torch.autograd.grad(ys, leaves, gs, retain_graph=True, materialize_grads=True)
    return _copies(gradients, compress(node.inputs, node.wanted))


@_loop_backward.register_fake
def _(token: str, ticket: Tensor, cotangents: list[Tensor], sizes: list[int]) -> list[Tensor]:
    node, rest = nodes[token], iter(sizes)
    return [
        form.empty([next(rest) for _ in form.order]) for form in compress(node.inputs, node.wanted)
    ]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.token, _, tensors = inputs
    ctx.sizes = [size for x in compress(tensors, nodes[ctx.token].wanted) for size in x.shape]
    ctx.save_for_backward(output[0])
    constant = [not has_gradient for has_gradient in nodes[ctx.token].differentiable]
    ctx.mark_non_differentiable(*compress(output[1:], constant))


def _backward(ctx: Any, cotangents: list[Tensor]) -> tuple[None, None, Any]:
    node = nodes[ctx.token]
    given = [*compress(cotangents[1:], node.differentiable)]
    return (
        None,
        None,
        spread(_loop_backward(ctx.token, *ctx.saved_tensors, given, ctx.sizes), node.wanted),
    )


loop.register_autograd(_backward, setup_context=_remember)
# A call may raise, so it stays in the graph even if its results are not used.
torch.fx.node.has_side_effect(torch.ops.loopgrad.loop.default)
