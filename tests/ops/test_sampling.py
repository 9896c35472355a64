"""The ops that sample at places from data, against loops over single points."""

import itertools
import math

import jax
import jax.numpy as jnp
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import loopgrad as lg
from checks import assert_same, doubles, randn

SPATIAL = st.lists(st.integers(1, 4), min_size=1, max_size=3).map(tuple)
CHANNELS = st.sampled_from([1, 3, 9, 16])
WILD = [math.nan, math.inf, -math.inf, 3e38, -3e38, 2.0**31, -(2.0**33)]


def corners(place, sizes):
    """The pixels around a place that are inside, with their shares."""
    below = [math.floor(p.item()) for p in place]
    for steps in itertools.product((0, 1), repeat=len(sizes)):
        pixel = tuple(map(sum, zip(below, steps, strict=True)))
        if all(0 <= i < n for i, n in zip(pixel, sizes, strict=True)):
            axes = zip(place, below, steps, strict=True)
            yield pixel, math.prod(p - low if step else 1 - (p - low) for p, low, step in axes)


def read(image, place):
    """From (channels, *sizes)."""
    terms = (image[:, *pixel] * share for pixel, share in corners(place, image.shape[1:]))
    return sum(terms, image.new_zeros(len(image)))


def pixels(sizes):
    return itertools.product(*map(range, sizes))


def splat_loop(x, flow):
    out = torch.zeros_like(x)
    for b, p in itertools.product(range(len(x)), pixels(x.shape[2:])):
        place = [i + flow[b, -1 - axis, *p] for axis, i in enumerate(p)]
        for pixel, share in corners(place, x.shape[2:]):
            out[b, :, *pixel] += x[b, :, *p] * share
    return out


def lookup_loop(a, b, coordinates, radius):
    moves = [*itertools.product(*(range(-r, r + 1) for r in radius))]
    out = a.new_zeros(len(a), len(moves), *a.shape[2:])
    for n, p, (i, move) in itertools.product(range(len(a)), pixels(a.shape[2:]), enumerate(moves)):
        place = [coordinates[n, -1 - axis, *p] + d for axis, d in enumerate(move)]
        out[n, i, *p] = (a[n, :, *p] * read(b[n], place)).mean()
    return out


def deformable_loop(value, shapes, locations, weights):
    levels = value.split([h * w for h, w in shapes], 1)
    out = value.new_zeros(*weights.shape[:3], value.shape[3])
    for at in pixels(weights.shape):
        (b, query, head, level, _), (x, y) = at, locations[at]
        h, w = shapes[level]
        image = levels[level][b, :, head].T.reshape(-1, h, w)
        out[b, query, head] += weights[at] * read(image, [y * h - 0.5, x * w - 0.5])
    return out.flatten(2)


