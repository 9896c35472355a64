"""Find the carries that only add something up, such as the gradient of a shared weight.

A step that sums over the batch would tie its lanes together. So each lane keeps a total of its own,
and the sum over lanes comes once, after the loop. A matrix product at each step becomes one product
of two stacks. Checks that must all hold, or of which any may, are gathered in the same way.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from loopgrad.compiler.lowering.scans.history import History
from loopgrad.ops.pieces.dtypes import accumulator, widen
from loopgrad.ops.tracing import equations
from loopgrad.ops.tracing.equations import Atom, aval, variables

_MOVES = "transpose", "reshape", "squeeze", "broadcast_in_dim", "rev", "slice"
_WRITES = "scatter-add", "dynamic_update_slice"


@dataclass(frozen=True)
class Kind:
    """A way to join values in any order."""

    joins: tuple[str, ...]
    passes: tuple[str, ...]  # the primitives that may as well be applied to the total
    join: Callable[[Array, Array], Array]
    reduce: Callable[..., Array]
    identity: int

    def held(self, x: Array) -> Array:
        """In the dtype of a total."""
        return widen(x) if jnp.issubdtype(x.dtype, jnp.floating) else x


_ADD = Kind(("add", "add_any"), (*_MOVES, "reduce_sum", "neg", "pad"), lax.add, jnp.sum, 0)
_ALL = Kind(("and",), (*_MOVES, "reduce_and"), lax.bitwise_and, jnp.all, 1)
_ANY = Kind(("or",), (*_MOVES, "reduce_or"), lax.bitwise_or, jnp.any, 0)


@dataclass(frozen=True)
class Term:
    """A value of a step: the result of `equation` on other terms, or else a leaf."""

    value: Atom
    equation: JaxprEqn | None = None
    parts: Sequence["Term"] = ()

    def leaves(self) -> Iterator["Term"]:
        """A leaf with an equation is a matrix product."""
        if not self.parts:
            yield self
        for part in self.parts:
            yield from part.leaves()


@dataclass(frozen=True)
class Sum:
    kind: Kind
    terms: Sequence[Term]

    @property
    def accumulated(self) -> list[Atom]:
        """The values whose totals it needs."""
        return [x.value for term in self.terms for x in term.leaves() if x.equation is None]

    @property
    def factors(self) -> list[Atom]:
        """The values whose rows it needs."""
        products = [x.equation for term in self.terms for x in term.leaves() if x.equation]
        return [x for equation in products for x in equation.invars]

    def last(
        self, first: Array, totals: Mapping[tuple[Kind, Var], Array], history: History
    ) -> Array:
        """The carry's last value, from the totals that the loop has kept and from rows."""
        kind = self.kind

        def total(term: Term) -> Array:
            x, equation = term.value, term.equation
            if equation is None:
                if isinstance(x, Var) and (kind, x) in totals:
                    return totals[kind, x]
                rows = kind.held(history.stacked(x))
                return kind.reduce(rows, 0).astype(rows.dtype)
            if not term.parts:
                return _product(equation, history)
            parts = [*map(total, term.parts)]
            if equation.primitive.name == "convert_element_type":
                return parts[0]
            zero = [jnp.zeros((), parts[0].dtype)] * (equation.primitive.name == "pad")
            return equations.bind(equation, parts + zero)[0]

        return functools.reduce(kind.join, map(total, self.terms), kind.held(first)).astype(
            first.dtype
        )


def _product(equation: JaxprEqn, history: History) -> Array:
    """The sum of a matrix product over all steps, as one product."""
    factors = [*map(history.stacked, equation.invars)]
    varies = [*map(history.varies, equation.invars)]
    if not all(varies):  # A factor that the steps share is taken out of the sum.
        shared = varies.index(False)
        factors = [
            widen(x[:1]) if side == shared else widen(x).sum(0, keepdims=True)
            for side, x in enumerate(factors)
        ]
    summed, batch = equation.params["dimension_numbers"]
    lead = tuple(range(len(batch[0])))
    numbers = ((len(lead),),) * 2, (lead, lead)
    dtype = accumulator(aval(equation.outvars[0]).dtype)
    a, b = map(_with_one_summed_axis, factors, summed, batch)
    return lax.dot_general(a, b, numbers, equation.params["precision"], dtype)


