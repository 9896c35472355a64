"""A row for each op, at a size from a model that uses it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from loopgrad import drop_ins
from loopgrad import functional as ops
from loopgrad.bench import peers
from loopgrad.bench.workload import Form, Forms, Workload, normal
from loopgrad.ops.taps import TapTable

SPHERE_IMAGES = 32, 21, 60, 60

# Forward and each of two gradients multiply and add once for every term.
_FLOPS_PER_TERM = 6


def beside(ours: Form, *others: Form, **settings: Any) -> Callable[[torch.device], Forms]:
    """Forms that take the same settings. `x_by_name` is listed as "name"."""
    named = {f.__name__.rpartition("_by_")[2]: partial(f, **settings) for f in others}
    return lambda device: (partial(ours, **settings), {**named})


def _drop_in(name: str, op: str, inputs: Callable[[], list[Tensor]], **settings: Any) -> Workload:
    forms = beside(getattr(drop_ins, op), getattr(F, op), **settings)
    return Workload(name, inputs, forms, batched=2 if op == "grid_sample" else 1)


def _warp(*shape: int) -> Callable[[], list[Tensor]]:
    """Images, and a grid that moves each pixel by about one."""

    def inputs() -> list[Tensor]:
        batch, _, *sizes = shape
        centres = torch.meshgrid([(2 * torch.arange(n) + 1) / n - 1 for n in sizes], indexing="ij")
        moves = off_kinks(batch, *sizes, len(sizes)) * 2 / torch.tensor(sizes[::-1])
        return [torch.randn(shape), torch.stack(centres[::-1], -1) + moves]

    return inputs


def off_kinks(*shape: int, spread: Any = 1) -> Tensor:
    """Moves in pixels that are far from whole, where rounding decides which slope is taken."""
    return (spread * torch.randn(shape)).round() + 0.9 * torch.rand(shape) - 0.95


def _tiling(device: torch.device) -> Forms:
    return partial(ops.depth_to_space, block=8), {"pixel_shuffle": lambda x: F.pixel_shuffle(x, 8)}


def _expand(device: torch.device) -> Forms:
    taps = TapTable.sphere(60, 60)
    patches = peers.pixel_index(taps, device).transpose(1, 2).contiguous()
    return partial(ops.expand_patches, taps=taps), {
        "index_select": partial(peers.expand_by_index_select, patches=patches),
        "gather": partial(peers.expand_by_gather, patches=patches),
    }


def _table_conv(device: torch.device) -> Forms:
    taps = TapTable.sphere(60, 60)
    patches = peers.pixel_index(taps, device).transpose(1, 2).contiguous()
    return lambda x, weight: ops.table_conv(x, taps, weight), {
        "conv2d": partial(peers.table_conv_by_conv2d, patches=patches),
    }


def _bilinear_conv(device: torch.device) -> Forms:
    taps = TapTable.sphere(60, 60, mode="bilinear")
    index = peers.pixel_index(taps, device).permute(4, 2, 3, 0, 1).contiguous()
    shares = torch.tensor(taps.weights, dtype=torch.float32, device=device).permute(4, 2, 3, 0, 1)
    return lambda x, weight: ops.table_conv(x, taps, weight), {
        "gathers": partial(peers.blended_conv_by_gathers, index=index, shares=shares.contiguous()),
        "grid_sample": partial(
            peers.blended_conv_by_grid_sample, grid=peers.tap_grid(taps, device)
        ),
    }


def _table_max_pool(device: torch.device) -> Forms:
    taps = TapTable.sphere(60, 60, stride=2)
    index = peers.pixel_index(taps, device)
    patches, planes = index.transpose(1, 2).contiguous(), index.permute(2, 3, 0, 1).contiguous()
    return partial(ops.table_max_pool, taps=taps), {
        "max_pool2d": lambda x: F.max_pool2d(peers.expand_by_gather(x, patches), 3),
        "max": lambda x: peers.read_by_gather(x, planes.flatten(0, 1)).max(2).values,
    }


def _remap(device: torch.device) -> Forms:
    """A log-polar view of 128 x 128 images, with four taps."""
    angles, radii = torch.linspace(0, math.tau, 128)[:, None], torch.logspace(0, 1, 128, base=62)
    rows, cols = ((63.5 + radii * wave(angles)).long() for wave in (torch.sin, torch.cos))
    index = ((rows * 128 + cols)[..., None] + torch.tensor([0, 1, 128, 129])).to(device)
    return lambda x, weights: ops.remap(x, index, weights), {
        "gathers": partial(peers.remap_by_gathers, index=index),
        "embedding_bag": partial(peers.remap_by_embedding_bag, index=index),
    }


def _local(name: str, x: tuple[int, ...], size: int, groups: int = 1) -> Workload:
    kernel = (size,) * len(x[2:])
    kernels = x[0], *(groups,) * (groups > 1), math.prod(x[2:]), *kernel
    others = [peers.local_conv_by_unfold] * (len(kernel) == 2)
    forms = beside(ops.local_conv, *others, groups=groups)
    return Workload(name, normal(x, kernels), forms, 2, flops(*x, *kernel))


def _deformation() -> list[Tensor]:
    x, mask, weight = normal((4, 64, 64, 64), (4, 9, 64, 64), (64, 64, 3, 3))()
    return [x, off_kinks(4, 18, 64, 64), mask, weight]


def _deform(x: Tensor, offset: Tensor, mask: Tensor, weight: Tensor) -> Tensor:
    return ops.deform_conv2d(x, offset, weight, padding=1, mask=mask)


def flops(*sizes: int) -> int:
    return _FLOPS_PER_TERM * math.prod(sizes)


_FILTERS = normal(SPHERE_IMAGES, (40, 21, 3, 3))
_PHOTO = 1500, 2000

OWN_OPS = [
    Workload("tiling", normal((64, 320, 15, 20)), _tiling, 1),
    Workload("expand", normal(SPHERE_IMAGES), _expand, 1),
    Workload("table_conv", _FILTERS, _table_conv, 1, flops(*SPHERE_IMAGES, 40, 9)),
    Workload("table_conv_bilinear", _FILTERS, _bilinear_conv, 1, flops(*SPHERE_IMAGES, 40, 9)),
    Workload("table_max_pool", normal((32, 40, 60, 60)), _table_max_pool, 1),
    Workload("remap", normal((16, 16, 128, 128), (128, 128, 4)), _remap, 1),
    _local("local_conv_k3", (1, 256, 24, 24), 3),
    _local("local_conv_k9", (1, 256, 24, 24), 9),
    _local("local_conv_k5", (8, 64, 64, 64), 5),
    _local("local_conv_groups", (16, 128, 28, 28), 7, groups=8),
    _local("local_conv_3d", (2, 32, 32, 32, 32), 3),
    Workload(
        "locally_connected",
        normal((32, 32, 32, 32), (30, 30, 32, 32, 3, 3)),
        beside(ops.locally_connected, peers.unshared_by_unfold, peers.unshared_by_views),
        batched=1,
        flops=flops(32, 30, 30, 32, 32, 9),
    ),
    Workload(
        "correlation",
        normal(*[(4, 64, 48, 64)] * 2),
        beside(
            ops.correlation,
            peers.correlation_by_unfold,
            max_displacement=4,
        ),
        batched=2,
        flops=flops(4, 64, 48, 64, 81),
    ),
    Workload(
        "deform_conv2d",
        _deformation,
        beside(_deform, peers.deform_by_grid_sample),
        batched=3,
        flops=flops(4, 64, 64, 64, 64, 9),
    ),
    Workload(
        "split_tiles",
        normal((1, 3, *_PHOTO)),
        beside(
            ops.split_tiles,
            peers.split_by_gather,
            size=256,
            overlap=32,
        ),
        batched=1,
    ),
    Workload(
        "merge_tiles",
        normal((1, 63, 3, 256, 256)),
        beside(
            ops.merge_tiles,
            peers.merge_by_index_add,
            peers.merge_by_scatter_add,
            shape=_PHOTO,
            overlap=32,
        ),
        batched=1,
    ),
    Workload(
        "kde", normal((50_000,), (256,)), beside(ops.kde, peers.kde_by_broadcast, bandwidth=0.3), 1
    ),
]

DROP_INS = [
    _drop_in("pixel_shuffle", "pixel_shuffle", normal((16, 256, 48, 48)), upscale_factor=2),
    _drop_in("pixel_unshuffle", "pixel_unshuffle", normal((8, 3, 512, 512)), downscale_factor=4),
    _drop_in("channel_shuffle", "channel_shuffle", normal((64, 116, 28, 28)), groups=2),
    *(
        _drop_in(f"pad_{mode}", "pad", normal((8, 64, 128, 128)), pad=(3, 3, 3, 3), mode=mode)
        for mode in ("constant", "reflect", "replicate", "circular")
    ),
    _drop_in("unfold", "unfold", normal((8, 64, 64, 64)), kernel_size=3, padding=1),
    _drop_in("fold", "fold", normal((8, 576, 4096)), output_size=64, kernel_size=3, padding=1),
    *(
        _drop_in(name, "grid_sample", _warp(*shape), mode=mode, align_corners=False)
        for name, shape, mode in [
            ("grid_sample_features", (8, 64, 64, 64), "bilinear"),
            ("grid_sample_rgb", (8, 3, 256, 256), "bilinear"),
            ("grid_sample_bicubic", (8, 3, 256, 256), "bicubic"),
            ("grid_sample_3d", (2, 4, 64, 64, 64), "bilinear"),
        ]
    ),
]
