"""The drop-ins against torch where it has the op, and against loops where it stops."""

import inspect
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

import loopgrad as lg
import loops
from checks import MOVABLE, assert_same, doubles, exact, randn
from strategies import for_axes, windows

batches, few, ranks = st.integers(0, 2), st.integers(1, 3), st.integers(1, 3)
every_mode = pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
every_padding = pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])


@pytest.mark.parametrize("name", ["pad", "unfold", "fold", "grid_sample"])
def test_signatures_are_torchs(name):
    ours, theirs = (inspect.signature(getattr(m, name)).parameters.values() for m in (lg, F))
    assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in theirs]


@given(st.lists(few, max_size=3), few, few, for_axes(2, 1, 3))
def test_pixel_shuffles_with_any_leading_axes(leading, channels, factor, sizes):
    (x,) = doubles((*leading, channels * factor**2, *sizes))
    assert_same(lg.pixel_shuffle, F.pixel_shuffle, x, factor)
    assert torch.equal(lg.pixel_unshuffle(lg.pixel_shuffle(x, factor), factor), x)


@pytest.mark.parametrize("factors", [(3,), (2, 1, 3)])
def test_pixel_shuffles_in_other_dimensions(factors):
    (x,) = doubles((2, 12, *(3, 2, 4)[: len(factors)]))
    assert_same(lg.pixel_shuffle, lambda x, f: loops.depth_to_space(x, f, "CRD"), x, factors)
    assert torch.equal(lg.pixel_unshuffle(lg.pixel_shuffle(x[0], factors), factors), x[0])


@given(batches, few, few, st.lists(few, min_size=1, max_size=3))
def test_channel_shuffle(batch, groups, channels, sizes):
    assert_same(
        lg.channel_shuffle, F.channel_shuffle, *doubles((batch, groups * channels, *sizes)), groups
    )


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
@given(st.data(), ranks, st.lists(few, min_size=1, max_size=2))
def test_pad(mode, data, rank, leading):
    sizes = data.draw(for_axes(rank, 2, 5))
    most = {"reflect": 1, "circular": 0}.get(mode, -4)
    pad = [data.draw(st.integers(-1, n - most)) for n in sizes[::-1] for _ in "ab"]
    if mode == "circular":  # Past what a crop leaves, torch copies memory that it has not set.
        pad = [
            min(n, size - 1) if min(pad) < 0 else n
            for n, size in zip(pad, np.repeat(sizes[::-1], 2).tolist(), strict=True)
        ]
    (x,) = doubles((*leading, *sizes))
    try:
        assume(F.pad(x, pad, mode).numel())
    except RuntimeError:
        with pytest.raises(RuntimeError, match="`pad` has"):
            lg.pad(x, pad, mode)
    else:
        assert_same(lg.pad, F.pad, x, pad, mode, 1.5 if mode == "constant" else None)


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate"])
@pytest.mark.parametrize("pad", [(-4, 3), (3, -3), (-2, 0), (0, 0)])
def test_pad_that_crops_most_of_the_axis(mode, pad):
    assert_same(lg.pad, F.pad, *doubles((1, 2, 4)), pad, mode)


def test_pad_takes_settings_as_users_compute_them():
    x, want = randn(2, 3), torch.tensor(-torch.inf)
    for pad in ([1, 2], np.array([1, 2]), torch.Size([1, 2]), (torch.tensor(1), np.int64(2))):
        assert torch.equal(lg.pad(x, pad, value=want), F.pad(x, (1, 2), value=-math.inf))
    with pytest.raises(TypeError, match="requires grad"):
        lg.pad(x, (1, 1), value=randn())
    assert lg.pad(torch.tensor([0]), (1, 0), value=2**62 + 1)[0] == 2**62 + 1


@given(windows(), batches, few)
@example(((70,), (60,), (1,), (30,), (1,)), 1, 1)  # a pixel in very many windows
def test_unfold_and_fold(window, batch, channels):
    sizes, kernel, stride, padding, dilation = window
    (x,), how = doubles((batch, channels, *sizes)), (kernel, dilation, padding, stride)
    assert_same(lg.unfold, loops.unfold, x, *how)
    (columns,) = doubles(lg.unfold(x, *how).shape)
    assert_same(lg.fold, loops.fold, columns, sizes, *how)


