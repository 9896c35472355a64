"""Users' loops reach a GPU with no more of a loop than they need, by either way."""

import jax
import pytest
import torch

from checks import assert_like_loop, doubles, strict
from loopgrad.interop.kernels.kernel import Kernel

pytestmark = pytest.mark.usefixtures("as_on_a_card")


def decay(gates, terms):
    out, h = torch.zeros_like(terms), torch.zeros_like(terms[0])
    for t in range(len(terms)):
        out[t] = h = 0.9 * gates[t] * h + terms[t]
    return out


def echo(x, gains, lag):
    y = x.clone()
    for t in range(lag, len(x)):
        y[t] = x[t] + gains[0] * torch.sin(y[t - 1]) + gains[1] * y[t - lag]
    return y


def lowered(kernel):
    with kernel.lowering() as (fn, inputs):
        return jax.jit(fn).lower(*(spec.aval() for spec in inputs)).as_text()


@pytest.mark.parametrize("way", ["traced_only", "recorded_first"])
@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)]
)
def test_a_linear_recurrence_has_no_loop_in_either_direction(way, dtype, request, monkeypatch):
    request.getfixturevalue(way)
    kernels, run = set(), Kernel.run
    monkeypatch.setattr(Kernel, "run", lambda self, xs: kernels.add(self) or run(self, xs))
    x = torch.rand(2, 40, 3).to(dtype).requires_grad_()
    exact = x.double()
    got, want = strict(decay)(*x), decay(*exact)
    got, want = (
        (got, *torch.autograd.grad(got.sum(), x)),
        (want, *torch.autograd.grad(want.sum(), exact)),
    )
    tol = 8 * torch.finfo(dtype).eps
    torch.testing.assert_close(got, want, rtol=tol, atol=tol, check_dtype=False)
    assert len(kernels) >= 2
    assert not any("stablehlo.while" in lowered(kernel) for kernel in kernels)


@pytest.mark.usefixtures("traced_only")
@pytest.mark.parametrize("lag", [2, 4, 5])
def test_rings_that_are_shifted_and_rings_that_go_round(lag):
    assert_like_loop(echo, *doubles((13, 2), (2,)), lag)
