"""Find out what a call gives and writes, from a run on fake tensors that leaves no trace."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from loopgrad.compiler.budget import GivesWay, OverBudget
from loopgrad.compiler.choice.planner import LOCK, Planner
from loopgrad.compiler.elements import execute
from loopgrad.compiler.errors import CompileError
from loopgrad.compiler.graphs.lending import lent
from loopgrad.compiler.guards import effects
from loopgrad.compiler.guards.walk import capture
from loopgrad.compiler.modes import mode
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


def outline(
    planner: Planner, call: Arguments, tensors: Sequence[Tensor], fakes: Sequence[Tensor], run: Run
) -> Outline:
    """`tensors` are all that the call reads, and `fakes` describe them."""
    with LOCK, internals.on_fakes(fakes):
        doubles = [_double(x) for x in fakes]
        substitutes = dict(zip(map(id, tensors), doubles, strict=True))
        call = internals.tree_map(lambda x: substitutes.get(id(x), x), call)
        try:
            state = capture(planner.fn, planner.named(call), set())
            with lent(state, substitutes):
                marks, before = _marks(doubles), effects.snapshot(state.objects)
                try:
                    result = run(call)
                finally:
                    changes = effects.undo(state.objects, before, lambda *_: True)
        except (Exception, OverBudget, GivesWay) as error:
            raise NoOutline(_cause(error)) from error
        pairs = enumerate(zip(marks, _marks(doubles), strict=True))
        written = {i: old[1] is not new[1] for i, (old, new) in pairs if old != new}
        results = [y for y in internals.tree_leaves(result) if isinstance(y, Tensor)]
        returns_input = any(internals.share_storage(x, y) for x in doubles for y in results)
    return Outline(result, written, bool(changes), returns_input)


def plain_run(planner: Planner, most_calls: int) -> Run:
    """It keeps dynamic the sizes that no loop counts to."""

    def run(call: Arguments) -> Any:
        if planner.through_numpy:
            raise NoOutline("it takes gradients through NumPy")
        with mode("plain"), _Counter(most_calls):
            return planner.fn(*call[0], **call[1])

    return run


def traced_run(planner: Planner) -> Run:
    """It takes loops of any length, and indices and branches from data, at fixed sizes."""

    def run(call: Arguments) -> Any:
        own = Planner(planner.fn, planner.through_numpy)
        plan, state = own.plan(with_fixed_sizes(call), may_give_way=not planner.through_numpy)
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
        return fn(*args, **(kwargs or {}))
