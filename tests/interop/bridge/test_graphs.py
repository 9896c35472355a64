"""`torch.compile`, `torch.export` and other tracers."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import loopgrad as lg
from checks import assert_same, randn, run_python
from loopgrad.interop.bridge import graph_op
from op_cases import OPS, TAPS

wave = lg.from_jax(lambda x, w: jnp.sin(x) * w)


def torch_wave(x, w):
    return x.sin() * w


class Net(torch.nn.Module):
    def forward(self, x, w):
        return wave(x, w) + x * w


def compiled(fn, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(fn, fullgraph=True, backend=backend, **options)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_a_model_compiles_whole(backend):
    conv = lg.nn.TableConv2d(2, 4, TAPS, device=randn().device)

    def model(x, w):
        return lg.depth_to_space(wave(conv(x + 1), w), 2).relu()

    fast = compiled(model, backend)
    for batch in (2, 3, 5):
        assert_same(fast, model, randn(batch, 2, 4, 6), randn(6))


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("dynamic", [None, True])
def test_every_op_takes_new_batch_sizes_without_compiling_again(name, dynamic):
    op, shapes, batched, _ = OPS[name]
    fast = compiled(op, dynamic=dynamic)
    with torch._dynamo.config.patch(recompile_limit=1 if dynamic else 2):
        for batch in (9, 10, 11):
            args = [
                randn(batch, *s[1:]) if i < batched else randn(*s) for i, s in enumerate(shapes)
            ]
            assert_same(fast, op, *args)


def test_output_sizes_may_be_formulas():
    op = lg.from_jax(lambda x: jnp.concatenate([jnp.outer(x, x).ravel(), x[1::2]]))
    fast = compiled(lambda x: op(x) + 1, dynamic=True)
    with torch._dynamo.config.patch(recompile_limit=1):
        for size in (4, 5, 8):
            assert_same(fast, lambda x: torch.cat([x.kron(x), x[1::2]]) + 1, randn(size))


@pytest.mark.parametrize(
    "fn", [lambda x: x * x if x.shape[0] == 5 else 2 * x, lambda x: x[:2] if len(x) > 4 else x * x]
)
def test_a_function_may_branch_on_a_size(fn):
    op = lg.from_jax(fn)
    fast = compiled(lambda x: op(x))
    for size in range(2, 7):
        assert_same(fast, fn, randn(size))


def test_a_shape_that_a_size_test_changes_raises():
    op = lg.from_jax(lambda x: x[:2] if x.shape[0] == 5 else x)
    fast = compiled(lambda x: op(x), dynamic=True)
    fast(randn(3))
    with pytest.raises(RuntimeError, match="dynamic=False"):
        fast(randn(5))


@pytest.mark.slow
def test_ops_tables_and_static_values_are_told_apart():
    fast = compiled(lambda op, x, *static: op({"x": [x]}, *static)["y"])
    for k in (2, 3):
        op = lg.from_jax(lambda tree, k=k: {"y": k * tree["x"][0]})
        assert_same(lambda x, op=op: fast(op, x), lambda x, k=k: k * x, randn(3))
    for k in (4, 5, 0.5, 0.25):
        assert_same(lambda x, k=k: fast(op, x, k), lambda x, k=k: k * x, randn(3))
    fast, x = compiled(lg.expand_patches), randn(1, 1, 4, 6)
    for taps in (TAPS, lg.TapTable(TAPS.rows[::-1], TAPS.cols)):
        assert_same(fast, lg.expand_patches, x, taps)


def test_other_arguments_and_results():
    @lg.from_jax
    def op(x, act, shape, constant, dtype):
        y = act(x).reshape(shape) * constant
        return {"y": y.astype(dtype), "top": y.argmax(), "unused": jnp.sqrt(0 * y), "none": None}

    constant = np.ones(3)

    def model(x):
        out = op(x, jnp.tanh, x.shape, constant, jnp.float32)
        return out["y"] * (1 + out["top"])

    fast = compiled(model)
    for batch in (2, 4):
        constant += 1
        assert_same(fast, model, randn(batch, 3))


def test_a_number_as_bandwidth():
    fast = compiled(lg.kde)
    for bandwidth in (0.3, 0.4, 0.5):
        assert_same(fast, lg.kde, randn(7), randn(3), bandwidth)


def test_tensors_that_dynamo_cannot_see_are_refused():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class Box:
        w: object

    op = lg.from_jax(lambda x, box: x * box.w)
    with pytest.raises(Exception, match="register_dataclass"):
        compiled(lambda x, box: op(x, box))(randn(3), Box(randn(3)))


def test_func_transforms_inside_a_compiled_function():
    def per_sample(op):
        return torch.func.vmap(torch.func.grad(lambda x: op(x, x).sum()))

    fast = compiled(per_sample(wave))
    for batch in (2, 4):
        x = randn(batch, 3).detach()
        torch.testing.assert_close(fast(x), per_sample(torch_wave)(x))


def test_a_linear_op_saves_nothing_in_a_graph_of_fixed_sizes():
    fast, saved, x = compiled(lambda x: lg.depth_to_space(x, 2)), [], randn(1, 4, 2, 2)
    fast(x)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        fast(x)
    assert not saved


def test_an_exported_module_is_differentiable_in_every_way():
    x, w = randn(4, 3).detach(), randn(3).detach()
    sizes = {"x": {0: torch.export.Dim("batch")}, "w": None}
    module = torch.export.export(Net(), (x, w), dynamic_shapes=sizes).module()
    for candidate in (module, compiled(module, dynamic=True)):
        for batch in (4, 7):
            assert_same(candidate, Net(), randn(batch, 3), randn(3))
    assert torch.autograd.gradgradcheck(module, (randn(2, 3), randn(3)), eps=1e-2, atol=1e-2)
    for transform in (torch.func.jacfwd, torch.func.jacrev):
        torch.testing.assert_close(transform(module)(x, w), transform(Net())(x, w))


def test_an_exported_layer_survives_decomposition():
    layer, x = lg.nn.TableConv2d(2, 3, TAPS), torch.randn(2, 2, 4, 6, requires_grad=True)
    exported = torch.export.export(layer, (x.detach(),)).run_decompositions()
    assert_same(exported.module(), layer, x)


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["loopgrad, torch", "torch, loopgrad"])
def test_a_saved_graph_trains_in_another_process_at_another_batch(imports, tmp_path):
    args, file = (torch.randn(2, 3), torch.randn(3)), tmp_path / "net.pt2"
    sizes = {"x": {0: torch.export.Dim("batch")}, "w": None}
    torch.export.save(torch.export.export(Net(), args, dynamic_shapes=sizes), file)
    torch.testing.assert_close(torch.export.load(file).module()(*args), Net()(*args))
    script = f"""
        import sys, {imports}
        x, w = torch.randn(5, 3, requires_grad=True), torch.randn(3)
        y = torch.export.load(sys.argv[1]).module()(x, w)
        y.sum().backward()
        torch.testing.assert_close((y, x.grad), ((x.sin() + x) * w, (x.cos() + 1) * w))
        print("same")
    """
    assert "same" in run_python("-c", script, file)


class Calls(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


def _without_vjp(x):
    return jax.lax.while_loop(lambda x: x.sum() < 50, lambda x: 2 * x, abs(x) + 1)


@pytest.mark.parametrize(
    ("fn", "dtype"),
    [
        (lambda x: jnp.cumsum(x, 0) / 3, torch.float64),
        (lambda x: (x << 33) + 1, torch.int64),
        (lambda x: x[x.argmax(1) % 2] * 2, torch.bfloat16),
        (lambda x: lg.pad(x, (1, 2), "reflect"), torch.float32),
        (lambda x: jnp.linalg.inv(x + 9 * jnp.eye(3)), torch.float32),
        (_without_vjp, torch.float32),
    ],
)
def test_an_exported_token_is_all_that_a_function_needs(fn, dtype, monkeypatch):
    model, x = Calls(lg.from_jax(fn)), (3 * torch.randn(3, 3)).to(dtype)
    module = torch.export.export(model, (x,)).module()
    monkeypatch.setattr(graph_op, "_recipes", {})
    torch.testing.assert_close(module(x), model(x))


def test_a_function_that_cannot_travel_says_so_when_it_is_exported(monkeypatch):
    model = Calls(lg.from_jax(lambda x: jax.pure_callback(np.cos, x, x)))
    x = torch.randn(3)
    with pytest.warns(UserWarning, match="in this process only"):
        module = torch.export.export(model, (x,)).module()
    torch.testing.assert_close(module(x), x.cos())
    monkeypatch.setattr(graph_op, "_recipes", {})
    with pytest.raises(RuntimeError, match="export it again"):
        module(x)


@pytest.mark.slow
def test_onnx_says_that_it_cannot_hold_a_jax_function():
    with pytest.raises(Exception, match="`sin` runs in JAX, which an ONNX model cannot hold"):
        torch.onnx.export(Calls(lg.from_jax(jnp.sin)).eval(), (torch.randn(3),))


def test_a_random_key_goes_into_a_graph():
    op, key = lg.from_jax(lambda x, key: x * jax.random.normal(key, x.shape)), jax.random.key(1)
    model, x = Calls(lambda x: op(x, key)), torch.randn(3)
    torch.testing.assert_close(compiled(model)(x), model(x))
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), model(x))


def test_under_a_dispatch_mode():
    with FlopCounterMode(display=False):
        assert_same(wave, torch_wave, randn(3), randn(3))


def test_a_tensor_subclass():
    class Image(torch.Tensor):
        pass

    assert_same(
        lambda x, w: wave(x.as_subclass(Image), w).as_subclass(torch.Tensor),
        torch_wave,
        randn(3),
        randn(3),
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
def test_jit_trace_is_refused():
    with pytest.raises(RuntimeError, match=r"torch\.export"):
        torch.jit.trace(Net(), (randn(3), randn(3)))
