"""Whole loops, recorded and run in XLA, beside the plain function over several calls."""

import copy
import dataclasses
import logging
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import checks
from checks import doubles, strict
from loopgrad.bench.loops import MODELS
from recording import assert_alike, outcome

T, B, D = 9, 3, 4
LOOPS, LAYERS = [], []
log = logging.getLogger(__name__)


def loop(fn):
    LOOPS.append(fn)
    return fn


def layer(kind):
    LAYERS.append(kind)
    return kind


@loop
def stacked(x, w):
    h, out = torch.zeros_like(x[0]), []
    for t in range(len(x)):
        h = torch.tanh(h @ w + x[t])
        out.append(h)
    return torch.stack(out, 1), h


@loop
def backwards_with_odd_ends(x, w):
    out, running = torch.empty_like(x), 0
    for t in reversed(range(T)):
        following = x[t + 1] if t + 1 < T else 0.0
        running = x[t] + 0.9 * following * w[0] + 0.5 * running
        out[t] = running if t else -running
    return out


@loop
def two_steps_back(x, w):
    ys = [x[0], x[1]]
    for row in x[2:]:
        ys.append(ys[-1] * w[0] - ys[-2].sin() + row)
    return torch.cat(ys, -1)


@loop
def reads_what_it_wrote(x, w):
    out = x.clone()
    for t in range(1, T):
        out[t, :, 1:] += out[t - 1, :, :-1].tanh() * w[1, 1:]
    return out


@loop
def windows_that_overlap(x, w):
    out = x.new_zeros(T + 2, B, D)
    for t in range(T - 1):
        out[t : t + 3] += x[t : t + 2].sum(0) * w[:3, None]
    return out


@loop
def writes_through_views(x, w):
    out = x.new_ones(B, D, 2 * T)
    for t in range(T):
        out.permute(2, 0, 1)[2 * t].mul_(x[t] @ w)
        out.view(B * D, -1)[:, 2 * t + 1] = x[t].flatten() * t
    return out, out[0].T


@loop
def a_table_in_two_loops(x, w):
    a, b = x.flatten()[:24], x.flatten()[24:30]
    table = {}
    for i in range(len(b)):
        for j in range(len(a)):
            near = [table.get(key, w[0]) for key in ((i - 1, j), (i, j - 1), (i - 1, j - 1))]
            table[i, j] = (a[j] - b[i]) ** 2 * 0.1 - torch.stack(near).neg().logsumexp(0)
    return table[len(b) - 1, len(a) - 1]


@loop
def numbers_that_change(x, w):
    y = x[0]
    for t in range(1, T):
        y = (y.abs() + 1) ** (1 / t) * math.cos(t) + torch.full_like(y, t / 7) + w[t % D]
        y = y.clamp(min=-t / 4).masked_fill(x[t] > 1, 0.1 * t)
    return y


@loop
def masked_assignment(x, w):
    best = x[0].clone()
    for t in range(1, T):
        closer = x[t] < best
        best[closer] = (x[t] * w[0])[closer].exp() - 2
        best[best < -1.9] = 0
        best[x[t] > 1] += 1
    return best


@loop
def indices_from_data(x, w):
    rows, place, total = torch.arange(B, device=x.device), x[0].argmax(-1), x.new_zeros(B, D)
    for t in range(T):
        total[rows, place] += x[t][rows, place]
        total = total + w[place[0]] + x[t].gather(1, place[:, None]) + w[place]
        place = (total + x[t]).argmin(-1)
    return total, place


@loop
def detached_and_unrecorded(x, w):
    h = x[0] * 1
    for t in range(T):
        with torch.no_grad():
            scale = h.abs().amax() + 1
            h[0].clamp_(-0.5, 0.5)
        h = (h @ w) / scale + x[t] * h.detach()
    return h


@loop
def solvers(x, w):
    total, spread = 0, torch.eye(D, dtype=x.dtype, device=x.device)
    for t in range(T):
        spread = 0.5 * spread + x[t].T @ x[t] + w @ w.T
        root = torch.linalg.cholesky(spread)
        total = total + torch.linalg.solve(spread, x[t].T).sum() + spread.logdet()
        total = total + torch.cholesky_solve(w, root).trace() + root.inverse().sum()
    return total


