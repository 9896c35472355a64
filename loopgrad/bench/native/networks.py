"""The loops whose steps multiply by matrices. Products of some size go to BLAS."""

import numpy as np
from numba import prange
from numba.extending import register_jitable

from loopgrad.bench.native.form import ONE, ZERO, Array, Native

Shapes = list[tuple[int, ...]]
_EPSILON = np.float32(1e-5)
_AHEAD, _WEIGHTS = np.array([[0, 1 / 2, 1 / 2, 1], [1 / 6, 1 / 3, 1 / 3, 1 / 6]], np.float32)


@register_jitable
def _sigmoid(x: Array) -> Array:
    return ONE / (ONE + np.exp(-x))


def fast_weights(
    q: Array, k: Array, v: Array, rate: Array, y: Array, last: Array, errors: Array
) -> None:
    for b in prange(len(q)):
        w, last[b], y[b], errors[b] = last[b], ZERO, ZERO, v[b]
        for t in range(q.shape[1]):
            key, error, out = k[b, t], errors[b, t], y[b, t]
            scale, speed = ONE / np.sqrt(np.dot(key, key)), _sigmoid(rate[b, t, 0])
            for i in range(len(w)):
                for j in range(len(error)):
                    error[j] -= key[i] * scale * w[i, j]
            for i in range(len(w)):
                for j in range(len(error)):
                    w[i, j] += key[i] * scale * speed * error[j]
                    out[j] += q[b, t, i] * w[i, j]


def fast_weights_adjoint(
    q: Array, k: Array, v: Array, rate: Array, y: Array, last: Array, errors: Array, dy: Array,
    dq: Array, dk: Array, dv: Array, drate: Array,
) -> None:  # fmt: skip
    """It undoes each update, and so needs no earlier weights."""
    for b in prange(len(q)):
        w, dw, dv[b] = last[b].copy(), np.zeros_like(last[b]), ZERO
        for t in range(q.shape[1] - 1, -1, -1):
            key, error, derror, dkey = k[b, t], errors[b, t], dv[b, t], dk[b, t]
            scale, speed = ONE / np.sqrt(np.dot(key, key)), _sigmoid(rate[b, t, 0])
            for i in range(len(w)):
                seen = written = ZERO
                for j in range(len(error)):
                    dw[i, j] += q[b, t, i] * dy[b, t, j]
                    seen += w[i, j] * dy[b, t, j]
                    written += dw[i, j] * error[j]
                    derror[j] += key[i] * scale * speed * dw[i, j]
                    w[i, j] -= key[i] * scale * speed * error[j]
                dq[b, t, i], dkey[i] = seen, written * speed
            drate[b, t, 0] = np.dot(derror, error) * (ONE - speed)
            for i in range(len(w)):
                recalled = ZERO
                for j in range(len(error)):
                    recalled += w[i, j] * derror[j]
                    dw[i, j] -= key[i] * scale * derror[j]
                dkey[i] -= recalled
            along = np.dot(dkey, key) * scale * scale
            for i in range(len(w)):
                dkey[i] = (dkey[i] - key[i] * along) * scale


def normed_lstm(
    xs: Array, weight: Array, gain: Array, y: Array, joined: Array, normed: Array, gates: Array,
    scales: Array, cells: Array, shown: Array,
) -> None:  # fmt: skip
    n = xs.shape[2]
    for t in range(len(xs)):
        joined[t, :, :n] = xs[t]
        np.dot(joined[t], weight.T, normed[t])
        for b in range(xs.shape[1]):
            z, g = normed[t, b], gates[t, b]
            z -= z.mean()
            scales[t, b] = ONE / np.sqrt(np.dot(z, z) / len(z) + _EPSILON)
            for j in range(4 * n):
                z[j] *= scales[t, b]
                g[j] = np.tanh(z[j] * gain[j]) if j // n == 2 else _sigmoid(z[j] * gain[j])
            for j in range(n):
                cells[t + 1, b, j] = g[n + j] * cells[t, b, j] + g[j] * g[2 * n + j]
                shown[t, b, j] = np.tanh(cells[t + 1, b, j])
                y[t, b, j] = joined[t + 1, b, n + j] = g[3 * n + j] * shown[t, b, j]


def normed_lstm_adjoint(
    xs: Array, weight: Array, gain: Array, y: Array, joined: Array, normed: Array, gates: Array,
    scales: Array, cells: Array, shown: Array, dy: Array, dxs: Array, dweight: Array, dgain: Array,
) -> None:  # fmt: skip
    """The gradient of each product takes the place of its gates."""
    n, dgain[:] = xs.shape[2], ZERO
    dc, djoined = np.zeros_like(xs[0]), np.zeros_like(joined[0])
    for t in range(len(xs) - 1, -1, -1):
        for b in range(xs.shape[1]):
            z, g = normed[t, b], gates[t, b]
            for j in range(n):
                write, keep, news, show = g[j], g[n + j], g[2 * n + j], g[3 * n + j]
                dh, seen = dy[t, b, j] + djoined[b, n + j], shown[t, b, j]
                total = dc[b, j] + dh * show * (ONE - seen * seen)
                g[j] = total * news * write * (ONE - write)
                g[n + j] = total * cells[t, b, j] * keep * (ONE - keep)
                g[2 * n + j] = total * write * (ONE - news * news)
                g[3 * n + j], dc[b, j] = dh * seen * show * (ONE - show), total * keep
            for j in range(4 * n):
                dgain[j] += g[j] * z[j]
                g[j] *= gain[j]
            mean, along = np.float32(g.mean()), np.float32(np.dot(g, z) / len(z))
            for j in range(4 * n):
                g[j] = (g[j] - mean - z[j] * along) * scales[t, b]
        np.dot(gates[t], weight, djoined)
        dxs[t] = djoined[:, :n]
    np.dot(gates.reshape(-1, 4 * n).T, joined[:-1].reshape(-1, 2 * n), dweight)


