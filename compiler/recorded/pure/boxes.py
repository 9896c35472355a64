"""Writes to parts of one tensor, kept aside until something needs the whole of it.

A loop that fills a tensor row by row then gives rows, and one that reads the row it has just
written carries that row. Neither carries the tensor.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from loopgrad.compiler.ir.graphs import Value

Box = tuple[range, ...]  # by axis


class Piece(NamedTuple):
    box: Box
    value: Value  # It may lack the axes of length 1.


class Pieces:
    """A grid holds the number of each cell's last piece. It is flat along axes that none cuts."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape, self._grid = shape, np.zeros((1,) * len(shape), np.int32)
        self._pieces: dict[int, Piece] = {}
        self._count = 0
        self.overlap = False

    def __iter__(self) -> Iterator[Piece]:
        return iter(self._pieces.values())

    @property
    def cover_all(self) -> bool:
        return bool(self._grid.all())

    def add(self, piece: Piece) -> None:
        cuts = zip(piece.box, self._shape, self._grid.shape, strict=True)
        shape = tuple(n if len(span) < n else had for span, n, had in cuts)
        if shape != self._grid.shape:
            grid, self._grid = self._grid, np.zeros(shape, np.int32)
            if self._pieces:
                self._grid[...] = grid
        cells = self._cells(piece.box)
        if last := int(cells.max()):
            if cells.min() == last and self._pieces[last].box == piece.box:
                del self._pieces[last]
            else:
                self.overlap = True
        self._count += 1
        self._pieces[self._count], cells[...] = piece, self._count

    def touch(self, box: Box) -> bool:
        return bool(self._cells(box).any())

    def holder(self, box: Box) -> Piece | None:
        """The piece that gives every cell of a box, if there is one."""
        cells = self._cells(box)
        return self._pieces.get(int(cells.max())) if cells.min() == cells.max() else None

    def _cells(self, box: Box) -> np.ndarray:
        spans = zip(box, self._grid.shape, strict=True)
        return self._grid[
            *[slice(s.start, s.stop, s.step) if n > 1 else slice(1) for s, n in spans]
        ]


def within(box: Box, outer: Box) -> Box:
    """A box, counted from the corner of one that holds it."""
    return tuple(
        range(big.index(span[0]), big.index(span[-1]) + 1, max(1, span.step // big.step))
        for span, big in zip(box, outer, strict=True)
    )
