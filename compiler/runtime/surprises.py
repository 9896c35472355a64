"""Notice results that are not finite, which XLA may give where torch does not.

On a CPU, XLA takes a subnormal number for zero. A logarithm or a division then turns that last
digit into an infinity, so such a result is compared with torch's before it is trusted.
"""

import math
from collections.abc import Hashable, Iterable

import torch
from torch import Tensor


def surprise(results: Iterable[Tensor], inputs: Iterable[Tensor]) -> Hashable:
    """Which tensors hold NaN and which an infinity, or None if every result is finite.

    Results on a GPU are not looked at: XLA keeps subnormals there, and a look would wait.
    """
    with torch.no_grad():
        found = tuple(map(_kinds, results))
        return (found, tuple(map(_kinds, inputs))) if any(map(any, found)) else None


def have_same_surprises(ours: Tensor, theirs: Tensor) -> bool:
    return ours.isnan().equal(theirs.isnan()) and ours.isinf().equal(theirs.isinf())


def _kinds(x: Tensor) -> tuple[bool, bool]:
    """A sum is the quickest look at every value."""
    if not (x.is_cpu and x.is_floating_point() and x.itemsize > 1) or math.isfinite(x.sum()):
        return False, False
    return bool(x.isnan().any()), bool(x.isinf().any())
