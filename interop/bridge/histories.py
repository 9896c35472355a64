"""Give each result of one kernel a history of its own in torch's autograd graph.

One node for all results would tie them together: a backward pass from one would free what the
others need, and visit inputs that it does not depend on. So each result gets a node, which only
notes its cotangent. Between those nodes and the inputs stand *gates*, one for each set of inputs
that the same results depend on. The first gate that a pass reaches runs the backward kernel, once
for all the results that the pass has visited. A lone result needs no gates.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from loopgrad.interop import torch_internals as internals
from loopgrad.interop.bridge.autograd import named

Gradients = Sequence[Tensor | None]
# From the saved tensors, each result's cotangent and the inputs that are asked for, it gives a
# gradient for each input. Only those that were asked for are read.
Pullback = Callable[[Sequence[Any], Gradients, Collection[int]], Gradients]


def with_histories(
    label: str,
    results: Sequence[Tensor],
    inputs: Sequence[Tensor],
    sources: Sequence[Collection[int]],
    saved: Sequence[Tensor | None],
    pullback: Pullback,
) -> list[Tensor]:
    """Attach results that were computed outside autograd to the inputs that they depend on.

    `sources` has the positions of those inputs for each result. All of them need a gradient.
    """
    if len(attaching := [i for i, positions in enumerate(sources) if positions]) == 1:
        (i,), outputs = attaching, [*results]
        given = [x if position in sources[i] else None for position, x in enumerate(inputs)]
        outputs[i] = named(_LoneResult, label).apply(pullback, i, results, saved, *given)
        return outputs
    users = defaultdict(list)
    for i, positions in enumerate(sources):
        for position in positions:
            users[position].append(i)
    groups = defaultdict(list)
    for position in sorted(users):
        groups[*users[position]].append(position)
    backward, gates = _Backward(pullback, len(results)), defaultdict(list)
    for indices, positions in groups.items():
        given = [inputs[position] for position in positions]
        token = named(_Gate, label).apply(backward, positions, results[indices[0]].device, *given)
        for i in indices:
            gates[i].append((token, positions))

    def attached(i: int) -> Tensor:
        tokens, positions = zip(*gates[i], strict=True)
        return named(_Result, label).apply(backward, i, positions, [results[i]], saved, *tokens)

    return [attached(i) if i in gates else y for i, y in enumerate(results)]


@dataclass
class _Pass:
    """What one backward pass has brought so far, and what it has yet to take."""

    saved: Sequence[Any] = ()
    cotangents: dict[int, Tensor] = field(default_factory=dict)
    asked: set[int] = field(default_factory=set)
    gradients: dict[int, Tensor] = field(default_factory=dict)


class _Backward:
    """What the nodes of one call share. It holds no tensor between passes."""

    def __init__(self, pullback: Pullback, count: int) -> None:
        self._pullback, self._count = pullback, count
        self._passes: dict[int, _Pass] = defaultdict(_Pass)

    def note(self, i: int, cotangent: Tensor, saved: Sequence[Any], asked: list[int]) -> None:
        running = self._passes[internals.backward_pass()]
        running.saved, running.cotangents[i] = saved, cotangent
        running.asked.update(asked)

    def take(self, positions: list[int]) -> Gradients:
        running = self._passes.pop(internals.backward_pass(), None) or _Pass()
        gradients = running.gradients
        if running.cotangents:
            cotangents = [*map(running.cotangents.get, range(self._count))]
            found = self._pullback(running.saved, cotangents, running.asked)
            for position in running.asked:
                if (g := found[position]) is not None:
                    gradients[position] = gradients[position] + g if position in gradients else g
        taken = [gradients.pop(position, None) for position in positions]
        if gradients:
            self._passes[internals.backward_pass()] = _Pass(gradients=gradients)
        return taken


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backward: _Backward, positions: list[int], device: torch.device, *_inputs: Tensor
    ) -> Tensor:
        ctx.shared, ctx.positions = backward, positions
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=device)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.shared.take(ctx.positions)


class _Result(torch.autograd.Function):
    """The result comes in a list, since torch would make a view of an input that is returned."""

    @staticmethod
    def forward(
        ctx: Any, backward: _Backward, i: int, positions: Sequence[list[int]], result: list[Tensor],
        saved: Sequence[Tensor | None], *_tokens: Tensor,
    ) -> Tensor:  # fmt: skip
        ctx.shared, ctx.index, ctx.positions = backward, i, positions
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        return result[0]

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[None, ...]:
        asked = [
            position
            for (gate, _), positions in zip(ctx.next_functions, ctx.positions, strict=True)
            for (node, _), position in zip(gate.next_functions, positions, strict=True)
            if internals.engine_wants(node)
        ]
        if cotangent is not None and asked:
            ctx.shared.note(ctx.index, cotangent, ctx.saved_tensors, asked)
        return (None,) * len(ctx.needs_input_grad)


class _LoneResult(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, pullback: Pullback, i: int, results: Sequence[Tensor],
        saved: Sequence[Tensor | None], *inputs: Tensor | None,
    ) -> Tensor:  # fmt: skip
        ctx.pullback, ctx.index, ctx.count = pullback, i, len(results)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        return results[i]

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
        asked = [*itertools.compress(itertools.count(), ctx.needs_input_grad[4:])]
        if len(asked) > 1:
            edges = zip(asked, ctx.next_functions, strict=True)
            asked = [position for position, (node, _) in edges if internals.engine_wants(node)]
        if cotangent is None or not asked:
            return (None,) * len(ctx.needs_input_grad)
        cotangents = [cotangent if i == ctx.index else None for i in range(ctx.count)]
        found = ctx.pullback(ctx.saved_tensors, cotangents, asked)
        return None, None, None, None, *[g if i in asked else None for i, g in enumerate(found)]
