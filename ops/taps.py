"""The table that says which pixel each tap of each position reads."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from loopgrad.ops.checks import per_axis, positive_int
from loopgrad.ops.gather import Gather
from loopgrad.ops.sphere import sphere_taps
from loopgrad.ops.table_input import checked_indices, numeric_array, ring_array

# The patch row and column of a ring table's eight taps: from below the centre, anticlockwise.
_RING_ROWS = (2, 2, 1, 0, 0, 0, 1, 2)
_RING_COLUMNS = (1, 2, 2, 2, 1, 0, 0, 0)

# Kernels index with int32.
_MOST_ENTRIES = 2**31 - 1


class TapTable:
    """Which pixel each tap of each output position reads. Immutable, and tied to no device.

    `rows` and `cols` have shape (height, width, kernel height, kernel width): tap (p, q) of
    position (i, j) reads pixel `(rows[i, j, p, q], cols[i, j, p, q])`. The image has the
    positions' height and width, unless `image_shape` gives another, as for a stride.

    >>> i, j, p, q = np.indices((4, 6, 2, 2))
    >>> TapTable(2 * i + p, 2 * j + q, image_shape=(8, 12))
    TapTable(image_shape=(8, 12), output_shape=(4, 6), kernel_size=(2, 2))
    """

    def __init__(self, rows: Any, cols: Any, image_shape: Sequence[int] | None = None) -> None:
        rows, cols = numeric_array("rows", rows), numeric_array("cols", cols)
        if rows.ndim != 4 or rows.shape != cols.shape or rows.size == 0:
            raise ValueError(
                f"`rows` has shape {rows.shape} and `cols` {cols.shape}. Give both the same "
                "non-empty shape (height, width, kernel height, kernel width)."
            )
        shape = rows.shape[:2] if image_shape is None else image_shape
        height, width = per_axis("image_shape", shape, 2)
        _check_size((height, width))
        _check_size(rows.shape)
        rows = checked_indices("rows[{}, {}, {}, {}]", rows, height, "row")
        cols = checked_indices("cols[{}, {}, {}, {}]", cols, width, "column")
        self._image_shape = (height, width)
        self._shape = rows.shape
        self._by_tap = Gather((rows * width + cols).transpose(2, 3, 0, 1).ravel(), height * width)

    @classmethod
    def from_ring(cls, ring: Any) -> "TapTable":
        """A 3x3 table from the eight taps around each pixel; the centre reads the pixel itself.

        `ring` is a dict of 2x8 matrices keyed by (row, column), or an array, a tensor or lists
        of shape (height, width, 2, 8). A matrix holds the taps' columns, then their rows. The
        taps go anticlockwise from the one below the centre.

        >>> taps = TapTable.from_ring({(0, 0): [[1] * 8, [0] * 8], (0, 1): [[0] * 8, [0] * 8]})
        >>> taps.cols[0, 0].tolist()
        [[1, 1, 1], [1, 0, 1], [1, 1, 1]]
        """
        array = ring_array(ring)
        height, width = array.shape[:2]
        rows, cols = np.indices((height, width, 3, 3), np.int32)[:2]
        around = np.s_[:, :, _RING_ROWS, _RING_COLUMNS]
        cols[around] = checked_indices("ring[{}, {}][0, {}]", array[:, :, 0], width, "column")
        rows[around] = checked_indices("ring[{}, {}][1, {}]", array[:, :, 1], height, "row")
        return cls(rows, cols)

    @classmethod
    def sphere(cls, h: int, w: int, kernel_size: int | Sequence[int] = 3) -> "TapTable":
        """SphereNet's tangent-plane taps on an equirectangular image, at the nearest pixel.

        Taps are neighbours at the equator, spread out towards the poles, and wrap around.

        >>> taps = TapTable.sphere(30, 60)
        >>> taps.cols[15, 0, 1].tolist(), taps.cols[2, 0, 1].tolist()
        ([59, 0, 1], [56, 0, 4])
        """
        h, w = positive_int("h", h), positive_int("w", w)
        sizes = per_axis("kernel_size", kernel_size, 2)
        if any(size % 2 == 0 for size in sizes):
            raise ValueError(f"`kernel_size` is {kernel_size}, which has no centre. Make it odd.")
        _check_size((h, w, *sizes))
        return cls(*sphere_taps(h, w, sizes))

    @property
    def image_shape(self) -> tuple[int, int]:
        """The height and width of the images that the table reads."""
        return self._image_shape

    @property
    def output_shape(self) -> tuple[int, int]:
        """The height and width of the grid of positions."""
        return self._shape[0], self._shape[1]

    @property
    def kernel_size(self) -> tuple[int, int]:
        """The height and width of one position's patch of taps."""
        return self._shape[2], self._shape[3]

    @property
    def rows(self) -> np.ndarray:
        """A copy of the row that each tap reads."""
        return self._pixels // self._image_shape[1]

    @property
    def cols(self) -> np.ndarray:
        """A copy of the column that each tap reads."""
        return self._pixels % self._image_shape[1]

    @property
    def _pixels(self) -> np.ndarray:
        by_tap = self._by_tap.index.reshape(*self.kernel_size, *self.output_shape)
        return by_tap.transpose(2, 3, 0, 1)

    @functools.cached_property
    def _by_patch(self) -> Gather:
        """The reads in the order of the expanded image. `_by_tap` has one whole plane per tap."""
        return Gather(self._pixels.transpose(0, 2, 1, 3).ravel(), self._by_tap.sources)

    @property
    def _key(self) -> tuple[Any, ...]:
        return self._by_tap, self._shape, self._image_shape

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TapTable) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> tuple[Any, ...]:
        # The stored form is the constructor's arguments, so it outlives any change of fields.
        return type(self), (self.rows, self.cols, self.image_shape)

    def __repr__(self) -> str:
        return (
            f"TapTable(image_shape={self.image_shape}, output_shape={self.output_shape}, "
            f"kernel_size={self.kernel_size})"
        )


def check_taps(taps: Any) -> None:
    """Require a `TapTable`."""
    if not isinstance(taps, TapTable):
        raise TypeError(
            f"`taps` is a {type(taps).__name__}, not a TapTable. Build one once, with "
            "TapTable.from_ring(ring), TapTable.sphere(h, w) or TapTable(rows, cols)."
        )


def _check_size(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > _MOST_ENTRIES:
        raise ValueError(
            f"A table or image of shape {shape} is past the limit of {_MOST_ENTRIES:,} entries. "
            "Split the image into parts, each with its own table."
        )
