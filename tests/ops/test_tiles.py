"""A CPU's loops, with tiles so small that little arrays have several, and a last one that is short.

Each op is compared with its plain form, which the other files compare with a loop.
"""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import loopgrad as lg
from checks import MOVABLE, assert_same, doubles, exact
from loopgrad.ops import deformable_attention, locally_connected
from loopgrad.ops.fused import runtime, tasks
from loopgrad.ops.pieces import (
    copy_loops,
    gather,
    permute,
    plane_loops,
    sampler,
    shift_loops,
    table_loops,
)

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("cpu_forms")]

SMALL = [
    (runtime, "CORES", 5),
    (tasks, "_LEAST_WORK", 1),
    (permute, "_FEWEST", 0),
    (permute, "_TILE", 600),
    (gather, "_FEWEST_VALUES", 0),
    (gather, "_FEWEST_SOURCES", 0),
    (plane_loops, "_TILE", 0),
    (plane_loops, "_ROWS", 0),
    (sampler, "_TILE", 0),
    (sampler, "_CACHE_LINE", 2),
    (shift_loops, "_BAND", 0),
    (shift_loops, "_CHANNELS", 6),
    (table_loops, "_POSITIONS", 7),
    (copy_loops, "_TILE", 40),
    (deformable_attention, "_TILE", 20),
    (locally_connected, "_CHANNELS_PER_TASK", 2),
]


@pytest.fixture(autouse=True, scope="module")
def _small_tiles():
    with pytest.MonkeyPatch.context() as patch:
        for setting in SMALL:
            patch.setattr(*setting)
        yield


def assert_as_plain(op, *args):
    def plain(*xs):
        with lg.mode("plain"):
            return op(*xs)

    assert_same(op, plain, *args)


def attend(value, at, weights):
    return lg.deformable_attention(value, [(3, 4), (2, 1)], 0.5 + 0.4 * at, weights)


def with_gradients(op):
    """A function of an op's gradients, whose own are second derivatives."""

    def flat(*xs):
        found = torch.autograd.grad(op(*xs).sin().sum(), xs, create_graph=True)
        return torch.cat([x.flatten() for x in found])

    return flat


batches, channels = st.integers(1, 2), st.sampled_from([1, 2, 3, 5, 8, 19, 37])
sides = st.lists(st.integers(2, 11), min_size=2, max_size=2)


@given(
    st.permutations(range(4)),
    st.permutations([1, 2, 3, 4, 9, 21, 40]),
    st.sampled_from([*MOVABLE[:-1], torch.float32]),
)
def test_a_permutation_moves_every_bit(order, sizes, dtype):
    x = exact(*sizes[:4], dtype=dtype)
    assert lg.from_jax(lambda y: permute.permute(y, order))(x).equal(x.permute(order))


@given(
    batches,
    channels,
    sides,
    st.sampled_from(["nearest", "bilinear", "bicubic"]),
    st.sampled_from(["zeros", "reflection"]),
)
def test_grid_sample(batch, count, size, mode, padding):
    op = functools.partial(lg.grid_sample, mode=mode, padding_mode=padding)
    assert_as_plain(op, *doubles((batch, count, *size), (batch, 7, 9, 2)))


@given(batches, channels, sides)
def test_splat(batch, count, size):
    assert_as_plain(lg.splat, *doubles((batch, count, *size), (batch, 2, *size)))


@given(batches, st.sampled_from([1, 3, 70]), sides, st.integers(0, 3))
def test_correlation_lookup(batch, count, size, radius):
    shapes = (batch, count, 5, 7), (batch, count, *size), (batch, 2, 5, 7)
    assert_as_plain(
        lambda a, b, at: lg.correlation_lookup(a, b, 4 * at + 2, radius), *doubles(*shapes)
    )


@given(batches, channels, st.integers(1, 5), st.booleans())
def test_remap(batch, count, taps, is_weighted):
    index, (x, weights) = torch.randint(20, (37, taps)), doubles((batch, count, 4, 5), (37, taps))
    assert_as_plain(lambda x, *w: lg.remap(x, index, *w), x, *[weights] * is_weighted)


