"""Python runs all but the loops, and finds those wherever the call leads."""

import collections
import copy
import cProfile
import functools
import sys
import threading
import traceback
import warnings

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import checks
import loopgrad as lg
from checks import assert_like_loop, assert_same, randn, strict
from loopgrad.compiler.choice import forecast, judge
from loopgrad.compiler.choice.trial import Trial


def smooth(xs, rate=0.5):
    h, out = torch.zeros_like(xs[0]), []
    for x in xs:
        h = torch.tanh(rate * h + x)
        out.append(h)
    return torch.stack(out)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(3, 3, device=checks.DEVICE)

    def forward(self, xs):
        h, out = xs[0], []
        for x in self.mix(xs):
            h = torch.tanh(h * x + 1)
            out.append(h)
        return self.mix(torch.stack(out))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, xs):
        for block in self.blocks:
            xs = block(xs)
        return xs


def test_what_stands_around_a_loop_happens_once_in_each_call(served, capsys):
    lock, seen, slopes = threading.Lock(), collections.deque(), []

    def chatty(xs):
        with lock:
            seen.append(np.random.rand())
        print("step")
        (xs := xs * 2).register_hook(slopes.append)
        return smooth(xs)

    op = strict(chatty)
    for _ in range(3):
        assert_same(op, lambda xs: smooth(xs * 2), randn(20, 3))
    assert len(served) == len(seen) == len(slopes) == capsys.readouterr().out.count("step") == 3


def test_the_loops_of_sublayers_are_compiled_and_their_linear_layers_are_not(served):
    plain = Net()
    model = strict(copy.deepcopy(plain))
    assert_same(model, plain, randn(20, 3))
    assert len(served) == 2 and "loopgrad" not in model(randn(20, 3)).grad_fn.name()
    assert type(model.blocks[0]) is Block and not any(vars(b).get("forward") for b in model.blocks)


def test_a_sublayers_hooks_fire_once(served):
    model, seen = strict(Net()), []
    model.blocks[0].register_forward_hook(lambda _, __, y: seen.append(1) or 0 * y)
    assert_close(model(randn(20, 3)), model.blocks[1](torch.zeros_like(randn(20, 3))))
    assert (len(seen), len(served)) == (1, 2)


class Holder:
    def method(self, xs):
        return smooth(xs)

    def __call__(self, xs):
        return smooth(xs)


def passing(fn):
    return functools.wraps(fn)(lambda *args: fn(*args))


@pytest.mark.parametrize(
    "callee",
    [
        Holder().method,
        Holder(),
        functools.partial(smooth, rate=0.5),
        passing(smooth),
        torch.enable_grad()(smooth),
        torch.autocast("cpu", enabled=False)(smooth),
        lambda xs: checkpoint(smooth, xs, use_reentrant=False),
        lambda xs: checkpoint_sequential([smooth, torch.clone], 2, xs, use_reentrant=False),
    ],
)
def test_a_loop_is_found_behind(callee, served):
    assert_same(strict(lambda xs: callee(xs)), smooth, randn(20, 3))
    assert served


def test_a_loop_is_found_behind_a_function_whose_code_was_renamed(served):
    def wrapper(xs):
        return smooth(xs)

    wrapper.__code__ = wrapper.__code__.replace(co_name="other", co_qualname="other")
    assert_same(strict(lambda xs: wrapper(xs)), smooth, randn(20, 3))
    assert served


def states(xs):
    h, out = xs[0], []
    for x in xs:
        h = torch.tanh(h + x)
        out.append(h)
    return out, 0


def test_a_helpers_list_of_states_is_compiled_with_the_stack_of_it(served):
    def stacked(xs):
        print("start")
        hs, _ = states(xs)
        return torch.stack(hs)

    assert_like_loop(stacked, randn(20, 3))
    assert len(served) == 1


def test_the_loops_inside_a_refused_one_are_compiled_without_a_warning(served, monkeypatch):
    def epochs(xs):
        for i in range(3):
            print(i)
            xs = smooth(xs)
        return xs

    monkeypatch.setattr(Trial, "plain_seconds", lambda *_, **__: 100)  # There the clock decides.
    with warnings.catch_warnings(action="error"):
        assert_like_loop(epochs, randn(20, 3), op=lg.compile(epochs))
    assert served


@pytest.mark.parametrize("op", [lg.from_jax(jnp.sin), lambda x: lg.space_to_depth(x, 2)])
def test_our_own_ops_work_inside_a_loop(op, way):
    def each(xs):
        return torch.stack([op(x * 2) for x in xs])

    assert_like_loop(each, randn(8, 1, 2, 4, 4))


def test_a_variable_that_no_iteration_sets_stays_unset():
    def last(xs, count):
        for i in range(count):
            y = xs[i] * 2
        print("done")
        return y

    assert_like_loop(last, randn(8, 3), 8)
    with pytest.raises(UnboundLocalError):
        strict(last)(randn(8, 3), 0)


