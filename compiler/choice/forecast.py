"""Guess from a plan's size what compiling it would cost and gain, where no clock can say yet.

The rates are rough fits to fifteen model loops on two CPU cores.
A wrong guess only delays a compile.
"""

from loopgrad.compiler.elements.plan import Plan
from loopgrad.compiler.guards.state import State
from loopgrad.compiler.recorded.plan import Plan as RecordedPlan

BRIDGE_SECONDS = 1e-4  # No compiled step is quicker.

_SECONDS_PER_NODE, _SECONDS_PER_ENTRY = 0.06, 2.5e-7  # to compile
_SECONDS_PER_VALUE = 3e-9  # to run
# A first call may always take the first, and the second for each time that it should be faster.
_SHORT_WAIT, _WAIT_PER_GAIN = 2.0, 4.0
_FEWEST_STEPS, _MOST_VALUES_PER_STEP = 500, 1 << 14


def compile_seconds(plan: Plan) -> float:
    return plan.emitted.nodes * _SECONDS_PER_NODE + plan.emitted.entries * _SECONDS_PER_ENTRY


def is_doubtful(plan: Plan, state: State, trace_seconds: float, plain_seconds: float) -> bool:
    """Whether XLA would keep the user waiting for a program that may well gain nothing."""
    step = BRIDGE_SECONDS + (plan.emitted.values + plan.emitted.entries) * _SECONDS_PER_VALUE
    allowed = max(_SHORT_WAIT, _WAIT_PER_GAIN * plain_seconds / step)
    on_cpu = all(about.device.type == "cpu" for about in state.described)
    return on_cpu and trace_seconds + compile_seconds(plan) > allowed


def slower_by_rule(plan: Plan) -> str | None:
    """Why a plan would not pay, from counts alone, so that each process finds the same."""
    effort = plan.effort
    if effort.eager_steps < _FEWEST_STEPS:
        return "it has few steps"
    if effort.values > _MOST_VALUES_PER_STEP * effort.eager_steps:
        return "its steps are large enough to be quick in torch"
    if plan.is_steered_by_arguments and effort.is_slow_to_trace:
        return "new values would be traced again, one iteration at a time"
    return None


def recording_is_slower(plan: RecordedPlan) -> str | None:
    """As `slower_by_rule`."""
    if plan.calls < _FEWEST_STEPS:
        return "it has few steps"
    if 2 * len(plan.graph.calls) > plan.calls:
        return "most of its calls stay in torch"
    return (
        "its steps are large enough to be quick in torch"
        if plan.grain > _MOST_VALUES_PER_STEP
        else None
    )
