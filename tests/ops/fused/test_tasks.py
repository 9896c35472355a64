"""Loops whose steps are shared among the cores."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from loopgrad.ops.fused import nests, streaming, tasks
from loopgrad.ops.fused.tasks import in_tasks, part, put, repeat

pytestmark = pytest.mark.kernel


def prefix_sums(rows, counts):
    """For each row, the sum of its first entries."""

    def step(place, sums):
        def add(i, total):
            return total + part(rows, place[0], i)

        count = part(counts, place[0])
        return put(sums, repeat(rows.shape[1], add, jnp.zeros(rows.shape[2]), count), place[0])

    return in_tasks(step, (len(rows),), jax.ShapeDtypeStruct(rows.shape[::2], rows.dtype))


def test_a_count_from_data_is_kept_within_its_limits():
    rows, counts = np.float32(np.random.rand(5, 4, 11)), np.int32([2, 0, -3, 4, 99])
    want = [row[: max(0, n)].sum(0) for row, n in zip(rows, counts, strict=True)]
    np.testing.assert_allclose(jax.jit(prefix_sums)(rows, counts), want, rtol=1e-6)


def test_vmap_adds_tasks():
    rows, counts = np.float32(np.random.rand(2, 3, 4, 2)), np.random.randint(5, size=(3, 5))
    both = jax.vmap(jax.vmap(prefix_sums, (None, 1)), (0, None))
    want = np.einsum("aijk,ibj->abik", rows, np.arange(4) < counts[..., None])
    np.testing.assert_allclose(jax.jit(both)(rows, np.int32(counts)), want, rtol=1e-6)


def test_a_step_reads_and_writes_in_place(no_xla):
    def turned(x):
        def step(place, y):
            return put(y, part(x, place[0]).T, place[0])

        return in_tasks(step, (3,), jax.ShapeDtypeStruct((3, 5, 4), x.dtype))

    (equation,) = jax.make_jaxpr(turned)(np.zeros((3, 4, 5), np.float32)).eqns
    text = nests.as_text(tasks.program_of(**equation.params, shapes=[(3, 4, 5)]).body)
    assert text == "i0 < 5, i1 < 4:\n  x1[20*task0+4*i0+i1] = x0[20*task0+5*i1+i0]"


@pytest.mark.parametrize("size", [1, 7, 24, 25, 100, 101])
def test_pieces_cover_their_size(size):
    count, length = tasks.pieces(size, 24, 6)
    assert (count - 1) * length < size <= count * length and length <= min(size, 24)
    assert not size % tasks.divisor(size, 24, 4)


def test_vmap_transposes_no_operand():
    rows, counts = np.float32(np.random.rand(3, 4, 6, 2)), np.random.randint(5, size=(3, 6))
    mapped = jax.vmap(prefix_sums, (2, 1))
    assert "transpose" not in str(jax.make_jaxpr(mapped)(rows, counts))
    want = np.einsum("ijak,iaj->aik", rows, np.arange(4) < counts[..., None])
    np.testing.assert_allclose(jax.jit(mapped)(rows, counts), want, rtol=1e-6)


def test_a_stored_index_that_is_out_of_range_reads_the_last_row():
    def read(rows, index):
        def step(_, y):
            return put(y, tasks.take_rows(rows, tasks.stored_index(index, len(rows))))

        return in_tasks(step, (1,), jax.ShapeDtypeStruct((len(index), 2), rows.dtype))

    rows, index = np.float32(np.random.rand(3, 2)), np.int32([0, 1, -1, 3, 2**31 - 1, -(2**31)])
    np.testing.assert_array_equal(jax.jit(read)(rows, index), rows[[0, 1, 2, 2, 2, 2]])


@pytest.mark.parametrize("count", [1, 2, 3, 7, 1000])
def test_each_task_runs_once(count):
    def step(place, y):
        cleared = put(y, jnp.zeros(3), place[0])
        return put(cleared, part(cleared, place[0]) + place[0] + 1, place[0])

    got = jax.jit(lambda: in_tasks(step, (count,), jax.ShapeDtypeStruct((count, 3), np.float32)))()
    np.testing.assert_array_equal(got, np.arange(1, count + 1)[:, None].repeat(3, 1))


@pytest.mark.parametrize(
    ("dtype", "length", "is_streamed"),
    [(np.float32, 272, True), (bool, 1088, True), (np.float32, 270, False), (np.uint8, 64, False)],
)
def test_large_copies_of_whole_cache_lines_are_streamed(monkeypatch, dtype, length, is_streamed):
    found, streamed = [], streaming.streamed
    monkeypatch.setattr(streaming, "streamed", lambda x: found.extend(streamed(x)) or streamed(x))
    count = -(-(16 << 20) // (6 * length * np.dtype(dtype).itemsize))
    x = (
        np.random.default_rng(0)
        .integers(3, size=(count, 2, 3, length), dtype=np.uint8)
        .astype(dtype)
    )

    def swapped(x):
        def step(place, y):
            return put(y, part(x, place[0]).swapaxes(0, 1), place[0])

        return in_tasks(step, (count,), jax.ShapeDtypeStruct((count, 3, 2, length), x.dtype))

    assert np.array_equal(jax.jit(swapped)(x), x.swapaxes(1, 2))
    assert bool(found) == is_streamed
