"""Ask the front ends for a plan, each in its turn."""

import collections
import copy
import functools
from collections.abc import Callable

import torch

from loopgrad.compiler.budget import Budget
from loopgrad.compiler.bundles import BundledCall
from loopgrad.compiler.choice.families import hint_record
from loopgrad.compiler.choice.terms import Subject
from loopgrad.compiler.choice.trial_runs import can_try
from loopgrad.compiler.choice.variants import LOCK, FrontEnd, Variant
from loopgrad.compiler.errors import (
    CompileError,
    Fleeting,
    Postponed,
    Raises,
    Suspect,
    Unfolded,
    fault,
    start_of,
)
from loopgrad.compiler.guards.reach import Reach
from loopgrad.compiler.guards.state import State
from loopgrad.compiler.guards.walk import capture
from loopgrad.compiler.invocation import Invocation
from loopgrad.compiler.recorded.plan import plan_by_probing, plan_by_recording
from loopgrad.compiler.runtime.plan import Plan, Size
from loopgrad.compiler.vectorised.padding import padding_for
from loopgrad.compiler.vectorised.plan import plan_of_reading
from loopgrad.compiler.vectorised.reading import Reading, read
from loopgrad.compiler.vectorised.values.builder import Hints, Task, stable_name
from loopgrad.interop import torch_internals as internals
from loopgrad.interop.bridge.op import is_transformed
from loopgrad.interop.runtime.progress import working_on

# A recording costs time for each step of the plain loop, and a reading does not.
MOST_RECORDED_STEPS = 100_000
# The recorder is better at steps of this many values: side by side, and one after another.
_COARSE, _COARSE_IN_TURN = 1024, 128
_MANY = 256  # steps, which may be of any size if none waits for another
_WIDE = 64  # A scan that has this many reads and writes in each step holds loops of its own.
_LONG = 100  # statements, which the recorder might fold if they come from an unrolled loop

Weigh = Callable[[Size, bool], None] | None  # The flag says whether the loop has a gradient.


def make_plan(
    call: Invocation, subject: Subject, reach: Reach, variant: Variant, budget: Budget,
    for_speed: bool, weigh: Weigh = None,
) -> tuple[Plan, State]:  # fmt: skip
    """A new plan, which the variant keeps, and the state that it is for.

    It raises `CompileError` once every front end has refused, and `Raises` if the plain loop does.
    `weigh` may raise `Postponed`. It sees a loop's size once that is read, if it can run plain.
    """
    with LOCK:
        while variant.front_ends:
            try:
                found = _ask(call, subject, reach, variant, budget, for_speed, weigh)
            except (Raises, Postponed):
                raise
            except torch.OutOfMemoryError as error:
                raise Raises from error
            except CompileError as error:
                variant.give_up_front_end(error)
            except Exception as error:
                variant.give_up_front_end(fault(error, start_of(call.fn)))
            else:
                if found is not None:
                    variant.keep(found[0])
                    return found
                variant.front_ends.pop(0)
    raise refusal_of(variant)


