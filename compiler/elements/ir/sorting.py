"""Sort and group the large integer arrays that tracing and scheduling work on."""

from typing import NamedTuple

import numpy as np


def stable_order(keys: np.ndarray) -> np.ndarray:
    """A stable argsort of non-negative integers. NumPy sorts values several times as fast."""
    bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + bits > 63:
        return np.argsort(keys, kind="stable")
    packed = np.left_shift(keys, bits, dtype=np.int64) | np.arange(len(keys))
    packed.sort()
    return packed & ((1 << bits) - 1)


class Groups(NamedTuple):
    """Lanes sorted by a value."""

    members: np.ndarray  # one lane of each group
    numbers: np.ndarray  # each lane's group


def group(values: np.ndarray) -> Groups:
    """Group the rows that have the same bits."""
    if values.ndim > 1:
        rows = np.ascontiguousarray(values).reshape(len(values), -1)
        values = rows.view(f"V{rows[0].nbytes}")[:, 0]
    elif values.dtype.kind in "biu":
        low = int(values.min())
        span = int(values.max()) - low + 1
        if span <= 4 * len(values) + 1024:  # no need to sort
            codes = np.subtract(values, low, dtype=np.intp)
            members = np.full(span, -1)
            members[codes] = np.arange(len(values))
            present = members >= 0
            return Groups(members[present], (np.cumsum(present) - 1)[codes])
    else:
        values = values.view(f"i{values.itemsize}")
    _, members, numbers = np.unique(values, return_index=True, return_inverse=True)
    return Groups(members, numbers)
