import gc
import platform
import weakref

import jax
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import checks
import loopgrad as lg
from checks import randn, run_python
from loopgrad.bench.resnet import resnet18
from loopgrad.interop.saved import blocks

NAMES = ["int8", "int4", "int2", "bfloat16"]


class Keep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, anchor, *tensors):
        ctx.save_for_backward(*tensors)
        return anchor.clone()


class Copies:
    def encode(self, tensor):
        return {"values": tensor.cpu().numpy().copy(), "device": tensor.device}

    def decode(self, packed):
        return torch.from_numpy(packed["values"]).to(packed["device"])


def saved(codec, *tensors):
    """The tensors as backward would see them, and the store."""
    with lg.saved_activations(codec) as store:
        y = Keep.apply(randn(), *tensors)
    return y.grad_fn.saved_tensors, store


def activation(*shape, dtype=torch.float32):
    return randn(*shape, dtype=dtype) + 0


def gradient(model, loss):
    parts = torch.autograd.grad(loss, list(model.parameters()))
    return torch.cat([part.flatten() for part in parts]).double()


def agreement(model, loss, codec):
    """The cosine of the gradient to the exact one, for the same random numbers."""
    torch.manual_seed(1)
    exact = loss()
    torch.manual_seed(1)
    with lg.saved_activations(codec):
        lossy = loss()
    assert torch.equal(lossy, exact)
    return F.cosine_similarity(gradient(model, lossy), gradient(model, exact), 0)


@given(
    st.sampled_from([(1,), (1031,), (3, 700), (5, 9, 64)]),
    st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]),
    st.sampled_from(["int8", "bfloat16"]),
    st.sampled_from(
        [
            lambda x: x,
            lambda x: x.transpose(0, -1),
            lambda x: x[..., 1:],
            lambda x: x[..., ::2],
            lambda x: x.expand(3, *x.shape),
            lambda x: x.flatten().unfold(0, 1 + x.numel() // 2, 7),
        ]
    ),
)
def test_any_shape_dtype_and_layout(shape, dtype, codec, view):
    x = view(activation(*shape, dtype=dtype))
    (back,), _ = saved(codec, x)
    torch.testing.assert_close(back, x, rtol=0, atol=0.06)


@pytest.mark.parametrize("codec", NAMES)
def test_what_survives_exactly(codec):
    layer, x = nn.Linear(64, 64, device=checks.DEVICE), activation(2000)
    index = torch.randint(-300, 300, (2000,), device=x.device)
    exact = layer.weight.T, layer.weight.half(), x > 0, index, index << 40, x[:9], x.cfloat()
    torch.testing.assert_close(saved(codec, *exact)[0], exact, rtol=0, atol=0)
    x[[3, 700, 1999]] = torch.tensor([torch.nan, torch.inf, -torch.inf], device=x.device)
    (back,), _ = saved(codec, x)
    for test in (torch.isnan, torch.isposinf, torch.isneginf):
        assert torch.equal(test(back), test(x))


def test_a_tensor_is_stored_once_however_it_is_viewed():
    x = activation(64, 512)
    back, store = saved("int4", x, x, x.T, x.view(-1))
    assert store.original_bytes == x.nbytes
    assert 7 < store.original_bytes / store.stored_bytes < 8
    assert torch.equal(back[0].T, back[2])


def test_tensors_that_share_memory_are_not_confused():
    x = activation(64, 64, 2)
    views = x[:32], x[32:], x[..., 0], x[..., 0].T, x[..., 1], x.view(-1)[:4096]
    for codec in ("int8", Copies()):
        torch.testing.assert_close(saved(codec, *views)[0], views, rtol=0, atol=0.06)


def test_a_buffer_that_is_refilled_is_stored_again():
    x = activation(2048)
    with lg.saved_activations("int8"):
        first = Keep.apply(randn(), x)
        second = Keep.apply(randn(), x.neg_())
    torch.testing.assert_close(second.grad_fn.saved_tensors[0], x, rtol=0, atol=0.06)
    with pytest.raises(RuntimeError, match="inplace"):
        _ = first.grad_fn.saved_tensors


@pytest.mark.slow
@pytest.mark.parametrize("codec", [*NAMES, Copies()])
def test_the_original_is_released(codec):
    x = activation(64, 512)
    storage = weakref.ref(x.untyped_storage())
    with lg.saved_activations(codec):
        loss = x.sin().sum()
    del x
    gc.collect()
    assert storage() is None
    assert loss.grad_fn is not None


