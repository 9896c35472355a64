"""Read a function's source into a program, again and again until no new hint comes of it."""

import ast
import functools
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from loopgrad.compiler.errors import (
    CompileError,
    Fleeting,
    Idle,
    Site,
    Stopped,
    Suspect,
    refusal,
    start_of,
)
from loopgrad.compiler.guards import effects
from loopgrad.compiler.guards.template import Template, make_template
from loopgrad.compiler.ir.graphs import Value, products_in
from loopgrad.compiler.runtime.plan import Size
from loopgrad.compiler.vectorised import results
from loopgrad.compiler.vectorised.gradients import Paths, Usage, through_result
from loopgrad.compiler.vectorised.ir import statements as ir
from loopgrad.compiler.vectorised.ir.formulas import count
from loopgrad.compiler.vectorised.ir.statements import Name, Program, Scan, Statement, Unfit
from loopgrad.compiler.vectorised.passes import (
    contests,
    correlations,
    extremes,
    flow,
    halos,
    order,
    sparse,
    stacks,
    sums,
    taps,
)
from loopgrad.compiler.vectorised.python.interpreter import interpret
from loopgrad.compiler.vectorised.values import tensors
from loopgrad.compiler.vectorised.values.arithmetic import guessed_capacity
from loopgrad.compiler.vectorised.values.builder import Builder, Restart, Task
from loopgrad.compiler.vectorised.values.symbols import Symbol
from loopgrad.compiler.vectorised.values.tensors import Traced
from loopgrad.compiler.watching.sandbox import Sandbox
from loopgrad.interop.torch_internals import outside_transforms

_MOST_ATTEMPTS = 200
_MOST_STATEMENTS = 1500  # XLA would take too long over more.
_MANY_OBJECTS = 8
_MOST_STAGES = 4  # Each is compiled by itself.

PASSES = (
    sums.with_sums,
    contests.with_contests,
    correlations.with_correlations,
    taps.with_taps,
    halos.with_halos,
    stacks.with_stacked_reads,  # Last, since it puts a view's axis in a table.
)


@dataclass
class Reading:
    builder: Builder
    template: Template
    changed: dict[int, tuple[Any, ...] | None]
    results: list[results.Result]  # one for each hole of the template
    written: list[int]  # the positions of the caller's tensors that the last outputs are for
    as_read: Program  # before the passes
    program: Program
    live: set[Name]  # what has a gradient
    cuts: list[Site]
    usage: Usage

    @functools.cached_property
    def feeding(self) -> list[Value]:
        """The results whose gradient includes what comes back from other outputs."""
        outputs, paths = self.program.outputs, Paths(self.program.statements)
        fed = set().union(*(paths.reached([y]) - {y} for y in outputs))
        found = [y for y in outputs[: len(outputs) - len(self.written)] if y in fed & self.live]
        return [] if len(found) > _MOST_STAGES or self.builder.state.is_for_a_graph else found

    @functools.cached_property
    def body(self) -> list[Statement | Scan]:
        return order.scheduled(self.program.statements)

    @functools.cached_property
    def _accesses(self) -> list[ir.Read | ir.Write]:
        return [x for x in self.program.statements if isinstance(x, ir.Read | ir.Write)]

    @property
    def steps(self) -> int:
        """About as many reads and writes as the plain function makes."""
        return sum(count(a for a in x.loops if isinstance(a.loop, ast.AST)) for x in self._accesses)

    @property
    def values(self) -> int:
        """About as many as its loops read and write, or as it computes if they are all unrolled."""
        looped = sum(count(x.loops) * count(x.place.axes) for x in self._accesses if x.loops)
        applied = (x for x in self.program.statements if isinstance(x, ir.Apply))
        return looped or sum(y.size for x in applied for y in x.call.outs if y)

    @property
    def steps_in_turn(self) -> int:
        """The steps of its scans."""

        def steps(body: Sequence[Statement | Scan]) -> int:
            return sum(x.axis.size * max(1, steps(x.body)) for x in body if isinstance(x, Scan))

        return steps(self.body)

    @functools.cached_property
    def size(self) -> Size:
        statements, loops = self.program.statements, sparse.varying(self.program.statements)
        entries = sum(x.values.size for x in statements if isinstance(x, ir.Known))
        applied = [x for x in statements if isinstance(x, ir.Apply) and x.call.outs[0]]
        products = sum(count(loops[x.call.outs[0]]) * products_in(x.call) for x in applied)
        gathered = (x.out for x in statements if isinstance(x, ir.Read) and x.place.values)
        is_sparse = self.program.groups or any(x.most for x in self.program.checks)
        largest = 0 if is_sparse else max((count(loops[x]) * x.size for x in gathered), default=0)
        grain = self.values / max(1, self.steps)
        return Size(self.steps, grain, len(statements), entries, 0, products, largest)

    @property
    def is_safe_plain(self) -> bool:
        """Whether the plain loop's backward is sure to work, as no write spoils what it needs."""
        if not self.live:
            return True
        written = {x.place.buffer: i for i, x in enumerate(self._accesses) if type(x) is ir.Write}
        for i, x in enumerate(self._accesses):
            buffer, last = x.place.buffer, self._accesses[written.get(x.place.buffer, 0)]
            is_early = i < written.get(buffer, 0) or x.loops[:1] == last.loops[:1] != ()
            is_spoilt = isinstance(x, ir.Read) and buffer in written and not buffer.is_pythons
            if is_spoilt and is_early:
                return False
        made = (x for x in self.as_read.statements if isinstance(x, ir.Make) and x.out in written)
        return not self.written and not any(
            x.value and not x.out.is_pythons and not self._is_fresh(x.value) for x in made
        )

    def _is_fresh(self, x: Value) -> bool:
        """Whether it is a constant that only starts a buffer."""
        statements = self.as_read.statements
        sources = flow.upstream(statements, [x])
        is_given = any(isinstance(y, ir.Given) and y.out in sources for y in statements)
        return not is_given and all(type(y) is ir.Make for y in statements if x in y.uses)

    @property
    def is_indexed_by_data(self) -> bool:
        statements = self.program.statements
        found = flow.upstream(statements, [y for x in self._accesses for y in x.place.values])
        from_data = any(isinstance(x, ir.Given) and x.out in found for x in statements)
        return from_data or bool(self.builder.capacities or self.builder.has_holes)


