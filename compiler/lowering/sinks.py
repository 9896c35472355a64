"""Fuse a program's large sums and scatters with what feeds them, for a CPU.

XLA writes out the terms of a reduction or a scatter first, and scatters on one core. Here each
such *sink* becomes a native kernel that makes its terms as it goes: the gathers, broadcasts and
cheap arithmetic before it. This runs after autodiff, so it cannot change what a gradient means.
"""

import collections
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var, jaxpr_as_fun

from loopgrad.compiler.lowering.opaque import opaque_p
from loopgrad.interop.specs import Flat
from loopgrad.ops.fused.arithmetic import ELEMENTWISE, IN_LIBRARY
from loopgrad.ops.fused.nests import Declined
from loopgrad.ops.fused.scan import fuse
from loopgrad.ops.fused.views import VIEWS
from loopgrad.ops.pieces.dtypes import widen
from loopgrad.ops.pieces.gather import RowGather
from loopgrad.ops.tracing import equations
from loopgrad.ops.tracing.equations import aval

_FEWEST_TERMS = 1 << 18  # Fewer do not repay the kernel's compile.
_LONGEST_SUM = 1 << 12  # A kernel adds in order, and a longer sum would lose digits.
_LEAST_SHRINKING = 16
_MOST_OPS = 24  # in one kernel. Each sink repeats those that it shares with others.

_REDUCTIONS = frozenset((
    "reduce_sum", "reduce_max", "reduce_min", "reduce_or", "reduce_and", "argmax", "argmin",
))  # fmt: skip
_SCATTERS = "scatter", "scatter-add", "scatter-max", "scatter-min"
_MOVES = frozenset((
    *VIEWS, "split", "unstack", "concatenate", "pad", "gather", "copy", "stop_gradient",
    opaque_p.name,
))  # fmt: skip
_COSTLY = "exp", "expm1", "log", "log1p", "tanh", "logistic", "sqrt", "rsqrt", "div", "rem"


def with_sinks_fused(traced: ClosedJaxpr) -> Flat:
    """The same function, for arrays on one CPU."""

    def fused(*arrays: Array) -> list[Array]:
        flat = equations.inlined(traced, equations.without_repeats(_with_scatters))
        live = equations.upstream(flat.eqns, flat.jaxpr.outvars)
        return _Fuser(flat, live).run(arrays)

    has_sinks = any(_terms(x) >= _FEWEST_TERMS for x in equations.each_in(traced.jaxpr))
    return fused if has_sinks else jaxpr_as_fun(traced)


def is_long_reduction(equation: JaxprEqn) -> bool:
    """Whether it is a sink whose result is far smaller than its terms, or a form that searches."""
    if getattr(equation.params.get("form"), "slots", None) == 1:
        return True
    terms = _terms(equation)
    return terms >= _FEWEST_TERMS and terms >= _LEAST_SHRINKING * aval(equation.outvars[0]).size


def _with_scatters(equation: JaxprEqn, args: Sequence[Array]) -> Sequence[Array]:
    """`equations.bind`. The inverse of a table would need its terms written out."""
    if not _is_table_sum(equation) or _terms(equation) < _FEWEST_TERMS:
        return equations.bind(equation, args)
    (rows,), table = args, equation.params["form"].gather
    zeros = jnp.zeros((table.sources, rows.shape[1]), rows.dtype)
    return [zeros.at[table.index].add(rows, mode="drop", wrap_negative_indices=False)]


def _is_table_sum(equation: JaxprEqn) -> bool:
    is_rows = isinstance(equation.params.get("form"), RowGather) and not equation.params["slot"]
    return is_rows and aval(equation.invars[0]).dtype in (np.float32, np.float64)


