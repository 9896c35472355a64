"""Dot products of listed pairs of rows, as in a cost volume or the scores of a graph's edges.

Gathering both sides would hold a row for every pair. On a CPU, pieces stay in the cache instead.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from loopgrad.ops.pieces.blocking import map_in_steps
from loopgrad.ops.pieces.dtypes import widen
from loopgrad.ops.pieces.gather import Gather, take

_ELEMENTS_PER_PIECE = 1 << 17


@dataclass(frozen=True)
class PairedDots:
    """The slots are two arrays (rows, planes, terms), and the products (pairs, planes)."""

    left: Gather
    right: Gather
    slots = 3

    def solve(self, slot: int, others: Sequence[Array], blocked: bool) -> Array:
        x, y = map(widen, others)
        if slot == 2:
            tables = self.left.index, self.right.index
            dots = _by_pieces(
                lambda i, j: (take(x, i, -3) * take(y, j, -3)).sum(-1), tables, x, blocked
            )
            return dots.astype(others[0].dtype)

        def weighted_sum(pairs: Array, partners: Array) -> Array:
            # A select, because a product with zero would let a NaN through the padding.
            terms = take(x, partners, -3) * take(y, jnp.maximum(pairs, 0), -2)[..., None]
            return jnp.where((pairs >= 0)[..., None, None], terms, 0).sum(1)

        solved, other = (self.left, self.right) if slot == 0 else (self.right, self.left)
        sums = [
            _by_pieces(weighted_sum, (pairs.T, other.index[pairs.T]), x, blocked)
            for pairs in solved.inverse.buckets
        ]
        return take(jnp.concatenate(sums), solved.inverse.places, -3).astype(others[0].dtype)


def _by_pieces(
    fn: Callable[..., Array], tables: Sequence[np.ndarray], source: Array, blocked: bool
) -> Array:
    """Apply `fn` to the tables, each of whose entries reads one row of `source`."""
    step = max(1, _ELEMENTS_PER_PIECE // max(1, tables[0][0].size * source[0].size))
    return map_in_steps(fn, *map(jnp.asarray, tables), step=step) if blocked else fn(*tables)