def _with_one_summed_axis(rows: Array, summed: Sequence[int], batch: Sequence[int]) -> Array:
    """Join the steps' axis with the summed ones. XLA's CPU product over several is half as fast."""
    lead, terms = [i + 1 for i in batch], [0, *(i + 1 for i in summed)]
    free = [i for i in range(rows.ndim) if i not in lead + terms]
    return lax.collapse(rows.transpose(*lead, *terms, *free), len(lead), len(lead + terms))


class Finder:
    """With `stacks_factors`, products are put off until after the loop too."""

    def __init__(self, body: Jaxpr, stacks_factors: bool) -> None:
        self._makers = {y: equation for equation in body.eqns for y in equation.outvars}
        operands = variables(
            [*(x for equation in body.eqns for x in equation.invars), *body.outvars]
        )
        self._uses, self._stacks_factors = Counter(operands), stacks_factors

    def sum_of(self, before: Var, after: Atom) -> Sum | None:
        """None unless a step only joins terms to this carry, and nothing else reads it."""
        dtype = aval(before).dtype
        for kind in (_ALL, _ANY) if dtype == jnp.bool_ else (_ADD,):
            operands = self._joined(kind, after, aval(before).shape)
            if self._uses[before] == 1 and len(operands) > 1 and any(x is before for x in operands):
                found = Sum(kind, [self._term(kind, x) for x in operands if x is not before])
                makers = (self._makers.get(x) for x in variables(found.accumulated))
                # A few cells of a table are better added to in place.
                return None if any(x and x.primitive.name in _WRITES for x in makers) else found
        return None

    def _joined(self, kind: Kind, x: Atom, shape: tuple[int, ...]) -> list[Atom]:
        """The operands of a tree of joins whose partial results nothing else reads."""
        found, pending = [], [x]
        while pending:
            x = pending.pop()
            maker = self._makers.get(x) if isinstance(x, Var) and self._uses[x] == 1 else None
            is_join = maker and maker.primitive.name in kind.joins
            if maker and is_join and all(aval(y).shape == shape for y in maker.invars):
                pending += maker.invars[::-1]
            else:
                found.append(x)
        return found

    def _term(self, kind: Kind, x: Atom) -> Term:
        """Look through linear equations, but only as far as a reduction or a product lies."""
        if not isinstance(x, Var) or (maker := self._makers.get(x)) is None:
            return Term(x)
        name, operands = maker.primitive.name, maker.invars
        is_inexact = jnp.issubdtype(aval(x).dtype, jnp.inexact)
        if name == "dot_general" and self._stacks_factors and is_inexact:
            return Term(x, maker)
        if name == "pad" and not (isinstance(operands[1], Literal) and operands[1].val == 0):
            return Term(x)
        is_cast = name == "convert_element_type" and jnp.issubdtype(aval(x).dtype, jnp.floating)
        if is_cast and jnp.issubdtype(source := aval(operands[0]).dtype, jnp.floating):
            is_cast = accumulator(source) == accumulator(aval(x).dtype)
        else:
            is_cast = False
        if self._uses[x] > 1 and not name.startswith("reduce_") and name not in _MOVES:
            return Term(x)
        if name not in (*kind.joins, *kind.passes) and not is_cast:
            return Term(x)
        parts = [self._term(kind, y) for y in operands[: 2 if name in kind.joins else 1]]
        is_useful = name.startswith("reduce_") or name in ("pad", "broadcast_in_dim")
        return Term(x, maker, parts) if is_useful or any(y.equation for y in parts) else Term(x)