class _Fuser:
    """What a kernel has made needless is dead code, which XLA never sees."""

    def __init__(self, traced: ClosedJaxpr, live: Sequence[JaxprEqn]) -> None:
        self._traced, self._live, self._known = traced, live, dict[Var, Any]()
        self._makers = {y: x for x in live for y in x.outvars}
        read = (y for x in live for y in {*equations.variables(x.invars)})
        self._readers = collections.Counter([*read, *equations.variables(traced.jaxpr.outvars)])

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        jaxpr = self._traced.jaxpr
        self._known.update(
            zip((*jaxpr.constvars, *jaxpr.invars), (*self._traced.consts, *arrays), strict=True)
        )
        return equations.run(self._live, self._known, jaxpr.outvars, self._bind)

    def _bind(self, sink: JaxprEqn, args: Sequence[Array]) -> Sequence[Array]:
        if (terms := _terms(sink)) < _FEWEST_TERMS:
            return equations.bind(sink, args)
        feeding = self._feeding(sink, terms)
        read = {y for x in (*feeding, sink) for y in equations.variables(x.invars)}
        given = read.difference(*(x.outvars for x in feeding))

        def step(*_: Any) -> tuple[tuple[()], Array]:
            known = {x: self._known[x] for x in given}
            return (), _partly(sink, equations.run(feeding, known, sink.invars, equations.bind))

        try:
            return [_finished(sink, fuse(lambda: lax.scan(step, (), length=1)[1], "cpu")()[0])]
        except Declined:
            return equations.bind(sink, args)

    def _feeding(self, sink: JaxprEqn, terms: int) -> list[JaxprEqn]:
        """The equations before a sink whose results need not be written out, in their order."""
        found, ops = set[Var](), 0
        waiting = collections.deque(equations.variables(sink.invars))
        while waiting:
            maker = self._makers.get(x := waiting.popleft())
            if maker is None or x in found:
                continue
            name = maker.primitive.name
            is_op = name in ELEMENTWISE and name not in IN_LIBRARY and ops < _MOST_OPS
            is_op = is_op and (name not in _COSTLY or self._readers[x] == 1)
            is_free = name in ("broadcast_in_dim", "iota")
            if is_free or (4 * aval(x).size > terms and (is_op or _only_moves(maker))):
                found.update(maker.outvars)
                ops += is_op
                waiting += equations.variables(maker.invars[name == "gather" :])
        return [x for x in self._live if not found.isdisjoint(x.outvars)]


def _only_moves(equation: JaxprEqn) -> bool:
    slots = getattr(equation.params.get("form"), "fusing_slots", ())
    return equation.primitive.name in _MOVES or equation.params.get("slot") in slots


def _terms(equation: JaxprEqn) -> int:
    """How many a sink has. Any other equation has none."""
    name, types = equation.primitive.name, [*map(aval, equation.invars)]
    if name in _REDUCTIONS or _is_table_sum(equation):
        return types[0].size
    if name in _SCATTERS:  # A kernel copies its operand, which XLA would change in place.
        return types[2].size * (4 * types[2].size >= types[0].size)
    if name == "dot_general" and {x.dtype for x in types} == {aval(equation.outvars[0]).dtype}:
        (summed, _), _ = equation.params["dimension_numbers"]
        terms = aval(equation.outvars[0]).size * math.prod(types[0].shape[dim] for dim in summed)
        return terms * (terms <= max(x.size for x in types))  # No matmul can reuse its operands.
    return 0


def _partly(sink: JaxprEqn, args: Sequence[Array]) -> Array:
    """A sink's result. Of a long sum, that has first axes which are yet to be summed."""
    if sink.primitive.name == "dot_general":
        x, axes = _products(args[0], args[1], sink.params["dimension_numbers"])
    elif sink.primitive.name == "reduce_sum":
        x, axes = args[0], sorted(sink.params["axes"])
    else:
        return equations.bind(sink, args)[0]
    x = widen(x) if jnp.issubdtype(x.dtype, jnp.floating) else x
    # An axis becomes two, of which the first is left for later.
    shape, summed, later, room = [*x.shape], list[int](), list[int](), _LONGEST_SUM
    for axis in reversed(axes):
        size = x.shape[axis]
        now = size if size <= room else max(n for n in range(1, room + 1) if not size % n)
        shape[axis : axis + 1], room = (size // now, now), room // now
        summed, later = [axis + 1, *(k + 1 for k in summed)], [axis, *(k + 1 for k in later)]
    if 2 * room > _LONGEST_SUM:
        raise Declined("its axis has no factor that would shorten the sum")
    places = [k - sum(other < k for other in summed) for k in later]
    return jnp.moveaxis(x.reshape(shape).sum(summed, x.dtype), places, range(len(places)))


def _products(a: Array, b: Array, numbers: Any) -> tuple[Array, list[int]]:
    """The terms of a `dot_general`, and the axes that it sums."""
    (summed, batch), factors = numbers, list[Array]()
    counts = [x.ndim - len(summed[0]) - len(batch[0]) for x in (a, b)]
    for side, x in enumerate((a, b)):
        free = [dim for dim in range(x.ndim) if dim not in (*summed[side], *batch[side])]
        start = len(batch[0]) + (0 if side else counts[0])
        lacking = range(start, start + counts[1 - side])
        factors.append(lax.expand_dims(x.transpose(*batch[side], *free, *summed[side]), lacking))
    terms = factors[0] * factors[1]
    return terms, [*range(terms.ndim - len(summed[0]), terms.ndim)]


def _finished(sink: JaxprEqn, partly: Array) -> Array:
    result = aval(sink.outvars[0])
    later = range(partly.ndim - result.ndim)
    return partly.sum(later, partly.dtype).astype(result.dtype) if later else partly
