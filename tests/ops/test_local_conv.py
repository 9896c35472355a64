import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import loopgrad as lg
import loops
from checks import assert_same, doubles, randn

small, odd = st.integers(1, 4), st.sampled_from([1, 3, 5])


@given(st.integers(0, 3), st.sampled_from([1, 3, 16]), small, small, odd, odd)
@example(2, 16, 3, 4, 3, 5)  # deep and narrow: the kernels' gradient is a band of a product
@example(1, 2, 3, 4, 11, 9)  # too many taps to unroll
@example(1, 0, 2, 2, 3, 3)
@example(1, 2, 0, 2, 3, 3)
def test_matches_the_loop(batch, channels, h, w, kh, kw):
    args = doubles((batch, channels, h, w), (batch, h * w, kh, kw))
    assert_same(lg.local_conv, loops.local_conv, *args)


@pytest.mark.parametrize("channels", [1, 32])
def test_an_infinity_stays_inside_its_window(channels):
    x, kernels = randn(1, channels, 5, 6), randn(1, 30, 3, 3)
    with torch.no_grad():
        x[0, 0, 2, 5] = torch.inf
    got, want = lg.local_conv(x, kernels), loops.local_conv(x, kernels)
    assert torch.equal(got.isfinite(), want.isfinite())
    ours, theirs = (torch.autograd.grad(y.sum(), kernels)[0] for y in (got, want))
    assert torch.equal(ours.isfinite(), theirs.isfinite())


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((1, 23, 3, 3), r"\(1, 23, 3, 3\).*shape \(1, 24, 3, 3\)"),
        ((2, 24, 3, 3), r"shape \(1, 24, 3, 3\)"),
        ((1, 24, 2, 2), r"\(2, 2\).*odd"),
        ((1, 24, 9), r"`kernels` has shape \(1, 24, 9\)"),
    ],
)
def test_bad_kernels_are_named(shape, message):
    with pytest.raises(ValueError, match=message):
        lg.local_conv(randn(1, 2, 4, 6), randn(*shape))


def test_integers_are_refused():
    with pytest.raises(TypeError, match=r"`x` is int32.*float32"):
        lg.local_conv(torch.ones(1, 1, 1, 1).int(), torch.ones(1, 1, 1, 1).int())
