"""Users' loops become one kernel each way, from every front end and for both targets."""

import jax
import pytest
import torch

import card_forms
import loopgrad as lg
from checks import assert_like_loop, doubles, randn, strict
from loopgrad.compiler.lowering.scans import residuals
from loopgrad.interop.kernels.kernel import Kernel
from loopgrad.ops.fused import cpu, cuda


@pytest.fixture(params=["cpu", "gpu"])
def fused(request, monkeypatch):
    """It grows by each fused kernel that is compiled."""
    kernels = []
    for kind in (cpu.Kernel, cuda.Kernel):
        monkeypatch.setattr(
            kind,
            "__call__",
            lambda *args, call=kind.__call__: kernels.append(args[0]) or call(*args),
        )
    card_forms.switch(request.param == "gpu")
    yield kernels
    card_forms.switch(request.config.getoption("--card-forms"))


@pytest.fixture
def programs(monkeypatch):
    """It grows by each program that the bridge runs."""
    found, run = [], Kernel.run
    monkeypatch.setattr(Kernel, "run", lambda self, xs: found.append(self) or run(self, xs))
    return found


def decay(gates, terms):
    out, h = torch.zeros_like(terms), torch.zeros_like(terms[0])
    for t in range(len(terms)):
        out[t] = h = torch.tanh(0.9 * gates[t] * h + terms[t])
    return out


def echo(x, gains, lag):
    y = x.clone()
    for t in range(lag, len(x)):
        y[t] = x[t] + gains[0] * torch.tanh(y[t - 1]) + gains[1] * y[t - lag]
    return y


def lowered(kernel):
    with kernel.lowering() as (fn, inputs):
        return jax.jit(fn).lower(*(spec.aval() for spec in inputs)).as_text()


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)]
)
def test_a_step_of_training_runs_each_direction_once_and_has_no_loop(way, dtype, fused, programs):
    x, op = torch.rand(2, 40, 3).to(dtype).requires_grad_(), strict(decay)
    for _ in range(2):
        programs.clear()
        got = op(*x)
        got = got, *torch.autograd.grad(got.sum(), x)
    want = decay(*(exact := x.double()))
    want, tol = (want, *torch.autograd.grad(want.sum(), exact)), 16 * torch.finfo(dtype).eps
    torch.testing.assert_close(got, want, rtol=tol, atol=tol, check_dtype=False)
    fused.clear()
    jax.clear_caches()
    assert ["stablehlo.while" in lowered(kernel) for kernel in programs] == [False, False]
    assert len(fused) == 2


@pytest.mark.parametrize("lag", [2, 5])
def test_a_filter_that_reads_far_back(way, lag, fused):
    assert_like_loop(echo, *doubles((23, 2), (2,)), lag)
    assert fused


def test_each_result_alone_and_a_second_derivative(way):
    def two(x):
        h, squares = x[0], []
        for t in range(1, len(x)):
            h = torch.tanh(h + x[t])
            squares.append(torch.tanh(h * x[t]).square())
        return h * 2, torch.stack(squares)

    (x,), op = doubles((12, 3)), strict(two)
    for which in (0, 1):
        for is_second in (False, True):
            found = [
                torch.autograd.grad(fn(x)[which].sum(), x, create_graph=is_second)[0]
                for fn in (op, two)
            ]
            found = (
                [torch.autograd.grad(g.square().sum(), x) for g in found] if is_second else found
            )
            torch.testing.assert_close(*found)


@pytest.mark.usefixtures("replays", "cpu_forms")
@pytest.mark.parametrize(("length", "kept"), [(64, 4), (67, 0)])
def test_cheap_steps_keep_only_a_carry_for_each_stretch(length, kept, programs, monkeypatch):
    def leaky(xs):
        h, out = xs[0] * 0, []
        for x in xs:
            out.append(h := (h * x).relu() + x)
        return torch.stack(out)

    monkeypatch.setattr(residuals, "LARGE_STACK_BYTES", 0)
    assert_like_loop(leaky, randn(length, 7))
    stacks = [spec.shape for spec in programs[-2].outputs if len(spec.shape) > 1]
    assert stacks[0] == (length, 7) and sum(shape[0] for shape in stacks[1:]) <= max(1, kept)


@pytest.mark.usefixtures("replays")
def test_a_recorded_table_is_not_kept_for_every_step(programs):
    def hop(table, places, xs):
        table = table.clone()
        for place, x in zip(places, xs, strict=True):
            table[place + 1] = torch.tanh(table[place] + x)
        return table

    places = torch.stack([torch.randperm(500)[:2] for _ in range(20)]).to(randn().device)
    assert_like_loop(hop, randn(501, 3), places, randn(20, 2, 3))
    assert max(torch.Size(spec.shape).numel() for x in programs for spec in x.outputs) == 501 * 3


def partition(emissions, transitions):
    score = emissions[0]
    for t in range(1, len(emissions)):
        score = torch.logsumexp(score[:, :, None] + transitions + emissions[t, :, None], dim=1)
    return score


def test_no_codec_rounds_a_sum_of_probabilities(way):
    (emissions, transitions), op = (randn(64, 8, 5), randn(5, 5)), strict(partition)
    for _ in range(2):
        with lg.saved_activations("int4"):
            ours = op(3 * emissions, transitions)
        plain = partition(3 * emissions, transitions)
        gradients = (torch.autograd.grad(y.sum(), emissions) for y in (ours, plain))
        torch.testing.assert_close(*gradients, rtol=0, atol=1e-3)