@loop
def spectra(x, w):
    y = x[0]
    for t in range(T):
        spectrum = torch.fft.rfft(y + x[t]) * torch.complex(w[0, :3], w[1, :3])
        y = torch.fft.irfft(spectrum / (1 + spectrum.abs()), D)
    return y, spectrum


@loop
def draws(x, w):
    y = x[0]
    for t in range(T):
        y = F.dropout(y @ w, 0.3).tanh() + torch.randn_like(y) * x[t]
        y = y + torch.native_dropout(x[t], 0.5, True)[0] + torch.normal(y, y.abs() + 1)
        picks = torch.multinomial(y.softmax(-1), 1)
        y = y * torch.bernoulli(y.sigmoid()) + picks + torch.rand(D, device=y.device)
    return y


class Surrogate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope, level):
        ctx.save_for_backward(x, slope)
        return (x > level).to(x.dtype), x.argmax(-1)

    @staticmethod
    def backward(ctx, grad, _):
        x, slope = ctx.saved_tensors
        grad = grad.clone()
        grad[x.abs() > 1] = 0
        return grad * slope, grad * x, None


@loop
def a_function_of_its_own(x, w):
    v, spikes = 0, []
    for t in range(T):
        v = 0.8 * v + x[t]
        fired, top = Surrogate.apply(v, w[0], 0.5)
        v = v - fired + top[:, None]
        spikes.append(fired)
    return torch.stack(spikes), Surrogate.apply(v, w[1], 0)[0]


@loop
def distributions(x, w):
    z, total = x[0], 0
    for t in range(T):
        pick = torch.distributions.OneHotCategoricalStraightThrough(logits=z @ w + x[t])
        noise = torch.distributions.Normal(z, z.abs() + 0.1)
        z = pick.rsample() + 0.1 * noise.rsample()
        total = total + pick.entropy() + noise.log_prob(x[t]).sum(-1)
        total = total + Surrogate.apply(z, torch.tensor([1.0, 2, 3, 4]).to(z), 0)[0].sum()
    return z, total


@loop
def attention_windows_and_sizes(x, w):
    y = x[0]
    for t in range(T):
        heads = y[None, None]
        y = F.scaled_dot_product_attention(heads, heads, x[t][None, None], is_causal=True)[0, 0]
        y = y + F.scaled_dot_product_attention(y, x[t], y.clamp_max(0.3), x[t] @ y.T)
        y = y + F.interpolate(x[t].unfold(1, 2, 2)[None], scale_factor=(1, 2))[0, :, 0] * w[0]
        y = y + F.interpolate(y[None], scale_factor=2)[0, :, 1:5].sin()
        y = y + F.interpolate(y[None, None, None], scale_factor=2)[0, 0, 1, :B, :D].cos()
        y.diagonal().mul_(0.5)
    return y


@dataclasses.dataclass
class Pair:
    mean: torch.Tensor
    count: int


@loop
def any_python(x, w):
    from functools import reduce

    assert isinstance(x, torch.Tensor) and x.isfinite().all(), "not finite"
    log.debug("a step of %s", x.shape)
    step = torch.enable_grad()(
        lambda s, row: Pair(s.mean + (row @ w - s.mean) / s.count, s.count + 1)
    )
    last = reduce(step, x, Pair(torch.zeros_like(x[0]), 1))
    return {"mean": last.mean, "count": last.count}


@loop
def one_loop_after_another(x, w):
    rows = x.unbind()
    for weight in (w, w.T):
        h, out = rows[0], []
        for row in rows:
            out.append(h := (row + h @ weight).sin())
        rows = out[::-1]
    return torch.stack(rows)


@pytest.mark.parametrize(
    "fn", [*LOOPS[:3], *[pytest.param(x, marks=pytest.mark.slow) for x in LOOPS[3:]]]
)
def test_values_gradients_strides_and_draws(fn, replays):
    op = strict(fn)
    for seed in range(3):
        args = doubles((T, B, D), (D, D))
        if (
            seed == 1 and fn is not solvers
        ):  # zeros and ties, which the first call's check has not seen
            args = [x.detach().round().requires_grad_() for x in args]
        assert_alike(outcome(op, args, seed), outcome(fn, args, seed), 1e-8)
    assert len(replays) == 3 and len(set(replays)) == 1


