"""What differs for CUDA tensors, on a GPU and on the stand-in alike."""

import concurrent.futures
import copy
import gc
import weakref

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import loopgrad as lg
from checks import assert_like_loop, assert_same, strict
from loopgrad.compiler.choice.copies import Copies
from loopgrad.interop.runtime import devices, handoff, streams
from recording import assert_alike, outcome

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU or the stand-in")
GPU = torch.device("cuda", 0)
WAYS = pytest.mark.parametrize("way", ["vectorised_only", "recorded_only"])


def randn(*shape):
    return torch.randn(shape, device=GPU, requires_grad=True)


def edges(x, w, sources, targets):
    out = torch.zeros_like(x)
    for e in range(len(sources)):
        out[targets[e]] += x[sources[e]] @ w
    return out


def scores(x, w, sources, targets):
    return torch.stack([F.linear(x[i], w).dot(x[j]) for i, j in zip(sources, targets, strict=True)])


def mixed(x, w, sources, targets):
    """A GPU's autocast takes `exp`, `sum` and `softmax` in float32, and a CPU's does not."""
    rows = [x[i] @ w for i in sources]
    return [torch.stack([f(row) for row in rows]) for f in (torch.exp, torch.sum, torch.tanh)]


def graph():
    return randn(9, 8), randn(8, 8) / 4, *torch.randint(9, (2, 40), device=GPU)


@WAYS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("loop", [edges, scores, mixed])
def test_autocast_gives_the_plain_loops_dtypes(loop, dtype, way, request):
    request.getfixturevalue(way)
    op = strict(loop)
    with torch.autocast("cuda", dtype):
        for _ in range(2):
            assert_like_loop(loop, *graph(), op=op, tol=0.25)


@pytest.mark.usefixtures("vectorised_only")
def test_the_autocast_of_a_cpu_leaves_a_gpus_tensors_alone():
    with torch.autocast("cpu", torch.bfloat16):
        assert_like_loop(scores, *graph())


@pytest.mark.usefixtures("vectorised_only")
def test_a_call_that_cannot_be_read_sees_its_tensors_device():
    helper = eval("lambda x: x + torch.ones(3, device=x.device) if x.is_cuda else -x")

    def each(xs):
        return torch.stack([helper(x) for x in xs])

    assert_like_loop(each, randn(20, 3))


@pytest.mark.usefixtures("vectorised_only")
def test_a_loop_is_not_read_with_values_that_a_kernel_asserts_against():
    def losses(xs):
        return torch.stack([F.binary_cross_entropy(x - 1, torch.ones_like(x)) for x in xs])

    assert_like_loop(losses, (1.1 + 0.8 * torch.rand(20, 3, device=GPU)).requires_grad_())


@pytest.mark.usefixtures("vectorised_only", "unchecked")
def test_a_copy_to_the_host_has_a_gradient_only_where_torchs_has():
    def each(xs):
        out = []
        for x in xs:
            with torch.no_grad():
                still = x.cpu()
            written = x.detach().cpu()
            written[0] = x[1].cpu() * 3
            out.append((still * written * x.cpu()).cuda())
        return torch.stack(out)

    assert_like_loop(each, randn(20, 3))


def shear(x):
    out = torch.zeros(x.shape)
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            out[i, (i + j) % x.shape[1]] = x[i, j] * torch.tensor([1.0, 2.0])[j % 2]
    return out


def filtered(xs):
    h, out = torch.zeros(xs.shape[1]), []
    for t, x in enumerate(xs):
        out.append(h := torch.tanh(h + x * t + torch.arange(len(x))))
    return torch.stack(out)


@WAYS
@pytest.mark.parametrize("loop", [shear, filtered])
def test_a_default_device(loop, way, request):
    request.getfixturevalue(way)
    with GPU:
        op = strict(loop)
        for length in (9, 9, 11, 14, 12):
            assert_like_loop(loop, randn(length, 6), op=op)


def test_a_default_device_leaves_a_cpus_tensors_there():
    def rolled(xs):
        return torch.stack([x.roll(i) * (i + 1) for i, x in enumerate(xs)])

    xs = torch.randn(20, 5, requires_grad=True)
    with GPU:
        assert_like_loop(rolled, xs)
        assert_same(lambda x: lg.remap(x[None], [4, 0]), lambda x: x[None][:, :, [4, 0]], xs)


def smooth(xs):
    rows = [xs[0]]
    for t in range(1, len(xs)):
        rows.append(0.5 * rows[-1] + xs[t])
    return torch.stack(rows)


