"""The end of the vectoriser's pipeline: a reading comes in, and a plan goes out."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator

import jax
import torch

from loopgrad.compiler.errors import start_of
from loopgrad.compiler.guards.state import State
from loopgrad.compiler.ir.graphs import is_discrete
from loopgrad.compiler.lowering.rules import NoRule
from loopgrad.compiler.lowering.scans.staged import staged
from loopgrad.compiler.lowering.sinks import with_sinks_fused
from loopgrad.compiler.runtime.plan import Plan
from loopgrad.compiler.runtime.stages import Stage
from loopgrad.compiler.runtime.writes import EVERYWHERE, Write
from loopgrad.compiler.vectorised.checks import Probe, fitted, inputs_of
from loopgrad.compiler.vectorised.coverage import Coverage, coverage
from loopgrad.compiler.vectorised.gradients import Paths
from loopgrad.compiler.vectorised.ir import statements as ir
from loopgrad.compiler.vectorised.ir.statements import Unfit
from loopgrad.compiler.vectorised.lower import calls
from loopgrad.compiler.vectorised.lower.machine import Routine
from loopgrad.compiler.vectorised.moves import with_joined_moves
from loopgrad.compiler.vectorised.passes import flow
from loopgrad.compiler.vectorised.program import PaddedProgram, VectorisedProgram
from loopgrad.compiler.vectorised.reading import Reading
from loopgrad.compiler.vectorised.values.builder import Task
from loopgrad.interop.settings import Width, entered, target_for
from loopgrad.interop.specs import Spec
from loopgrad.interop.torch_internals import outside_transforms
from loopgrad.ops.tracing.jax_internals import pruned

Function = Callable[..., list[jax.Array]]


def plan_of_reading(
    reading: Reading, task: Task, weigh: Callable[[Reading], None]
) -> tuple[Plan, State]:
    """The plan, and the state that it is for. It raises `CompileError`.

    `weigh` sees the reading again once its capacities are known, and may raise too.
    """
    try:
        with outside_transforms():
            weigh(reading := fitted(reading, task))
            if (joined := with_joined_moves(reading.program)) is not reading.program:
                reading = dataclasses.replace(reading, program=joined)
            plan, state = _plan(reading), reading.builder.sandbox.state
        if task.padding is not None:
            plan.program = program = PaddedProgram(plan.program, task.padding, plan.writes)
            plan.covers, plan.has_capacity = program.covers, True
        return plan, state
    except Unfit as unfit:
        raise unfit.refusal(start_of(task.call.fn)) from None


def _plan(reading: Reading) -> Plan:
    b, program, statements = reading.builder, reading.program, reading.program.statements
    doubtful = flow.partly_used(statements, program.outputs) & reading.live
    applied = (x for x in statements if isinstance(x, ir.Apply) and flow.has_slope(x))
    steep = [x for x in applied if calls.needs_masked_gradient(x.call)]
    masked = {x for x in steep if x.call.outs[0] in doubtful}
    routine = Routine(reading.body, inputs_of(program), program.outputs, program.checks, masked)
    routine.sparse = {x.value: x.most for x in program.checks if x.most} | program.groups
    dtypes = {ir.dtype_of(y) for x in statements for y in x.gives}
    has_64_bits = any(dtype.itemsize == 8 for dtype in dtypes)
    traced = _traced_once(routine)
    overwritten = {*reading.written} - _inputs_read(routine, traced, b.state, has_64_bits)
    if overwritten.intersection(routine.inputs):
        routine.inputs = [position for position in routine.inputs if position not in overwritten]
        traced = _traced_once(routine)
    function, conditions = (
        _function_of(traced, reading),
        [x for x in program.checks if not x.is_use],
    )
    floats = [dtype for dtype in (*dtypes, torch.float64) if dtype.is_floating_point]
    made = flow.makers(reading.as_read.statements)
    return Plan(
        program=VectorisedProgram(
            routine=routine,
            function=function,
            stages=[*_stages(reading, routine, function)],
            has_64_bits=has_64_bits,
            names=tuple(b.state.paths[p] for p in routine.inputs),
            specs=_specs(routine, b.state),
            touched=sorted(b.inputs),
            written=reading.written,
            roundable=_roundable(reading),
            recipes=reading.results,
            usage=reading.usage,
            conditions=conditions,
            work_out_conditions=Probe(program, conditions),
            hints=b.hints,
            has_guessed=bool(b.guessed),
            loops=[*b.loop_notes.values()],
        ),
        template=reading.template,
        touched=sorted(b.inputs),
        writes=[*_writes(reading, overwritten)],
        changed=reading.changed,
        coarsest=max(floats, key=lambda dtype: torch.finfo(dtype).eps),
        size=reading.size,
        probes=b.probes,
        cuts=reading.cuts,
        reads_numbers=bool(b.capacities),
        reads_unset=any(coverage(reading.as_read, x).kept.any() for x in b.unset if x in made),
        has_optional_inputs=bool(reading.usage.optional),
        may_surprise=bool(steep),
    )


def _specs(routine: Routine, state: State) -> list[Spec]:
    return [Spec(state.described[p].shape, state.described[p].dtype) for p in routine.inputs]


def _traced_once(routine: Routine) -> Function:
    """JAX keeps its trace, for all calls under the same settings."""
    count, traced = (
        len(routine.inputs) + len(routine.given),
        jax.jit(lambda *arrays: routine(*arrays), inline=True),
    )
    return lambda *arrays: traced(*arrays[:count])


def _inputs_read(routine: Routine, traced: Function, state: State, has_64_bits: bool) -> set[int]:
    """Trace the routine, which also shows whether each of its ops has a rule."""
    is_wide = jax.enable_x64.value if state.has_jax_arrays else has_64_bits
    with entered(target_for(ir.CPU), Width.WIDE if is_wide else Width.NARROW):
        try:
            jaxpr = jax.make_jaxpr(traced)(*(spec.aval() for spec in _specs(routine, state)))
        except NoRule as error:
            raise Unfit(
                f"loopgrad has no rule for one of its ops with {error}", ir.LISTED
            ) from None
    return {*itertools.compress(routine.inputs, pruned(jaxpr, [True] * len(jaxpr.out_avals))[1])}


def _function_of(routine: Function, reading: Reading) -> Function:
    """JAX and the bridge know it by its identity."""
    has_scans = reading.steps_in_turn or reading.builder.calls_jax

    def compiled_loop(*arrays: jax.Array) -> list[jax.Array]:
        return staged(routine, *arrays) if has_scans else routine(*arrays)

    compiled_loop.rewrite_for_cpu = with_sinks_fused  # type: ignore[attr-defined]
    return compiled_loop


def _stages(reading: Reading, routine: Routine, whole: Function) -> Iterator[Stage]:
    """Each output comes as soon as the results that it is computed from, and the checks last."""
    statements, outputs = reading.program.statements, reading.program.outputs
    paths, vectors = Paths(statements), len({x.is_use for x in routine.checks})
    arguments = {x.position: x.out for x in statements if isinstance(x, ir.Given)}
    needs = [flow.upstream(statements, [y]) & {*reading.feeding} - {y} for y in outputs]
    done, is_last = list[int](), False
    while not is_last:
        ready = {outputs[i] for i in done}
        own = [i for i, needed in enumerate(needs) if i not in done and needed <= ready]
        given = [*dict.fromkeys(y for y in reading.feeding if y in ready)]
        done += own
        is_last = len(done) == len(outputs)
        part = dataclasses.replace(
            routine, outputs=[outputs[i] for i in own], checks=routine.checks * is_last, given=given
        )
        values = [*map(arguments.__getitem__, routine.inputs), *given]
        reached = [paths.reached([outputs[i]], ends=given) for i in own]
        sources = [{k for k, x in enumerate(values) if x in found} for found in reached]
        flags = range(len(outputs), len(outputs) + vectors * is_last)
        function = _function_of(part, reading) if reading.feeding else whole
        yield Stage(
            function, [*own, *flags], sources + [set()] * len(flags), [*map(outputs.index, given)]
        )


def _roundable(reading: Reading) -> set[int]:
    """Backward computes the program again, so an error would grow through a scan."""
    if reading.steps_in_turn:
        return set()
    statements = reading.program.statements
    choices = [x for x in statements if isinstance(x, ir.Apply) and is_discrete(x.call)]
    deciding = flow.upstream(statements, [y for x in choices for y in x.operands])
    return {x.position for x in statements if isinstance(x, ir.Given) and x.out not in deciding}


def _writes(reading: Reading, overwritten: set[int]) -> Iterator[Write]:
    b, outputs = reading.builder, reading.program.outputs
    for i, position in enumerate(reading.written, len(outputs) - len(reading.written)):
        storage, has_gradient = b.inputs[position].storage, outputs[i] in reading.live
        cells = Coverage(EVERYWHERE, EVERYWHERE)
        if has_gradient and position not in overwritten and not b.inputs[position].is_ragged:
            cells = coverage(reading.as_read, storage.buffer)
        kept = cells.kept if position not in overwritten and cells.kept.any() else None
        is_unversioned = storage in b.by_data and not has_gradient
        yield Write(i, position, has_gradient, kept, cells.written, is_unversioned)
