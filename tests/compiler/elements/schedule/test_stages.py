"""From a log to a graph, and from that to stages."""

import pytest
import torch

from loopgrad.compiler.elements.schedule.reach import partly_reached
from passes import graph_lines, graph_of, name_of, program_of, shown, stage_lines

pytestmark = pytest.mark.usefixtures("no_xla")


def test_a_lines_events_are_one_batch_without_those_that_nothing_needs():
    def fn(x):
        squares = [x[i] * x[i] for i in range(4)]
        return squares[1], squares[3], x.exp().shape

    assert graph_lines(graph_of(fn, torch.ones(4))) == [
        "input [2 3 4 5]",
        "multiply [7 9] <- [3 5] <- [3 5]",
    ]


def summed(x):
    out = torch.zeros(2)
    for i in range(len(x)):
        out[i % 2] += x[i]
    return out


def test_chains_of_additions_become_sums():
    program = program_of(summed, torch.ones(6))
    assert stage_lines(program) == ["input (1, 6)", "sum (2,)"]
    assert program.stages[1].nodes[0].operands[0].tolist() == [[2, 4, 6], [3, 5, 7]]
    assert shown(program.outputs) == "8 9"


def test_sums_of_different_lengths_keep_their_counts():
    (node,) = program_of(summed, torch.ones(5)).stages[1].nodes
    assert (shown(node.operands), node.counts.tolist()) == ("3 5 2 4 6", [2, 3])


def recurrence(x):
    y = x.clone()
    for t in range(1, len(x)):
        y[t] = (y[t - 1] * x[t]).tanh()
    return y


@pytest.mark.parametrize("length", [20, 200])
def test_a_recurrence_is_one_scan_at_any_length(length):
    assert stage_lines(program_of(recurrence, torch.ones(length)))[1:] == [
        f"scan: multiply ({length - 1}, 1), tanh ({length - 1}, 1)"
    ]


def test_a_short_recurrence_is_unrolled():
    assert (
        stage_lines(program_of(recurrence, torch.ones(3)))[1:] == ["multiply (1,)", "tanh (1,)"] * 2
    )


def test_a_grid_is_scanned_by_its_diagonals():
    def paths(x):
        y = x.clone()
        for i in range(1, 11):
            for j in range(1, 11):
                y[i, j] = y[i - 1, j] * y[i, j - 1]
        return y

    assert stage_lines(program_of(paths, torch.ones(11, 11)))[1:] == ["scan: multiply (19, 10)"]


def test_a_padded_program_has_room_for_more():
    program = program_of(lambda x: torch.stack([y.exp() for y in x]), torch.ones(4), padded=True)
    assert stage_lines(program)[1:] == ["exp (8,)"]
    assert shown(program.stages[1].nodes[0].operands) == "2 3 4 5 1 1 1 1"


def guarded_root(x):
    y = x[0]
    if y > 0:
        y = y.sqrt()
    return y.log()


@pytest.mark.parametrize(("fn", "names"), [(guarded_root, {"sqrt"}), (lambda x: x.sqrt(), set())])
def test_only_steep_ops_that_backward_may_skip_are_spared(fn, names):
    flow = graph_of(fn, torch.ones(2, requires_grad=True))
    assert set(map(name_of, partly_reached(flow, [torch.float32], [0]))) == names
