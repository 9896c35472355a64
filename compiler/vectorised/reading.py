"""Read a function until every lesson has been learnt."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from loopgrad.compiler.budget import Budget
from loopgrad.compiler.errors import Site, start_of
from loopgrad.compiler.guards.state import State
from loopgrad.compiler.guards.template import Template, make_template
from loopgrad.compiler.recorded.ir import Value
from loopgrad.compiler.trees import Arguments
from loopgrad.compiler.vectorised.gradients import Paths, Usage, through_result
from loopgrad.compiler.vectorised.ir import statements as ir
from loopgrad.compiler.vectorised.ir.formulas import count
from loopgrad.compiler.vectorised.ir.statements import Name, Program, Scan, Statement, Unfit
from loopgrad.compiler.vectorised.ir.strides import strides_of
from loopgrad.compiler.vectorised.library import containers
from loopgrad.compiler.vectorised.passes import contests, flow, halos, order, stacks, sums, taps
from loopgrad.compiler.vectorised.python.interpreter import interpret
from loopgrad.compiler.vectorised.values import symbols, tensors
from loopgrad.compiler.vectorised.values.builder import Builder, Lessons, Restart
from loopgrad.compiler.vectorised.values.symbols import Symbol
from loopgrad.compiler.vectorised.values.tensors import Traced

_MOST_ATTEMPTS = 64
_MOST_STATEMENTS = 1500  # XLA would take too long over more.
_MOST_STAGES = 4  # Each is compiled by itself.


@dataclass
class Reading:
    builder: Builder
    template: Template
    results: list[Traced | Symbol]
    written: list[int]  # the positions of the caller's tensors that the last outputs are for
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
    def _work(self) -> list[Any]:
        return [x for x in self.program.statements if isinstance(x, ir.Read | ir.Write | ir.Apply)]

    @property
    def eager_steps(self) -> int:
        """About as many reads and writes as the plain function makes."""
        return sum(count(x.loops) for x in self._work if not isinstance(x, ir.Apply))

    @property
    def values(self) -> int:
        """About as many as it reads and writes."""
        accesses = (x for x in self._work if not isinstance(x, ir.Apply) and x.loops)
        return sum(count(x.loops) * count(x.place.axes) for x in accesses)

    @property
    def steps_in_turn(self) -> int:
        """The steps of its scans."""

        def steps(body: Sequence[Statement | Scan]) -> int:
            return sum(x.axis.size * max(1, steps(x.body)) for x in body if isinstance(x, Scan))

        return steps(self.body)

    @property
    def is_strided(self) -> bool:
        """Whether it needs no table."""
        places = (x.place for x in self._work if not isinstance(x, ir.Apply))
        found = (strides_of(place.shape, place.index) for place in places)
        return all(x is not None and not x.lookups for x in found)

    @property
    def only_copies(self) -> bool:
        """Whether its loops do no arithmetic on floats."""
        inside = [x for x in self._work if x.loops and flow.has_slope(x)]
        is_set = all(x.kind == "set" for x in inside if isinstance(x, ir.Write))
        return is_set and all(x.call.op.name in ir.MOVES for x in inside if isinstance(x, ir.Apply))

    @property
    def has_whole_windows(self) -> bool:
        """Whether a window slides, and no branch leaves some of its taps out."""
        is_masked = any(x.is_masked for x in self._work if isinstance(x, ir.Apply))
        return self.builder.lessons.has_window and not is_masked

    def _comes_from_data(self, names: list[Any]) -> bool:
        found = flow.upstream(self.program.statements, names)
        return any(isinstance(x, ir.Given) and x.out in found for x in self.program.statements)

    @property
    def is_indexed_by_data(self) -> bool:
        indices = [y for x in self._work if not isinstance(x, ir.Apply) for y in x.place.values]
        return bool(self.builder.rooms) or self._comes_from_data(indices)


def read(
    fn: Callable[..., Any], call: Arguments, state: State, lessons: Lessons, through_numpy: bool,
    budget: Budget,
) -> Reading:  # fmt: skip
    for _ in range(_MOST_ATTEMPTS):
        b, bounds = Builder(state, lessons, through_numpy, budget), {**lessons.bounds}
        try:
            result = interpret(b, fn, *call)
            if not b.guessed or lessons.bounds == bounds:
                return _finished(b, result, start_of(fn))
        except Restart:
            pass
        except Exception as error:
            # Whatever Python would raise, the tracer raises it too.
            cause = str(error) if isinstance(error, Unfit) else f"it raises {error!r}"
            raise Unfit(f"{cause}\n{b.site}" if b.site else cause) from error
    raise Unfit("too many of its loops have to be unrolled")


def _finished(b: Builder, result: Any, start: Site) -> Reading:
    b.site = None
    if not b.loop_sites:
        raise Unfit("it has no loop")
    _check_returnable(b, result)
    template, results = make_template((result, []), b.state, start, (Traced, Symbol))
    written = [position for position, x in b.inputs.items() if x.storage.version]
    outputs = [*_outputs(b, results), *(tensors.read(b, b.inputs[p]) for p in written)]
    statements = [*b.prologue, *b.statements]
    wanted = [p for p, about in enumerate(b.state.described) if about.differentiable]
    live = flow.with_gradients(statements, wanted)
    if not live.isdisjoint(b.gradientless):
        raise Unfit("it writes through a detached view, or detaches on its way to NumPy")
    reached = flow.upstream(statements, outputs, lambda x: any(map(flow.is_float, x.gives)))
    cuts = [site for cut, (site, x) in b.cuts.items() if site and x in live and cut in reached]
    given = {x.position: x.out for x in b.prologue if isinstance(x, ir.Given) and x.out in live}
    usage = Usage(statements, outputs, {} if b.state.has_jax_arrays else given, b.reads)
    uses = [ir.Check(mask, None, is_use=True) for mask in usage.masks]
    for result in filter(live.__contains__, outputs[: len(outputs) - len(written)]):
        statements = through_result(statements, result)
    program = flow.pruned(Program(statements, outputs, [*b.checks, *uses]))
    program = halos.with_halos(taps.with_taps(contests.with_contests(sums.with_sums(program))))
    program = stacks.with_stacked_reads(program)  # Last, since it puts a view's axis in a table.
    if not outputs or len(program.statements) > _MOST_STATEMENTS:
        raise Unfit("it returns no tensor, or its unrolled loops are too long")
    live = flow.with_gradients(program.statements, wanted)
    return Reading(b, template, results, written, program, live, [*dict.fromkeys(cuts)], usage)


def _outputs(b: Builder, results: list[Traced | Symbol]) -> Iterator[Value]:
    """One for each result that is not a tensor of the caller's."""
    seen = set()
    for x in results:
        if isinstance(x, Symbol):
            yield symbols.value_of(b, x)
        elif x.storage.position is None and not x.storage.is_input and x.storage not in seen:
            seen.add(x.storage)
            yield tensors.read(b, x)
        elif x not in b.inputs.values():
            raise Unfit("it returns a view of an argument, or of another result")


def _check_returnable(b: Builder, x: Any) -> None:
    if id(x) in b.state.seen and id(x) not in b.state.positions:
        return
    if isinstance(x, tuple | list | dict):
        parts = containers.used(b, x)
        for part in parts.values() if isinstance(x, dict) else parts:
            _check_returnable(b, part)
    elif isinstance(x, Traced):
        if x.is_loose or x.is_ragged or x.kind is list:
            raise Unfit("the shape or the type of a result depends on data")
    elif not (symbols.is_number(x) or containers.is_plain(x)):
        raise Unfit(f"it returns a {type(x).__name__}")
