"""Products of an image with its shifted self, tap by tap, without the unfolded tensor.

The form is the sum of `x[c, p * stride + offset[t]] * kernels[t, p] * y[c, p]`. Solved for `y`
it is a convolution with a kernel per position; solved for the kernels it is a cost volume.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from loopgrad.ops.pieces import multilinear
from loopgrad.ops.pieces.blocking import (
    CHAIN,
    sum_of,
    sum_reduced,
    sum_reduced_in_chains,
    sum_unrolled,
)
from loopgrad.ops.pieces.dtypes import widen
from loopgrad.ops.pieces.fusion import fence
from loopgrad.ops.pieces.images import reshape
from loopgrad.ops.pieces.separable import Axis, Separable
from loopgrad.ops.pieces.shift_loops import ShiftLoops
from loopgrad.ops.pieces.window import Displacements, Ints, Window

# Up to this many taps are added in one pass; more would be slow to compile. XLA's reduction takes
# the rest. On a GPU that is quick on a convolution, but takes four times as long on a cost volume.
_MOST_UNROLLED, _MOST_UNROLLED_IN_VOLUME = 49, 81
_CHANNELS_PER_PASS = 64


def filter_windows(window: Window, x: Array, kernels: Array) -> Array:
    """From (batch, groups, channels, *sizes) and (batch, groups, taps, *positions)."""
    return multilinear.apply(_Shifts(window), _phases(window, x), kernels)


def match_windows(window: Window, x: Array, y: Array, scale: float = 1) -> Array:
    """The dot product over channels of `y` with each tap of `x`, scaled: the kernels' shape."""
    return multilinear.apply(_Shifts(window, scale), _phases(window, x), y, slot=1)


