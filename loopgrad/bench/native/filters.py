"""Recursive filters."""

import numpy as np
from numba.extending import register_jitable

from loopgrad.bench.native.form import ONE, ZERO, Array, Native


def iir_filter(x: Array, b: Array, a: Array, y: Array) -> None:
    given, out = x.reshape(-1, x.shape[-1]), y.reshape(-1, x.shape[-1])
    for t in range(x.shape[-1]):
        for c in range(len(out)):
            sample = b[0] * given[c, t]
            for k in range(1, min(len(b), t + 1)):
                sample += b[k] * given[c, t - k] - a[k - 1] * out[c, t - k]
            out[c, t] = sample


def iir_filter_adjoint(
    x: Array, b: Array, a: Array, y: Array, dy: Array, dx: Array, db: Array, da: Array
) -> None:  # fmt: skip
    steps, db[:], da[:] = x.shape[-1], ZERO, ZERO
    given, out, g = x.reshape(-1, steps), y.reshape(-1, steps), dy.reshape(-1, steps).copy()
    dgiven = dx.reshape(-1, steps)
    for t in range(steps - 1, -1, -1):
        for c in range(len(out)):
            total, back = g[c, t], ZERO
            for k in range(1, min(len(b), steps - t)):
                total -= a[k - 1] * g[c, t + k]
                back += b[k] * g[c, t + k]
            g[c, t], dgiven[c, t] = total, back + b[0] * total
    for c in range(len(out)):
        for k in range(len(b)):
            db[k] += np.dot(g[c, k:], given[c, : steps - k])
        for k in range(1, len(b)):
            da[k - 1] -= np.dot(g[c, k:], out[c, : steps - k])


def envelope(signal: Array, attack: Array, release: Array, y: Array) -> None:
    for c in range(len(y)):
        level = ZERO
        for t in range(y.shape[1]):
            gap = abs(signal[c, t]) - level
            level = y[c, t] = level + (attack[0] if gap > 0 else release[0]) * gap


def envelope_adjoint(
    signal: Array, attack: Array, release: Array, y: Array, dy: Array, dsignal: Array,
    dattack: Array, drelease: Array,
) -> None:  # fmt: skip
    rising = falling = ZERO
    for c in range(len(y)):
        g = ZERO
        for t in range(y.shape[1] - 1, -1, -1):
            gap, g = abs(signal[c, t]) - (y[c, t - 1] if t else ZERO), g + dy[c, t]
            rate = attack[0] if gap > 0 else release[0]
            rising, falling = rising + g * max(gap, ZERO), falling + g * min(gap, ZERO)
            dsignal[c, t], g = g * rate * np.sign(signal[c, t]), g * (ONE - rate)
    dattack[0], drelease[0] = rising, falling


# In the Kalman filter, the tracks lie along each matrix's last axis, where they are vectorised.


@register_jitable(fastmath=True)
def _times(a: Array, b: Array, flips_a: bool = False, flips_b: bool = False) -> Array:
    rows, terms = (a.shape[1], a.shape[0]) if flips_a else (a.shape[0], a.shape[1])
    out = np.zeros((rows, b.shape[0] if flips_b else b.shape[1], a.shape[2]), np.float32)
    for i in range(rows):
        for j in range(out.shape[1]):
            for k in range(terms):
                left, right = a[k, i] if flips_a else a[i, k], b[j, k] if flips_b else b[k, j]
                for n in range(len(left)):
                    out[i, j, n] += left[n] * right[n]
    return out


@register_jitable
def _each(matrix: Array, tracks: int) -> Array:
    return np.repeat(matrix, tracks).reshape(len(matrix), -1, tracks).astype(np.float32)


