"""What a trial needs to know of a plan, whichever way it was made."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from loopgrad.compiler.elements import execute
from loopgrad.compiler.elements.plan import Plan
from loopgrad.compiler.guards.effects import Change
from loopgrad.compiler.guards.state import State
from loopgrad.compiler.recorded.plan import Plan as RecordedPlan
from loopgrad.compiler.recorded.primitives import Missed


class Candidate(NamedTuple):
    run: Callable[[State], tuple[Any, list[Change]]]  # It writes to tensors, and to nothing else.
    is_own_check: Callable[[Exception], bool]  # whether an error says that this call's data raises
    touched: Sequence[int]  # positions in the state's arrays
    written: Collection[int]
    changed: dict[int, tuple[Any, ...] | None]
    coarsest: torch.dtype
    eager_steps: int
    stale: Collection[int] = ()  # the buffers whose history it drops
    generators: Sequence[torch.Generator] = ()  # that it draws from
    error: Exception | None = None
    reads_unset: bool = False


def of_elements(plan: Plan, state: State) -> Candidate:
    return Candidate(
        run=functools.partial(_run_elements, plan),
        is_own_check=plan.is_own_check,
        touched=plan.touched,
        written=[write.position for write in plan.writes],
        changed=plan.changed,
        coarsest=plan.coarsest,
        eager_steps=plan.effort.eager_steps,
        stale=[w.position for w in plan.writes if execute.is_stale(w, state.arrays[w.position])],
        error=plan.error,
        reads_unset=plan.reads_unset,
    )


def _run_elements(plan: Plan, state: State) -> tuple[Any, list[Change]]:
    outputs, error = execute.attempt(plan, state)
    if error is not None:
        raise error
    return execute.deliver(plan, state, outputs)


def of_recording(plan: RecordedPlan) -> Candidate:
    return Candidate(
        run=lambda state: plan.deliver(state, plan.attempt(state)),
        is_own_check=lambda error: isinstance(error, Missed),
        touched=plan.touched,
        written=plan.written,
        changed=plan.changed,
        coarsest=plan.coarsest,
        eager_steps=plan.calls,
        generators=plan.generators,
    )
