"""Multi-scale deformable attention (Zhu et al. 2021)."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from loopgrad.ops.fused import tasks
from loopgrad.ops.fused.tasks import Span, add_to_rows, part, put, stored_index, take_rows
from loopgrad.ops.pieces import multilinear, slopes
from loopgrad.ops.pieces.blocking import sum_of
from loopgrad.ops.pieces.checks import check_entries, check_rank, check_shape, is_sequence, per_axis
from loopgrad.ops.pieces.dtypes import check_real, promote, widen
from loopgrad.ops.pieces.images import reshape, reshape_images
from loopgrad.ops.pieces.interpolation import LINEAR, first_pixel, near, sampler_for
from loopgrad.ops.pieces.sampler import Sampler

Levels = tuple[tuple[int, ...], ...]  # each one's height and width

_BORDER = LINEAR.width
_TILE = 256  # samples at a time


def deformable_attention(value: Array, shapes: Any, locations: Array, weights: Array) -> Array:
    """The kernel of `loopgrad.deformable_attention`."""
    levels = check_deformable_attention(value, shapes, locations, weights)
    return _attend(value, locations, weights, levels)


def check_deformable_attention(
    value: Array, shapes: Any, locations: Array, weights: Array
) -> Levels:
    check_rank("value", value, "batch", "pixels of all levels", "heads", "channels")
    check_rank("weights", weights, "batch", "queries", "heads", "levels", "points")
    if not (is_sequence(shapes) and shapes and all(map(is_sequence, shapes))):
        raise TypeError(f"`shapes` is {shapes!r}. Pass a (height, width) for each level.")
    levels = tuple(per_axis(f"shapes[{i}]", shape, 2) for i, shape in enumerate(shapes))
    batch, pixels, heads, _ = value.shape
    if pixels != (total := sum(map(math.prod, levels))):
        raise ValueError(
            f"`value` has {pixels} pixels, but `shapes` {levels} have {total}. "
            "Flatten each level, and join them in that order."
        )
    wanted = batch, weights.shape[1], heads, len(levels), weights.shape[4]
    reason = f"`value` has shape {value.shape} and there are {len(levels)} levels"
    check_shape("weights", weights, wanted, reason)
    check_shape("locations", locations, (*wanted, 2), f"`weights` has shape {weights.shape}")
    check_real(value=value, locations=locations, weights=weights)
    check_entries((*_canvas(levels), heads))
    return levels


def _canvas(levels: Levels) -> tuple[int, int]:
    """The levels lie one above another, each in a border, so that all have one row length."""
    heights, widths = zip(*levels, strict=True)
    return sum(heights) + 2 * _BORDER * len(levels), max(widths) + 2 * _BORDER


@functools.partial(jax.jit, static_argnums=3)
def _attend(value: Array, locations: Array, weights: Array, levels: Levels) -> Array:
    value, locations, weights = promote(value=value, locations=locations, weights=weights)
    (_, queries, heads, _, points), channels = weights.shape, value.shape[3]
    shape = queries, heads, len(levels) * points
    scales, places = reshape_images(weights, *shape, 1), reshape_images(locations, *shape, 2)
    form = _Attention(levels, points, ((0, 0),))
    y = jax.vmap(functools.partial(multilinear.apply, form))(*map(widen, (value, scales, places)))
    return reshape_images(y, queries, heads * channels).astype(value.dtype)


@dataclass(frozen=True)
class _Attention:
    """A form as in `slopes`, for one item of the batch.

    The image is (pixels, heads, channels), and the result (queries, heads, channels). Each query's
    head has `points` samples in each level, so the places are (queries, heads, samples, 2).
    """

    levels: Levels
    points: int
    terms: slopes.Terms
    slots, vary = 3, slopes.vary

    def solve(self, slot: int, others: Sequence[Array], blocked: bool) -> Array:
        """A query's head is a point, and a pixel's head is a row, so nothing is transposed."""
        a, b, places = others
        (queries, heads, samples, _), (height, width) = places.shape, _canvas(self.levels)
        channels, points = (a if slot else b).shape[2], queries * heads
        corners, shares = self._taps(reshape(places, points, samples, 2))
        sampler, first = sampler_for((height, width), corners, (_BORDER, _BORDER))
        tops = np.cumsum([0, *(h + 2 * _BORDER for h, _ in self.levels[:-1])])
        head = lax.broadcasted_iota(np.int32, (queries, heads), 1).reshape(points, 1)
        first = (first + self._by_sample(tops * width, np.int32)) * heads + head
        offsets = tuple(offset * heads for offset in sampler.offsets)
        solve = functools.partial(Sampler(sampler.rows * heads, offsets).solve, blocked=blocked)
        on_canvas = functools.partial(_on_canvas, levels=self.levels)
        if slot == 1:
            dots = solve(1, [on_canvas(a), reshape(b, points, channels), first])
            return reshape(_by_term(dots, shares), queries, heads, samples, len(self.terms))
        weights = _scaled(shares, reshape(b if slot else a, points, samples, len(self.terms)))
        if slot == 2:
            return reshape(solve(2, [on_canvas(a), weights, first]), queries, heads, channels)
        value = jnp.zeros_like(b, shape=(self._pixels, heads, channels))
        rows = solve(0, [weights, reshape(b, points, channels), first])
        return jax.linear_transpose(on_canvas, value)(rows)[0]

    def solve_in_tasks(self, slot: int, others: Sequence[Array], batch: int) -> Array:
        """A task takes one head, whose rows fit a core's cache."""
        a, b, places = others
        (queries, heads, samples, _), channels = places.shape, (a if slot else b).shape[2]
        chunks, chunk = tasks.pieces(queries, _TILE // samples)
        starts = np.cumsum([0, *map(math.prod, self.levels[:-1])])

        def taps(head: Array, span: Span, is_new: Any = True) -> tuple[Array, list[list[Array]]]:
            corners, shares = self._taps(part(places, span, head))
            heights, widths = (self._by_sample(x, np.int32) for x in zip(*self.levels, strict=True))
            index = []
            for down, right in itertools.product(range(-_BORDER, 0), repeat=2):
                i, j = corners[0] + down, corners[1] + right
                inside = (i >= 0) & (i < heights) & (j >= 0) & (j < widths) & is_new
                index.append(
                    jnp.where(inside, self._by_sample(starts, np.int32) + i * widths + j, -1)
                )
            return stored_index(jnp.stack(index), self._pixels + 1), shares

        def gather(place: list[Array], result: Array) -> Array:
            head, rows = place[0], jnp.pad(part(a, None, place[0]), [(0, 1), (0, 0)])

            def some(i: Array, result: Array) -> Array:
                span = (place[1] * each + i) * chunk, chunk
                (index, shares), given = taps(head, span), part(b, span, head)
                values = take_rows(rows, index.transpose(1, 2, 0))
                if slot == 1:
                    found = _by_term((values.transpose(2, 0, 1, 3) * given[:, None]).sum(3), shares)
                else:
                    found = (values * _scaled(shares, given).transpose(1, 2, 0)[..., None]).sum(
                        (1, 2)
                    )
                return put(result, found[:, None], span[0], head)

            return tasks.repeat(each, some, result)

        def scatter(place: list[Array], value: Array) -> Array:
            def add(i: Array, rows: Array) -> Array:
                span, is_new = (i * chunk, chunk), tasks.is_new(i, chunk, queries)
                index, shares = taps(place[0], span, is_new[:, None])
                weights = _scaled(shares, part(a, span, place[0])).transpose(1, 2, 0)
                terms = weights[..., None] * part(b, span, place[0])[:, None, None]
                return add_to_rows(rows, index.transpose(1, 2, 0), terms)

            rows = tasks.repeat(chunks, add, jnp.zeros((self._pixels + 1, channels), b.dtype))
            return put(value, rows[:-1, None], 0, place[0])

        if not slot:
            like = jax.ShapeDtypeStruct((self._pixels, heads, channels), b.dtype)
            return tasks.in_tasks(scatter, (heads,), like)
        wanted = tasks.parts_for(queries * samples * channels, batch * heads)
        parts, each = tasks.pieces(chunks, -(-chunks // wanted))
        shape = queries, heads, *((samples, len(self.terms)) if slot == 1 else (channels,))
        return tasks.in_tasks(gather, (heads, parts), jax.ShapeDtypeStruct(shape, a.dtype))

    def _taps(self, places: Array) -> tuple[list[Array], list[list[Array]]]:
        """Each sample's first pixel in its level's border, and by term, its four taps' weights."""
        corners, weights = [], []
        for axis, each in enumerate(zip(*self.levels, strict=True)):
            place, sizes = places[..., 1 - axis], self._by_sample(each, places.dtype)

            def located(place: Array, sizes: np.ndarray = sizes) -> tuple[Array, Array]:
                coordinate = near(place * sizes - 0.5, sizes, _BORDER)
                return first_pixel(coordinate, sizes + 2 * _BORDER, _BORDER)

            corners.append(located(place)[0])
            weights.append([
                slopes.derivative(lambda x: LINEAR.weights(located(x)[1]), term[axis], place)
                for term in self.terms
            ])  # fmt: skip
        pairs = zip(*weights, strict=True)
        return corners, [[x * y for x, y in itertools.product(*pair)] for pair in pairs]

    def _by_sample(self, by_level: Any, dtype: Any) -> np.ndarray:
        return np.repeat(np.array(by_level, dtype), self.points)[None]

    @property
    def _pixels(self) -> int:
        return sum(map(math.prod, self.levels))


def _scaled(shares: list[list[Array]], scales: Array) -> Array:
    """Each tap's weight: (taps, ..., samples)."""
    by_term = jnp.unstack(scales, axis=-1)
    return jnp.stack([sum_of(map(jnp.multiply, by_term, x)) for x in zip(*shares, strict=True)])


def _by_term(dots: Array, shares: list[list[Array]]) -> Array:
    """The transpose of `_scaled`."""
    return jnp.stack([sum_of(map(jnp.multiply, dots, each)) for each in shares], -1)


def _on_canvas(value: Array, levels: Levels) -> Array:
    (heads, channels), (height, width) = value.shape[1:], _canvas(levels)
    ends = [*itertools.accumulate(map(math.prod, levels))]
    parts = [
        jnp.pad(
            reshape(level, h, w, heads * channels),
            [(_BORDER, _BORDER), (_BORDER, width - w - _BORDER), (0, 0)],
        )
        for level, (h, w) in zip(jnp.split(value, ends[:-1]), levels, strict=True)
    ]
    return reshape(jnp.concatenate(parts), height * width * heads, channels)
