"""What only a GPU can decide."""

import time

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F

import loopgrad as lg
from checks import STAND_IN, assert_same, run_python
from loopgrad.interop.runtime.devices import jax_device
from loopgrad.ops.fused.scan import passes_trial

pytestmark = pytest.mark.skipif(
    bool(STAND_IN) or not torch.cuda.is_available(), reason="needs a GPU"
)
CARD = torch.device("cuda", 0)


def randn(*shape):
    return torch.randn(shape, device=CARD, requires_grad=True)


def stall(cycles=20_000_000):
    """Queue slow work, so that whatever follows on this stream is still pending."""
    torch.cuda._sleep(cycles)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_each_card_runs_its_own_tensors_and_is_left_to_torch():
    for index in range(torch.cuda.device_count()):
        x = torch.randn(4097, device=f"cuda:{index}", requires_grad=True)
        assert_same(lambda x: lg.from_jax(jnp.sin)(x[1:]), lambda x: x[1:].sin(), x)
        total = torch.cuda.mem_get_info(index)[1]
        assert jax_device(x.device).memory_stats()["pool_bytes"] < total / 4


def test_xla_launches_our_own_kernels():
    assert passes_trial(jax_device(CARD))


@pytest.mark.parametrize("is_side_stream", [False, True])
def test_streams_are_ordered_in_both_directions(is_side_stream):
    op, native = lg.from_jax(jnp.negative), jnp.zeros(1 << 24)
    with torch.cuda.stream(torch.cuda.Stream() if is_side_stream else None):
        x, samples = torch.empty(1 << 24, device=CARD), []
        for step in range(30):
            stall()
            y = op(x.fill_(step))
            x.zero_()
            stall()
            samples.append(y[::4096].clone())
            del y
            native = native + 1  # would take y's memory, and waits for no torch kernel
        assert all((sample == -step).all() for step, sample in enumerate(samples))


def test_torch_waits_for_a_slow_kernel():
    op = lg.from_jax(lambda x: jax.lax.fori_loop(0, 200, lambda _, y: jnp.roll(y, 1) + 1, x))
    for step in range(5):
        assert (op(torch.full((1 << 24,), float(step), device=CARD)) == step + 200).all()


def test_an_input_may_move_between_torchs_memory_and_xlas():
    @lg.from_jax
    def step(h, rows):
        return h, *[jnp.sort(rows * i, i % 2) for i in range(1, 9)]

    h, rows = torch.ones(1 << 19, device=CARD), torch.randn(32, 32, device=CARD)
    for _ in range(4):
        h = step(step(h.clone(), rows)[0], rows)[0]
    assert (h == 1).all()


def test_a_dropped_output_is_freed_with_no_further_op():
    def in_use():
        torch.cuda.synchronize()
        time.sleep(0.1)
        return jax_device(CARD).memory_stats()["bytes_in_use"]

    y = lg.from_jax(jnp.negative)(torch.ones(1 << 24, device=CARD))
    view, held = y[:1], in_use()
    del y
    assert in_use() > held - (1 << 26)
    del view
    assert in_use() <= held - (1 << 26)


def test_a_result_that_no_gpu_holds_raises_torchs_error_and_spoils_nothing():
    x = torch.ones(1 << 19, device=CARD)
    with pytest.raises(torch.OutOfMemoryError, match="smaller batch"):
        lg.from_jax(lambda x: x[:, None] + x)(x)
    assert (lg.from_jax(jnp.negative)(x) == -1).all()


def test_float32_products_are_exact_unless_tf32_is_allowed():
    op, eye = lg.from_jax(jnp.matmul), torch.eye(256, device=CARD)
    x = torch.full_like(eye, 1 + 2**-12)
    torch.set_float32_matmul_precision("high")
    try:
        op(x, eye)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(op(x, eye), x)


def test_a_pinned_tensor_stays_on_the_cpu():
    x = torch.randn(64).pin_memory()
    torch.testing.assert_close(lg.from_jax(jnp.sin)(x), x.sin())


def test_mixed_devices_are_named():
    with pytest.raises((ValueError, RuntimeError), match="cpu"):
        lg.from_jax(jnp.add)(randn(4), torch.ones(4))


def test_graph_capture_is_refused_and_may_drop_an_output():
    op, x, stream = lg.from_jax(jnp.sin), torch.ones(8, device=CARD), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        y = op(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        doubled = 2 * x
        del y
        with pytest.raises(RuntimeError, match="CUDA graph"):
            op(x)
    graph.replay()
    assert doubled.tolist() == [2] * 8
    torch.testing.assert_close(op(x), x.sin())


def gradients_repeat(op, x):
    cotangent = torch.randn_like(op(x))
    first, *rest = (torch.autograd.grad(op(x), x, cotangent)[0] for _ in range(5))
    return all(torch.equal(first, other) for other in rest)


def test_the_backward_of_a_table_is_repeatable():
    taps = lg.TapTable.sphere(60, 60)
    assert gradients_repeat(lambda x: lg.expand_patches(x, taps), randn(8, 16, 60, 60))


@pytest.mark.parametrize("name", ["grid_sample", "remap", "deform_conv2d"])
def test_a_scatter_is_repeatable_if_torch_is_told_to_be(name, request):
    grid, index = torch.rand(2, 48, 48, 2, device=CARD), torch.randint(16, (2000,), device=CARD)
    offset, weight = randn(2, 18, 14, 14).detach(), randn(4, 4, 3, 3).detach()
    op = {
        "grid_sample": lambda x: lg.grid_sample(x, grid, align_corners=False),
        "remap": lambda x: lg.remap(x, index),
        "deform_conv2d": lambda x: lg.deform_conv2d(x, offset, weight),
    }[name]
    x = randn(2, 4, 16, 16)
    op(x).sum().backward()  # A kernel that was compiled before the switch must not be used.
    request.getfixturevalue("deterministic")
    assert gradients_repeat(op, x)


def test_an_index_on_the_card_is_checked_after_a_change():
    x, index = randn(2, 3, 8), torch.arange(4, device=CARD)
    assert_same(lg.remap, lambda x, index: x[:, :, index], x, index)
    index.data[0] = 7  # Torch's version counter does not see this.
    assert_same(lg.remap, lambda x, index: x[:, :, index], x, index)
    index[1] = 8
    with pytest.raises((ValueError, IndexError), match=r"index\[1\]"):
        lg.remap(x, index)


def test_a_model_under_autocast_and_torch_compile():
    conv = torch.nn.Conv2d(3, 8, 3).to(CARD)

    def model(shuffle, x):
        with torch.autocast("cuda", torch.bfloat16):
            return shuffle(conv(x), 2).float().sin()

    ours = torch.compile(lambda x: model(lg.pixel_shuffle, x), backend="aot_eager", fullgraph=True)
    assert_same(ours, lambda x: model(F.pixel_shuffle, x), randn(2, 3, 8, 8), tol=0.05)


def test_the_kernel_cache_holds_nothing_but_kernels(tmp_path):
    script = """
        import torch, jax.numpy as jnp, loopgrad as lg
        x = torch.ones(64, 64, device="cuda")
        print(lg.from_jax(jnp.matmul)(x, x)[0, 0].item())
    """
    for _ in range(2):
        env = {"LOOPGRAD_CACHE_DIR": str(tmp_path), "JAX_ENABLE_COMPILATION_CACHE": "true"}
        assert run_python("-c", script, **env).strip() == "64.0"
    assert [*tmp_path.glob("*-cache")] and all(path.is_file() for path in tmp_path.iterdir())
