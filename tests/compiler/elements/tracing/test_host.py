"""The values that indices and branches read while a function is traced."""

import contextlib
import itertools
import math

import numpy as np
import pytest
import torch

import checks
from loopgrad.compiler.elements.ir.rules import IN_NUMPY, on_host

FLOATS = [0.0, -0.0, 0.1, 0.5, 1.5, -2.5, 3, 1e-42, 3e38, 2.0**23 + 1, math.inf, math.nan]
EDGES = {
    torch.float32: FLOATS,
    torch.float64: FLOATS,
    torch.int64: [0, 1, -7, 2**62 + 1, -(2**63)],
    torch.bool: [False, True],
}


@pytest.mark.parametrize("name", IN_NUMPY)
def test_a_rule_in_numpy_is_torchs_to_the_bit(name):
    compared = 0
    for dtype, edges in EDGES.items():
        if name == "true_divide" and not dtype.is_floating_point:
            continue  # A quotient is computed in the dtype that it has.
        pairs = itertools.product(edges, repeat=getattr(IN_NUMPY[name], "nin", 1))
        operands = torch.tensor(list(pairs), dtype=dtype).T.contiguous()
        with contextlib.suppress(RuntimeError), np.errstate(all="ignore"):  # Torch has no such op.
            want = on_host(name)(*operands).numpy()
            got = np.asarray(IN_NUMPY[name](*operands.numpy()))
            np.testing.assert_array_equal(got, want, strict=True)
            assert (np.signbit(got) == np.signbit(want))[want == 0].all()
            compared += 1
    assert compared >= 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_an_index_is_rounded_as_in_the_eager_loop(dtype):
    def pick(x, where):
        out = torch.zeros_like(x)
        for i in range(len(x)):
            j = (where[i] * 301.7 + 0.3).round().to(torch.int16) % len(x)
            out[i] = x[int(j)] + x[int(where[i] / 3 * 999) % 7]
        return out

    checks.assert_like_loop(pick, *checks.doubles((50,)), checks.randn(50).detach().to(dtype))


def test_whole_numbers_too_large_for_a_float_stay_exact():
    def pick(x, keys):
        out = torch.zeros_like(x)
        for i in range(len(x)):
            out[i] = x[(keys[i] * 3 + 1) % len(x)] + x[(keys[i] + 1 > keys[i - 1]).long()]
        return out

    keys = 2**60 + torch.randperm(9, device=checks.DEVICE)
    checks.assert_like_loop(pick, *checks.doubles((9,)), keys)
