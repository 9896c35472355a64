import math

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import loopgrad as lg
import loops
from checks import assert_same, doubles, randn
from strategies import for_axes, windows

small, odd = st.integers(1, 4), st.sampled_from([1, 3, 5])


@pytest.mark.slow
@given(st.integers(0, 3), st.sampled_from([1, 3, 16]), small, small, odd, odd)
@example(2, 16, 3, 4, 3, 5)
@example(1, 35, 2, 2, 3, 1)
@example(1, 2, 3, 4, 11, 9)  # too many taps to unroll
@example(1, 0, 2, 2, 3, 3)
@example(1, 2, 0, 2, 3, 3)
def test_matches_the_loop(batch, channels, h, w, kh, kw):
    args = doubles((batch, channels, h, w), (batch, h * w, kh, kw))
    assert_same(lg.local_conv, loops.local_conv, *args)


@given(windows(), st.integers(0, 2), st.integers(1, 3), st.integers(1, 2))
@example(((7,), (3,), (5,), (), (2,)), 1, 1, 1)  # a stride that leaves pixels unread
def test_groups_strides_and_dilations_in_any_dimension(window, batch, groups, channels):
    sizes, kernel, stride, _, dilation = window
    positions = math.prod(-(-n // s) for n, s in zip(sizes, stride, strict=True))
    kernels = batch, groups, positions, *(k | 1 for k in kernel)
    assert_same(
        lambda x, k: lg.local_conv(x, k, stride=stride, dilation=dilation, groups=groups),
        lambda x, k: loops.local_conv(x, k, stride, dilation, groups),
        *doubles((batch, groups * channels, *sizes), kernels),
    )


@given(st.data(), st.integers(1, 3), st.integers(0, 2), st.sampled_from([1, 3, 18]))
def test_correlation_matches_the_loop(data, rank, batch, channels):
    sizes, step = data.draw(for_axes(rank, 1, 5 - rank)), data.draw(for_axes(rank, 1, 2))
    reach = [s * n for s, n in zip(step, data.draw(for_axes(rank, 0, 4 - rank)), strict=True)]
    assert_same(
        lambda a, b: lg.correlation(a, b, reach, step=step),
        lambda a, b: loops.correlation(a, b, reach, step),
        *doubles(*[(batch, channels, *sizes)] * 2),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "reach"), [((8, 16), (2, 2)), ((128,), (8,)), ((1, 128), (1, 3))]
)
def test_correlation_of_planes_that_would_clash_in_the_cache(sizes, reach):
    assert_same(
        lambda a, b: lg.correlation(a, b, reach),
        lambda a, b: loops.correlation(a, b, reach, (1,) * len(sizes)),
        *doubles(*[(1, 17, *sizes)] * 2),
    )


@pytest.mark.slow
def test_correlation_with_flownets_441_displacements():
    assert_same(
        lambda a, b: lg.correlation(a, b, 20, step=2),
        lambda a, b: loops.correlation(a, b, (20, 20), (2, 2)),
        *doubles(*[(1, 2, 3, 3)] * 2),
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: lg.local_conv(x, randn(1, 24, 3, 3), groups=2), r"shape \(1, 2, 24, 3, 3\)"),
        (lambda x: lg.local_conv(x, randn(1, 24, 3, 3), groups=3), "2 channels.*`groups`.*3"),
        (lambda x: lg.local_conv(x, randn(1, 24, 3, 3), stride=2), r"shape \(1, 6, 3, 3\)"),
        (lambda x: lg.local_conv(x, randn(1, 24, 3, 3), dilation=0), "`dilation` is 0"),
        (lambda x: lg.correlation(x, x[..., 1:], 1), r"`b` has shape \(1, 2, 4, 5\)"),
        (lambda x: lg.correlation(x, x, -1), "`max_displacement` is -1"),
        (lambda x: lg.correlation(x, x, 3, step=2), "`step` 2 does not divide"),
        (lambda x: lg.correlation(x[:, :0], x[:, :0], 1), "no channels"),
    ],
)
def test_bad_settings_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(randn(1, 2, 4, 6))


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
