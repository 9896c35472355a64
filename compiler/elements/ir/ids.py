"""Ids, and tables of them.

Each scalar of a trace has a number, its id, and a tensor is a table of ids. So moving, viewing and
overwriting data only moves ids.
"""

import numpy as np

ZERO = 0  # the id of zero, in every dtype
PAD = 1  # the id of whatever harmless value fills a table up
FIRST = 2
CUT = 1 << 30  # added to an id whose value is read without its gradient
MOST_VALUES = 1 << 28


def without_broadcasts(table: np.ndarray) -> np.ndarray:
    """The table with one entry along each axis that NumPy has broadcast."""
    if 0 not in table.strides:
        return table
    return table[(..., *(slice(None if stride else 1) for stride in table.strides))]


def spread(table: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """`np.broadcast_to`, which is slow even when it has nothing to do."""
    return table if table.shape == shape else np.broadcast_to(table, shape)


def translate(table: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Replace each id by its entry in `new`. Cuts and broadcasts stay."""
    lean = without_broadcasts(table)
    if lean.size and lean.max() >= CUT:
        return spread(new.take(lean & ~CUT) | (lean & CUT), table.shape)
    return spread(np.asarray(new.take(lean)), table.shape)
