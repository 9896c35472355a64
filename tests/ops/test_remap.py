import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import checks
import loopgrad as lg
import loops
from checks import MOVABLE, assert_same, doubles, exact, randn

shapes = st.lists(st.integers(1, 4), min_size=1, max_size=3)


def table(shape, pixels):
    return torch.randint(pixels, shape, device=checks.DEVICE)


@given(shapes, st.lists(st.integers(0, 4), max_size=3), st.integers(0, 2), st.integers(0, 3))
@example([2], [3, 40], 2, 9)  # long rows, many taps, and many readers of one pixel
@example([2], [3, 0], 1, 1)
def test_matches_the_loop(sizes, shape, batch, channels):
    x, weights = doubles((batch, channels, *sizes), shape)
    index = table(shape, np.prod(sizes))
    assert_same(lg.remap, loops.remap, x, index)
    if shape:
        assert_same(lg.remap, loops.remap, x, index, weights)


def test_planes_whose_length_is_a_power_of_two():
    index = table((1024, 2), 1024)
    assert_same(
        lambda x, w: lg.remap(x, index, w),
        lambda x, w: (x.flatten(2)[:, :, index] * w).sum(-1),
        *doubles((3, 100, 32, 32), (1024, 2)),
    )


@pytest.mark.parametrize("dtype", MOVABLE)
def test_takes_every_dtype_also_with_a_traced_index(dtype):
    x, indices = exact(2, 2, 3, 4, dtype=dtype), table((2, 5), 12)
    want = torch.stack([loops.remap(x, index) for index in indices])
    assert torch.equal(lg.remap(x, indices[0]), want[0])
    assert torch.equal(torch.vmap(lambda index: lg.remap(x, index))(indices), want)


@pytest.mark.parametrize(
    "held",
    [list, np.array, np.uint8, np.float32, jnp.array, torch.tensor, torch.Tensor, torch.IntTensor],
)
def test_an_index_in_any_form(held):
    x = randn(1, 2, 2, 3)
    assert torch.equal(lg.remap(x, held([[5, 0], [1, 1]])), x.flatten(2)[:, :, [[5, 0], [1, 1]]])


@pytest.mark.kernel
def test_an_index_that_keeps_changing_in_place_is_followed_and_stops_compiling(caplog):
    x, index = randn(1, 2, 31), torch.arange(31)
    for step in range(14):
        np.random.default_rng(step).shuffle(index.numpy())  # Torch's version does not move.
        caplog.clear()
        with jax.log_compiles():
            assert_same(lg.remap, lambda x, index: x[:, :, index], x, index)
        assert ("Compiling" in caplog.text) == (step <= 8)


def test_a_traced_index_gives_the_same_and_nan_where_it_is_out_of_range():
    x, weights, index = randn(2, 3, 6), randn(4, 2), table((4, 2), 6)
    compiled = torch.compile(lg.remap, backend="aot_eager", fullgraph=True)
    assert_same(compiled, loops.remap, x, index, weights)
    y = jax.jit(lg.remap)(jnp.ones((1, 1, 3)), jnp.array([-1, 2, 3]))
    np.testing.assert_array_equal(y[0, 0], [np.nan, 1, np.nan])


def test_a_first_call_in_inference_mode_does_not_spoil_training():
    x, index = randn(1, 1, 29), table((17,), 29)
    with torch.inference_mode():
        lg.remap(x, index)
    assert_same(lg.remap, loops.remap, x, index)


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        (([[0, 6]],), IndexError, r"`index\[0, 1\]` is 6.*0 to 5"),
        (([-1],), IndexError, r"`index\[0\]` is -1"),
        ((torch.tensor([2**32]),), IndexError, "is 4294967296"),
        (([0.5],), ValueError, "not a whole number"),
        ((torch.tensor([True]),), TypeError, "`index`.*bool"),
        ((None,), TypeError, "`index` is a NoneType"),
        (([0, 1], torch.ones(3)), ValueError, r"`weights` has shape \(3,\)"),
    ],
)
def test_bad_arguments_are_named(args, error, message):
    with pytest.raises(error, match=message):
        lg.remap(torch.ones(1, 1, 2, 3), *args)