def neighborhood_loop(q, k, v, size, dilation):
    def nearest(i, length, count, step):
        mine = range(i % step, length, step)
        start = min(max(mine.index(i) - count // 2, 0), len(mine) - count)
        return mine[start : start + count]

    out = torch.zeros_like(v)
    for p in pixels(q.shape[1:-2]):
        window = [*itertools.product(*map(nearest, p, q.shape[1:-2], size, dilation))]
        scores = torch.stack([(q[:, *p] * k[:, *n]).sum(-1) for n in window]) / q.shape[-1] ** 0.5
        values = torch.stack([v[:, *n] for n in window])
        out[:, *p] = (scores.softmax(0)[..., None] * values).sum(0)
    return out


@given(SPATIAL, CHANNELS)
def test_splat(sizes, channels):
    args = doubles((2, channels, *sizes), (2, len(sizes), *sizes))
    assert_same(lambda x, f: lg.splat(x, 2 * f), lambda x, f: splat_loop(x, 2 * f), *args)


@given(st.integers(1, 3), CHANNELS, st.data())
def test_correlation_lookup(rank, channels, data):
    ours, theirs, radius = (
        data.draw(st.tuples(*[st.integers(*ends)] * rank))
        for ends in ((1, 2), (1, 4), (0, 4 - rank))
    )
    args = doubles((2, channels, *ours), (2, channels, *theirs), (2, rank, *ours))
    assert_same(
        lambda a, b, at: lg.correlation_lookup(a, b, 1 + 2 * at, radius),
        lambda a, b, at: lookup_loop(a, b, 1 + 2 * at, radius),
        *args,
    )


@pytest.mark.parametrize("sizes", [(9,), (5, 7), (4, 5, 4)])
def test_a_lookup_in_a_pyramid(sizes):
    rank, pool = len(sizes), getattr(torch.nn.functional, f"avg_pool{len(sizes)}d")

    def by_loop(a, b, at):
        radius = (1, 0, 0)[:rank]
        return torch.cat([lookup_loop(a, pool(b, n), (2 + at) / n, radius) for n in (1, 2, 4)], 1)

    def ours(a, b, at):
        return lg.correlation_lookup(a, b, 2 + at, (1, 0, 0)[:rank], levels=3)

    points = (2, 1, 1)[:rank]
    assert_same(ours, by_loop, *doubles((2, 3, *points), (2, 3, *sizes), (2, rank, *points)))


def test_a_lookup_at_each_pixel_itself_is_the_cost_volume():
    here = torch.stack(torch.meshgrid(torch.arange(7.0), torch.arange(5.0), indexing="xy"))[None]
    assert_same(
        lambda a, b: lg.correlation_lookup(a, b, here.to(a), 6),
        lambda a, b: lg.correlation(a, b, 6),
        *doubles((1, 10, 5, 7), (1, 10, 5, 7)),
    )


@given(
    st.lists(st.tuples(st.integers(1, 4), st.integers(1, 4)), min_size=1, max_size=3),
    CHANNELS,
    st.integers(1, 3),
    st.sampled_from([1, 2, 17]),
)
def test_deformable_attention(shapes, channels, heads, points):
    each = 2, 2, heads, len(shapes), points
    args = doubles((2, sum(map(math.prod, shapes)), heads, channels), (*each, 2), each)
    assert_same(
        lambda v, at, w: lg.deformable_attention(v, torch.tensor(shapes), 0.5 + at / 2, w),
        lambda v, at, w: deformable_loop(v, shapes, 0.5 + at / 2, w),
        *args,
    )


@given(
    st.lists(
        st.tuples(st.integers(1, 3), st.integers(1, 2), st.integers(0, 2)), min_size=1, max_size=3
    ).filter(lambda axes: math.prod(s * d + more for s, d, more in axes) < 80),
    CHANNELS,
    st.integers(1, 2),
)
def test_neighborhood_attention(axes, channels, heads):
    size, dilation, _ = zip(*axes, strict=True)
    shape = 2, *(s * d + more for s, d, more in axes), heads
    assert_same(
        lambda *qkv: lg.neighborhood_attention(*qkv, size, dilation),
        lambda *qkv: neighborhood_loop(*qkv, size, dilation),
        *doubles((*shape, channels), (*shape, channels), (*shape, 2)),
    )


def test_a_window_as_large_as_the_sequence_is_full_attention_even_at_large_scores():
    def full(*qkv):
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2)

    assert_same(
        lambda q, k, v: lg.neighborhood_attention(300 * q, k, v, 131),
        lambda q, k, v: full(300 * q, k, v),
        *doubles(*[(1, 131, 2, 12)] * 3),
    )


@given(st.integers(-5, 5), st.integers(0, 2), st.integers(1, 2), st.sampled_from([1, 2, 6]))
def test_correlation_with_groups_and_a_range(low, more, step, groups):
    def loop(a, b):
        out = a.new_zeros(2, groups, 3, more + 1, 3, 4)
        for p, q, i, j in pixels(out.shape[2:]):
            row, column = i + p - 1, j + low + q * step
            if 0 <= row < 3 and 0 <= column < 4:
                products = a[:, :, i, j] * b[:, :, row, column]
                out[:, :, p, q, i, j] = products.view(2, groups, -1).mean(2)
        return out.flatten(1, 3)

    def op(a, b):
        return lg.correlation(a, b, (1, (low, low + more * step)), step=(1, step), groups=groups)

    if step == 1 or low != -(low + more * step) or low % step == 0:
        assert_same(op, loop, *doubles((2, 6, 3, 4), (2, 6, 3, 4)))


PLACED = {
    "splat": (lg.splat, [(2, 9, 3, 7)], (2, 2, 3, 7)),
    "correlation_lookup": (
        lambda a, b, at: lg.correlation_lookup(a, b, at, 1),
        [(2, 9, 3, 7), (2, 9, 4, 4)],
        (2, 2, 3, 7),
    ),
    "deformable_attention": (
        lambda v, w, at: lg.deformable_attention(v, [(2, 3), (1, 2)], at, w),
        [(2, 8, 1, 9), (2, 4, 1, 2, 2)],
        (2, 4, 1, 2, 2, 2),
    ),
}


@pytest.mark.parametrize("name", PLACED)
def test_a_wild_place_is_like_any_other_that_is_outside(name):
    op, shapes, shape = PLACED[name]
    places = randn(*shape)
    wild, is_wild = torch.zeros_like(places), torch.zeros_like(places, dtype=torch.bool)
    wild.view(-1)[:63:9], is_wild.view(-1)[:63:9] = wild.new_tensor(WILD), True
    assert_same(
        lambda *xs: op(*xs[:-1], torch.where(is_wild, wild + xs[-1], xs[-1])),
        lambda *xs: op(*xs[:-1], torch.where(is_wild, 99, xs[-1])),
        *(randn(*each) for each in shapes),
        places,
    )


def test_the_slope_at_a_whole_pixel_is_the_one_to_its_right():
    x = randn(1, 2, 5, 7)
    assert_same(lg.splat, splat_loop, x, torch.zeros_like(x, requires_grad=True))


@pytest.mark.parametrize(
    "op",
    [
        lambda: lg.splat(randn(0, 3, 4), randn(0, 1, 4)),
        lambda: lg.splat(randn(2, 0, 4), randn(2, 1, 4)),
        lambda: lg.correlation_lookup(randn(0, 3, 4), randn(0, 3, 2), randn(0, 1, 4), 1),
        lambda: lg.deformable_attention(
            randn(2, 4, 2, 3), [(2, 2)], randn(2, 0, 2, 1, 4, 2), randn(2, 0, 2, 1, 4)
        ),
        lambda: lg.neighborhood_attention(*[randn(0, 4, 2, 3)] * 3, 3),
    ],
)
def test_empty(op):
    y = op()
    y.sum().backward()
    assert y.numel() == 0


@pytest.mark.kernel
@pytest.mark.usefixtures("cpu_forms")
@pytest.mark.parametrize(
    ("op", "shapes", "values"),
    [
        (
            lambda a, b, at: lg.correlation_lookup(a, b, at, 2),
            [(1, 32, 64, 64), (1, 32, 64, 64), (1, 2, 64, 64)],
            4096 * 4096 / 4,
        ),
        (
            lambda v, at, w: lg.deformable_attention(v, [(16, 16), (8, 8)], at, w),
            [(1, 320, 4, 64), (1, 2000, 4, 2, 4, 2), (1, 2000, 4, 2, 4)],
            2000 * 4 * 8 * 64,
        ),
        (
            lambda q, k, v: lg.neighborhood_attention(q, k, v, 7),
            [(1, 32, 32, 2, 32)] * 3,
            1024 * 2 * 49 * 32,
        ),
    ],
)
def test_a_step_holds_no_volume_samples_or_unfolded_keys(op, shapes, values):
    step = jax.jit(jax.grad(lambda args: jnp.square(op(*args)).sum()))
    compiled = step.lower([jax.ShapeDtypeStruct(s, jnp.float32) for s in shapes]).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * values / 2


def _deformable(value=(1, 4, 2, 3), shapes=((2, 2),), at=(1, 5, 2, 1, 4, 2), each=(1, 5, 2, 1, 4)):
    return lg.deformable_attention(randn(*value), shapes, randn(*at), randn(*each))


@pytest.mark.parametrize(
    ("op", "error", "message"),
    [
        (lambda x: lg.splat(x, x[:, :1]), ValueError, r"`flow`.*Pass one of shape \(1, 2, 3, 4\)"),
        (lambda x: lg.splat(x.long(), x.long()), TypeError, "`x` is int64.*Cast to float32"),
        (lambda x: lg.splat(x * 1j, x), TypeError, "`x` is complex64, but it must be real"),
        (lambda x: lg.correlation_lookup(x, x[:, :1], x, 1), ValueError, "same channels"),
        (lambda x: lg.correlation_lookup(x, x, x.mT, 1), ValueError, "`coordinates` has shape"),
        (lambda x: lg.correlation_lookup(x, x, x, -1), ValueError, "`radius` is -1"),
        (lambda x: lg.correlation_lookup(x, x, x, 1, levels=0), ValueError, "`levels` is 0"),
        (lambda x: lg.correlation_lookup(x, x, x, 1, levels=9), ValueError, "`levels` is 9.*most"),
        (lambda x: lg.correlation(x, x, 1, groups=3), ValueError, "`groups` needs a multiple of 3"),
        (lambda x: lg.correlation(x, x, (0, (2, 1))), ValueError, r"`max_displacement\[1\]` is"),
        (lambda x: lg.correlation(x, x, (0, (0, 3)), step=2), ValueError, "does not divide"),
        (lambda x: lg.correlation(x, x, (-3, 0)), ValueError, r"`max_displacement\[0\]` is -3"),
        (lambda x: _deformable(shapes=[(2, 3)]), ValueError, "`value` has 4 pixels.*have 6"),
        (lambda x: _deformable(shapes=(2, 2)), TypeError, "`shapes` is .*for each level"),
        (lambda x: _deformable(each=(1, 5, 3, 1, 4)), ValueError, "`weights` has shape"),
        (lambda x: _deformable(at=(1, 5, 2, 1, 4, 3)), ValueError, "`locations` has shape"),
        (lambda x: lg.neighborhood_attention(x, x, x, 3), ValueError, "does not fit"),
        (lambda x: lg.neighborhood_attention(x, x, x, 2, 2), ValueError, "does not fit"),
        (lambda x: lg.neighborhood_attention(x, x.mT, x, 1), ValueError, "`k` has shape"),
        (lambda x: lg.neighborhood_attention(x[0], x, x, 1), ValueError, "`q` has shape"),
    ],
)
def test_errors(op, error, message):
    with pytest.raises(error, match=message):
        op(randn(1, 2, 3, 4))


def test_a_nan_in_a_lookup_reaches_only_the_pixels_that_read_it():
    a, b = doubles((1, 2, 6, 6), (1, 2, 6, 6))
    spoilt, corner = b.detach().clone(), a.new_full((1, 2, 6, 6), 0.5)
    spoilt[0, 0, 5, 5] = torch.nan
    assert_same(*(lambda a, b=x: lg.correlation_lookup(a, b, corner, 1) for x in (spoilt, b)), a)
