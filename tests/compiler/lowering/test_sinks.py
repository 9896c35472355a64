"""Sums and scatters that become kernels, with what feeds them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import lax

import checks
from loopgrad.compiler.lowering import sinks
from loopgrad.ops.tracing import equations
from vectorising import double, integers

pytestmark = pytest.mark.usefixtures("jax_on_the_cpu")


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(sinks, "_FEWEST_TERMS", 64)
    monkeypatch.setattr(sinks, "_LONGEST_SUM", 24)


def fused(fn, *args):
    """Its results, and the primitives that are left to XLA."""
    function = sinks.with_sinks_fused(jax.make_jaxpr(lambda *xs: [fn(*xs)])(*args))
    traced = equations.inlined(jax.make_jaxpr(function)(*args))
    live = equations.upstream(traced.eqns, traced.jaxpr.outvars)
    return jax.jit(function)(*args)[0], {x.primitive.name for x in live}


SINKS = {
    "a sum of gathered rows": lambda x, i: (x[i] * x[:30, None, :1]).sum(1),
    "a long sum": lambda x, i: (x[i] - 1).sum((0, 1)),
    "a product with a vector": lambda x, i: jnp.concatenate([x[i], x[i + 1]], 2) @ x[:2].ravel(),
    "batched dot products": lambda x, i: jnp.einsum("ijk,ik->ij", x[i], x[:30]),
    "a maximum": lambda x, i: jnp.where(x[i] > 0.5, x[i], -x[i]).argmax(1),
    "slices that overlap": lambda x, i: lax.scatter_add(
        x, i[:, :2] % 4, x[i, :5], lax.ScatterDimensionNumbers((1, 2), (), (0, 1))
    ),
    "a scatter": lambda x, i: x.at[2 * i].add(x[i] * 3, mode="drop"),
}


@pytest.mark.parametrize("name", SINKS)
def test_a_sink_takes_in_its_gathers(at_any_size, name):
    args = (
        jnp.asarray(np.random.rand(40, 9), np.float32),
        jnp.asarray(np.random.randint(39, size=(30, 4))),
    )
    got, left = fused(SINKS[name], *args)
    np.testing.assert_allclose(got, SINKS[name](*args), rtol=1e-5)
    assert "ffi_call" in left and not left & {"gather", "scatter-add", "dot_general"}


def test_a_long_sum_keeps_its_digits():
    x = jnp.full(1 << 22, 0.1)
    got, left = fused(lambda y: (y * y).sum(), x)
    assert "ffi_call" in left and abs(got / (0.01 * x.size) - 1) < 1e-5


def test_a_matmul_and_a_small_sum_are_left_to_xla():
    assert "ffi_call" not in fused(lambda x: (x @ x).sum(), jnp.ones((128, 128)))[1]


def messages(x, edges, w):
    out = torch.zeros_like(x)
    for k in range(len(edges)):
        here, there = edges[k]
        out[here] += torch.tanh(w @ (x[there] - x[here])) * x[there] + x[k * k % 7]
    return out


def test_a_loop_keeps_its_sums_for_backward_and_has_second_derivatives(
    at_any_size, vectorised_only, unchecked
):
    x, edges, w = double(7, 20), integers(0, 7, 30, 2), double(20)
    checks.assert_like_loop(messages, x, edges, w, op=(op := checks.strict(messages)))
    assert torch.autograd.gradgradcheck(lambda v: op(x, edges, v), w, fast_mode=True)