def _phases(window: Window, x: Array) -> Array:
    """Split each axis by the remainder of its coordinates, so that no tap has a stride."""
    if math.prod(window.stride) == 1:
        return x[:, :, :, None]
    axes = [
        Axis.of(np.arange(stride)[:, None] + stride * np.arange(-(-size // stride)), size)
        for size, stride in zip(window.sizes, window.stride, strict=True)
    ]
    sizes = [axis.shape[1] for axis in axes]
    return Separable(tuple(axes))(x).reshape(*x.shape[:3], math.prod(window.stride), *sizes)


@dataclass(frozen=True)
class _Shifts:
    """Slots, after (batch, groups): x (channels, phases, *sizes), kernels (taps, *positions)
    and y (channels, *positions).

    Each of XLA's kernels pads what it shifts, and then adds slices of it in one pass.
    """

    window: Window
    scale: float = 1
    slots = 3

    def solve(self, slot: int, others: Sequence[Array], blocked: bool) -> Array:
        is_volume = isinstance(self.window, Displacements)
        add_up = self._channel_sum(others[1], is_volume)
        kernel_gradient = functools.partial(self._kernel_gradient, add_up)
        kernel = (self._image_gradient, kernel_gradient, self._forward)[slot]
        if self.window.taps > (_MOST_UNROLLED_IN_VOLUME if is_volume else _MOST_UNROLLED):
            kernel = (self._image_gradient_reduced, kernel_gradient, self._forward_reduced)[slot]

        def one(a: Array, b: Array) -> Array:
            return (kernel(widen(a), widen(b)) * self.scale).astype(a.dtype)

        return jax.vmap(jax.vmap(one))(*others)

    def solve_in_tasks(self, slot: int, others: Sequence[Array], batch: int) -> Array:
        (phases, shifts), batch = self._taps(), batch * math.prod(others[0].shape[:2])
        sizes, positions = self._sizes, self.window.positions

        def onto_phase(kernels: Array, y: Array, taps: np.ndarray) -> Array:
            if not len(taps):
                return jnp.zeros((len(y), *sizes), y.dtype)
            return ShiftLoops(0 * taps, -shifts[taps], sizes, self.scale, batch).filtered(
                y[:, None], kernels, taps
            )

        def image_gradient(kernels: Array, y: Array) -> Array:
            each = (np.flatnonzero(phases == i) for i in range(math.prod(self.window.stride)))
            return jnp.stack([onto_phase(kernels, y, taps) for taps in each], 1)

        loops = ShiftLoops(phases, shifts, positions, self.scale, batch)
        kernel: Callable[..., Array] = (image_gradient, loops.matched, loops.filtered)[slot]
        return jax.vmap(jax.vmap(kernel))(*others)

    def _channel_sum(self, y: Array, is_volume: bool) -> Callable[..., Array]:
        """XLA's own reduction is slow on a GPU's cost volume."""
        if not isinstance(y.shape[2], int):
            return sum_reduced
        in_one_pass = functools.partial(sum_unrolled, step=_CHANNELS_PER_PASS)
        return in_one_pass if is_volume and y.shape[2] > CHAIN else sum_reduced_in_chains

    @property
    def _sizes(self) -> Ints:
        return tuple(-(-n // s) for n, s in zip(self.window.sizes, self.window.stride, strict=True))

    def _taps(self) -> tuple[np.ndarray, np.ndarray]:
        """The phase that each tap reads, and its shift within that phase."""
        shifts, remainders = np.divmod(self.window.offsets(), self.window.stride)
        return np.ravel_multi_index(tuple(remainders.T), self.window.stride), shifts

    def _padded_image(self, x: Array) -> tuple[Array, np.ndarray]:
        phases, shifts = self._taps()
        padded, starts = _pad_for(x, shifts, self.window.positions)
        return padded, _beside(phases, starts)

    def _image_gradient(self, kernels: Array, y: Array) -> Array:
        phases, shifts = self._taps()
        planes, starts = _pad_for(y, -shifts, self._sizes)
        weights, _ = _pad_for(kernels, -shifts, self._sizes)
        starts = _beside(np.arange(len(starts)), starts)

        def term(start: np.ndarray) -> Array:
            return _box(planes, start[1:], self._sizes) * _box(weights, start, (1, *self._sizes))

        sums = {i: sum_of(map(term, starts[phases == i])) for i in np.unique(phases)}
        unread = jnp.zeros_like(next(iter(sums.values())))
        return jnp.stack([sums.get(i, unread) for i in range(math.prod(self.window.stride))], 1)

    def _forward(self, x: Array, kernels: Array) -> Array:
        """A GPU's compiler would copy each tap's weights out, in a launch each, to share them
        among the channels. So it is kept from seeing that the channels have the same ones."""
        padded, starts = self._padded_image(x)
        shape = len(x), *kernels.shape
        always = lax.broadcasted_iota(np.int32, shape, 0) | 1 > 0
        weights = jnp.where(always, kernels[None], 0)
        sizes = 1, *self.window.positions
        terms = (_box(padded, start, sizes)[:, 0] * weights[:, t] for t, start in enumerate(starts))
        return sum_of(terms)

    def _forward_reduced(self, x: Array, kernels: Array) -> Array:
        padded, starts = self._padded_image(x)
        return (_boxes(padded, starts, self.window.positions) * kernels[None]).sum(1)

    def _image_gradient_reduced(self, kernels: Array, y: Array) -> Array:
        phases, shifts = self._taps()
        planes, starts = _pad_for(y[:, None], -shifts, self._sizes)
        weights, _ = _pad_for(kernels[None], -shifts, self._sizes)

        def total(taps: np.ndarray) -> Array:
            reads = _boxes(planes, _beside(0 * taps, starts[taps]), self._sizes)
            return (reads * _boxes(weights, _beside(taps, starts[taps]), self._sizes)).sum(1)

        count = math.prod(self.window.stride)
        return jnp.stack([total(np.flatnonzero(phases == phase)) for phase in range(count)], 1)

    def _kernel_gradient(self, add_up: Callable[..., Array], x: Array, y: Array) -> Array:
        """A sum over the channels, for all taps at once."""
        padded, starts = self._padded_image(x)
        positions = self.window.positions
        axes = tuple(range(1, 1 + len(positions)))
        numbers = lax.GatherDimensionNumbers(axes, (0,), (0, *axes))

        def term(planes: Array, results: Array) -> Array:
            shifted = lax.gather(planes, starts, numbers, (1, *positions), mode="promise_in_bounds")
            return shifted * reshape(results, 1, *positions)

        return add_up(term, padded, y)


def _pad_for(x: Array, shifts: np.ndarray, sizes: Ints) -> tuple[Array, np.ndarray]:
    """Pad the last axes so that a box of `sizes` fits at every shift, and say where each starts."""
    before = -shifts.min(0)
    after = shifts.max(0) + sizes - x.shape[-len(sizes) :]
    widths = [(int(a), int(b), 0) for a, b in zip(before, after, strict=True)]
    padded = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0)] * (x.ndim - len(sizes)) + widths)
    return fence(padded), shifts + before


def _beside(first: np.ndarray, rest: np.ndarray) -> np.ndarray:
    return np.column_stack([first, rest]).astype(np.int32)


def _box(x: Array, start: np.ndarray, sizes: Ints) -> Array:
    """A slice of the last axes."""
    return x[..., *(slice(int(i), int(i) + n) for i, n in zip(start, sizes, strict=True))]


def _boxes(x: Array, starts: np.ndarray, sizes: Ints) -> Array:
    """From (channels, planes, *more), the box at each start: (channels, starts, *sizes)."""
    axes = tuple(range(2, x.ndim))
    numbers = lax.GatherDimensionNumbers((0, *axes), (1,), (1, *axes))
    return lax.gather(x, starts, numbers, (len(x), 1, *sizes), mode="promise_in_bounds")
