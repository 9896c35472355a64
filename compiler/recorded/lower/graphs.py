"""A graph as a JAX function."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from loopgrad.compiler.recorded import primitives as p
from loopgrad.compiler.recorded.ir import Call, Graph, Value, operands, spelled, substitute
from loopgrad.compiler.recorded.lower.calls import apply
from loopgrad.compiler.recorded.lower.rules import NoRule
from loopgrad.interop.specs import Spec


def evaluate(graph: Graph, inputs: Sequence[Array], checks: list[Array]) -> list[Any]:
    known: dict[Any, Any] = dict(zip(graph.inputs, inputs, strict=True))
    known |= {
        x: jnp.from_dlpack(tensor.cpu().contiguous()) for x, tensor in graph.constants.items()
    }
    for call in graph.calls:
        results = _run(call, substitute(call.args, known.__getitem__), checks)
        known.update(
            zip(call.outs, results if call.grad else lax.stop_gradient(results), strict=True)
        )
    return [y and known[y] for y in graph.outputs]


def _run(call: Call, args: tuple[Any, ...], checks: list[Array]) -> list[Any]:
    if isinstance(call.op, p.Loop):
        return scan(call.op, args)
    if isinstance(call.op, p.Custom):
        *results, is_fine = _custom(call.op)(*args)
        checks.append(is_fine)
        return results
    return apply(call, args, checks)


def _all(checks: list[Array]) -> Array:
    return functools.reduce(jnp.logical_and, map(jnp.all, checks), jnp.array(True))


def scan(loop: p.Loop, arrays: Sequence[Array]) -> list[Array]:
    """Backward recomputes each iteration's cheap values, which is quicker than storing them."""
    first_row = loop.constants + loop.carries
    may_fail = any(map(p.may_fail, loop.body.calls))

    @functools.partial(jax.checkpoint, prevent_cse=False, policy=_is_costly)
    def step(state: Any, rows: Any) -> Any:
        carries, *checks = state
        outputs = evaluate(loop.body, [*arrays[: loop.constants], *carries, *rows], checks)
        return (outputs[: loop.carries], *[_all(checks)] * may_fail), outputs[loop.carries :]

    state = [*arrays[loop.constants : first_row]], *[jnp.array(True)] * may_fail
    (lasts, *checks), stacks = lax.scan(step, state, [*arrays[first_row:]], loop.length)
    return [*lasts, *stacks, _all(checks)]


def _is_costly(primitive: Any, *avals: Any, **_: Any) -> bool:
    """JAX fails to save a complex value."""
    is_real = not any(jnp.issubdtype(x.dtype, jnp.complexfloating) for x in avals)
    return is_real and primitive.name in ("dot_general", "conv_general_dilated", "lu", "cholesky")


def _custom(op: p.Custom) -> Any:
    count = len(op.differentiable)

    def forward(*arrays: Array) -> Any:
        outputs = evaluate(op.forward, arrays, checks := [])
        return (*outputs[:count], _all(checks)), outputs[count:]

    def backward(saved: Any, cotangents: Any) -> Any:
        """JAX's complex cotangents are the conjugates of torch's."""
        given = [g.conj() for g, kept in zip(cotangents, op.differentiable, strict=False) if kept]
        return tuple(g if g is None else g.conj() for g in evaluate(op.backward, saved + given, []))

    fn = jax.custom_vjp(lambda *arrays: forward(*arrays)[0])
    fn.defvjp(forward, backward)

    def run(*arrays: Array) -> list[Array]:
        pairs = zip(fn(*arrays), (*op.differentiable, False), strict=True)
        return [y if has_gradient else lax.stop_gradient(y) for y, has_gradient in pairs]

    return run


class Objections:
    """Why a call cannot be part of a loop in XLA. It finds out by tracing the call's rule."""

    def __init__(self) -> None:
        self._found: dict[Hashable, tuple[str | None, list[int]]] = {}

    def __call__(self, body: Graph) -> tuple[Call, str] | None:
        used = {*body.outputs, *[x for call in body.calls for x in operands(call.args)]} - {None}
        for call in body.calls:
            for graph in p.graphs_in(call.op):
                if isinstance(call.op, p.Custom) and (found := self(graph)):
                    return found
            if p.graphs_in(call.op):
                continue
            names = {x: x.meta for x in operands(call.args)}
            key = call.op, spelled(call.args, names), *[y and y.meta for y in call.outs]
            if key not in self._found:
                self._found[key] = _try(call)
            cause, missing = self._found[key]
            if cause or any(call.outs[i] in used for i in missing):
                return (
                    call,
                    cause or f"loopgrad has no rule for all the results of `{call.op.name}`",
                )
        return None


def _try(call: Call) -> tuple[str | None, list[int]]:
    """The objection, and the results that the rule does not give."""
    if call.op in (p.EXPECT_SHAPE, p.EXPECT_SHAPE_IF_USED):
        return "the shape of a tensor in it depends on data", []
    given: list[Value] = operands(call.args)

    def run(*arrays: Array) -> Any:
        return apply(call, substitute(call.args, dict(zip(given, arrays, strict=True)).get), [])

    try:
        with jax.enable_x64(True):
            results = jax.eval_shape(run, *[Spec(x.shape, x.meta.dtype).aval() for x in given])
    except Exception as error:
        what = str(error) if isinstance(error, NoRule) else "these arguments"
        return f"loopgrad has no rule for `{call.op.name}`{what and ' with '}{what}", []
    return None, [i for i, y in enumerate(results) if y is None]