def test_a_custom_backward_may_call_a_compiled_helper_while_its_loop_is_checked():
    helper = lg.compile(smooth)

    class Smooth(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return helper(x)

        @staticmethod
        def backward(ctx, g):
            return helper(g.flip(0)).flip(0)

    def steps(xs):
        h = xs[0] * 0
        for x in xs:
            h = torch.tanh(Smooth.apply(h) + x)
        return h

    pool = concurrent.futures.ThreadPoolExecutor(1)  # A deadlock then fails, and does not hang.
    pool.submit(assert_like_loop, steps, randn(12, 5, 3)).result(timeout=120)


@pytest.mark.parametrize("is_loop", [False, True])
def test_batched_gradients_on_the_devices_thread(is_loop):
    op, plain = (strict(smooth), smooth) if is_loop else (lg.from_jax(jnp.tanh), torch.tanh)
    x = randn(9)
    for derive in (torch.autograd.functional.jacobian, torch.autograd.functional.hessian):
        ours, theirs = (
            derive(lambda x, f=f: f(x).sin().sum(), x, vectorize=True) for f in (op, plain)
        )
        torch.testing.assert_close(ours, theirs)


def stepping(layer, step):
    def loop(xs):
        h, out = xs[0] * 0, []
        for x in xs:
            out.append(h := step(layer, torch.tanh(h + x)))
        return torch.stack(out)

    return loop


LAYERS = {
    "lstm": (lambda: nn.LSTM(8, 8, 2), lambda m, x: m(x)[0]),
    "gru": (lambda: nn.GRU(8, 4, bidirectional=True), lambda m, x: m(x)[0]),
    "rnn": (lambda: nn.RNN(8, 8), lambda m, x: m(x)[0]),
    "lstm_cell": (lambda: nn.LSTMCell(8, 8), lambda m, x: m(x[0], (x[1], x[1]))[0].expand_as(x)),
    "gru_cell": (lambda: nn.GRUCell(8, 8), lambda m, x: m(x[0], x[1]).expand_as(x)),
    "rms_norm": (lambda: nn.RMSNorm(8), lambda m, x: m(x)),
    "batch_norm": (lambda: nn.BatchNorm1d(3), lambda m, x: m(x)),
    "frozen_batch_norm": (lambda: nn.BatchNorm1d(3).eval(), lambda m, x: m(x)),
    "instance_norm": (lambda: nn.InstanceNorm1d(3, affine=True), lambda m, x: m(x)),
    "convolution": (lambda: nn.Conv1d(3, 3, 3, padding=1), lambda m, x: m(x)),
    "attention": (nn.Identity, lambda _, x: F.scaled_dot_product_attention(*[x[None]] * 3)[0]),
    "heads": (lambda: nn.MultiheadAttention(8, 1), lambda m, x: m(x, x, x, need_weights=False)[0]),
    "log_sigmoid": (nn.LogSigmoid, lambda m, x: m(x)),
}


@WAYS
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_that_reaches_other_ops_on_a_gpu(name, way, request):
    is_recurrent = name in ("lstm", "gru", "rnn")  # Those are only recorded, on a CPU too.
    request.getfixturevalue("recorded_first" if is_recurrent else way)
    layers, xs = [LAYERS[name][0]().to(GPU) for _ in range(2)], randn(10, 2, 3, 8)
    layers[1].load_state_dict(layers[0].state_dict())
    ours, theirs = (stepping(layer, LAYERS[name][1]) for layer in layers)
    assert_alike(
        outcome(strict(ours), [xs], 0, layers[0]), outcome(theirs, [xs], 0, layers[1]), 2e-3
    )
    assert torch.backends.cudnn.enabled and torch.backends.cuda.flash_sdp_enabled()


def test_dropout_inside_cudnn_is_refused_by_name():
    loop = stepping(nn.LSTM(8, 8, 2, dropout=0.5).to(GPU), LAYERS["lstm"][1])
    with pytest.raises(lg.CompileError, match="dropout between its layers"):
        strict(loop)(randn(10, 2, 3, 8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("width", [3, 2501])
def test_bernoulli_draws_what_torch_draws(dtype, width):
    def spikes(xs):
        h, out = xs[0] * 0, []
        for x in xs:
            out.append(hits := torch.bernoulli(x))
            h = 0.5 * h + hits
        return torch.stack(out), h

    op, xs, seen = strict(spikes), torch.rand(20, width, device=GPU).to(dtype), []
    for fn in (op, op, spikes):
        torch.manual_seed(1)
        seen.append([*fn(xs), torch.rand(3, device=GPU)])
    torch.testing.assert_close(seen[:2], seen[2:] * 2)


def test_the_current_device_stays_the_callers():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = torch.randn(20, 3, device="cuda:1", requires_grad=True)
    assert_same(lg.from_jax(jnp.sin), torch.sin, x)
    assert_like_loop(smooth, x)
    assert torch.zeros(1, device="cuda").device == GPU


def test_starting_jax_leaves_the_current_device(monkeypatch):
    monkeypatch.setattr(devices, "runtime_has_started", lambda: False)
    last = torch.cuda.device_count() - 1
    monkeypatch.setattr(jax, "local_devices", lambda: torch.cuda.set_device(last))
    devices.start(GPU)
    assert torch.cuda.current_device() == 0


def test_an_input_is_held_until_torchs_stream_waits(monkeypatch):
    copies, were_held = [], []
    exportable, export = handoff.exportable, handoff.array_to_capsule

    def noted(*args):
        copies.append(weakref.ref(dense := exportable(*args)))
        return dense

    def export_late(y, stream):
        y.block_until_ready()
        gc.collect()
        were_held.append(copies[-1]() is not None)
        return export(y, stream)

    monkeypatch.setattr(handoff, "exportable", noted)
    monkeypatch.setattr(handoff, "array_to_capsule", export_late)
    lg.from_jax(jnp.sin)(torch.ones(8, 8, device=GPU)[:, ::2])
    assert were_held == [True]


def test_xla_waits_before_a_call_and_before_it_gets_an_output_back(monkeypatch):
    events, hold_back, export = [], streams.Link.hold_back_xla, handoff.array_to_capsule

    def exported(y, stream):
        events.append("output")
        weakref.finalize(y, events.append, "freed")
        return export(y, stream)

    op, x = lg.from_jax(lambda x: x + 1), torch.ones(32, device=GPU)[16:]
    gc.collect()
    monkeypatch.setattr(
        streams.Link, "hold_back_xla", lambda x: hold_back(x) or events.append("wait")
    )
    monkeypatch.setattr(handoff, "array_to_capsule", exported)
    view = op(x)[:2]
    assert view.tolist() == [2, 2] and events == ["wait", "output"]
    del view
    assert events == ["wait", "output", "wait", "freed"]


@pytest.mark.parametrize("shape", [(), (0, 3), (1, 4, 1), (2, 3)])
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.int64, torch.complex64])
def test_the_hand_off_takes_any_shape_and_dtype(shape, dtype):
    x = torch.randint(5, shape, device=GPU).to(dtype).requires_grad_(dtype == torch.bfloat16)
    y = lg.from_jax(lambda x: x * x)(x)
    torch.testing.assert_close([y, copy.deepcopy(y.detach())], [x * x] * 2)
    if x.requires_grad:
        y.mul_(2).sum().backward()
        torch.testing.assert_close(x.grad, 4 * x)


def test_graph_capture_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="CUDA graph"):
        lg.from_jax(jnp.sin)(randn(3))


