"""Find the masks that share cells out among a loop's iterations, as `labels == c` does.

Each cell then belongs to one iteration at most, so a write under the mask is made once for each
cell, with that iteration's values. That is a group-by, which costs what one iteration does.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from loopgrad.compiler.ir.graphs import Value
from loopgrad.compiler.vectorised.ir import statements as ir
from loopgrad.compiler.vectorised.ir.formulas import Axis, Formula
from loopgrad.compiler.vectorised.ir.statements import Name, Program, Statement
from loopgrad.compiler.vectorised.passes import flow

_FEWEST_GROUPS = 8
_EXACT = 1 << 24  # Whole numbers below this stay distinct in float32.


def groups_in(
    program: Program, loops: Mapping[Name, set[Axis]], distinct: Collection[Value]
) -> dict[Value, Axis]:
    """The loop of each such mask. `loops` says along which ones each value changes.

    The `distinct` vectors repeat no entry, unless in their padding. There the first iteration that
    claims a cell is the real one.
    """
    makers, written = flow.makers(program.statements), flow.written(program.statements)

    def source(read: Statement) -> Value | None:
        """What a buffer holds throughout, if this reads one."""
        is_fixed = isinstance(read, ir.Read) and read.place.buffer not in written
        return makers[read.place.buffer].value if is_fixed else None  # type: ignore[attr-defined]

    def labelling(label: Value, dtype: torch.dtype) -> Axis | None:
        """The loop in which a number never repeats, even when it is compared as `dtype`."""
        x = makers[label]
        if isinstance(x, ir.Counted):
            term = _lone_term(x.formula)
            if isinstance(term, Value):
                return labelling(term, dtype) if x.formula.key() == Formula.of(term).key() else None
            return (
                term
                if term and _fit(x.formula, dtype) and _fit(x.formula, label.meta.dtype)
                else None
            )
        vector = source(x)
        if isinstance(x, ir.Read) and vector in distinct and vector.meta.dtype == dtype:
            term = _lone_term(x.place.index[0]) if x.place.shape == vector.shape else None
            is_forward = isinstance(term, Axis) and x.place.index[0].strides[term] > 0
            return term if is_forward and term not in loops[vector] else None  # type: ignore[return-value]
        return None

    found: dict[Value, Axis] = {}
    for x in program.statements:
        if isinstance(x, ir.Read) and x.place.is_reshape and (mask := source(x)) in found:
            found[x.out] = found[mask]
        elif isinstance(x, ir.Apply) and x.call.op.name == "eq" and len(x.operands) == 2:
            for keys, label in (x.operands, x.operands[::-1]):
                loop = labelling(label, keys.meta.dtype) if label.size == 1 else None
                if loop in x.loops and loop not in loops[keys] and loop.size >= _FEWEST_GROUPS:
                    found[x.call.outs[0]] = loop
    return found


def _lone_term(formula: Formula) -> Any:
    return next(iter(formula.strides)) if len(formula.strides) == 1 and not formula.tables else None


def _fit(formula: Formula, dtype: torch.dtype) -> bool:
    """Whether a formula's numbers stay apart in a dtype."""
    low, high = formula.span()
    if dtype in (torch.float32, torch.float64):
        return max(-low, high) < _EXACT
    is_integer = not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)
    return is_integer and high - low <= torch.iinfo(dtype).max
