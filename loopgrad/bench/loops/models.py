"""Loops over whole tensors, as models hold them. Their inputs have training sizes at scale 4."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Inputs = tuple[Any, ...]


def state_space(x: Tensor, step: Tensor, rates: Tensor, into: Tensor, out_of: Tensor) -> Tensor:
    """The selective scan of Mamba (Gu and Dao 2023)."""
    step, state, ys = F.softplus(step), x.new_zeros(len(x), *rates.shape), []
    for t in range(x.shape[1]):
        dt = step[:, t, :, None]
        state = torch.exp(-dt * rates.exp()) * state + dt * x[:, t, :, None] * into[:, t, None]
        ys.append((state * out_of[:, t, None]).sum(-1))
    return torch.stack(ys, 1)


def state_space_inputs(n: int) -> Inputs:
    wide, narrow = (4, 64 * n, 32 * n), (4, 64 * n, 16)
    return *torch.randn(2, *wide), torch.randn(32 * n, 16), *torch.randn(2, *narrow)


def fast_weights(q: Tensor, k: Tensor, v: Tensor, rate: Tensor) -> Tensor:
    """Linear attention with the delta rule (Schlag et al. 2021)."""
    k, out = F.normalize(k, dim=-1), torch.empty_like(v)
    weights = q.new_zeros(len(q), k.shape[-1], v.shape[-1])
    for t in range(q.shape[1]):
        error = v[:, t] - torch.einsum("bk,bkv->bv", k[:, t], weights)
        weights = weights + k[:, t, :, None] * (rate[:, t].sigmoid() * error)[:, None]
        out[:, t] = torch.einsum("bk,bkv->bv", q[:, t], weights)
    return out


def fast_weights_inputs(n: int) -> Inputs:
    return *torch.randn(3, 16, 64 * n, 32), torch.randn(16, 64 * n, 1)


class _Fire(torch.autograd.Function):
    """A step, whose backward is a triangle's."""

    @staticmethod
    def forward(ctx: Any, margin: Tensor) -> Tensor:
        ctx.save_for_backward(margin)
        return (margin > 0).to(margin.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient * (1 - ctx.saved_tensors[0].abs()).relu()


def spiking(currents: Tensor) -> Tensor:
    """Leaky integrate-and-fire neurons."""
    potential, spikes = torch.zeros_like(currents[0]), []
    for t in range(len(currents)):
        potential = 0.75 * potential + currents[t]
        spikes.append(_Fire.apply(potential - 1))
        potential = potential * (1 - spikes[-1].detach())
    return torch.stack(spikes)


def spiking_inputs(n: int) -> Inputs:
    return (torch.randn(50 * n, 32, 64 * n),)


def normed_lstm(xs: Tensor, weight: Tensor, gain: Tensor) -> Tensor:
    """An LSTM with layer normalisation on its gates."""
    h = c = torch.zeros_like(xs[0])
    out = []
    for x in xs:
        gates = F.layer_norm(F.linear(torch.cat([x, h], 1), weight), gain.shape, gain)
        write, keep, news, show = gates.chunk(4, 1)
        c = keep.sigmoid() * c + write.sigmoid() * news.tanh()
        out.append(h := show.sigmoid() * c.tanh())
    return torch.stack(out)


def normed_lstm_inputs(n: int) -> Inputs:
    return torch.randn(100 * n, 16, 64), 0.1 * torch.randn(256, 128), torch.rand(256)


def crf(scores: Tensor, moves: Tensor, lengths: Tensor) -> Tensor:
    """The log-partition function of a linear-chain CRF, on padded sequences."""
    paths = scores[0]
    for t in range(1, len(scores)):
        longer = scores[t] + (paths[:, :, None] + moves).logsumexp(1)
        paths = torch.where((t < lengths)[:, None], longer, paths)
    return paths.logsumexp(1)


def crf_inputs(n: int) -> Inputs:
    return torch.randn(64 * n, 32, 17), torch.randn(17, 17), torch.randint(1, 64 * n, (32,))


def lambda_returns(rewards: Tensor, values: Tensor, ended: Tensor) -> Tensor:
    """TD(λ) targets for a rollout."""
    returns = values.clone()
    for t in reversed(range(len(rewards) - 1)):
        ahead = 0.05 * values[t + 1] + 0.95 * returns[t + 1]
        returns[t] = rewards[t] + 0.99 * ahead.masked_fill(ended[t], 0)
    return returns


def lambda_returns_inputs(n: int) -> Inputs:
    return *torch.randn(2, 512 * n, 64), torch.rand(512 * n, 64) < 0.01


def kalman(readings: Tensor, motion: Tensor, sensor: Tensor) -> Tensor:
    """The means of a Kalman filter, for a batch of tracks."""
    noise, blur = (
        torch.eye(n, dtype=motion.dtype, device=motion.device) for n in sensor.shape[::-1]
    )
    mean, means = readings.new_zeros(readings.shape[1], len(motion), 1), []
    spread = noise.expand(len(mean), -1, -1)
    for reading in readings:
        mean, spread = motion @ mean, motion @ spread @ motion.T + noise
        gain = torch.linalg.solve(sensor @ spread @ sensor.T + blur, sensor @ spread).mT
        mean = mean + gain @ (reading[..., None] - sensor @ mean)
        spread = spread - gain @ sensor @ spread
        means.append(mean)
    return torch.stack(means)


def kalman_inputs(n: int) -> Inputs:
    return torch.randn(50 * n, 16, 2), 0.2 * torch.randn(4, 4), torch.randn(2, 4)


def runge_kutta(y: Tensor, first: Tensor, second: Tensor, steps: int) -> Tensor:
    """A neural ODE's path, by the classic fourth-order rule."""
    path, dt = [y], 1 / steps
    for _ in range(steps):
        slopes = [torch.tanh(y @ first) @ second]
        for share in (0.5, 0.5, 1):
            slopes.append(torch.tanh((y + share * dt * slopes[-1]) @ first) @ second)
        y = y + dt / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3])
        path.append(y)
    return torch.stack(path)


def runge_kutta_inputs(n: int) -> Inputs:
    return torch.randn(32, 4), 0.5 * torch.randn(4, 32), 0.2 * torch.randn(32, 4), 50 * n


def sinkhorn(cost: Tensor, rounds: int) -> Tensor:
    """A doubly stochastic matrix, by scaling its rows and columns in turn."""
    logits = -cost
    for _ in range(rounds):
        logits = logits.log_softmax(0).log_softmax(1)
    return logits.exp()


def sinkhorn_inputs(n: int) -> Inputs:
    return 3 * torch.randn(64, 64), 50 * n


def corner_pool(x: Tensor) -> Tensor:
    """Each pixel takes the greatest value below it (Law and Deng 2018)."""
    out = x.clone()
    for row in reversed(range(x.shape[2] - 1)):
        out[:, :, row] = out[:, :, row + 1].clone().maximum(x[:, :, row])
    return out


def corner_pool_inputs(n: int) -> Inputs:
    return (torch.randn(4, 16 * n, 32 * n, 32 * n),)
