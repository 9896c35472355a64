import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import loopgrad as lg
import loops
from checks import assert_same, doubles, randn
from strategies import windows

few = st.integers(1, 2)


@given(windows([2]), st.integers(0, 2), few, st.integers(1, 3), st.booleans(), st.booleans())
def test_matches_the_loop(window, batch, groups, moved, biased, masked):
    sizes, (kh, kw), stride, padding, dilation = window
    positions, _ = loops.window(sizes, (kh, kw), stride, dilation, padding)
    x, offset, weight, bias, mask = doubles(
        (batch, groups * moved, *sizes),
        (batch, 2 * moved * kh * kw, *positions),
        (2 * groups, moved, kh, kw),
        (2 * groups,),
        (batch, moved * kh * kw, *positions),
    )
    args = x, offset, weight, bias if biased else None, stride, padding, dilation
    assert_same(lg.deform_conv2d, loops.deform_conv2d, *args, mask if masked else None)


def test_without_offsets_it_is_a_convolution():
    x, weight = doubles((2, 20, 7, 9), (4, 20, 3, 3))
    offset = x.new_zeros(2, 18, 7, 9)
    assert_same(
        lambda x, w: lg.deform_conv2d(x, offset, w, padding=1),
        lambda x, w: F.conv2d(x, w, padding=1),
        *(x, weight),
    )


def test_a_tap_that_is_far_outside_reads_zero_whatever_the_image_holds():
    x = torch.full((1, 1, 3, 3), torch.inf)
    for far in (-torch.inf, -1e20, -4.0, 7.0, 1e20, torch.inf):
        y = lg.deform_conv2d(x, torch.full((1, 8, 2, 2), far + 0.5), torch.ones(1, 1, 2, 2))
        assert torch.equal(y, torch.zeros(1, 1, 2, 2))


@pytest.mark.parametrize("far", [torch.inf, -torch.inf])
def test_an_infinite_offset_has_the_gradients_of_a_large_one(far):
    x, offset, weight = randn(1, 2, 4, 5), randn(1, 8, 3, 4), randn(3, 2, 2, 2)
    lost = torch.rand_like(offset) < 0.3
    assert_same(
        lambda x, offset, weight: lg.deform_conv2d(x, offset.masked_fill(lost, far), weight),
        lambda x, offset, weight: lg.deform_conv2d(x, offset.masked_fill(lost, 99), weight),
        *(x, offset, weight),
    )


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"offset": (1, 17, 2, 3)}, r"`offset` has shape.*shape \(1, 18, 2, 3\)"),
        ({"offset": (1, 18, 4, 5)}, r"`offset` has shape.*shape \(1, 18, 2, 3\)"),
        ({"offset": (1, 54, 2, 3)}, "4 channels, but an `offset` in 3 groups"),
        ({"mask": (1, 18, 2, 3)}, r"`mask` has shape.*shape \(1, 9, 2, 3\)"),
        ({"weight": (2, 3, 3, 3)}, "`weight` has shape.*4 channels"),
        ({"weight": (3, 2, 3, 3)}, "`weight` has 3 channels.*2 groups"),
        ({"bias": (3,)}, r"`bias` has shape \(3,\)"),
    ],
)
def test_bad_arguments_are_named(changed, message):
    shapes = {"input": (1, 4, 4, 5), "offset": (1, 18, 2, 3), "weight": (2, 4, 3, 3)} | changed
    with pytest.raises(RuntimeError, match=message):
        lg.deform_conv2d(**{name: randn(*shape) for name, shape in shapes.items()})
