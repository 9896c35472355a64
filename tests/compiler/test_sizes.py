"""One program for a loop whose sizes change from call to call."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import loopgrad as lg
from checks import DEVICE, assert_like_loop, doubles, strict

LENGTHS = 21, 34, 27, 14, 32, 33, 45, 28, 70
BATCHES = 5, 9, 3, 17, 2, 8, 4, 11, 6


def rows(length, batch=3):
    return doubles((length, batch, 4), (4, 4))


def is_sized(plan):
    return plan.covers is not None


def run_all(loop, draws, served):
    """Check each call. Gives the plan of each that ran compiled, from the third on."""
    op, plans = strict(loop), []
    for args in draws:
        served.clear()
        assert_like_loop(loop, *args, op=op)
        plans += served[-1:] or [None]
    return plans[2:]


def recurrence(xs, w):
    h, states = torch.zeros_like(xs[0]), []
    for x in xs:
        h = torch.tanh(h @ w + x)
        states.append(h)
    return torch.stack(states), h.clone()


def backwards(xs, w):
    out, running = torch.zeros_like(xs), 0
    for t in reversed(range(len(xs))):
        following = xs[t + 1] if t + 1 < len(xs) else 0.0
        running = xs[t] + following * w[0] + 0.5 * running
        out[t] = running
    return out


def by_length(xs, w):
    steps, h = xs.shape[0], xs[0]
    for t in range(1, steps):
        h = h + (1 / steps) * torch.sin(h @ w) + xs[t] * (t / steps) + xs[steps - t] / steps
    return h, steps


def discounted(xs, w):
    h = xs[0] * 0
    for t in range(xs.size(0)):
        h = torch.sin(h * w[1]) + 0.97**t * xs[t] / math.sqrt(len(xs))
    return h


def attending(xs, w):
    h, scores = xs[0], []
    for t in range(1, len(xs)):
        h = torch.logsumexp(h[:, :, None] + w + xs[t, :, None], 1).softmax(-1)
        scores.append(F.layer_norm(h, (4,))[torch.arange(xs.shape[1]), h.argmax(1)])
    return torch.stack(scores, 1)


@pytest.mark.parametrize("loop", [recurrence, backwards, by_length, discounted, attending])
def test_one_recorded_program_takes_any_length(loop, served, recorded_only):
    plans = run_all(loop, map(rows, LENGTHS), served)
    assert len({*plans}) == 1 and is_sized(plans[0])


@pytest.mark.parametrize("loop", [recurrence, backwards, attending])
def test_one_recorded_program_takes_any_length_and_batch(loop, served, recorded_only):
    plans = run_all(loop, map(rows, LENGTHS, BATCHES), served)
    assert len({*plans}) == 1 and is_sized(plans[0])


def test_a_batch_alone_may_change(served, recorded_only):
    plans = run_all(recurrence, (rows(9, n) for n in BATCHES), served)
    assert len({*plans}) == 1 and is_sized(plans[0])


def windows(x, kernels):
    padded, out, (h, w) = F.pad(x, (1, 1, 1, 1)), torch.zeros_like(x), x.shape[1:]
    for i in range(h):
        for j in range(w):
            out[:, i, j] = (kernels[i * w + j] * padded[:, i : i + 3, j : j + 3]).sum((1, 2))
    return out


def blur(x, kernels):
    out = x.new_zeros(len(x), x.shape[1] - 2, x.shape[2] - 2)
    for i in range(out.shape[1]):
        for j in range(out.shape[2]):
            out[:, i, j] = x[:, i : i + 3, j : j + 3].mean((1, 2)) * kernels[-1 - j, 0, 0]
    return out / kernels.shape[0]


def clipped(x, kernels):
    out = torch.zeros(x.shape[1:], dtype=x.dtype, device=x.device)
    for i in range(x.shape[1]):
        for j in range(x.shape[2]):
            out[i, j] = (
                x[0, max(0, i - 1) : i + 2, j : j + 3].exp().log1p().sum() / kernels[i].norm()
            )
    return out[1:].clone()


@pytest.mark.parametrize("loop", [windows, blur, clipped])
def test_a_vectorised_program_takes_any_image_up_to_its_capacity(loop, served, vectorised_only):
    sizes = (5, 7), (6, 4), (7, 6), (4, 8), (8, 5), (9, 9)
    plans = run_all(loop, (doubles((2, h, w), (h * w, 3, 3)) for h, w in sizes), served)
    assert len({*plans}) == 1 and is_sized(plans[0])


@pytest.mark.parametrize("loop", [backwards, by_length, discounted])
def test_a_vectorised_scan_compiles_again_only_for_a_larger_capacity(loop, served, vectorised_only):
    plans = run_all(loop, map(rows, (*LENGTHS, 30)), served)
    assert len({*plans}) == 2 and all(map(is_sized, plans))
    assert plans[-1] is plans[0], "a long call has slowed the later ones"


def every_seventh(xs, w):
    h = xs[0]
    for x in xs:
        h = torch.tanh(h @ w + x) if len(xs) % 7 else h * 0.5 + x
    return h


def by_threshold(xs, w):
    h = xs[0]
    for x in xs:
        h = torch.tanh(h @ w + x) * (2 if xs.shape[0] == 33 else 1)
    return h


def resets_late(xs, w):
    h = xs[0]
    for t, x in enumerate(xs):
        h = torch.tanh(h @ w + x) if t != 60 else x
    return h.sum() + h


def counts(xs, w):
    h, seen = xs[0], 0
    for x in xs:
        h, seen = torch.tanh(h @ w + x), seen + 1
    return h * (seen == 32)


def looks_up(xs, w, table=(*[1.0] * 28, 3.0, *[1.0] * 99)):
    h = xs[0]
    for x in xs:
        h = torch.tanh(h @ w + x) * table[len(xs)]
    return h


def halves(xs, w):
    h = xs[0]
    for t in range(len(xs)):
        h = torch.tanh(h @ w + xs[t // 2] + xs[len(xs) // 33]) / math.sqrt(len(xs))
    return h


def keeps_the_start(xs, w):
    h = xs[0]
    for x in xs[:40]:
        h = torch.tanh(h @ w + x)
    return h


def counts_a_list(xs, w):
    states = [xs[0]]
    for x in xs:
        states.append(torch.tanh(states[-1] @ w + x))
    return torch.stack(states) * (len(states) == 29)


@pytest.mark.parametrize(
    "loop",
    [
        every_seventh,
        by_threshold,
        resets_late,
        counts,
        looks_up,
        halves,
        keeps_the_start,
        counts_a_list,
    ],
)
def test_python_may_do_anything_with_a_length(loop, way):
    op = strict(loop)
    for length in (20, 23, 25, 28, 32, 33, 70):
        assert_like_loop(loop, *rows(length), op=op)


@pytest.mark.parametrize(
    "mix",
    [
        lambda h: h - h.mean(0),
        lambda h: h.softmax(0),
        lambda h: h.roll(1, 0),
        lambda h: h + h[0],
        lambda h: h @ h.T @ h / 9,
        lambda h: h.T.reshape(-1, 4),
        lambda h: h[torch.arange(len(h), device=h.device).flip(0)],
        lambda h: F.batch_norm(h, None, None, training=True),
    ],
)
def test_a_batch_whose_items_meet_is_not_padded(mix, served, recorded_only):
    def loop(xs, w):
        h = xs[0]
        for x in xs:
            h = torch.tanh(mix(h) @ w + x)
        return h

    assert not any(map(is_sized, run_all(loop, (rows(8, n) for n in (5, 9, 11, 3)), served)))


def test_dropout_draws_the_numbers_of_the_plain_loop(served):
    def loop(xs, w):
        h = xs[0]
        for x in xs:
            h = torch.tanh(F.dropout(h, 0.3) @ w + x)
        return h

    op = strict(loop)
    for length, batch in zip(LENGTHS, BATCHES, strict=True):
        args, seen = rows(length, batch), []
        for fn in (op, loop):
            torch.manual_seed(length)
            seen.append((y := fn(*args), torch.autograd.grad(y.sum(), args), torch.rand(3)))
        torch.testing.assert_close(*seen)
    assert is_sized(served[-1])


def integrate(x, w, steps, dt):
    time = 0.0
    for _ in range(steps):
        x, time = x + dt * torch.sin(x @ w + time), time + dt
    return x


def test_arguments_that_are_numbers_may_change(served, way):
    draws = ((*doubles((3, 4), (4, 4)), n, 1 / n) for n in LENGTHS[:7])
    assert all(map(is_sized, run_all(integrate, draws, served)))


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, push):
        ctx.save_for_backward(x)
        ctx.push = push
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, g):
        return g / (1 + ctx.saved_tensors[0].abs()) + ctx.push, None


@pytest.mark.parametrize("push", [0.0, 0.25])
def test_padding_gets_nothing_from_a_custom_backward(push, served):
    def loop(xs, w):
        h, spikes = xs[0], []
        for x in xs:
            h = 0.5 * h + x @ w
            spikes.append(Spike.apply(h, push))
        return torch.stack(spikes)

    plans = run_all(loop, map(rows, LENGTHS[:5], BATCHES), served)
    assert is_sized(plans[-1]) == (not push)


def test_a_gradient_that_is_not_finite_and_a_second_derivative_are_torchs(served, recorded_only):
    def loop(xs):
        h = xs[0]
        for t in reversed(range(len(xs))):
            h = 0.5 * h + xs[t].abs().sqrt()
        return h

    op = strict(loop)
    for length in LENGTHS[:5]:
        (xs,) = doubles((length, 3))
        xs.data[-1, 0] = 0 if length < 21 else 1
        found = [
            torch.autograd.grad(fn(xs).square().sum(), xs, create_graph=True)[0]
            for fn in (op, loop)
        ]
        torch.testing.assert_close(*found, equal_nan=True)
        torch.testing.assert_close(
            *(torch.autograd.grad(g.sum(), xs) for g in found), equal_nan=True
        )
    assert is_sized(served[-1])


def test_strided_inputs_and_a_layers_own_state(served):
    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = nn.GRUCell(4, 64, dtype=torch.float64, device=DEVICE)

        def forward(self, xs):
            self.state, states = None, []
            for t in range(xs.shape[1]):
                self.state = self.cell(xs[:, t], self.state)
                states.append(self.state)
            return torch.stack(states, 1)

    plain = Cell()
    model = strict(copy.deepcopy(plain))
    for length in LENGTHS[:6]:
        (xs,) = doubles((length, 3, 9))
        assert_like_loop(
            lambda x: plain(x[..., 1:5].transpose(0, 1)),
            xs,
            op=lambda x: model(x[..., 1:5].transpose(0, 1)),
        )
        torch.testing.assert_close(model.state, plain.state)
    assert is_sized(served[-1])


def test_a_checkpoint_finds_the_same_program_in_backward(served, recorded_only):
    op = lg.compile(lambda xs, w: checkpoint(recurrence, xs, w, use_reentrant=False))
    batches = [rows(length) for length in LENGTHS[:5]]
    with lg.mode("auto"):
        losses = [op(*args)[0].sum() for args in batches]
    for loss, args in zip(losses, batches, strict=True):
        want = torch.autograd.grad(recurrence(*args)[0].sum(), args)
        torch.testing.assert_close(torch.autograd.grad(loss, args), want)


@pytest.fixture(scope="module")
def warm():
    op = strict(attending)
    for length, batch in zip(LENGTHS[:3], BATCHES, strict=False):
        op(*rows(length, batch))
    return op


@given(length=st.integers(2, 150), batch=st.integers(1, 30))
def test_any_sizes_are_right(warm, length, batch):
    assert_like_loop(attending, *rows(length, batch), op=warm)
