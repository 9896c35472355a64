"""Keep a function together until it is lowered, when its platform is known.

Its derivatives and its batched form are kept together likewise. So the rewriting sees the scans
that autodiff has made, and is never differentiated itself: it cannot change what a gradient means.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, Var, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from loopgrad.compiler.lowering.scans import rewrite
from loopgrad.compiler.lowering.scans.totals import with_totals_carried
from loopgrad.interop.kernels.derivations import spread, varying
from loopgrad.ops.fused import linking
from loopgrad.ops.tracing import equations
from loopgrad.ops.tracing.jax_internals import (
    holds_any_jaxpr,
    is_by_device,
    lower_locally,
    pruned,
    register_pruning,
    traced_locally,
    vary_alike,
    varying_like,
)


def staged(fn: Callable[..., Sequence[Array]], *args: Array) -> list[Array]:
    """`fn(*args)`, whose scans become kernels. `fn` holds no tracer."""
    return _bind(traced_locally(fn, *args), args)


def unstaged(equation: JaxprEqn, args: Sequence[Array]) -> Sequence[Array]:
    """`equations.bind`, which opens a staged function."""
    if equation.primitive is _staged_p:
        return equations.call(equation.params["jaxpr"], args, unstaged)
    return equations.bind(equation, args)


def _bind(traced: ClosedJaxpr, args: Sequence[Array]) -> list[Array]:
    """An argument that is returned stays itself, so that saving it for backward copies nothing."""
    jaxpr = traced.jaxpr
    known: dict[Var, Array] = dict(zip(jaxpr.invars, args, strict=True))
    new = {x: i for i, x in enumerate(jaxpr.outvars) if isinstance(x, Var) and x not in known}
    smaller, reads = pruned(traced, [i in new.values() for i in range(len(jaxpr.outvars))])
    if new:
        results = _staged_p.bind(*vary_alike(*compress(args, reads)), jaxpr=smaller)
        known.update(zip(sorted(new, key=new.__getitem__), results, strict=True))
    return equations.run((), known, jaxpr.outvars, equations.bind)


def _plain(*args: Array, jaxpr: ClosedJaxpr) -> list[Array]:
    return jaxpr_as_fun(jaxpr)(*args)


def _lower(platform: str, context: Any, *args: Any, jaxpr: ClosedJaxpr) -> Any:
    """XLA cannot divide a kernel among devices, and an export cannot hold one."""
    if any(x.sharding.mesh.explicit_axes for x in jaxpr.in_avals):  # New values would lack types.
        return mlir.lower_fun(_plain)(context, *args, jaxpr=jaxpr)
    takes_kernels = is_by_device(context) and linking.is_allowed(context)
    how = functools.partial(rewrite.bind, rewrite.Destination(platform, takes_kernels))

    def rewritten(*arrays: Array) -> list[Array]:
        return equations.call(with_totals_carried(equations.inlined(jaxpr, unstaged)), arrays, how)

    return lower_locally(rewritten, context, *args)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, jaxpr: ClosedJaxpr) -> Any:
    given = tuple(type(t) is not ad.Zero and t.dtype != jax.dtypes.float0 for t in tangents)
    count, trees = len(jaxpr.out_avals), []

    def forward(*args: Array) -> list[Array]:
        fn = varying(jaxpr_as_fun(jaxpr), args, given)
        results, linear = jax.linearize(fn, *compress(args, given))
        residuals, tree = jax.tree.flatten(linear)
        trees.append(tree)
        return [*results, *residuals]

    outputs = staged(forward, *primals)
    operands = outputs[count:], [*compress(tangents, given)]
    linear = traced_locally(lambda saved, ts: jax.tree.unflatten(trees[0], saved)(*ts), *operands)
    # A tangent that is always zero stays symbolic, since zero times infinity is NaN.
    reached = equations.downstream(linear.eqns, linear.jaxpr.invars[len(operands[0]) :])
    is_live = [isinstance(y, Var) and y in reached for y in linear.jaxpr.outvars]
    linear, reads = pruned(linear, is_live)
    pushed = spread(_bind(linear, [*compress([*operands[0], *operands[1]], reads)]), is_live)
    zeros = [ad.Zero(aval.to_tangent_aval()) for aval in jaxpr.out_avals]
    return outputs[:count], [z if t is None else t for t, z in zip(pushed, zeros, strict=True)]


def _transpose(cotangents: Sequence[Any], *args: Any, jaxpr: ClosedJaxpr) -> Sequence[Any]:
    given = [type(c) is not ad.Zero for c in cotangents]
    smaller, reads = pruned(jaxpr, given)
    read = [*compress(args, reads)]
    is_linear = tuple(map(ad.is_undefined_primal, read))

    def backward(known: list[Array | None], known_cotangents: list[Array]) -> Sequence[Array]:
        fn = varying(jaxpr_as_fun(smaller), known, is_linear)
        return jax.linear_transpose(fn, *compress(smaller.in_avals, is_linear))(known_cotangents)

    if True not in is_linear:
        return [None] * len(args)
    fixed = [None if ad.is_undefined_primal(x) else x for x in read]
    operands = fixed, [*compress(cotangents, given)]
    gradients = _bind(traced_locally(backward, *operands), jax.tree.leaves(operands))
    return spread(spread(gradients, is_linear), reads)


def _batch(args: Sequence[Array], axes: Sequence[int | None], *, jaxpr: ClosedJaxpr) -> Any:
    results = staged(jax.vmap(jaxpr_as_fun(jaxpr), tuple(axes)), *args)
    return results, [0] * len(results)


def _drop_unused(needed: list[bool], equation: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    smaller, reads = pruned(equation.params["jaxpr"], needed)
    kept = equation.replace(
        invars=[*compress(equation.invars, reads)],
        outvars=[*compress(equation.outvars, needed)],
        params={"jaxpr": smaller},
    )
    return reads, kept if any(needed) else None


_staged_p = Primitive("loopgrad_scans")
_staged_p.multiple_results = True
_staged_p.def_impl(_plain)
_staged_p.def_abstract_eval(lambda *avals, jaxpr: varying_like(jaxpr.out_avals, avals))
ad.primitive_jvps[_staged_p] = _jvp
ad.primitive_transposes[_staged_p] = _transpose
batching.primitive_batchers[_staged_p] = _batch
register_pruning(_staged_p, _drop_unused)
holds_any_jaxpr(_staged_p)
mlir.register_lowering(_staged_p, functools.partial(_lower, "other"))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_staged_p, functools.partial(_lower, _platform), platform=_platform)
