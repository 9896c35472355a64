"""Add up a scan's stack while the scan makes it, which spares a second pass through memory."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from loopgrad.ops.pieces import equations
from loopgrad.ops.pieces.equations import Loop, aval


def with_totals_carried(flat: ClosedJaxpr) -> ClosedJaxpr:
    """Each sum of a whole stack becomes one more carry of its scan."""
    scans = [x for x in flat.eqns if x.primitive.name == "scan" and not x.effects]
    stacks = {y for x in scans for y in x.outvars[Loop.of(x).carries :]}
    sums = [
        x for x in flat.eqns if x.primitive is lax.reduce_sum_p and not aval(x.outvars[0]).shape
    ]
    summed = {
        y for x in sums for y in equations.variables(x.invars) if aval(y).dtype.itemsize >= 4
    } & stacks
    totals: dict[Any, Array] = {}

    def bind(equation: JaxprEqn, args: Sequence[Array]) -> Sequence[Array]:
        if any(equation is x for x in sums) and summed.intersection(
            equations.variables(equation.invars)
        ):
            return [totals[equation.invars[0]]]
        if summed.isdisjoint(equation.outvars):
            return equations.bind(equation, args)
        loop, chosen = Loop.of(equation), [i for i, y in enumerate(equation.outvars) if y in summed]
        constants, firsts, given = loop.split(args)

        def step(state: Any, rows: list[Array]) -> Any:
            results = equations.call(loop.closed, [*constants, *state[0], *rows])
            pairs = zip(state[1], chosen, strict=True)
            sums = [total + jnp.sum(results[i], dtype=total.dtype) for total, i in pairs]
            return (results[: loop.carries], sums), results[loop.carries :]

        zeros = [jnp.zeros((), aval(equation.outvars[i]).dtype) for i in chosen]
        (lasts, ends), results = lax.scan(step, (firsts, zeros), given, loop.length, loop.reverse)
        totals.update((equation.outvars[i], total) for i, total in zip(chosen, ends, strict=True))
        return [*lasts, *results]

    return equations.inlined(flat, bind) if summed else flat