def test_a_traceback_shows_the_users_own_line():
    def failing(xs):
        ys = smooth(xs)
        raise ValueError(len(ys))

    with pytest.raises(ValueError, match="8") as raised:
        strict(failing)(randn(8, 3))
    last = traceback.extract_tb(raised.tb)[-1]
    assert (last.name, last.line) == ("failing", "raise ValueError(len(ys))")


def test_a_handler_sees_the_variables_that_the_loop_had_set():
    def gather(xs, places):
        total, done = xs[0] * 0, 0
        try:
            for place in places:
                total, done = total + xs[place], done + 1
        except IndexError:
            total = total * done
        return total

    op = lg.compile(gather)
    for places in ([0, 1, 2, 3, 4, 5], [0, 1, 2, 99, 4, 5]):
        assert_like_loop(gather, randn(8, 3), torch.tensor(places), op=op)


def test_a_view_that_a_loop_has_picked_can_be_written_through():
    def mark(xs):
        ys = xs.clone()
        print("start")
        best = ys[0]
        for i in range(len(ys)):
            if ys[i, 0] > best[0]:
                best = ys[i]
        print("found")
        best[1] = 7
        return ys

    with warnings.catch_warnings(action="ignore"):
        for _ in range(2):
            assert_like_loop(mark, randn(8, 3), op=lg.compile(mark))


def test_a_detour_is_one_unit_and_the_layers_around_it_are_not(served):
    def flipped(x):
        return torch.from_numpy(x.detach().cpu().numpy()[::-1].copy()).to(x.device)

    layer = nn.Linear(3, 3, device=checks.DEVICE)
    op = strict(lambda x: layer(flipped(layer(x))), through_numpy=True)
    assert_same(op, lambda x: layer(layer(x).flip(0)), randn(8, 3))
    assert len(served) == 1 and len(served[0].touched) == 1


def test_a_detour_that_through_numpy_cannot_reach_is_refused():
    class Box:
        def __init__(self, x):
            self.x = x

        value = property(lambda self: self.x.detach().cpu().numpy().sum())

    with pytest.raises(lg.CompileError, match=r"(?s)would cut the gradient.*value = property"):
        lg.compile(lambda box: box.x * box.value, through_numpy=True)(Box(randn(3)))


def test_in_auto_only_the_calls_that_lead_to_a_loop_are_still_followed(monkeypatch, served):
    def own_code():
        return sys._getframe().f_code, len([])

    def helper():
        return own_code()[0], sys._getframe().f_code

    def run(xs):
        codes.append(helper()[1])
        return smooth(xs)

    monkeypatch.setattr(Trial, "plain_seconds", lambda *_, **__: 100)
    codes, op = [], lg.compile(run)
    with lg.mode("auto"):
        for _ in range(4):
            assert_same(op, smooth, randn(20, 3))
    assert [code is helper.__code__ for code in codes] == [False, False, True, True]
    assert len(served) == 3


@pytest.mark.parametrize("is_short", [False, True])
def test_in_auto_a_waiting_loop_is_followed_unless_it_is_short(monkeypatch, is_short):
    def helper(xs):
        is_followed.append(sys._getframe().f_code is not helper.__code__)
        return smooth(xs)

    monkeypatch.setattr(judge, "BRIDGE_SECONDS", 100 if is_short else 0)
    monkeypatch.setattr(forecast, "compile_seconds", lambda _: 1000)
    is_followed, op = [], lg.compile(lambda xs: helper(xs))
    with lg.mode("auto"), torch.no_grad():
        for _ in range(4):
            assert_close(op(xs := randn(20, 3)), smooth(xs))
    assert is_followed == [True, True, not is_short, not is_short]


def test_a_checkpointed_loop_is_found_on_every_call_in_auto(served):
    op = lg.compile(lambda xs: checkpoint(smooth, xs, use_reentrant=False))
    with lg.mode("auto"):
        for _ in range(5):
            served.clear()
            op(randn(600, 3)).sum().backward()
    assert served


def afterwards():
    return torch.ones(3).sum()


def drawing(xs):
    return torch.stack([torch.dropout(x, 0.5, True) for x in xs])


def test_a_first_call_leaves_torchs_profiler_on(served):
    with torch.profiler.profile(with_stack=True) as profile:
        strict(drawing)(randn(20, 3))
        afterwards()
    assert served and any("afterwards" in x.name for x in profile.events())


def test_a_first_call_leaves_cprofile_on(served):
    with cProfile.Profile() as profile:
        strict(drawing)(randn(20, 3))
        afterwards()
    assert served and any(x.code is afterwards.__code__ for x in profile.getstats())
