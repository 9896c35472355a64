"""A Gaussian kernel density estimate in memory linear in its inputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import Chebyshev, Polynomial

from loopgrad.ops.pieces import multilinear
from loopgrad.ops.pieces.blocking import CHAIN, map_in_steps, sum_in_steps, sum_unrolled
from loopgrad.ops.pieces.checks import check_rank
from loopgrad.ops.pieces.dtypes import is_complex, promote, widen
from loopgrad.ops.pieces.fusion import fence

# How many (sample, point) pairs one step holds: a CPU's cache, or enough to fill a GPU.
_PAIRS_ON_CPU = 1 << 22
_PAIRS_ELSEWHERE = 1 << 24

# 2 ** x between -1/2 and 1/2, to float32's precision.
_FIT = Chebyshev.interpolate(np.exp2, 5, (-0.5, 0.5))
_POWER_OF_TWO = tuple(map(float, _FIT.convert(kind=Polynomial).coef))


def kde(samples: Array, points: Array, bandwidth: Array) -> Array:
    """The kernel of `loopgrad.kde`. It gives NaN for a bandwidth that is not positive."""
    check_kde(samples, points, bandwidth)
    return _estimate(samples, points, bandwidth)


def check_kde(samples: Array, points: Array, bandwidth: Array) -> None:
    check_rank("samples", samples, "samples")
    check_rank("points", points, "points")
    if samples.shape[0] == 0:
        raise ValueError("`samples` is empty, so it has no density. Pass at least one sample.")
    if bandwidth.shape not in ((), (1,)):
        raise ValueError(f"`bandwidth` has shape {bandwidth.shape}. Pass one positive number.")
    if any(map(is_complex, (samples, points, bandwidth))):
        raise TypeError(
            f"`samples`, `points` and `bandwidth` are {samples.dtype}, {points.dtype} and "
            f"{bandwidth.dtype}, but a density needs real numbers. Pass their real parts."
        )


@jax.jit
def _estimate(samples: Array, points: Array, bandwidth: Array) -> Array:
    samples, points = promote(samples=samples, points=points)
    dtype = points.dtype
    samples, points = widen(samples), widen(points)
    bandwidth = bandwidth.reshape(()).astype(points.dtype)
    scale = jnp.where(bandwidth > 0, math.sqrt(0.5), math.nan) / bandwidth
    bells = multilinear.apply(_Bells((1.0,)), jnp.ones_like(samples), samples, points, scale)
    count = jnp.asarray(samples.shape[0], points.dtype)
    return (bells * (scale / count / math.sqrt(math.pi))).astype(dtype)


@dataclass(frozen=True)
class _Bells:
    """The sum of `u[i] * v[j] * polynomial(z) * exp(-z * z)`, where `z = (p[j] - s[i]) * scale`.

    The slots are u and v; the parameters are s, p and scale. Every derivative is such a sum with
    another polynomial, so no order has to keep the pairs, as autodiff of a loop would.
    """

    polynomial: tuple[float, ...]  # lowest power first
    slots = 2

    def solve(self, slot: int, others: Sequence[Array], blocked: bool) -> Array:
        weights, samples, points, scale = others
        pairs, count = _PAIRS_ON_CPU if blocked else _PAIRS_ELSEWHERE, points.shape[0]
        step = CHAIN * max(1, pairs // max(1, CHAIN * count) if isinstance(count, int) else 0)

        def onto_points(some: Array, their_weights: Array) -> Array:
            return self._weighted_sum(their_weights, some, points, scale, blocked)

        def onto_samples(some: Array) -> Array:
            return self._weighted_sum(weights, points, some, -scale, blocked)

        if slot == 1:
            return sum_in_steps(onto_points, samples, weights, step=step)
        return map_in_steps(onto_samples, samples, step=step)

    def vary(self, slot: int, others: Sequence[Array], which: int, tangent: Array) -> Array:
        weights, samples, points, scale = others
        factor, z = Polynomial(self.polynomial), Polynomial([0, 1])
        slope = factor.deriv() - 2 * z * factor

        def summed(polynomial: Polynomial, by: Array) -> Array:
            form = _Bells(tuple(map(float, polynomial.coef)))
            return multilinear.apply(form, by, samples, points, scale, slot=slot)

        if which == 3:
            return summed(z * slope, weights) * (tangent / scale)
        change = tangent * (-scale if which == 1 else scale)
        if which == slot + 1:  # The positions that move are the ones that the result lies on.
            return summed(slope, weights) * change
        return summed(slope, weights * change)

    def _weighted_sum(
        self, weights: Array, centres: Array, places: Array, scale: Array, blocked: bool
    ) -> Array:
        def terms(some: Array, their_weights: Array) -> Array:
            # Subtracting before scaling keeps the digits of data far from zero.
            z = (places[None, :] - some[:, None]) * scale
            return their_weights[:, None] * self._bell(z, blocked)

        if not blocked:
            return terms(centres, weights).sum(0)
        # A chain of terms shrinks what is written out, and a product with ones adds up the rest.
        # `sum_side_by_side` is as quick here, but takes half as long again to compile.
        whole = len(centres) - len(centres) % CHAIN
        runs = [x[:whole].reshape(CHAIN, whole // CHAIN) for x in (centres, weights)]
        parts = sum_unrolled(terms, *runs), terms(centres[whole:], weights[whole:])
        chained, rest = (
            jnp.matmul(jnp.ones(len(x), x.dtype), fence(x), precision="highest") for x in parts
        )
        return chained + rest

    def _bell(self, z: Array, blocked: bool) -> Array:
        if len(self.polynomial) > 1:  # Past the clip the bell is zero, and z may be infinite.
            z = jnp.clip(z, -30, 30)
        decay = _decay(z * z) if blocked and z.dtype == np.float32 else jnp.exp(-z * z)
        return _evaluate(self.polynomial, z) * decay


def _evaluate(polynomial: Sequence[float], x: Array) -> Array | float:
    value: Array | float = polynomial[-1]
    for coefficient in polynomial[-2::-1]:
        value = value * x + coefficient
    return value


def _decay(square: Array) -> Array:
    """`exp(-square)` in float32. XLA's is slower, as it guards digits that `square` has lost."""
    power = square * -math.log2(math.e)
    power = jnp.where(power < -127, -127, power)  # The bits of 2 ** -127 are those of zero.
    whole = jnp.rint(power)
    scale = lax.bitcast_convert_type((whole.astype(np.int32) + 127) << 23, np.float32)
    return scale * _evaluate(_POWER_OF_TWO, power - whole)
