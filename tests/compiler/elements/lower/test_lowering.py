"""Tables of places as strides, gathers, windows and dot products."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import loopgrad as lg
from checks import assert_like_loop, randn
from loopgrad.compiler.elements.lower import dots
from loopgrad.compiler.elements.lower.tables import EMPTY, plan_read
from loopgrad.ops.pieces import multilinear, pairs
from loopgrad.ops.pieces.gather import Gather


@st.composite
def tables(draw):
    """Sums of affine and arbitrary axes, some of them with holes."""
    table = np.zeros((), int)
    for size in draw(st.lists(st.sampled_from([1, 2, 3, 6, 16]), min_size=1, max_size=3)):
        affine = st.integers(-20, 40).map(np.arange(size).__mul__)
        listed = st.lists(st.integers(0, 50), min_size=size, max_size=size).map(np.array)
        table = np.add.outer(table, draw(affine | listed))
    table += draw(st.integers(0, 5)) - table.min()
    if len(table) > 1 and draw(st.booleans()):
        table[-1] = EMPTY
    return table.astype(np.int32)


@settings(max_examples=3 * settings().max_examples)
@given(tables())
def test_a_planned_read_and_its_transpose_are_the_tables(table):
    flat = np.arange(1.0, table.max() + 4, dtype=np.float32)
    result, transpose = jax.vjp(jax.jit(plan_read(table)), flat)
    np.testing.assert_array_equal(result, np.where(table == EMPTY, 0, flat[table]))
    readers = np.bincount(table[table != EMPTY], minlength=len(flat))
    np.testing.assert_array_equal(transpose(jnp.ones_like(result))[0], readers)


def test_an_affine_table_needs_no_gather_and_planes_share_one():
    cube = np.arange(120, dtype=np.int32).reshape(4, 5, 6)
    assert plan_read(cube.transpose(2, 0, 1)[::-2, 1:].ravel()).gather is None
    assert plan_read(cube[:, :, [4, 0, 1, 1]].ravel()).gather.index.size == 4


@given(
    st.permutations(range(5)), st.sets(st.integers(0, 4)), st.sampled_from(["f4", "f2", "i4", "?"])
)
def test_a_result_that_permutes_its_source_is_the_table(order, flipped, dtype):
    table = np.flip(np.arange(144, dtype=np.int32).reshape(2, 3, 2, 4, 3), tuple(flipped))
    table = table.transpose(order)
    flats = np.random.default_rng(0).integers(100, size=(2, 144)).astype(dtype)
    with mock.patch("loopgrad.compiler.elements.lower.tables._SMALLEST_TILING", 0):
        read = jax.jit(plan_read(table, is_result=True))
        np.testing.assert_array_equal(read(flats[0]), flats[0, table], strict=True)
        np.testing.assert_array_equal(jax.vmap(read)(flats), flats[:, table], strict=True)


@pytest.mark.parametrize("activation", [torch.clone, torch.tanh])
def test_a_large_tiling_is_its_loop(activation):
    def tiles(x):
        out = x.new_zeros(len(x), 24, 32)
        for r in range(3):
            for c in range(4):
                tile = activation(x[:, :, r, c]).reshape(-1, 8, 8)
                out[:, 8 * r : 8 * r + 8, 8 * c : 8 * c + 8] = tile
        return out

    assert_like_loop(tiles, randn(400, 64, 3, 4))


@pytest.mark.parametrize("piece", [40, 1 << 20])
def test_paired_dots_are_a_gather_and_a_sum(piece, monkeypatch):
    monkeypatch.setattr(pairs, "_ELEMENTS_PER_PIECE", piece)
    random = np.random.default_rng(piece)
    i, j = random.integers(6, size=50), random.integers(4, size=50) ** 2 // 2
    a, b = (random.normal(size=(n, 2, 3)).astype(np.float32) for n in (7, 5))
    form = pairs.PairedDots(Gather(i, 7), Gather(j, 5))
    results = [
        jax.value_and_grad(lambda *xs, fn=fn: jnp.sin(fn(*xs)).sum(), (0, 1))(a, b)
        for fn in (lambda a, b: multilinear.apply(form, a, b), lambda a, b: (a[i] * b[j]).sum(-1))
    ]
    for got, want in zip(*map(jax.tree.leaves, results), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_the_rows_of_a_cost_volume_pair_up_along_diagonals():
    def costs(a, b):
        out = a.new_zeros(49, 20, 24)
        for k, (dy, dx) in enumerate(np.ndindex(7, 7)):
            here, there = a[:, : 20 - dy, 2 * dx :], b[:, dy:, : 24 - 2 * dx]
            out[k, : 20 - dy, 2 * dx :] = (here * there).sum(0)
        return out

    with mock.patch.object(dots, "match_windows", wraps=dots.match_windows) as kernel:
        assert_like_loop(costs, randn(8, 20, 24), randn(8, 20, 24))
    assert kernel.called


def test_the_scores_of_a_graphs_edges_become_dot_products():
    def scores(x, edges):
        out = x.new_zeros(len(edges))
        for e, (a, b) in enumerate(edges):
            out[e] = x[a] @ x[b]
        return out

    args = randn(40, 64), np.random.default_rng(0).integers(40, size=(1100, 2)).tolist()
    assert "dot products" in str(lg.explain(scores, *args))
    assert_like_loop(scores, *args)


@pytest.mark.slow
def test_a_recurrence_that_reads_far_back_keeps_its_backward_linear():
    def echo(x):
        y = x.clone()
        for t in range(1, len(x)):
            y[t] = (y[t - 1] + y[t // 2]).tanh()
        return y

    def memory(length):
        function = lg.explain(echo, randn(length)).function
        gradient = jax.jit(jax.grad(lambda x: function(x)[0].sum()))
        analysis = gradient.lower(jnp.ones(length)).compile().memory_analysis()
        return analysis.temp_size_in_bytes

    assert_like_loop(echo, randn(50))
    assert memory(4000) < 15 * memory(400)
