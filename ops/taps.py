"""The table that says which pixel each tap of each position reads."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from loopgrad.ops.pieces.blend import Blend
from loopgrad.ops.pieces.checks import (
    check_choice,
    check_entries,
    check_rank,
    per_axis,
    whole_number,
)
from loopgrad.ops.pieces.gather import FixedMap, Gather
from loopgrad.ops.pieces.table_input import (
    checked_indices,
    constant_weights,
    numeric_array,
    ring_array,
)
from loopgrad.ops.sphere import bilinear_taps, nearest_taps

# The patch row and column of a ring table's eight taps: from below the centre, anticlockwise.
_RING_ROWS = (2, 2, 1, 0, 0, 0, 1, 2)
_RING_COLUMNS = (1, 2, 2, 2, 1, 0, 0, 0)


class TapTable:
    """Which pixel each tap of each output position reads. Immutable, and tied to no device.

    `rows` and `cols` have shape (height, width, kernel height, kernel width): tap (p, q) of
    position (i, j) reads pixel `(rows[i, j, p, q], cols[i, j, p, q])`. The image has the
    positions' height and width, unless `image_shape` gives another, as for a stride.

    With `weights`, a tap is a weighted sum of pixels, which a fifth axis of all three arrays lists.

    >>> i, j, p, q = np.indices((4, 6, 2, 2))
    >>> TapTable(2 * i + p, 2 * j + q, image_shape=(8, 12))
    TapTable(image_shape=(8, 12), output_shape=(4, 6), kernel_size=(2, 2))
    """

    __module__ = "loopgrad"  # for pickles

    def __init__(
        self, rows: Any, cols: Any, image_shape: Sequence[int] | None = None, weights: Any = None
    ) -> None:
        rows, cols = numeric_array("rows", rows), numeric_array("cols", cols)
        if rows.ndim != 4 + (weights is not None) or rows.shape != cols.shape or rows.size == 0:
            raise ValueError(
                f"`rows` has shape {rows.shape} and `cols` {cols.shape}. Give both the same "
                "non-empty shape (height, width, kernel height, kernel width), and with `weights` "
                "a fifth axis for the pixels of a tap."
            )
        shape = rows.shape[:2] if image_shape is None else image_shape
        height, width = per_axis("image_shape", shape, 2)
        check_entries((height, width))
        check_entries(rows.shape)
        place = f"[{', '.join(['{}'] * rows.ndim)}]"
        rows = checked_indices("rows" + place, rows, height, "row")
        cols = checked_indices("cols" + place, cols, width, "column")
        self._image_shape = (height, width)
        self._pixels = rows * width + cols
        self._weights = None if weights is None else constant_weights(weights, rows.shape)
        self._by_position = self._reader(0, 1, 2, 3)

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
    def sphere(
        cls,
        h: int,
        w: int,
        kernel_size: int | Sequence[int] = 3,
        *,
        stride: int | Sequence[int] = 1,
        mode: Literal["nearest", "bilinear"] = "nearest",
    ) -> "TapTable":
        """SphereNet's tangent-plane taps on an equirectangular image.

        Taps are neighbours at the equator, spread out towards the poles, and wrap around. Each
        reads the nearest pixel, or blends the four around it. `stride` skips positions.

        >>> taps = TapTable.sphere(30, 60)
        >>> taps.cols[15, 0, 1].tolist(), taps.cols[2, 0, 1].tolist()
        ([59, 0, 1], [56, 0, 4])
        >>> TapTable.sphere(30, 60, stride=2, mode="bilinear").weights.shape
        (15, 30, 3, 3, 4)
        """
        h, w = whole_number("h", h), whole_number("w", w)
        sizes, strides = per_axis("kernel_size", kernel_size, 2), per_axis("stride", stride, 2)
        check_choice("mode", mode, "nearest", "bilinear")
        if any(size % 2 == 0 for size in sizes):
            raise ValueError(f"`kernel_size` is {kernel_size}, which has no centre. Make it odd.")
        check_entries((h, w, *sizes, *(4,) * (mode == "bilinear")))
        taps = (nearest_taps if mode == "nearest" else bilinear_taps)(h, w, sizes)
        rows, cols, *weights = (x[:: strides[0], :: strides[1]] for x in taps)
        return cls(rows, cols, (h, w), *weights)

    @property
    def image_shape(self) -> tuple[int, int]:
        """The height and width of the images that the table reads."""
        return self._image_shape

    @property
    def output_shape(self) -> tuple[int, int]:
        """The height and width of the grid of positions."""
        return self._pixels.shape[0], self._pixels.shape[1]

    @property
    def kernel_size(self) -> tuple[int, int]:
        """The height and width of one position's patch of taps."""
        return self._pixels.shape[2], self._pixels.shape[3]

    @property
    def rows(self) -> np.ndarray:
        """A copy of the row that each tap reads."""
        return self._pixels // self._image_shape[1]

    @property
    def cols(self) -> np.ndarray:
        """A copy of the column that each tap reads."""
        return self._pixels % self._image_shape[1]

    @property
    def weights(self) -> np.ndarray | None:
        """A copy of each pixel's share in its tap, or None if a tap is one pixel."""
        return None if self._weights is None else self._weights.copy()

    def _reader(self, *order: int) -> FixedMap:
        pixels = math.prod(self._image_shape)
        if self._weights is None:
            return Gather(self._pixels.transpose(order).ravel(), pixels)
        index, weights = (
            x.transpose(4, *order).reshape(x.shape[4], -1) for x in (self._pixels, self._weights)
        )
        return Blend(index, weights, pixels)

    @functools.cached_property
    def _by_patch(self) -> FixedMap:
        """The reads in the order of the expanded image."""
        return self._reader(0, 2, 1, 3)

    @property
    def _key(self) -> tuple[Any, ...]:
        return self._by_position, self._pixels.shape, self._image_shape

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TapTable) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> tuple[Any, ...]:
        # The stored form is the constructor's arguments, so it outlives any change of fields.
        return type(self), (self.rows, self.cols, self.image_shape, self.weights)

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


def check_image(x: Array, taps: TapTable) -> None:
    """Require images that the table can read."""
    check_rank("x", x, "batch", "channels", "height", "width")
    if x.shape[2:] != taps.image_shape:
        raise ValueError(
            f"`x` has height and width {x.shape[2:]}, but `taps` reads images of "
            f"{taps.image_shape}. Resize `x`, or build a table for its size."
        )
    if taps._weights is not None and not jnp.issubdtype(x.dtype, jnp.inexact):
        raise TypeError(f"`x` is {x.dtype}, but `taps` blends pixels. Cast to float32 first.")
