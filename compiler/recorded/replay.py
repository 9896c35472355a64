"""Run a graph in torch, with autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from loopgrad.compiler.errors import Missed
from loopgrad.compiler.ir.aten import flat_results
from loopgrad.compiler.ir.graphs import Graph, Op, Value, operands, substitute
from loopgrad.compiler.ir.primitives import Custom, Loop
from loopgrad.interop.torch_internals import has_legacy_batch

# It is also told which of the loop's results are used.
RunLoop = Callable[[Loop, Sequence[Tensor], tuple[bool, ...]], Sequence[Tensor]]


def _iterate(loop: Loop, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[list[Tensor]]]:
    """A loop's last carries, and the rows of each of its stacks. Any padding comes first."""
    replay, first = Replay(loop.body), loop.constants + loop.carries
    carries, rows = [*tensors[loop.constants : first]], []
    pairs = zip(tensors[first:], loop.body.inputs[first:], strict=True)
    columns = [x.tolist() if value.meta.is_number else x.unbind() for x, value in pairs]
    order = slice(None, None, -1 if loop.reverse else 1)
    for i in range(loop.length)[order]:
        if not loop.is_padded or columns[-1][i]:
            outputs = replay([*tensors[: loop.constants], *carries, *[x[i] for x in columns]])
            carries = outputs[: loop.carries]
            rows.append(outputs[loop.carries :])
    rows = [[x.detach() for x in rows[0]]] * (loop.length - len(rows)) + rows
    return carries, [list(column) for column in zip(*rows[order], strict=True)]


def loop_in_torch(loop: Loop, tensors: Sequence[Tensor], _used: object = ()) -> list[Tensor]:
    """Torch raises where a check fails, so the last result is always true."""
    carries, columns = _iterate(loop, tensors)
    return [*carries, *(_Stack.apply(*rows) for rows in columns), torch.tensor(True, device="cpu")]


class _Stack(torch.autograd.Function):
    """A row that the loss has not used gets no gradient, as zero times an infinite slope is NaN."""

    @staticmethod
    def forward(ctx: Any, *rows: Tensor) -> Tensor:
        return torch.stack(rows)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        if g.requires_grad or has_legacy_batch([g]):
            return g.unbind()
        used = g.unsqueeze(-1).flatten(1).any(1).tolist()
        return tuple(row if is_used else None for row, is_used in zip(g, used, strict=True))


class Replay:
    """It lets go of each tensor after its last use."""

    def __init__(self, graph: Graph, run_loop: RunLoop = loop_in_torch) -> None:
        self._graph, self._run_loop = graph, run_loop
        last = {x: i for i, call in enumerate(graph.calls) for x in operands(call.args)}
        self._done: list[list[Value]] = [[] for _ in graph.calls]
        self._used = {*last, *graph.outputs}
        numbered = (x for x in graph.calls if any(y.meta.is_number for y in operands(x.args)))
        self._with_numbers = {x for x in numbered if x.op.numbers}
        for value in last.keys() - {*graph.outputs}:
            self._done[last[value]].append(value)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        graph, may_record = self._graph, torch.is_grad_enabled()
        known: dict[Any, Any] = dict(zip(graph.inputs, inputs, strict=True)) | graph.constants
        with torch.set_grad_enabled(is_recording := may_record):
            for call, done in zip(graph.calls, self._done, strict=True):
                if is_recording != (call.grad and may_record):
                    torch.set_grad_enabled(is_recording := not is_recording)
                op, args = call.op, substitute(call.args, known.__getitem__)
                if call in self._with_numbers:
                    args = tuple(map(_as_declared, call.args, args))
                if isinstance(op, Loop):
                    result: Any = self._run_loop(
                        op, args, tuple(y in self._used for y in call.outs)
                    )
                else:
                    result = _in_torch(op, args)
                known.update(zip(call.outs, flat_results(result), strict=False))
                for value in done:
                    del known[value]
        return [None if value is None else known[value] for value in graph.outputs]


def _as_declared(declared: Any, given: Any) -> Any:
    is_number = type(declared) is Value and declared.meta.is_number
    return given.item() if is_number and isinstance(given, Tensor) else given


def _in_torch(op: Op, args: tuple[Any, ...]) -> Any:
    try:
        return _Custom.apply(op, *args) if isinstance(op, Custom) else op.run(*args)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, IndexError, ValueError) as error:
        raise Missed from error  # The plain function will raise it, at its own line.


class _Custom(torch.autograd.Function):
    """The recorded forward, since the user's own would read its objects as they are now."""

    @staticmethod
    def forward(ctx: Any, op: Custom, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.op, outputs = op, Replay(op.forward)(tensors)
        pairs = zip(outputs, op.differentiable, strict=False)
        ctx.mark_non_differentiable(*[y for y, has_gradient in pairs if not has_gradient])
        ctx.save_for_backward(*outputs[len(outputs) - len(op.context.values) :])
        return tuple(outputs[: len(op.differentiable)])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        op, gradients = ctx.op, [None] * len(ctx.op.forward.inputs)
        found = op.context.backward(ctx.saved_tensors, cotangents)
        for i, g in zip(op.positions, found, strict=False):
            if g is not None:
                gradients[i] = g if gradients[i] is None else gradients[i] + g
        return None, *gradients
