"""Choose the stretches to fold: the longest first, and those inside it if it will not do."""

import heapq
from collections.abc import Hashable
from typing import NamedTuple, Protocol

import numpy as np
import torch

from loopgrad.compiler.budget import Budget
from loopgrad.compiler.errors import Site
from loopgrad.compiler.ir import primitives as p
from loopgrad.compiler.ir.graphs import Call, Graph, Meta, Value, fingerprint
from loopgrad.compiler.recorded.fold.build import Draft, draft
from loopgrad.compiler.recorded.fold.bundles import bundle_carries
from loopgrad.compiler.recorded.fold.hoist import hoist
from loopgrad.compiler.recorded.fold.repeats import Index, Stretch, aligned, stretches
from loopgrad.compiler.recorded.fold.tidy import tidy
from loopgrad.compiler.recorded.fold.wiring import Irregular

FEWEST_ITERATIONS = 4
_MOST_EDGES = 400  # tensors that go in and out of a loop
_MOST_CALLS = 3000  # in a body
_FEWEST_TO_NEST = 48  # calls that a loop inside another stands for. XLA fuses fewer than that.
_MOST_KERNELS = 12  # where small loops are left out, since each takes its time to compile
_MOST_TRIES = 8  # to find the part of a stretch that is regular


class Survey(Protocol):
    """What the lowering has to say of a body."""

    def objection(self, body: Graph) -> tuple[Call, str] | None: ...

    def has_checks(self, body: Graph) -> bool: ...


class Note(NamedTuple):
    """Why some repeated calls stay in torch."""

    site: Site | None
    cause: str
    calls: int


class Folder:
    """Loops that are the same are one object, and share their kernels."""

    def __init__(self, survey: Survey, budget: Budget, fewest_calls: int) -> None:
        self._survey, self._budget, self._fewest_calls = survey, budget, fewest_calls
        self._loops: dict[Hashable, p.Loop] = {}
        self.notes: list[Note] = []

    def fold(self, graph: Graph, is_body: bool = False) -> Graph:
        fewest_calls = _FEWEST_TO_NEST if is_body else self._fewest_calls
        index, is_taken = Index(graph), np.zeros(len(graph.calls), bool)
        queue: list[tuple[int, int, Stretch, int]] = []
        drafts: dict[int, tuple[int, Draft]] = {}
        kinds: set[tuple[int, int]] = set()
        failed: list[tuple[Stretch, Note]] = []

        def offer(stretch: Stretch, tries: int) -> None:
            length = stretch.stop - stretch.start
            if stretch.count >= FEWEST_ITERATIONS and length >= fewest_calls:
                heapq.heappush(queue, (-length, stretch.period, stretch, tries))

        for stretch in stretches(graph.calls, FEWEST_ITERATIONS):
            offer(stretch, _MOST_TRIES)
        while queue:
            *_, stretch, tries = heapq.heappop(queue)
            start, stop, period = stretch
            if is_taken[start:stop].any():
                edges = np.flatnonzero(np.diff(is_taken[start:stop], prepend=True, append=True))
                for first, last in (start + edges).reshape(-1, 2).tolist():
                    offer(Stretch(first, last, period), tries)
                continue
            if any(_is_multiple(stretch, other) for other, _ in failed):
                continue
            self._budget.check()
            whole = aligned(stretch, index, FEWEST_ITERATIONS)
            if self._fewest_calls and len(kinds | {(period, whole.count)}) > _MOST_KERNELS:
                continue
            try:
                made = draft(whole, index)
            except Irregular as irregular:
                cut = whole.start + irregular.iteration * period
                for part in (
                    (Stretch(start, cut, period), Stretch(cut, stop, period)) if tries else ()
                ):
                    offer(part, tries - 1)
                # An inner loop may begin there, in an outer one that has no call of its own.
                for more in (0, 1) if tries == _MOST_TRIES else ():
                    inner = whole.count - irregular.iteration + more
                    offer(Stretch(start, stop, period * max(2, inner)), 1)
                continue
            if note := self._refine(made, stop - start):
                failed.append((stretch, note))
            elif made.body.calls or made.firsts:
                kinds.add((period, whole.count))
                is_taken[whole.start : whole.stop], drafts[whole.start] = True, (whole.stop, made)
        if not is_body:
            self.notes += [note for (a, b, _), note in failed if is_taken[a:b].mean() < 0.5]
        return tidy(self._spliced(graph, drafts))

    def unrolled(self, graph: Graph) -> Graph:
        """All calls as a loop of one iteration, or else the same graph, with a note of why."""
        count = len(graph.calls)
        made = draft(Stretch(0, count, count), Index(graph))
        if note := self._objection(made, count):
            self.notes.append(note)
            return graph
        return tidy(self._spliced(graph, {0: (count, made)}))

    def shared(self, graph: Graph) -> Graph:
        """Make the loops that later passes have changed alike one object again."""
        for call in graph.calls:
            if isinstance(call.op, p.Loop):
                call.op = self._shared(call.op)
        return graph

    def _shared(self, loop: p.Loop) -> p.Loop:
        key = fingerprint(loop.body), loop.length, loop.constants, loop.carries, loop.reverse
        return self._loops.setdefault(key, loop)

    def _refine(self, made: Draft, calls: int) -> Note | None:
        bundle_carries(made)
        if len(made.body.inputs) + len(made.body.outputs) > _MOST_EDGES:
            return Note(made.site, "too many tensors go in and out of each iteration", calls)
        made.body = self.fold(made.body, is_body=True)
        hoist(made)
        return self._objection(made, calls)

    def _objection(self, made: Draft, calls: int) -> Note | None:
        if p.size_of(made.body) > _MOST_CALLS:
            return Note(made.site, f"its body makes more than {_MOST_CALLS:,} calls", calls)
        found = self._survey.objection(made.body)
        return found and Note(found[0].site, found[1], calls)

    def _spliced(self, graph: Graph, drafts: dict[int, tuple[int, Draft]]) -> Graph:
        new, position = Graph(graph.inputs, [], graph.outputs, dict(graph.constants)), 0
        for start, (stop, made) in sorted(drafts.items()):
            new.calls += graph.calls[position:start] + made.before.calls
            new.constants |= made.before.constants
            self._add_loop(made, new)
            position = stop
        new.calls += graph.calls[position:]
        return new

    def _add_loop(self, made: Draft, graph: Graph) -> None:
        made.rows.update({row: Value(made.stacked(row.meta)) for row in made.tables})
        given = made.constants | made.firsts | made.rows
        body = Graph([*given], made.body.calls, made.body.outputs)
        loop = p.Loop(
            body=body,
            constants=len(made.constants),
            carries=len(made.firsts),
            length=made.length,
            has_checks=self._survey.has_checks(body),
        )
        loop = self._shared(loop)
        is_on_gpu = loop.device.type == "cuda"
        for row, numbers in made.tables.items():  # They lie where it runs, so no call uploads them.
            table = torch.tensor(numbers, dtype=row.meta.dtype, device="cpu")
            graph.constants[made.rows[row]] = table.cuda(loop.device) if is_on_gpu else table
        is_fine = Value(Meta((), torch.bool, torch.device("cpu")))
        outs = *made.lasts, *made.stacks, is_fine
        graph.calls.append(Call(loop, tuple(given.values()), outs, made.site))
        graph.calls += made.after
        if loop.has_checks:
            graph.calls.append(Call(p.REQUIRE, (is_fine,), (), made.site))


def _is_multiple(stretch: Stretch, other: Stretch) -> bool:
    is_within = other.start <= stretch.start and stretch.stop <= other.stop
    return is_within and not stretch.period % other.period
