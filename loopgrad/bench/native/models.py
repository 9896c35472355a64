"""The `model_` loops whose steps are elementwise, or nearly so."""

import numpy as np
from numba import prange

from loopgrad.bench.native.form import HALF, ONE, ZERO, Array, Native

_LEAK, _BLEND, _DISCOUNT = map(np.float32, (0.75, 0.95, 0.99))


def state_space(
    x: Array, step: Array, rates: Array, into: Array, out_of: Array, y: Array, h: Array,
    decay: Array,
) -> None:  # fmt: skip
    speeds = np.exp(rates)
    for b in prange(len(x)):
        for t in range(x.shape[1]):
            for d in range(x.shape[2]):
                dt, total = np.log1p(np.exp(step[b, t, d])), ZERO
                for n in range(rates.shape[1]):
                    decay[b, t, d, n] = np.exp(-dt * speeds[d, n])
                for n in range(rates.shape[1]):
                    state = decay[b, t, d, n] * h[b, t, d, n] + dt * x[b, t, d] * into[b, t, n]
                    h[b, t + 1, d, n] = state
                    total += state * out_of[b, t, n]
                y[b, t, d] = total


def state_space_adjoint(
    x: Array, step: Array, rates: Array, into: Array, out_of: Array, y: Array, h: Array,
    decay: Array, dy: Array, dx: Array, dstep: Array, drates: Array, dinto: Array, dout_of: Array,
) -> None:  # fmt: skip
    speeds, dspeeds = np.exp(rates), np.zeros((len(x), rates.shape[0], rates.shape[1]), np.float32)
    for b in prange(len(x)):
        dh, dinto[b], dout_of[b] = np.zeros_like(rates), ZERO, ZERO
        for t in range(x.shape[1] - 1, -1, -1):
            for d in range(x.shape[2]):
                grown = np.exp(step[b, t, d])
                dt, fading, pushed = np.log1p(grown), ZERO, ZERO
                for n in range(rates.shape[1]):
                    g = dh[d, n] + dy[b, t, d] * out_of[b, t, n]
                    dout_of[b, t, n] += dy[b, t, d] * h[b, t + 1, d, n]
                    dinto[b, t, n] += g * dt * x[b, t, d]
                    dh[d, n] = g * decay[b, t, d, n]
                    dspeeds[b, d, n] -= dh[d, n] * h[b, t, d, n] * dt
                    fading += dh[d, n] * h[b, t, d, n] * speeds[d, n]
                    pushed += g * into[b, t, n]
                dx[b, t, d] = pushed * dt
                dstep[b, t, d] = (pushed * x[b, t, d] - fading) * grown / (ONE + grown)
    drates[:] = dspeeds.sum(0) * speeds


def spiking(x: Array, y: Array, margins: Array) -> None:
    for b in prange(x.shape[1]):
        v = np.zeros(x.shape[2], np.float32)
        for t in range(len(x)):
            for n in range(len(v)):
                u = _LEAK * v[n] + x[t, b, n]
                margins[t, b, n] = u - ONE
                y[t, b, n], v[n] = (ONE, ZERO) if u - ONE > 0 else (ZERO, u)


def spiking_adjoint(x: Array, y: Array, margins: Array, dy: Array, dx: Array) -> None:
    for b in prange(x.shape[1]):
        dv = np.zeros(x.shape[2], np.float32)
        for t in range(len(x) - 1, -1, -1):
            for n in range(len(dv)):
                margin = margins[t, b, n]
                du = (ZERO if margin > 0 else dv[n]) + dy[t, b, n] * max(ZERO, ONE - abs(margin))
                dx[t, b, n], dv[n] = du, _LEAK * du


def crf(scores: Array, moves: Array, lengths: Array, y: Array, paths: Array) -> None:
    for b in prange(len(y)):
        paths[0, b] = scores[0, b]
        for t in range(1, lengths[b]):
            for s in range(len(moves)):
                top, total = paths[t - 1, b, 0] + moves[0, s], ZERO
                for r in range(len(moves)):
                    top = max(top, paths[t - 1, b, r] + moves[r, s])
                for r in range(len(moves)):
                    total += np.exp(paths[t - 1, b, r] + moves[r, s] - top)
                paths[t, b, s] = scores[t, b, s] + top + np.log(total)
        last = paths[lengths[b] - 1, b]
        y[b] = last.max() + np.log(np.exp(last - last.max()).sum())


