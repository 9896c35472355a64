"""Run a codec's kernel on blocks of fixed sizes, so that a new size of tensor compiles nothing."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from loopgrad.interop.bridge.op import call
from loopgrad.interop.runtime.recycling import ask_for_huge_pages
from loopgrad.ops.codecs import GROUP

# By device, the groups in a small block and in a large one. The large one repays a call's own cost.
GROUPS = {"cpu": (1 << 8, 1 << 11), "cuda": (1 << 11, 1 << 15)}
_OWN_MAPPING_BYTES = 32 << 20  # glibc keeps nothing larger in its heap.

_compiled: set[Hashable] = set()


def by_blocks(
    kernel: Callable[..., Any], tensors: Sequence[Tensor], *settings: Any, seed: int | None = None
) -> list[Tensor]:
    """The kernel's results, which like its inputs have a row for each group of values.

    A flat tensor is values that are yet to be put in groups. A 0-d result is whether all is well.
    """
    first, (small, large) = tensors[0], GROUPS[tensors[0].device.type]
    count = -(-len(first) // GROUP) if first.ndim == 1 else len(first)

    def run(start: int, step: int) -> Sequence[Tensor]:
        blocks = [_block(x, start, step) for x in tensors]
        if seed is not None:
            blocks.append(first.new_full((), (seed + start * GROUP) % 2**31, dtype=torch.int32))
        made = call(kernel, (*blocks, *settings), {})
        return made if isinstance(made, tuple) else (made,)

    step, other = (small, large) if count <= small else (large, small)
    kind = kernel, settings, first.device, *[(x.dtype, x.shape[1:]) for x in tensors]
    if kind not in _compiled:
        run(0, other)
        _compiled.add(kind)
    results: list[Tensor] = []
    for start in range(0, count, step):
        made = run(start, step)
        results = results or [_room_for(y, count) if y.ndim else y for y in made]
        for whole, y in zip(results, made, strict=True):
            if y.ndim:
                whole[start : start + step] = y[: count - start]
            else:
                whole &= y
    return results


def _block(x: Tensor, start: int, step: int) -> Tensor:
    """The last block is filled up with its last value or row, which widens no group's bounds."""
    unit = GROUP if x.ndim == 1 else 1
    part = x[start * unit : (start + step) * unit]
    if len(part) < step * unit:
        whole = part.new_empty(step * unit, *part.shape[1:])
        whole[: len(part)], whole[len(part) :] = part, part[-1]
        part = whole
    return part.view(step, -1)


def _room_for(block: Tensor, rows: int) -> Tensor:
    padded = block.new_empty(rows, block.shape[1])
    if padded.is_cpu and padded.nbytes > _OWN_MAPPING_BYTES:
        ask_for_huge_pages(padded.data_ptr(), padded.nbytes)
    return padded
