"""Add up a scan's stack while the scan makes it, which spares a second pass through memory."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from loopgrad.ops.tracing import equations
from loopgrad.ops.tracing.equations import Loop, aval


def with_totals_carried(flat: ClosedJaxpr) -> ClosedJaxpr:
    """Each sum of a whole stack becomes one more carry of its scan."""
    stacks = {y: y for x in flat.eqns if _is_scan(x) for y in x.outvars[Loop.of(x).carries :]}
    sums: dict[Var, Var] = {}  # by the result of a sum, its stack
    for equation in flat.eqns:
        name, results = equation.primitive.name, equation.outvars
        for x in filter(stacks.__contains__, equations.variables(equation.invars)):
            if name in ("reshape", "stop_gradient"):
                stacks[results[0]] = stacks[x]
            elif (
                name == "reduce_sum" and not aval(results[0]).shape and aval(x).dtype.itemsize >= 4
            ):
                sums[results[0]] = stacks[x]
    summed = {*sums.values()}
    totals: dict[Var, Array] = {}

    def bind(equation: JaxprEqn, args: Sequence[Array]) -> Sequence[Array]:
        if equation.outvars and equation.outvars[0] in sums:
            return [totals[sums[equation.outvars[0]]]]
        if summed.isdisjoint(equation.outvars):
            return equations.bind(equation, args)
        loop, chosen = Loop.of(equation), [i for i, y in enumerate(equation.outvars) if y in summed]
        constants, firsts, given = loop.split(args)

        def body(*operands: Array) -> list[Array]:
            results = equations.call(loop.closed, operands)
            return [*results, *(jnp.sum(results[i], dtype=results[i].dtype) for i in chosen)]

        inner = with_totals_carried(jax.make_jaxpr(body)(*loop.closed.in_avals))

        def step(state: Any, rows: list[Array]) -> Any:
            results, count = (
                equations.call(inner, [*constants, *state[0], *rows]),
                len(equation.outvars),
            )
            ends = [*map(lax.add, state[1], results[count:])]
            return (results[: loop.carries], ends), results[loop.carries : count]

        zeros = [jnp.zeros((), aval(equation.outvars[i]).dtype) for i in chosen]
        (lasts, ends), results = lax.scan(step, (firsts, zeros), given, loop.length, loop.reverse)
        totals.update((equation.outvars[i], total) for i, total in zip(chosen, ends, strict=True))
        return [*lasts, *results]

    return equations.inlined(flat, bind) if summed else flat


def _is_scan(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "scan" and not equation.effects