def _ask(
    call: Invocation, subject: Subject, reach: Reach, variant: Variant, budget: Budget,
    for_speed: bool, weigh: Weigh,
) -> tuple[Plan, State] | None:  # fmt: skip
    """The answer of the first front end that is left. None if it leaves the loop to the next."""
    if variant.front_ends[0] is FrontEnd.RECORDER:
        if not _is_recordable(call, subject, reach):
            return None
        if variant.scheme is not None:
            with working_on("recording its calls at a few sizes"):
                return plan_by_probing(call, reach, budget, for_speed, variant.scheme)
        if weigh and Fleeting in map(type, variant.refusals.values()):
            weigh(Size(0, 0), True)
        may_unroll = subject.strict and len(variant.front_ends) == 1  # as the last resort
        with working_on("recording its calls"):
            plan, state = plan_by_recording(call, reach, budget, for_speed, may_unroll)
        report_suspects(variant)
        if plan.reads_numbers and subject.through_numpy:
            return None
        # Branches that go both ways would need a new recording for nearly each call.
        outcomes = collections.Counter(plan.path.values())
        is_narrow = plan.reads_numbers or outcomes.total() - max(outcomes.values(), default=0) > 1
        return None if is_narrow and FrontEnd.VECTORISER in variant.front_ends else (plan, state)
    about = subject.through_numpy, subject.has_caller, subject.is_written_after
    scheme = variant.scheme
    point = scheme and scheme.point_of(capture(call.fn, call.named, reach))
    padding = padding_for(scheme, point) if scheme and point else None
    task = Task(call, reach, variant.hints, budget, *about, padding)
    shapes = (
        padding.capacities if padding else [x.shape for x in call.args if type(x) is torch.Tensor]
    )
    lengths = hint_record(call, Hints, shapes)
    variant.hints.recalled = {} if variant.hints.capacities else lengths.load() or {}
    with working_on("reading its source"):
        reading = read(task)
        _weigh(reading, weigh)
        if variant.front_ends[0] is FrontEnd.VECTORISER_IF_SUITED:
            has_loop = bool(reading.builder.loop_notes)
            is_for_recorder = not has_loop or _suits_recorder(reading)
            if is_for_recorder and isinstance(call, BundledCall) and call.is_guess:
                raise Unfolded("its arguments may be constants, with which it can be recorded")
            if is_for_recorder and _is_recordable(call, subject, reach):
                variant.front_ends[2:] = [FrontEnd.VECTORISER] * has_loop
                return None
            variant.front_ends[1:] = [FrontEnd.RECORDER] * (reading.steps <= MOST_RECORDED_STEPS)
        found = plan_of_reading(reading, task, functools.partial(_weigh, weigh=weigh))
        if capacities := variant.hints.capacities:
            lengths.save({stable_name(key): n for key, n in capacities.items()})
        return found


def _weigh(reading: Reading, weigh: Weigh) -> None:
    if weigh is not None and reading.is_safe_plain and not reading.cuts:
        weigh(reading.size, bool(reading.live))


def _is_recordable(call: Invocation, subject: Subject, reach: Reach) -> bool:
    if subject.holds_detour or is_transformed() or internals.dispatch_modes():
        return False
    return not isinstance(call, BundledCall) and can_try(capture(call.fn, call.named, reach))


def _suits_recorder(reading: Reading) -> bool:
    """Whether the loop steps through whole tensors, whose layout the recorder keeps."""
    steps, in_turn = max(1, reading.steps), reading.steps_in_turn
    grain, statements = reading.values / steps, len(reading.program.statements)
    if steps > MOST_RECORDED_STEPS:
        return False
    if in_turn:
        return steps < _WIDE * in_turn and grain >= _COARSE_IN_TURN
    is_coarse = statements > max(_LONG, steps) or (grain >= _COARSE and steps < _MANY)
    return is_coarse and not reading.is_indexed_by_data


def refusal_of(variant: Variant) -> CompileError:
    """One error for all that the front ends have said. The recorder has seen the real cause."""
    recorded = variant.refusals.get(FrontEnd.RECORDER)
    others = (error for by, error in variant.refusals.items() if by is not FrontEnd.RECORDER)
    if (unread := next(others, None)) is None or recorded is None:
        return copy.copy(unread or recorded or Unfolded("no front end takes it"))
    if {*str(unread).splitlines()[:2]} & {*str(recorded).splitlines()[:2]}:  # its cause or its line
        return copy.copy(recorded)
    kind = Unfolded if isinstance(recorded, Unfolded) else CompileError
    return kind(f"{recorded}\nNor can it be vectorised, because {unread}")


def report_suspects(variant: Variant) -> None:
    """The plain loop has run to its end, so an error that its reading has raised was our fault."""
    for error in variant.refusals.values():
        if isinstance(error, Suspect) and error.raised is not None:
            fault(error.raised, None)
            error.raised = None
