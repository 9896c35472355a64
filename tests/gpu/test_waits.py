"""A steady call makes the host wait only where `docs/gpu.md` says so, and uploads nothing."""

import contextlib

import pytest
import torch

import loopgrad as lg
from checks import STAND_IN, strict
from loopgrad.bench.loops import CASES, MODELS
from loopgrad.bench.stepper import placed
from op_cases import OPS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU or the stand-in")
GPU = torch.device("cuda", 0)


@contextlib.contextmanager
def waiting(times, may_upload=False):
    """The stand-in counts. A GPU is kept busy, and must still be so unless the host has waited."""
    if STAND_IN:
        before = STAND_IN.counts()
        yield
        counts = STAND_IN.counts().since(before)
        assert counts.waits == times and (may_upload or not counts.uploads)
        return
    torch.cuda.synchronize()
    torch.cuda._sleep(1_000_000_000)
    busy = torch.cuda.current_stream().record_event()
    yield
    assert busy.query() == bool(times)
    torch.cuda.synchronize()


def backward(y, args):
    torch.autograd.grad(y, [x for x in args if getattr(x, "requires_grad", False)], y.detach())


def assert_steady(op, args, forward_waits=0, backward_waits=0, may_upload=False):
    for _ in range(3):
        backward(op(*args), args)
    with waiting(forward_waits, may_upload):
        y = op(*args)
    with waiting(backward_waits, may_upload):
        backward(y, args)


@pytest.mark.parametrize("mode", ["compiled", "plain"])
@pytest.mark.parametrize("name", OPS)
def test_an_op(name, mode):
    args = [torch.rand(shape, device=GPU, requires_grad=True) for shape in OPS[name].shapes]
    waits = int((name, mode) == ("correlation_lookup", "plain"))
    with lg.mode(mode):
        assert_steady(OPS[name].function, args, waits, may_upload=mode == "plain")


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_remap_with_a_tensor_of_indices(place):
    x = torch.randn(2, 3, 8, 8, device=GPU, requires_grad=True)
    assert_steady(lg.remap, [x, torch.randint(64, (5, 7), device=place)])


def on_gpu(case):
    return [placed(x, GPU) for x in case.inputs(1)]


@pytest.mark.usefixtures("vectorised_only")
@pytest.mark.parametrize(
    ("name", "waits"),
    [
        ("iir_filter", 0),
        ("demosaic", 0),
        ("envelope", 0),
        ("message_passing", 1),
        ("forward_splat", 1),
    ],
)
def test_a_vectorised_loop_reads_only_its_flags(name, waits):
    assert_steady(strict(CASES[name].loop), on_gpu(CASES[name]), forward_waits=waits)


@pytest.mark.usefixtures("recorded_first")
@pytest.mark.parametrize("name", ["state_space", "crf"])
def test_a_recorded_loop_reads_only_whether_its_gradients_are_finite(name):
    assert_steady(strict(MODELS[name].loop), on_gpu(MODELS[name]), backward_waits=1)


@pytest.mark.parametrize(("way", "waits"), [("vectorised_only", 0), ("recorded_only", 1)])
def test_a_loop_whose_length_changes(way, waits, request):
    def decay(xs):
        h, out = xs[0] * 0, []
        for x in xs:
            out.append(h := torch.tanh(0.5 * h + x))
        return torch.stack(out)

    request.getfixturevalue(way)
    op = strict(decay)
    for length in (40, 33, 47, 36, 44):
        xs = torch.randn(length, 8, device=GPU, requires_grad=True)
        backward(op(xs), [xs])
    assert_steady(op, [xs[:41]], backward_waits=waits, may_upload=True)


def test_saved_activations_keep_what_is_not_finite():
    def saved(x):
        with lg.saved_activations("int4") as store:
            y = (2 * x).sin()
        return y.grad_fn._saved_self, store

    x = torch.randn(64, 512, device=GPU, requires_grad=True)
    spoilt = x.clone()
    spoilt[3, 5] = -torch.inf
    restored, larger = saved(spoilt)
    assert restored[3, 5] == -torch.inf and restored.isfinite().sum() == x.numel() - 1
    with waiting(0):
        _, store = saved(x)
    assert larger.stored_bytes == store.stored_bytes + x.numel() // 4
