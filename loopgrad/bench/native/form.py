"""A pair of native loops as a torch function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from loopgrad.bench.workload import Form

Array = Any  # a float32 array in C order, unless it holds integers
ZERO, HALF, ONE = map(np.float32, (0, 0.5, 1))

_REORDERING = {"reassoc", "contract", "nsz", "arcp"}  # which lets sums be vectorised


@dataclass(frozen=True)
class Native:
    """`forward(*inputs, y, *kept)` and `backward(*inputs, y, *kept, dy, *gradients)` fill arrays.

    Those are made once, with the `shapes` of `y` and `kept`, and the next call writes over them.
    """

    forward: Callable[..., None]
    backward: Callable[..., None]
    shapes: Callable[..., Sequence[tuple[int, ...]]]
    is_parallel: bool = False

    def form(self, is_compiled: bool = True) -> Form:
        jit = numba.njit(parallel=self.is_parallel, fastmath=_REORDERING, error_model="numpy")
        forward, backward = (jit(fn) if is_compiled else fn for fn in (self.forward, self.backward))
        made: list[Array] = []
        gradients: dict[int, Array] = {}
        shapes = self.shapes

        class Loop(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, *args: Any) -> Tensor:
                ctx.inputs = inputs = [*map(_in_numpy, args)]
                if not made:
                    made.extend(np.zeros(shape or 1, np.float32) for shape in shapes(*inputs))
                    floats = [i for i, x in enumerate(args) if getattr(x, "requires_grad", False)]
                    gradients.update((i, np.zeros_like(inputs[i])) for i in floats)
                forward(*inputs, *made)
                ctx.args = args
                return torch.from_numpy(made[0].reshape(shapes(*inputs)[0]))

            @staticmethod
            def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
                backward(*ctx.inputs, *made, _in_numpy(dy), *gradients.values())
                return tuple(
                    torch.from_numpy(gradients[i].reshape(x.shape)) if i in gradients else None
                    for i, x in enumerate(ctx.args)
                )

        return Loop.apply


def _in_numpy(x: Any) -> Any:
    """A tensor with no dimensions gets one."""
    if isinstance(x, Tensor):
        return np.ascontiguousarray(x.detach().numpy())
    return np.float32(x) if isinstance(x, float) else x
