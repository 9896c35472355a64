"""What each kind of operation leaves in the log. The input's ids are 2 to 5, and 0 is zero."""

import pytest
import torch

from passes import log_lines, results_of, shown, trace_of

pytestmark = pytest.mark.usefixtures("no_xla")


def overwritten(x):
    y = x.clone()
    y[0][1:] = x[1, 0]
    return y


@pytest.mark.parametrize(
    ("fn", "ids"),
    [
        (lambda x: x.T, "2 4 3 5"),
        (lambda x: x[1], "4 5"),
        (lambda x: x[:, [1, 1]], "3 3 5 5"),
        (lambda x: torch.cat([x[1], x[0]]), "4 5 2 3"),
        (lambda x: torch.nn.functional.pad(x[0], (1, 0)), "0 2 3"),
        (lambda x: x[0].detach(), "2* 3*"),
        (overwritten, "2 4 4 5"),
    ],
)
def test_moving_data_only_moves_ids(fn, ids):
    traced = trace_of(fn, torch.ones(2, 2, requires_grad=True))
    assert log_lines(traced) == ["input [2 3 4 5]"]
    assert shown(results_of(traced)) == ids


@pytest.mark.parametrize(
    ("fn", "events"),
    [
        (lambda x: x[0] * x[1, 1], ["multiply [6 7] <- [2 3] <- [5 5]"]),
        (lambda x: x.sum(0), ["sum [6 7] <- [2 4 3 5]"]),
        (lambda x: x @ x[0], ["matmul [6 7] <- [2 3 4 5] <- [2 3]"]),
        (lambda x: x[0] - x[1], ["negative [6 7] <- [4 5]", "add [8 9] <- [2 3] <- [6 7]"]),
        (lambda x: x[0] + 3, ["constant [6]", "add [7 8] <- [2 3] <- [6 6]"]),
    ],
)
def test_arithmetic_makes_an_event(fn, events):
    assert log_lines(trace_of(fn, torch.ones(2, 2)))[1:] == events
