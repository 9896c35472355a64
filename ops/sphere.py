"""The taps of SphereNet (Coors, Condurache and Geiger, 2018) on an equirectangular image."""

import numpy as np


def sphere_taps(
    height: int, width: int, kernel_size: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """The nearest row and column of every tap, each (height, width, *kernel_size).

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

    rows = np.clip(np.rint((np.pi / 2 - latitude) / row_step - 0.5), 0, height - 1)
    # Rounding the offset, not the column, keeps all pixels of a row exact shifts of each other.
    offsets = np.rint(longitude / column_step)
    columns = (np.arange(width).reshape(-1, 1, 1) + offsets) % width
    return np.broadcast_to(rows, columns.shape).astype(np.int32), columns.astype(np.int32)
