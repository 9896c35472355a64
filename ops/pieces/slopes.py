"""Derivatives of a read between pixels by its places, as further terms of the same read.

Such a form's slots are an image, scales (..., terms) and the result. Its parameter is the places
(..., axes), which list the last axis first. The result sums the terms, each of which reads with a
derivative of the weights. To vary the places splits each term into one for each axis, so one pass
gives the gradients of all axes.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from loopgrad.ops.pieces import multilinear
from loopgrad.ops.pieces.images import reshape

Terms = tuple[tuple[int, ...], ...]  # each one's order of derivative, by axis

_T = TypeVar("_T")


def vary(form: Any, slot: int, others: Sequence[Array], _which: int, tangent: Array) -> Array:
    """`multilinear.Varying.vary`, for a dataclass that has `terms`."""
    (*points, rank), count = tangent.shape, len(form.terms)
    axes = range(rank)
    terms = [tuple(x[i] + (i == axis) for i in axes) for x in form.terms for axis in axes[::-1]]
    higher = replace(form, terms=(*terms,))
    if slot == 1:
        slopes = reshape(multilinear.apply(higher, *others, slot=1), *points, count, rank)
        return (slopes * tangent[..., None, :]).sum(-1)
    given, scales = [*others], int(slot == 2)
    given[scales] = reshape(given[scales][..., None] * tangent[..., None, :], *points, len(terms))
    return multilinear.apply(higher, *given, slot=slot)


def derivative(fn: Callable[[Array], _T], order: int, x: Array) -> _T:
    """Of a function whose results each depend on one element of `x`, or sum such parts."""
    if not order:
        return fn(x)
    return jax.jvp(functools.partial(derivative, fn, order - 1), (x,), (jnp.ones_like(x),))[1]
