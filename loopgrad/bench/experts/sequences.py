"""Forms of the loops along time, in which only time is left to a loop."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Inputs = tuple[Any, ...]


def soft_dtw(x: Tensor, y: Tensor, gamma: float, band: int) -> Tensor:
    """One anti-diagonal at a time, each of which has a cell for every row."""
    (batch, n, _), m, far = x.shape, y.shape[1], 1e10
    rows = torch.arange(n, device=x.device)
    columns = torch.arange(n + m - 1, device=x.device)[:, None] - rows
    is_real = (columns >= 0) & (columns < m) & ((rows - columns).abs() <= band)
    costs = (x[:, :, None] - y[:, None]).pow(2).sum(-1)[:, rows, columns.clamp(0, m - 1)]
    last = x.new_full((batch, n + 1), far)
    before = F.pad(last[:, 1:], (1, 0))
    for cost, real in zip(costs.unbind(1), is_real, strict=True):
        options = torch.stack([before[:, :-1], last[:, :-1], last[:, 1:]])
        cells = (cost - gamma * torch.logsumexp(options / -gamma, 0)).where(real, far)
        before, last = last, F.pad(cells, (1, 0), value=far)
    return last[:, -1]


def soft_dtw_inputs() -> Inputs:
    return torch.randn(16, 100, 8), torch.randn(16, 100, 8), 0.5, 20


def flanger(signal: Tensor, delay: Tensor, mix: Tensor) -> Tensor:
    position = torch.arange(len(delay), device=delay.device) - delay
    whole = position.detach().floor()
    index, part = whole.long().clamp(min=0), position - whole
    echo = signal.index_select(1, index).lerp(signal.index_select(1, index + 1), part)
    return signal + mix * (whole >= 0) * echo


def flanger_inputs() -> Inputs:
    return torch.randn(16, 44_100), 1.5 + 200 * torch.rand(44_100), torch.tensor(0.7)


def ragged_rnn(tokens: Tensor, lengths: Tensor, table: Tensor, weight: Tensor) -> Tensor:
    recurrent, entering = weight.split([len(weight), table.shape[1]], 1)
    state = weight.new_zeros(len(tokens), len(weight))
    for t, x in enumerate(F.linear(F.embedding(tokens.T, table), entering)):
        state = torch.addmm(x, state, recurrent.T).tanh().where((t < lengths)[:, None], state)
    return state


def ragged_rnn_inputs() -> Inputs:
    tokens, lengths = torch.randint(5000, (64, 100)), torch.randint(1, 101, (64,))
    return tokens, lengths, torch.randn(5000, 64), torch.randn(128, 192) / 16


def viterbi(emissions: Tensor, transitions: Tensor) -> Tensor:
    best, *rest = emissions
    for emission in rest:
        best = (best[:, None] + transitions).max(0).values + emission
    return best.max()


def viterbi_inputs() -> Inputs:
    return torch.randn(128, 9), torch.randn(9, 9)


def ctc_likelihood(scores: Tensor, labels: Tensor) -> Tensor:
    """The loop scales each step after the first by 4."""
    steps, length = torch.tensor([[len(scores)], [len(labels)]])
    loss = F.ctc_loss(scores.log_softmax(1)[:, None], labels[None], steps, length, reduction="sum")
    return (len(scores) - 1) * math.log(4) - loss


def ctc_likelihood_inputs() -> Inputs:
    return torch.randn(80, 6), torch.randint(1, 6, (20,))
