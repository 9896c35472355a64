"""A jaxpr as a flat list of equations, and the ways to walk and to run them."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from loopgrad.ops.tracing.jax_internals import called_jaxpr, scan_operands

Atom = Var | Literal
Bind = Callable[[JaxprEqn, Sequence[Array]], Sequence[Array]]


# An array is a table if it is at least this many times as large as what a step touches of it.
SMALL_PART = 8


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
    """Apply equations in order, add what is new to `known`, and give the wanted values."""

    def read(x: Atom) -> Any:
        return x.val if isinstance(x, Literal) else known[x]

    for equation in equations:
        results = how(equation, [*map(read, equation.invars)])
        for y, result in zip(equation.outvars, results, strict=True):
            known.setdefault(y, result)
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


def inlined(jaxpr: ClosedJaxpr, how: Bind = bind) -> ClosedJaxpr:
    """The same function, with no calls among its equations."""
    return jax.make_jaxpr(lambda *args: call(jaxpr, args, how))(*jaxpr.in_avals)


def without_repeats(how: Bind) -> Bind:
    """`how`, for one trace, in which an equation that has come before gives its earlier results."""
    done: dict[Hashable, tuple[Sequence[Array], Sequence[Array]]] = {}

    def once(equation: JaxprEqn, args: Sequence[Array]) -> Sequence[Array]:
        if equation.effects:
            return how(equation, args)
        pairs = zip(equation.invars, args, strict=True)
        operands = (
            id(y) if isinstance(x, Var) else (x.aval, np.asarray(y).tobytes()) for x, y in pairs
        )
        key = equation.primitive, *operands, *equation.params.items()
        if key not in done:
            # The arguments stay alive, and so keep their ids.
            done[key] = args, how(equation, args)
        return done[key][1]

    return once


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
    equations: Sequence[JaxprEqn],
    results: Iterable[Atom],
    is_given: Callable[[Var], bool] = lambda _: False,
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


def reads_a_table(equation: JaxprEqn) -> bool:
    """Whether it takes a small part of its operand."""
    is_pick = equation.primitive.name in ("slice", "dynamic_slice", "gather")
    return is_pick and SMALL_PART * aval(equation.outvars[0]).size <= aval(equation.invars[0]).size


def types_in(jaxpr: ClosedJaxpr) -> Iterator[ShapedArray]:
    """Of every operand and result, in its scans too."""
    for equation in jaxpr.eqns:
        yield from map(aval, (*equation.invars, *equation.outvars))
        if equation.primitive.name == "scan":
            yield from types_in(equation.params["jaxpr"])


def each_in(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """All the equations that it holds, at any depth."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from each_in(inner)


def primitives_in(jaxpr: Jaxpr) -> set[str]:
    return {equation.primitive.name for equation in each_in(jaxpr)}


class Loop(NamedTuple):
    """A scan. Its body takes constants, carries and rows, and gives carries and rows."""

    closed: ClosedJaxpr
    constants: int
    carries: int
    length: int
    reverse: bool

    @staticmethod
    def of(equation: JaxprEqn) -> "Loop":
        params, (constants, carries, _) = equation.params, scan_operands(equation, equation.invars)
        return Loop(
            params["jaxpr"], len(constants), len(carries), params["length"], params["reverse"]
        )

    @property
    def body(self) -> Jaxpr:
        return self.closed.jaxpr

    def split(self, args: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """The constants, the carries and the rows among its operands."""
        start, stop = self.constants, self.constants + self.carries
        return [*args[:start]], [*args[start:stop]], [*args[stop:]]

    def scan(
        self, args: Sequence[Any], how: Bind, given: Callable[[Any], Any] = lambda y: y
    ) -> list[Any]:
        """As a `lax.scan`, whose equations `how` applies, and whose results go through `given`."""
        constants, firsts, stacks = self.split(args)

        def step(carries: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
            results = [*map(given, call(self.closed, [*constants, *carries, *rows], how))]
            return results[: self.carries], results[self.carries :]

        lasts, results = lax.scan(step, firsts, stacks, self.length, self.reverse)
        return [*lasts, *results]
