"""A compiled call keeps the rules of torch's autograd."""

import functools

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import checks
import loopgrad as lg
from checks import randn, strict


def states(xs, w):
    h, out = torch.zeros_like(xs[0]), []
    for x in xs:
        h = torch.tanh(h * w + x)
        out.append(h)
    return out


def stacked(xs, w):
    return torch.stack(states(xs, w))


def assert_same_outcome(use, fn):
    """`use` gets the function, compiled and then plain, with the same random numbers."""
    outcomes = []
    for each in strict(fn), fn:
        torch.manual_seed(0)
        outcomes.append(use(each))
    assert_close(*outcomes, rtol=1e-4, atol=1e-4)


def test_an_input_may_be_refilled_behind_torchs_back(way):
    def use(fn):
        memory, w, loss = np.zeros((12, 3), np.float32), randn(3), 0
        for _ in range(3):
            memory[:] = torch.randn(12, 3).numpy()
            loss = loss + fn(torch.from_numpy(memory).to(checks.DEVICE), w).sum()
        return torch.autograd.grad(loss, w)

    assert_same_outcome(use, stacked)


def test_the_result_may_be_added_to_the_input(way):
    def use(fn):
        source, w = randn(12, 3), randn(3)
        x = 2 * source
        x += fn(x, w)
        return torch.autograd.grad(x.square().sum(), (source, w))

    assert_same_outcome(use, stacked)


@pytest.mark.parametrize("change", [torch.relu_, torch.Tensor.detach_, lambda y: y.unsqueeze_(0)])
def test_a_result_may_be_changed_in_place(change, way):
    def both(xs, w):
        out = states(xs, w)
        return torch.stack(out), 2 * out[-1]

    def use(fn):
        xs, w = randn(12, 3), randn(3)
        first, last = fn(xs, w)
        return torch.autograd.grad(change(first).sum() + last.sum(), (xs, w))

    assert_same_outcome(use, both)


def test_results_that_overlap_see_each_others_changes(way):
    def halves(xs, w):
        out = stacked(xs, w)
        return out[:8], out[4:]

    def use(fn):
        xs, w = randn(12, 3), randn(3)
        first, second = fn(xs, w)
        first *= 3
        return second, torch.autograd.grad(second.sum(), (xs, w))

    assert_same_outcome(use, halves)


def test_a_result_may_grow(way):
    def use(fn):
        return fn(randn(12, 3).detach(), randn(3).detach()).resize_(20, 3)[:12]

    assert_same_outcome(use, stacked)


def test_each_loss_has_its_own_backward(way):
    def losses(xs, v, w):
        a = b = torch.zeros_like(xs[0])
        for x in xs:
            a, b = torch.tanh(a * v + x), torch.tanh(b * w + x)
        return (a * b.detach()).sum(), b.square().sum()

    def use(fn):
        v, w = randn(3), randn(3)
        first, second = fn(randn(12, 3).detach(), v.exp(), w.exp())
        second.backward()
        assert v.grad is None
        first.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            second.backward()
        return v.grad, w.grad

    assert_same_outcome(use, losses)


@pytest.mark.parametrize("way", ["vectoriser"], indirect=True)
def test_an_input_that_no_iteration_uses_gets_none(way):
    def mixture(x, gate, first, second):
        out = torch.zeros_like(gate)
        for i in range(len(x)):
            if gate[i] > 0:
                out[i] = x[i] @ first
            else:
                out[i] = x[i] @ second
        return out

    def use(fn):
        x, gate, experts = randn(20, 3).detach(), randn(20).detach(), (randn(3), randn(3))
        return [
            torch.autograd.grad(scale * fn(x, each, *experts).sum(), experts, allow_unused=True)
            for each in (gate, gate.abs(), -gate.abs())
            for scale in (1, 0)  # A gradient that happens to be zero is still one.
        ]

    assert_same_outcome(use, mixture)


@pytest.mark.parametrize("fixture", ["vectorised_only", "replays"])
def test_a_result_gets_the_gradient_of_what_is_made_from_it(fixture, request):
    def with_loss(xs, w):
        out = stacked(xs, w)
        return out, out.square().mean()

    def use(fn):
        out, loss = fn(randn(12, 3), randn(3))
        return torch.autograd.grad(loss, out)

    request.getfixturevalue(fixture)
    assert_same_outcome(use, with_loss)


def test_a_list_of_states_is_refused_and_its_cure_is_not():
    def clones(xs, w):
        return [h.clone() for h in states(xs, w)]

    xs, w = randn(40, 3), randn(3)
    with pytest.raises(lg.CompileError, match=r"(?s)would miss the gradient.*return a clone"):
        strict(states)(xs, w)
    checks.assert_like_loop(clones, xs, w)
    with torch.no_grad():
        assert_close(strict(states)(xs, w), states(xs, w))


@pytest.mark.usefixtures("replays")
def test_a_custom_backward_reads_its_settings_when_it_runs():
    settings = {"slope": 1.0}

    class Step(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: (x > 0).to(x.dtype))
        backward = staticmethod(lambda ctx, gradient: settings["slope"] * gradient)

    def fired(xs):
        level = xs[0]
        for x in xs:
            level = 0.5 * level + Step.apply(level + x)
        return level

    def use(fn):
        xs, gradients = randn(12, 3), []
        for before, after in (1.0, 1.0), (1.0, 0.25), (0.5, 0.5):
            settings["slope"] = before
            loss = fn(xs).sum()
            settings["slope"] = after
            gradients.append(torch.autograd.grad(loss, xs))
        return gradients

    assert_same_outcome(use, fired)


@pytest.mark.usefixtures("replays")
def test_a_write_through_data_leaves_an_earlier_use_valid():
    def clipped(xs, w):
        w.data.clamp_(-0.3, 0.3)
        return stacked(xs, w)

    def use(fn):
        xs, w = randn(12, 3), randn(3)
        return torch.autograd.grad(fn(xs * w, w).sum(), (xs, w)), w

    assert_same_outcome(use, clipped)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


@pytest.mark.usefixtures("replays")
@pytest.mark.filterwarnings("ignore::loopgrad.CompileWarning")
@pytest.mark.parametrize("apply", [Doubled.apply, functools.partial(Doubled.apply)])
def test_an_apply_that_was_bound_long_ago_keeps_its_backward(apply, monkeypatch):
    def recur(xs):
        return functools.reduce(lambda h, x: apply(h * x).sin(), xs)

    monkeypatch.setattr("loopgrad.compiler.choice.trial.Trial.check", lambda _: True)
    checks.assert_like_loop(recur, randn(8, 3), op=lg.compile(recur))
