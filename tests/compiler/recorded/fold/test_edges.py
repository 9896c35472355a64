"""What is moved into a loop, and which copies around it are spared."""

import pytest
import torch

from checks import doubles, strict
from recording import assert_alike, names, outcome, plan_of


def selective(step, rates, drive):
    decay, state, ys = torch.exp(-step[..., None] * rates), 0 * rates, []
    pushes = step[..., None] * drive[:, :, None]
    for t in range(step.shape[1]):
        state = decay[:, t] * state + pushes[:, t]
        ys.append(state.sum(-1))
    return torch.stack(ys, 1)


def returns_what_is_spread(step, rates, drive):
    decay, state = torch.exp(-step[..., None] * rates), drive[:, :1] * rates
    for t in range(step.shape[1]):
        state = decay[:, t] * state + 1
    return state, decay


def from_the_right(x):
    out = x.clone()
    for column in range(x.shape[-1] - 2, -1, -1):
        out[..., column] = torch.maximum(x[..., column], out[..., column + 1].clone() / 2)
    return out


def down_with_a_number_and_a_draw(x, y):
    h, out = x[0], torch.zeros_like(x)
    for t in reversed(range(len(x))):
        out[t] = h = torch.tanh(h * x[t] + y[len(x) - 1 - t].sum() / (t + 1) + torch.rand_like(h))
    return out


def neurons(currents):
    potential, spikes = torch.zeros_like(currents[0]), []
    for current in currents:
        potential = 0.5 * potential + current
        spikes.append(torch.sigmoid(potential))
        potential = (potential - spikes[-1]).log1p()
    return torch.stack(spikes)


def starts_from_a_number(xs):
    h, out = 0.0, []
    for t in range(len(xs)):
        out.append(h := torch.tanh(0.5 * h + xs[t]))
    return torch.stack(out)


SPREAD = (2, 9, 5), (5, 6), (2, 9, 6)
CASES = {
    selective: SPREAD,
    returns_what_is_spread: SPREAD,
    from_the_right: [(2, 3, 12)],
    down_with_a_number_and_a_draw: [(11, 4), (11, 2)],
    neurons: [(10, 4)],
    starts_from_a_number: [(10, 4)],
}


def planned(fn):
    return plan_of(fn, *doubles(*CASES[fn]))


def largest(plan):
    return max(y.size for call in plan.program.graph.calls for y in call.outs if y)


@pytest.mark.parametrize("fn", CASES)
def test_each_is_the_plain_function(fn, replays):
    op = strict(fn)
    for seed in range(2):
        args = doubles(*CASES[fn])
        assert_alike(outcome(op, args, seed), outcome(fn, args, seed))
    assert replays[-1].program.loops


@pytest.mark.parametrize("fn", [from_the_right, selective])
def test_second_derivatives(fn, replays):
    args = doubles(*CASES[fn])
    firsts = [
        torch.autograd.grad(f(*args).square().sum(), args[0], create_graph=True)
        for f in (strict(fn), fn)
    ]
    assert_alike(*(torch.autograd.grad(g.square().sum(), args) for (g,) in firsts))


def test_a_spread_tensor_is_made_row_by_row_unless_something_else_needs_it(no_xla):
    assert largest(planned(selective)) < 2 * 9 * 5 * 6 == largest(planned(returns_what_is_spread))


def test_a_loop_that_counts_down_runs_backwards_and_only_what_is_left_is_cloned(no_xla):
    plan = planned(from_the_right)
    assert plan.program.loops[0].reverse and "put" not in names(plan.program.graph)
    assert all(
        call.args[2].stride == 1 for call in plan.program.graph.calls if call.op.name == "rows"
    )
    assert all(
        call.outs[0].size == 6 for call in plan.program.graph.calls if call.op.name == "clone"
    )


def test_a_last_iteration_whose_state_is_not_used_is_folded_with_the_others(no_xla):
    assert [loop.length for loop in planned(neurons).program.loops] == [10]


def test_rows_outside_the_loop_come_from_one_split(no_xla):
    assert names(planned(starts_from_a_number).program.graph).count("split") == 1
