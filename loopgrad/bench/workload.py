"""What one row of the benchmark is made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

Form = Callable[..., Any]  # gives a tensor, or a tuple of them; a module's parameters get gradients
Forms = tuple[Form, dict[str, Form]]


@dataclass(frozen=True)
class Workload:
    """One row of the benchmark."""

    name: str
    inputs: Callable[[], Sequence[Any]]  # new arguments, whose float tensors get gradients
    forms: Callable[[torch.device], Forms]  # ours, and the others by name
    batched: int = 0  # how many inputs, from the first, have the batch that `--scale` multiplies
    flops: int = 0  # of a step's multiplications and additions, at scale 1
    compile_peers: bool = True
    is_op: bool = False  # Its plain form is one more peer.
    is_loop: bool = False  # Its peer is an eager loop, and each step has new data.
    is_lossy: bool = False  # Its forms are `Training`s, and our gradient is approximate.

    def scaled(self, scale: int) -> "Workload":
        """The same with `scale` times the batch."""

        def inputs() -> list[Any]:
            arguments = list(self.inputs())
            batches = [torch.cat([x] * scale) for x in arguments[: self.batched]]
            return batches + arguments[self.batched :]

        return self if scale == 1 else replace(self, inputs=inputs, flops=scale * self.flops)


def normal(*shapes: tuple[int, ...]) -> Callable[[], list[Tensor]]:
    """Inputs that are float32 noise."""
    return lambda: [torch.randn(shape) for shape in shapes]
