"""Caffe's Tiling layer as a nested loop, at the size of VPGNet's head (Lee et al. 2017).

    python examples/tiling_layer.py

The layer keeps its canvas and writes it again on each step. Without the decorator, the second
step fails with "Trying to backward through the graph a second time".
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import loopgrad as lg

BATCH, CLASSES, TILE, HEIGHT, WIDTH = 4, 5, 8, 15, 20


class Tiling(nn.Module):
    """Lay each position's channels out as one square tile for each class."""

    canvas: Tensor

    def __init__(self) -> None:
        super().__init__()
        canvas = torch.zeros(BATCH, CLASSES, HEIGHT * TILE, WIDTH * TILE)
        self.register_buffer("canvas", canvas, persistent=False)

    @lg.compile
    def forward(self, x: Tensor) -> Tensor:
        for k in range(CLASSES):
            for row in range(HEIGHT):
                for col in range(WIDTH):
                    tile = x[:, k * TILE**2 : (k + 1) * TILE**2, row, col].view(-1, TILE, TILE)
                    top, left = row * TILE, col * TILE
                    self.canvas[:, k, top : top + TILE, left : left + TILE] = tile
        return self.canvas


def main() -> None:
    torch.manual_seed(0)
    head, tiling = nn.Conv2d(16, CLASSES * TILE**2, 1), Tiling()
    teacher = nn.Conv2d(16, CLASSES * TILE**2, 1).requires_grad_(False)
    optimizer = torch.optim.Adam(head.parameters(), lr=0.03)
    for step in range(61):
        features = torch.randn(BATCH, 16, HEIGHT, WIDTH)
        labels = F.pixel_shuffle(teacher(features), TILE).argmax(1)
        loss = F.cross_entropy(tiling(head(features)), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 20 == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    lg.explain(tiling, head(features))


if __name__ == "__main__":
    main()
