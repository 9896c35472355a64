"""Iterations that compete for a cell, as the points of a z-buffer do."""

import dataclasses
import math
from typing import Any

import torch

from loopgrad.compiler.ir.graphs import Value
from loopgrad.compiler.vectorised.ir import statements as ir
from loopgrad.compiler.vectorised.ir.formulas import Formula
from loopgrad.compiler.vectorised.ir.statements import Program, Statement
from loopgrad.compiler.vectorised.passes import flow
from loopgrad.compiler.vectorised.passes.winners import LATEST, Additions, filled, times_of

# For each comparison of a new value with an old one: the extreme that wins, and if the first does.
_RULES = {"lt": ("min", True), "le": ("min", False), "gt": ("max", True), "ge": ("max", False)}
_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}
_NEGATED = {"lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}


def with_contests(program: Program) -> Program:
    """Settle `if z < depth[v, u]: depth[v, u] = z` with a scatter-min, where it would be a scan.

    Whatever else that branch writes at the same place, a later winner overwrites it.
    """
    for write in [x for x in program.statements if isinstance(x, ir.Write) and x.mask is not None]:
        if write in program.statements and len(write.loops) > len(write.place.buffer.loops):
            program = _contest(program, write) or program
    return program


def _contest(program: Program, write: ir.Write) -> Program | None:
    statements, place, z = program.statements, write.place, write.value
    loops = write.loops[len(place.buffer.loops) :]
    inside = [x for x in statements if isinstance(x, ir.Read | ir.Write) and loops[0] in x.loops]
    match [x for x in inside if x.place.buffer is place.buffer]:
        case [ir.Read() as read, last] if last is write and read.place.key == place.key:
            pass
        case _:
            return None
    makers = flow.makers(statements)
    rule = _rule(makers, write, read.out)
    if rule is None or write.kind != "set" or read.out.shape or read.loops != write.loops:
        return None
    affected = flow.downstream(statements, [read.out], lambda x: not isinstance(x, ir.Write))
    followers = [x for x in statements if isinstance(x, ir.Write) and affected.intersection(x.uses)]
    if not affected.isdisjoint(program.outputs) or not all(
        _follows(x, write, affected, inside) for x in followers
    ):
        return None

    (kind, is_first), added = _RULES[rule[0]], Additions(write)
    if not z.meta.dtype.is_floating_point:
        return None
    dtype, checks = torch.promote_types(z.meta.dtype, torch.float32), [*program.checks]
    start = filled(place.buffer, place.shape, dtype, math.inf if kind == "min" else -math.inf)
    bid = added.op("_to_copy", added.op("detach", z, dtype=z.meta.dtype), dtype=dtype)
    mask = added.is_best(dataclasses.replace(place, buffer=start[-1].out), bid, write.mask, kind)
    if is_first:
        start += filled(place.buffer, place.shape, torch.int32, LATEST)
        time = added.time(times_of([write], len(place.buffer.loops), {*loops})[0][write])
        mask = added.is_best(dataclasses.replace(place, buffer=start[-1].out), time, mask, "min")
    if rule[1]:  # After a NaN, `not z >= depth` holds for every later iteration.
        has_nan = added.op("logical_or", added.op("isnan", bid), added.op("isnan", read.out))
        checks.append(ir.Check(added.op("logical_and", write.mask, has_nan), write.site))
    # A check under the branch now covers more iterations, so it cannot say what Python raises.
    checks = [
        x._replace(dimension=None, capacity=None) if x.value in affected else x for x in checks
    ]
    new: dict[Any, list[Statement]] = {x: [dataclasses.replace(x, mask=mask)] for x in followers}
    new[read] = [dataclasses.replace(read, is_ahead=True)]
    assert write.mask is not None
    new[makers[write.mask]] = [makers[write.mask], *added]
    return Program(
        [*start, *(y for x in statements for y in new.get(x, [x]))], program.outputs, checks
    )


def _rule(makers: dict[Any, Statement], write: ir.Write, old: Value) -> tuple[str, bool] | None:
    """The comparison of the new value with the old that ends the mask, and if it is negated."""

    def call_of(x: Any) -> tuple[str, Any]:
        maker = makers.get(x)
        return (maker.call.op.name, maker.call.args) if isinstance(maker, ir.Apply) else ("", ())

    name, args = call_of(write.mask)
    if name == "logical_and":
        if old in flow.upstream([*makers.values()], args[:1]):
            return None
        name, args = call_of(args[1])
    is_negated = name == "logical_not"
    name, args = call_of(args[0]) if is_negated else (name, args)
    if name not in _RULES or {*args} != {write.value, old}:
        return None
    name = name if args[0] is write.value else _MIRRORED[name]
    return _NEGATED[name] if is_negated else name, is_negated


def _follows(x: ir.Write, write: ir.Write, affected: set[Any], inside: list[Any]) -> bool:
    """Whether a write is under the same branch, and goes where the contested cell decides."""
    others = [y for y in inside if y.place.buffer is x.place.buffer and x is not write]
    if not all(isinstance(y, ir.Write) and y.kind == "set" for y in others):
        return False
    known = {(index + -index.constant).key() for index in (Formula(), *write.place.index)}
    for index in x.place.index:
        strides = {term: n for term, n in index.strides.items() if term not in x.place.axes}
        if Formula(0, strides, index.tables).key() not in known:
            return False
    is_beside = x.mask is write.mask and x.loops == write.loops
    return is_beside and affected.isdisjoint([x.value, *x.place.values])
