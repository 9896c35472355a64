"""A gather through a fixed table, whose transpose is a gather too.

Autodiff would transpose it to a scatter, which is slow on a CPU and unrepeatable on a GPU.
Instead each source sums its readers, listed in an inverse table that is built once on the host.
"""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from loopgrad.ops.dtypes import accumulator, widen

# Up to this fan-in, a chain of additions fuses into one pass. XLA's CPU reduction is slower,
# but its code does not grow with the fan-in.
_LONGEST_CHAIN = 24


@dataclass(frozen=True)
class Inverse:
    """The readers of each source, in buckets of sources with a similar number of them."""

    buckets: tuple[np.ndarray, ...]  # each (fan-in, sources), padded with -1
    places: np.ndarray  # where each source stands among the buckets' columns


class Gather:
    """Which of `sources` elements each output reads. A linear form on the last axis.

    `index` is flat and in range, or -1 for a zero. Tables compare by content, so equal ones
    share their kernels.
    """

    slots = 2

    def __init__(self, index: np.ndarray, sources: int) -> None:
        self.index = np.array(index, np.int32)
        self.sources = sources
        self._key = (hashlib.sha256(self.index.tobytes()).digest(), sources)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Gather) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"Gather({self.index.size} from {self.sources})"

    def read(self, x: Array) -> Array:
        """(..., sources) to (..., outputs)."""
        return _take_or_zero(x, self.index)

    def sum_readers(self, y: Array) -> Array:
        """The transpose of `read`: (..., outputs) to (..., sources), in the dtype for sums."""
        sums = [_sum_columns(y, bucket) for bucket in self.inverse.buckets]
        if len(sums) == 1:
            return sums[0]
        return take(jnp.concatenate(sums, axis=-1), self.inverse.places)

    def solve(self, slot: int, others: Sequence[Array], blocked: bool) -> Array:
        """The slots are (sources, outputs). One fused pass needs no blocking."""
        (x,) = others
        return self.read(x) if slot == 1 else self.sum_readers(x).astype(x.dtype)

    @functools.cached_property
    def inverse(self) -> Inverse:
        counts = np.bincount(self.index + 1, minlength=self.sources + 1)
        readers = np.argsort(self.index, kind="stable").astype(np.int32)
        fan_in, starts = counts[1:], np.cumsum(counts)[:-1]
        groups = _group_by_fan_in(fan_in)
        buckets = []
        for group in groups:
            nth = np.arange(fan_in[group].max())[:, None]
            listed = readers.take(starts[group] + nth, mode="clip")
            buckets.append(np.where(nth < fan_in[group], listed, -1))
        return Inverse(tuple(buckets), np.argsort(np.concatenate(groups)).astype(np.int32))


@dataclass(frozen=True)
class RowGather:
    """A `Gather` on the first axis of a matrix."""

    gather: Gather
    slots = 2

    def solve(self, slot: int, others: Sequence[Array], blocked: bool) -> Array:
        (x,) = others
        return jax.vmap(lambda y: self.gather.solve(slot, [y], blocked), 1, 1)(x)


def take(x: Array, index: np.ndarray | Array) -> Array:
    """`x[..., index]` for an index that is known to be in range."""
    return x.at[..., index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _take_or_zero(x: Array, index: np.ndarray) -> Array:
    if index.min(initial=0) >= 0:
        return take(x, index)
    # A select, because a product with zero would let a NaN through.
    values = take(x, np.maximum(index, 0))
    return jnp.where(jnp.broadcast_to(index >= 0, values.shape), values, jnp.zeros((), x.dtype))


def _group_by_fan_in(fan_in: np.ndarray) -> list[np.ndarray]:
    """Split the sources so that padding a group to its largest fan-in adds a quarter at most."""
    order = np.argsort(-fan_in, kind="stable")
    groups = []
    while order.size:
        counts = fan_in[order]
        padded = counts[0] * np.arange(1, order.size + 1)
        size = np.count_nonzero(padded <= 1.25 * np.cumsum(counts))
        groups.append(np.sort(order[:size]))
        order = order[size:]
    return groups


def _sum_columns(y: Array, bucket: np.ndarray) -> Array:
    def read(readers: np.ndarray) -> Array:
        return widen(_take_or_zero(y, readers))

    if len(bucket) > _LONGEST_CHAIN:
        return read(bucket.T).sum(-1)
    if len(bucket) == 0:
        unread = take(y, np.zeros(bucket.shape[1], np.int32))
        return jnp.zeros_like(unread, accumulator(y.dtype))
    return functools.reduce(jnp.add, map(read, bucket))
