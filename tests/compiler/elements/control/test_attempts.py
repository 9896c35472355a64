"""Which loops become lanes and which branches masks, and why a trace starts again."""

import pytest
import torch

from passes import log_lines, results_of, shown, trace_of

pytestmark = pytest.mark.usefixtures("no_xla")


def test_all_iterations_make_one_event():
    def squares(x):
        out = torch.zeros(4)
        for i in range(4):
            out[3 - i] = x[i] * x[i]
        return out

    traced = trace_of(squares, torch.ones(4))
    assert log_lines(traced) == ["input [2 3 4 5]", "multiply [6 7 8 9] <- [2 3 4 5] <- [2 3 4 5]"]
    assert shown(results_of(traced)) == "9 8 7 6"


def test_a_read_of_what_other_lanes_write_is_an_alias_of_the_last_write():
    def chain(x):
        out = torch.zeros(1)
        for i in range(4):
            out[0] += x[i]
        return out

    traced = trace_of(chain, torch.ones(4))
    assert log_lines(traced)[1:] == [
        "alias [6 7 8 9] <- [0 10 11 12]",
        "add [10 11 12 13] <- [6 7 8 9] <- [2 3 4 5]",
    ]
    assert len(traced.tracer.choices.carried) == 1


def test_a_loop_that_changes_a_python_object_runs_one_iteration_at_a_time():
    def squares(x):
        out = {}
        for i in range(4):
            out[i] = x[i] * x[i]
        return out

    traced = trace_of(squares, torch.ones(4))
    assert [*traced.tracer.choices.refused.values()] == ["it changes a Python object"]
    assert log_lines(traced)[1:] == [f"multiply [{4 + i}] <- [{i}] <- [{i}]" for i in range(2, 6)]


def test_a_branch_on_floats_runs_both_sides_and_reads_no_data():
    def larger(x):
        y = x[0]
        if x[1] > y:
            y = x[1]
        return y + y

    traced = trace_of(larger, torch.ones(2))
    assert "branch [7] <- [5] <- [3] <- [2]" in log_lines(traced)
    assert not traced.tracer.inputs.steering


def test_a_branch_that_a_mask_cannot_hide_reads_the_data():
    def chosen(x):
        picked = []
        if x[1] > x[0]:
            picked.append(x[1])
        return picked

    traced = trace_of(chosen, torch.tensor([0.0, 1.0]))
    assert shown(results_of(traced)) == "3"
    assert (len(traced.tracer.choices.branching), list(traced.tracer.inputs.steering)) == (1, [0])
