"""Rewrite a scan so that as little of it as possible runs one step after another.

Each carry is solved in turn, as soon as it depends on no unsolved carry but itself:

- one that does not depend on itself is a batched value, moved by a step;
- a running sum, maximum or the like, and `h = gate * h + term`, are associative scans;
- the others stay in a loop, which is unrolled and holds nothing but their cycle.

All else in the body is computed for all steps at once, before or after that loop.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from loopgrad.compiler.scans import carries, equations
from loopgrad.compiler.scans.carries import Carry
from loopgrad.compiler.scans.equations import aval, between, downstream, keeps_order, variables
from loopgrad.compiler.scans.history import History
from loopgrad.ops.pieces.blocking import CARD_STEP_BYTES
from loopgrad.ops.pieces.jax_internals import scan_operands

# Steps too large for this many to be held at once keep a card busy one by one.
_FEWEST_AT_ONCE = 16

# Unrolling trades launches for compile time: up to this many steps, and this many equations.
# Equations that all have one size fuse into a few kernels, so more of those are cheap.
_MOST_UNROLLED, _MOST_EQUATIONS, _MOST_FUSED = 32, 128, 512

# These sum in an order of their own, or are costly, so a loop's results of them are kept.
_NOT_REPEATED = ("dot_general", "conv_general_dilated", "reduce_sum", "scan", "while", "lu")

# The primitives that write a part of an array, and which operand that is. The array is a buffer if
# it has more elements than the first number, and than the second times the part's.
_PART_WRITTEN = {"dynamic_update_slice": 1, "scatter": 2, "scatter-add": 2}
_LARGEST_COPIED, _MOST_UNWRITTEN = 1024, 16

Arrays = Sequence[Array]


def bind(equation: JaxprEqn, args: Arrays) -> Arrays:
    """`equations.bind`, which rewrites a scan."""
    if equation.primitive.name != "scan" or equation.effects:
        return equations.bind(equation, args)
    length, reverse = equation.params["length"], equation.params["reverse"]
    body = equations.inlined(equation.params["jaxpr"])
    most = CARD_STEP_BYTES // _largest_bytes(body)
    constants, firsts, stacks = scan_operands(equation, args)
    if not length or most < _FEWEST_AT_ONCE or _carries_a_buffer(body, len(constants), len(firsts)):
        return equations.bind(equation, args)

    def stretch(count: int, state: Arrays, rows: Arrays) -> tuple[list[Array], list[Array]]:
        return _Scan(body, count, reverse, constants, state, rows).results()

    lasts, results = _in_stretches(stretch, firsts, stacks, length, most, reverse)
    return [*lasts, *results]


def _carries_a_buffer(body: ClosedJaxpr, constants: int, count: int) -> bool:
    """Whether a step writes a small part of a large carry, whose history would be quadratic."""
    befores, afters = body.jaxpr.invars[constants:][:count], body.jaxpr.outvars[:count]
    return any(
        aval(e.outvars[0]).size > max(_LARGEST_COPIED, _MOST_UNWRITTEN * aval(e.invars[part]).size)
        for e in between(body.eqns, befores, afters)
        if (part := _PART_WRITTEN.get(e.primitive.name))
    )


def _largest_bytes(body: ClosedJaxpr) -> int:
    """Of any value of one step, or that a scan in it may stack. A symbolic size is too large."""
    sizes = [1]
    for equation in body.eqns:
        sizes += [math.prod(aval(y).shape) * aval(y).dtype.itemsize for y in equation.outvars]
        if equation.primitive.name == "scan":
            inner = equations.inlined(equation.params["jaxpr"])
            sizes.append(equation.params["length"] * _largest_bytes(inner))
    return max(size if isinstance(size, int) else CARD_STEP_BYTES for size in sizes)


def _in_stretches(
    stretch: Callable[[int, Arrays, Arrays], tuple[list[Array], list[Array]]],
    state: Arrays,
    stacks: Arrays,
    length: int,
    most: int,
    reverse: bool,
) -> tuple[Arrays, Arrays]:
    """Run a scan in stretches of up to `most` steps."""
    if length <= most:
        return stretch(length, state, stacks)
    count, rest = divmod(length, most)
    cut = rest if reverse else length - rest
    whole, odd = (slice(cut, None), slice(cut)) if reverse else (slice(cut), slice(cut, None))
    grouped = [x[whole].reshape(count, most, *x.shape[1:]) for x in stacks]
    state, results = lax.scan(functools.partial(stretch, most), [*state], grouped, count, reverse)
    results = [lax.collapse(y, 0, 2) for y in results]
    if not rest:
        return state, results
    state, tails = stretch(rest, state, [x[odd] for x in stacks])
    pairs = zip(results, tails, strict=True)
    return state, [jnp.concatenate(pair[::-1] if reverse else pair) for pair in pairs]


class _Scan:
    def __init__(
        self,
        body: ClosedJaxpr,
        length: int,
        reverse: bool,
        constants: Arrays,
        firsts: Arrays,
        stacks: Arrays,
    ) -> None:
        jaxpr, start, stop = body.jaxpr, len(constants), len(constants) + len(firsts)
        self._body, self._reverse = jaxpr.eqns, reverse
        self._stacked = jaxpr.outvars[len(firsts) :]
        steady = zip([*jaxpr.constvars, *jaxpr.invars], [*body.consts, *constants], strict=False)
        rows = zip(jaxpr.invars[stop:], stacks, strict=True)
        self._history = History(jaxpr.eqns, length, bind, dict(steady), dict(rows))
        triples = zip(jaxpr.invars[start:], jaxpr.outvars, firsts, strict=False)
        self._carries = [carries.describe(jaxpr.eqns, *triple) for triple in triples]
        self._lasts: dict[Carry, Array] = {}

    def results(self) -> tuple[list[Array], list[Array]]:
        """The last carries, and the stacks."""
        reached = {c: downstream(self._body, [c.before]) for c in self._carries}
        needs = {
            c: {d for d in self._carries if d is not c and reached[d] & {*variables([c.after])}}
            for c in self._carries
        }
        while pending := [c for c in self._carries if c not in self._lasts]:
            ready = [c for c in pending if not c.needs_loop and needs[c] <= self._lasts.keys()]
            for carry in ready:
                self._record(carry, *carries.solve(carry, self._history, self._reverse))
            if not ready:
                self._loop(_must_loop(pending, needs))
        stacks = [self._history.stacked(y) for y in self._stacked]
        return [self._lasts[c] for c in self._carries], stacks

    def _record(self, carry: Carry, after: Array, last: Array) -> None:
        first, rows = carry.first[None], self._history.rows
        moved = [after[1:], first] if self._reverse else [first, after[:-1]]
        rows[carry.before], self._lasts[carry] = jnp.concatenate(moved), last
        if isinstance(carry.after, Var) and not self._history.has(carry.after):
            rows[carry.after] = after

    def _loop(self, looped: list[Carry]) -> None:
        history = self._history
        befores, afters = [c.before for c in looped], [c.after for c in looped]
        cycle = between(self._body, befores, afters)
        made = {*befores, *(y for equation in cycle for y in equation.outvars)}
        operands = variables([*afters, *(x for equation in cycle for x in equation.invars)])
        given = [x for x in dict.fromkeys(operands) if x not in made]
        history.fill(given)
        varying = [x for x in given if x in history.rows]
        working = [equation for equation in cycle if not keeps_order(equation)]
        kept = [y for e in working if e.primitive.name in _NOT_REPEATED for y in e.outvars]
        kept = [y for y in kept if y not in variables(afters)]

        def step(state: list[Array], rows: list[Array]) -> Any:
            known = history.steady | dict(zip([*befores, *varying], [*state, *rows], strict=True))
            values = equations.run(cycle, known, [*afters, *kept], bind)
            return values[: len(state)], values

        firsts, rows = [c.first for c in looped], [history.rows[x] for x in varying]
        lasts, stacks = lax.scan(
            step, firsts, rows, history.length, self._reverse, _unrolling(working)
        )
        history.rows.update(zip(kept, stacks[len(looped) :], strict=True))
        for carry, after, last in zip(looped, stacks, lasts, strict=False):
            self._record(carry, after, last)


def _must_loop(pending: list[Carry], needs: dict[Carry, set[Carry]]) -> list[Carry]:
    """What is left once those are put off that can be solved later, and that no other needs."""
    while later := [
        c for c in pending if not c.needs_loop and not any(c in needs[d] for d in pending)
    ]:
        pending = [c for c in pending if c not in later]
    return pending


def _unrolling(step: Sequence[JaxprEqn]) -> int:
    """A power of two, which leaves most lengths no remainder to compile."""
    if any(equation.primitive.name in ("scan", "while") for equation in step):
        return 1
    sizes = {aval(x).size for e in step for x in (*e.invars, *e.outvars) if aval(x).ndim}
    fitting = max(1, (_MOST_FUSED if len(sizes) < 2 else _MOST_EQUATIONS) // max(1, len(step)))
    return min(_MOST_UNROLLED, 1 << (fitting.bit_length() - 1))
