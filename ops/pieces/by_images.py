"""Run a function, and each of its derivatives, a few images at a time on a CPU.

Its intermediates then stay in the cache. A plain `lax.map` would do that on a GPU too, and would
move a sharded batch.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array

from loopgrad.ops.pieces import multilinear
from loopgrad.ops.pieces.blocking import entries_per_step, map_in_steps
from loopgrad.ops.pieces.fusion import fence

Function = Callable[[Array, Array], Array]
Shape = tuple[int, ...]

# An op with few intermediates gains from steps only once those of the whole batch near
# the 32 MiB above which the allocator takes fresh pages from the system on each call.
_MOST_AT_ONCE = 1 << 21


def are_few(values: int) -> bool:
    """Whether a batch whose intermediates have this many values gains nothing from steps."""
    return isinstance(values, int) and values <= _MOST_AT_ONCE


def by_images(fn: Function, at_once: Function, x: Array, parameter: Array, *, work: int) -> Array:
    """`fn(x, parameter)`, which is linear in `x`, and treats each entry of their batch alone.

    `at_once` is the same function in the form for a whole batch, which is a GPU's. Both must
    compare by value, and `work` is how many elements one image touches.
    """
    return multilinear.apply(_Derivative(fn, at_once, x.shape[1:], work), x, parameter)


def bilinear_by_images(fn: Function, a: Array, b: Array, *, work: int) -> Array:
    """`by_images` for a function that is linear in each array, whose gradient needs the other."""
    if are_few(a.shape[0] * work):
        return fn(a, b)
    return multilinear.apply(_Bilinear(fn, (a.shape[1:], b.shape[1:]), work), a, b)


@dataclass(frozen=True)
class _Bilinear:
    """The slots are the two arrays and the result."""

    fn: Function
    shapes: tuple[Shape, Shape]  # of one image
    work: int
    slots = 3

    def solve(self, slot: int, others: Sequence[Array], blocked: bool) -> Array:
        some = self.fn if slot == 2 else functools.partial(self._gradient, slot)
        return _in_steps(some, others, self.work) if blocked else some(*others)

    def _gradient(self, slot: int, known: Array, y: Array) -> Array:
        def linear(v: Array) -> Array:
            return self.fn(known, v) if slot else self.fn(v, known)

        return _transposed(linear, self.shapes[slot], y)


@dataclass(frozen=True)
class _Derivative:
    """The slots are `x`, a tangent of the parameter for each order, and the result."""

    fn: Function
    at_once: Function
    shape: Shape  # of one image
    work: int
    slots: int = 2

    def solve(self, slot: int, others: Sequence[Array], blocked: bool) -> Array:
        form = self if blocked else replace(self, fn=self.at_once)
        some = form._result if slot == self.slots - 1 else functools.partial(form._gradient, slot)
        return _in_steps(some, others, self.work) if blocked else some(*others)

    def vary(self, slot: int, others: Sequence[Array], which: int, tangent: Array) -> Array:
        """The derivative is symmetric in its tangents, so the new one may come first."""
        at, higher = min(slot, 1), replace(self, slots=self.slots + 1)
        return multilinear.apply(higher, *others[:at], tangent, *others[at:], slot=slot + at)

    def _result(self, x: Array, *rest: Array) -> Array:
        *tangents, parameter = rest
        if not tangents:
            return self.fn(x, parameter)
        return jax.jvp(lambda p: self._result(x, *tangents[1:], p), [parameter], tangents[:1])[1]

    def _gradient(self, slot: int, *others: Array) -> Array:
        *known, y, parameter = others
        shape = self.shape if slot == 0 else parameter.shape[1:]
        return _transposed(
            lambda v: self._result(*known[:slot], v, *known[slot:], parameter), shape, y
        )


def _in_steps(some: Callable[..., Array], arrays: Sequence[Array], work: int) -> Array:
    step = entries_per_step(work)
    return map_in_steps(lambda *pieces: some(*map(fence, pieces)), *arrays, step=step)


def _transposed(linear: Callable[[Array], Array], shape: Shape, y: Array) -> Array:
    """Apply to `y` the transpose of a function of images that have this shape."""
    zeros = jax.vmap(lambda image: jnp.zeros_like(image, shape=shape))(y)
    return jax.vjp(linear, zeros)[1](y)[0]
