"""What one step of a scan does to a carry, and whether that needs a loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var

from loopgrad.compiler.opaque import opaque_p
from loopgrad.compiler.scans import affine
from loopgrad.compiler.scans.equations import Atom, aval, between, downstream, variables
from loopgrad.compiler.scans.history import SUMS, History
from loopgrad.ops.pieces.dtypes import widen

_ASSOCIATIVE: dict[str, Callable[[Array, Array], Array]] = {
    "add": lax.add,
    "add_any": lax.add,
    "max": lax.max,
    "min": lax.min,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
}

# A last digit decides these, so what they read is added up in the loop's own order.
_JUMPS = ("floor", "ceil", "round", "rem", "sign", "lt", "le", "gt", "ge", "eq", "argmax", "argmin")


@dataclass(frozen=True, eq=False)
class Carry:
    before: Var
    after: Atom
    first: Array
    cycle: list[JaxprEqn]  # from `before` to `result`
    result: Atom  # `after`, or what it is a copy of
    needs_loop: bool  # even once all the other carries are known


def describe(body: Sequence[JaxprEqn], before: Var, after: Atom, first: Array) -> Carry:
    cycle, result = _without_copies(between(body, [before], [after]), before, after)
    rounds = jnp.issubdtype(aval(before).dtype, jnp.inexact)
    if not cycle:
        needs_loop = False
    elif _running_term(cycle, before) is not None:
        needs_loop = rounds and cycle[0].primitive.name in SUMS and _decides(body, before)
    else:
        needs_loop = not affine.is_affine(cycle, before) or _decides(body, before)
    return Carry(before, after, jnp.asarray(first, aval(before).dtype), cycle, result, needs_loop)


def solve(carry: Carry, history: History, reverse: bool) -> tuple[Array, Array]:
    """The carry after each step, and after the last. XLA drops whichever is not used."""
    first, cycle = carry.first, carry.cycle
    if carry.result is carry.before:
        return lax.broadcast(first, (history.length,)), first
    if not cycle:
        after = history.stacked(carry.result)
    elif (term := _running_term(cycle, carry.before)) is None:
        steps = affine.coefficients(cycle, carry.before, history.length, history.stacked)
        after = affine.solve(steps, first, reverse)
    elif cycle[0].primitive.name in SUMS and jnp.issubdtype(first.dtype, jnp.inexact):
        last = widen(first) + history.total(term)
        sums = lax.associative_scan(lax.add, widen(history.stacked(term)), reverse)
        return (widen(first)[None] + sums).astype(first.dtype), last.astype(first.dtype)
    else:
        join = _ASSOCIATIVE[cycle[0].primitive.name]
        after = join(first[None], lax.associative_scan(join, history.stacked(term), reverse))
    return after, after[0 if reverse else -1]


def _without_copies(cycle: list[JaxprEqn], before: Var, after: Atom) -> tuple[list[JaxprEqn], Atom]:
    originals: dict[Var, Atom] = {}

    def original(x: Atom) -> Atom:
        return originals.get(x, x) if isinstance(x, Var) else x

    kept = []
    for equation in cycle:
        operands = [*map(original, equation.invars)]
        if equation.primitive is opaque_p or equation.primitive.name in ("copy", "stop_gradient"):
            originals[equation.outvars[0]] = operands[0]
        else:
            kept.append(equation.replace(invars=operands))
    return between(kept, [before], [original(after)]), original(after)


def _running_term(cycle: list[JaxprEqn], before: Var) -> Atom | None:
    """What each step joins to the carry, if that is all it does, and by an associative op."""
    others = [x for x in cycle[0].invars if x is not before]
    is_joined = len(cycle) == len(others) == 1 and cycle[0].primitive.name in _ASSOCIATIVE
    return others[0] if is_joined and aval(others[0]).shape == aval(before).shape else None


def _decides(body: Sequence[JaxprEqn], carry: Var) -> bool:
    """Whether the body makes a discrete choice by the carry."""
    reached = downstream(body, [carry])

    def is_jump(equation: JaxprEqn) -> bool:
        if equation.primitive.name == "convert_element_type":
            return not jnp.issubdtype(aval(equation.outvars[0]).dtype, jnp.inexact)
        return equation.primitive.name in _JUMPS

    return any(is_jump(e) and not reached.isdisjoint(variables(e.invars)) for e in body)
