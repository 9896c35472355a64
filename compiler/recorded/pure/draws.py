"""Part each draw from the data that it is used with, so that torch can make it ahead of a loop.

Each spelling takes from the generator just what torch's own kernel takes.
"""

from collections.abc import Callable
from typing import Any

import torch

from loopgrad.compiler.ir import primitives as p
from loopgrad.compiler.ir.aten import Aten, aten, of
from loopgrad.compiler.ir.graphs import Call, Value, operands
from loopgrad.compiler.recorded.pure import bernoulli
from loopgrad.compiler.recorded.pure.memory import Memory
from loopgrad.compiler.recorded.record.log import Log
from loopgrad.interop.specs import dense_strides
from loopgrad.interop.torch_internals import same_generator

_ops = torch.ops.aten


def as_draw(
    op: Aten, args: tuple[Any, ...], result: Value, log: Log, read: Callable[[Value], Value],
    memory: Memory,
) -> Value | None:  # fmt: skip
    """None for a draw that cannot be parted from its data."""
    meta, strides, tensors = result.meta, log.strides[result], operands(args)
    args = tuple(_known(x, log) if isinstance(x, torch.Generator) else x for x in args)
    named = op.bind(args)

    def fill(overload: Any, like: Value, *numbers: Any) -> Value:
        filling = aten(overload, 1 + len(numbers), ("generator",))
        given = *numbers, named["generator"]
        drawing = p.Drawing(filling, given, like.meta, dense_strides(like.shape))
        return memory.emit(p.DRAW, (drawing,), like.meta)

    def apply(overload: Any, *given: Any, like: Value = result) -> Value:
        return memory.emit(of(overload, len(given)), given, like.meta)

    if not tensors:
        return memory.emit(p.DRAW, (p.Drawing(op, args, meta, None),), meta)
    if tensors == [args[0]] and (op.writes == (0,) or op.name.endswith("_like")):
        drawing = p.Drawing(op, args[1:], args[0].meta, log.strides[args[0]])
        return memory.emit(p.DRAW, (drawing,), meta)
    if op.writes or strides != dense_strides(meta.shape):
        return None
    if op.name == "normal":
        mean, std = (read(x) if type(x) is Value else x for x in (named["mean"], named["std"]))
        if type(std) is Value:
            is_valid = Value(std.meta._replace(dtype=torch.bool))
            _require(memory, apply(_ops.ge.Scalar, std, 0, like=is_valid))
            noise = apply(_ops.mul.Tensor, fill(_ops.normal_.default, result, 0, 1), std)
        else:
            noise = fill(_ops.normal_.default, result, 0, std)
        return _without_slope(memory, apply(_ops.add.Tensor, noise, mean))
    x = args[0]
    flags = Value(x.meta._replace(dtype=torch.bool))
    if op.name == "bernoulli" and "p" not in named:
        if (layout := bernoulli.layout_for(x.meta, is_dense=log.strides[x] == strides)) is None:
            return None
        x, kind = read(x), bernoulli.noise_for(x.meta)
        _require(memory, apply(_ops.eq.Tensor, apply(_ops.clamp.default, x, 0, 1), x, like=flags))
        drawing = p.Drawing(layout.draw, (named["generator"], x.meta), kind, None)
        noise = memory.emit(p.DRAW, (drawing,), kind)
        if layout.is_closed_above:
            is_one = apply(_ops.eq.Scalar, noise, 0, like=flags)
            noise = apply(_ops.masked_fill.Scalar, noise, is_one, 1, like=noise)
        below = _ops.le.Tensor if layout.is_closed_above else _ops.lt.Tensor
        return memory.emit(p.ASSIGN, (apply(below, noise, x, like=flags), meta), meta)
    if op.name == "multinomial" and named["num_samples"] == 1:
        if log.strides[x] != dense_strides(x.shape):
            return None
        x = read(x)
        total = apply(_ops.sum.dim_IntList, x, (-1,), True, like=Value(x.meta.shaped(meta.shape)))
        _require(memory, apply(_ops.ge.Scalar, x, 0, like=flags))
        _require(
            memory, apply(_ops.ge.Scalar, apply(_ops.div.Tensor, x, total, like=x), 0, like=flags)
        )
        scores = apply(_ops.div.Tensor, x, fill(_ops.exponential_.default, x, 1), like=x)
        return apply(_ops.argmax.default, scores, -1, True)
    return None


def as_dropout(
    op: Aten, call: Call, x: Value, log: Log, memory: Memory, grad: bool
) -> tuple[Value, Value]:
    """The result and the mask of the fused dropout that a GPU runs."""
    (source, rate, _), (out, mask) = call.args, call.outs
    drawing = p.Drawing(op, call.args[1:], source.meta, log.strides[source])
    mask = memory.emit(p.DRAW, (drawing,), mask.meta)
    kept = memory.emit(
        of(_ops.mul.Tensor, 2), (x if grad else _without_slope(memory, x), mask), out.meta
    )
    return memory.emit(
        of(_ops.mul.Tensor, 2), (kept, 1 / (1 - rate) if rate < 1 else 0.0), out.meta
    ), mask


def _known(generator: torch.Generator, log: Log) -> torch.Generator:
    """Each dispatch wraps a generator in a new object."""
    return next(known for known in log.generators if same_generator(known, generator))


def _require(memory: Memory, flags: Value) -> None:
    memory.emit(p.REQUIRE, (flags,), flags.meta)
    memory.graph.calls[-1].outs = ()


def _without_slope(memory: Memory, value: Value) -> Value:
    return memory.emit(p.DETACH, (value,), value.meta)
