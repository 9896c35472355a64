"""A kernel gives what `lax.scan` does, for random bodies and for their backward."""

import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from random_scans import random_scan
from scans import TARGETS, assert_same, noise, scanned, with_gradients

pytestmark = pytest.mark.kernel


def assert_right(seed, target):
    fn, shapes = random_scan(seed)
    assert_same(with_gradients(fn), target, *noise(*shapes, seed=seed), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("target", TARGETS)
@given(seed=st.integers(0, 10**6))
def test_random_bodies(target, seed):
    assert_right(seed, target)


@pytest.mark.parametrize("target", TARGETS)
def test_lanes_that_read_a_shared_value_in_another_shape(target):
    step = scanned(lambda h, x: h / 2 + jnp.cumsum(x, 1).reshape(h.shape))
    (program,) = assert_same(step, target, *noise((37, 20), (4, 20, 37)))
    assert program.lanes == (37, 20)