def runge_kutta(
    start: Array, first: Array, second: Array, steps: int, y: Array, points: Array, hidden: Array
) -> None:  # fmt: skip
    y[0], dt, slope = start, ONE / np.float32(steps), np.zeros_like(start)
    for t in range(steps):
        y[t + 1] = y[t]
        for k in range(4):
            points[t, k] = y[t] + _AHEAD[k] * dt * slope
            hidden[t, k] = np.tanh(points[t, k] @ first)
            slope = hidden[t, k] @ second
            y[t + 1] += _WEIGHTS[k] * dt * slope


def runge_kutta_adjoint(
    start: Array, first: Array, second: Array, steps: int, y: Array, points: Array, hidden: Array,
    dy: Array, dstart: Array, dfirst: Array, dsecond: Array,
) -> None:  # fmt: skip
    dt, dfirst[:], dsecond[:], dstart[:] = ONE / np.float32(steps), ZERO, ZERO, dy[-1]
    for t in range(steps - 1, -1, -1):
        later, passed = dstart.copy(), np.zeros_like(start)
        for k in range(3, -1, -1):
            dslope = _WEIGHTS[k] * dt * later + passed
            inner = (dslope @ second.T) * (ONE - hidden[t, k] * hidden[t, k])
            dsecond += hidden[t, k].T @ dslope
            dfirst += points[t, k].T @ inner
            dpoint = inner @ first.T
            dstart += dpoint
            passed = _AHEAD[k] * dt * dpoint
        dstart += dy[t]


def ragged_rnn(
    tokens: Array, lengths: Array, table: Array, weight: Array, y: Array, joined: Array
) -> None:
    n = len(weight)
    for t in range(tokens.shape[1]):
        joined[t, :, n:] = table[tokens[:, t]]
        z = joined[t] @ weight.T
        for b in range(len(y)):
            for j in range(n):
                joined[t + 1, b, j] = np.tanh(z[b, j]) if t < lengths[b] else joined[t, b, j]
    y[:] = joined[-1, :, :n]


def ragged_rnn_adjoint(
    tokens: Array, lengths: Array, table: Array, weight: Array, y: Array, joined: Array, dy: Array,
    dtable: Array, dweight: Array,
) -> None:  # fmt: skip
    n, dh, dtable[:] = len(weight), dy.copy(), ZERO
    dz = np.zeros((tokens.shape[1], len(y), n), np.float32)
    for t in range(tokens.shape[1] - 1, -1, -1):
        running = np.flatnonzero(t < lengths)
        for b in running:
            for j in range(n):
                dz[t, b, j] = dh[b, j] * (ONE - joined[t + 1, b, j] * joined[t + 1, b, j])
        djoined = dz[t] @ weight
        for b in running:
            dh[b] = djoined[b, :n]
            dtable[tokens[b, t]] += djoined[b, n:]
    np.dot(dz.reshape(-1, n).T, joined[:-1].reshape(-1, weight.shape[1]), dweight)


def _weights_shapes(q: Array, k: Array, v: Array, rate: Array) -> Shapes:
    return [v.shape, (len(q), k.shape[2], v.shape[2]), v.shape]


def _lstm_shapes(xs: Array, *_: Array) -> Shapes:
    steps, batch, n = xs.shape
    wide = steps, batch, 4 * n
    return [
        xs.shape,
        (steps + 1, batch, 2 * n),
        wide,
        wide,
        wide[:2],
        (steps + 1, batch, n),
        xs.shape,
    ]


def _path_shapes(y: Array, first: Array, second: Array, steps: int) -> Shapes:
    return [(steps + 1, *y.shape), (steps, 4, *y.shape), (steps, 4, len(y), len(second))]


def _rnn_shapes(tokens: Array, lengths: Array, table: Array, weight: Array) -> Shapes:
    return [(len(tokens), len(weight)), (tokens.shape[1] + 1, len(tokens), weight.shape[1])]


LOOPS = {
    "fast_weights": Native(fast_weights, fast_weights_adjoint, _weights_shapes, True),
    "normed_lstm": Native(normed_lstm, normed_lstm_adjoint, _lstm_shapes),
    "runge_kutta": Native(runge_kutta, runge_kutta_adjoint, _path_shapes),
    "ragged_rnn": Native(ragged_rnn, ragged_rnn_adjoint, _rnn_shapes),
}
