"""Every op and front end in the forms for a GPU, on the tests' device."""

import numpy as np
import pytest
import torch

import card_forms
import checks
import loopgrad as lg
import loops
from checks import assert_like_loop, assert_same, doubles, strict
from loopgrad.bench.loops import CASES, MODELS
from op_cases import OPS
from vectorising import assert_vectorised

pytestmark = pytest.mark.slow


def outcome(function, arrays, device, dtype):
    args = [torch.tensor(x, dtype=dtype, device=device, requires_grad=True) for x in arrays]
    y = function(*args)
    cotangent = torch.linspace(-1, 1, y.numel()).view_as(y).to(y)
    return [x.double().cpu() for x in (y, *torch.autograd.grad(y, args, cotangent))]


def arrays_of(name):
    """Values that bfloat16 holds, and none of them whole, where a sampler's slope jumps."""
    random = np.random.default_rng(0)
    return [(2 * random.integers(-32, 32, shape) + 1) / 64 for shape in OPS[name].shapes]


@pytest.fixture
def like_a_card(pytestconfig):
    """Turns the forms on when called, so that a test can run the CPU's own first."""
    yield lambda: card_forms.switch(True)
    card_forms.switch(pytestconfig.getoption("--card-forms"))


@pytest.mark.parametrize("name", OPS)
def test_an_op_agrees_with_its_form_for_a_cpu(name, like_a_card):
    function, arrays = OPS[name].function, arrays_of(name)
    want = outcome(function, arrays, "cpu", torch.float64)
    like_a_card()
    for dtype, tol in ((torch.float32, 1e-4), (torch.bfloat16, 0.06)):
        got = outcome(function, arrays, checks.DEVICE, dtype)
        torch.testing.assert_close(got, want, rtol=tol, atol=tol)


@pytest.mark.parametrize("stride", [1, 2])
def test_more_taps_than_are_unrolled(stride, like_a_card):
    like_a_card()
    x, kernels = doubles((2, 2, 4, 6), (2, 24 // stride**2, 9, 7))
    assert_same(
        lambda *args: lg.local_conv(*args, stride=stride),
        lambda *args: loops.local_conv(*args, (stride, stride)),
        x,
        kernels,
    )


@pytest.mark.parametrize("name", ["deform_conv2d", "locally_connected"])
def test_an_op_that_is_too_large_for_one_step(name, like_a_card, monkeypatch):
    function, arrays = OPS[name].function, arrays_of(name)
    want = outcome(function, arrays, "cpu", torch.float64)
    module = {"deform_conv2d": "deform_conv"}.get(name, name)
    monkeypatch.setattr(f"loopgrad.ops.{module}.CARD_STEP_BYTES", 48)
    like_a_card()
    torch.testing.assert_close(outcome(function, arrays, checks.DEVICE, torch.float64), want)


def draw(case):
    inputs = [x.to(checks.DEVICE) if torch.is_tensor(x) else x for x in case.inputs(1)]
    is_float = [torch.is_tensor(x) and x.is_floating_point() for x in inputs]
    return [x.double().requires_grad_() if f else x for x, f in zip(inputs, is_float, strict=True)]


@pytest.mark.usefixtures("vectorised_only", "unlifted")
@pytest.mark.parametrize(
    "name", ["forward_splat", "zbuffer_render", "glimpses", "superpixel_mean", "ragged_rnn"]
)
def test_a_vectorised_loop(name, like_a_card):
    like_a_card()
    assert_vectorised(CASES[name].loop, lambda: draw(CASES[name]), calls=2)


@pytest.mark.usefixtures("vectorised_only")
@pytest.mark.parametrize("name", ["reorg", "iir_filter", "envelope", "soft_dtw", "forward_splat"])
def test_a_loop_with_fixed_indices(name, like_a_card):
    like_a_card()
    op = strict(CASES[name].loop)
    for _ in range(2):
        assert_like_loop(CASES[name].loop, *draw(CASES[name]), op=op)


@pytest.mark.parametrize("way", ["vectorised_only", "recorded_only"])
def test_a_job_whose_length_changes(way, like_a_card, request):
    def recur(xs, w):
        h, out = xs[0] * 0, []
        for x in xs:
            out.append(h := torch.tanh(h @ w / 8 + x))
        return torch.stack(out)

    request.getfixturevalue(way)
    like_a_card()
    op = strict(recur)
    for length in (20, 31, 17, 40, 26, 150, 23):
        assert_like_loop(recur, *doubles((length, 3, 8), (8, 8)), op=op)


@pytest.mark.parametrize("name", MODELS)
def test_a_recorded_loop(name, like_a_card, recorded_only):
    like_a_card()
    op = strict(MODELS[name].loop)
    for _ in range(2):
        args = draw(MODELS[name])
        if name in ("normed_lstm", "fast_weights", "crf") and not checks.is_on_a_gpu():
            args = [x[: len(x) // 8] if x.ndim == 3 else x for x in args]  # The emulator is slow.
        assert_like_loop(MODELS[name].loop, *args, op=op, tol=1e-7)
