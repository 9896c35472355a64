"""Combine and reduce slices whose lengths change, so that their padding does not count."""

import math
import operator
from collections.abc import Container, Sequence
from typing import Any

import torch

from loopgrad.compiler.ir.aten import Aten, of
from loopgrad.compiler.ir.graphs import Call, Value
from loopgrad.compiler.trees import leaves
from loopgrad.compiler.vectorised.ir.formulas import Axis, sizes
from loopgrad.compiler.vectorised.values import symbols as s
from loopgrad.compiler.vectorised.values import tensors, views
from loopgrad.compiler.vectorised.values.arithmetic import compute, product
from loopgrad.compiler.vectorised.values.builder import Builder
from loopgrad.compiler.vectorised.values.tensors import Traced

PADDINGS = {
    **dict.fromkeys(("sum", "mean", "any"), 0.0),
    "all": True,
    **dict.fromkeys(("max", "amax", "argmax", "logsumexp"), -math.inf),
    **dict.fromkeys(("min", "amin", "argmin"), math.inf),
}
_OF_ANY_DTYPE = "sum", "any", "all"  # These also have a result for an empty slice.


def matched(b: Builder, parts: Sequence[Traced]) -> list[Traced]:
    """Views that broadcast. Lengths that meet must be equal, so the least capacity holds all."""
    parts = [*parts]
    for dim in range(-max(len(x.shape) for x in parts), 0):
        having = [i for i, x in enumerate(parts) if len(x.shape) >= -dim and x.shape[dim] > 1]
        axes = [parts[i].place.axes[dim] for i in having]
        length = next((axis.length for axis in axes if axis.length is not None), None)
        if length is None or len({*sizes(axes)}) == 1:
            continue
        tensors.check_unaligned(axes)
        for i in having:
            s.require(b, compute(b, operator.eq, length, parts[i].lengths[dim]))
            axis = Axis(min(sizes(axes)), length=length)
            parts[i] = parts[i].but(place=views.resized(parts[i].place, dim, axis))
    return parts


def length_of(b: Builder, x: Traced, dim: int) -> Traced:
    return tensors.new(b, s.value_of(b, x.lengths[dim], torch.int64), device=x.device)


def axes_left(x: Traced, dims: Container[int], keeps: bool) -> list[Axis]:
    """Those of a reduction over `dims`."""
    pairs = enumerate(x.place.axes)
    return [Axis(1) if dim in dims else axis for dim, axis in pairs if keeps or dim not in dims]


def reduce(
    b: Builder, op: Aten, args: tuple[Any, ...], outs: tuple[Any, ...]
) -> tuple[tuple[Value, ...], list[Axis]]:
    """The op's results, and their axes."""
    x, named = args[0], op.bind(args)
    dim = named.get("dim")
    is_flat_index = op.name.startswith("arg") and dim is None and len(x.shape) > 1
    has_padding = op.name in (PADDINGS if x.dtype.is_floating_point else _OF_ANY_DTYPE)
    if not has_padding or is_flat_index:
        lengths = [n for part in leaves(args, Traced) for n in part.lengths]
        b.needs_unrolled(s.axes_of(lengths), f"`{op.name}` gets a slice whose length changes")
    if op.name in ("argmax", "argmin") or len(outs) > 1:
        tensors.check_unaligned(x.place.axes)
    dims = [d % len(x.shape) for d in ([dim] if type(dim) is int else dim or range(len(x.shape)))]
    values, lengths = tensors.read(b, x), [x.lengths[d] for d in dims]
    if (real := tensors.real_positions(b, x.place.axes, dims)) is not None:
        values = b.op("where", real, values, PADDINGS[op.name] or False)
    keeps = named.get("keepdim", False)
    axes = axes_left(x, dims, keeps)
    if op.name == "mean":
        call = Call(of(torch.ops.aten.sum.dim_IntList, 3), (values, tuple(dims), keeps), outs)
        terms = product(b, lengths)
        (total,) = b.apply(call).call.outs
        return (b.op("div", total, s.value_of(b, terms), dtype=total.meta.dtype),), axes
    for length in lengths if op.name not in _OF_ANY_DTYPE else ():
        s.require(b, compute(b, operator.gt, length, 0))
    return b.apply(Call(op, (values, *args[1:]), outs)).call.outs, axes
