"""Divide a scan's body into what runs step by step, and what runs for all steps at once.

What is the same at every step always comes before the loop, and `sums.py` puts reductions after it.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var

from loopgrad.compiler.lowering.scans import sums, tables
from loopgrad.compiler.lowering.scans.history import History
from loopgrad.ops.pieces.dtypes import accumulator
from loopgrad.ops.tracing.equations import (
    Atom,
    Bind,
    Loop,
    aval,
    between,
    downstream,
    reads_a_table,
    upstream,
    variables,
)

# A value that leaves the loop is held for all steps. It may take this much, or twice as much as one
# of the scan's own stacks.
_MOST_BYTES = 256 << 20
_LARGE_PRODUCT = 1 << 15  # multiplications

_FREE = "broadcast_in_dim", "iota"  # These cost nothing where they are used.
_SHAPING = "reshape", "squeeze", "transpose"


class Outside(Enum):
    """What else leaves the loop."""

    NOTHING = "nothing that needs memory for each step"
    PRODUCTS = "the large matrix products that need no earlier step, or that no later one needs"
    ALL = "everything but the way from one step's carries to the next's"


class Division:
    """A scan in three parts: what comes before the loop, the loop, and what comes after it."""

    def __init__(self, loop: Loop, outside: Outside) -> None:
        self._loop, self.outside, body = loop, outside, loop.body
        _, befores, self._rows = loop.split(body.invars)
        self._carries = dict(zip(befores, body.outvars, strict=False))

        # A carry that only adds up terms is a sum. The others are what makes this a loop.
        finder = sums.Finder(body, stacks_factors=outside is not Outside.NOTHING)
        found = {x: finder.sum_of(x, after) for x, after in self._carries.items()}
        self._sums = {x: total for x, total in found.items() if total is not None}
        self._looped = {x: after for x, after in self._carries.items() if x not in self._sums}
        self._varying = downstream(body.eqns, [*self._looped, *self._rows])

        terms = [(x.kind, y) for x in self._sums.values() for y in x.accumulated]
        factors = [y for x in self._sums.values() for y in x.factors]
        stacked = [*body.outvars[loop.carries :], *factors]
        wanted = [*self._looped.values(), *stacked, *(y for _, y in terms)]
        self._inside = self._steps(upstream(body.eqns, wanted))
        own = {*self._looped, *_results(self._inside)}
        made = own & self._varying

        # The loop adds up the terms that it makes, and stacks what is read after it.
        inner = [(kind, y) for kind, y in terms if isinstance(y, Var) and y in made]
        self._totals = [*dict.fromkeys(inner)]
        later = [*stacked, *(y for _, y in terms if not (isinstance(y, Var) and y in made))]
        after = upstream(body.eqns, later, made.__contains__)
        self._stacked = [x for x in _read(later, after) if x in made]
        self._given = [x for x in _read(self._looped.values(), self._inside) if x not in own]
        self.batched = [*filter(self._varies, [*upstream(body.eqns, self._given), *after])]

    @property
    def has_loop(self) -> bool:
        return bool(self._looped or self._totals or self._stacked)

    @property
    def held_bytes(self) -> list[int]:
        """Of each value that is held for all steps, though the scan itself did not stack it."""
        results = _results(self.batched)
        own = variables(self._loop.body.outvars[self._loop.carries :])
        return sorted(self._loop.length * _bytes(x) for x in {*self._stacked, *results} - {*own})

    @property
    def fits(self) -> bool:
        own = [*self._rows, *self._loop.body.outvars[self._loop.carries :]]
        most = max(_MOST_BYTES, 2 * self._loop.length * max(map(_bytes, own), default=0))
        return max(self.held_bytes, default=0) <= most

    def _varies(self, equation: JaxprEqn) -> bool:
        return equation.outvars[0] in self._varying

    def _steps(self, needed: list[JaxprEqn]) -> list[JaxprEqn]:
        """The equations that stay in the loop, with the broadcasts that they read."""
        leaving = {*map(id, self._leaving(needed))}
        kept = [x for x in needed if self._varies(x) and id(x) not in leaving]
        free = _broadcasts(needed)
        spread = upstream(needed, _read(self._looped.values(), kept), lambda x: x not in free)
        chosen = {*map(id, kept), *map(id, spread)}
        return [x for x in needed if id(x) in chosen]

    def _leaving(self, needed: list[JaxprEqn]) -> list[JaxprEqn]:
        """The equations that differ from step to step, and are yet to run for all steps at once."""
        if self.outside is Outside.NOTHING:
            return []
        carried = downstream(needed, self._looped)
        picks = [x.outvars[0] for x in needed if reads_a_table(x) and x.outvars[0] in carried]
        cycle = {*map(id, between(needed, self._looped, [*self._looped.values(), *picks]))}
        others = [x for x in needed if self._varies(x) and id(x) not in cycle]
        if self.outside is Outside.ALL:
            return others
        products = _results(filter(self._is_product, others))
        early = upstream(needed, [y for y in products if y not in carried])
        late = downstream(needed, [y for y in products if y in carried])
        return [*early, *(x for x in others if x.outvars[0] in late)]

    def _is_product(self, equation: JaxprEqn) -> bool:
        """Of a matrix that all steps share, so that their products are one."""
        is_shared = not self._varying.issuperset(variables(equation.invars))
        if equation.primitive.name != "dot_general" or not is_shared:
            return False
        size = aval(equation.outvars[0]).size
        for dim in equation.params["dimension_numbers"][0][0]:
            size *= aval(equation.invars[0]).shape[dim]
        return size >= _LARGE_PRODUCT

    def start(self, args: Sequence[Array], bind: Bind) -> History:
        """Compute what comes before the loop."""
        loop = self._loop
        (constants, _, stacks), names = loop.split(args), loop.split(loop.body.invars)[0]
        steady = zip([*loop.body.constvars, *names], [*loop.closed.consts, *constants], strict=True)
        rows = zip(self._rows, stacks, strict=True)
        history = History(loop.body.eqns, loop.length, bind, dict(steady), dict(rows))
        history.fill(self._given)
        return history

    def scan(self, args: Sequence[Array], history: History, bind: Bind) -> Callable[[], Any]:
        """The loop, as a function that calls `lax.scan`."""
        firsts = dict(zip(self._carries, self._loop.split(args)[1], strict=True))
        varying = [x for x in self._given if x in history.rows]
        wanted: list[Atom] = [*self._looped.values(), *(x for _, x in self._totals), *self._stacked]

        def step(state: Any, rows: list[Array]) -> Any:
            carries, totals = state
            known = history.steady | dict(
                zip([*self._looped, *varying], carries + rows, strict=True)
            )
            values = iter(tables.run(self._inside, known, wanted, bind))
            carries = [jnp.asarray(next(values), x.dtype) for x in carries]
            pairs = zip(self._totals, totals, strict=True)
            totals = [kind.join(total, kind.held(next(values))) for (kind, _), total in pairs]
            return (carries, totals), [*values]

        def run() -> Any:
            carries = [jnp.asarray(firsts[x], aval(x).dtype) for x in self._looped]
            totals = [
                jnp.full(aval(x).shape, kind.identity, _total_dtype(x)) for kind, x in self._totals
            ]
            rows = [history.rows[x] for x in varying]
            return lax.scan(step, (carries, totals), rows, self._loop.length, self._loop.reverse)

        return run

    def finish(self, args: Sequence[Array], history: History, results: Any) -> list[Array]:
        """The whole scan's results, from those of the loop."""
        (carries, totals), stacks = results
        history.rows.update(zip(self._stacked, stacks, strict=True))
        lasts = dict(zip(self._looped, carries, strict=True))
        last = functools.partial(
            sums.Sum.last, totals=dict(zip(self._totals, totals, strict=True)), history=history
        )
        pairs = zip(self._carries, self._loop.split(args)[1], strict=True)
        ends = [
            lasts[x] if x in lasts else last(self._sums[x], jnp.asarray(first, aval(x).dtype))
            for x, first in pairs
        ]
        return [*ends, *map(history.stacked, self._loop.body.outvars[self._loop.carries :])]


def _results(equations: Iterable[JaxprEqn]) -> list[Var]:
    return [y for equation in equations for y in equation.outvars]


def _read(atoms: Iterable[Atom], equations: Iterable[JaxprEqn]) -> list[Var]:
    """The variables among the atoms and the equations' operands, each once."""
    return [*dict.fromkeys(variables([*atoms, *(y for x in equations for y in x.invars)]))]


def _broadcasts(equations: Iterable[JaxprEqn]) -> set[Var]:
    found = set[Var]()
    for x in equations:
        name = x.primitive.name
        if name in _FREE or (name in _SHAPING and found.intersection(variables(x.invars))):
            found.update(x.outvars)
    return found


def _bytes(x: Atom) -> int:
    return aval(x).size * aval(x).dtype.itemsize


def _total_dtype(x: Var) -> Any:
    dtype = aval(x).dtype
    return accumulator(dtype) if jnp.issubdtype(dtype, jnp.floating) else dtype
