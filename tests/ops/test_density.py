import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import loopgrad as lg
import loops
from checks import assert_same, doubles, randn
from loopgrad.interop.kernels import call


@given(st.integers(1, 50), st.integers(0, 9), st.floats(0.05, 3))
@example(7001, 256, 0.3)  # several steps and a remainder
@example(4096, 256, 0.3)  # several steps and none
def test_matches_the_loop(samples, points, bandwidth):
    args = doubles((samples,), (points,))
    assert_same(lg.kde, loops.kde, *args, args[0].new_tensor(bandwidth).requires_grad_())


def test_a_number_as_bandwidth_is_exact_in_float64_and_compiles_once():
    args = doubles((9,), (4,))
    lg.kde(*args, 0.2)
    traces = call.specialise.cache_info().misses
    for bandwidth in (0.1, 1, np.float64(0.7)):
        assert_same(lg.kde, loops.kde, *args, bandwidth, tol=1e-13)
    assert call.specialise.cache_info().misses == traces


def test_data_far_from_zero_keeps_its_digits():
    samples, points = (x.detach() * 0.05 + 3000 for x in (randn(200), randn(9)))
    want = loops.kde(samples.double(), points.double(), 0.01).float()
    torch.testing.assert_close(lg.kde(samples, points, 0.01), want, rtol=1e-4, atol=1e-5)


def test_float16_takes_more_samples_than_it_can_count():
    samples = torch.zeros(100_000, dtype=torch.float16)
    assert lg.kde(samples, samples[:1], 1.0).item() == pytest.approx(0.3989, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("order", [0, 1, 2, 3])
@pytest.mark.usefixtures("cpu_forms")
def test_memory_is_linear(order):
    def loss(x):
        return jnp.square(lg.kde(x, x, 0.3)).sum()

    for _ in range(order):
        loss = (lambda f: lambda x: jnp.square(jax.grad(f)(x)).sum())(loss)
    n = 100_000
    compiled = jax.jit(loss).lower(jax.ShapeDtypeStruct((n,), jnp.float32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 200 * 4 * n


@pytest.mark.parametrize("bandwidth", [0, -1.0, float("nan"), torch.tensor(-1.0)])
def test_a_bandwidth_that_is_not_positive_is_named(bandwidth):
    with pytest.raises(ValueError, match=r"`bandwidth` is (0|-1\.0|nan)"):
        lg.kde(randn(3), randn(2), bandwidth)


def test_a_traced_negative_bandwidth_gives_nan():
    assert jnp.isnan(jax.jit(lg.kde)(jnp.ones(3), jnp.ones(2), -1.0)).all()


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(3, 1), (2,), ()], r"`samples` has shape \(3, 1\)"),
        ([(3,), (), ()], r"`points` has shape \(\)"),
        ([(0,), (2,), ()], "`samples` is empty"),
        ([(3,), (2,), (2,)], r"`bandwidth` has shape \(2,\)"),
    ],
)
def test_bad_shapes_are_named(shapes, message):
    with pytest.raises(ValueError, match=message):
        lg.kde(*(torch.ones(shape) for shape in shapes))


@pytest.mark.kernel
def test_float32_keeps_its_digits_in_the_tails():
    points = torch.linspace(0, 13, 5001, device=randn().device)
    got, want = (lg.kde(x[:1], x, 1.0) for x in (points, points.double()))
    # Rounding the square alone costs a digit for every tenfold of it.
    assert ((got / want - 1).abs() <= 4e-7 * (1 + points**2 / 2)).all()
    far = lg.kde(points[:1], points.new_tensor([14, 1e30, torch.inf, torch.nan]), 1.0)
    torch.testing.assert_close(
        far, far.new_tensor([0, 0, 0, torch.nan]), rtol=0, atol=0, equal_nan=True
    )


def test_an_infinite_sample_adds_nothing_to_a_value_or_a_gradient():
    samples, points = doubles((20,), (5,))

    def with_infinity(samples, points):
        return 21 * lg.kde(torch.cat([samples, samples.new_tensor([torch.inf])]), points, 0.4)

    assert_same(with_infinity, lambda *args: 20 * lg.kde(*args, 0.4), samples, points)
