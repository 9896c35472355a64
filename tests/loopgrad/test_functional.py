import jax.numpy as jnp
import numpy as np
import pytest
import torch

import loopgrad as lg
from checks import assert_same, randn
from op_cases import OPS, TAPS


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_float64_rounded(name, dtype):
    op, shapes, *_ = OPS[name]
    halves = [randn(*shape, dtype=dtype) for shape in shapes]
    results = []
    for args in (halves, [x.detach().double().requires_grad_() for x in halves]):
        y = op(*args)
        results.append([y, *torch.autograd.grad(y.sum(), args)])
    tol = 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(results[0], [x.to(dtype) for x in results[1]], rtol=tol, atol=tol)


def test_long_sums_in_half_precision_do_not_stall():
    zeros = np.zeros((32, 32, 2, 2), int)
    taps = lg.TapTable(zeros, zeros, (1, 1))
    x, weight, bias = (randn(*s, dtype=torch.bfloat16) for s in [(1, 1, 1, 1), (1, 1, 2, 2), (1,)])
    assert torch.autograd.grad(lg.expand_patches(x, taps).sum(), x)[0] == 4096
    assert torch.autograd.grad(lg.table_conv(x, taps, weight, bias).sum(), bias)[0] == 1024


def test_mixed_dtypes_promote():
    x, kernels = randn(1, 2, 2, 3, dtype=torch.float16), randn(1, 6, 3, 3)
    torch.testing.assert_close(lg.local_conv(x, kernels), lg.local_conv(x.float(), kernels))


def test_table_conv_follows_autocast_as_conv2d_does():
    x, weight = randn(1, 2, 4, 6), randn(3, 2, 3, 3)
    with torch.autocast(x.device.type, torch.bfloat16):
        y = lg.table_conv(x, TAPS, weight)
        assert lg.table_conv(x.double(), TAPS, weight.double()).dtype == torch.float64
    torch.testing.assert_close(y, lg.table_conv(x.bfloat16(), TAPS, weight.bfloat16()))
    assert torch.autograd.grad(y.sum(), weight)[0].dtype == torch.float32


def test_numpy_arrays_count_as_jax_arrays():
    assert lg.depth_to_space(np.arange(4.0).reshape(1, 4, 1, 1), 2).tolist() == [[[[0, 1], [2, 3]]]]


@pytest.mark.parametrize(
    ("kernels", "error", "message"),
    [
        (lambda: jnp.ones((1, 1, 1, 1)), TypeError, "`kernels` is a JAX array, but `x` is a torch"),
        (lambda: np.ones((1, 1, 1, 1)), TypeError, "`kernels` is a NumPy array"),
        (lambda: [1.0], TypeError, "`kernels` is a list"),
        (lambda: torch.ones(1, 1, 1, 1, device="meta"), ValueError, "`kernels` is on 'meta'"),
    ],
)
def test_mixed_frameworks_and_devices_are_named(kernels, error, message):
    with pytest.raises(error, match=message):
        lg.local_conv(torch.ones(1, 1, 1, 1), kernels())


@pytest.mark.parametrize("block", [torch.tensor(2), np.int64(2), [torch.tensor(2), 2]])
def test_a_size_may_come_in_a_tensor(block):
    x = torch.randn(1, 4, 2, 3)
    assert torch.equal(lg.depth_to_space(x, block), torch.pixel_shuffle(x, 2))


_ONES = torch.ones(2, 3, 3, 3)
IMAGE_OPS = {
    "splat": lambda x, **o: lg.splat(x, x.narrow(-1 if o else 1, 0, 2), **o),
    "lookup": lambda x, **o: lg.correlation_lookup(x, -x, x.narrow(-1 if o else 1, 0, 2), 1, **o),
    "depth_to_space": lambda x, **o: lg.depth_to_space(x, (1, 3), "DCR", **o),
    "space_to_depth": lambda x, **o: lg.space_to_depth(x, 2, **o),
    "expand_patches": lambda x, **o: lg.expand_patches(x, TAPS, **o),
    "table_conv": lambda x, **o: lg.table_conv(x, TAPS, _ONES.to(x), **o),
    "table_max_pool": lambda x, **o: lg.table_max_pool(x, TAPS, **o),
    "remap": lambda x, **o: lg.remap(x, [[23, 1], [2, 3], [0, 0]], **o),
    "local_conv": lambda x, **o: lg.local_conv(x, x.new_ones(2, 24, 3, 1), **o),
    "locally_connected": lambda x, **o: lg.locally_connected(x, x.new_ones(2, 4, 2, 3, 3, 3), **o),
    "correlation": lambda x, **o: lg.correlation(x, x.exp(), 1, **o),
    "deform_conv2d": lambda x, **o: lg.deform_conv2d(
        x, torch.cat([x, x], -1 if o else 1), x.new_ones(2, 3, 1, 1), mask=x, **o
    ),
}


@pytest.mark.parametrize("name", IMAGE_OPS)
def test_channels_last(name):
    op = IMAGE_OPS[name]
    with lg.mode("plain"):
        assert_same(
            lambda x: op(x, channels_last=True),
            lambda x: op(x.movedim(-1, 1)).movedim(1, -1),
            randn(2, 4, 6, 3),
        )


def test_tiles_and_jax_arrays_with_channels_last():
    x = jnp.arange(72.0).reshape(1, 4, 6, 3)
    tiles = lg.split_tiles(x, 4, 2, channels_last=True)
    np.testing.assert_array_equal(tiles[0], [x[0, :, :4], x[0, :, 2:]])
    np.testing.assert_allclose(lg.merge_tiles(tiles, (4, 6), 2, channels_last=True), x, rtol=1e-6)
    with pytest.raises(TypeError, match="`channels_last` is 'yes'"):
        lg.split_tiles(x, 4, channels_last="yes")
    with pytest.raises(ValueError, match="channels first"):
        lg.correlation(x, x[:, 1:], 1, channels_last=True)


def test_deform_conv2d_follows_autocast_but_keeps_its_offsets_digits():
    layer = lg.nn.DeformConv2d(1, 1, 1, bias=False, device=randn().device)
    x = torch.arange(300.0).remainder(2).view(1, 1, 1, 300).to(layer.weight)
    offset = torch.tensor([0, 200.25]).to(x).view(1, 2, 1, 1).expand(1, 2, 1, 300)
    with torch.autocast(x.device.type, torch.bfloat16):
        y = layer(x, offset)
    assert y.dtype == torch.bfloat16
    torch.testing.assert_close(y.float(), layer(x, offset), rtol=0.01, atol=0)
    y.sum().backward()
    assert layer.weight.grad.dtype == torch.float32