def read(task: Task) -> Reading:
    """It raises `CompileError`, and leaves the caller's objects as they were."""
    hints, start = task.hints, start_of(task.call.fn)
    for _ in range(_MOST_ATTEMPTS):
        b, bounds = Builder(task, Sandbox(task.call, task.reach)), {**hints.bounds}
        try:
            with outside_transforms():
                result = _interpreted(b)
                if not b.guessed or hints.bounds == bounds:
                    return _finished(b, result, start)
        except Restart:
            pass
        except Stopped as stopped:
            raise stopped.error from None
        except Unfit as unfit:
            if b.may_read_otherwise:
                hints.aligns &= not b.has_aligned
                hints.clips = False if b.has_clipped and not b.has_aligned else hints.clips
                continue
            kind = Fleeting if _is_fleeting(b) else CompileError
            raise unfit.refusal(b.site or start, kind) from None
        except (CompileError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            suspect = refusal(f"reading it raises {error!r}", b.site or start, _MEND, Suspect)
            traceback.clear_frames(error.__traceback__)
            suspect.raised = error  # type: ignore[attr-defined]
            raise suspect from None
    raise refusal("too many of its loops have to be unrolled", start, ir.SIMPLIFY)


_MEND = "If plain Python raises this too, mend this line. Otherwise please report a bug."


def _interpreted(b: Builder) -> Any:
    """What the function returns. Its changes to objects are undone, and kept in `b.changes`."""
    call = b.task.call
    if (padding := b.task.padding) is not None:
        tensors.add_sizes(b, padding)
        call = padding.scheme.call_with(call, b.sizes.__getitem__)
    try:
        result = interpret(b, call)
        results.settle_lists(b)
    finally:
        b.changes, _ = b.sandbox.undo()
    return result


def _is_fleeting(b: Builder) -> bool:
    """Whether the part that was read changes many objects, and spoils nothing for backward."""
    if len(b.changes) < _MANY_OBJECTS:
        return False
    made = {x.out: x.value for x in b.statements if isinstance(x, ir.Make)}
    used: set[Name] = set()
    for x in b.statements:
        if isinstance(x, ir.Write) and not x.place.buffer.is_pythons:
            if (
                x.loops
                or x.place.buffer not in made
                or {x.place.buffer, made[x.place.buffer]} & used
            ):
                return False
        elif not isinstance(x, ir.Make):
            used.update(x.uses)
    return True


def _finished(b: Builder, result: Any, start: Site) -> Reading:
    b.site, changes = None, b.changes
    results.check_returnable(b, (result, changes))
    template, holes = make_template((result, changes), b.state, start, (Traced, Symbol))
    outputs, built = results.outputs_for(b, holes)
    written = [
        p for p, x in b.inputs.items() if x.storage.version and not b.state.described[p].is_jax
    ]
    given_back, outputs = [*outputs], [*outputs, *(tensors.read(b, b.inputs[p]) for p in written)]
    if not outputs and not b.checks:
        raise refusal("it gives no tensor", start, "Return what it computes.", Idle)
    statements = [*b.prologue, *b.statements]
    wanted = [p for p, about in enumerate(b.state.described) if about.differentiable]
    live = flow.with_gradients(statements, wanted)
    _check_gradients(b, live)
    built = results.with_gradients(b, built, given_back, live)
    reached = flow.upstream(statements, outputs, lambda x: any(map(flow.is_float, x.gives)))
    cuts = [site for cut, (site, x) in b.cuts.items() if site and x in live and cut in reached]
    given = {x.position: x.out for x in b.prologue if isinstance(x, ir.Given) and x.out in live}
    usage = Usage(statements, outputs, {} if b.state.has_jax_arrays else given, b.reads)
    uses = [ir.Check(mask, None, is_use=True) for mask in usage.masks]
    for output in filter(live.__contains__, given_back):
        statements = through_result(statements, output)
    program = as_read = flow.pruned(Program(statements, outputs, [*b.checks, *uses]))
    program = extremes.with_extremes(program, live)
    for step in PASSES:
        program = step(program)
    if not b.state.is_for_a_graph:
        program = sparse.with_sparse_masks(
            program, functools.partial(guessed_capacity, b), b.distinct
        )
    if len(program.statements) > _MOST_STATEMENTS:
        raise b.too_long()
    live = flow.with_gradients(program.statements, wanted)
    changed, cuts = effects.keys_of(changes), [*dict.fromkeys(cuts)]
    return Reading(b, template, changed, built, written, as_read, program, live, cuts, usage)


def _check_gradients(b: Builder, live: set[Name]) -> None:
    """Refuse a write that autograd does not see, unless no gradient passes through it anyway."""
    for name, site, detached_at in b.gradientless:
        if name in live:
            if detached_at is not None and detached_at not in b.hints.copied:
                b.hints.copied.add(detached_at)
                raise Restart
            cause = "it hides a tensor with a gradient from autograd, to write to it or for NumPy"
            raise Unfit(cause, "Use `.detach().clone()` there.", site)
