import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.ndimage
import scipy.special
import torch
from hypothesis import given
from hypothesis import strategies as st

import loopgrad as lg
from checks import assert_same, doubles, randn, run_python, strict


def product_vjp(g, x, y):
    return g * y, g * x


def sine_vjp(g, x):
    return g * np.cos(x)


PRODUCT = lg.foreign(np.multiply, vjp=product_vjp)
SINES = [lg.foreign(np.sin, vjp=sine_vjp), lg.foreign(np.sin, vjp="numeric")]
both = pytest.mark.parametrize("sine", SINES, ids=["own", "numeric"])


@given(st.lists(st.integers(0, 4), max_size=3), st.sampled_from([torch.float32, torch.float64]))
def test_any_shape_and_dtype(shape, dtype):
    x, y = (randn(*shape, dtype=dtype) for _ in range(2))
    assert_same(PRODUCT, torch.mul, x, y)
    assert_same(lg.foreign(np.multiply, vjp="numeric"), torch.mul, x, y, tol=1e-5)


@both
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_short_floats(sine, dtype):
    assert_same(sine, torch.sin, randn(7, dtype=dtype), tol=2e-2)


@both
def test_any_layout(sine):
    assert_same(
        lambda x: sine(x.T[1::2].expand(2, -1, -1)),
        lambda x: x.T[1::2].sin().repeat(2, 1, 1),
        randn(3, 6),
    )


@pytest.mark.parametrize("vjp", ["numeric", lambda g, x: g / x])
@pytest.mark.parametrize("scale", [1e-5, 1e-2, 1, 1e6])
def test_the_step_suits_the_values_scale(vjp, scale):
    x = (scale * (randn(6).detach().abs() + 0.1)).requires_grad_()
    (gradient,) = torch.autograd.grad(lg.foreign(np.log, vjp)(x).sum(), x)
    torch.testing.assert_close(gradient, 1 / x, rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    ("box", "reference"),
    [
        (lambda x: np.sin(x.astype(np.float32)), torch.sin),
        (lambda x: np.sin(300 * x) / 300, lambda x: torch.sin(300 * x) / 300),
        (scipy.special.erf, torch.erf),
        (scipy.linalg.expm, torch.matrix_exp),
        (np.sort, lambda x: x.sort().values),
        (lambda x: float(np.abs(x).max()), lambda x: x.abs().max()),
    ],
)
def test_differences(box, reference):
    assert_same(lg.foreign(box, vjp="numeric"), reference, randn(3, 3), tol=2e-3)


def test_containers_keywords_and_integers():
    def box(pair, index, *, power):
        return {"picked": pair["x"][index] ** power * pair["y"], "where": np.argmax(pair["x"])}

    x, y = doubles((5,), ())
    index = torch.tensor([0, 3, 3], device=x.device)
    op = lg.foreign(box, vjp="numeric")
    assert op({"x": x, "y": y}, index, power=2)["where"] == x.argmax()
    assert_same(
        lambda x, y: op({"x": x, "y": y}, index, power=2)["picked"],
        lambda x, y: x[index] ** 2 * y,
        *(x, y),
        tol=1e-6,
    )


def test_an_unused_output_has_a_cotangent_of_zeros():
    op = lg.foreign(lambda x: (2 * x, 3 * x), vjp=lambda g, x: 2 * g[0] + 3 * g[1])
    assert_same(lambda x: op(x)[1], lambda x: 3 * x, randn(4))


def test_user_code_changes_nothing_of_the_callers():
    kept = np.zeros(3, np.float32)

    def box(x):
        return np.square(x, out=kept) + np.multiply(x, 0, out=x)

    def vjp(g, x):
        return np.multiply(np.multiply(g, 2, out=g), x, out=x)

    x, cotangent = randn(3), randn(3).detach()
    before = x.detach().clone(), cotangent.clone()
    y = lg.foreign(box, vjp)(x)
    kept[:] = 7
    for _ in range(2):
        (gradient,) = torch.autograd.grad(y, x, cotangent, retain_graph=True)
        torch.testing.assert_close((y, gradient), (x * x, 2 * x * cotangent))
    torch.testing.assert_close((x, cotangent), before)


@both
def test_an_input_may_be_overwritten_before_backward(sine):
    x = randn(4)
    hidden = x.clone()
    y = sine(hidden)
    hidden.zero_()
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], x.cos())


