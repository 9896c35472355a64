"""The steps of a compiled loop, as data that JAX traces by calling it.

A step whose tables come with the call compares by value, so equal programs share one executable.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from loopgrad.compiler.elements.ir.log import Kind, Rule
from loopgrad.compiler.elements.ir.rules import IN_JAX
from loopgrad.compiler.elements.lower import sparing
from loopgrad.compiler.exact import convert
from loopgrad.interop.specs import JAX_DTYPES
from loopgrad.ops.pieces import multilinear
from loopgrad.ops.pieces.dtypes import widen
from loopgrad.ops.pieces.gather import Gather, take

# Each node's values, flat, by its first place; and the call's arrays, by `argument`.
Values = dict[Hashable, Array]
Step = Callable[[Values], Any]

TABLES = "tables"


def in_jax(dtype: torch.dtype) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(JAX_DTYPES[dtype])


@dataclass(frozen=True)
class Argument:
    key: Hashable

    def __call__(self, values: Values) -> Array:
        return values["argument", self.key]


@dataclass(frozen=True, eq=False)
class Fixed:
    """An array that is part of the program."""

    array: np.ndarray
    dtype: torch.dtype | None = None

    def __call__(self, values: Values) -> Array:
        return jnp.asarray(self.array, None if self.dtype is None else in_jax(self.dtype))


@dataclass(frozen=True)
class Given:
    """A table of the call's. All of them come in one array."""

    start: int
    shape: tuple[int, ...]

    def __call__(self, values: Values) -> Array:
        tables = Argument(TABLES)(values)
        return tables[self.start : self.start + math.prod(self.shape)].reshape(self.shape)


@dataclass(frozen=True)
class Fetch:
    """Join some numbers and nodes, each with or without its gradient, and pick from them.

    The result has one entry along each axis that the table broadcasts.
    """

    numbers: tuple[float, ...]
    sources: tuple[tuple[int, bool], ...]
    pick: Given | Callable[[Array], Array]  # an index, or a function of the flat array
    dtype: torch.dtype

    def __call__(self, values: Values) -> Array:
        dtype = in_jax(self.dtype)
        parts = [
            lax.stop_gradient(values[key]) if cut else values[key] for key, cut in self.sources
        ]
        numbers = [np.array(self.numbers, dtype)] if self.numbers else []
        flat = jnp.concatenate([*numbers, *(convert(part, dtype) for part in parts)])
        return take(flat, self.pick(values)) if isinstance(self.pick, Given) else self.pick(flat)


@dataclass(frozen=True)
class Compute:
    """A rule on operands that have these shapes, the rows first, once they are broadcast."""

    rule: Rule
    kind: Kind
    shapes: tuple[tuple[int, ...], ...]
    is_spared: bool

    def __call__(self, *operands: Array) -> Array:
        pairs = zip(operands, self.shapes, strict=True)
        if self.kind is Kind.BLOCK:
            # An operand that all rows share, such as a weight, is not copied for each.
            fn, args = self._on_rows, [jnp.broadcast_to(x, (len(x), *s[1:])) for x, s in pairs]
        else:
            fn, args = self._apply, [jnp.broadcast_to(x, shape) for x, shape in pairs]
        if not self.is_spared:
            return fn(*args)
        if self.kind is Kind.POINTWISE:
            return sparing.pointwise(fn)(*args)
        rank = 1 if self.kind is Kind.BLOCK else len(self.shapes[0]) - 1
        return sparing.by_rows(self.rule.name, fn, rank)(*args)

    def _apply(self, *args: Array) -> Array:
        return IN_JAX[self.rule.name](*args, *self.rule.static)

    def _on_rows(self, *rows: Array) -> Array:
        axes = [0 if len(x) > 1 else None for x in rows]
        mapped = jax.vmap(self._apply, axes, axis_size=self.shapes[0][0])
        return mapped(*(x if len(x) > 1 else x[0] for x in rows))


@dataclass(frozen=True)
class Apply:
    """A function of what other steps give."""

    fn: Callable[..., Array]
    operands: tuple[Step, ...]

    def __call__(self, values: Values) -> Array:
        return self.fn(*(operand(values) for operand in self.operands))


@dataclass(frozen=True)
class Segments:
    """Sums of different lengths. `which` says which sum each term is in."""

    terms: Step
    which: Given | Fixed | Gather
    count: int
    length: int

    def __call__(self, values: Values) -> Array:
        terms = jnp.broadcast_to(self.terms(values), self.length)
        if isinstance(self.which, Gather):
            return multilinear.apply(self.which, terms, slot=0)
        terms = widen(terms) if jnp.issubdtype(terms.dtype, jnp.floating) else terms
        which, mode = self.which(values), "promise_in_bounds"
        return jax.ops.segment_sum(terms, which, self.count, indices_are_sorted=True, mode=mode)


@dataclass(frozen=True)
class Routine:
    """A whole program. Each stage gives the values of some nodes, which have these dtypes."""

    arguments: tuple[Hashable, ...]
    stages: tuple[tuple[tuple[tuple[int, torch.dtype], ...], Step], ...]
    outputs: tuple[tuple[Step, tuple[int, ...]], ...]

    def __call__(self, *arrays: Array) -> list[Array]:
        values: Values = {("argument", k): x for k, x in zip(self.arguments, arrays, strict=False)}
        for nodes, step in self.stages:
            results = step(values)
            for (key, dtype), x in zip(
                nodes, results if type(results) is list else [results], strict=True
            ):
                values[key] = convert(x, in_jax(dtype)).ravel()
        return [jnp.broadcast_to(step(values), shape) for step, shape in self.outputs]
