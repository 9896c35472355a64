"""What the benchmark runs. To add a row, add a `Workload` to the list at the end."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from loopgrad import functional as ops
from loopgrad.bench import peers
from loopgrad.interop.bridge import from_jax
from loopgrad.ops.taps import TapTable

Form = Callable[..., Tensor]
Forms = tuple[Form, dict[str, Form]]


@dataclass(frozen=True)
class Workload:
    """One row of the benchmark."""

    name: str
    shapes: list[tuple[int, ...]]  # of the float32 inputs, which all get gradients
    forms: Callable[[torch.device], Forms]  # ours, and the torch forms by name
    compile_peers: bool = True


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
    index = peers.pixel_index(taps, device)
    patches, planes = index.transpose(1, 2).contiguous(), index.permute(2, 3, 0, 1).contiguous()
    return lambda x, weight: ops.table_conv(x, taps, weight), {
        "conv2d": partial(peers.table_conv_by_conv2d, patches=patches),
        "matmul": partial(peers.table_conv_by_matmul, planes=planes),
    }


def _local_conv(device: torch.device) -> Forms:
    forms: dict[str, Form] = {
        "unfold": peers.local_conv_by_unfold,
        "shifts": peers.local_conv_by_shifts,
    }
    return ops.local_conv, forms


def _kde(device: torch.device) -> Forms:
    broadcast = partial(peers.kde_by_broadcast, bandwidth=0.3)
    return partial(ops.kde, bandwidth=0.3), {"broadcast": broadcast}


def _overhead(device: torch.device) -> Forms:
    return from_jax(lambda x: 2 * x), {"bare Function": peers.BareDouble.apply}


WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("tiling", [(64, 320, 15, 20)], _tiling),
        Workload("expand", [(32, 21, 60, 60)], _expand),
        Workload("table_conv", [(32, 21, 60, 60), (40, 21, 3, 3)], _table_conv),
        Workload("local_conv_k3", [(1, 256, 24, 24), (1, 576, 3, 3)], _local_conv),
        Workload("local_conv_k9", [(1, 256, 24, 24), (1, 576, 9, 9)], _local_conv),
        Workload("local_conv_k5", [(8, 64, 64, 64), (8, 4096, 5, 5)], _local_conv),
        Workload("kde", [(50_000,), (256,)], _kde),
        Workload("overhead", [(8,)], _overhead, compile_peers=False),
    ]
}
