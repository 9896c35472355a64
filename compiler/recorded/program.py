"""Run a folded graph: its loops in XLA, and all other calls in torch."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import torch
from torch import Tensor

from loopgrad.compiler.errors import Site
from loopgrad.compiler.guards.state import State
from loopgrad.compiler.ir import primitives as p
from loopgrad.compiler.ir.graphs import Graph
from loopgrad.compiler.ir.printer import graph_text
from loopgrad.compiler.recorded.fold.loops import Note
from loopgrad.compiler.recorded.lower.graphs import scan
from loopgrad.compiler.recorded.lower.kernels import specs_of
from loopgrad.compiler.recorded.pure.program import Block
from loopgrad.compiler.recorded.replay import Replay, RunLoop
from loopgrad.compiler.runtime.plan import InJax
from loopgrad.interop.runtime.handoff import resizable
from loopgrad.interop.torch_internals import is_view


class Folded(NamedTuple):
    """All that a program is made of."""

    graph: Graph
    blocks: list[Block]  # by output
    views: Graph  # from the inputs and then the blocks, to the tensors that the function gives
    sizes: tuple[tuple[int, int], ...]  # the numbers that it gives, each after its position
    positions: list[int]  # in the state, of each input
    generators: list[torch.Generator]
    calls: int  # that were recorded
    has_path: bool  # Python has read from a tensor.


class RecordedProgram:
    """The `runtime.plan.Program` that the recorder makes."""

    def __init__(self, folded: Folded, unfolded: list[Note], run_loop: RunLoop) -> None:
        self.graph, self._unfolded, self._has_path = folded.graph, unfolded, folded.has_path
        self._positions, self._blocks, self._sizes = folded.positions, folded.blocks, folded.sizes
        self._generators, self._calls = folded.generators, folded.calls
        self._replay, self._views = Replay(folded.graph, run_loop), Replay(folded.views)
        self._devices = {x.meta.device.type for x in folded.graph.inputs} - {"meta"} | {"cpu"}

    def __str__(self) -> str:
        return graph_text(self.graph)

    @property
    def loops(self) -> list[p.Loop]:
        return [call.op for call in self.graph.calls if isinstance(call.op, p.Loop)]

    def run(self, state: State, arrays: Sequence[Any]) -> list[Any]:
        inputs = [arrays[position] for position in self._positions]
        outputs = self._replayed(self._replay, inputs, keeps_draws=True)
        taken = {_memory(x) for x in (*inputs, *self.graph.constants.values())}
        return [_own(y, block, taken) for y, block in zip(outputs, self._blocks, strict=True)]

    def probe(self, state: State) -> None:
        if self._has_path:
            inputs = [state.arrays[position] for position in self._positions]
            with torch.no_grad():
                self._replayed(Replay(self.graph), inputs, keeps_draws=False)

    def _replayed(self, replay: Replay, inputs: list[Tensor], keeps_draws: bool) -> list[Tensor]:
        streams = [generator.get_state() for generator in self._generators]
        try:
            with contextlib.ExitStack() as stack:  # Autocast's casts are in the graph already.
                for device in filter(torch.is_autocast_enabled, self._devices):
                    stack.enter_context(torch.autocast(device, enabled=False))
                outputs = replay(inputs)
            streams = [] if keeps_draws else streams
            return outputs
        finally:
            for generator, stream in zip(self._generators, streams, strict=False):
                generator.set_state(stream)

    def results(self, state: State, outputs: Sequence[Any]) -> list[Any]:
        found = self._views([*(state.arrays[position] for position in self._positions), *outputs])
        for position, size in self._sizes:
            found.insert(position, size)
        return found

    def notes(self) -> list[tuple[Site | None, str]]:
        notes = [*_scans_in(self.graph)]
        notes += [(x.site, f"this loop stays in torch, because {x.cause}") for x in self._unfolded]
        left = len(self.graph.calls) - len(self.loops)
        notes.append((None, f"recorded: {self._calls:,} torch calls, with {left:,} left in torch"))
        if self._has_path:
            notes.append((None, "recorded again for data that leads its branches another way"))
        return notes

    def in_jax(self) -> InJax:
        """The loop that stands for the most calls."""
        loop = max(self.loops, key=lambda x: x.length * p.size_of(x.body), default=None)
        if loop is None:
            return InJax(lambda: [], (), (), False)
        specs = specs_of(loop)
        kinds = ["constant"] * loop.constants + ["carry"] * loop.carries + ["rows"] * len(specs)
        names = tuple(f"{kind} {list(x.shape)}" for kind, x in zip(kinds, specs, strict=False))
        return InJax(jax.jit(lambda *arrays: scan(loop, arrays)[:-1]), names, specs, True)


def _scans_in(graph: Graph) -> Iterator[tuple[Site | None, str]]:
    for call in graph.calls:
        if isinstance(loop := call.op, p.Loop):
            carried = loop.body.outputs[: min(4, loop.carries)]
            shapes = ", ".join(str(list(x.shape)) for x in carried)
            text = f"a scan of {loop.length:,} iterations, of {len(loop.body.calls):,} calls each"
            more = " and more" * (loop.carries > len(carried))
            yield call.site, text + f", carrying {shapes}{more}" * bool(shapes)
            yield from _scans_in(loop.body)


def _memory(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _own(y: Tensor, block: Block, taken: set[int]) -> Tensor:
    """A result as the plain function's would be: with its strides, and in memory of its own."""
    if not block.has_gradient:
        y = y.detach()
    elif not y.requires_grad and torch.is_grad_enabled():
        y = y.detach().requires_grad_().clone()
    is_shared = _memory(y) in taken or is_view(y)
    if block.strides is None:
        return y.clone() if is_shared else resizable(y)
    strides = zip(y.shape, y.stride(), block.strides, strict=True)
    if is_shared or y.is_conj() or any(size > 1 and ours != its for size, ours, its in strides):
        y = p.copy_with(y, block.strides)
    taken.add(_memory(y))
    return y if y.untyped_storage().resizable() else resizable(y)
