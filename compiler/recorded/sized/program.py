"""Run a program that was fitted to probes, at the sizes of each call."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from loopgrad.compiler.budget import Budget
from loopgrad.compiler.errors import Missed, Site, refusal, start_of
from loopgrad.compiler.guards.state import State
from loopgrad.compiler.invocation import Invocation
from loopgrad.compiler.ir import primitives as p
from loopgrad.compiler.ir.graphs import Graph
from loopgrad.compiler.recorded.fold.loops import Note
from loopgrad.compiler.recorded.program import RecordedProgram
from loopgrad.compiler.recorded.replay import RunLoop
from loopgrad.compiler.recorded.sized.fit import Misfit
from loopgrad.compiler.recorded.sized.probes import Probes
from loopgrad.compiler.recorded.sized.tiles import Tiling, loop_in_tiles, tiling_of
from loopgrad.compiler.runtime.plan import InJax
from loopgrad.compiler.sizes import Point

_MOST_POINTS = 32


class SizedProgram:
    """The `runtime.plan.Program` for a scheme. Its calls in torch take the real sizes."""

    def __init__(self, probes: Probes, unfolded: list[Note], run_loop: RunLoop) -> None:
        self._probes, self._unfolded, self._run_loop = probes, unfolded, run_loop
        self._at = functools.lru_cache(_MOST_POINTS)(self._built)
        graph_at = functools.cache(lambda point: probes.at(point).folded.graph)
        known: dict[p.Loop, Tiling | None] = {}
        self.tilings: list[Tiling | None] = []  # by loop
        for i, call in enumerate(_loops(graph_at(typical := probes.scheme.typical))):
            if call.op not in known:
                at = functools.partial(lambda i, x: (_loops(graph_at(x))[i], graph_at(x)), i)
                known[call.op] = tiling_of(at, typical)
            self.tilings.append(known[call.op])
        # A later probe gives new objects, and kernels are kept by their loop's identity.
        self._fixed = [call.op for call in _loops(graph_at(typical))]
        self._typical = RecordedProgram(probes.at(typical).folded, unfolded, run_loop)

    def __str__(self) -> str:
        return str(self._typical)

    def covers(self, call: Invocation, state: State, budget: Budget) -> bool:
        point = self._point(state)
        return self._probes.reach(call, point, budget) and self._at(point) is not None

    def run(self, state: State, arrays: Sequence[Any]) -> list[Any]:
        try:
            return self._for(state).run(state, arrays)
        except Missed as miss:
            raise _without_path(miss, state) from miss.__cause__

    def probe(self, state: State) -> None:
        try:
            self._for(state).probe(state)
        except Missed as miss:
            raise _without_path(miss, state) from miss.__cause__

    def results(self, state: State, outputs: Sequence[Any]) -> list[Any]:
        return self._for(state).results(state, outputs)

    def notes(self) -> list[tuple[Site | None, str]]:
        names = ", ".join(f"`{name}`" for name in dict(self._probes.scheme.terms.keys()))
        return [*self._typical.notes(), (None, f"one program for all sizes of {names}")]

    def in_jax(self) -> InJax:
        return self._typical.in_jax()

    def _point(self, state: State) -> Point:
        point = self._probes.scheme.point_of(state)
        assert point is not None
        return point

    def _for(self, state: State) -> RecordedProgram:
        program = self._at(self._point(state))
        assert program is not None
        return program

    def _built(self, point: Point) -> RecordedProgram | None:
        try:
            found = self._probes.at(point)
        except Misfit:
            return None
        loops = (call.op for call in _loops(found.folded.graph))
        numbers = {loop: i for i, loop in enumerate(loops)}

        def run_loop(loop: p.Loop, tensors: Sequence[Tensor], used: Any) -> Sequence[Tensor]:
            if (tiling := self.tilings[numbers[loop]]) is None:
                return self._run_loop(self._fixed[numbers[loop]], tensors, used)
            return loop_in_tiles(self._run_loop, tiling, loop, tensors, used)

        return RecordedProgram(found.folded, self._unfolded, run_loop) if found.holds() else None


def _loops(graph: Graph) -> list[Any]:
    return [call for call in graph.calls if isinstance(call.op, p.Loop)]


def _without_path(miss: Missed, state: State) -> Missed:
    """There is one program for a scheme, and none for each path through the loop."""
    if miss.outcome is None:
        return Missed(None, miss.refusal, miss.error)
    cause = "its branches go another way than in its probes"
    return Missed(refusal=refusal(cause, start_of(state.fn), "Pad it to one size."))
