"""Run by `test_staged.py`, in a process whose CPU counts as two devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, NamedSharding

from loopgrad.compiler.lowering.scans.staged import staged

jax.config.update("jax_num_cpu_devices", 2)
XS, WEIGHT = (np.random.default_rng(0).normal(size=x).astype("f") for x in [(9, 4, 3), (3, 3)])
BY_BATCH = jax.P(None, "batch")


def recur(xs, weight):
    first = (
        jnp.zeros(xs.shape[1:], out_sharding=jax.typeof(xs[0]).sharding)
        if jax.typeof(xs).sharding.mesh.explicit_axes
        else jnp.zeros(xs.shape[1:])
    )
    return [lax.scan(lambda h, x: (jnp.tanh(h @ weight + x),) * 2, first, xs)[1]]


def gradients(fn):
    return jax.jit(jax.grad(lambda *args: jnp.square(fn(*args)[0]).sum(), (0, 1)))


def check(fn, xs, has_kernels):
    for got, want in zip(gradients(fn)(xs, WEIGHT), gradients(recur)(XS, WEIGHT), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)
    text = gradients(fn).lower(xs, WEIGHT).compile().as_text()
    assert ("loopgrad_scan" in text and "while(" not in text) == has_kernels
    assert "all-gather" not in text


ours = functools.partial(staged, recur)
mesh = jax.make_mesh((2,), ("batch",), (AxisType.Auto,))
spread = jax.device_put(XS, NamedSharding(mesh, BY_BATCH))
check(ours, spread, has_kernels=False)
by_device = jax.shard_map(ours, mesh=mesh, in_specs=(BY_BATCH, jax.P()), out_specs=[BY_BATCH])
check(by_device, spread, has_kernels=True)
with jax.set_mesh(jax.make_mesh((2,), ("batch",), (AxisType.Explicit,))):
    spread = jax.device_put(XS, BY_BATCH)
    by_device = jax.shard_map(ours, in_specs=(BY_BATCH, jax.P()), out_specs=[BY_BATCH])
    check(by_device, spread, has_kernels=True)
    np.testing.assert_allclose(jax.jit(ours)(spread, WEIGHT), recur(XS, WEIGHT), atol=1e-5)
