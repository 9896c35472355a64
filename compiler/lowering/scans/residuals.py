"""What forward keeps of a scan or a long reduction, so that backward need not run it again.

Backward recomputes what is cheap from what is kept, since memory is the scarcer thing in a kernel.
"""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from loopgrad.compiler.lowering.scans.staged import staged, unstaged
from loopgrad.compiler.lowering.sinks import is_long_reduction
from loopgrad.interop.kernels.derivations import Flags, Vjp, spread, varying
from loopgrad.interop.kernels.kernel import CACHE_SIZE, Kernel
from loopgrad.interop.specs import Flat, Specs
from loopgrad.ops.fused.arithmetic import ELEMENTWISE
from loopgrad.ops.fused.views import VIEWS
from loopgrad.ops.tracing import equations
from loopgrad.ops.tracing.equations import SMALL_PART, Atom, Loop, aval, reads_a_table

_COSTLY = "dot_general", "conv_general_dilated", "lu", "cholesky"

# A stack of this size is out of the cache by the time of backward. To store and to load one of its
# elements takes about as long as this many ops.
LARGE_STACK_BYTES, _CHEAP = 4 << 20, 24
_OPS_OF = dict.fromkeys(("exp", "log", "tanh", "logistic", "pow", "loopgrad_mended"), 12)
# These mark sums of probabilities, such as `logsumexp`. Backward exponentiates the differences of
# large numbers there, so what it is given may not be rounded.
_IN_LOG_SPACE = frozenset(("reduce_max", "log1p"))
_STRETCHES = *range(16, 33), *range(15, 7, -1)


def recomputed(step: Callable[..., Any]) -> Callable[..., Any]:
    """A scan's step that keeps only its carries, products, long sums, and reads of a table."""
    return jax.checkpoint(step, prevent_cse=False, policy=_is_kept)


def scan_in_stretches(
    step: Callable[..., Any], state: Any, stacks: Sequence[Array], length: int, reverse: bool
) -> Any:
    """`lax.scan` of a `recomputed` step, for a CPU.

    Where a step is cheaper to take than its carries are to store and to load, only the carries at
    the start of each stretch are kept. Backward's kernel takes a stretch again, within the cache.
    """
    rows = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in stacks]
    carries = jax.tree.leaves(state)
    is_large = length * sum(x.size * x.dtype.itemsize for x in carries) >= LARGE_STACK_BYTES
    if not is_large or _ops(jax.make_jaxpr(step)(state, rows)) > _CHEAP * sum(
        x.size for x in carries
    ):
        return lax.scan(step, state, stacks, length, reverse)
    size = next((n for n in _STRETCHES if not length % n), length)
    stretch = functools.partial(lax.scan, step, length=size, reverse=reverse)
    grouped = [x.reshape(length // size, size, *x.shape[1:]) for x in stacks]
    whole = jax.checkpoint(stretch, prevent_cse=False)
    state, results = lax.scan(whole, state, grouped, length // size, reverse)
    return state, [lax.collapse(y, 0, 2) for y in results]


def _ops(step: ClosedJaxpr) -> float:
    """About as many plain ops on elements as a step takes in a kernel."""
    total = 0.0
    for equation in equations.inlined(step).eqns:
        name, sizes = equation.primitive.name, [aval(x).size for x in equation.outvars]
        if name in _OPS_OF or name in ELEMENTWISE or name.startswith("reduce_"):
            total += _OPS_OF.get(name, 1) * max(*sizes, aval(equation.invars[0]).size)
        elif name not in (*VIEWS, "stop_gradient", "loopgrad_opaque") or reads_a_table(equation):
            return math.inf
    return total


def _is_kept(primitive: Any, *avals: Any, **params: Any) -> bool:
    """JAX fails to keep a complex value."""
    if any(jnp.issubdtype(x.dtype, jnp.complexfloating) for x in avals):
        return False
    if primitive.name in ("gather", "dynamic_slice"):
        slices = math.prod(avals[1].shape[:-1]) if primitive.name == "gather" else 1
        return SMALL_PART * slices * math.prod(params["slice_sizes"]) <= avals[0].size
    if primitive.name in ("reduce_sum", "reduce_max", "reduce_min"):
        return math.prod(avals[0].shape[axis] for axis in params["axes"]) >= SMALL_PART
    if primitive.name == "custom_jvp_call" and avals:  # such as `logsumexp`
        return SMALL_PART * sum(y.size for y in params["call_jaxpr"].out_avals) <= avals[0].size
    return primitive.name in _COSTLY


class Halves:
    """A kernel's forward, which also gives its scans' residuals, and the backward that takes them.

    On a CPU it gives the results of long reductions too. Backward computes all else again.
    """

    def __init__(self, kernel: Kernel, wanted: Flags) -> None:
        self._kernel, self._wanted = kernel, wanted
        self.forward = self._derived(self._forward, kernel.inputs, ())
        self.backward = functools.cache(self._backward)
        self.bears_rounding = not _IN_LOG_SPACE & equations.primitives_in(kernel.traced.jaxpr)

    def _derived(self, fn: Flat, inputs: Specs, derivations: tuple[Vjp, ...]) -> Kernel:
        old = self._kernel
        has_scans = "scan" in equations.primitives_in(old.traced.jaxpr)
        return Kernel(
            functools.partial(staged, fn) if has_scans else fn,
            inputs,
            old.target,
            old.width,
            old.call,
            derivations,
        )

    def _forward(self, *inputs: Array) -> list[Array]:
        kernel, count = self._kernel, len(self._kernel.outputs)

        def linearised(inputs: Sequence[Array], tangents: Sequence[Array]) -> list[Array]:
            def run(*chosen: Array) -> tuple[list[Array], list[Array]]:
                results = varying(kernel.function, inputs, self._wanted)(*chosen)
                return [*compress(results, kernel.differentiable)], [*results]

            _, linear, results = jax.linearize(run, *compress(inputs, self._wanted), has_aux=True)
            return [*results, *linear(*tangents)]

        traced = jax.make_jaxpr(linearised)(inputs, [*compress(inputs, self._wanted)])
        self._traced = traced = equations.inlined(traced, unstaged)
        tangents = equations.downstream(traced.eqns, traced.jaxpr.invars[len(inputs) :])
        scanned = {y for x in traced.eqns for y in _kept(x, kernel)} - tangents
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
    """None if the kernel has nothing to keep that backward needs."""
    every = equations.each_in(kernel.traced.jaxpr)
    if not any(x.primitive.name == "scan" or _kept(x, kernel) for x in every):
        return None
    halves = Halves(kernel, wanted)
    return halves if len(halves.forward.outputs) > len(kernel.outputs) else None


def _kept(equation: JaxprEqn, kernel: Kernel) -> list[Var]:
    """Of a scan, those are the results that depend on its carries. The others need no loop."""
    if equation.primitive.name != "scan":
        is_kept = kernel.target.device.type == "cpu" and is_long_reduction(equation)
        return [*equation.outvars] * is_kept
    loop = Loop.of(equation)
    carried = equations.downstream(loop.body.eqns, loop.split(loop.body.invars)[1])
    pairs = enumerate(zip(equation.outvars, loop.body.outvars, strict=True))
    return [y for i, (y, x) in pairs if i < loop.carries or (isinstance(x, Var) and x in carried)]
