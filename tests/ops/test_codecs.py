import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loopgrad.ops import codecs
from loopgrad.ops.codecs import GROUP

BITS = [2, 4, 8]


def round_trip(x, bits, seed=0):
    codes, bounds, _ = codecs.quantise(jnp.asarray(x), jnp.int32(seed), bits)
    return np.asarray(codecs.dequantise(codes, bounds, x.dtype))


@given(st.integers(0, 99), st.sampled_from(BITS), st.integers(-30, 37), st.floats(-4, 4))
def test_signs_are_kept_and_errors_are_within_a_level(seed, bits, power, shift):
    x = np.random.default_rng(seed).normal(shift, 1, (3, GROUP)).astype(np.float32)
    x[1], x[2, ::3] = np.maximum(x[1], 0), 0
    x *= np.float32(10.0**power)
    y = round_trip(x, bits, seed)
    np.testing.assert_array_equal(y > 0, x > 0)
    assert (y[x == 0] == 0).all()
    for row, rounded in zip(x.astype(float), y.astype(float), strict=True):
        assert row.min() <= rounded.min() <= rounded.max() <= row.max()
        assert np.abs(row - rounded).max() <= 1.01 * np.ptp(row) / max(1, 2**bits - 4)


@pytest.mark.slow
def test_two_bits_come_near_the_best_levels_for_a_normal_distribution():
    x = np.random.default_rng(0).normal(size=(20, GROUP)).astype(np.float32)
    assert np.square(round_trip(x, 2) - x).mean() < 0.14  # The best fixed levels leave 0.1175.


@pytest.mark.slow
@pytest.mark.parametrize("bits", [4, 8])
def test_rounding_is_right_on_average(bits):
    row = np.random.default_rng(0).normal(size=GROUP).astype(np.float32)
    rounded = round_trip(np.tile(row, (4000, 1)), bits)
    assert np.abs(rounded.mean(0) - row).max() < 0.1 * np.abs(rounded - row).max()


@pytest.mark.slow
@pytest.mark.parametrize("values", [[0], [3.5], [-1], [0, 1.25], [-1, 0, 1]])
def test_masks_and_constants_are_exact(values):
    x = np.resize(np.float32(values), (1, GROUP))
    np.testing.assert_array_equal(round_trip(x, 2), x)


@pytest.mark.parametrize("bits", [1, *BITS])
def test_packing_against_a_loop(bits):
    codes = np.random.default_rng(0).integers(0, 2**bits, (2, GROUP))
    width = GROUP * bits // 8
    want = np.zeros((2, width), int)
    for (row, column), code in np.ndenumerate(codes):
        want[row, column % width] += code << (bits * (column // width))
    packed = codecs.pack(jnp.asarray(codes), bits)
    np.testing.assert_array_equal(packed, want)
    np.testing.assert_array_equal(codecs.unpack(packed, bits), codes)


def test_bfloat16_neither_overflows_nor_vanishes():
    x = np.float32([np.finfo(np.float32).max, -2e-38, 0, np.inf, np.nan, 1.5])
    np.testing.assert_allclose(np.float32(codecs.to_bfloat16(jnp.asarray(x))), x, rtol=2**-7)
