"""Weighted sums of reads through a fixed table."""

import hashlib

import jax.numpy as jnp
import numpy as np
from jax import Array

from loopgrad.ops.fused.tasks import Span, part
from loopgrad.ops.pieces.blocking import sum_unrolled
from loopgrad.ops.pieces.dtypes import widen
from loopgrad.ops.pieces.gather import FixedMap, Gather, take
from loopgrad.ops.pieces.plane_loops import Taps


class Blend(FixedMap):
    """As a `Gather`, but each output is a sum of sources with constant weights.

    `index` and `weights` are (terms, outputs).
    """

    def __init__(self, index: np.ndarray, weights: np.ndarray, sources: int) -> None:
        self._gather, self._weights = Gather(index.ravel(), sources), weights
        self.sources, self.outputs = sources, index.shape[1]
        self._key = (self._gather, weights.shape, hashlib.sha256(weights.tobytes()).digest())

    def __repr__(self) -> str:
        return f"Blend({self._gather})"

    def read(self, x: Array, axis: int = -1) -> Array:
        wide, index = widen(x), self._gather.index.reshape(self._weights.shape)
        terms = jnp.asarray(index), jnp.asarray(self._weights, wide.dtype)
        total = sum_unrolled(lambda i, w: _scaled(take(wide, i, axis), w, axis), *terms)
        return total.astype(x.dtype)

    def taps(self, span: Span) -> Taps:
        index, weights = self._gather.index.reshape(self._weights.shape), self._weights
        return part(jnp.asarray(index), None, span), part(jnp.asarray(weights), None, span)

    def sum_readers(self, y: Array, axis: int = -1) -> Array:
        wide = widen(y)

        def term(readers: np.ndarray) -> Array:
            weights = jnp.asarray(self._weights.take(readers), wide.dtype)
            return _scaled(take(wide, readers % self.outputs, axis), weights, axis)

        return self._gather.inverse.total(term, axis)


def _scaled(values: Array, weights: Array, axis: int) -> Array:
    return values * jnp.broadcast_to(weights[..., *(None,) * (-1 - axis)], values.shape)
