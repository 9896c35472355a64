"""A staged function is, under every transform, the function itself."""

import functools
import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from checks import run_python
from loopgrad.compiler.lowering.scans.staged import staged

ARGS = np.linspace(0.2, 0.9, 10, dtype=np.float32).reshape(5, 2), np.float32([0.5, -0.3])


def recur(xs, gate):
    last, hs = lax.scan(lambda h, x: (jnp.sin(gate * h) + x,) * 2, gate, xs)
    return [hs, last, hs, gate, (hs > 0.5).sum(), jnp.float32(2)]


def loss(fn, *args):
    return sum(jnp.square(y).sum() for y in fn(*args))


def assert_same(transform, fn=recur, args=ARGS):
    got, want = (jax.jit(transform(f))(*args) for f in (functools.partial(staged, fn), fn))
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6), got, want)


@pytest.mark.parametrize("modes", [*itertools.product([jax.jacfwd, jax.jacrev], repeat=2)])
def test_second_derivatives(modes):
    assert_same(lambda f: modes[0](modes[1](functools.partial(loss, f), (0, 1)), (0, 1)))


def test_values_under_vmap_and_gradients_under_checkpoint():
    assert_same(lambda f: jax.vmap(f, (None, 1)), args=(ARGS[0], ARGS[0].T))
    assert_same(lambda f: jax.grad(jax.checkpoint(functools.partial(loss, f))))


def test_a_zero_that_is_symbolic_never_meets_an_infinite_slope():
    def fn(x, y):
        return [2 * x, jnp.sqrt(y), y - y]

    args = np.float32(1), np.float32(0)
    assert_same(lambda f: jax.grad(lambda x, y: f(x, jnp.sqrt(y))[0], (0, 1)), fn, args)
    assert_same(lambda f: jax.jacfwd(lambda x, y: jnp.sqrt(f(x, y)[2]) + x), fn, args)


@pytest.mark.usefixtures("cpu_forms")
def test_an_export_keeps_its_loop_for_both_platforms():
    fn = jax.jit(functools.partial(staged, recur))
    exported = jax.export.export(fn, platforms=["cpu", "cuda"])(*ARGS)
    assert "stablehlo.while" in exported.mlir_module()
    assert "stablehlo.while" not in fn.lower(*ARGS).as_text()
    np.testing.assert_allclose(exported.call(*ARGS)[0], recur(*ARGS)[0], rtol=1e-5)


@pytest.mark.slow
def test_a_sharded_batch_stays_where_it_is():
    run_python(Path(__file__).with_name("sharded.py"), JAX_PLATFORMS="cpu")
