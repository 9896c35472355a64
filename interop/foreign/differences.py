"""The VJP of a black box, by central differences.

The dtype of an input does not say how exactly a function computes, nor how soon it bends. So each
element starts with a step that suits float32, which shrinks until two estimates agree.
"""

import contextlib
import math
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

Arrays = Sequence[np.ndarray]

MOST_ELEMENTS = 10_000

_FIRST_STEP = float(np.finfo(np.float32).eps) ** (1 / 3)
_SHRINK = 2 + math.sqrt(5)  # Irrational, or rounded differences could agree by chance.
_MOST_STEPS = 14
_SETTLED, _DOUBTFUL = 3e-4, 0.02  # the relative disagreement of two estimates


class _Estimate(NamedTuple):
    slopes: np.ndarray  # of every output value
    noise: float  # what rounding the outputs may have added to their weighted sum


def check_size(shapes: dict[str, tuple[int, ...]]) -> None:
    """Refuse to differentiate inputs with too many elements."""
    count = sum(map(math.prod, shapes.values()))
    if count > MOST_ELEMENTS:
        listed = " and ".join(f"`{name}` has shape {tuple(s)}" for name, s in shapes.items())
        raise ValueError(
            f'{listed}: {count:,} elements. vjp="numeric" calls the function several times for '
            f"each, so its limit is {MOST_ELEMENTS:,}. Pass a `vjp` function, or detach the "
            "arguments that need no gradient."
        )


def gradients(
    name: str,
    fn: Callable[[Arrays], Arrays],
    inputs: Arrays,
    outputs: Arrays,
    cotangents: Arrays,
    wanted: Sequence[bool],
) -> list[np.ndarray | None]:
    """The gradients of the wanted inputs. `outputs` is what `fn` gave in the forward pass."""
    weights = _joined(cotangents)
    is_float = _joined([np.full(y.shape, y.dtype.kind == "f") for y in outputs]) > 0
    used = np.flatnonzero(is_float & (weights != 0))
    weights = weights[used]
    point = _widest_point(name, fn, inputs, _joined(outputs)[used], used)

    def evaluate() -> np.ndarray:
        moved = fn(point)
        if [y.shape for y in moved] != [y.shape for y in outputs]:
            raise ValueError(f"The shape of the result of {name} changes within a small step.")
        return _joined(moved)[used]

    estimates: list[np.ndarray | None] = []
    doubts = 0
    with np.errstate(all="ignore"):  # A step may leave the function's domain.
        for x, needs in zip(point, wanted, strict=True):
            pairs = [_slope(evaluate, x, i, weights) for i in range(x.size * needs)]
            estimates.append(np.reshape([slope for slope, _ in pairs], x.shape) if needs else None)
            doubts += sum(not doubt <= _DOUBTFUL for _, doubt in pairs)
    if doubts:
        warnings.warn(
            f"The numeric gradient of {name} did not settle for {doubts} elements, and may be "
            "wrong there: the function jumps, is noisy or is not finite. Pass a `vjp` function.",
            RuntimeWarning,
            stacklevel=2,
        )
    return estimates


def _joined(arrays: Arrays) -> np.ndarray:
    return np.concatenate([np.ravel(x) for x in arrays], dtype=np.float64)


def _widest_point(
    name: str, fn: Callable[[Arrays], Arrays], inputs: Arrays, before: np.ndarray, used: np.ndarray
) -> Arrays:
    """Copies of the inputs, in float64 if the function takes that and means the same by it."""
    size = np.abs(before[np.isfinite(before)]).max(initial=0)

    def repeats(point: Arrays, tolerance: float) -> bool:
        now = _joined(fn(point))[used]
        return np.allclose(now, before, rtol=0, atol=tolerance * size, equal_nan=True)

    if not repeats(inputs, 1e-5):
        raise ValueError(
            f"{name} gave another result for the same arguments, so its differences mean nothing. "
            "Seed its random numbers on each call, and change nothing it reads before backward."
        )
    wide = [x.astype(np.float64 if x.dtype.kind == "f" else x.dtype, order="C") for x in inputs]
    with contextlib.suppress(Exception):
        if repeats(wide, 1e-3):
            return wide
    return [np.array(x, order="C") for x in inputs]


def _slope(
    evaluate: Callable[[], np.ndarray], x: np.ndarray, index: int, weights: np.ndarray
) -> tuple[float, float]:
    """The weighted outputs' derivative by one element, and its relative uncertainty."""
    if not np.isfinite(x.flat[index]):  # No step moves it, so nothing changes.
        return 0.0, 0.0
    step, last = _FIRST_STEP * max(1.0, abs(float(x.flat[index]))), None
    best, least, failure = math.nan, math.inf, None
    for _ in range(_MOST_STEPS):
        try:
            now = _estimate(evaluate, x, index, step, weights)
        except (ArithmeticError, ValueError) as error:  # as outside its domain
            now, failure = None, error
        if now is not None and last is not None:
            gap = np.abs(weights) @ np.abs(now.slopes - last.slopes)
            size = np.abs(weights) @ np.abs(last.slopes)
            if size == 0 and least <= _DOUBTFUL:  # The step has fallen below some rounding inside.
                break
            if gap <= min(now.noise, _DOUBTFUL * size) or gap == 0:
                return float(weights @ last.slopes), 0.0
            slope = float(weights @ (now.slopes + (now.slopes - last.slopes) / (_SHRINK**2 - 1)))
            if gap <= _SETTLED * size:
                return slope, 0.0
            if gap <= now.noise:  # A slope that is zero but for rounding.
                return float(weights @ last.slopes), 0.0
            if gap / size < least:
                best, least = slope, gap / size
        last, step = now, step / _SHRINK
    if math.isnan(best) and failure is not None:
        failure.add_note('vjp="numeric" called it a small step away from the arguments.')
        raise failure
    return best, least


def _estimate(
    evaluate: Callable[[], np.ndarray], x: np.ndarray, index: int, step: float, weights: np.ndarray
) -> _Estimate | None:
    centre, ends, values = x.flat[index], [], []
    try:
        for sign in (1, -1):
            x.flat[index] = centre + sign * step
            ends.append(float(x.flat[index]))
            values.append(evaluate())
    finally:
        x.flat[index] = centre
    (high, low), width = values, ends[0] - ends[1]
    moved = high != low
    slopes = np.where(moved, high - low, 0) / width
    if not np.isfinite(slopes).all():
        return None
    is_single = all(np.array_equal(y[moved], y[moved].astype(np.float32)) for y in values)
    rounding = np.finfo(np.float32 if is_single else np.float64).eps
    return _Estimate(slopes, 2 * rounding * (np.abs(weights[moved]) @ np.abs(high[moved])) / width)
