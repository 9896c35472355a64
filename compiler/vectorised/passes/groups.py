"""Find the masks that share cells out among a loop's iterations, as `labels == c` does.

Each cell then belongs to one iteration at most, so a write under the mask is made once for each
cell, with that iteration's values. That is a group-by, which costs what one iteration does.
"""

from collections.abc import Collection, Mapping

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

    def labelling(label: Value, dtypes: set[torch.dtype]) -> Axis | None:
        """The loop in which a number never repeats, even once it is cast to these dtypes."""
        x, dtypes = makers[label], dtypes | {label.meta.dtype}
        if isinstance(x, ir.Apply) and x.call.op.name == "_to_copy":
            return labelling(x.operands[0], dtypes)
        if isinstance(x, ir.Counted) and x.formula.values:
            (number, *_), formula = x.formula.values, x.formula
            return labelling(number, dtypes) if formula.key() == Formula.of(number).key() else None
        if isinstance(x, ir.Counted):
            return _stepping(x.formula) if all(_fits(x.formula, y) for y in dtypes) else None
        if not (isinstance(x, ir.Read) and (vector := source(x))) or vector not in distinct:
            return None
        if x.place.shape != vector.shape:
            return None
        (index,), is_cast = x.place.index, not dtypes <= {vector.meta.dtype, torch.int64}
        loop = _stepping(index)
        is_fixed = all(loop not in loops[y] for y in (vector, *index.values))
        return loop if loop and is_fixed and index.strides[loop] > 0 and not is_cast else None

    found: dict[Value, Axis] = {}
    for x in program.statements:
        if isinstance(x, ir.Read) and x.place.is_reshape and (mask := source(x)) in found:
            found[x.out] = found[mask]
        elif isinstance(x, ir.Apply) and x.call.op.name in ir.CONJUNCTIONS:
            found.update((x.call.outs[0], found[y]) for y in x.operands if y in found)
        elif isinstance(x, ir.Apply) and x.call.op.name == "eq" and len(x.operands) == 2:
            for keys, label in (x.operands, x.operands[::-1]):
                loop = labelling(label, {keys.meta.dtype}) if label.size == 1 else None
                if loop in x.loops and loop not in loops[keys] and loop.size >= _FEWEST_GROUPS:
                    found[x.call.outs[0]] = loop
    return found


def _stepping(formula: Formula) -> Axis | None:
    """The one axis that a formula has, if it takes equal steps along that."""
    return formula.axes[0] if len(formula.axes) == 1 and not formula.tables else None


def _fits(formula: Formula, dtype: torch.dtype) -> bool:
    """Whether a formula's numbers stay apart in a dtype."""
    low, high = formula.span()
    if dtype in (torch.float32, torch.float64):
        return max(-low, high) < _EXACT
    is_integer = not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)
    return is_integer and high - low <= torch.iinfo(dtype).max
