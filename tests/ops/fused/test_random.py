"""A kernel gives what `lax.scan` does, for random bodies and for their backward."""

import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from random_scans import random_scan
from scans import TARGETS, assert_close, assert_same, noise, scanned, with_gradients, with_kernels

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize("target", TARGETS)
@given(seed=st.integers(0, 10**6))
def test_random_bodies(target, seed):
    fn, shapes = random_scan(seed)
    fn, args = with_gradients(fn), noise(*shapes, seed=seed)
    got, _ = with_kernels(fn, target, *args)
    try:
        assert_close(got, jax.jit(fn)(*args), 1e-3, 1e-4)
    except AssertionError:  # JAX 0.10.2 compiles about one in 300 of these wrongly, so ask again.
        with jax.disable_jit():
            assert_close(got, fn(*args), 1e-3, 1e-4)


@pytest.mark.parametrize("target", TARGETS)
def test_lanes_that_read_a_shared_value_in_another_shape(target):
    step = scanned(lambda h, x: h / 2 + x.reshape(h.shape))
    (program,) = assert_same(step, target, *noise((37, 20), (4, 20, 37)))
    assert program.lanes == (37, 20)
