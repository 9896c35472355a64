"""Every row of the benchmark: the ops, the bridge, compiled loops and saved activations."""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from loopgrad import functional as ops
from loopgrad.bench import peers, resnet
from loopgrad.bench.activations import Training
from loopgrad.bench.experts import EXPERTS
from loopgrad.bench.loops import CASES, MODELS, Case, layers
from loopgrad.bench.networks import NETWORKS
from loopgrad.bench.op_workloads import DROP_INS, OWN_OPS, SPHERE_IMAGES
from loopgrad.bench.sampling import SAMPLING
from loopgrad.bench.workload import Form, Forms, Workload, normal
from loopgrad.compiler.compiled import compile
from loopgrad.interop.bridge.op import from_jax
from loopgrad.interop.saved.codecs import BUILT_IN
from loopgrad.ops.taps import TapTable

_LOOP_SCALE = 4
_OTHER_SCALES = {
    "stereo_cost_volume": 8,
    "flow_correlation": 8,
    "roi_max_pool": 8,
    "iir_filter": 32,
    "envelope": 16,
}


def _overhead(device: torch.device) -> Forms:
    return from_jax(lambda x: 2 * x), {"bare Function": peers.BareDouble.apply}


def _layer_expand(device: torch.device) -> Forms:
    taps = TapTable.sphere(60, 60)
    loop = compile(layers.expand_through_numpy, through_numpy=True, strict=True)
    return partial(loop, rings=layers.rings_of(taps)), {
        "lg.expand_patches": partial(ops.expand_patches, taps=taps)
    }


def _layer_local_conv(device: torch.device) -> Forms:
    layer = layers.Propagation()
    forward = compile(layer.forward, strict=True)

    def loop(x: Tensor, kernels: Tensor) -> Tensor:
        layer.features = F.pad(x, (1, 1, 1, 1))
        return forward(kernels, *x.shape)

    return loop, {"lg.local_conv": ops.local_conv}


def _layer_tiling(device: torch.device) -> Forms:
    layer = layers.Tiles(torch.zeros(16, 5, 120, 160, device=device), 8)
    return compile(layer.forward, strict=True), {
        "lg.depth_to_space": partial(ops.depth_to_space, block=8)
    }


def _loop(name: str, case: Case) -> Workload:
    loop, inputs = case
    return Workload(
        name,
        partial(inputs, _LOOP_SCALE),
        lambda device: (compile(loop, strict=True), {"eager loop": loop}),
        is_loop=True,
    )


def _loop_at_size(name: str) -> Workload:
    """Where torch has no better way to say it, the loop itself is the expert's form."""
    loop, inputs = CASES[name]
    peer, form = ("expert", EXPERTS[name].loop) if name in EXPERTS else ("eager loop", loop)
    return Workload(
        f"loop_{name}",
        EXPERTS[name].inputs if name in EXPERTS else partial(inputs, _OTHER_SCALES[name]),
        lambda device: (compile(loop, strict=True), {peer: form}),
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


OPS = [replace(op, is_op=True) for op in (*OWN_OPS, *SAMPLING, *DROP_INS)]

WORKLOADS = {
    workload.name: workload
    for workload in [
        *OPS,
        *NETWORKS,
        Workload("overhead", normal((8,)), _overhead, compile_peers=False),
        Workload("layer_expand", normal(SPHERE_IMAGES), _layer_expand, 1, compile_peers=False),
        Workload(
            "layer_local_conv",
            normal((1, 256, 24, 24), (1, 576, 3, 3)),
            _layer_local_conv,
            compile_peers=False,
        ),
        Workload("layer_tiling", normal((16, 320, 15, 20)), _layer_tiling, compile_peers=False),
        *map(_saved, BUILT_IN),
        *map(_loop_at_size, CASES),
        *(_loop(f"model_{name}", case) for name, case in MODELS.items()),
    ]
}
