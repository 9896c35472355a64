"""Recognise a sum of products as dot products of rows that many of them share."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from loopgrad.compiler.elements.lower.tables import factor
from loopgrad.ops.pieces import multilinear
from loopgrad.ops.pieces.gather import Gather
from loopgrad.ops.pieces.pairs import PairedDots
from loopgrad.ops.pieces.shifts import match_windows
from loopgrad.ops.pieces.window import Band

# With less than this, the gathered rows fit in the cache anyway, or are too short to pay.
_FEWEST_PRODUCTS, _SHORTEST_ROW, _FEWEST_USES = 1 << 16, 8, 4
_MOST_DIAGONALS, _MOST_WASTE = 512, 2


@dataclass(frozen=True, eq=False)
class Dots:
    """The tables of each side's distinct rows, (rows, planes, terms), and how they pair up."""

    tables: tuple[np.ndarray, ...]
    form: Callable[[Array, Array], Array]

    def __call__(self, *sides: Array) -> Array:
        pairs = zip(sides, self.tables, strict=True)
        return self.form(*(jnp.broadcast_to(x, t.shape) for x, t in pairs))


def find_dots(left: np.ndarray, right: np.ndarray) -> Dots | None:
    """Both tables are (pairs, planes, terms)."""
    if left.size < _FEWEST_PRODUCTS or left[0].size < _SHORTEST_ROW:
        return None
    factors = [factor(side[:, 0, 0])[0] for side in (left, right)]
    if all(stride is not None for side_factors in factors for _, stride in side_factors):
        return None  # Affine tables are broadcasts, which XLA fuses.
    tables, rows = [], []
    for side in (left, right):
        _, firsts, index = np.unique(side[:, 0, 0], return_index=True, return_inverse=True)
        if len(firsts) * _FEWEST_USES > len(side) or not np.array_equal(side[firsts][index], side):
            return None
        tables.append(side[firsts])
        rows.append(Gather(index, len(firsts)))
    paired = functools.partial(multilinear.apply, PairedDots(*rows))
    return Dots(tuple(tables), _along_diagonals(*rows) or paired)


def _along_diagonals(left: Gather, right: Gather) -> Callable[[Array, Array], Array] | None:
    """In a cost volume, the pairs nearly fill a few diagonals. Each is a product of two slices."""
    distances, which = np.unique(right.index - left.index, return_inverse=True)
    cells = len(distances) * left.sources
    if len(distances) > _MOST_DIAGONALS or cells > _MOST_WASTE * left.index.size:
        return None
    band = Band.along(right.sources, left.sources, tuple(distances.tolist()))
    wanted = Gather(which * left.sources + left.index, cells)

    def form(*sides: Array) -> Array:
        y, x = (side.transpose(1, 2, 0)[None] for side in sides)
        return multilinear.apply(wanted, match_windows(band, x, y).reshape(-1, cells)).T

    return form
