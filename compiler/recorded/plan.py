"""Everything that a call needs once its function has been recorded. It holds no caller's tensor."""

import contextlib
import functools
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from loopgrad.compiler.budget import Budget, uncollected
from loopgrad.compiler.guards import effects
from loopgrad.compiler.guards.state import State
from loopgrad.compiler.guards.template import Template
from loopgrad.compiler.recorded import primitives as p
from loopgrad.compiler.recorded.fold.edges import without_copies
from loopgrad.compiler.recorded.fold.loops import Folder, Note
from loopgrad.compiler.recorded.fold.sink import sunk
from loopgrad.compiler.recorded.ir import Call, Graph
from loopgrad.compiler.recorded.lower.kernels import loop_in_xla
from loopgrad.compiler.recorded.lower.survey import Survey
from loopgrad.compiler.recorded.pure.program import Block, purify
from loopgrad.compiler.recorded.record.runs import Recording
from loopgrad.compiler.recorded.record.watch import Probes
from loopgrad.compiler.recorded.replay import Replay
from loopgrad.compiler.recorded.sharing import with_copies
from loopgrad.interop.naming import name_of
from loopgrad.interop.runtime.handoff import resizable
from loopgrad.interop.torch_internals import is_view

_FEWEST_GATHERED = 16


@dataclass(eq=False)
class Plan:
    name: str  # of the function
    graph: Graph
    blocks: list[Block]  # by output of the graph
    views: Graph
    template: Template
    touched: list[int]  # in the state, the position of each of the graph's inputs
    changed: dict[int, tuple[Any, ...] | None]
    path: dict[int, Hashable]  # what Python had read, at each read that a call has to repeat
    generators: list[torch.Generator]
    probes: Probes
    warned: list[warnings.WarningMessage]
    notes: list[Note]
    calls: int  # that the plain function makes
    can_wait: bool  # The next call may well not fit it, and the plain function will do till then.
    reads_numbers: bool  # Python has read more from a tensor than whether it is true.

    def __post_init__(self) -> None:
        self._replay = Replay(self.graph, functools.partial(loop_in_xla, self.name))
        self._view = Replay(self.views)
        self._devices = {x.meta.device.type for x in self.graph.inputs} | {"cpu"}
        self.written = [self.touched[b.input] for b in self.blocks if b.input is not None]

    @property
    def loops(self) -> list[Call]:
        return [call for call in self.graph.calls if isinstance(call.op, p.Loop)]

    @property
    def gathers(self) -> bool:
        """Whether it joins many reads or writes of one tensor, which spares backward its copies."""
        counts = [len(call.args[1]) for call in self.graph.calls if call.op is p.PUT]
        counts += [len(call.outs) for call in self.graph.calls if call.op is p.UNBIND]
        return max(counts, default=0) >= _FEWEST_GATHERED and not self.reads_numbers

    @property
    def grain(self) -> float:
        """The mean size of what a call in one of its loops gives."""
        bodies = [graph for call in self.loops for graph in p.graphs_in(call.op)]
        sizes = [y.size for body in bodies for call in body.calls for y in call.outs if y]
        return sum(sizes) / max(1, len(sizes))

    def is_better_traced(self, state: State) -> bool:
        """The tracer keeps numbers as data, and can drop the history of a buffer that is kept."""
        given = [block.input for block in self.blocks if block.has_gradient]
        inputs = [state.arrays[self.touched[i]] for i in given if i is not None]
        return self.reads_numbers or not all(x.requires_grad for x in inputs)

    @property
    def coarsest(self) -> torch.dtype:
        """Of the floats that it computes."""
        dtypes = {y.meta.dtype for call in p.calls_in(self.graph) for y in call.outs if y}
        floats = [x.to_real() for x in dtypes if x.is_floating_point or x.is_complex]
        return max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64)

    def holds(self) -> bool:
        """Whether the world outside the guards' walk answers as it did."""
        return all(ask() == answer for ask, answer in self.probes.values())

    def attempt(self, state: State) -> list[Tensor]:
        """The graph's outputs. If it raises, as `Missed` does, nothing has been changed."""
        return self._run(self._replay, state, is_kept=True)

    def probe(self, state: State) -> None:
        """Raise `Missed` if this call takes another path. It needs no XLA, and saves no tensor."""
        if self.path:
            with torch.no_grad():
                self._run(Replay(self.graph), state, is_kept=False)

    def _run(self, replay: Replay, state: State, is_kept: bool) -> list[Tensor]:
        streams = [generator.get_state() for generator in self.generators]
        try:
            with contextlib.ExitStack() as stack:  # Autocast's casts are in the graph already.
                for device in filter(torch.is_autocast_enabled, self._devices - {"meta"}):
                    stack.enter_context(torch.autocast(device, enabled=False))
                outputs = replay([state.arrays[position] for position in self.touched])
            streams = [] if is_kept else streams
            return outputs
        finally:
            for generator, stream in zip(self.generators, streams, strict=False):
                generator.set_state(stream)

    def finish(self, state: State, outputs: Sequence[Tensor]) -> Any:
        """Do what the function would do for the arguments that `state` was captured from."""
        result, changes = self.deliver(state, outputs)
        for position, contents in changes:
            effects.apply(state.objects[position], contents)
        while self.warned:
            warning = self.warned.pop(0)
            warnings.warn_explicit(
                warning.message, warning.category, warning.filename, warning.lineno
            )
        return result

    def deliver(self, state: State, outputs: Sequence[Tensor]) -> tuple[Any, list[effects.Change]]:
        """Write to the tensors, and build the result and the changes to other objects."""
        inputs = [state.arrays[position] for position in self.touched]
        taken = {_memory(x) for x in (*inputs, *self.graph.constants.values())}
        blocks = [_own(y, block, taken) for y, block in zip(outputs, self.blocks, strict=True)]
        for y, block in zip(blocks, self.blocks, strict=True):
            if block.input is not None:
                target = inputs[block.input].data if block.is_unversioned else inputs[block.input]
                is_leaf = target.is_leaf and target.requires_grad
                (target.detach() if is_leaf else target).copy_(y.detach() if is_leaf else y)
        return self.template.fill(self._view(inputs + blocks), state)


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


@uncollected()
def make_plan(recording: Recording, budget: Budget, fewest_calls: int) -> Plan:
    """A loop is folded if it stands for at least `fewest_calls` calls."""
    log, program = recording.log, purify(recording, torch.is_grad_enabled())
    reads = (call.args[1] for call in program.graph.calls if call.op in p.EXPECTATIONS)
    path = {outcome.number: outcome.key for outcome in reads}
    reads_numbers = not {*path.values()} <= {"True", "False", "[True]", "[False]"}
    folder = Folder(survey := Survey(), budget, fewest_calls)
    graph = folder.shared(without_copies(sunk(folder.fold(program.graph), survey.is_simple)))
    return Plan(
        name=name_of(recording.state.fn),
        graph=with_copies(graph) if log.live and torch.is_grad_enabled() else graph,
        blocks=program.blocks,
        views=program.views,
        template=recording.template,
        touched=recording.positions,
        changed=recording.changed,
        path=path,
        generators=log.generators,
        probes=recording.probes,
        warned=recording.warned,
        notes=folder.notes,
        calls=log.count,
        can_wait=(recording.changes_key or reads_numbers) and not recording.overwrites_saves,
        reads_numbers=reads_numbers,
    )
