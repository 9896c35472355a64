"""Draw the numbers that `torch.bernoulli` compares its chances with, without those chances.

Which random number goes to which element is up to torch's kernel. So each known layout is tried
beside that kernel, once for each device and dtype.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from loopgrad.compiler.ir.graphs import Meta, Op
from loopgrad.interop import torch_internals as internals

_LANES = 4  # the numbers that one round of Philox gives a thread
_OFFSET_PER_CALL = 12  # of Philox, in CUDA's Bernoulli kernel
_TRIED = 1031  # elements


class Layout(NamedTuple):
    """`draw` takes a generator and the chances' `Meta`. It gives numbers in [0, 1)."""

    draw: Op
    is_closed_above: bool  # The kernel's own are in (0, 1], and it has 1 wherever these have 0.
    most: Callable[[torch.device], float]  # elements


def noise_for(meta: Meta) -> Meta:
    return meta._replace(dtype=torch.promote_types(meta.dtype, torch.float32))


def _in_order(generator: torch.Generator | None, meta: Meta) -> Tensor:
    shape, dtype, device, _ = noise_for(meta)
    return torch.rand(shape, generator=generator, dtype=dtype, device=device)


def _by_threads(generator: torch.Generator | None, meta: Meta) -> Tensor:
    """A thread of CUDA's kernel serves four neighbours. One of `rand` serves four far apart."""
    shape, dtype, device, _ = noise_for(meta)
    generator, count = generator or torch.cuda.default_generators[device.index], math.prod(shape)
    offset = generator.get_offset()
    drawn = torch.rand(
        _LANES, _threads(device), generator=generator, dtype=torch.float32, device=device
    )
    generator.set_offset(offset + _OFFSET_PER_CALL)
    return drawn.T[: -(-count // _LANES)].flatten()[:count].view(shape).to(dtype)


@functools.cache
def _threads(device: torch.device) -> int:
    about = torch.cuda.get_device_properties(device)
    return about.multi_processor_count * about.max_threads_per_multi_processor


_LAYOUTS = (
    Layout(Op("uniform", _in_order), False, lambda _: math.inf),
    Layout(Op("uniform_by_threads", _by_threads), True, lambda device: _LANES * _threads(device)),
)


def layout_for(meta: Meta, is_dense: bool) -> Layout | None:
    """None if no layout gives torch's draws for such chances. A GPU's is known for dense ones."""
    if meta.device.type != "cpu" and not is_dense:
        return None
    layout = _confirmed(meta.dtype, meta.device)
    return layout if layout and math.prod(meta.shape) <= layout.most(meta.device) else None


@functools.cache
def _confirmed(dtype: torch.dtype, device: torch.device) -> Layout | None:
    with internals.outside_transforms():
        chances = torch.linspace(0.2, 0.8, _TRIED, dtype=dtype, device=device)
        for layout in _LAYOUTS[: {"cpu": 1, "cuda": 2}.get(device.type, 0)]:
            ours, theirs = (torch.Generator(device).manual_seed(0) for _ in range(2))
            hits = layout.draw.run(ours, Meta((_TRIED,), dtype, device)) < chances
            is_same = hits.equal(torch.bernoulli(chances, generator=theirs).bool())
            if is_same and ours.get_state().equal(theirs.get_state()):
                return layout
    return None
