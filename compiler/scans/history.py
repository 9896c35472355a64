"""The values of a scan's body at every step, computed for all steps at once."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, Var

from loopgrad.compiler.scans.equations import Atom, Bind, aval, upstream
from loopgrad.ops.pieces.dtypes import accumulator, widen

SUMS = ("add", "add_any")


@dataclass
class History:
    """A value is either `steady`, the same at each step, or has `rows`, one for each step."""

    equations: Sequence[JaxprEqn]
    length: int
    bind: Bind
    steady: dict[Var, Array] = field(default_factory=dict)
    rows: dict[Var, Array] = field(default_factory=dict)

    def has(self, x: Var) -> bool:
        return x in self.steady or x in self.rows

    def fill(self, wanted: Sequence[Atom]) -> None:
        """Compute these values. Every carry that they depend on must have its rows already."""
        for equation in upstream(self.equations, wanted, self.has):
            args = [self._held(x) for x in equation.invars]
            axes = [0 if self._varies(x) else None for x in equation.invars]
            if 0 in axes:
                results = jax.vmap(functools.partial(self.bind, equation), (axes,))(args)
            else:
                results = self.bind(equation, args)
            kept = self.rows if 0 in axes else self.steady
            kept.update(zip(equation.outvars, results, strict=True))

    def stacked(self, x: Atom) -> Array:
        """A value's rows, even if they are all alike."""
        self.fill([x])
        if self._varies(x):
            return self._held(x)
        return lax.broadcast(jnp.asarray(self._held(x), aval(x).dtype), (self.length,))

    def total(self, x: Atom) -> Array:
        """The sum of a value's rows, in the dtype for sums.

        A shared weight's gradient is a product at each step, and their sum is a single product.
        """
        makers = upstream(self.equations, [x], self.has)
        if not makers:
            return widen(self.stacked(x)).sum(0)
        name, operands, params = makers[-1].primitive.name, makers[-1].invars, makers[-1].params
        if name in SUMS and all(aval(part).shape == aval(x).shape for part in operands):
            return self.total(operands[0]) + self.total(operands[1])
        if name in ("transpose", "reshape", "squeeze"):
            return self.bind(makers[-1], [self.total(operands[0])])[0]
        if name != "dot_general":
            return widen(self.stacked(x)).sum(0)
        summed, batch = (
            [tuple(i + 1 for i in side) for side in axes] for axes in params["dimension_numbers"]
        )
        return lax.dot_general(
            self.stacked(operands[0]),
            self.stacked(operands[1]),
            (((0, *summed[0]), (0, *summed[1])), (batch[0], batch[1])),
            params["precision"],
            accumulator(aval(x).dtype),
        )

    def _varies(self, x: Atom) -> bool:
        return isinstance(x, Var) and x in self.rows

    def _held(self, x: Atom) -> Array:
        if isinstance(x, Literal):
            return x.val
        return self.rows[x] if x in self.rows else self.steady[x]
