"""The rules for ops that only a GPU runs, beside the layers that they are part of."""

import numpy as np
import pytest
import torch

from loopgrad.compiler.lowering.rules import RULES


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_a_fused_cell(name):
    cell = getattr(torch.nn, f"{name.upper()}Cell")(3, 4).requires_grad_(False)
    x, h, c = torch.randn(2, 3), torch.randn(2, 4), torch.randn(2, 4)
    want, state = (cell(x, (h, c)), c) if name == "lstm" else ([cell(x, h)], h)
    args = x @ cell.weight_ih.T, h @ cell.weight_hh.T, state, cell.bias_ih, cell.bias_hh
    *got, _ = RULES[f"_thnn_fused_{name}_cell"].fn(*[arg.numpy() for arg in args])
    np.testing.assert_allclose(got, np.array(want), atol=1e-6)


def test_cudnns_batch_norm_gives_its_statistics_after_its_four_results():
    norm, x = torch.nn.BatchNorm1d(3).requires_grad_(False), torch.randn(5, 3)
    args = [
        arg.numpy().copy() for arg in (x, *norm.parameters(), norm.running_mean, norm.running_var)
    ]
    y, _, _, _, *kept = RULES["cudnn_batch_norm"].fn(*args, True, norm.momentum, norm.eps)
    np.testing.assert_allclose(y, norm(x), atol=1e-5)
    np.testing.assert_allclose(kept, [norm.running_mean, norm.running_var], atol=1e-6)
