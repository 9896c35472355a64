"""Loops whose indices are fixed, at any size."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import checks
import loopgrad as lg
from checks import strict
from loopgrad.bench.loops import CASES, layers
from loopgrad.compiler.vectorised.ir.formulas import Axis, Formula, Table, separated
from loopgrad.compiler.vectorised.ir.strides import strides_of
from loopgrad.compiler.vectorised.lower import slices
from vectorising import assert_vectorised, double, integers, is_compiled, notes

NOT_TAKEN = {"viterbi", "ctc_likelihood"}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if name not in NOT_TAKEN])
def test_the_benchmarks_loops(name):
    def placed(x):
        x = x.to(checks.DEVICE) if torch.is_tensor(x) else x
        return x.double().requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x

    assert_vectorised(CASES[name].loop, lambda: [*map(placed, CASES[name].inputs(1))], calls=2)


def tile(x):
    b, c, h, w = x.shape
    out = x.new_zeros(b, c // 4, 2 * h, 2 * w)
    for n in range(b):
        for k in range(c):
            for i in range(h):
                for j in range(w):
                    out[n, k // 4, 2 * i + k % 4 // 2, 2 * j + k % 2] = x[n, k, i, j]
    return out


def blur(x):
    out = x.new_zeros(*x.shape[:2], x.shape[2] - 2, x.shape[3] - 2)
    for i in range(out.shape[2]):
        for j in range(out.shape[3]):
            out[:, :, i, j] = (x[:, :, i : i + 3, j : j + 3] * x[0, 0, :3, :3]).mean((2, 3))
    return out


def clipped_blur(x):
    out = torch.zeros_like(x)
    for i in range(x.shape[2]):
        for j in range(x.shape[3]):
            out[:, :, i, j] = x[:, :, max(0, i - 1) : i + 2, max(0, j - 1) : j + 2].mean((2, 3))
    return out


def convolve(x):
    out, weight = torch.zeros_like(x), x[0, :, :, :3].repeat(1, 2, 1)
    for n in range(len(x)):
        for o in range(x.shape[1]):
            for i in range(x.shape[2]):
                for j in range(x.shape[3]):
                    total = 0
                    for c in range(x.shape[1]):
                        for q in range(3):
                            if 0 <= j + q - 1 < x.shape[3]:
                                total += weight[o, c, q] * x[n, c, i, j + q - 1]
                    out[n, o, i, j] = total
    return out


def wrap(x):
    out = []
    for i in range(x.shape[2]):
        out.append(x[:, :, i - 1] - x[:, :, (i + 1) % x.shape[2]] * x[:, :, -1 - i])
    return torch.cat(out, 1)


@pytest.mark.parametrize("loop", [tile, blur, clipped_blur, convolve, wrap])
def test_values_and_gradients(loop):
    assert_vectorised(loop, lambda: (double(4, 8, 5, 6),), calls=1)


@pytest.mark.parametrize("loop", [tile, blur])
def test_a_vast_batch_is_planned_without_a_table(loop):
    x = torch.zeros((), device=checks.DEVICE).expand(512, 64, 64, 64)
    text = lg.explain(loop, x).stablehlo
    assert len(text) < 30_000 and "gather" not in text and "concatenate" not in text


def test_a_sum_in_a_variable_needs_no_scan():
    assert "scan" not in notes(strict(convolve), double(4, 8, 5, 6))


def test_a_sum_of_products_is_a_matmul():
    def product(a, b):
        out = a.new_zeros(len(a), b.shape[1])
        for i in range(len(a)):
            for j in range(b.shape[1]):
                for k in range(len(b)):
                    if a[i, k] > 0:
                        out[i, j] += a[i, k] * b[k, j]
        return out

    args = double(6, 5), double(5, 7)
    assert "matmul" in notes(assert_vectorised(product, lambda: args), *args)


def test_a_chain_of_copies_becomes_one_table():
    taps = lg.TapTable.sphere(6, 8)
    op, rings = strict(layers.expand_through_numpy, through_numpy=True), layers.rings_of(taps)
    x = checks.randn(3, 4, 6, 8)
    checks.assert_same(lambda x: op(x, rings), lambda x: lg.expand_patches(x, taps), x)
    assert is_compiled(op) and notes(op, x, rings).count("table") == 1


def test_so_does_one_that_starts_from_zeros():
    def shuffled(x):
        out = torch.zeros(9, 7, device=x.device)
        for b in range(9):
            row = torch.zeros(7, device=x.device)
            for k in range(5):
                row[k * k % 7 + k // 4] = x[b, k**3 % 5]
            out[b] = row.flip(0)
        return out

    op, x = strict(shuffled), checks.randn(9, 5)
    checks.assert_same(op, shuffled, x)
    assert is_compiled(op) and notes(op, x).count("table") == 1


def test_a_kept_canvas_forgets_the_last_steps_history():
    layer = layers.Tiles(torch.zeros(2, 2, 12, 16, device=checks.DEVICE), 4)
    forward = strict(layer.forward)
    for _ in range(3):
        x = checks.randn(2, 32, 3, 4)
        checks.assert_same(lambda x: forward(x.tanh()), lambda x: F.pixel_shuffle(x.tanh(), 4), x)
        assert is_compiled(forward)


@settings(max_examples=10 * settings().max_examples)
@given(st.data())
def test_slices_read_what_the_formulas_say(data):
    axes = [Axis(data.draw(st.sampled_from([1, 2, 3, 4, 6]))) for _ in range(3)]

    def term(axis):
        k, stride = np.arange(axis.size), data.draw(st.integers(-3, 4))
        values = data.draw(st.sampled_from([k, k, k // 2, k % 2, k % 3, k * k % 5]))
        return separated(Table((axis,), stride * values))

    index = [
        sum(map(term, data.draw(st.lists(st.sampled_from(axes), max_size=2))), Formula(offset))
        for offset in data.draw(st.tuples(*[st.integers(-2, 6)] * 2))
    ]
    x = np.arange(1.0, 73, dtype=np.float32).reshape(9, 8)
    got = slices.read(x, strides_of(x.shape, index)).aligned(axes)
    rows, columns = (formula.table().over(axes) for formula in index)
    np.testing.assert_array_equal(*np.broadcast_arrays(got, np.pad(x, 99)[rows + 99, columns + 99]))


def guarded_taps(x, weights, rows):
    out = torch.zeros_like(x)
    for i in range(x.shape[1]):
        for j in range(x.shape[2]):
            for p in range(3):
                for q in range(3):
                    if 0 <= i + p - 1 < x.shape[1] and 0 <= j + 2 * q - 2 < x.shape[2]:
                        out[:, i, j] += x[:, i + p - 1, j + 2 * q - 2] * weights[rows[i], j, p, q]
    return out


@pytest.mark.slow
def test_taps_that_reach_over_the_border_of_many_channels():
    assert_vectorised(
        guarded_taps, lambda: (double(131, 12, 22), double(3, 22, 3, 3), integers(0, 3, 12)), 1
    )
