"""Matrix products, solvers and Fourier transforms."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import linalg

from loopgrad.compiler.lowering import exact
from loopgrad.compiler.lowering.exact import with_slopes_of
from loopgrad.compiler.lowering.rules.pointwise import is_constant
from loopgrad.compiler.lowering.rules.table import rule, rules, unless

Checks = list[Array]

# A product of matrices with no more terms than this is quicker fused than as a library's call.
_MOST_FUSED = 512


def matmul(a: Array, b: Array) -> Array:
    (m, k), n = a.shape[-2:], b.shape[-1]
    if k == 1 or (a.ndim > 2 and 1 in (m, n)) or (m * n * k <= _MOST_FUSED and k):
        return exact.total(a[..., None] * b[..., None, :, :], -2)
    return a @ b


def _add(x: Array, product: Array, beta: Any, alpha: Any) -> Array:
    unless(not jnp.issubdtype(product.dtype, jnp.inexact) and (alpha, beta) != (1, 1), "integers")
    product = product if is_constant(alpha, 1) else alpha * product
    return product if is_constant(beta, 0) else product + (x if is_constant(beta, 1) else beta * x)


rules({
    "mm bmm": matmul,
    "mv": lambda a, b: matmul(a, b[:, None])[:, 0],
    "dot": lambda a, b: exact.total(a * b, 0),
    "vdot": lambda a, b: exact.total(a.conj() * b, 0),
    "addmm baddbmm": lambda x, a, b, beta, alpha: _add(x, matmul(a, b), beta, alpha),
    "addmv": lambda x, a, b, beta, alpha: _add(x, matmul(a, b[:, None])[:, 0], beta, alpha),
    "addr": lambda x, a, b, beta, alpha: _add(x, a[:, None] * b, beta, alpha),
    "linalg_cross": lambda a, b, dim: jnp.cross(a, b, axis=dim),
})  # fmt: skip


def _factors(a: Array, checks: Checks) -> Any:
    """A singular matrix is left to torch, which raises or has a rule of its own."""
    lu, _, order = lax.linalg.lu(lax.stop_gradient(a))
    checks.append(jnp.diagonal(lu, axis1=-2, axis2=-1) != 0)
    return lu, order


def _no_errors(a: Array) -> Array:
    return jnp.zeros(a.shape[:-2], jnp.int32)


@rule("_linalg_solve_ex")
def _solve(a: Array, b: Array, *, left: bool, check_errors: bool, checks: Checks) -> Any:
    _factors(a, checks)
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        x = jnp.linalg.solve(a, b[..., None])[..., 0]
    else:
        x = jnp.linalg.solve(a, b) if left else jnp.linalg.solve(a.mT, b.mT).mT
    return x, None, None, _no_errors(a)


@rule("linalg_inv_ex")
def _inverse(a: Array, *, check_errors: bool, checks: Checks) -> Any:
    _factors(a, checks)
    return jnp.linalg.inv(a), _no_errors(a)


@rule("_linalg_slogdet")
def _slogdet(a: Array, *, checks: Checks) -> Any:
    _factors(a, checks)
    return *jnp.linalg.slogdet(a), None, None


@rule("_linalg_det")
def _det(a: Array) -> Any:
    unless(not a.size, "no elements")
    return jnp.linalg.det(a), None, None


@rule("linalg_cholesky_ex")
def _cholesky(a: Array, *, upper: bool, check_errors: bool, checks: Checks) -> Any:
    """Torch reads one triangle, and gives a symmetric gradient."""
    unless(jnp.iscomplexobj(a), "complex numbers")
    a = a.mT if upper else a
    mirrored = lax.stop_gradient(jnp.tril(a) + jnp.tril(a, -1).mT)
    low = jnp.linalg.cholesky(with_slopes_of(a, mirrored))
    checks.append(~jnp.isnan(low))
    return low.mT if upper else low, _no_errors(a)


@rule("_linalg_check_errors")
def _check_errors(codes: Array, _name: str, *, is_matrix: bool, checks: Checks) -> tuple[()]:
    checks.append(codes == 0)
    return ()


def _batched(*matrices: Array) -> list[Array]:
    batch = jnp.broadcast_shapes(*[x.shape[:-2] for x in matrices])
    return [jnp.broadcast_to(x, batch + x.shape[-2:]) for x in matrices]


@rule("linalg_solve_triangular")
def _solve_triangular(a: Array, b: Array, *, upper: bool, left: bool, unitriangular: bool) -> Array:
    return lax.linalg.triangular_solve(
        *_batched(a, b), left_side=left, lower=not upper, unit_diagonal=unitriangular
    )


@rule("cholesky_solve")
def _cholesky_solve(b: Array, factor: Array, upper: bool) -> Array:
    """Torch reads one triangle, and gives the other a gradient too."""
    low, b = _batched(factor.mT.conj() if upper else factor, b)
    low = with_slopes_of(low, lax.stop_gradient(jnp.tril(low)))
    product, fixed = low @ low.mT.conj(), lax.stop_gradient(low)

    def solve(_: Any, y: Array) -> Array:
        return linalg.cho_solve((fixed, True), y)

    def solve_transposed(_: Any, y: Array) -> Array:
        return solve(_, y.conj()).conj()

    return lax.custom_linear_solve(lambda x: product @ x, b, solve, solve_transposed)


@rule("linalg_matrix_exp")
def _matrix_exp(a: Array, *, checks: Checks) -> Array:
    y = linalg.expm(a)
    checks.append(~jnp.isnan(y))
    return y


def _scale(shape: tuple[int, ...], dims: tuple[int, ...], normalization: int) -> float:
    return math.prod(shape[dim] for dim in dims) ** (-normalization / 2)


@rule("_fft_c2c")
def _fft(x: Array, dims: tuple[int, ...], normalization: int, is_forward: bool) -> Array:
    y = jnp.fft.fftn(x, axes=dims) if is_forward else jnp.fft.ifftn(x, axes=dims, norm="forward")
    return y * _scale(x.shape, dims, normalization)


@rule("_fft_r2c")
def _rfft(x: Array, dims: tuple[int, ...], normalization: int, is_one_sided: bool) -> Array:
    y = (jnp.fft.rfftn if is_one_sided else jnp.fft.fftn)(x, axes=dims)
    return y * _scale(x.shape, dims, normalization)


@rule("_fft_c2r")
def _irfft(x: Array, dims: tuple[int, ...], normalization: int, _last: int, *, out: Any) -> Array:
    unless(not dims, "no axis")
    y = jnp.fft.irfftn(x, [out.shape[dim] for dim in dims], dims, norm="forward")
    return y * _scale(out.shape, dims, normalization)