@pytest.mark.parametrize("changed", [0, 1, 2])
def test_a_change_in_place_is_detected(changed):
    tensors = activation(64, 64), activation(64, 64)[0], nn.Parameter(randn(64, 64))
    with lg.saved_activations("int8"):
        loss = (tensors[0].sin() + tensors[1].sin() + tensors[2].sin()).sum()
    with torch.no_grad():
        tensors[changed][0] += 1
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("codec", "cosine"),
    [("int8", 0.9995), ("int4", 0.96), ("int2", 0.7), ("bfloat16", 0.9999), (Copies(), 1 - 1e-9)],
)
def test_resnet(codec, cosine):
    model, x = resnet18().to(checks.DEVICE), randn(4, 3, 64, 64).detach()
    labels = torch.arange(4, device=x.device)
    assert agreement(model, lambda: F.cross_entropy(model(x), labels), codec) > cosine


@pytest.mark.slow
@pytest.mark.parametrize("dropout", [0, 0.1])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_transformer(dropout, is_mixed):
    model = nn.TransformerEncoderLayer(64, 4, 128, dropout, batch_first=True, device=checks.DEVICE)
    x, target = randn(2, 16, 128, 64).detach()
    mask = nn.Transformer.generate_square_subsequent_mask(128, x.device)

    def loss():
        with torch.autocast(x.device.type, torch.bfloat16, is_mixed):
            return F.mse_loss(model(x, mask), target)

    assert agreement(model, loss, "int8") > 0.999


@pytest.mark.parametrize("codec", NAMES)
@pytest.mark.parametrize(
    "reduce",
    [
        lambda x: x.amax(1),
        lambda x: x.T[1:].amin(0),
        torch.max,
        torch.median,
        lambda x: x.norm(torch.inf, 1),
        lambda x: (30 * x).logsumexp(1),
        lambda x: torch.linalg.solve(x, x[0].detach()),
        lambda x: x[:4].scatter_reduce(0, (x > 0).long(), x, "amax"),
    ],
)
def test_a_backward_that_rounding_would_break_is_exact(codec, reduce):
    x = activation(64, 64)
    with lg.saved_activations(codec) as store:
        y = reduce(x)
    assert store.stored_bytes <= store.original_bytes
    assert torch.equal(*(torch.autograd.grad(z.sum(), x)[0] for z in (y, reduce(x))))


@pytest.mark.parametrize("codec", ["int8", "bfloat16", Copies()])
@pytest.mark.parametrize("inplace", [False, True])
def test_noise_that_is_saved_before_it_is_drawn(codec, inplace):
    x = randn(4096)
    with lg.saved_activations(codec):
        y = F.rrelu(x + 0, 0.1, 0.9, training=True, inplace=inplace)
        (inside,) = torch.autograd.grad(y.sum(), x, retain_graph=True)
    for slopes in (inside, *torch.autograd.grad(y.sum(), x)):
        torch.testing.assert_close(slopes, y / x, rtol=0, atol=0.01)


def test_one_tensor_may_be_kept_both_rounded_and_exact():
    x = activation(64, 512)
    with lg.saved_activations("int8") as store:
        sine, peak = x.sin(), x.amax()
    assert store.original_bytes == x.nbytes + peak.nbytes
    assert store.stored_bytes == pytest.approx(1.25 * x.nbytes, rel=0.01)
    assert torch.autograd.grad(peak, x)[0].sum() == 1
    torch.testing.assert_close(torch.autograd.grad(sine.sum(), x)[0], x.cos(), rtol=0, atol=0.06)


@pytest.mark.parametrize(
    "layer",
    [nn.ReLU6(True), nn.SiLU(True), nn.GroupNorm(2, 8), nn.LayerNorm(64), nn.Softmax(2), nn.Tanh()],
)
def test_common_layers_are_compressed(layer):
    with lg.saved_activations("int4") as store:
        layer.to(checks.DEVICE)(activation(64, 8, 64))
    assert store.original_bytes > 5.5 * store.stored_bytes


def test_log_probabilities_are_stored_once_in_bfloat16():
    with lg.saved_activations("int2") as store:
        F.cross_entropy(activation(64, 512), torch.arange(64, device=checks.DEVICE))
    assert store.original_bytes / store.stored_bytes == pytest.approx(2, rel=0.01)


def test_sharp_attention_does_not_blow_up():
    model = nn.MultiheadAttention(64, 4, device=checks.DEVICE)
    x, target = randn(2, 128, 16, 64).detach()

    def loss():
        return F.mse_loss(model(*[4 * x] * 3, need_weights=False)[0], target)

    # The stand-in has no fused attention, and torch's spelled-out form saves rounded inputs.
    assert agreement(model, loss, "int4") > (0.95 if checks.STAND_IN else 0.97)


