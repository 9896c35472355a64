"""Random reads and writes by masks and tensors of indices, beside torch's own."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import checks
from vectorising import assert_vectorised, double, integers

SHAPE = 4, 5, 6
ROUNDS = 5


def parts_at(kinds, i, data):
    parts = []
    for kind, x in zip(kinds, data, strict=True):
        parts.append(slice(None) if kind == "all" else slice(1, 4) if kind == "part" else x[i])
    return tuple(parts)


def moves(x, y, kinds, data, how):
    out = x * 1
    for i in range(ROUNDS):
        index = parts_at(kinds, i, data)
        if how == "set":
            out[index] = y[index].sin() * i
        elif how == "add":
            out[index] += y[index] * i
        elif how == "spread":
            out[index] = y[index].sum()
        else:
            out[index] -= 0.5 * out[index].tanh()
    return out


def draw(kind, size):
    orders = torch.rand(ROUNDS, size, device=checks.DEVICE).argsort()
    if kind == "mask":
        return orders < integers(0, size + 1, ROUNDS, 1)
    rows = orders[:, :3] - size * integers(0, 2, ROUNDS, 3)
    return {"row": rows, "column": rows[..., None], "one": rows[:, :1]}.get(kind, rows[:, 0])


BASIC = ["all", "part", "number"]


@st.composite
def kinds(draw):
    first = draw(st.sampled_from(["mask", "row", "column"]))
    others = st.sampled_from(BASIC if first == "mask" else [*BASIC, "row", "one"])
    return tuple(draw(st.permutations([first, draw(others), draw(others)])))


@pytest.mark.slow
@given(kinds(), st.sampled_from(["set", "add", "spread", "relay"]))
def test_values_and_gradients_are_the_eager_loops(kinds, how):
    def inputs():
        data = [*map(draw, kinds, SHAPE)]
        return double(*SHAPE), double(*SHAPE), kinds, data, how

    torch.manual_seed(0)
    assert_vectorised(moves, inputs, calls=2)