@register_jitable
def _inverse(a: Array) -> Array:
    """Of positive definite matrices, in place."""
    for k in range(len(a)):
        for n in range(a.shape[2]):
            scale, a[k, k, n] = ONE / a[k, k, n], ONE
            for j in range(len(a)):
                a[k, j, n] *= scale
            for i in range(len(a)):
                if i != k:
                    factor, a[i, k, n] = a[i, k, n], ZERO
                    for j in range(len(a)):
                        a[i, j, n] -= factor * a[k, j, n]
    return a


@register_jitable
def _update(mean: Array, spread: Array, reading: Array, f: Array, h: Array) -> tuple[Array, ...]:
    """The values of one step, of which the gain is transposed."""
    moved = _times(f, spread)
    mean, spread = _times(f, mean), _times(moved, f, False, True)
    for i in range(len(f)):
        spread[i, i] += ONE
    seen = _times(h, spread)
    blurred = _times(seen, h, False, True)
    for i in range(len(h)):
        blurred[i, i] += ONE
    inverse, surprise = _inverse(blurred), -_times(h, mean)
    surprise[:, 0] += reading.T
    return moved, mean, spread, seen, inverse, _times(inverse, seen), surprise


def kalman(
    readings: Array, motion: Array, sensor: Array, y: Array, means: Array, spreads: Array
) -> None:
    tracks = readings.shape[1]
    f, h, spreads[0] = (
        _each(motion, tracks),
        _each(sensor, tracks),
        _each(np.eye(len(motion)), tracks),
    )
    for t in range(len(y)):
        _, mean, spread, seen, _, gain, surprise = _update(means[t], spreads[t], readings[t], f, h)
        means[t + 1], spreads[t + 1] = (
            mean + _times(gain, surprise, True),
            spread - _times(gain, seen, True),
        )
        y[t, :, :, 0] = means[t + 1, :, 0].T


def kalman_adjoint(
    readings: Array, motion: Array, sensor: Array, y: Array, means: Array, spreads: Array,
    dy: Array, dreadings: Array, dmotion: Array, dsensor: Array,
) -> None:  # fmt: skip
    f, h = _each(motion, readings.shape[1]), _each(sensor, readings.shape[1])
    df, dh, dmean, dspread = (
        np.zeros_like(f),
        np.zeros_like(h),
        np.zeros_like(means[0]),
        np.zeros_like(f),
    )
    for t in range(len(y) - 1, -1, -1):
        moved, mean, spread, seen, inverse, gain, surprise = _update(
            means[t], spreads[t], readings[t], f, h
        )
        dmean[:, 0] += dy[t, :, :, 0].T
        dgain = _times(surprise, dmean, False, True) - _times(seen, dspread, False, True)
        dsurprise, solved = _times(gain, dmean), _times(inverse, dgain, True)
        dblurred = -_times(solved, gain, False, True)
        dseen = solved - _times(gain, dspread) + _times(dblurred, h)
        dh += _times(dblurred, seen, True) + _times(dseen, spread, False, True)
        dh -= _times(dsurprise, mean, False, True)
        dreadings[t] = dsurprise[:, 0].T
        dmean, dspread = dmean - _times(h, dsurprise, True), dspread + _times(h, dseen, True)
        dmoved = _times(dspread, f)
        df += _times(dspread, moved, True) + _times(dmoved, spreads[t], False, True)
        df += _times(dmean, means[t], False, True)
        dmean, dspread = _times(f, dmean, True), _times(f, dmoved, True)
    dmotion[:], dsensor[:] = df.sum(2), dh.sum(2)


def _kalman_shapes(readings: Array, motion: Array, sensor: Array) -> list[tuple[int, ...]]:
    (steps, tracks, _), n = readings.shape, len(motion)
    return [(steps, tracks, n, 1), (steps + 1, n, 1, tracks), (steps + 1, n, n, tracks)]


LOOPS = {
    "iir_filter": Native(iir_filter, iir_filter_adjoint, lambda x, *_: [x.shape]),
    "envelope": Native(envelope, envelope_adjoint, lambda x, *_: [x.shape]),
    "kalman": Native(kalman, kalman_adjoint, _kalman_shapes),
}
