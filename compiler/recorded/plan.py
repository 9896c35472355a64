"""Everything that a call needs once its function has been recorded. It holds no caller's tensor."""

import contextlib
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from loopgrad.compiler.budget import Budget
from loopgrad.compiler.guards import effects
from loopgrad.compiler.guards.state import State
from loopgrad.compiler.guards.template import Template
from loopgrad.compiler.recorded import primitives as p
from loopgrad.compiler.recorded.fold.loops import Folder, Note
from loopgrad.compiler.recorded.ir import Call, Graph
from loopgrad.compiler.recorded.lower.graphs import Objections
from loopgrad.compiler.recorded.lower.kernels import loop_in_xla
from loopgrad.compiler.recorded.pure.program import Block, purify
from loopgrad.compiler.recorded.record.runs import Recording
from loopgrad.compiler.recorded.record.watch import Probes
from loopgrad.compiler.recorded.replay import Replay


@dataclass(eq=False)
class Plan:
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

    def __post_init__(self) -> None:
        self._replay, self._view = Replay(self.graph, loop_in_xla), Replay(self.views)
        self._devices = {x.meta.device.type for x in self.graph.inputs} | {"cpu"}
        self.written = [self.touched[b.input] for b in self.blocks if b.input is not None]

    @property
    def loops(self) -> list[Call]:
        return [call for call in self.graph.calls if isinstance(call.op, p.Loop)]

    @property
    def coarsest(self) -> torch.dtype:
        """Of the floats that it computes."""
        graphs, dtypes = [self.graph], set()
        for graph in graphs:
            graphs += [inner for call in graph.calls for inner in p.graphs_in(call.op)]
            dtypes |= {y.meta.dtype for call in graph.calls for y in call.outs if y is not None}
        floats = [x.to_real() for x in dtypes if x.is_floating_point or x.is_complex]
        return max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64)

    def holds(self) -> bool:
        """Whether the world outside the guards' walk answers as it did."""
        return all(ask() == answer for ask, answer in self.probes.values())

    def attempt(self, state: State) -> list[Tensor]:
        """The graph's outputs. If it raises, as `Missed` does, nothing has been changed."""
        streams = [generator.get_state() for generator in self.generators]
        try:
            with contextlib.ExitStack() as stack:
                for device in filter(torch.is_autocast_enabled, self._devices - {"meta"}):
                    stack.enter_context(torch.autocast(device, enabled=False))  # Its casts are logged.
                return self._replay([state.arrays[position] for position in self.touched])
        except BaseException:
            for generator, stream in zip(self.generators, streams, strict=True):
                generator.set_state(stream)
            raise

    def finish(self, state: State, outputs: Sequence[Tensor]) -> Any:
        """Do what the function would do for the arguments that `state` was captured from."""
        result, changes = self.deliver(state, outputs)
        for position, contents in changes:
            effects.apply(state.objects[position], contents)
        while self.warned:
            warning = self.warned.pop(0)
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
        return result

    def deliver(self, state: State, outputs: Sequence[Tensor]) -> tuple[Any, list[effects.Change]]:
        """Write to the tensors, and build the result and the changes to other objects."""
        inputs = [state.arrays[position] for position in self.touched]
        taken = {_memory(x) for x in (*inputs, *self.graph.constants.values())}
        blocks = [_own(y, block, taken) for y, block in zip(outputs, self.blocks, strict=True)]
        for y, block in zip(blocks, self.blocks, strict=True):
            if block.input is not None:
                target = inputs[block.input]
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
    is_shared = _memory(y) in taken
    if block.strides is None:
        return y.clone() if is_shared else y
    strides = zip(y.shape, y.stride(), block.strides, strict=True)
    if is_shared or y.is_conj() or any(size > 1 and ours != its for size, ours, its in strides):
        y = y.new_empty_strided(y.shape, block.strides).copy_(y)
    taken.add(_memory(y))
    return y


def make_plan(recording: Recording, budget: Budget, fewest_calls: int) -> Plan:
    """A loop is folded if it stands for at least `fewest_calls` calls."""
    log, program = recording.log, purify(recording, torch.is_grad_enabled())
    reads = (call.args[1] for call in program.graph.calls if call.op in p.EXPECTATIONS)
    path = {outcome.number: outcome.key for outcome in reads}
    folder = Folder(Objections(), budget, fewest_calls)
    return Plan(
        graph=folder.fold(program.graph),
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
    )
