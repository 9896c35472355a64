"""Compiled loops beside NumPy, numba, JAX and torch's transforms."""

import math

import jax
import jax.numpy as jnp
import numba
import numpy as np
import pytest
import torch

import loopgrad as lg
from checks import assert_same, randn, strict


@numba.njit
def mirror_rows(target, source):
    for i in numba.prange(source.shape[0]):
        for j in range(source.shape[1]):
            target[i, j] = source[i, source.shape[1] - 1 - j]
    return target


def through_numba(x):
    target = torch.FloatTensor(*x.shape).fill_(0.0)
    return torch.from_numpy(mirror_rows(target.numpy(), x.detach().cpu().numpy())).to(x.device)


def through_item(x):
    total = 0.0
    for row in x:
        for j in range(len(row)):
            total += math.exp(row[j].item()) ** 2
    return torch.tensor(total, device=x.device)


def through_arithmetic(x):
    a = x.detach().cpu().numpy()
    out = np.zeros_like(a)
    for i in range(len(a)):
        out[i] = np.tanh(a[i] - a.mean(axis=0)) * np.linalg.norm(a[i]) + np.clip(a[i], 0, None)
    return torch.autograd.Variable(torch.as_tensor(out).to(x.device))


@pytest.mark.parametrize(
    ("fn", "meaning"),
    [
        (through_numba, lambda x: x.flip(1)),
        (through_item, lambda x: (2 * x).exp().sum()),
        (through_arithmetic, lambda x: (x - x.mean(0)).tanh() * x.norm(2, 1, True) + x.relu()),
    ],
)
def test_a_detour_is_reported_and_can_be_cured(fn, meaning):
    x = randn(6, 7)
    with pytest.warns(UserWarning, match="through_numpy"):
        cut = strict(fn)(x)
    assert not cut.requires_grad
    torch.testing.assert_close(cut, fn(x))
    assert_same(strict(fn, through_numpy=True), meaning, x)


@strict
def leaky_sum(x):
    out, level = torch.zeros_like(x), x[0] * 0
    for t in range(len(x)):
        if x[t] > 0:
            level = 0.5 * level + x[t].sqrt()
        out[t] = level
    return out


@strict
def lookup(x, order):
    return torch.stack([x[i] for i in order])


def test_jax_arrays_under_jit_vmap_and_grad():
    x = randn(3, 20)
    (want,) = torch.autograd.grad(sum(leaky_sum.py_func(row).square().sum() for row in x), x)
    gradient = jax.jit(jax.vmap(jax.grad(lambda row: jnp.square(leaky_sum(row)).sum())))
    np.testing.assert_allclose(gradient(x.numpy(force=True)), want.cpu(), rtol=1e-4, atol=1e-5)


def test_indices_that_a_transform_hides():
    x, order = jnp.arange(4.0), jnp.array([3, 1, 1])
    assert lookup(x, order).tolist() == jax.jit(lookup)(x, order).tolist() == [3, 1, 1]
    orders = torch.tensor([[3, 1, 1], [0, 2, 1]])
    assert torch.vmap(lookup)(torch.arange(4).expand(2, 4), orders).equal(orders)


def test_torch_func():
    x = randn(3, 20).detach()
    torch.testing.assert_close(
        torch.vmap(leaky_sum)(x), torch.stack([leaky_sum.py_func(row) for row in x])
    )
    want = torch.autograd.functional.jacobian(leaky_sum.py_func, x[0])
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(jacobian(leaky_sum)(x[0]), want)


@pytest.mark.slow
def test_torch_compile_and_checkpointing():
    def model(x):
        return leaky_sum(x * 2).sin()

    def plain(x):
        return leaky_sum.py_func(x * 2).sin()

    assert_same(torch.compile(model, backend="aot_eager"), plain, randn(20))
    checkpoint = torch.utils.checkpoint.checkpoint
    assert_same(lambda x: checkpoint(model, x, use_reentrant=False), plain, randn(20))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    x = randn(20)
    with mode():
        result = leaky_sum(x)
    assert not result.requires_grad
    torch.testing.assert_close(result, leaky_sum.py_func(x))
    assert leaky_sum(x).requires_grad


def test_autocast_gives_the_loops_dtypes():
    def project(x, weight):
        return torch.stack([(row @ weight).relu() + 1 for row in x])

    x, weight = randn(6, 4), randn(4, 3)
    with torch.autocast(x.device.type, torch.bfloat16):
        got, want = strict(project)(x, weight), project(x, weight)
    torch.testing.assert_close(got, want, rtol=0.03, atol=0.03)


def test_explain_goes_by_line_and_gives_the_jax_function(capsys):
    x = randn(20)
    explanation = lg.explain(leaky_sum, x)
    printed = capsys.readouterr().out
    assert printed.strip() == str(explanation)
    assert "for t in range(len(x)):\n    20 iterations, vectorised" in printed
    assert "a scan of" in printed
    assert "stablehlo.while" in explanation.stablehlo
    assert explanation.inputs == ("x",)
    (result,) = explanation.function(x.numpy(force=True))
    np.testing.assert_allclose(result, leaky_sum(x).numpy(force=True), rtol=1e-6)
