"""A rewritten scan gives what `lax.scan` does, with as little of a loop as it can."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

from loopgrad.compiler import exact
from loopgrad.compiler.scans import equations, rewrite


def rewritten(fn, *args):
    traced = jax.make_jaxpr(fn)(*args)
    return jax.make_jaxpr(lambda *xs: equations.call(traced, xs, rewrite.bind))(*args)


def loops_in(traced):
    return [equation for equation in traced.eqns if equation.primitive.name == "scan"]


def assert_same(fn, *args, rtol=1e-4, atol=1e-5):
    """Gives the loops that are left."""
    traced = rewritten(fn, *args)
    got = jax.jit(jax.extend.core.jaxpr_as_fun(traced))(*args)
    for ours, theirs in zip(got, jax.tree.leaves(jax.jit(fn)(*args)), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=atol)
    return loops_in(traced)


def scanned(step, reverse=False):
    def run(first, *rows):
        return lax.scan(lambda h, xs: (step(h, *xs),) * 2, first, rows, reverse=reverse)

    return run


def with_gradients(fn):
    def run(*args):
        results, pull_back = jax.vjp(fn, *args)
        return results, pull_back(jax.tree.map(jnp.cos, results))

    return run


def noise(*shapes, seed=0):
    random = np.random.default_rng(seed)
    return [random.uniform(-1, 1, shape).astype(np.float32) for shape in shapes]


# Each step, and how many loops are left of its forward and its backward.
STEPS = {
    "gated": (lambda h, a, x: a * h + x, 0),
    "blend": (lambda h, a, x: h + jnp.abs(a) * (x - h), 0),
    "reset": (lambda h, a, x: x - jnp.where(a > 0.5, 0, h) / 2, 0),
    "rounded": (lambda h, a, x: exact.rounded(jnp.add)(exact.divide(h, 2 + a), x), 0),
    "reshaped": (lambda h, a, x: -(h.ravel() * a.ravel()).reshape(h.shape)[None].sum(0) + x, 0),
    "shared gate": (lambda h, a, x: a[:, :1] * h * a[0, 0] + x, 0),
    "sum": (lambda h, a, x: h + a * x, 0),
    "no memory": (lambda h, a, x: a * x, 0),
    "unchanged": (lambda h, a, x: h, 0),
    "tanh": (lambda h, a, x: jnp.tanh(a * h + x), 1),
    "square": (lambda h, a, x: h * h * a + x / 4, 1),
    "quotient": (lambda h, a, x: x / (3 + h), 1),
    "flipped": (lambda h, a, x: a * h[::-1] + x, 2),
    "transposed": (lambda h, a, x: a * h.T + x, 2),
    "matmul": (lambda h, a, x: jnp.tanh(h @ a + x), 2),
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("reverse", [False, True])
def test_values_gradients_and_the_loops_that_are_left(name, reverse):
    step, count = STEPS[name]
    args = noise((3, 3), (11, 3, 3), (11, 3, 3))
    assert len(assert_same(with_gradients(scanned(step, reverse)), *args)) == count


@pytest.mark.slow
@given(st.lists(st.sampled_from([*STEPS]), min_size=2, max_size=3), st.integers(1, 40), st.data())
def test_carries_that_read_each_other(names, length, data):
    sources = [data.draw(st.integers(0, len(names))) for _ in names]

    def step(hs, a, x):
        terms = [*map(jnp.sin, hs), x]
        return [
            STEPS[name][0](h, a, terms[i]) for name, h, i in zip(names, hs, sources, strict=True)
        ]

    def run(a, x, *firsts):
        return scanned(step, length % 3 == 0)([*firsts], a / 4, x)

    args = noise(*[(length, 2, 2)] * 2, *[(2, 2)] * len(names), seed=length)
    assert_same(with_gradients(run), *args, rtol=2e-3, atol=2e-3)


GATES = {
    "overflow from zero": ([1e30] * 6 + [1, 1], [0] * 7 + [1], 0),
    "underflow and back": ([1, 1e-30, 1e-30, 1e30, 1e30, 1, 1, 1], [0] * 8, 1e30),
    "overflow and back": ([1, 1e30, 1e30, 1e-30, 1e-30, 1, 1, 1], [0] * 8, 1e-30),
    "long growth from zero": ([2] * 300, [0] * 290 + [1] * 10, 0),
    "long decay of a large value": ([0.5] * 200, [0] * 200, 3e38),
    "a gate of zero": ([2, 0, 3, 0, 5], [1] * 5, 7),
    "zero times infinity": ([1, 0, 1, 1], [np.inf, 1, 1, 1], 1),
    "infinity stays": ([1, 1e-30, 1e-30, 1e-30, -1], [np.inf, 1, 1, 1, 1], 1),
    "an infinite gate": ([1, 1, np.inf, 1], [1] * 4, 1),
    "a NaN gate": ([1, 1, np.nan, 0], [1] * 4, 1),
    "the greatest gates": ([1, 3e38, 2e-38, 3e38, 2e-38], [0] * 5, 0.1),
}


@pytest.mark.parametrize("name", GATES)
def test_products_of_gates_may_leave_the_range_of_floats(name):
    gates, terms, first = (np.array(x, np.float32) for x in GATES[name])
    assert not assert_same(scanned(STEPS["gated"][0]), first, gates, terms, rtol=1e-5, atol=0)


def test_a_reset_stops_a_nan():
    gates, terms = np.float32([[0, 0, 1, 0, 0, 1, 0], [np.nan, 1, 2, np.inf, 3, 4, 5]])
    assert not assert_same(scanned(STEPS["reset"][0]), np.float32(0), gates, terms)


@pytest.mark.parametrize("dtype", ["complex64", "float64", "complex128"])
def test_other_dtypes(dtype):
    first, gates, terms = noise((4,), (70, 4), (70, 4))
    gates = np.exp(3j * gates) if "complex" in dtype else gates
    with jax.enable_x64(True):
        args = [x.astype(dtype) for x in (first, gates, terms)]
        tol = 1e-4 if dtype == "complex64" else 1e-12
        assert not assert_same(scanned(STEPS["gated"][0]), *args, rtol=tol, atol=tol)


def through(dtype):
    return lambda h, a, x: (a.astype(dtype) * h.astype(dtype)).astype(h.dtype) + x


def test_a_carry_that_is_rounded_to_fewer_bits_stays_in_a_loop():
    assert assert_same(scanned(through(jnp.bfloat16)), *noise((4,), (70, 4), (70, 4)))


@pytest.mark.parametrize("step", [STEPS["gated"][0], through(np.float32)])
def test_a_half_precision_recurrence_is_carried_in_float32(step):
    args = [jnp.asarray(x, jnp.bfloat16) for x in noise((4,), (70, 4), (70, 4))]
    run = scanned(step)
    _, got = jax.extend.core.jaxpr_as_fun(rewritten(run, *args))(*args)
    want = run(*(x.astype(np.float32) for x in args))[1]
    np.testing.assert_allclose(got.astype(np.float32), want, rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize("join", [lax.max, lax.min, lax.add, lax.bitwise_and, lax.bitwise_or])
def test_running_results_of_integers(join):
    rows = np.random.default_rng(0).integers(-99, 99, (9, 4), np.int32)
    assert not assert_same(scanned(join), rows[0], rows[1:])


def test_a_sum_that_is_rounded_down_keeps_its_order():
    def positions(steps):
        return lax.scan(lambda t, step: (t + step, jnp.floor(t)), np.float32(0), steps)

    assert assert_same(positions, np.full(1000, 0.1, np.float32), rtol=0, atol=0)


def test_only_the_cycle_stays_in_the_loop_and_a_weights_gradient_is_one_product():
    def run(first, xs, into, weight, out):
        def step(h, x):
            h = jnp.tanh(h @ weight + x @ into)
            return h, h @ out

        return lax.scan(step, first, xs)

    args = noise((2, 5), (9, 2, 3), (3, 5), (5, 5), (5, 4))
    for loop in assert_same(with_gradients(run), *args):
        assert str(loop.params["jaxpr"]).count("dot_general") == 1
        assert loop.params["unroll"] > 1


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [32, 37])
def test_a_long_scan_goes_in_stretches_that_fit(monkeypatch, length, reverse):
    monkeypatch.setattr(rewrite, "CARD_STEP_BYTES", 16 * 12)
    args = noise((3,), (length, 3), (length, 3))
    (loop,) = assert_same(scanned(STEPS["gated"][0], reverse), *args)
    assert loop.params["length"] == 2


def test_large_steps_are_left_alone(monkeypatch):
    monkeypatch.setattr(rewrite, "CARD_STEP_BYTES", 100)
    (loop,) = assert_same(scanned(STEPS["gated"][0]), *noise((3,), (9, 3), (9, 3)))
    assert loop.params["length"] == 9


def test_a_buffer_is_not_kept_for_every_step():
    def delay(line, xs):
        def step(line, given):
            y = jnp.sin(line[given[0] * 7]) + given[1]
            return lax.dynamic_update_index_in_dim(line, y, given[0] * 14, 0), y

        return lax.scan(step, line, (jnp.arange(len(xs)), xs))

    loops = assert_same(with_gradients(delay), *noise((2000,), (50,)))
    assert len(loops) == 2
    assert max(y.aval.size for loop in loops for y in loop.outvars) == 2000


def test_a_scan_in_a_scan():
    def outer(h, a, x):
        return jnp.sin(scanned(STEPS["gated"][0])(h, a, x)[0])

    loops = assert_same(with_gradients(scanned(outer)), *noise((3,), *[(5, 4, 3)] * 2))
    assert {loop.params["length"] for loop in loops} == {5}
