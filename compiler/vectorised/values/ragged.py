"""Reduce a slice whose length changes. It is padded, and the padding must not count."""

import math
import operator
from typing import Any

import torch

from loopgrad.compiler.recorded.aten import Aten, of
from loopgrad.compiler.recorded.ir import Call, Value
from loopgrad.compiler.trees import leaves
from loopgrad.compiler.vectorised.ir.formulas import Axis
from loopgrad.compiler.vectorised.values import symbols as s
from loopgrad.compiler.vectorised.values import tensors
from loopgrad.compiler.vectorised.values.arithmetic import compute, product
from loopgrad.compiler.vectorised.values.builder import Builder
from loopgrad.compiler.vectorised.values.tensors import Traced

PADDINGS = {
    **dict.fromkeys(("sum", "mean"), 0.0),
    **dict.fromkeys(("max", "amax", "argmax", "logsumexp"), -math.inf),
    **dict.fromkeys(("min", "amin", "argmin"), math.inf),
}


def reduce(
    b: Builder, op: Aten, args: tuple[Any, ...], outs: tuple[Any, ...]
) -> tuple[tuple[Value, ...], list[Axis]]:
    """The op's results, and their axes."""
    x, named = args[0], op.bind(args)
    dim = named.get("dim")
    is_flat_index = op.name.startswith("arg") and dim is None and len(x.shape) > 1
    if op.name not in PADDINGS or not x.dtype.is_floating_point or is_flat_index:
        lengths = [n for part in leaves(args, Traced) for n in part.lengths]
        b.needs_unrolled(s.axes_of(lengths), f"`{op.name}` gets a slice whose length changes")
    dims = [d % len(x.shape) for d in ([dim] if type(dim) is int else dim or range(len(x.shape)))]
    values, lengths = tensors.read(b, x), [x.lengths[d] for d in dims]
    if (real := tensors.real_positions(b, x.place.axes, dims)) is not None:
        values = b.op("where", real, values, PADDINGS[op.name])
    keeps = named.get("keepdim", False)
    axes = [
        Axis(1) if d in dims else a for d, a in enumerate(x.place.axes) if keeps or d not in dims
    ]
    if op.name == "mean":
        call = Call(of(torch.ops.aten.sum.dim_IntList, 3), (values, tuple(dims), keeps), outs)
        terms = product(b, lengths)
        (total,) = b.apply(call).call.outs
        return (b.op("div", total, s.value_of(b, terms), dtype=total.meta.dtype),), axes
    for length in lengths if op.name != "sum" else ():
        s.require(b, compute(b, operator.gt, length, 0))
    return b.apply(Call(op, (values, *args[1:]), outs)).call.outs, axes
