"""Reductions, solvers and complex numbers in a kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from scans import TARGETS, assert_same, noise, scanned, with_gradients

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize("target", TARGETS)
def test_reductions_keep_nan_and_take_the_first_of_a_tie(target):
    def step(h, x):
        x, found = x + h, []
        for axis in (0, 1):
            found += [fn(x, axis) for fn in (jnp.max, jnp.min, jnp.argmax, jnp.argmin, jnp.prod)]
            found += [(x > 0).any(axis), (x > 0).all(axis), lax.cummax(x, axis, reverse=True)]
        return h[::-1], [*found, jnp.sort(x[:, :9]), jnp.argsort(x[:, :9]), lax.cumprod(x, 0)]

    rows = np.random.default_rng(0).integers(-1, 3, (3, 5, 37)).astype(np.float32)
    rows[1, 2, 3], rows[1, 2, 36], rows[2, 0], rows[2, 4, 20] = np.nan, np.nan, -np.inf, np.inf
    assert_same(lambda h, xs: lax.scan(step, h, xs), target, np.zeros((5, 37), np.float32), rows)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_search_among_sorted_values(side):
    def step(edges, x):
        return edges, jnp.searchsorted(edges, x, side)

    edges = np.array([-np.inf, -2, -1, 0, 0, 0.5, 3, np.inf, np.nan], np.float32)
    rows = np.stack([edges, -edges, edges + 0.25])
    assert_same(lambda h, xs: lax.scan(step, h, xs), "cpu", edges, rows)


def triangular(**options):
    return lambda a, b: lax.linalg.triangular_solve(a, b, **options)


SOLVERS = {
    "solve": lambda a, b: jnp.linalg.solve(a[..., ::-1], b),
    "inverse": lambda a, b: jnp.linalg.inv(a) + b,
    "determinant": lambda a, b: jnp.linalg.slogdet(a)[1][:, None, None] * b,
    "cholesky": lambda a, b: jnp.linalg.cholesky(a @ a.mT) + b,
    "lower": triangular(left_side=True, lower=True),
    "upper from the right": triangular(unit_diagonal=True),
    "transposed": triangular(left_side=True, transpose_a=True),
    "transposed from the right": triangular(lower=True, transpose_a=True),
}


@pytest.mark.parametrize("name", SOLVERS)
def test_small_solvers(name):
    step = scanned(lambda h, x: jnp.tanh(SOLVERS[name](h / 2 + 3 * jnp.eye(3)[None], x)))
    assert len(assert_same(with_gradients(step), "cpu", *noise((5, 3, 3), (4, 5, 3, 3)))) == 2


def test_a_singular_matrix_is_factored_as_lapack_does():
    def step(h, x):
        return h[::-1], [*lax.linalg.lu(x + h), jnp.isnan(lax.linalg.cholesky(x + h)[..., 0, 0])]

    rows = np.float32([[[[0, 1], [0, 2]], [[1, 2], [2, 4]], [[0, 0], [0, 0]], [[0, 1], [3, 0]]]])
    assert_same(lambda h, xs: lax.scan(step, h, xs), "cpu", 0 * rows[0], rows)


COMPLEX = {
    "rotation": lambda h, a, x: jnp.exp(lax.complex(-abs(a), a.real)) * h + x,
    "quotient": lambda h, a, x: jnp.log(3 + h.conj() ** 2 / (4 + a)) + jnp.where(h == x, 0, x) / 2,
    "product": lambda h, a, x: h @ a / 4 + jnp.roll(x, 1, 0).at[1].add(h.sum(0) / 9),
    "parts": lambda h, a, x: (
        lax.complex(h.imag * a.real, jnp.tanh(h.real)) + x[jnp.array([2, 0, 2])]
    ),
}


@pytest.mark.parametrize("name", COMPLEX)
@pytest.mark.parametrize("dtype", ["complex64", pytest.param("complex128", marks=pytest.mark.slow)])
def test_complex_numbers(name, dtype):
    shapes = (3, 3), (6, 3, 3), (6, 3, 3)
    with jax.enable_x64(dtype == "complex128"):
        args = [
            (a + 1j * b).astype(dtype)
            for a, b in zip(noise(*shapes), noise(*shapes, seed=1), strict=True)
        ]
        tol = 1e-4 if dtype == "complex64" else 1e-11
        assert (
            len(
                assert_same(
                    with_gradients(scanned(COMPLEX[name])), "cpu", *args, rtol=tol, atol=tol
                )
            )
            == 2
        )