def test_unfold_and_fold_without_a_batch_or_tuples():
    (x,) = doubles((2, 5, 5))
    assert_same(lg.unfold, F.unfold, x, 3, 1, 1, 2)
    assert_same(lg.fold, F.fold, *doubles((18, 9)), 5, 3)
    assert lg.unfold(x[None, None], 2).shape == (1, 8, 16)


@pytest.mark.parametrize("dtype", MOVABLE)
def test_movers_take_every_dtype(dtype):
    x = exact(2, 4, 4, 4, dtype=dtype)
    assert torch.equal(lg.pixel_shuffle(x, 2), F.pixel_shuffle(x, 2))
    assert torch.equal(lg.channel_shuffle(x, 2), x[:, [0, 2, 1, 3]])
    assert torch.equal(lg.pad(x, (1, 2), value=1), F.pad(x, (1, 2), value=1))
    assert torch.equal(lg.pad(x, (1, 2, 3, 0), "circular"), F.pad(x, (1, 2, 3, 0), "circular"))
    how = (2, 2), (1, 1), (1, 1), (2, 2)
    assert torch.equal(lg.unfold(x, *how), loops.unfold(x, *how))
    assert torch.equal(lg.fold(lg.unfold(x, *how), 4, *how), x)


def grid_sample_by_torch(x, grid, *how):
    """Torch's 2-D op, on a line as on an image of one row, and on a volume axis by axis."""
    if x.ndim == 3:
        points = F.pad(grid, (0, 1))[:, None]
        return F.grid_sample(x[:, :, None], points, *how)[:, :, 0]
    if x.ndim == 4 or how[0] != "bicubic":
        return F.grid_sample(x, grid, *how)
    (batch, channels, depth), points = x.shape[:3], grid.flatten(1, 3)
    planes = F.grid_sample(x.flatten(1, 2), points[:, None, :, :2], *how)
    lines = planes.view(batch, channels, depth, points.shape[1]).permute(0, 3, 1, 2).flatten(0, 1)
    read = grid_sample_by_torch(lines, points[..., 2].reshape(-1, 1, 1), *how)
    return read.view(*grid.shape[:4], channels).movedim(-1, 1)


