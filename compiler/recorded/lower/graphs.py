"""A graph as a JAX function."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from torch import Tensor

from loopgrad.compiler.ir import primitives as p
from loopgrad.compiler.ir.graphs import Call, Graph, substitute
from loopgrad.compiler.lowering.calls import apply
from loopgrad.compiler.lowering.scans.residuals import recomputed, scan_in_stretches


def evaluate(graph: Graph, inputs: Sequence[Array], checks: list[Array]) -> list[Any]:
    known: dict[Any, Any] = dict(zip(graph.inputs, inputs, strict=True))
    known |= {x: _constant(tensor) for x, tensor in graph.constants.items()}
    for call in graph.calls:
        results = _run(call, substitute(call.args, known.__getitem__), checks)
        known.update(
            zip(call.outs, results if call.grad else lax.stop_gradient(results), strict=True)
        )
    return [y and known[y] for y in graph.outputs]


def _constant(tensor: Tensor) -> Array:
    """By way of NumPy, so that it is bound to no device."""
    return jnp.asarray(np.array(jnp.from_dlpack(tensor.cpu().contiguous())))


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
    first_row = loop.constants + loop.carries

    @recomputed
    def step(state: Any, rows: Any) -> Any:
        carries, *checks = state
        outputs = evaluate(loop.body, [*arrays[: loop.constants], *carries, *rows], checks)
        nexts = outputs[: loop.carries]
        if loop.is_padded:
            nexts = [jnp.where(rows[-1], *pair) for pair in zip(nexts, carries, strict=True)]
        return (nexts, *[_all(checks)] * loop.has_checks), outputs[loop.carries :]

    state: Any = [*arrays[loop.constants : first_row]], *[jnp.array(True)] * loop.has_checks
    run: Any = scan_in_stretches if loop.device.type == "cpu" else lax.scan
    (lasts, *checks), stacks = run(step, state, [*arrays[first_row:]], loop.length, loop.reverse)
    return [*lasts, *stacks, _all(checks)]


def _custom(op: p.Custom) -> Any:
    count = len(op.differentiable)

    def forward(*arrays: Array) -> Any:
        outputs = evaluate(op.forward, arrays, checks := list[Array]())
        saved = outputs[count : len(outputs) - len(op.context.values)]
        return (*outputs[:count], _all(checks)), saved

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
