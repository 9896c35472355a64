"""Neighborhood attention (Hassani et al. 2023), and its dilated form."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from loopgrad.ops.pieces import multilinear
from loopgrad.ops.pieces.checks import check_entries, check_shape, per_axis
from loopgrad.ops.pieces.dtypes import check_real, promote, widen
from loopgrad.ops.pieces.images import reshape_images
from loopgrad.ops.pieces.permute import permute
from loopgrad.ops.pieces.sampler import Sampler


class Axis(NamedTuple):
    length: int
    size: int  # of a window
    dilation: int

    def starts(self) -> np.ndarray:
        """Each position's first neighbour. A window keeps to the positions of its remainder."""
        step, remainder = np.divmod(np.arange(self.length), self.dilation)
        steps = -(-(self.length - remainder) // self.dilation)
        return np.clip(step - self.size // 2, 0, steps - self.size) * self.dilation + remainder


def neighborhood_attention(q: Array, k: Array, v: Array, size: Any, dilation: Any) -> Array:
    """The kernel of `loopgrad.neighborhood_attention`."""
    return _attend(q, k, v, check_neighborhood_attention(q, k, v, size, dilation))


def check_neighborhood_attention(
    q: Array, k: Array, v: Array, size: Any, dilation: Any
) -> tuple[Axis, ...]:
    if q.ndim not in (4, 5, 6) or q.shape[-1] == 0:
        raise ValueError(
            f"`q` has shape {q.shape}, but it needs (batch, *spatial, heads, channels), with one "
            "to three spatial axes and at least one channel. Reshape it, keeping axes of size 1."
        )
    check_shape("k", k, q.shape, f"`q` has shape {q.shape}")
    check_shape("v", v, (*q.shape[:-1], *v.shape[-1:]), f"`q` has shape {q.shape}")
    check_real(q=q, k=k, v=v)
    lengths = tuple(map(int, q.shape[1:-2]))
    sizes, dilations = (
        per_axis(*x, len(lengths)) for x in (("size", size), ("dilation", dilation))
    )
    axes = tuple(map(Axis, lengths, sizes, dilations))
    if any(axis.size * axis.dilation > axis.length for axis in axes):
        raise ValueError(
            f"`size` {sizes} times `dilation` {dilations} does not fit the spatial shape "
            f"{lengths} of `q`. Use a smaller window, or pad the input."
        )
    check_entries(q.shape[1:-1])
    return axes


def neighbours(axes: tuple[Axis, ...]) -> tuple[np.ndarray, np.ndarray]:
    """As flat pixels: each position's first neighbour, and how far from it each of them lies."""
    lengths = [axis.length for axis in axes]
    steps = (np.arange(axis.size) * axis.dilation for axis in axes)
    firsts, offsets = (
        np.ravel_multi_index(np.ix_(*each), lengths) for each in (map(Axis.starts, axes), steps)
    )
    return firsts.ravel().astype(np.int32), offsets.ravel()


@functools.partial(jax.jit, static_argnums=3)
def _attend(q: Array, k: Array, v: Array, axes: tuple[Axis, ...]) -> Array:
    """A position's head is both a point and a row, so nothing is transposed."""
    q, k, v = promote(q=q, k=k, v=v)
    heads, rows, (firsts, offsets) = q.shape[-2], math.prod(q.shape[1:-1]), neighbours(axes)
    queries, keys, values = (reshape_images(widen(x), rows, x.shape[-1]) for x in (q, k, v))
    head = lax.broadcasted_iota(np.int32, (len(firsts), heads), 1)
    first = (jnp.asarray(firsts)[:, None] * heads + head).reshape(1, rows, 1)
    first = first + jnp.zeros_like(queries[..., :1], np.int32)
    sampler = Sampler(rows, tuple((offsets * heads).tolist()))
    scores = multilinear.apply(sampler, keys, queries, first, slot=1) * q.shape[-1] ** -0.5
    # A CPU's reductions are slow along any axis but the last.
    shares = permute(jax.nn.softmax(permute(scores[..., 0], (1, 2, 0))), (2, 0, 1))
    y = multilinear.apply(sampler, values, shares[..., None], first)
    return reshape_images(y, *v.shape[1:]).astype(v.dtype)
