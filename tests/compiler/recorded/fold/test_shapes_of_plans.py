"""What is left of a function once it is folded. Nothing here is compiled."""

import pytest
import torch

from checks import randn
from recording import names, plan_of

pytestmark = pytest.mark.usefixtures("no_xla")


def filled(x, w):
    out, h = torch.empty_like(x), x[:, 0] * 0
    for t in range(x.shape[1]):
        out[:, t] = h = (h @ w.exp().T + x[:, t]).tanh()
    return out


def test_a_plan_is_the_same_at_any_length_and_width():
    small, large = (plan_of(filled, randn(2, t, d), randn(d, d)) for t, d in ((8, 3), (300, 64)))
    assert names(small.program.graph) == names(large.program.graph)
    assert [loop.length for loop in large.program.loops] == [300]


def test_what_no_iteration_changes_is_computed_once():
    plan = plan_of(filled, randn(2, 8, 3), randn(3, 3))
    assert names(plan.program.loops[0].body) == ["mm", "add", "tanh"]
    assert names(plan.program.graph).count("exp") == 1


def test_a_tensor_that_is_filled_row_by_row_is_not_carried():
    def running(x):
        out = x.clone()
        for t in range(1, len(x)):
            out[t] = torch.maximum(out[t - 1], x[t])
        return out

    loop = plan_of(running, randn(30, 5)).program.loops[0]
    assert [x.shape for x in loop.body.outputs[: loop.carries]] == [(5,)]


def test_an_inner_loop_is_folded_too_and_its_column_is_one_carry():
    def table(x):
        column = [*x]
        for scale in range(1, 7):
            for i in range(1, len(column)):
                column[i] = (column[i] * scale + column[i - 1]).sin()
        return column[-1]

    outer = plan_of(table, randn(40, 2)).program.loops[-1]
    assert outer.carries == 1 and "loop" in names(outer.body) and len(outer.body.calls) < 20


def test_writes_of_many_shapes_become_one():
    def shifted(x):
        out = x.new_zeros(20, len(x))
        for shift in range(20):
            out[shift, shift:] = x[: len(x) - shift]
        return out

    plan = plan_of(shifted, randn(30))
    assert not plan.program.loops and names(plan.program.graph).count("put") == 1


def test_a_read_of_fixed_values_is_no_assumption():
    def fn(x):
        for t in torch.linspace(0, 1, 6):
            x = x * float(t) + 1
        return x

    assert not plan_of(fn, randn(3)).path
