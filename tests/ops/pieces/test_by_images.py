import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from loopgrad.ops.pieces.by_images import by_images


def waves(x, phases):
    return (x[:, :, None] * jnp.sin(phases * phases[:, ::-1])[:, None]).cumsum(1)


def stepped(x, phases):
    return by_images(waves, waves, x, phases, work=1 << 18)  # two images to a step


@pytest.mark.slow
@pytest.mark.parametrize("modes", list(itertools.product([jax.jacfwd, jax.jacrev], repeat=2)))
def test_mixed_derivatives_are_those_of_the_whole_batch(modes):
    random = np.random.default_rng(0)
    x, phases = (jnp.asarray(random.normal(size=(3, n)), jnp.float32) for n in (2, 4))

    def third(fn):
        derivative = jax.grad(lambda *args: jnp.square(fn(*args)).sum(), (0, 1))
        for mode in modes:
            derivative = mode(derivative, (0, 1))
        return jax.tree.leaves(jax.jit(derivative)(x, phases))

    for got, want in zip(third(stepped), third(waves), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-3)