@pytest.mark.slow
@every_mode
@every_padding
@settings(max_examples=settings().max_examples // 3)
@given(st.data(), ranks, st.sampled_from([2, 1, 0]), st.sampled_from([2, 1, 17]), st.booleans())
def test_grid_sample(mode, padding, data, rank, batch, channels, aligned):
    sizes, points = data.draw(for_axes(rank, 1, 5)), data.draw(for_axes(rank, 2, 3))
    assert_same(
        lambda x, grid: lg.grid_sample(x, 2 * grid, mode, padding, aligned),
        lambda x, grid: grid_sample_by_torch(x, 2 * grid, mode, padding, aligned),
        *doubles((batch, channels, *sizes), (batch, *points, rank)),
    )


@pytest.mark.slow
@every_mode
@every_padding
@pytest.mark.parametrize(("aligned", "size"), [(True, 5), (False, 4)])
def test_grid_sample_on_pixels_borders_and_halfway(mode, padding, aligned, size):
    (x,) = doubles((1, 1, size, size))
    steps = torch.arange(-28, 29).to(x) / 8
    grid = torch.cartesian_prod(steps, steps)[None, None].requires_grad_()
    assert_same(lg.grid_sample, F.grid_sample, x, grid, mode, padding, aligned)


def test_grid_sample_over_several_steps():
    args = doubles((3, 40, 9, 8), (3, 50, 70, 2))
    assert_same(lg.grid_sample, F.grid_sample, *args, "bilinear", "zeros", False)


@every_padding
def test_grid_sample_with_points_that_are_not_finite(padding):
    x = torch.arange(1.0, 7).view(1, 1, 2, 3)
    grid = F.pad(torch.tensor([torch.nan, torch.inf, -torch.inf]).view(1, 1, 3, 1), (0, 1))
    got, want = (m.grid_sample(x, grid, "bilinear", padding, False) for m in (lg, F))
    torch.testing.assert_close(got, want, equal_nan=True)


def test_grid_sample_runs_in_float32_under_autocast():
    x, grid = randn(1, 1, 3, 3, dtype=torch.bfloat16), randn(1, 2, 2, 2)
    with torch.autocast(x.device.type, torch.bfloat16):
        y = lg.grid_sample(x, grid)
    torch.testing.assert_close(y, F.grid_sample(x.float(), grid, align_corners=False))


z = torch.zeros


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("pixel_shuffle", (z(4, 2), 2), r"`input` has shape \(4, 2\)"),
        ("pixel_shuffle", (z(4, 2, 2), 0), "`upscale_factor` is 0"),
        ("pixel_shuffle", (z(4, 2, 2), 2.0), "`upscale_factor` is 2.0"),
        ("pixel_shuffle", (z(6, 2, 2), 2), "6 channels.*multiple of 4"),
        ("pixel_unshuffle", (z(1, 3, 4), 2), r"\(3, 4\).*`downscale_factor`"),
        ("channel_shuffle", (z(2, 4), 2), r"`input` has shape \(2, 4\)"),
        ("channel_shuffle", (z(2, 4, 1), 3), "4 channels.*`groups`"),
        ("pad", (z(1, 1, 4), (1,)), r"`pad` is \(1,\)"),
        ("pad", (z(4), (1, 1, 1, 1)), "two amounts"),
        ("pad", (z(4), (1.0, 1)), r"`pad\[0\]` is 1.0"),
        ("pad", (z(1, 1, 4), (1, 1), "edge"), "`mode` is 'edge'"),
        ("pad", (z(1, 1, 4), (1, 1), "reflect", 1), "`value` is 1"),
        ("pad", (z(1, 1, 4), (4, 1), "reflect"), "adds 3 at most"),
        ("pad", (z(1, 1, 4), (5, 1), "circular"), "more than once"),
        ("pad", (z(1, 1, 4), (-5, 3)), "crop less"),
        ("pad", (z(1, 1, 4), (-2, -2), "replicate"), "crop less"),
        ("pad", (z(4), (1, 1), "reflect"), "covers 1 axes"),
        ("pad", (z(1, 0, 3), (1, 1), "replicate"), "may be empty"),
        ("pad", (z(4).byte(), (1, 1), "constant", 300), "300, which uint8 cannot hold"),
        ("pad", (z(4).half(), (1, 1), "constant", 1e9), "float16 cannot hold"),
        ("unfold", (z(1, 2, 3, 3), 4), r"`kernel_size` \(4, 4\).*does not fit"),
        ("unfold", (z(1, 0, 3, 3), 2), "none of them empty"),
        ("unfold", (z(1, 2, 3, 3), 2, 1, -1), "`padding` is -1"),
        ("unfold", (z(1, 2, 3, 3), 2, 1, 0, 0), "`stride` is 0"),
        ("fold", (z(1, 7, 4), 3, 2), r"channels \* 4, 4"),
        ("fold", (z(1, 8, 5), 3, 2), r"channels \* 4, 4"),
        ("grid_sample", (z(1, 1, 2, 2), z(1, 1, 1, 2), "area"), "`mode` is 'area'"),
        ("grid_sample", (z(1, 1, 2, 2), z(1, 1, 1, 2), "nearest", "wrap"), "`padding_mode`"),
        ("grid_sample", (z(1, 1, 2, 2), z(2, 1, 1, 2)), r"shape \(1, 1, 1, 2\)"),
        ("grid_sample", (z(1, 1, 2, 2), z(1, 2, 3, 3)), r"shape \(1, 2, 3, 2\)"),
        ("grid_sample", (z(1, 1, 0, 2), z(1, 1, 1, 2)), "non-empty"),
        ("grid_sample", (z(1, 1, 2, 2), z(1, 1, 1, 2).double()), "`grid` is float64"),
    ],
)
@pytest.mark.filterwarnings("ignore:Default grid_sample")
def test_raises_what_torch_raises_and_names_the_argument(name, args, message):
    with pytest.raises((RuntimeError, ValueError, TypeError)) as theirs:
        getattr(F, name)(*args)
    with pytest.raises(theirs.type, match=message):
        getattr(lg, name)(*args)
