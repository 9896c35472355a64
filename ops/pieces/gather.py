"""A gather through a fixed table, whose transpose is a gather too.

Autodiff would transpose it to a scatter, which is slow on a CPU and unrepeatable on a GPU.
Instead each source sums its readers, listed in an inverse table that is built once on the host.
"""

import abc
import functools
import hashlib
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from loopgrad.ops.fused.tasks import Span, part
from loopgrad.ops.pieces.blocking import sum_of
from loopgrad.ops.pieces.dtypes import widen
from loopgrad.ops.pieces.plane_loops import PlaneLoops, Taps

# Up to this fan-in, a chain of additions fuses into one pass. XLA's CPU reduction is slower,
# but its code does not grow with the fan-in.
_LONGEST_CHAIN = 48
_SLABS = 16

# Up to this fan-in, padding every source to it is quicker than a pass to put buckets in order.
_ONE_BUCKET = 4

# Less than this does not repay a CPU for turning planes into rows of channels. Nor does a table
# that reads each source just once.
_FEWEST_PLANES, _FEWEST_SOURCES, _FEWEST_VALUES = 3, 128, 1 << 16

# From an array of indices to values, with the indices' axes in the place of one axis.
Lookup = Callable[[np.ndarray], Array]


@dataclass(frozen=True)
class Inverse:
    """The readers of each source, in buckets of sources with a similar number of them."""

    buckets: tuple[np.ndarray, ...]  # each (fan-in, sources), padded with -1
    places: np.ndarray  # where each source stands among the buckets' columns

    def total(self, term: Lookup, axis: int = -1) -> Array:
        """Each source's sum of `term` over its readers, along a negative axis."""
        sums = [_sum_columns(term, bucket, axis) for bucket in self.buckets]
        if len(sums) == 1:
            return sums[0]
        return take(jnp.concatenate(sums, axis), self.places, axis)


class FixedMap(abc.ABC):
    """A linear form on the last axis. Maps compare by content, so equal ones share kernels."""

    slots = 2
    sources: int
    outputs: int
    _key: Hashable

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @abc.abstractmethod
    def read(self, x: Array, axis: int = -1) -> Array:
        """Sources to outputs, along a negative axis."""

    @abc.abstractmethod
    def sum_readers(self, y: Array, axis: int = -1) -> Array:
        """The transpose of `read`, in the dtype for sums."""

    @abc.abstractmethod
    def taps(self, span: Span) -> Taps:
        """In a task: what some of the outputs read."""

    def solve(self, slot: int, others: Sequence[Array], blocked: bool) -> Array:
        """The slots are (sources, outputs). One fused pass needs no blocking."""
        (x,) = others
        return self.read(x) if slot == 1 else self.sum_readers(x).astype(x.dtype)

    def solve_in_tasks(self, slot: int, others: Sequence[Array], batch: int) -> Array:
        (x,), loops = others, PlaneLoops(self.sources, self.outputs, self.taps, batch)
        planes = math.prod(x.shape[:-1])
        is_large = planes >= _FEWEST_PLANES and batch * planes * self.outputs >= _FEWEST_VALUES
        if not (
            is_large
            and self.outputs >= 2 * max(self.sources, _FEWEST_SOURCES)
            and x.dtype in (np.float32, np.float64)
        ):
            return self.solve(slot, others, blocked=True)
        return (loops.read if slot else loops.spread)(x.reshape(planes, -1)).reshape(
            *x.shape[:-1], -1
        )


class Gather(FixedMap):
    """Which of `sources` elements each output reads.

    `index` is flat and in range, or -1 for a zero.
    """

    def __init__(self, index: np.ndarray, sources: int) -> None:
        self.index = np.array(index, np.int32)
        self.sources, self.outputs = sources, self.index.size
        self._key = (hashlib.sha256(self.index.tobytes()).digest(), sources)

    def __repr__(self) -> str:
        return f"Gather({self.outputs} from {self.sources})"

    def read(self, x: Array, axis: int = -1) -> Array:
        return or_zero(lambda index: take(x, index, axis), self.index, axis)

    def sum_readers(self, y: Array, axis: int = -1) -> Array:
        return self.inverse.total(lambda readers: widen(take(y, readers, axis)), axis)

    def taps(self, span: Span) -> Taps:
        return part(jnp.asarray(self.index), span)[None], None

    @functools.cached_property
    def inverse(self) -> Inverse:
        counts = np.bincount(self.index + 1, minlength=self.sources + 1)
        readers = np.argsort(self.index, kind="stable").astype(np.int32)
        fan_in, starts = counts[1:], np.cumsum(counts)[:-1]
        groups = _group_by_fan_in(fan_in)
        buckets = []
        for group in groups:
            nth = np.arange(fan_in[group].max(initial=1))[:, None]
            listed = readers.take(starts[group] + nth, mode="clip")
            buckets.append(np.where(nth < fan_in[group], listed, -1))
        return Inverse(tuple(buckets), np.argsort(np.concatenate(groups)).astype(np.int32))


@dataclass(frozen=True)
class RowGather:
    """A `Gather` on the first axis of a matrix."""

    gather: Gather
    slots, fusing_slots = 2, (1,)

    def solve(self, slot: int, others: Sequence[Array], blocked: bool) -> Array:
        (x,) = others
        return (self.gather.sum_readers, self.gather.read)[slot](x, -2).astype(x.dtype)


def take(x: Array, index: np.ndarray | Array, axis: int = -1) -> Array:
    """Index a negative axis with an index that is known to be in range."""
    at = x.at[..., index, *(slice(None),) * (-1 - axis)]
    return at.get(mode="promise_in_bounds", wrap_negative_indices=False)


def or_zero(lookup: Lookup, index: np.ndarray, axis: int = -1) -> Array:
    """`lookup(index)`, with zeros where the index is -1."""
    if index.min(initial=0) >= 0:
        return lookup(index)
    # A select, because a product with zero would let a NaN through.
    values = lookup(np.maximum(index, 0))
    present = (index >= 0).reshape(*index.shape, *(1,) * (-1 - axis))
    return jnp.where(jnp.broadcast_to(present, values.shape), values, jnp.zeros((), values.dtype))


def _group_by_fan_in(fan_in: np.ndarray) -> list[np.ndarray]:
    """Split the sources so that padding a group to its largest fan-in adds a quarter at most."""
    if fan_in.max(initial=0) <= _ONE_BUCKET:
        return [np.arange(fan_in.size)]
    order = np.argsort(-fan_in, kind="stable")
    groups = []
    while order.size:
        counts = fan_in[order]
        padded = counts[0] * np.arange(1, order.size + 1)
        size = np.count_nonzero(padded <= 1.25 * np.cumsum(counts))
        groups.append(np.sort(order[:size]))
        order = order[size:]
    return groups


def _sum_columns(term: Lookup, bucket: np.ndarray, axis: int) -> Array:
    if len(bucket) <= _LONGEST_CHAIN:
        return sum_of(or_zero(term, readers, axis) for readers in bucket)
    # A chain over slabs of the readers shrinks what the reduction has to write out.
    padded = np.pad(bucket, ((0, -len(bucket) % _SLABS), (0, 0)), constant_values=-1)
    slabs = padded.reshape(_SLABS, -1, bucket.shape[1]).swapaxes(1, 2)
    partial = _sum_columns(term, slabs, axis)
    return partial.sum(axis, partial.dtype)
