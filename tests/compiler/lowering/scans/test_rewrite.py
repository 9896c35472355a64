"""A rewritten scan gives what `lax.scan` does, as a kernel and as a loop of XLA's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from loopgrad.compiler.lowering import exact
from loopgrad.compiler.lowering.scans import division, rewrite
from loopgrad.compiler.lowering.scans.totals import with_totals_carried
from loopgrad.ops.fused import nests
from loopgrad.ops.tracing import equations
from scans import TARGETS, assert_same, noise, scanned, with_gradients

pytestmark = pytest.mark.usefixtures("jax_on_the_cpu")


def loops_for(platform, fn, *args):
    """The loops that are left where no kernel may be used. Their results are checked."""
    traced, how = jax.make_jaxpr(fn)(*args), rewrite.Destination(platform, False)
    how = functools.partial(rewrite.bind, how)
    rewritten = jax.make_jaxpr(lambda *xs: equations.call(traced, xs, how))(*args)
    got = jax.jit(jax.extend.core.jaxpr_as_fun(rewritten))(*args)
    for ours, theirs in zip(got, jax.tree.leaves(jax.jit(fn)(*args)), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
    return [equation for equation in rewritten.eqns if equation.primitive.name == "scan"]


STEPS = {
    "gated": lambda h, a, x: a * h + x,
    "reset": lambda h, a, x: x - jnp.where(a > 0.5, 0, h) / 2,
    "rounded": lambda h, a, x: exact.rounded(jnp.add)(exact.divide(h, 2 + a), exact.tanh(x)),
    "shared gate": lambda h, a, x: a[:, :1] * h * a[0, 0] + x,
    "sum": lambda h, a, x: h + a * x,
    "no memory": lambda h, a, x: a * x,
    "unchanged": lambda h, a, x: h,
    "transposed": lambda h, a, x: a * h.T + x,
    "matmul": lambda h, a, x: jnp.tanh(h @ a + x),
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("reverse", [False, True])
def test_values_and_gradients(name, reverse):
    fn, args = with_gradients(scanned(STEPS[name], reverse)), noise((3, 3), (11, 3, 3), (11, 3, 3))
    assert_same(fn, "gpu blocks" if reverse else "cpu", *args)
    loops_for("cuda" if reverse else "cpu", fn, *args)


@pytest.mark.parametrize("target", TARGETS)
def test_carries_that_swap_and_shift(target):
    def step(state, x):
        a, b, c, d = state
        return (b, a + x, jnp.roll(c, 1), c), (a, d)

    assert_same(lambda x, *state: lax.scan(step, state, x), target, *noise((7, 5), *[(5,)] * 4))


def layered(first, xs, into, weight, out):
    def step(h, x):
        h = jnp.tanh(h @ weight + x @ into)
        return h, h @ out

    return lax.scan(step, first, xs)


LAYERED = (16, 64), (9, 16, 48), (48, 64), (64, 64), (64, 40)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_only_one_product_stays_in_a_loop_and_a_weights_gradient_is_another(platform):
    args = [x / 4 for x in noise(*LAYERED)]
    loops = loops_for(platform, with_gradients(layered), *args)
    assert [str(loop.params["jaxpr"]).count("dot_general") for loop in loops] == [1, 1]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.complex64])
@pytest.mark.parametrize("spec", ["bi,ij->bj", "bi,bi->b", "bi,bj->ij", "bi,jk->bijk"])
def test_a_factor_that_all_steps_share_is_not_repeated_for_each(spec, dtype):
    def run(xs, weight):
        def step(total, x):
            return total + jnp.einsum(spec, x, weight), None

        return lax.scan(step, jnp.zeros_like(jnp.einsum(spec, xs[0], weight)), xs)[0]

    args = [np.sign(x).astype(dtype) for x in noise((23, 3, 3), (3, 3))]
    how = functools.partial(rewrite.bind, rewrite.Destination("cuda", False))
    traced = jax.make_jaxpr(run)(*args)
    rewritten = jax.jit(lambda *xs: equations.call(traced, xs, how)[0])
    np.testing.assert_array_equal(rewritten(*args), run(*args))
    lines = rewritten.lower(*args).as_text().splitlines()
    assert not [line for line in lines if "dot_general" in line and "23" in line.split(":")[-1]]


def test_what_would_take_too_much_memory_stays_in_the_loop(monkeypatch):
    monkeypatch.setattr(division, "_MOST_BYTES", 0)

    def run(first, xs, into):
        return lax.scan(lambda h, x: (jnp.tanh(h + x @ into), None), first, xs)[0]

    (loop,) = loops_for("cuda", run, *noise((64, 256), (9, 64, 4), (4, 256)))
    assert "dot_general" in str(loop.params["jaxpr"])


def test_what_a_kernel_cannot_hold_is_moved_out_of_the_loop_if_no_step_waits_for_it():
    def run(first, xs):
        def step(h, x):
            return jnp.tanh(h + jnp.sort(x)), jnp.fft.rfft(h).real

        return lax.scan(step, first, xs)

    args, how = (
        noise((99,), (7, 99)),
        functools.partial(rewrite.bind, rewrite.Destination("cpu", True)),
    )
    traced = jax.make_jaxpr(run)(*args)
    rewritten = jax.jit(lambda *xs: equations.call(traced, xs, how))
    assert "while" not in rewritten.lower(*args).as_text()
    for got, want in zip(rewritten(*args), run(*args), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4)


def test_sums_and_checks_over_the_batch_leave_its_lanes_apart():
    def run(first, xs, gain):
        def step(state, x):
            h, total, is_fine = state
            h = jnp.tanh(h * gain + x)
            return (h, total + h.sum(), is_fine & (h > -2).all()), None

        h, total, is_fine = lax.scan(step, (first, 0.0, True), xs)[0]
        return h, total * is_fine

    programs = assert_same(with_gradients(run), "cpu", *noise((6, 5), (9, 6, 5), (5,)))
    assert [program.lanes for program in programs] == [(6, 5)] * 2


def test_a_sum_that_is_read_keeps_its_order():
    def positions(steps):
        return lax.scan(lambda t, step: (t + step, jnp.floor(t)), np.float32(0), steps)

    assert assert_same(positions, "cpu", np.full(1000, 0.1, np.float32), rtol=0, atol=0)


def test_a_sum_of_halves_is_carried_in_float32():
    def run(first, xs):
        return lax.scan(lambda total, x: (total + x, None), first, xs)[0]

    args, how = (
        (np.zeros(3, jnp.bfloat16), np.ones((1024, 3), jnp.bfloat16)),
        rewrite.Destination("cpu", True),
    )
    (total,) = equations.call(
        jax.make_jaxpr(run)(*args), args, functools.partial(rewrite.bind, how)
    )
    assert total.tolist() == [1024] * 3


TABLES = {
    "a slice": lambda h, i, x: lax.dynamic_update_index_in_dim(h, jnp.sin(h[i - 1]) + x, i, 0),
    "cells": lambda h, i, x: h.at[i, jnp.arange(3)].add(h[jnp.stack([i, i - 1, 0]), 1] * x[:3]),
    "a fixed row": lambda h, i, x: h.at[i].set(h[0] * x + h[i - 2]),
    "flat": lambda h, i, x: h.ravel().at[5 * i].add(h.ravel()[i] * x[0]).reshape(h.shape),
    "an inner scan": lambda h, i, x: lax.fori_loop(
        1, 5, lambda j, h: h.at[i, j].add(jnp.sin(h[i - 1, j - 1]) * x[j]), h
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_step_of_backward_costs_only_what_it_touches_of_a_table(name):
    def run(table, xs):
        given = jnp.arange(2, len(xs) + 2), xs
        return lax.scan(lambda h, x: (TABLES[name](h, *x), None), table, given)[0]

    programs = assert_same(with_gradients(run), "cpu", *noise((400, 5), (30, 5)))
    assert len(programs) >= 2
    for program in programs:
        assert (
            max(nests.size_of(x.axes) for x, times in nests.nests_in(program.body, 2) if times > 1)
            < 100
        )


def test_the_sum_of_a_stack_is_taken_inside_its_loops():
    def run(first, xs):
        def stretch(h, rows):
            return scanned(lambda h, x: jnp.sin(h) + x)(h, rows)

        return lax.scan(stretch, first, xs)[1].reshape(-1, 3).sum()

    args = noise((3,), (4, 5, 3))
    carried = with_totals_carried(jax.make_jaxpr(run)(*args))
    fn = jax.extend.core.jaxpr_as_fun(carried)
    np.testing.assert_allclose(fn(*args)[0], run(*args), rtol=1e-5)
    assert "reduce_sum" not in [equation.primitive.name for equation in carried.eqns]
    (program,) = assert_same(fn, "cpu", *args)
    assert program.lanes == (3,)