def test_loopgrads_own_ops_and_a_second_derivative():
    model = lg.nn.TableConv2d(2, 3, lg.TapTable.sphere(16, 16), device=checks.DEVICE)
    x = activation(4, 2, 16, 16)

    def penalty():
        (slope,) = torch.autograd.grad(model(x).tanh().sum(), x, create_graph=True)
        return slope.square().sum()

    with lg.saved_activations("int8"):
        lossy = penalty()
    assert F.cosine_similarity(gradient(model, lossy), gradient(model, penalty()), 0) > 0.999


def test_a_new_size_compiles_nothing_and_stores_no_padding(caplog):
    saved("int8", activation(2000))
    with jax.log_compiles():
        for size in (1025, 40_000, 140_000, 2_200_001):
            (back,), store = saved("int8", x := activation(size))
            torch.testing.assert_close(back, x, rtol=0, atol=0.06)
            assert store.stored_bytes == -(-size // 512) * (512 + 16)
    assert "Compiling" not in caplog.text


def test_each_block_has_its_own_noise_and_any_block_may_be_infinite():
    step = blocks.GROUPS[randn().device.type][1] * 512
    x = activation(step).repeat(3)
    x.detach()[step + 7] = torch.inf
    ((back,), _) = saved("int4", x)
    assert back[step + 7] == torch.inf and back.isfinite().sum() == len(x) - 1
    assert not torch.equal(back[:step], back[-step:])


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's heap")
def test_the_process_really_takes_less_memory():
    script = """
        import contextlib, sys, torch, loopgrad as lg
        from loopgrad.bench.memory import _high_water_mark
        model = torch.nn.Sequential(*(torch.nn.GELU() for _ in range(100)))
        def peak(size):
            x = torch.randn(size, requires_grad=True)
            with lg.saved_activations("int4") if sys.argv[1:] else contextlib.nullcontext():
                loss = model(x).sum()
            loss.backward()
            return _high_water_mark()
        print(-peak(2000) + [peak(2_000_000) for _ in range(3)][-1])
    """
    assert int(run_python("-c", script, "int4")) < 0.5 * int(run_python("-c", script))


def test_a_codec_of_ones_own_is_counted():
    _, store = saved(Copies(), activation(8, 8))
    assert store.original_bytes == store.stored_bytes == 256


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (torch.flatten, r"shape \(64,\).* shape \(8, 8\)"),
        (torch.Tensor.half, r"torch\.float16.* torch\.float32"),
        (torch.Tensor.tolist, "a list"),
    ],
)
def test_a_codec_that_returns_something_else_is_named(spoil, message):
    class Spoilt(Copies):
        def decode(self, packed):
            return spoil(super().decode(packed))

    with pytest.raises(ValueError, match=f"`Spoilt.decode` returned .*{message}"):
        saved(Spoilt(), activation(8, 8))


@pytest.mark.parametrize(
    ("codec", "error", "message"),
    [
        ("int3", ValueError, "`codec` is 'int3'. Choose from 'int8'"),
        (torch.int8, TypeError, "`codec` is torch.int8"),
        (Copies, TypeError, "Pass an instance"),
    ],
)
def test_bad_codecs(codec, error, message):
    with pytest.raises(error, match=message):
        lg.saved_activations(codec)


def pick(x, places):
    return torch.stack([x.flatten()[int(50 * place.abs())] for place in places.flatten()])


def pick_by_steps(x, places):
    h = x.flatten()[:1024]
    for row in places.view(-1, 1024):
        h = h + x.flatten()[(50 * F.dropout(row, 0).abs()).long()]
    return h


@pytest.mark.parametrize(
    "sample",
    [
        lambda x, grid: F.grid_sample(x, grid, align_corners=False),
        lambda x, grid: lg.grid_sample(x, grid, align_corners=False),
        lambda x, grid: lg.splat(x, 9 * grid.permute(0, 3, 1, 2)),
        checks.strict(pick),
        checks.strict(pick_by_steps),
    ],
)
def test_coordinates_are_not_rounded(sample):
    x, grid = randn(1, 1, 64, 64), randn(1, 64, 64, 2).detach() / 2
    with lg.saved_activations("int4"):
        ours = sample(x, 1 * grid)
    weights = torch.randn_like(ours)
    gradients = (torch.autograd.grad(y, x, weights) for y in (ours, sample(x, grid)))
    torch.testing.assert_close(*gradients)
