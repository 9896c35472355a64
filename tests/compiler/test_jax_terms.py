"""Loops that are written with `jnp` and `.at`, and are given JAX arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import loopgrad as lg
from checks import strict


def fills(x):
    out, h = 0 * x, 0 * x[0]
    for t in range(len(x)):
        h = jnp.tanh(0.9 * h + x[t])
        out = out.at[t].set(h)
    return out


def stacks(x):
    h, states = jnp.zeros(x.shape[1], x.dtype), []
    for t, row in enumerate(x):
        h = jax.nn.sigmoid(jnp.dot(x[:4].T, h) + row * (t / 7)) - h.max(axis=0)
        states.append(h.astype(jnp.float32))
    return jnp.stack(states, axis=1)


def never_changes_in_place(x):
    total = first = jnp.sin(x[0])
    for row in x:
        total += row
    return total * first


def tiles(x):
    out = jnp.ones_like(x)
    for i in range(len(x) - 2):
        for j in range(3):
            out = out.at[i : i + 2, j].add(x[i + 1, j] * jnp.arange(2))
    return out


def clamps_and_drops(x):
    out, cells = jnp.zeros(5), (3 * x[:, 0]).astype(int)
    for t in range(len(x)):
        out = out.at[cells[t] + 3].add(x[t + 2, 1] * x[50 * cells[t], 2])
    return out


def promotes_as_jax_does(x):
    total = x[0].astype(jnp.bfloat16)
    for t in range(len(x)):
        total = jnp.where(t % 2, total * 0.5, total) + jnp.where(x[t] > 0, 0.25, -0.25)
    return total


def starts_from_a_number(x):
    total = 0.0
    for i in range(len(x)):
        total = total + jnp.sum(x[i] ** 2) * (x[i, 0] > 0)
    return total


@pytest.mark.parametrize(
    "loop",
    [
        fills,
        stacks,
        never_changes_in_place,
        tiles,
        clamps_and_drops,
        promotes_as_jax_does,
        starts_from_a_number,
    ],
)
def test_it_is_folded_and_means_what_jax_means(loop):
    op, x = strict(loop), jax.random.normal(jax.random.key(0), (12, 4))
    got, want = op(x), loop(x)
    assert got.dtype == want.dtype
    np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=1e-5, atol=1e-5)
    ours, theirs = (jax.grad(lambda x, f=f: jnp.sin(f(x)).sum().astype(float)) for f in (op, loop))
    np.testing.assert_allclose(jax.jit(ours)(x), theirs(x), rtol=1e-4, atol=1e-5)
    assert len(str(jax.make_jaxpr(op)(jnp.ones((1000, 4)))).splitlines()) < 400


def test_a_side_effect_of_jaxs_is_left_to_the_plain_loop():
    seen = []

    def chatty(x):
        for t in range(len(x)):
            jax.debug.callback(seen.append, t)
            x = jnp.sin(x)
        return x

    with pytest.warns(lg.CompileWarning):
        lg.compile(chatty)(jnp.ones(5))
    assert len(seen) == 5
