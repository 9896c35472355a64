"""Learn another 3x3 kernel for each pixel, through a nested loop.

    python examples/per_position_kernels.py

The kernels learn to carry one frame's features to the next, whose halves move apart.
"""

import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import loopgrad as lg

CHANNELS, SIDE = 256, 24


def propagate(features: Tensor, kernels: Tensor) -> Tensor:
    """Weigh each pixel's neighbours by that pixel's kernel, in all channels alike."""
    padded, out = F.pad(features, (1, 1, 1, 1)), torch.zeros_like(features)
    for y in range(SIDE):
        for x in range(SIDE):
            for p in range(3):
                for q in range(3):
                    out[:, y, x] += kernels[y, x, p, q] * padded[:, y + p, x + q]
    return out


def frames() -> tuple[Tensor, Tensor]:
    """Random features, and the same with the left half a pixel lower and the right half higher."""
    before = torch.randn(CHANNELS, SIDE, SIDE)
    padded, middle = F.pad(before, (0, 0, 1, 1)), SIDE // 2
    return before, torch.cat([padded[:, :-2, :middle], padded[:, 2:, middle:]], 2)


def step(form: Callable[[Tensor, Tensor], Tensor], kernels: Tensor) -> tuple[float, float]:
    """Compute the kernels' gradient on new frames. Gives the loss and the milliseconds taken."""
    (before, after), start = frames(), time.perf_counter()
    kernels.grad = None
    loss = F.mse_loss(form(before, kernels), after)
    loss.backward()
    return loss.item(), 1e3 * (time.perf_counter() - start)


def main() -> None:
    torch.manual_seed(0)
    compiled = lg.compile(propagate)
    kernels = torch.zeros(SIDE, SIDE, 3, 3, requires_grad=True)
    optimizer = torch.optim.Adam([kernels], lr=0.05)
    for count in range(101):
        loss, compiled_ms = step(compiled, kernels)
        optimizer.step()
        if count % 25 == 0:
            print(f"step {count}: loss {loss:.4f}")
    print(f"A step takes {compiled_ms:.1f} ms compiled, {step(propagate, kernels)[1]:.0f} ms plain")
    lg.explain(compiled, frames()[0], kernels)


if __name__ == "__main__":
    main()
