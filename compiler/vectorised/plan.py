"""From a reading to a plan, which the tracer's `execute` runs and `choice` judges."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from loopgrad.compiler.elements import plan as traced
from loopgrad.compiler.elements.execute import has_our_history
from loopgrad.compiler.elements.lower.emit import Emitted, Executable, executable_of
from loopgrad.compiler.elements.stages import Stage
from loopgrad.compiler.elements.tracing.proxy import (
    TracedArray,
    TracedFloat,
    TracedScalar,
    TracedTensor,
)
from loopgrad.compiler.guards.state import State
from loopgrad.compiler.recorded.ir import is_discrete
from loopgrad.compiler.recorded.lower.rules import NoRule
from loopgrad.compiler.scans.staged import staged
from loopgrad.compiler.vectorised.checks import (
    Probe,
    Unmet,
    error_for,
    inputs_of,
    numbers_in,
    spoilt,
)
from loopgrad.compiler.vectorised.gradients import Paths
from loopgrad.compiler.vectorised.ir import statements as ir
from loopgrad.compiler.vectorised.ir.statements import CPU, Check, Unfit
from loopgrad.compiler.vectorised.lower import calls
from loopgrad.compiler.vectorised.lower.machine import Routine
from loopgrad.compiler.vectorised.moves import with_joined_moves
from loopgrad.compiler.vectorised.passes import flow
from loopgrad.compiler.vectorised.reading import Reading
from loopgrad.compiler.vectorised.values.tensors import Traced
from loopgrad.interop.specs import Spec
from loopgrad.ops.pieces.jax_internals import pruned

_STATEMENTS_PER_NODE = 6  # of the tracer's, for `forecast`


@dataclasses.dataclass(frozen=True)
class Plan(traced.Plan):
    conditions: list[Check] = dataclasses.field(default_factory=list)
    probe: Any = None
    has_guessed: bool = False  # at a length, which has no bound
    usage: Any = None

    def unused(self, flags: list[Tensor]) -> Collection[int]:
        taken = itertools.compress(self.usage.masks, flags[0].tolist())
        return self.usage.unused(frozenset(taken))

    def is_own_check(self, error: Exception) -> bool:
        return isinstance(error, Unmet | IndexError)

    def failure(self, outputs: list[Any], state: State) -> Exception | None:
        """Where the checks cannot be read, a failure makes every result NaN instead."""
        if not self.conditions:
            return None
        flags = outputs.pop()
        numbers = numbers_in(flags) or (self.probe(state) if state.has_jax_arrays else None)
        if numbers is not None:
            error = error_for(self.conditions, numbers)
            # Python makes some of its writes before it raises.
            return Unmet({}) if self.writes and isinstance(error, IndexError) else error
        if self.has_guessed:
            return Unmet({})
        outputs[:] = [spoilt(x, flags.any()) for x in outputs]
        return None


def make_plan(reading: Reading) -> Plan:
    if (joined := with_joined_moves(reading.program)) is not reading.program:
        reading = dataclasses.replace(reading, program=joined)
    b, program, state = reading.builder, reading.program, reading.builder.state
    statements, inputs = program.statements, inputs_of(program)
    doubtful = flow.partly_used(statements, program.outputs) & reading.live
    applied = (x for x in statements if isinstance(x, ir.Apply) and flow.has_slope(x))
    steep = [x for x in applied if calls.needs_sparing(x.call)]
    spared = {x for x in steep if x.call.outs[0] in doubtful}
    routine = Routine(reading.body, inputs, program.outputs, program.checks, spared)
    executable = _executable(routine, reading)
    conditions = [x for x in program.checks if not x.is_use]
    dtypes = {ir.dtype_of(y) for x in statements for y in x.gives}
    has_64_bits = any(dtype.itemsize == 8 for dtype in dtypes)
    with jax.enable_x64(jax.enable_x64.value if state.has_jax_arrays else has_64_bits):
        specs = (Spec(state.described[p].shape, state.described[p].dtype) for p in inputs)
        try:
            jaxpr = jax.make_jaxpr(routine)(*(spec.aval() for spec in specs))
        except NoRule as error:
            raise Unfit(f"an op has no rule for {error}") from None
    is_read = pruned(jaxpr, [True] * len(jaxpr.out_avals))[1]
    writes = _writes(reading, {*itertools.compress(inputs, is_read)})
    entries = sum(x.values.size for x in statements if isinstance(x, ir.Known))
    nodes = len(statements) // _STATEMENTS_PER_NODE
    floats = [dtype for dtype in (*dtypes, torch.float64) if dtype.is_floating_point]
    sizes = nodes, reading.values, entries
    return Plan(
        emitted=Emitted(executable, inputs, [], {}, [*routine.notes], has_64_bits, *sizes),
        template=reading.template,
        results=[*_results(reading)],
        writes=writes, checks=[], error=None, steering={}, lookups=[], changed={},
        is_steered_by_arguments=False, reads_unset=False,
        touched=sorted(b.inputs),
        cuts=reading.cuts,
        loops=[(at, _how(size, is_axis)) for at, size, is_axis in b.loop_sites.values() if at],
        coarsest=max(floats, key=lambda dtype: torch.finfo(dtype).eps),
        effort=traced.Effort(len(statements), reading.eager_steps, reading.values),
        stages=[*_stages(reading, routine, executable)],
        uses=[len(program.outputs)] * bool(reading.usage.masks),
        optional=sorted(reading.usage.optional),
        roundable=_roundable(reading),
        usage=reading.usage,
        may_surprise=bool(steep),
        conditions=conditions,
        probe=Probe(program, conditions),
        has_guessed=bool(b.guessed),
    )  # fmt: skip


def _executable(routine: Routine, reading: Reading) -> Executable:
    return executable_of(functools.partial(staged, routine) if reading.steps_in_turn else routine)


def _stages(reading: Reading, routine: Routine, whole: Executable) -> Iterator[Stage]:
    """Each output comes as soon as the results that it is computed from, and the checks last."""
    statements, outputs = reading.program.statements, reading.program.outputs
    paths, vectors = Paths(statements), len({x.is_use for x in routine.checks})
    arguments = {x.position: x.out for x in statements if isinstance(x, ir.Given)}
    needs = [flow.upstream(statements, [y]) & {*reading.feeding} - {y} for y in outputs]
    done: list[int] = []
    while len(done) < len(outputs):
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
        function = (_executable(part, reading) if reading.feeding else whole).function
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


def _writes(reading: Reading, still_used: set[int]) -> list[traced.Write]:
    b, outputs = reading.builder, reading.program.outputs
    state, everywhere = b.state, np.ones((), bool)
    writes = [
        traced.Write(
            i,
            p,
            has_gradient := outputs[i] in reading.live,
            everywhere if p in still_used else None,
            everywhere,
            b.inputs[p].storage in b.by_data and not has_gradient,
        )
        for i, p in enumerate(reading.written, len(outputs) - len(reading.written))
    ]
    for write in writes if not reading.is_indexed_by_data else ():
        is_new = write.has_gradient and not state.described[write.position].differentiable
        # The tracer knows which cells those are, and so when a kept buffer may forget its history.
        if write.kept is not None and (is_new or has_our_history(state.arrays[write.position])):
            raise Unfit("it gives a gradient to a part of a tensor of the caller's")
    return writes


def _results(reading: Reading) -> Iterator[traced.Fresh | traced.Alias]:
    outputs = enumerate(reading.program.outputs)
    for x in reading.results:
        if isinstance(x, Traced) and x.storage.position is not None:
            yield traced.Alias(x.storage.position, None, False)
        else:
            output, value = next(outputs)
            yield _fresh(output, x, value in reading.live)


def _fresh(output: int, x: Any, has_gradient: bool) -> traced.Fresh:
    if isinstance(x, Traced):
        return traced.Fresh(
            output, TracedTensor if x.kind is Tensor else TracedArray, x.device, has_gradient
        )
    return traced.Fresh(
        output, TracedScalar if issubclass(x.kind, np.generic) else TracedFloat, CPU, False
    )


def _how(size: int, is_axis: bool) -> str:
    return f"{size:,} iterations, {'vectorised' if is_axis else 'unrolled'}"
