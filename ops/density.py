"""A Gaussian kernel density estimate in memory linear in its inputs."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from loopgrad.ops.blocking import sum_in_steps
from loopgrad.ops.checks import check_rank
from loopgrad.ops.dtypes import promote, widen

# How many (sample, point) pairs one step holds: a CPU's cache, or enough to fill a GPU.
_PAIRS_ON_CPU = 1 << 19
_PAIRS_ELSEWHERE = 1 << 24
_FEWEST_SAMPLES = 8


def kde(samples: Array, points: Array, bandwidth: Array) -> Array:
    """The kernel of `loopgrad.kde`. It gives NaN for a bandwidth that is not positive."""
    check_rank("samples", samples, "samples")
    check_rank("points", points, "points")
    if samples.shape[0] == 0:
        raise ValueError("`samples` is empty, so it has no density. Pass at least one sample.")
    if bandwidth.shape not in ((), (1,)):
        raise ValueError(f"`bandwidth` has shape {bandwidth.shape}. Pass one positive number.")
    if any(jnp.iscomplexobj(x) for x in (samples, points, bandwidth)):
        raise TypeError(
            f"`samples`, `points` and `bandwidth` are {samples.dtype}, {points.dtype} and "
            f"{bandwidth.dtype}, but a density needs real numbers. Pass their real parts."
        )
    return _estimate(samples, points, bandwidth)


@jax.jit
def _estimate(samples: Array, points: Array, bandwidth: Array) -> Array:
    samples, points = promote(samples=samples, points=points)
    dtype = points.dtype
    samples, points = widen(samples), widen(points)
    bandwidth = bandwidth.reshape(()).astype(points.dtype)
    scale = jnp.where(bandwidth > 0, math.sqrt(0.5), math.nan) / bandwidth
    bells = lax.platform_dependent(
        samples,
        points,
        scale,
        cpu=functools.partial(_sum_bells, pairs=_PAIRS_ON_CPU),
        default=functools.partial(_sum_bells, pairs=_PAIRS_ELSEWHERE),
    )
    count = jnp.asarray(samples.shape[0], points.dtype)
    return (bells * (scale / count / math.sqrt(math.pi))).astype(dtype)


def _sum_bells(samples: Array, points: Array, scale: Array, pairs: int) -> Array:
    @jax.checkpoint  # Backward computes a step's pairs again, where it would have kept them all.
    def part(some: Array) -> Array:
        # Subtracting before scaling keeps the digits of data far from zero.
        z = (points[None, :] - some[:, None]) * scale
        # XLA's CPU reduction is slower than this product with ones.
        return jnp.matmul(jnp.ones_like(some), jnp.exp(-z * z), precision="highest")

    if not all(isinstance(x.shape[0], int) for x in (samples, points)):
        return part(samples)  # A symbolic size gives no count of steps.
    return sum_in_steps(part, samples, step=max(_FEWEST_SAMPLES, pairs // max(1, points.shape[0])))
