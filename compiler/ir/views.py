"""ATen's many views, spelled as a few."""

import itertools
from typing import Any

from loopgrad.compiler.ir import primitives as p
from loopgrad.compiler.ir.aten import Aten
from loopgrad.compiler.ir.graphs import Op, Value

_RESHAPES = ("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias", "expand")
_SPLITS = ("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")

# An op with its arguments after the tensor, or None for a view that changes nothing.
View = tuple[Op, tuple[Any, ...]] | None


def views_of(op: Aten, args: tuple[Any, ...], outs: tuple[Value, ...]) -> list[View]:
    """One for each result."""
    (x, *rest), name, named = args, op.name, op.bind(args)
    out, rank = outs[0] if outs else x, max(1, len(x.shape))
    dim = named["dim"] % rank if type(named.get("dim")) is int else 0
    if name == "unbind":
        return [(p.SELECT, (dim, i)) for i in range(len(outs))]
    if name in _SPLITS:
        lengths = [y.shape[dim] for y in outs]
        starts = itertools.accumulate(lengths, initial=0)
        return [(p.NARROW, (dim, i, n, 1)) for i, n in zip(starts, lengths, strict=False)]
    if name == "select":
        index = named["index"]
        return [(p.SELECT, (dim, index if type(index) is Value else index % x.shape[dim]))]
    if name == "slice":
        span = range(x.shape[dim])[named["start"] : named["end"] : named["step"]]
        extent = span.start if span else 0, len(span), span.step if len(span) > 1 else 1
        return [None if out.shape == x.shape else (p.NARROW, (dim, *extent))]
    if name in _RESHAPES and out.meta.dtype == x.meta.dtype and out.size == x.size:
        return [None if out.shape == x.shape else (p.RESHAPE, (out.shape,))]
    if name in ("t", "transpose", "permute"):
        order = [d % rank for d in named.get("dims", range(len(x.shape)))]
        if name != "permute" and order:
            a, b = named.get("dim0", 0), named.get("dim1", -1)
            order[a], order[b] = order[b], order[a]
        return [None if order == sorted(order) else (p.PERMUTE, (tuple(order),))]
    return [({"detach": p.DETACH, "as_strided": p.STRIDED}.get(name, op), tuple(rest))]
