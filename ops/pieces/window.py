"""Where the taps of a sliding window fall."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopgrad.ops.pieces.checks import check_entries, per_axis

Ints = tuple[int, ...]


@dataclass(frozen=True)
class Window:
    """Along an axis, tap `t` of position `p` reads `p * stride + t * dilation - padding`."""

    sizes: Ints  # of the image
    kernel: Ints
    stride: Ints
    dilation: Ints
    padding: Ints

    @classmethod
    def of(
        cls, sizes: Ints, kernel_size: Any, stride: Any, dilation: Any, padding: Any
    ) -> "Window":
        """Check a user's arguments, each of which is one int or one for each axis."""
        rank = len(sizes)
        window = cls(
            tuple(map(int, sizes)),
            per_axis("kernel_size", kernel_size, rank),
            per_axis("stride", stride, rank),
            per_axis("dilation", dilation, rank),
            per_axis("padding", padding, rank, least=0),
        )
        if min(window.positions) < 1:
            raise ValueError(
                f"`kernel_size` {window.kernel} with `dilation` {window.dilation} spans "
                f"{window.spans}, which does not fit a spatial shape of {window.sizes} with "
                f"`padding` {window.padding}. Pad more, or use a smaller kernel."
            )
        for shape in zip(window.kernel, window.positions, strict=True):
            check_entries(shape)
        return window

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def spans(self) -> Ints:
        """How far one window reaches along each axis."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    @property
    def positions(self) -> Ints:
        """How many windows fit along each axis."""
        axes = zip(self.sizes, self.margins, self.spans, self.stride, strict=True)
        return tuple((size + sum(pads) - span) // stride + 1 for size, pads, span, stride in axes)

    @property
    def margins(self) -> tuple[tuple[int, int], ...]:
        """The zeros before and after each axis."""
        return tuple((pad, pad) for pad in self.padding)

    def tables(self) -> list[np.ndarray]:
        """For each axis, the coordinate that is read: (taps, positions). It may lie outside."""
        axes = zip(
            self.kernel, self.dilation, self.positions, self.stride, self.padding, strict=True
        )
        return [np.arange(k)[:, None] * d + np.arange(n) * s - pad for k, d, n, s, pad in axes]

    def offsets(self) -> np.ndarray:
        """The coordinates that the first position reads: (taps, axes)."""
        taps = np.indices(self.kernel).reshape(len(self.kernel), -1).T
        return taps * self.dilation - self.padding


@dataclass(frozen=True)
class Displacements(Window):
    """There is a position for each pixel, whose window may lie to one side of it."""

    @property
    def margins(self) -> tuple[tuple[int, int], ...]:
        return tuple((p, span - 1 - p) for p, span in zip(self.padding, self.spans, strict=True))
