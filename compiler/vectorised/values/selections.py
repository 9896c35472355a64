"""What a mask selects: its positions, packed into an index whose length comes from data."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from loopgrad.compiler.vectorised.ir.formulas import Axis
from loopgrad.compiler.vectorised.ir.statements import Unfit
from loopgrad.compiler.vectorised.values import dispatch, tensors
from loopgrad.compiler.vectorised.values import symbols as s
from loopgrad.compiler.vectorised.values.arithmetic import capacity_for, compute
from loopgrad.compiler.vectorised.values.builder import Builder
from loopgrad.compiler.vectorised.values.tensors import Traced


def is_mask(x: Any) -> bool:
    return isinstance(x, Traced) and x.dtype is torch.bool


def _run(b: Builder, fn: Callable[..., Any], *args: Traced) -> Any:
    return dispatch.run(b, fn, [x.but(kind=Tensor) for x in args], {}, args[0].device)


def positions(b: Builder, mask: Traced) -> Traced:
    """Where the flattened mask is true."""
    if not mask.shape or mask.is_loose or any(a.length is not None for a in mask.place.axes[1:]):
        raise Unfit("a mask has no dimensions, or rows whose length changes")
    values = tensors.read(b, mask)

    def packed() -> Traced:
        whole = tensors.padded(b, mask, False)
        ranks = _run(b, lambda x: x.flatten().cumsum(0, dtype=torch.int32), whole)
        length = tensors.number(b, _run(b, lambda x: x[-1].long(), ranks))
        capacity = capacity_for(b, length, (b.path, b.site, mask.shape), values.size)

        def search(x: Tensor) -> Tensor:
            wanted = torch.arange(1, capacity + 1, dtype=x.dtype, device=x.device)
            return torch.searchsorted(x, wanted).clamp(max=len(x) - 1)

        return tensors.with_lengths(b, _run(b, search, ranks), [Axis(capacity, length=length)])

    # One mask gives one capacity, so that what it selects on two lines has the same shape.
    found = b.once((positions, values, *map(id, b.mask)), lambda: (packed(), b.mask))[0]
    return tensors.with_lengths(b, found, found.place.axes)


def coordinates(b: Builder, mask: Traced) -> tuple[Traced, ...]:
    """The positions, with an index for each dimension."""
    flat, found = positions(b, mask), []
    for size in mask.shape[:0:-1]:
        column, flat = _run(b, lambda x, n=size: (x % n, x // n), flat)
        found.append(column)
    return flat, *found[::-1]


def as_indices(b: Builder, x: Traced, rest: tuple[Any, ...]) -> tuple[Any, ...]:
    """An index for `x`, in which each mask has given way to its coordinates."""
    parts: list[Any] = []
    for part in rest:
        if not is_mask(part):
            parts.append(part)
            continue
        if x.shape[len(parts) : len(parts) + len(part.shape)] != part.shape:
            raise Unfit("a mask has another shape than its tensor")
        for mine, its in zip(x.lengths[len(parts) :], part.lengths, strict=False):
            s.require(b, mine is its or compute(b, operator.eq, mine, its))
        parts += coordinates(b, part)
    return tuple(parts)
