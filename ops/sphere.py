"""The taps of SphereNet (Coors, Condurache and Geiger, 2018) on an equirectangular image."""

from collections.abc import Sequence

import numpy as np


def nearest_taps(height: int, width: int, kernel_size: tuple[int, ...]) -> Sequence[np.ndarray]:
    """The nearest row and column of every tap, each (height, width, *kernel_size)."""
    rows, offsets = _places(height, width, kernel_size)
    return _pixels(np.rint(rows), np.rint(offsets), height, width)


def bilinear_taps(height: int, width: int, kernel_size: tuple[int, ...]) -> Sequence[np.ndarray]:
    """The rows, columns and weights of the four pixels around every tap, on a further axis."""
    # Rounding puts the taps that hit a pixel exactly on it.
    rows, offsets = (x.round(12)[..., None] for x in _places(height, width, kernel_size))
    top, left = np.floor(rows) + np.array([0, 0, 1, 1]), np.floor(offsets) + np.array([0, 1, 0, 1])
    weights = (1 - abs(rows - top)) * (1 - abs(offsets - left))
    return np.broadcast_arrays(*_pixels(top, left, height, width), weights)


def _pixels(rows: np.ndarray, offsets: np.ndarray, height: int, width: int) -> Sequence[np.ndarray]:
    """Whole offsets keep all pixels of a row exact shifts of each other."""
    columns = np.arange(width).reshape(-1, *(1,) * (offsets.ndim - 2))
    pixels = rows.clip(0, height - 1), (columns + offsets) % width
    return np.broadcast_arrays(*(x.astype(np.int32) for x in pixels))


def _places(height: int, width: int, kernel_size: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Each tap's row, and its columns from the centre: (height, 1, *kernel_size).

    SphereNet lays the pixel grid around the equator on a tangent plane and moves that plane to
    each pixel. That is the same as tilting the grid's directions by the pixel's latitude.
    """
    row_step, column_step = np.pi / height, 2 * np.pi / width
    down, right = np.indices(kernel_size) - np.reshape(kernel_size, (2, 1, 1)) // 2
    north = np.sin(-down * row_step)
    east = np.cos(down * row_step) * np.sin(right * column_step)
    out = np.cos(down * row_step) * np.cos(right * column_step)

    tilt = (np.pi / 2 - (np.arange(height) + 0.5) * row_step).reshape(-1, 1, 1, 1)
    latitude = np.arcsin(np.clip(out * np.sin(tilt) + north * np.cos(tilt), -1, 1))
    longitude = np.arctan2(east, out * np.cos(tilt) - north * np.sin(tilt))

    return (np.pi / 2 - latitude) / row_step - 0.5, longitude / column_step
