"""What a judge is told of a call, and what it answers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from loopgrad.compiler.budget import Budget, affordable
from loopgrad.compiler.elements.plan import Plan
from loopgrad.compiler.errors import refusal, start_of
from loopgrad.compiler.guards.state import State
from loopgrad.interop.runtime.handoff import jax_device
from loopgrad.interop.runtime.process import check_not_forked

# What a trace may take in "auto". Once the plain function has run for ten times as long, it grows.
SECONDS, MEMORY = 10.0, 2e9
_LONG_SHOT = 0.3
WAIT = 'Use `loopgrad.mode("compiled")` to wait for it, or call it on smaller parts.'


class Terms(NamedTuple):
    for_speed: bool  # The plain way may be taken because it is quicker,
    may_fall_back: bool  # or because the other cannot be.
    is_final: bool  # The way cannot change later.
    spent: float  # seconds, on plain runs of calls like this one
    is_first_try: bool = False  # The other way is yet to be tried.
    is_long_shot: bool = False  # The tracer has given way, and is now asked again.

    def budget(self) -> Budget:
        if not self.for_speed:
            return Budget()
        if torch.are_deterministic_algorithms_enabled():
            return Budget(memory=MEMORY, is_measured=False)
        scale = max(_LONG_SHOT if self.is_long_shot else 1, self.spent / (10 * SECONDS))
        return Budget(scale * SECONDS, affordable(scale * MEMORY))


class Verdict(NamedTuple):
    is_compiled: bool = False
    plan: Plan | None = None
    state: State | None = None
    refusal: str | None = None
    may_fall_back: bool = False  # if the program finds that this call raises
    is_new: bool = False
    is_deferred: bool = False
    is_over_budget: bool = False
    prefers_tracer: bool = False
    finish: Callable[[], Any] | None = None  # of a recorded plan, which has run already


def check_runtime(state: State) -> None:
    """The bridge's own errors name their cures."""
    try:
        check_not_forked()
        for device in {x.device for x in state.described} - {torch.device("meta")}:
            jax_device(device)
    except (RuntimeError, ValueError) as error:
        raise refusal("XLA cannot run it", start_of(state.fn), str(error)) from None
