"""Find out what a call gives and writes, from a run on fake tensors that leaves no trace."""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from loopgrad.compiler.budget import GivesWay, OverBudget
from loopgrad.compiler.choice.planner import LOCK, Planner
from loopgrad.compiler.elements import execute
from loopgrad.compiler.errors import CompileError
from loopgrad.compiler.graphs.lending import dressed, lent
from loopgrad.compiler.guards import effects
from loopgrad.compiler.guards.saves import autograd_nodes
from loopgrad.compiler.guards.state import State
from loopgrad.compiler.guards.walk import WITH_HOOKS, capture, has_hooks
from loopgrad.compiler.modes import mode
from loopgrad.compiler.recorded.record.tensor_uses import name_of
from loopgrad.compiler.trees import Arguments
from loopgrad.interop import torch_internals as internals

Run = Callable[[Arguments], Any]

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
    planner: Planner, call: Arguments, tensors: Sequence[Tensor], fakes: Sequence[Tensor], run: Run
) -> Outline:
    """`tensors` are all that the call reads, and `fakes` describe them."""
    with LOCK, internals.on_fakes(fakes):
        made = {id(x): dressed(_double(x), like) for x, like in zip(fakes, tensors, strict=True)}
        doubles = [made[id(x)] for x in fakes]
        substitutes = dict(zip(map(id, tensors), doubles, strict=True))
        call = internals.tree_map(lambda x: substitutes.get(id(x), x), call)
        try:
            state = _with_inner_hooks(planner, call)
            objects = [*state.objects, *map(vars, doubles)]
            with lent(state, substitutes), _without_draws():
                marks, before = _marks(doubles), effects.snapshot(objects)
                try:
                    result = run(call)
                finally:
                    changes = effects.undo(objects, before, lambda *_: True)
        except (Exception, OverBudget, GivesWay) as error:
            raise NoOutline(_cause(error)) from error
        pairs = enumerate(zip(marks, _marks(doubles), strict=True))
        written = {i: old[1] is not new[1] for i, (old, new) in pairs if old != new}
        results = [y for y in internals.tree_leaves(result) if isinstance(y, Tensor)]
        returns_input = any(internals.share_storage(x, y) for x in doubles for y in results)
        nodes = autograd_nodes([*results, *(doubles[i] for i in written)])
    return Outline(result, written, bool(changes), returns_input, [x in nodes for _, x in marks])


def _with_inner_hooks(planner: Planner, call: Arguments) -> State:
    """The walk follows hooks if the call may fire one, so that what they change is seen."""
    state = capture(planner.fn, planner.named(call), set())
    own = id(getattr(planner.fn, "__self__", None)), *map(id, call[0][:1])
    is_forward = getattr(planner.fn, "__name__", "") == "forward"
    layers = (x for x in state.objects if isinstance(x, torch.nn.Module))
    if any(has_hooks(x) for x in layers if not (is_forward and id(x) in own)):
        return capture(planner.fn, planner.named(call), {WITH_HOOKS})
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


def plain_run(planner: Planner, most_calls: int) -> Run:
    """It keeps dynamic the sizes that no loop counts to."""

    def run(call: Arguments) -> Any:
        if planner.through_numpy:
            raise NoOutline("it takes gradients through NumPy")
        with mode("plain"), _Counter(most_calls):
            return planner.fn(*call[0], **call[1])

    return run


def traced_run(planner: Planner, may_break: bool) -> Run:
    """It takes loops of any length, and indices and branches from data, at fixed sizes."""

    def run(call: Arguments) -> Any:
        own = Planner(planner.fn, planner.through_numpy)
        plan, state = own.plan(with_fixed_sizes(call), may_give_way=not planner.through_numpy)
        if plan.optional and may_break:  # A graph would give zeros to a tensor that goes unused.
            raise NoOutline("data decides which of its tensors get a gradient")
        torch.autograd.graph.increment_version([state.arrays[x.position] for x in plan.writes])
        outputs, error = execute.attempt(plan, state)
        if error is not None:
            raise error
        return execute.finish(plan, state, outputs)

    return run


def with_fixed_sizes(call: Arguments) -> Arguments:
    """Tie the graph to the call's present sizes."""

    def fixed(x: Any) -> Any:
        if isinstance(x, Tensor) and not all(isinstance(size, int) for size in x.shape):
            return x.view([*map(int, x.shape)])
        return int(x) if isinstance(x, torch.SymInt) else x

    return internals.tree_map(fixed, call)


def _cause(error: BaseException) -> str:
    if internals.needs_values(error):
        return NEEDS_VALUES
    if isinstance(error, NoOutline | OverBudget | CompileError):
        return str(error)
    return f"on tensors without values it raises {error!r}"


def _double(fake: Tensor) -> Tensor:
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