def crf_adjoint(
    scores: Array, moves: Array, lengths: Array, y: Array, paths: Array, dy: Array, dscores: Array,
    dmoves: Array,
) -> None:  # fmt: skip
    parts = np.zeros((len(y), len(moves), len(moves)), np.float32)
    for b in prange(len(y)):
        dscores[:, b] = ZERO
        dscores[lengths[b] - 1, b] = dy[b] * np.exp(paths[lengths[b] - 1, b] - y[b])
        for t in range(lengths[b] - 1, 0, -1):
            for r in range(len(moves)):
                for s in range(len(moves)):
                    share = paths[t - 1, b, r] + moves[r, s] - (paths[t, b, s] - scores[t, b, s])
                    g = dscores[t, b, s] * np.exp(share)
                    parts[b, r, s] += g
                    dscores[t - 1, b, r] += g
    dmoves[:] = parts.sum(0)


def lambda_returns(rewards: Array, values: Array, ended: Array, y: Array) -> None:
    y[-1] = values[-1]
    for t in range(len(y) - 2, -1, -1):
        for n in range(y.shape[1]):
            ahead = (ONE - _BLEND) * values[t + 1, n] + _BLEND * y[t + 1, n]
            y[t, n] = rewards[t, n] + _DISCOUNT * (ZERO if ended[t, n] else ahead)


def lambda_returns_adjoint(
    rewards: Array, values: Array, ended: Array, y: Array, dy: Array, drewards: Array,
    dvalues: Array,
) -> None:  # fmt: skip
    drewards[0], dvalues[0] = dy[0], ZERO
    for t in range(len(y) - 1):
        for n in range(y.shape[1]):
            ahead = ZERO if ended[t, n] else _DISCOUNT * drewards[t, n]
            dvalues[t + 1, n], drewards[t + 1, n] = (
                (ONE - _BLEND) * ahead,
                dy[t + 1, n] + _BLEND * ahead,
            )
    dvalues[-1] += drewards[-1]
    drewards[-1] = ZERO


def sinkhorn(cost: Array, rounds: int, y: Array, shares: Array) -> None:
    """It works on logarithms, as the loop does. Each half step transposes, for the next."""
    logits = -cost
    for k in range(2 * rounds):
        logits = np.ascontiguousarray(logits.T)
        for i in range(len(logits)):
            top, total = logits[i].max(), ZERO
            for j in range(len(logits)):
                shares[k, i, j] = np.exp(logits[i, j] - top)
                total += shares[k, i, j]
            shares[k, i] /= total
            logits[i] -= top + np.log(total)
    y[:] = shares[-1]


def sinkhorn_adjoint(
    cost: Array, rounds: int, y: Array, shares: Array, dy: Array, dcost: Array
) -> None:
    g = dy * y
    for k in range(2 * rounds - 1, -1, -1):
        for i in range(len(g)):
            total = g[i].sum()
            for j in range(len(g)):
                g[i, j] -= shares[k, i, j] * total
        g = np.ascontiguousarray(g.T)
    dcost[:] = -g


def corner_pool(x: Array, y: Array) -> None:
    for k in prange(x.shape[0] * x.shape[1]):
        given, best = x[k // x.shape[1], k % x.shape[1]], y[k // x.shape[1], k % x.shape[1]]
        best[-1] = given[-1]
        for i in range(len(best) - 2, -1, -1):
            for j in range(best.shape[1]):
                best[i, j] = max(best[i + 1, j], given[i, j])


def corner_pool_adjoint(x: Array, y: Array, dy: Array, dx: Array) -> None:
    for k in prange(x.shape[0] * x.shape[1]):
        b, c, g = k // x.shape[1], k % x.shape[1], np.zeros(x.shape[3], np.float32)
        for i in range(x.shape[2] - 1):
            for j in range(len(g)):
                own, below, total = x[b, c, i, j], y[b, c, i + 1, j], g[j] + dy[b, c, i, j]
                taken = total * (ONE if own > below else HALF if own == below else ZERO)
                dx[b, c, i, j], g[j] = taken, total - taken
        dx[b, c, -1] = g + dy[b, c, -1]


def _state_space_shapes(x: Array, step: Array, rates: Array, *_: Array) -> list[tuple[int, ...]]:
    batch, steps, _ = x.shape
    return [x.shape, (batch, steps + 1, *rates.shape), (batch, steps, *rates.shape)]


LOOPS = {
    "state_space": Native(state_space, state_space_adjoint, _state_space_shapes, True),
    "spiking": Native(spiking, spiking_adjoint, lambda x: [x.shape] * 2, True),
    "crf": Native(crf, crf_adjoint, lambda x, *_: [x.shape[1:2], x.shape], True),
    "lambda_returns": Native(lambda_returns, lambda_returns_adjoint, lambda x, *_: [x.shape]),
    "sinkhorn": Native(sinkhorn, sinkhorn_adjoint, lambda x, n: [x.shape, (2 * n, *x.shape)]),
    "corner_pool": Native(corner_pool, corner_pool_adjoint, lambda x: [x.shape], True),
}
