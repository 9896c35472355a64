"""The values of a scan's body at every step, computed for all steps at once."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, Var

from loopgrad.ops.tracing import equations
from loopgrad.ops.tracing.equations import Atom, Bind, aval, upstream


@dataclass
class History:
    """A value is either `steady`, the same at each step, or has `rows`, one for each step."""

    equations: Sequence[JaxprEqn]
    length: int
    bind: Bind
    steady: dict[Var, Array]
    rows: dict[Var, Array]

    def has(self, x: Var) -> bool:
        return x in self.steady or x in self.rows

    def fill(self, wanted: Sequence[Atom]) -> None:
        """Compute these values. Every carry that they depend on must have its rows already."""
        for equation in upstream(self.equations, wanted, self.has):
            args = [self._held(x) for x in equation.invars]
            axes = [0 if self.varies(x) else None for x in equation.invars]
            if 0 in axes:  # It is batched first, since a kernel cannot be.
                batched = jax.vmap(functools.partial(equations.bind, equation), (axes,))
                results = equations.call(jax.make_jaxpr(batched)(args), args, self.bind)
            else:
                results = [*self.bind(equation, args)]
            kept = self.rows if 0 in axes else self.steady
            kept.update(zip(equation.outvars, results, strict=True))

    def stacked(self, x: Atom) -> Array:
        """A value's rows, even if they are all alike."""
        self.fill([x])
        if self.varies(x):
            return self._held(x)
        return lax.broadcast(jnp.asarray(self._held(x), aval(x).dtype), (self.length,))

    def varies(self, x: Atom) -> bool:
        return isinstance(x, Var) and x in self.rows

    def _held(self, x: Atom) -> Array:
        if isinstance(x, Literal):
            return x.val
        return self.rows[x] if x in self.rows else self.steady[x]
