"""A jaxpr as a flat list of equations, and the ways to walk and to run them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from loopgrad.ops.pieces.jax_internals import called_jaxpr

Atom = Var | Literal
Bind = Callable[[JaxprEqn, Sequence[Array]], Sequence[Array]]

# Each of these only copies, if its result has the size and the dtype of its operand.
_SAME_AT_SAME_SIZE = (
    *("broadcast_in_dim", "squeeze", "slice", "reduce_sum"),
    *("convert_element_type", "copy", "stop_gradient"),
)


def aval(x: Atom) -> ShapedArray:
    """The shape and dtype of a value."""
    return cast(ShapedArray, x.aval)


def bind(equation: JaxprEqn, args: Sequence[Array]) -> Sequence[Array]:
    """Apply an equation's primitive to other arguments."""
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*args, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def run(
    equations: Iterable[JaxprEqn], known: dict[Var, Any], wanted: Iterable[Atom], how: Bind
) -> list[Array]:
    """Apply equations in order, add their results to `known`, and give the wanted values."""

    def read(x: Atom) -> Any:
        return x.val if isinstance(x, Literal) else known[x]

    for equation in equations:
        results = how(equation, [*map(read, equation.invars)])
        known.update(zip(equation.outvars, results, strict=True))
    return [*map(read, wanted)]


def call(closed: ClosedJaxpr, args: Sequence[Array], how: Bind = bind) -> list[Array]:
    """Run a jaxpr, with the calls in it inlined."""

    def inlining(equation: JaxprEqn, operands: Sequence[Array]) -> Sequence[Array]:
        inner = called_jaxpr(equation)
        return how(equation, operands) if inner is None else call(inner, operands, how)

    jaxpr = closed.jaxpr
    known = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    known.update(zip(jaxpr.invars, args, strict=True))
    return run(jaxpr.eqns, known, jaxpr.outvars, inlining)


def inlined(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """The same function, with no calls among its equations."""
    return jax.make_jaxpr(lambda *args: call(jaxpr, args))(*jaxpr.in_avals)


def variables(atoms: Iterable[Atom]) -> list[Var]:
    return [x for x in atoms if isinstance(x, Var)]


def downstream(equations: Iterable[JaxprEqn], sources: Iterable[Var]) -> set[Var]:
    """The sources, and all that is computed from any of them."""
    reached = set(sources)
    for equation in equations:
        if not reached.isdisjoint(variables(equation.invars)):
            reached.update(equation.outvars)
    return reached


def upstream(
    equations: Sequence[JaxprEqn], results: Iterable[Atom], is_given: Callable[[Var], bool]
) -> list[JaxprEqn]:
    """The equations that compute the results from what is given, in their order."""
    missing, needed = {x for x in variables(results) if not is_given(x)}, []
    for equation in reversed(equations):
        if not missing.isdisjoint(equation.outvars):
            missing.update(x for x in variables(equation.invars) if not is_given(x))
            needed.append(equation)
    return needed[::-1]


def between(
    equations: Sequence[JaxprEqn], sources: Iterable[Var], results: Iterable[Atom]
) -> list[JaxprEqn]:
    """The equations on the ways from the sources to the results."""
    reached = downstream(equations, sources)
    return upstream(equations, results, lambda x: x not in reached)


def keeps_order(equation: JaxprEqn) -> bool:
    """Whether its result has just the elements of its operand, in their order."""
    name, params = equation.primitive.name, equation.params
    if len(equation.invars) != 1 or len(equation.outvars) != 1:
        return False
    x, y = aval(equation.invars[0]), aval(equation.outvars[0])
    if (x.size, x.dtype) != (y.size, y.dtype):
        return False
    if name == "rev":
        return all(x.shape[axis] == 1 for axis in params["dimensions"])
    if name in ("transpose", "reshape"):
        order = params["permutation" if name == "transpose" else "dimensions"] or ()
        long = [axis for axis in order if x.shape[axis] > 1]
        return long == sorted(long)
    return name in _SAME_AT_SAME_SIZE
