"""Dynamic programs and stencils."""

import numpy as np
from numba import prange

from loopgrad.bench.native.form import ZERO, Array, Native

_FOUR = np.float32(4)


def soft_dtw(
    x: Array, y: Array, gamma: float, band: int, out: Array, table: Array, shares: Array
) -> None:
    for b in prange(len(x)):
        acc, table[b] = table[b], np.inf
        acc[0, 0] = ZERO
        for i in range(x.shape[1]):
            for j in range(max(0, i - band), min(y.shape[1], i + band + 1)):
                cost, best, share = (
                    ZERO,
                    min(acc[i, j], acc[i, j + 1], acc[i + 1, j]),
                    shares[b, i, j],
                )
                for k in range(x.shape[2]):
                    cost += (x[b, i, k] - y[b, j, k]) * (x[b, i, k] - y[b, j, k])
                for k in range(3):
                    share[k] = np.exp((best - acc[i + k // 2, j + k % 2]) / gamma)
                total = share[0] + share[1] + share[2]
                for k in range(3):
                    share[k] /= total
                acc[i + 1, j + 1] = cost + best - gamma * np.log(total)
        out[b] = acc[-1, -1]


def soft_dtw_adjoint(
    x: Array, y: Array, gamma: float, band: int, out: Array, table: Array, shares: Array,
    dout: Array, dx: Array, dy: Array,
) -> None:  # fmt: skip
    for b in prange(len(x)):
        g, dx[b], dy[b] = np.zeros_like(table[b]), ZERO, ZERO
        g[-1, -1] = dout[b]
        for i in range(x.shape[1] - 1, -1, -1):
            for j in range(min(y.shape[1] - 1, i + band), max(0, i - band) - 1, -1):
                here = g[i + 1, j + 1]
                for k in range(3):
                    g[i + k // 2, j + k % 2] += here * shares[b, i, j, k]
                for k in range(x.shape[2]):
                    pull = (here + here) * (x[b, i, k] - y[b, j, k])
                    dx[b, i, k] += pull
                    dy[b, j, k] -= pull


def viterbi(emissions: Array, moves: Array, y: Array, best: Array, came: Array) -> None:
    best[0] = emissions[0]
    for t in range(1, len(best)):
        for s in range(len(moves)):
            top = 0
            for r in range(1, len(moves)):
                top = r if best[t - 1, r] + moves[r, s] > best[t - 1, top] + moves[top, s] else top
            best[t, s], came[t, s] = best[t - 1, top] + moves[top, s] + emissions[t, s], top
    y[0] = best[-1].max()


def viterbi_adjoint(
    emissions: Array, moves: Array, y: Array, best: Array, came: Array, dy: Array,
    demissions: Array, dmoves: Array,
) -> None:  # fmt: skip
    demissions[:], dmoves[:], s = ZERO, ZERO, best[-1].argmax()
    for t in range(len(best) - 1, 0, -1):
        demissions[t, s] = dy[0]
        dmoves[int(came[t, s]), s] += dy[0]
        s = int(came[t, s])
    demissions[0, s] = dy[0]


def ctc_likelihood(
    scores: Array, labels: Array, y: Array, chances: Array, alpha: Array, sums: Array
) -> None:
    path = np.zeros(alpha.shape[1], np.int64)
    path[1::2] = labels
    for t in range(len(scores)):
        chances[t] = np.exp(scores[t] - scores[t].max())
        chances[t] /= chances[t].sum()
    alpha[0, 0], alpha[0, 1] = chances[0, 0], chances[0, path[1]]
    for t in range(1, len(scores)):
        for s in range(len(path)):
            sums[t, s] = alpha[t - 1, s] + (alpha[t - 1, s - 1] if s else ZERO)
            sums[t, s] += alpha[t - 1, s - 2] if s > 1 and path[s] != path[s - 2] else ZERO
            alpha[t, s] = sums[t, s] * chances[t, path[s]] * _FOUR
    y[0] = np.log(alpha[-1, -1] + alpha[-1, -2])


def ctc_likelihood_adjoint(
    scores: Array, labels: Array, y: Array, chances: Array, alpha: Array, sums: Array, dy: Array,
    dscores: Array,
) -> None:  # fmt: skip
    path, g, dscores[:] = np.zeros(alpha.shape[1], np.int64), np.zeros_like(alpha), ZERO
    path[1::2], g[-1, -2:] = labels, dy[0] / (alpha[-1, -1] + alpha[-1, -2])
    for t in range(len(scores) - 1, 0, -1):
        for s in range(len(path)):
            dscores[t, path[s]] += g[t, s] * sums[t, s] * _FOUR
            for k in range(min(s + 1, 3 if path[s] != path[s - 2] else 2)):
                g[t - 1, s - k] += g[t, s] * chances[t, path[s]] * _FOUR
    dscores[0, 0], dscores[0, path[1]] = g[0, 0], g[0, 1]
    for t in range(len(scores)):
        dscores[t] = chances[t] * (dscores[t] - np.dot(dscores[t], chances[t]))


def integral_box_mean(img: Array, radius: int, out: Array, sat: Array) -> None:
    h, w = img.shape
    for y in range(h):
        for x in range(w):
            sat[y + 1, x + 1] = img[y, x] + sat[y, x + 1] - sat[y, x] + sat[y + 1, x]
    for y in range(h):
        for x in range(w):
            y0, y1, x0, x1 = (
                max(y - radius, 0),
                min(y + radius + 1, h),
                max(x - radius, 0),
                min(x + radius + 1, w),
            )
            total = sat[y1, x1] - sat[y0, x1] - sat[y1, x0] + sat[y0, x0]
            out[y, x] = total / np.float32((y1 - y0) * (x1 - x0))


def integral_box_mean_adjoint(
    img: Array, radius: int, out: Array, sat: Array, dout: Array, dimg: Array
) -> None:
    (h, w), g = img.shape, np.zeros_like(sat)
    for y in range(h):
        for x in range(w):
            y0, y1, x0, x1 = (
                max(y - radius, 0),
                min(y + radius + 1, h),
                max(x - radius, 0),
                min(x + radius + 1, w),
            )
            share = dout[y, x] / np.float32((y1 - y0) * (x1 - x0))
            g[y1, x1] += share
            g[y0, x1] -= share
            g[y1, x0] -= share
            g[y0, x0] += share
    for y in range(h - 1, -1, -1):
        row = ZERO
        for x in range(w - 1, -1, -1):
            row += g[y + 1, x + 1]
            dimg[y, x] = row + (dimg[y + 1, x] if y + 1 < h else ZERO)


def heat_flow(plate: Array, conductivity: Array, steps: int, y: Array, flows: Array) -> None:
    y[:] = plate
    for t in range(steps):
        for i in range(len(y) - 2):
            for j in range(y.shape[1] - 2):
                around = y[i, j + 1] + y[i + 2, j + 1] + y[i + 1, j] + y[i + 1, j + 2]
                flows[t, i + 1, j + 1] = around - _FOUR * y[i + 1, j + 1]
        for i in range(len(y)):
            for j in range(y.shape[1]):
                y[i, j] += conductivity[i, j] * flows[t, i, j]


def heat_flow_adjoint(
    plate: Array, conductivity: Array, steps: int, y: Array, flows: Array, dy: Array, g: Array,
    dconductivity: Array,
) -> None:  # fmt: skip
    (h, w), g[:], dconductivity[:] = y.shape, dy, ZERO
    pushed = np.zeros((h + 2, w + 2), np.float32)
    for t in range(steps - 1, -1, -1):
        for i in range(h - 2):
            for j in range(w - 2):
                dconductivity[i + 1, j + 1] += g[i + 1, j + 1] * flows[t, i + 1, j + 1]
                pushed[i + 2, j + 2] = g[i + 1, j + 1] * conductivity[i + 1, j + 1]
        for i in range(h):
            for j in range(w):
                around = (
                    pushed[i, j + 1]
                    + pushed[i + 2, j + 1]
                    + pushed[i + 1, j]
                    + pushed[i + 1, j + 2]
                )
                g[i, j] += around - _FOUR * pushed[i + 1, j + 1]


def _dtw_shapes(x: Array, y: Array, *_: float) -> list[tuple[int, ...]]:
    (batch, n, _), m = x.shape, y.shape[1]
    return [(batch,), (batch, n + 1, m + 1), (batch, n, m, 3)]


def _ctc_shapes(scores: Array, labels: Array) -> list[tuple[int, ...]]:
    return [(), scores.shape, *[(len(scores), 2 * len(labels) + 1)] * 2]


LOOPS = {
    "soft_dtw": Native(soft_dtw, soft_dtw_adjoint, _dtw_shapes, True),
    "viterbi": Native(viterbi, viterbi_adjoint, lambda x, _: [(), x.shape, x.shape]),
    "ctc_likelihood": Native(ctc_likelihood, ctc_likelihood_adjoint, _ctc_shapes),
    "integral_box_mean": Native(
        integral_box_mean,
        integral_box_mean_adjoint,
        lambda x, _: [x.shape, (len(x) + 1, x.shape[1] + 1)],
    ),
    "heat_flow": Native(heat_flow, heat_flow_adjoint, lambda x, _, n: [x.shape, (n, *x.shape)]),
}