@given(batches, channels, st.sampled_from([1, 5, 17]), st.sampled_from(["nearest", "bilinear"]))
def test_tables(batch, count, outputs, mode):
    taps, (x, weight) = (
        lg.TapTable.sphere(5, 6, mode=mode),
        doubles((batch, count, 5, 6), (outputs, count, 3, 3)),
    )
    assert_as_plain(lambda x, w: lg.table_conv(x, taps, w), x, weight)
    assert_as_plain(lambda x: lg.expand_patches(x, taps), x)


@given(batches, st.sampled_from([1, 4, 6, 19]), st.integers(3, 7))
def test_the_rows_of_attention(batch, count, side):
    args = doubles(*[(batch, side, 5, 1, count)] * 3)
    assert_as_plain(functools.partial(lg.neighborhood_attention, size=3), *args)


@given(
    batches,
    channels,
    st.lists(st.integers(1, 13), min_size=1, max_size=3),
    st.integers(1, 2),
    st.integers(1, 2),
)
def test_local_conv(batch, count, size, stride, dilation):
    positions = np.prod([-(-n // stride) for n in size])
    args = doubles((batch, count, *size), (batch, positions, *(3, 5, 1)[: len(size)]))
    assert_as_plain(functools.partial(lg.local_conv, stride=stride, dilation=dilation), *args)


@given(st.sampled_from([1, 3, 9]), st.integers(1, 5), st.integers(1, 2))
def test_locally_connected(batch, count, stride):
    args = doubles((batch, count, 5, 7), (4 // stride + 1, 7 // stride + 1, 3, count, 3, 2))
    assert_as_plain(functools.partial(lg.locally_connected, stride=stride, padding=1), *args)


@given(batches, channels, st.integers(1, 9), st.integers(1, 3), st.integers(1, 3))
def test_deformable_attention(batch, count, queries, heads, points):
    each = batch, queries, heads, 2, points
    assert_as_plain(attend, *doubles((batch, 14, heads, count), (*each, 2), each))


@given(st.sampled_from(["constant", "reflect", "replicate", "circular"]), st.data())
def test_pad(mode, data):
    sizes = data.draw(st.lists(st.integers(3, 6), min_size=1, max_size=3))
    widths = data.draw(st.tuples(*[st.integers(-1, 2)] * 2 * len(sizes)))
    value = -1.5 if mode == "constant" else None
    assert_as_plain(lambda x: lg.pad(x, widths, mode, value), *doubles((1, 7, *sizes)))


@given(st.lists(st.tuples(*[st.integers(1, 3)] * 3, st.integers(0, 3)), min_size=1, max_size=3))
def test_unfold_and_fold(axes):
    (kernel, dilation, stride, padding), sizes = zip(*axes, strict=True), (7, 9, 8)[: len(axes)]
    (x,), how = doubles((1, 7, *sizes)), (kernel, dilation, padding, stride)
    assert_as_plain(lambda x: lg.unfold(x, *how), x)
    assert_as_plain(lambda y: lg.fold(y, sizes, *how), *doubles(lg.unfold(x, *how).shape))


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        (
            functools.partial(lg.grid_sample, mode="bicubic", padding_mode="reflection"),
            [(2, 19, 4, 5), (2, 5, 7, 2)],
        ),
        (lg.splat, [(1, 19, 5, 7), (1, 2, 5, 7)]),
        (
            functools.partial(lg.correlation_lookup, radius=1, levels=2),
            [(1, 19, 5, 7), (1, 19, 4, 5), (1, 2, 5, 7)],
        ),
        (attend, [(1, 14, 2, 3), (1, 7, 2, 2, 3, 2), (1, 7, 2, 2, 3)]),
        (lambda x, w: lg.table_conv(x, lg.TapTable.sphere(5, 6), w), [(2, 5, 5, 6), (3, 5, 3, 3)]),
        (lg.local_conv, [(1, 19, 5, 7), (1, 35, 3, 3)]),
    ],
    ids=["grid_sample", "splat", "lookup", "attention", "table_conv", "local_conv"],
)
def test_second_derivatives(op, shapes):
    assert_as_plain(with_gradients(op), *doubles(*shapes))


def test_positions_that_come_again_to_fill_a_tile_spread_no_nan():
    x, weight = doubles((1, 2, 5, 6), (3, 2, 3, 3))
    x.data[0, 0, 4, 0] = np.inf
    y = lg.table_conv(x, lg.TapTable.sphere(5, 6), weight)
    (gradient,) = torch.autograd.grad(y, weight, torch.ones_like(y))
    assert gradient.isinf().any() and not gradient.isnan().any()
