"""What forward keeps of a scan, so that backward need not run it again.

Backward recomputes what is cheap from what is kept, since memory is the scarcer thing in a kernel.
"""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Var

from loopgrad.compiler.scans.staged import staged, unstaged
from loopgrad.interop.kernels.derivations import Flags, Vjp, spread, varying
from loopgrad.interop.kernels.kernel import CACHE_SIZE, Kernel
from loopgrad.interop.specs import Flat, Specs
from loopgrad.ops.pieces import equations
from loopgrad.ops.pieces.equations import SMALL_PART, Atom, Loop

_COSTLY = "dot_general", "conv_general_dilated", "lu", "cholesky"


def recomputed(step: Callable[..., Any]) -> Callable[..., Any]:
    """A scan's step that keeps only its carries, its products, and what it reads of a table."""
    return jax.checkpoint(step, prevent_cse=False, policy=_is_kept)


def _is_kept(primitive: Any, *avals: Any, **params: Any) -> bool:
    """JAX fails to keep a complex value."""
    if any(jnp.issubdtype(x.dtype, jnp.complexfloating) for x in avals):
        return False
    if primitive.name in ("gather", "dynamic_slice"):
        slices = math.prod(avals[1].shape[:-1]) if primitive.name == "gather" else 1
        return SMALL_PART * slices * math.prod(params["slice_sizes"]) <= avals[0].size
    return primitive.name in _COSTLY


class Halves:
    """A kernel's forward, which also gives its scans' residuals, and the backward that takes them.

    All that lies outside the scans is computed again in backward, from the inputs.
    """

    def __init__(self, kernel: Kernel, wanted: Flags) -> None:
        self._kernel, self._wanted = kernel, wanted
        self.forward = self._derived(self._forward, kernel.inputs, ())
        self.backward = functools.cache(self._backward)

    def _derived(self, fn: Flat, inputs: Specs, derivations: tuple[Vjp, ...]) -> Kernel:
        old = self._kernel
        return Kernel(
            functools.partial(staged, fn), inputs, old.target, old.width, old.call, derivations
        )

    def _forward(self, *inputs: Array) -> list[Array]:
        kernel, count = self._kernel, len(self._kernel.outputs)

        def linearised(inputs: Sequence[Array], tangents: Sequence[Array]) -> list[Array]:
            def run(*chosen: Array) -> tuple[list[Array], list[Array]]:
                results = varying(kernel.function, inputs, self._wanted)(*chosen)
                return [*compress(results, kernel.differentiable)], results

            _, linear, results = jax.linearize(run, *compress(inputs, self._wanted), has_aux=True)
            return [*results, *linear(*tangents)]

        traced = jax.make_jaxpr(linearised)(inputs, [*compress(inputs, self._wanted)])
        self._traced = traced = equations.inlined(traced, unstaged)
        tangents = equations.downstream(traced.eqns, traced.jaxpr.invars[len(inputs) :])
        scanned = {y for x in traced.eqns for y in _recurrent(x)} - tangents
        self._pushed = traced.jaxpr.outvars[count:]
        needed = equations.upstream(traced.eqns, self._pushed, scanned.__contains__)
        read = equations.variables([x for equation in needed for x in equation.invars])
        self._residuals = [x for x in dict.fromkeys(read) if x in scanned]
        known = dict(zip(traced.jaxpr.invars, inputs, strict=False))
        return self._run(known, [*traced.jaxpr.outvars[:count], *self._residuals])

    def _run(self, known: dict[Var, Any], wanted: Sequence[Atom]) -> list[Array]:
        known = known | dict(zip(self._traced.jaxpr.constvars, self._traced.consts, strict=True))
        needed = equations.upstream(self._traced.eqns, wanted, known.__contains__)
        return equations.run(needed, known, wanted, equations.bind)

    def _backward(self, asked: Flags, given: Flags) -> Kernel:
        """From the inputs, the residuals and the `given` cotangents to the `asked` gradients."""
        kernel, count = self._kernel, len(self._wanted)
        names = [*self._traced.jaxpr.invars[:count], *self._residuals]
        pushed = [*compress(self._pushed, compress(given, kernel.differentiable))]

        def backward(*args: Array) -> list[Array]:
            def linear(*tangents: Array) -> list[Array]:
                known = dict(zip(names, args, strict=False))
                known.update(zip(self._traced.jaxpr.invars[count:], tangents, strict=True))
                return self._run(known, pushed)

            # Torch's complex gradients are the conjugates of JAX's.
            pull_back = jax.linear_transpose(linear, *compress(args, self._wanted))
            gradients = pull_back([x.conj() for x in args[len(names) :]])
            return [x.conj() for x in compress(spread(gradients, self._wanted), asked)]

        saved = *kernel.inputs, *self.forward.outputs[len(kernel.outputs) :]
        return self._derived(
            backward, (*saved, *compress(kernel.outputs, given)), (Vjp(asked, given),)
        )


@functools.lru_cache(CACHE_SIZE)
def halves_of(kernel: Kernel, wanted: Flags) -> Halves | None:
    """None if the kernel has no scan whose values backward needs."""
    if not any(map(_recurrent, equations.inlined(kernel.traced, unstaged).eqns)):
        return None
    halves = Halves(kernel, wanted)
    return halves if len(halves.forward.outputs) > len(kernel.outputs) else None


def _recurrent(equation: JaxprEqn) -> list[Var]:
    """The results of a scan that depend on its carries. The others need no loop."""
    if equation.primitive.name != "scan":
        return []
    loop = Loop.of(equation)
    carried = equations.downstream(loop.body.eqns, loop.split(loop.body.invars)[1])
    pairs = enumerate(zip(equation.outvars, loop.body.outvars, strict=True))
    return [y for i, (y, x) in pairs if i < loop.carries or (isinstance(x, Var) and x in carried)]
