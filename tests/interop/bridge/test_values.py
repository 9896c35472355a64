import dataclasses
import math
import pickle
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import loopgrad as lg
from checks import assert_same, randn
from loopgrad.interop.runtime import handoff, recycling
from loopgrad.interop.specs import JAX_DTYPES


def _wave(x, w):
    return jnp.sin(x) * w


wave = lg.from_jax(_wave)


@lg.from_jax
def decorated(x, w):
    return jnp.sin(x) * w


def torch_wave(x, w):
    return x.sin() * w


LAYOUTS = {
    "channels last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "misaligned": lambda t: t.flatten()[1:],
    "expanded": lambda t: t[:1].expand(3, -1, -1, -1),
    "overlapping": lambda t: t.unfold(3, 3, 1),
    "size one": lambda t: t[:1, :1].transpose(0, 2),
    "size one, contiguous": lambda t: t[:1].permute(1, 2, 0, 3),
    "empty": lambda t: t[:, :0],
    "scalar": lambda t: t[1, 1, 1, 1],
    "conjugate bit": lambda t: torch.complex(t, t).conj(),
    "negative bit": lambda t: torch._neg_view(t),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_any_layout_without_log_noise(name, capfd):
    view = LAYOUTS[name]
    args = randn(2, 3, 4, 5), randn()
    assert_same(lambda x, w: wave(view(x), w), lambda x, w: torch_wave(view(x), w), *args)
    assert capfd.readouterr().err == ""


@given(
    st.permutations(range(3)), st.tuples(*[st.slices(3).filter(lambda s: (s.step or 1) > 0)] * 3)
)
def test_any_strided_view(order, cuts):
    op = lg.from_jax(lambda x: jnp.cumsum(x.ravel()))
    assert_same(
        lambda x: op(x[cuts].permute(order)),
        lambda x: x[cuts].permute(order).flatten().cumsum(0),
        randn(3, 3, 3),
    )


def test_a_contiguous_tensor_is_passed_as_it_is():
    for x in (randn(4, 8), randn(1, 8, 1)):
        assert handoff.exportable(x, 64) is x


@given(st.lists(st.integers(0, 40), min_size=3, max_size=3))
def test_any_stride_on_axes_of_size_one(odd):
    def view(x):
        return x[16:].as_strided((1, 3, 1, 4, 1), (odd[0], 4, odd[1], 1, odd[2]))

    x, w = randn(32), randn()
    assert handoff.exportable(view(x), 64).data_ptr() == view(x).data_ptr()
    assert_same(lambda x, w: wave(view(x), w), lambda x, w: torch_wave(view(x), w), x, w)


@pytest.mark.parametrize("dtype", JAX_DTYPES, ids=str)
def test_every_dtype_keeps_its_bits(dtype):
    bits = torch.randint(2 if dtype is torch.bool else 100, (32,), dtype=torch.uint8)
    y = lg.from_jax(jnp.ravel)(bits.view(dtype).view(2, -1))
    assert y.dtype == dtype
    assert torch.equal(y.view(torch.uint8), bits)
    assert not jax.config.jax_enable_x64


def test_float64_is_exact_in_backward():
    assert_same(wave, torch_wave, *(randn(6, dtype=torch.float64) for _ in range(2)), tol=1e-14)


def test_int64_is_exact_and_widens_no_floats():
    n, x = torch.tensor([3, 2**40]), torch.ones(2)
    op = lg.from_jax(lambda n, x: (n * 2**20 + n.max(), x * jnp.ones(2), n / 2))
    whole, *floats = op(n, x)
    assert torch.equal(whole, n * 2**20 + 2**40)
    assert [y.dtype for y in floats] == [torch.float32] * 2


def test_int64_in_a_loop_with_a_float32_carry():
    def power(x, n):
        def step(carry, k):
            return (carry[0] * jnp.ones(2) * x[k % 4], carry[1] + k), None

        return jax.lax.scan(step, (x[:2], n[0]), n)[0]

    op, n = lg.from_jax(power), torch.tensor([1, 2**40 + 3])
    x = torch.randn(4, requires_grad=True)
    assert op(x, n)[1].item() == 2**40 + 5
    assert_same(lambda x: op(x, n)[0], lambda x: x[:2] * x[1] * x[3], x)


def test_the_users_own_x64_setting_is_followed():
    op = lg.from_jax(lambda x: x * jnp.ones(2))
    with jax.enable_x64(True):
        assert op(torch.ones(2)).dtype == torch.float64
    assert op(torch.ones(2)).dtype == torch.float32


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Pair:
    first: object
    second: object


def test_pytrees_keywords_and_static_leaves():
    @lg.from_jax
    def op(tree, *, power, act, self=None):
        y = act(tree["pair"].first) ** power + tree["pair"].second[0]
        return {"pair": Pair(y, y.argmax()), "label": "y", "rank": y.ndim, "none": None}

    a, b = randn(5), randn(5)
    out = op({"pair": Pair(a, [b])}, power=2, act=jnp.tanh, self=1)
    assert (out["label"], out["rank"], out["none"]) == ("y", 1, None)
    assert not out["pair"].second.requires_grad
    assert_same(lambda a, b: out["pair"].first, lambda a, b: a.tanh() ** 2 + b, a, b)


def test_equal_static_values_that_behave_differently():
    scale, n = lg.from_jax(lambda n, by: n * by), torch.ones(1, dtype=torch.int32)
    assert [scale(n, by).dtype for by in (1, 1.0, 1j)] == [torch.int32, torch.float32, torch.cfloat]
    assert [1 / scale(n, by).item() for by in (2.0, 4.0)] == [0.5, 0.25]
    assert [math.copysign(1, scale(n, by).item()) for by in (0.0, -0.0)] == [1, -1]


def test_one_trace_for_each_shape():
    traces = []
    op = lg.from_jax(lambda x, fill: traces.append(1) or x * x)
    for size in (4, 5, 4, 5):
        op(randn(size), float("nan")).sum().backward()
    assert len(traces) == 2


def test_a_numpy_argument_is_a_constant_that_is_never_stale():
    x, w = randn(3), np.ones(3)
    for _ in range(2):
        w[:] += 1
        assert_same(lambda x: wave(x, w[::-1]), lambda x: x.sin() * w[0].item(), x)


def test_outputs_own_their_memory():
    constant = jnp.arange(64.0)
    op, x = lg.from_jax(lambda x: (x, x, x.reshape(8, 8), constant)), randn(64)
    before = x.detach().clone()
    for _ in range(2):
        outputs = op(x)
        for y, want in zip(outputs, [before, before, before, torch.arange(64.0)], strict=True):
            assert torch.equal(y.flatten().cpu(), want.cpu())
            y.mul_(3)
    assert torch.equal(x, before)
    assert constant[1] == 1


def test_an_input_may_be_overwritten_at_once():
    square = lg.from_jax(lambda x: x @ x)
    for _ in range(5):
        x = torch.ones_like(randn(600, 600))
        y = square(x)
        x.zero_()
        assert (y == 600).all()


def test_large_outputs_reuse_dropped_memory_only():
    op, x = lg.from_jax(lambda x: (x + 1, x + 2, x.sum())), torch.zeros(1 << 20)
    recycling.clear()
    kept, dropped, _ = op(x)
    view, exported, address = kept[:9], op(x)[0].numpy(), dropped.data_ptr()
    del kept, dropped
    for step in range(10, 14):
        outputs = op(x + step)
        assert (outputs[0] == step + 1).all() and (outputs[1] == step + 2).all()
        assert address in [y.data_ptr() for y in outputs]
        del outputs
    assert (view == 1).all() and (exported == 1).all()


def test_kept_outputs_are_bounded():
    op = lg.from_jax(lambda x: jnp.broadcast_to(x, 10 << 20))
    outputs = [op(torch.ones(())) for _ in range(8)]
    del outputs
    assert 0 < sum(array.nbytes for array in recycling._dropped.values()) <= 256 << 20
    recycling.clear()


def test_an_output_too_large_to_keep_is_freed():
    recycling.clear()
    y = lg.from_jax(lambda x: jnp.broadcast_to(x, 65 << 20))(torch.ones(()))
    assert y.min() == y.max() == 1
    del y
    assert not recycling._dropped


def test_stale_bits_in_new_memory_are_no_error():
    op, x = lg.from_jax(lambda x: x + 1), torch.zeros(1 << 20)
    for _ in range(4):
        op(x).fill_(torch.nan)
        recycling.clear()
        with jax.debug_nans(True):
            assert (op(x) == 1).all()


def test_a_large_output_inside_a_jax_callback():
    op = lg.from_jax(lambda x: jnp.broadcast_to(x, 1 << 20))

    def total(x):
        recycling.clear()
        return op(torch.tensor(float(x))).sum().numpy()

    outer = jax.jit(lambda x: jax.pure_callback(total, jax.typeof(x), x))
    assert outer(jnp.float32(2)) == 2 << 20


def test_inference_mode_and_meta_tensors():
    with torch.inference_mode():
        assert wave(torch.zeros(3), torch.ones(3)).tolist() == [0, 0, 0]
    x = torch.empty(2, 3, device="meta", requires_grad=True)
    wave(x, torch.tensor(2.0)).sum().backward()
    assert (x.grad.shape, x.grad.device.type) == ((2, 3), "meta")


def test_mixed_dtypes_under_autocast():
    def model(op):
        def run(x, w):
            with torch.autocast(x.device.type, torch.bfloat16):
                return op(x @ x, w)

        return run

    assert_same(model(wave), model(torch_wave), randn(3, 3), randn(3), tol=5e-2)


def test_jax_arrays_go_straight_to_the_function():
    assert jax.grad(wave)(0.0, 2.0) == 2


def test_an_unhashable_callable():
    @dataclasses.dataclass
    class Scale:
        by: float

        def __call__(self, x):
            return self.by * x

    assert_same(lg.from_jax(Scale(3.0)), lambda x: 3 * x, randn(2))


@pytest.mark.parametrize("op", [wave, decorated])
def test_pickle(op):
    assert_same(pickle.loads(pickle.dumps(op)), torch_wave, randn(3), randn(3))


@pytest.mark.parametrize(
    ("w", "error", "message"),
    [
        (lambda: [torch.ones(3, device="meta")], ValueError, r"`w\[0\]` is on 'meta', but `x`"),
        (lambda: torch.ones(3).to_sparse(), TypeError, "`w` is a torch.sparse_coo.*to_dense"),
        (lambda: torch.empty(3, dtype=torch.bits8), TypeError, "`w` has dtype torch.bits8"),
        (types.SimpleNamespace, TypeError, "`w` is a SimpleNamespace.*hashable"),
    ],
)
def test_bad_arguments_are_named(w, error, message):
    with pytest.raises(error, match=message):
        wave(torch.ones(3), w())


def test_bad_results_are_named():
    with pytest.raises(TypeError, match="key_data"):
        lg.from_jax(lambda x: jax.random.key(0))(randn(2))
    with pytest.raises(TypeError, match="returns a SimpleNamespace"):
        lg.from_jax(lambda x: types.SimpleNamespace(y=x))(randn(2))


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
def test_random_keys_and_jax_arrays_stand_beside_tensors_and_are_not_static(make):
    traces = []

    @lg.from_jax
    def op(x, extra):
        traces.append(x)
        return x * jax.random.normal(extra["key"], x.shape) + extra["shift"]

    for seed in range(3):
        x, extra = randn(4), {"key": make(seed), "shift": jnp.full(4, seed, jnp.bfloat16)}
        y, noise = op(x, extra), jax.random.normal(make(seed), (4,))
        y.sum().backward()
        np.testing.assert_allclose(x.grad.cpu(), noise, rtol=1e-6)
        torch.testing.assert_close(y, x * x.grad + seed)
    assert len(traces) == 1
    with pytest.raises(TypeError, match="under a JAX transformation"):
        jax.jit(lambda key: op(x, {"key": key, "shift": 0}))(make(0))