@pytest.fixture
def failures(monkeypatch):
    """So many of XLA's next runs are out of memory."""
    left, run = [0], handoff._run_on_cuda

    def failing(*args):
        if left[0]:
            left[0] -= 1
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory, for 2GiB.\nMore.")
        return run(*args)

    monkeypatch.setattr(handoff, "_run_on_cuda", failing)
    return left


def test_an_op_that_is_out_of_memory_frees_torchs_cache_and_then_raises(failures, monkeypatch):
    op, x, freed = lg.from_jax(lambda x: jnp.sin(x)), randn(4), []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: freed.append(failures[0]))
    failures[0] = 1
    assert_same(op, torch.sin, x)
    assert freed == [0]
    failures[0] = 2
    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)'cuda:0'.*2GiB.*smaller batch"):
        op(x)


@WAYS
def test_a_loop_that_was_out_of_memory_once_is_not_refused(failures, way, request):
    request.getfixturevalue(way)

    def halved(xs):
        return smooth(xs)

    op, xs = strict(halved), randn(21 + len(way), 7)
    failures[0] = 1000
    torch.testing.assert_close(op(xs), smooth(xs))
    assert failures[0] < 1000
    failures[0] = 0
    assert_like_loop(halved, xs, op=op)
    failures[0] = 2
    with pytest.raises(torch.OutOfMemoryError):
        op(xs)  # So it runs compiled.
    assert_like_loop(halved, xs, op=op)


@pytest.mark.usefixtures("vectorised_only")
def test_no_room_for_the_checks_copies_is_no_refusal(monkeypatch):
    def no_room(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    op, xs = strict(smooth), randn(23, 7)
    with monkeypatch.context() as patch:
        patch.setattr(Copies, "_make", no_room)
        torch.testing.assert_close(op(xs), smooth(xs))
    assert "memory ran out" in str(lg.report())
    y = op(xs)
    assert "loopgrad" in y.grad_fn.name()
