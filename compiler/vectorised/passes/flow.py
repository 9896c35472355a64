"""What depends on what."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from loopgrad.compiler.vectorised.ir import statements as ir
from loopgrad.compiler.vectorised.ir.statements import Name, Program, Statement

Filter = Callable[[Statement], bool]


def _closure(
    statements: Sequence[Statement], names: Iterable[Name], passes: Filter, is_forward: bool
) -> set[Name]:
    following = defaultdict(list)
    for x in filter(passes, statements):
        for name in x.uses if is_forward else x.gives:
            following[name].append(x)
    found = {*names}
    pending = [*found]
    for name in pending:
        for x in following[name]:
            pending += (new := {*(x.gives if is_forward else x.uses)} - found)
            found |= new
    return found


def upstream(
    statements: Sequence[Statement], names: Iterable[Name], passes: Filter = lambda _: True
) -> set[Name]:
    """These names, and all that they are made from by the statements that pass."""
    return _closure(statements, names, passes, is_forward=False)


def downstream(
    statements: Sequence[Statement], names: Iterable[Name], passes: Filter = lambda _: True
) -> set[Name]:
    return _closure(statements, names, passes, is_forward=True)


def pruned(program: Program) -> Program:
    needed = upstream(program.statements, [*program.outputs, *(x.value for x in program.checks)])
    kept = [x for x in program.statements if not needed.isdisjoint(x.gives)]
    return Program(kept, program.outputs, program.checks)


def rewritten(program: Program, new: Mapping[Statement, Sequence[Statement]]) -> Program:
    """With some statements replaced, and without what is then needed no more."""
    statements = [y for x in program.statements for y in new.get(x, [x])]
    return pruned(Program(statements, program.outputs, program.checks))


def makers(statements: Iterable[Statement]) -> dict[Any, Statement]:
    """The statement that makes each value and each buffer."""
    return {name: x for x in statements if not isinstance(x, ir.Write) for name in x.gives}


def written(statements: Iterable[Statement]) -> set[Name]:
    return {x.place.buffer for x in statements if isinstance(x, ir.Write)}


def is_float(name: Name) -> bool:
    return ir.dtype_of(name).is_floating_point


def has_slope(x: Statement) -> bool:
    is_detach = isinstance(x, ir.Apply) and x.call.op.name == "detach"
    return any(map(is_float, x.gives)) and not is_detach


def with_gradients(statements: Sequence[Statement], positions: Iterable[int]) -> set[Name]:
    """All that the inputs at these positions could pass a gradient to."""
    wanted = {*positions}
    given = (x.out for x in statements if isinstance(x, ir.Given) and x.position in wanted)
    return {*filter(is_float, downstream(statements, given, has_slope))}


def partly_used(statements: Sequence[Statement], outputs: Iterable[Name]) -> set[Name]:
    """What some iterations compute here, but Python would not compute or would not use."""
    masked: list[Name] = [
        x.value for x in statements if isinstance(x, ir.Write) and x.mask is not None
    ]
    applied = [x for x in statements if isinstance(x, ir.Apply)]
    masked += [y for x in applied if x.skips for y in x.uses]
    masked += [y for x in applied if x.is_masked for y in x.gives]
    writes = (x for x in statements if isinstance(x, ir.Write) and x.place.buffer.is_pythons)
    dropping = {x for x in writes if x.kind == "set" and _drops_some(x, statements)}
    used = upstream(statements, outputs, lambda x: has_slope(x) and x not in dropping)
    dropped = upstream(statements, [x.value for x in dropping], _may_be_skipped) - used
    return upstream(statements, masked, _may_be_skipped) | dropped


def _drops_some(write: ir.Write, statements: Sequence[Statement]) -> bool:
    """Whether a list has items that are never read, or a variable has values that are not."""
    buffer = write.place.buffer
    reads = [x for x in statements if isinstance(x, ir.Read) and x.place.buffer is buffer]
    if write.version != 0:
        return not any(math.prod(x.place.shape) <= x.out.size for x in reads)
    is_carried = write.value in downstream(statements, [buffer], has_slope)
    return not (is_carried and any(x.version for x in reads))


def _may_be_skipped(x: Statement) -> bool:
    """Eager backward visits all that was written to a tensor, if it visits any."""
    is_shared = isinstance(x, ir.Write) and not (x.place.buffer.loops or x.place.buffer.is_pythons)
    return has_slope(x) and not is_shared
