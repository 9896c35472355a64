"""The formulas that probes give, with no recording and no XLA."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loopgrad.compiler.recorded.sized.fit import Fitter, Misfit, Series, build, corners

POINTS = [*corners((12, 14), 2), (90, 14), (12, 50)]


def fitted(fn):
    return Fitter(POINTS, 2).fit([fn(*point) for point in POINTS])


@given(st.tuples(*[st.integers(-9, 9)] * 4), st.integers(2, 90), st.integers(2, 50))
def test_a_polynomial_without_powers_is_found(c, n, m):
    def fn(n, m):
        return "shape", (c[0] + c[1] * n + c[2] * m + c[3] * n * m, 7)

    assert build(fitted(fn), (n, m)) == fn(n, m)


@pytest.mark.parametrize(
    "fn",
    [
        lambda n, m: range(n - 1, -1, -1),
        lambda n, m: [n, *range(1, n * 3, 3), 0],
        lambda n, m: [True] * (n - 1) + [False],
        lambda n, m: [0.9**t for t in range(n)],
        lambda n, m: [t * t for t in reversed(range(n))],
    ],
)
def test_a_sequence_is_found(fn):
    assert [*build(fitted(lambda *at: Series(fn(*at))), (41, 20)).items] == [*fn(41, 20)]


@pytest.mark.parametrize(
    "fn",
    [
        lambda n, m: n * n,
        lambda n, m: n // 2,
        lambda n, m: min(n, 64),
        lambda n, m: 1 / n,
        lambda n, m: (0,) * m,
        lambda n, m: 1 if n < 50 else 1.0,
        lambda n, m: Series([t / n for t in range(n)]),
    ],
)
def test_anything_else_is_refused(fn):
    with pytest.raises(Misfit):
        fitted(fn)


def test_a_table_is_not_read_past_its_end():
    with pytest.raises(Misfit):
        build(fitted(lambda n, m: Series([0.9**t for t in range(n)])), (91, 14))
