"""Three layers in the form that their authors first wrote them, at their real sizes.

Each has a matching op, and so shows what compiling a loop costs beside a hand-written kernel.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from loopgrad.ops.taps import TapTable

Rings = dict[tuple[int, int], np.ndarray]

RING = [(2, 1), (2, 2), (1, 2), (0, 2), (0, 1), (0, 0), (1, 0), (2, 0)]


def rings_of(taps: TapTable) -> Rings:
    """A 3x3 table as the dict that `TapTable.from_ring` reads."""
    rows, cols = zip(*RING, strict=True)
    ring = np.stack([taps.cols[:, :, rows, cols], taps.rows[:, :, rows, cols]], 2)
    return {(r, c): ring[r, c] for r, c in np.ndindex(ring.shape[:2])}


def _fill_rings(cells: np.ndarray, plane: np.ndarray, rings: Rings) -> np.ndarray:
    n = 0
    for r in range(plane.shape[0]):
        for c in range(plane.shape[1]):
            taps = np.matrix(rings[(r, c)])
            for k, (p, q) in enumerate(RING):
                cells[n, p, q] = plane[taps[1, k], taps[0, k]]
            n += 1
    return cells


def expand_through_numpy(images: Tensor, rings: Rings) -> Tensor:
    """`expand_patches`, one plane at a time and by way of NumPy."""
    batch, channels, h, w = images.shape
    result = torch.zeros(batch, channels, 3 * h, 3 * w).to(images.device)
    for b in range(batch):
        for ch in range(channels):
            plane = images[b, ch]
            windows = F.pad(plane, (1, 1, 1, 1)).unfold(0, 3, 1).unfold(1, 3, 1)
            cells = windows.contiguous().view(-1, 3, 3).detach().cpu().numpy()
            cells = _fill_rings(cells, plane.detach().cpu().numpy(), rings)
            big = torch.from_numpy(cells).view(h, w, 3, 3).permute(0, 2, 1, 3)
            result[b, ch] = big.contiguous().view(3 * h, 3 * w)
    return result


class Propagation(torch.nn.Module):
    """`local_conv`, of the padded `features` that the layer holds."""

    features: Tensor

    def forward(self, kernels: Tensor, b: int, c: int, h: int, w: int) -> Tensor:
        out = torch.empty([b, c, h, w], device=kernels.device)
        for n in range(b):
            for y in range(h):
                for x in range(w):
                    total: Tensor | int = 0
                    for p in range(3):
                        for q in range(3):
                            weight = kernels[n, y * w + x, p, q]
                            total = total + self.features[n, :, y + p, x + q] * weight
                    out[n, :, y, x] = total
        return out


class Tiles(torch.nn.Module):
    """`depth_to_space`, into a canvas that is written again on each step."""

    def __init__(self, canvas: Tensor, side: int) -> None:
        super().__init__()
        self.canvas, self.side = canvas, side

    def forward(self, x: Tensor) -> Tensor:
        s = self.side
        for m in range(self.canvas.shape[1]):
            for r in range(x.shape[2]):
                for c in range(x.shape[3]):
                    tile = x[:, m * s**2 : (m + 1) * s**2, r, c].view(-1, s, s)
                    self.canvas[:, m, r * s : (r + 1) * s, c * s : (c + 1) * s] = tile
        return self.canvas
