"""Loops along time: audio and sequence models."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _softmin(values: list[Tensor], gamma: float) -> Tensor:
    return -gamma * torch.logsumexp(torch.stack(values) / -gamma, dim=0)


def soft_dtw(x: Tensor, y: Tensor, gamma: float, band: int) -> Tensor:
    """Soft dynamic-time-warping distance of sequence pairs inside a diagonal band."""
    batch, n, m = x.size(0), x.size(1), y.size(1)
    acc = torch.full((batch, n + 1, m + 1), float("inf"), dtype=x.dtype).to(x.device)
    acc[:, 0, 0] = 0
    for i in range(1, n + 1):
        for j in range(1, m + 1):
            if abs(i - j) > band:
                continue
            dist = (x[:, i - 1] - y[:, j - 1]).pow(2).sum(-1)
            before = [acc[:, i - 1, j - 1], acc[:, i - 1, j], acc[:, i, j - 1]]
            acc[:, i, j] = dist + _softmin(before, gamma)
    return acc[:, -1, -1]


def soft_dtw_inputs(n: int) -> tuple[Any, ...]:
    x = torch.randn(4, 12 * n, 3)
    y = torch.randn(4, 10 * n, 3)
    return x, y, 0.5, 4 * n


def iir_filter(x: Tensor, b: Tensor, a: Tensor) -> Tensor:
    """Direct-form recursive filter with learnable coefficients along the last axis."""
    y = torch.empty_like(x)
    for t in range(x.shape[-1]):
        sample = b[0] * x[..., t]
        for k in range(1, len(b)):
            if t - k >= 0:
                sample = sample + b[k] * x[..., t - k]
                sample = sample - a[k - 1] * y[..., t - k].clone()
        y[..., t] = sample
    return y


def iir_filter_inputs(n: int) -> tuple[Any, ...]:
    x = torch.randn(4, 2, 128 * n)
    return x, torch.tensor([0.2, 0.35, 0.15]), torch.tensor([-0.6, 0.25])


def envelope(signal: Tensor, attack: Tensor, release: Tensor) -> Tensor:
    """A compressor's level detector, which rises and falls at different rates."""
    levels = torch.zeros_like(signal)
    for channel in range(len(signal)):
        level = signal.new_zeros(())
        for t in range(signal.shape[1]):
            size = signal[channel, t].abs()
            if size > level:
                level = level + attack * (size - level)
            else:
                level = level + release * (size - level)
            levels[channel, t] = level
    return levels


def envelope_inputs(n: int) -> tuple[Any, ...]:
    return torch.randn(2, 300 * n), torch.tensor(0.5), torch.tensor(0.05)


def flanger(signal: Tensor, delay: Tensor, mix: Tensor) -> Tensor:
    """Mix in a copy that is delayed by a varying fraction of samples."""
    out = signal.clone()
    for t in range(signal.shape[1]):
        position = t - delay[t]
        whole = int(position.floor())
        if whole >= 0:
            part = position - whole
            out[:, t] += mix * ((1 - part) * signal[:, whole] + part * signal[:, whole + 1])
    return out


def flanger_inputs(n: int) -> tuple[Any, ...]:
    return torch.randn(2, 500 * n), 1.5 + 20 * torch.rand(500 * n), torch.tensor(0.7)


def ragged_rnn(tokens: Tensor, lengths: Tensor, table: Tensor, weight: Tensor) -> Tensor:
    """Run a recurrent cell over each sentence up to its own length."""
    finals = []
    for sentence, length in zip(tokens, lengths, strict=True):
        state = weight.new_zeros(len(weight))
        for t in range(length):
            state = torch.tanh(F.linear(torch.cat([state, table[sentence[t]]]), weight))
        finals.append(state)
    return torch.stack(finals)


def ragged_rnn_inputs(n: int) -> tuple[Any, ...]:
    tokens, lengths = torch.randint(50, (16 * n, 12 * n)), torch.randint(1, 12 * n, (16 * n,))
    return tokens, lengths, torch.randn(50, 8), torch.randn(16, 24) / 5


def viterbi(emissions: Tensor, transitions: Tensor) -> Tensor:
    """The score of the best path through a hidden Markov model."""
    steps, states = emissions.shape
    best = [emissions[0, s] for s in range(states)]
    for t in range(1, steps):
        best = [
            max(best[r] + transitions[r, s] for r in range(states)) + emissions[t, s]
            for s in range(states)
        ]
    return max(best)


def viterbi_inputs(n: int) -> tuple[Any, ...]:
    return torch.randn(30 * n, 8), torch.randn(8, 8)


def ctc_likelihood(scores: Tensor, labels: Tensor) -> Tensor:
    """The forward pass of connectionist temporal classification; class 0 is the blank."""
    probabilities = scores.softmax(1)
    path = [0]
    for label in labels.tolist():
        path += [label, 0]
    alpha = scores.new_zeros(len(scores), len(path))
    alpha[0, :2] = probabilities[0, path[:2]]
    for t in range(1, len(scores)):
        for s, label in enumerate(path):
            total = alpha[t - 1, s].clone()
            if s > 0:
                total = total + alpha[t - 1, s - 1]
            if s > 1 and label != path[s - 2]:
                total = total + alpha[t - 1, s - 2]
            alpha[t, s] = total * probabilities[t, label] * 4
    return (alpha[-1, -1] + alpha[-1, -2]).log()


def ctc_likelihood_inputs(n: int) -> tuple[Any, ...]:
    return torch.randn(20 * n, 6), torch.randint(1, 6, (5 * n,))