@both
def test_transforms(sine):
    x = randn(3, 2)
    assert_same(torch.vmap(sine), torch.sin, x)
    per_sample = torch.vmap(torch.func.grad(lambda row: sine(row).sum()))
    torch.testing.assert_close(per_sample(x), x.cos())
    torch.testing.assert_close(torch.func.jacrev(sine)(x[0]), x[0].cos().diag())
    jacobian = torch.autograd.functional.jacobian(sine, x[0], vectorize=True)
    torch.testing.assert_close(jacobian, x[0].cos().diag())
    assert_same(torch.compile(lambda x: 2 * sine(x), backend="aot_eager"), lambda x: 2 * x.sin(), x)
    checkpoint = torch.utils.checkpoint.checkpoint
    assert_same(lambda x: checkpoint(sine, x, use_reentrant=False), torch.sin, x)
    assert_same(pickle.loads(pickle.dumps(sine)), torch.sin, x)


@both
def test_other_derivatives_raise(sine):
    x = randn(3)
    (gradient,) = torch.autograd.grad(sine(x).sum() + (x**3).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(gradient.sum(), x)
    with pytest.raises(RuntimeError, match="forward mode"):
        torch.func.jvp(sine, (x,), (x,))
    with pytest.raises(RuntimeError, match="first derivatives"):
        torch.func.jacrev(torch.func.grad(lambda x: sine(x).sum()))(x)
    with pytest.raises(RuntimeError, match="second derivative"):
        jax.grad(jax.grad(sine))(jnp.float32(1))


@both
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("is_wide", [False, True])
def test_jax_arrays(sine, wrap, is_wide):
    with jax.enable_x64(is_wide):
        x = jnp.linspace(-1, 2, 6).reshape(2, 3)
        y, gradient = wrap(jax.vmap(jax.value_and_grad(lambda row: sine(row).sum())))(x)
        assert y.dtype == gradient.dtype == x.dtype
        np.testing.assert_allclose(y, np.sin(x).sum(1), 1e-12 if is_wide else 1e-5)
        np.testing.assert_allclose(gradient, np.cos(x), 1e-9 if is_wide else 1e-5)


def test_jax_users_need_no_torch():
    run_python(
        "-c",
        """
        import sys, jax, numpy as np, loopgrad as lg
        assert abs(jax.grad(lg.foreign(np.sin, "numeric"))(0.0) - 1) < 1e-5
        assert not {"torch", "tensorflow"} & set(sys.modules)
        """,
    )


@pytest.mark.parametrize(
    ("vjp", "message"),
    [
        (lambda g, x, y: (g, g[1:]), r"For `y`, the `vjp` .* shape \(2,\).* shape \(3,\)"),
        (lambda g, x, y: (g, None), "For `y`, the `vjp` .* None"),
        (lambda g, x, y: g, "1 gradients for 2 arguments"),
        (lambda g, x, y: (g, g, g), "3 gradients for 2 arguments"),
    ],
)
def test_a_wrong_vjp_is_named(vjp, message):
    with pytest.raises(ValueError, match=message):
        lg.foreign(lambda x, y: x + y, vjp)(randn(3), randn(3)).sum().backward()


def test_too_many_differences_are_refused_before_any_call():
    calls = []
    op, x = lg.foreign(lambda x: calls.append(1) or x, "numeric"), randn(101, 100)
    with pytest.raises(ValueError, match=r"`x` has shape \(101, 100\).* limit is 10,000"):
        op(x)
    assert not calls
    with torch.no_grad():
        assert torch.equal(op(x), x)


def test_differences_that_mean_nothing_are_not_silent():
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match="another result"):
        lg.foreign(lambda x: x + rng.normal(), "numeric")(randn(3)).sum().backward()
    with pytest.warns(RuntimeWarning, match="did not settle"):
        lg.foreign(np.sign, "numeric")(0 * randn(3)).sum().backward()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: lg.foreign(np.ones(2), "numeric"), TypeError, "`fn` is a ndarray"),
        (lambda: lg.foreign(np.sin, "numerical"), ValueError, "`vjp` is 'numerical'"),
        (lambda: lg.foreign(lambda x: None, "numeric")(randn(2)), TypeError, "returned None"),
        (lambda: lg.foreign(np.fft.fft, "numeric")(randn(2)), TypeError, "complex"),
        (lambda: PRODUCT(randn(2), jnp.ones(2)), TypeError, "is a JAX array"),
        (lambda: SINES[0](torch.ones(2, device="meta")), ValueError, "no values"),
        (lambda: lg.foreign(lambda x: x, sine_vjp)(x=randn(2)), ValueError, "by position"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@both
def test_a_compiled_loop_refuses_it(sine):
    def loop(x):
        for _ in range(8):
            x = sine(x)
        return x

    with pytest.raises(lg.CompileError, match=r"out of the loop|outside"):
        strict(loop)(randn(2))


def test_tensorflow_is_imported_only_on_use():
    run_python(
        "-c",
        """
        import sys, pytest
        from loopgrad import *
        assert "tensorflow" not in sys.modules
        sys.modules["tensorflow"] = None
        with pytest.raises(ModuleNotFoundError, match="pip install tensorflow"):
            from_tensorflow(abs)
        """,
    )
