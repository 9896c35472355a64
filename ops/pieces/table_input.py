"""Read index tables in the forms in which users hold them."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np


def numeric_array(name: str, value: Any) -> np.ndarray:
    """An array of ints or floats from an array, a tensor on any device, or nested lists."""
    try:
        array = np.asarray(_on_host(value))
    except ValueError as error:
        raise ValueError(
            f"`{name}` is ragged: {error} Give every pixel the same number of taps."
        ) from None
    if array.dtype.kind not in "iuf":
        raise TypeError(
            f"`{name}` is a {type(value).__name__} that holds {array.dtype} values. "
            "Pass pixel indices as an array, a tensor or nested lists of whole numbers."
        )
    return array


def checked_indices(name: str, array: np.ndarray, size: int, axis: str) -> np.ndarray:
    """`array` as int32, once every entry is a whole number in `range(size)`.

    `name` is a format string that gets the position of the first bad entry.
    """

    def first(bad: np.ndarray) -> str:
        position = tuple(np.argwhere(bad)[0].tolist())
        return f"`{name.format(*position)}` is {array[position]}"

    if array.dtype.kind == "f":
        fractional = ~np.isfinite(array) | (array != np.rint(array))
        if fractional.any():
            raise ValueError(
                f"{first(fractional)}, which is not a whole number. "
                "Round the table to the nearest pixel, as with np.rint."
            )
    outside = (array < 0) | (array >= size)
    if outside.any():
        raise IndexError(
            f"{first(outside)}, but the image's {axis}s are 0 to {size - 1}. Wrap the taps "
            f"(% {size}) or clip them, and check that rows and columns are not swapped."
        )
    return array.astype(np.int32)


def constant_weights(weights: Any, shape: tuple[int, ...]) -> np.ndarray:
    """A table's weights, as a float64 copy."""
    if getattr(weights, "requires_grad", False):
        raise ValueError(
            "`weights` requires grad, but a table's weights are constants. Pass them detached, or "
            "use loopgrad.remap, which is differentiable in its weights."
        )
    array = numeric_array("weights", weights).astype(np.float64)
    if array.shape != shape or not np.isfinite(array).all():
        raise ValueError(
            f"`weights` has shape {array.shape} and {np.sum(~np.isfinite(array))} entries that are "
            f"not finite. Pass finite numbers, in the shape of `rows`: {shape}."
        )
    return array


def ring_array(ring: Any) -> np.ndarray:
    """A ring table as an array of shape (height, width, 2, 8)."""
    if isinstance(ring, np.ndarray) and ring.shape == ():
        ring = ring.item()  # np.load hands a saved dict back inside an array
    array = _stack_by_pixel(ring) if isinstance(ring, Mapping) else numeric_array("ring", ring)
    if array.ndim != 4 or array.shape[2:] != (2, 8) or array.size == 0:
        raise ValueError(
            f"`ring` has shape {array.shape}, but a ring table is (height, width, 2, 8): for each "
            "pixel, the columns and then the rows of its eight taps. Reshape or transpose it."
        )
    return array


def _on_host(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_on_host(item) for item in value]
    if isinstance(value, np.ndarray) and value.dtype == object:
        return _on_host(value.tolist())
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        return (tensor.double() if tensor.is_floating_point() else tensor).numpy()
    return value


def _is_pixel(key: Any) -> bool:
    return (
        isinstance(key, tuple)
        and len(key) == 2
        and all(isinstance(i, numbers.Real) and float(i) >= 0 and i % 1 == 0 for i in key)
    )


def _stack_by_pixel(ring: Mapping[Any, Any]) -> np.ndarray:
    if not ring:
        raise ValueError("`ring` is an empty dict. Give it an entry for every (row, column).")
    for key in ring:
        if not _is_pixel(key):
            raise ValueError(
                f"`ring` has the key {key!r}. Key it by (row, column) tuples, counted from 0."
            )
    height, width = (int(max(axis)) + 1 for axis in zip(*ring, strict=True))
    entries = []
    for n in range(height * width):
        pixel = divmod(n, width)
        if pixel not in ring:
            raise ValueError(
                f"`ring` has no entry for pixel {pixel}, though its keys span a {height}x{width} "
                "image. Give it an entry for every (row, column), counted from 0."
            )
        entry = numeric_array(f"ring[{pixel}]", ring[pixel])
        if entry.shape != (2, 8):
            raise ValueError(
                f"`ring[{pixel}]` has shape {entry.shape}. Make it (2, 8): the columns and then "
                "the rows of the pixel's eight taps."
            )
        entries.append(entry)
    return np.reshape(entries, (height, width, 2, 8))
