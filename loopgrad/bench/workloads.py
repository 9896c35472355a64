"""What the benchmark runs. To add a row, add a `Workload` to the list at the end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from loopgrad import functional as ops
from loopgrad.bench import peers, resnet
from loopgrad.bench.activations import Training
from loopgrad.bench.loops import CASES, layers
from loopgrad.compiler.compiled import compile
from loopgrad.interop.bridge import from_jax
from loopgrad.interop.codecs import BUILT_IN
from loopgrad.ops.taps import TapTable

Form = Callable[..., Any]  # gives a tensor, or a tuple of them; a module's parameters get gradients
Forms = tuple[Form, dict[str, Form]]

_LOOP_SCALE = 4


@dataclass(frozen=True)
class Workload:
    """One row of the benchmark."""

    name: str
    inputs: Callable[[], Sequence[Any]]  # new arguments, whose float tensors get gradients
    forms: Callable[[torch.device], Forms]  # ours, and the others by name
    compile_peers: bool = True
    is_loop: bool = False  # Its peer is an eager loop, and each step has new data.
    is_lossy: bool = False  # Its forms are `Training`s, and our gradient is approximate.


def normal(*shapes: tuple[int, ...]) -> Callable[[], list[Tensor]]:
    """Inputs that are float32 noise."""
    return lambda: [torch.randn(shape) for shape in shapes]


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


def _layer_expand(device: torch.device) -> Forms:
    taps = TapTable.sphere(60, 60)
    loop = compile(layers.expand_through_numpy, through_numpy=True)
    return partial(loop, rings=layers.rings_of(taps)), {
        "lg.expand_patches": partial(ops.expand_patches, taps=taps)
    }


def _layer_local_conv(device: torch.device) -> Forms:
    layer = layers.Propagation()
    forward = compile(layer.forward)

    def loop(x: Tensor, kernels: Tensor) -> Tensor:
        layer.features = F.pad(x, (1, 1, 1, 1))
        return forward(kernels, *x.shape)

    return loop, {"lg.local_conv": ops.local_conv}


def _layer_tiling(device: torch.device) -> Forms:
    layer = layers.Tiles(torch.zeros(16, 5, 120, 160, device=device), 8)
    return compile(layer.forward), {"lg.depth_to_space": partial(ops.depth_to_space, block=8)}


def _loop(name: str) -> Workload:
    loop, inputs = CASES[name]
    return Workload(
        f"loop_{name}",
        partial(inputs, _LOOP_SCALE),
        lambda device: (compile(loop), {"eager loop": loop}),
        is_loop=True,
    )


def _saved(codec: str) -> Workload:
    def inputs() -> list[Tensor]:
        pixels = torch.randint(256, (32, 3, 224, 224), dtype=torch.uint8)
        return [pixels, torch.randint(resnet.CLASSES, (len(pixels),))]

    def forms(device: torch.device) -> Forms:
        model = resnet.resnet18().to(device)
        others: dict[str, Form] = {
            "plain": Training(model),
            "checkpoint": Training(model, recompute=True),
        }
        return Training(model, codec), others

    return Workload(f"saved_{codec}", inputs, forms, compile_peers=False, is_lossy=True)


_IMAGES = 32, 21, 60, 60
_FEATURES = 1, 256, 24, 24

WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("tiling", normal((64, 320, 15, 20)), _tiling),
        Workload("expand", normal(_IMAGES), _expand),
        Workload("table_conv", normal(_IMAGES, (40, 21, 3, 3)), _table_conv),
        Workload("local_conv_k3", normal(_FEATURES, (1, 576, 3, 3)), _local_conv),
        Workload("local_conv_k9", normal(_FEATURES, (1, 576, 9, 9)), _local_conv),
        Workload("local_conv_k5", normal((8, 64, 64, 64), (8, 4096, 5, 5)), _local_conv),
        Workload("kde", normal((50_000,), (256,)), _kde),
        Workload("overhead", normal((8,)), _overhead, compile_peers=False),
        Workload("layer_expand", normal(_IMAGES), _layer_expand, compile_peers=False),
        Workload(
            "layer_local_conv",
            normal(_FEATURES, (1, 576, 3, 3)),
            _layer_local_conv,
            compile_peers=False,
        ),
        Workload("layer_tiling", normal((16, 320, 15, 20)), _layer_tiling, compile_peers=False),
        *map(_saved, BUILT_IN),
        *map(_loop, CASES),
    ]
}
