import jax.numpy as jnp
import numpy as np
import pytest
import torch

import loopgrad as lg
from checks import randn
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
