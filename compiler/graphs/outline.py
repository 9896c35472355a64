"""Find out what a call gives and writes, from a run on fake tensors that leaves no trace."""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from loopgrad.compiler.budget import OverBudget
from loopgrad.compiler.choice.judge import Judge
from loopgrad.compiler.choice.terms import Subject
from loopgrad.compiler.choice.variants import LOCK
from loopgrad.compiler.errors import CompileError
from loopgrad.compiler.graphs.lending import dressed, lent
from loopgrad.compiler.guards import effects
from loopgrad.compiler.guards.saves import autograd_nodes
from loopgrad.compiler.guards.state import State
from loopgrad.compiler.guards.walk import WITH_HOOKS, capture, has_hooks
from loopgrad.compiler.invocation import Invocation
from loopgrad.compiler.modes import mode
from loopgrad.compiler.watching.tensor_uses import name_of
from loopgrad.interop import torch_internals as internals

Run = Callable[[Invocation], Any]

NEEDS_VALUES = "its Python needs a tensor's values"


class NoOutline(Exception):
    """Its text says why, and follows "because"."""


class Outline(NamedTuple):
    result: Any  # with fake tensors
    written: dict[int, bool]  # which of the tensors, and whether each write passes a gradient
    changes_objects: bool
    returns_input: bool  # or a view of one
    reached: list[bool]  # by tensor, whether a result or a write passes a gradient to it


def outline(
    call: Invocation, tensors: Sequence[Tensor], fakes: Sequence[Tensor], run: Run
) -> Outline:
    """`tensors` are all that the call reads, and `fakes` describe them."""
    with LOCK, internals.on_fakes(fakes):
        made = {id(x): dressed(_copy(x), like) for x, like in zip(fakes, tensors, strict=True)}
        copies = [made[id(x)] for x in fakes]
        substitutes = dict(zip(map(id, tensors), copies, strict=True))
        call = Invocation(
            call.fn, *internals.tree_map(lambda x: substitutes.get(id(x), x), call[1:])
        )
        try:
            state = _with_inner_hooks(call)
            objects = [*state.objects, *map(vars, copies)]
            with lent(state, substitutes), _without_draws():
                marks, before = _marks(copies), effects.snapshot(objects)
                try:
                    result = run(call)
                finally:
                    changes = effects.undo(objects, before, lambda *_: True)
        except (Exception, OverBudget) as error:
            raise NoOutline(_cause(error)) from error
        pairs = enumerate(zip(marks, _marks(copies), strict=True))
        written = {i: old[1] is not new[1] for i, (old, new) in pairs if old != new}
        results = [y for y in internals.tree_leaves(result) if isinstance(y, Tensor)]
        returns_input = any(internals.share_storage(x, y) for x in copies for y in results)
        nodes = autograd_nodes([*results, *(copies[i] for i in written)])
    return Outline(result, written, bool(changes), returns_input, [x in nodes for _, x in marks])


def _with_inner_hooks(call: Invocation) -> State:
    """The walk follows hooks if the call may fire one, so that what they change is seen."""
    state = capture(call.fn, call.named, set())
    own = id(getattr(call.fn, "__self__", None)), *map(id, call.args[:1])
    is_forward = getattr(call.fn, "__name__", "") == "forward"
    layers = (x for x in state.objects if isinstance(x, torch.nn.Module))
    if any(has_hooks(x) for x in layers if not (is_forward and id(x) in own)):
        return capture(call.fn, call.named, {WITH_HOOKS})
    return state


@contextlib.contextmanager
def _without_draws() -> Iterator[None]:
    """Put Python's and NumPy's random streams back. Fake tensors draw nothing from torch's."""
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


def plain_run(subject: Subject, most_calls: int) -> Run:
    """It keeps dynamic the sizes that no loop counts to."""

    def run(call: Invocation) -> Any:
        if subject.through_numpy:
            raise NoOutline("it takes gradients through NumPy")
        with mode("plain"), _Counter(most_calls):
            return call.run()

    return run


def vectorised_run(subject: Subject, may_break: bool) -> Run:
    """It takes loops of any length, and indices and branches from data, at fixed sizes."""

    def run(call: Invocation) -> Any:
        plan, state = Judge(subject).plan(with_fixed_sizes(call))
        if (
            plan.has_optional_inputs and may_break
        ):  # A graph would give zeros to one that is unused.
            raise NoOutline("data decides which of its tensors get a gradient")
        torch.autograd.graph.increment_version([state.arrays[x.position] for x in plan.writes])
        plan.check_overlap(state)
        return plan.finish(state, plan.run(state))

    return run


def with_fixed_sizes(call: Invocation) -> Invocation:
    """Tie the graph to the call's present sizes."""

    def fixed(x: Any) -> Any:
        if isinstance(x, Tensor) and not all(isinstance(size, int) for size in x.shape):
            return x.view([*map(int, x.shape)])
        return int(x) if isinstance(x, torch.SymInt) else x

    return Invocation(call.fn, *internals.tree_map(fixed, call[1:]))


def _cause(error: BaseException) -> str:
    if internals.needs_values(error):
        return NEEDS_VALUES
    if isinstance(error, NoOutline | OverBudget | CompileError):
        return str(error)
    return f"on tensors without values it raises {error!r}"


def _copy(fake: Tensor) -> Tensor:
    leaf = torch.empty_like(fake.detach())
    return leaf.requires_grad_().clone() if fake.requires_grad else leaf


def _marks(tensors: Sequence[Tensor]) -> list[tuple[int, Any]]:
    return [(internals.version(x), x.grad_fn) for x in tensors]


class _Counter(TorchFunctionMode):
    def __init__(self, most: int) -> None:
        super().__init__()
        self._most, self._count = most, 0

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._count += 1
        if self._count > self._most:
            raise OverBudget(f"it makes more than {self._most:,} torch calls")
        if (name := name_of(fn)) == "data=":
            raise NoOutline("it sets a tensor's `.data`")
        # A write through `.data` would leave the version as it is, and so go unseen.
        return args[0].detach() if name == "data" else fn(*args, **(kwargs or {}))
