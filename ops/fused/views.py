"""Arrays as functions from an index to an expression, and the primitives that only move values."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from loopgrad.ops.fused import expressions as e
from loopgrad.ops.fused.expressions import Expr, Index
from loopgrad.ops.fused.nests import Declined

Shape = tuple[int, ...]
Params = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Array:
    """`at` gives an element. An array that is only another's reshape names that as its `base`."""

    shape: Shape
    at: Callable[[Index], Expr]
    base: "Array | None" = None


def array(shape: Sequence[int], at: Callable[[Index], Expr]) -> Array:
    return Array(tuple(map(int, shape)), functools.cache(at))


def broadcast_at(x: Array, index: Index) -> Expr:
    """An operand of an elementwise primitive is a scalar, or has 1 for the sizes that it lacks."""
    return x.at(tuple(i if n > 1 else e.ZERO for i, n in zip(index, x.shape, strict=False)))


def reindexed(index: Index, old: Shape, new: Shape) -> Index:
    """The same element in another shape. Dimensions are mixed only where they must be."""
    result: list[Expr] = []
    start = 0
    for stop in range(1, len(old) + 1):
        size = math.prod(old[:stop])
        ends = [k for k in range(len(result), len(new) + 1) if math.prod(new[:k]) == size]
        if ends:
            flat = e.flattened(index[start:stop], old[start:stop])
            result += e.unflattened(flat, new[len(result) : ends[-1]])
            start = stop
    return (*result, *[e.ZERO] * (len(new) - len(result)))


def reshaped(x: Array, shape: Shape) -> Array:
    base = x.base or x
    if shape == base.shape:
        return base
    return Array(shape, lambda index: base.at(reindexed(index, shape, base.shape)), base)


def window(x: Array, shape: Shape, starts: Sequence[Expr], steps: Sequence[int] = ()) -> Array:
    def at(index: Index) -> Expr:
        triples = zip(index, starts, steps or itertools.repeat(1), strict=False)
        return x.at(tuple(e.linear([(start, 1), (i, step)]) for i, start, step in triples))

    return array(shape, at)


def row(x: Array, position: Expr, axis: int = 0) -> Array:
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    return array(shape, lambda index: x.at((*index[:axis], position, *index[axis:])))


def starts_of(starts: Sequence[Array], whole: Shape, part: Shape) -> list[Expr]:
    """As in XLA, a dynamic slice that would stick out is moved inside."""
    return [e.clamped(x.at(()), n - m) for x, n, m in zip(starts, whole, part, strict=True)]


def _reshape(shape: Shape, params: Params, x: Array) -> Array:
    if params.get("dimensions") is not None:
        order = params["dimensions"]
        x = _transpose(tuple(x.shape[dim] for dim in order), {"permutation": order}, x)
    return reshaped(x, shape)


def _transpose(shape: Shape, params: Params, x: Array) -> Array:
    places = [[*params["permutation"]].index(dim) for dim in range(len(shape))]
    return array(shape, lambda index: x.at(tuple(index[place] for place in places)))


def _broadcast(shape: Shape, params: Params, x: Array) -> Array:
    dims = params["broadcast_dimensions"]
    return array(shape, lambda index: broadcast_at(x, tuple(index[dim] for dim in dims)))


def _rev(shape: Shape, params: Params, x: Array) -> Array:
    steps = [-1 if dim in params["dimensions"] else 1 for dim in range(len(shape))]
    starts = [e.fixed((n - 1) * (step < 0)) for n, step in zip(shape, steps, strict=True)]
    return window(x, shape, starts, steps)


def _iota(shape: Shape, params: Params) -> Array:
    return array(shape, lambda index: index[params["dimension"]])


def _slice(shape: Shape, params: Params, x: Array) -> Array:
    return window(x, shape, [*map(e.fixed, params["start_indices"])], params["strides"] or ())


def _dynamic_slice(shape: Shape, params: Params, x: Array, *starts: Array) -> Array:
    return window(x, shape, starts_of(starts, x.shape, shape))


def _tile(shape: Shape, params: Params, x: Array) -> Array:
    def at(index: Index) -> Expr:
        return x.at(tuple(e.divided(i, n)[1] for i, n in zip(index, x.shape, strict=True)))

    return array(shape, at)


def parts(name: str, params: Params, x: Array) -> Iterator[Array]:
    """The results of `split` or `unstack`."""
    axis, start = params["axis"], 0
    if name == "unstack":
        yield from (row(x, e.fixed(i), axis) for i in range(x.shape[axis]))
    for size in params.get("sizes", ()):
        starts = [e.fixed(start * (dim == axis)) for dim in range(len(x.shape))]
        yield window(x, (*x.shape[:axis], size, *x.shape[axis + 1 :]), starts)
        start += size


@dataclass(frozen=True)
class Slices:
    """The slices of an operand that a gather reads or a scatter writes, as XLA defines them."""

    operand: Shape
    indices: Array
    numbers: Sequence[Sequence[int]]  # JAX's dimension numbers, which have one order for both
    moved: Shape  # of the gather's result, or the scatter's updates
    mode: str

    def place(self, index: Index) -> tuple[Index, Expr | None]:
        """Where a moved element lies in the operand, and whether its slice fits, if that counts."""
        in_window, collapsed, indexed, batching, batched = self.numbers
        which = tuple(i for dim, i in enumerate(index) if dim not in in_window)
        kept = [dim for dim in range(len(self.operand)) if dim not in (*collapsed, *batching)]
        place = {dim: index[k] for dim, k in zip(kept, in_window, strict=True)}
        place |= {dim: which[k] for dim, k in zip(batching, batched, strict=True)}
        sizes = {dim: self.moved[k] for dim, k in zip(kept, in_window, strict=True)}
        fits = None
        for k, dim in enumerate(indexed):
            start, last = (
                self.indices.at((*which, e.fixed(k))),
                self.operand[dim] - sizes.get(dim, 1),
            )
            inside = e.clamped(start, last)
            place[dim] = e.linear([(place.get(dim, e.ZERO), 1), (inside, 1)])
            is_same = e.compare("==", e.convert(inside, start.dtype), start)
            fits = is_same if fits is None else fits & is_same
        found = tuple(place.get(dim, e.ZERO) for dim in range(len(self.operand)))
        return found, None if self.mode == "CLIP" else fits


def gathered(shape: Shape, params: Params, x: Array, indices: Array, fill: Expr | None) -> Array:
    if params["mode"].name == "ONE_HOT":
        raise Declined("it gathers by a one-hot product")
    slices = Slices(x.shape, indices, params["dimension_numbers"], shape, params["mode"].name)

    def at(index: Index) -> Expr:
        place, fits = slices.place(index)
        return x.at(place) if fits is None or fill is None else e.select(fits, x.at(place), fill)

    return array(shape, at)


VIEWS: dict[str, Callable[..., Array]] = {
    "reshape": _reshape,
    "squeeze": lambda shape, params, x: reshaped(x, shape),
    "transpose": _transpose,
    "broadcast_in_dim": _broadcast,
    "rev": _rev,
    "iota": _iota,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "tile": _tile,
}
