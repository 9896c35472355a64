"""Turn `total = total + x` into an addition to a buffer, which iterations may make in any order."""

import dataclasses
from typing import Any

import numpy as np
import torch

from loopgrad.compiler.ir.graphs import Value
from loopgrad.compiler.vectorised.ir import statements as ir
from loopgrad.compiler.vectorised.ir.formulas import Formula
from loopgrad.compiler.vectorised.ir.statements import Program, Statement
from loopgrad.compiler.vectorised.passes import flow

_ZERO = 0  # in place of a value


def with_sums(program: Program) -> Program:
    """From the inside out, since an inner loop's sum may start from an outer loop's."""
    while True:
        before = program.statements
        program = _from_zero(_as_additions(program))
        if program.statements == before:
            return program


def _as_additions(program: Program) -> Program:
    makers = flow.makers(program.statements)
    reads = {
        (x.place.key, x.version, x.loops): x for x in makers.values() if isinstance(x, ir.Read)
    }
    found: dict[Statement, tuple[Any, list[Statement]]] = {}
    for x in program.statements:
        if isinstance(x, ir.Write) and x.kind == "set" and x.value.meta.dtype is not torch.bool:
            read = reads.get((x.place.key, x.version, x.loops))
            old = read.out if read else _carried_into(makers, x)
            if old is not None and (new := _Difference(makers, x, old).statements()):
                found[x] = read, new
    while True:
        result = flow.rewritten(program, {x: new for x, (_, new) in found.items()})
        # Where the old value is used anyway, floats keep their order of addition.
        kept = {*result.statements}
        futile = [x for x, (read, _) in found.items() if read in kept and flow.is_float(read.out)]
        if not futile:
            return result
        found = {x: change for x, change in found.items() if x not in futile}


def _carried_into(makers: dict[Any, Statement], write: ir.Write) -> Value | None:
    """What a first write replaces, if that is the copy of a variable that a loop carries."""
    made = makers[write.place.buffer]
    if write.version or not write.place.is_whole or write.loops != made.loops or not made.uses:
        return None
    source = makers[made.uses[0]]
    return source.out if isinstance(source, ir.Read) and source.place.buffer.is_pythons else None


class _Difference:
    """Of what a write stores and what its place held."""

    def __init__(self, makers: dict[Any, Statement], write: ir.Write, old: Value) -> None:
        self._makers, self._write, self._old = makers, write, old
        self._added: list[Statement] = []
        self._found: dict[Value, Any] = {old: _ZERO}

    def statements(self) -> list[Statement]:
        """Those that add it, or none if it is no sum."""
        term = self._of(self._write.value)
        if not isinstance(term, Value):
            return []
        return [*self._added, dataclasses.replace(self._write, value=term, kind="add")]

    def _of(self, x: Any) -> Any:
        if not isinstance(x, Value):
            return None
        if x not in self._found:
            self._found[x] = self._find(x)
        return self._found[x]

    def _find(self, x: Value) -> Any:
        maker = self._makers[x]
        is_alike = x.shape == self._old.shape and x.meta.dtype == self._old.meta.dtype
        if maker.loops != self._write.loops or not is_alike:
            return None
        if isinstance(maker, ir.Counted) and maker.formula.strides.get(self._old) == 1:
            rest = maker.formula - Formula.of(self._old)
            self._added.append(dataclasses.replace(maker, out=Value(x.meta), formula=rest))
            return self._added[-1].gives[0]
        if not isinstance(maker, ir.Apply):
            return None
        name, args = maker.call.op.name, maker.call.args
        if name == "clone":
            return self._of(args[0])
        if name == "where" and None not in (sides := [*map(self._of, args[1:])]):
            return self._op(maker, "where", args[0], *sides)
        if name not in ("add", "sub") or len(args) != 2:
            return None
        if (left := self._of(args[0])) is not None:
            return self._op(maker, name, left, args[1])
        right = self._of(args[1]) if name == "add" else None
        return None if right is None else self._op(maker, name, right, args[0])

    def _op(self, like: ir.Apply, name: str, *args: Any) -> Value:
        dtype = self._old.meta.dtype
        if name == "add" and args[0] is _ZERO:
            name, args = "_to_copy", args[1:]
        if not any(isinstance(x, Value) for x in args):
            number = ir.Known(ir.value(dtype), (), np.array(args[-1]), loops=like.loops)
            self._added.append(number)
            args = *args[:-1], number.out
        if name == "_to_copy" and args[0].meta == ir.value(dtype, args[0].shape).meta:
            return args[0]
        call = ir.pointwise(name, args, dtype)
        self._added.append(dataclasses.replace(like, call=call, fault=None))
        return call.outs[0]


def _from_zero(program: Program) -> Program:
    """A local buffer that is only added to starts at zero, and its reads add what it held."""
    firsts = {x.out: x.value for x in program.statements if isinstance(x, ir.Make) and x.loops}
    writes = [x for x in program.statements if isinstance(x, ir.Write)]
    reads = [x for x in program.statements if isinstance(x, ir.Read)]
    unfit = {x.place.buffer for x in writes if x.kind != "add"}
    unfit |= {
        x.place.buffer for x in reads if not x.place.is_whole or x.loops != x.place.buffer.loops
    }
    chosen = {b for x in writes if firsts.get(b := x.place.buffer) is not None} - unfit
    statements: list[Statement] = []
    for x in program.statements:
        if isinstance(x, ir.Make) and x.out in chosen:
            statements.append(dataclasses.replace(x, value=None))
        elif isinstance(x, ir.Read) and x.place.buffer in chosen:
            rest = dataclasses.replace(x, out=ir.value(x.out.meta.dtype, x.out.shape))
            call = ir.pointwise("add", (firsts[x.place.buffer], rest.out), x.out.meta.dtype)
            call.outs = (x.out,)
            statements += rest, ir.Apply(call, loops=x.loops, site=x.site)
        else:
            statements.append(x)
    return dataclasses.replace(program, statements=statements)
