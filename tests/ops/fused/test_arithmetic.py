"""Each elementwise primitive in a kernel, at awkward values, beside NumPy's or XLA's."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from scans import with_kernels

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("x64")]
INTEGERS = "int8", "uint8", "int16", "int32", "uint32", "int64"
FLOATS = "float16", "bfloat16", "float32", "float64"


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


def in_a_kernel(fn, target, *arrays):
    """Its operands are carries, so that nothing is moved out of the loop."""

    def run(*xs):
        def step(xs, _):
            return [x[::-1] for x in xs], fn(*xs)

        return jax.tree.map(lambda y: y[0], lax.scan(step, [*xs], None, 2)[1])

    results, programs = with_kernels(run, target, *arrays)
    assert programs
    return [np.asarray(y) for y in results]


def awkward(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in INTEGERS:
        about = np.iinfo(dtype)
        small = np.array([0, 1, -1, 2, -3, 7, 8, 31, 32, 64, 100]).astype(dtype)
        return np.concatenate([small, np.array([about.min, about.max], dtype)])
    numbers = [0, 1, 0.5, 1.5, 2.5, 3, 0.1, 1e-3, 300.7, 6e4, np.inf]
    return np.array([*numbers, *(-np.array(numbers)), np.nan]).astype(jnp.dtype(dtype))


def pairs(dtype):
    return [np.array(x) for x in zip(*itertools.product(awkward(dtype), repeat=2), strict=True)]


def of_any(a, b):
    ordered = [lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge, lax.max, lax.min]
    casts = [a.astype(x) for x in ("bool", "int8", "uint8", "int32", "int64", *FLOATS)]
    return [fn(a, b) for fn in ordered] + casts + [jnp.where(a < b, a, b)]


def of_numbers(a, b):
    exact = [fn(a, b) for fn in (lax.add, lax.sub, lax.mul, lax.div, lax.rem)]
    return [*exact, -a, jnp.abs(a), lax.sign(a), a**2, lax.clamp(b, a, b + b), *of_any(a, b)]


def of_integers(a, b):
    shifts = lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic
    which = lax.select_n((b % 3).astype(np.int32), a, b, a + b)
    return [a & b, a | b, a ^ b, ~a, a**5, which, *(fn(a, b) for fn in shifts), *of_numbers(a, b)]


def of_floats(a, b):
    roundings = [
        lax.floor(a),
        lax.ceil(a),
        lax.round(a),
        jnp.round(a),
        lax.is_finite(a),
        lax.sqrt(a),
    ]
    bits = lax.bitcast_convert_type(a, f"int{8 * a.dtype.itemsize}")
    return [*roundings, jnp.where(a == a, bits, 0), *of_numbers(a, b)]


def of_bools(a, b):
    return [a & b, a | b, a ^ b, ~a, *of_any(a, b)]


@pytest.mark.parametrize("target", ["cpu", "gpu threads"])
@pytest.mark.parametrize("dtype", ["bool", *INTEGERS, *FLOATS])
def test_exact_ops_are_xlas_bit_for_bit(dtype, target):
    fn = of_bools if dtype == "bool" else of_integers if dtype in INTEGERS else of_floats
    a, b = pairs(dtype)
    for i, (got, want) in enumerate(
        zip(in_a_kernel(fn, target, a, b), jax.jit(fn)(a, b), strict=True)
    ):
        assert got.dtype == want.dtype
        if jnp.issubdtype(want.dtype, jnp.floating):
            got, want = (np.asarray(x).astype(np.float64) for x in (got, want))
        np.testing.assert_array_equal(got, want, f"result {i}")


ELEMENTARY = {
    lax.exp: np.exp,
    lax.expm1: np.expm1,
    lax.log: np.log,
    lax.log1p: np.log1p,
    lax.tanh: np.tanh,
    lax.logistic: lambda x: 1 / (1 + np.exp(-x).astype(x.dtype)),
    lax.rsqrt: lambda x: 1 / np.sqrt(x),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_elementary_functions_over_the_whole_range(dtype):
    about, random = np.finfo(dtype), np.random.default_rng(0)
    least, most = np.log(np.array([about.smallest_subnormal, about.max]))
    sizes = np.exp(np.linspace(least, most - 1, 4001, dtype=float)).astype(dtype)
    edges = np.add.outer([least, np.log(about.tiny), most, 0, 1, -1], np.linspace(-2, 2, 401))
    near = [np.nextafter(most, to, dtype=dtype) for to in (0, np.inf)]
    parts = (
        sizes,
        -sizes,
        edges.ravel(),
        random.uniform(-25, 25, 4000),
        awkward(dtype),
        [most, *near],
    )
    x = np.concatenate(parts).astype(dtype)
    results = in_a_kernel(lambda x: [fn(x) for fn in ELEMENTARY], "cpu", x)
    for got, (fn, reference) in zip(results, ELEMENTARY.items(), strict=True):
        with np.errstate(all="ignore"):
            want = reference(x if fn is lax.logistic else x.astype(np.longdouble)).astype(dtype)
        np.testing.assert_allclose(
            got, want, 3 * about.eps, 2 * about.smallest_subnormal, err_msg=fn.__name__
        )
        is_zero = x == 0
        np.testing.assert_array_equal(np.signbit(got[is_zero]), np.signbit(want[is_zero]))


@pytest.mark.parametrize("target", ["cpu", "gpu blocks"])
def test_functions_from_the_mathematics_library(target):
    def fn(a, b):
        unary = (
            lax.sin,
            lax.cos,
            lax.tan,
            lax.erf,
            lax.erfc,
            lax.atan,
            lax.asinh,
            lax.cosh,
            lax.cbrt,
        )
        return [*(f(a) for f in unary), lax.pow(a, b), lax.atan2(a, b)]

    a, b = (x[::7] for x in pairs("float32"))
    for got, want in zip(in_a_kernel(fn, target, a, b), fn(a, b), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-37)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_subnormal_numbers_are_kept_and_xlas_threads_are_left_as_they_were(dtype):
    x = np.finfo(dtype).tiny * np.array([1, 0.75, 0.01], dtype)
    before = np.asarray(jax.jit(lambda x: x / 4)(x))
    small, is_positive = in_a_kernel(lambda x: [x * 0.25 + x, x > 0], "cpu", x)
    np.testing.assert_array_equal(small, x * 0.25 + x)
    assert is_positive.all()
    np.testing.assert_array_equal(jax.jit(lambda x: x / 4)(x), before)


def test_a_product_is_rounded_before_it_is_added():
    x = np.random.default_rng(0).uniform(1, 2, 99).astype(np.float32)
    assert not in_a_kernel(lambda a, b: [a * a - b * b], "cpu", x, x.copy())[0].any()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_sum_of_halves_is_taken_in_float32(dtype):
    x = np.ones(4096, jnp.dtype(dtype))
    totals = in_a_kernel(lambda x: [lax.reduce_sum(x, [0]), x @ x, lax.cumsum(x)[-1]], "cpu", x)
    assert [float(y) for y in totals] == [4096] * 3