@layer
class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.norm = nn.LSTMCell(D, D), nn.BatchNorm1d(D)
        self.conv, self.last = nn.Conv1d(1, 1, 3, padding=1), nn.LayerNorm(D)

    def forward(self, x):
        state, out = None, []
        for row in x:
            state = self.cell(self.norm(row), state)
            out.append(self.last(F.relu(self.conv(state[0][:, None]), inplace=True)[:, 0] + row))
        return torch.stack(out)


@layer
class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(D, D)
        self.register_buffer("trace", torch.zeros(B, D))
        self.potential = torch.zeros(B, D, dtype=torch.float64, device=checks.DEVICE)

    def forward(self, x):
        for row in x:
            self.potential = self.cell(row + self.trace, self.potential.detach())
            self.trace.mul_(0.5).add_(self.potential.detach())
        out, self.potential = self.potential, self.potential.detach()
        return out


@pytest.mark.slow
@pytest.mark.parametrize("kind", LAYERS)
def test_layers_with_state(kind, replays):
    plain = kind().to(checks.DEVICE, torch.float64)
    twin = strict(copy.deepcopy(plain))
    for seed in range(3):
        args = doubles((T, B, D))
        assert_alike(outcome(twin, args, seed, twin), outcome(plain, args, seed, plain), 1e-8)
        with torch.no_grad():
            for p in (*plain.parameters(), *twin.parameters()):
                p.mul_(1.1)
    assert len(replays) == 3 and len(set(replays)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_the_benchmarks_models(name, replays):
    fn, inputs = MODELS[name]
    op = strict(fn)
    for _ in range(2):
        args = [x.to(checks.DEVICE).clone() if torch.is_tensor(x) else x for x in inputs(1)]
        for x in args:
            if torch.is_tensor(x) and x.is_floating_point():
                x.requires_grad_()
        assert_alike(outcome(op, args), outcome(fn, args), 2e-3)
    assert len(replays) == 2


def into_argument(x, w, out):
    for t in range(1, T):
        out[t] = (x[t] @ w).detach() + out[t - 1]
    return out[2:], x * out


def test_a_write_to_an_argument(replays):
    op = strict(into_argument)
    for _ in range(2):
        args = [*doubles((T, B, D), (D, D)), doubles((T, B, D))[0].detach()]
        assert_alike(outcome(op, args), outcome(into_argument, args))
    assert op(*args)[0].data_ptr() == args[2][2].data_ptr() and len(replays) == 3


def test_a_whole_lstm_layer_on_each_step(replays):
    def fn(x, lstm):
        state, out = None, []
        for row in x:
            y, state = lstm(torch.stack([row, -row], 1), state)
            out.append(y)
        return torch.cat(out, 1)

    lstm = nn.LSTM(D, 5, 2, batch_first=True, bidirectional=True, device=checks.DEVICE)
    x = checks.randn(T, B, D)
    ours, theirs = (outcome(lambda x, f=f: f(x, lstm), [x], 0, lstm) for f in (strict(fn), fn))
    assert_alike(ours, theirs, 1e-4)
    assert replays


def test_autocast(replays):
    x, w = checks.randn(T, B, D), checks.randn(D, D)
    with torch.autocast(checks.DEVICE.type, torch.bfloat16):
        got, want = strict(stacked)(x, w)[0], stacked(x, w)[0]
    assert_alike(got, want, 3e-2)
    assert_alike(*[torch.autograd.grad(y.sum(), (x, w)) for y in (got, want)], 0.1)
    assert replays


def test_without_gradients(replays):
    op, args = strict(stacked), doubles((T, B, D), (D, D))
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            got = op(*args)
        assert not got[0].requires_grad
        assert_alike(got, stacked(*args))
    assert len(replays) == 2


def test_bernoulli_of_a_column_compiles_on_a_cpu():
    def spikes(chances):
        h = chances[:, 0] * 0
        for t in range(chances.shape[1]):
            h = 0.5 * h + torch.bernoulli(chances[:, t])
        return h

    chances = torch.rand(7, 20)
    assert_alike(outcome(strict(spikes), [chances]), outcome(spikes, [chances]))
