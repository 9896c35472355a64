"""Compact rewrites of whole networks, each timed with loopgrad's op and with its torch form.

They have the layers and sizes of the papers, with random weights, and leave out the losses.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopgrad import sampling
from loopgrad.bench import resnet
from loopgrad.bench.workload import Forms, Workload, normal

Lookup = Callable[[Tensor], Tensor]  # from coordinates to the correlations around them
Pyramid = Callable[[Tensor, Tensor, int], Lookup]  # from two feature maps and a radius
Attention = Callable[[Tensor, list[tuple[int, ...]], Tensor, Tensor], Tensor]

_LEVELS, _ITERATIONS = 4, 12
_WIDTH, _HEADS, _POINTS, _LAYERS, _QUERIES = 256, 8, 4, 6, 300


def pyramid_by_lookups(a: Tensor, b: Tensor, radius: int) -> Lookup:
    side = 2 * radius + 1

    def look_up(at: Tensor) -> Tensor:
        found = sampling.correlation_lookup(a, b, at, radius, levels=_LEVELS)
        by_axis = found.unflatten(1, (_LEVELS, side, side)).transpose(2, 3)
        return by_axis.flatten(1, 3) * a.shape[1] ** 0.5

    return look_up


def pyramid_by_volume(a: Tensor, b: Tensor, radius: int) -> Lookup:
    """RAFT's own way: the volume of all pairs is built once, and each iteration samples it."""
    batch, channels, *sizes = a.shape
    volumes = [(a.flatten(2).mT @ b.flatten(2) / channels**0.5).view(-1, 1, *sizes)]
    while len(volumes) < _LEVELS:
        volumes.append(F.avg_pool2d(volumes[-1], 2))
    steps = torch.arange(-radius, radius + 1, device=a.device)
    window = torch.stack(torch.meshgrid(steps, steps, indexing="ij"), -1)

    def look_up(at: Tensor) -> Tensor:
        found = []
        for i, volume in enumerate(volumes):
            places = at.movedim(1, -1).reshape(-1, 1, 1, 2) / 2**i + window
            grid = 2 * places / (at.new_tensor(volume.shape[:1:-1]) - 1) - 1
            found.append(F.grid_sample(volume, grid, align_corners=True).view(batch, *sizes, -1))
        return torch.cat(found, -1).movedim(-1, 1).contiguous()

    return look_up


def attention_by_grid_sample(
    value: Tensor, shapes: list[tuple[int, ...]], locations: Tensor, weights: Tensor
) -> Tensor:
    """The form that Deformable DETR has where its CUDA kernel is not built."""
    (batch, _, heads, channels), samples = value.shape, []
    grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1)
    for i, part in enumerate(value.split([*map(math.prod, shapes)], 1)):
        image = part.permute(0, 2, 3, 1).reshape(batch * heads, channels, *shapes[i])
        samples.append(F.grid_sample(image, grids[:, :, i], align_corners=False))
    shares = weights.transpose(1, 2).reshape(batch * heads, 1, weights.shape[1], -1)
    sums = (torch.stack(samples, -2).flatten(-2) * shares).sum(-1)
    return sums.view(batch, heads * channels, -1).mT


def _conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2), nn.ReLU())


def _pixels(like: Tensor) -> Tensor:
    """Each pixel's column and row: (1, 2, height, width)."""
    axes = [torch.arange(n, dtype=like.dtype, device=like.device) for n in like.shape[:1:-1]]
    return torch.stack(torch.meshgrid(axes, indexing="xy"))[None]


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        inner, stride = outputs // 4, 1 if inputs == outputs else 2
        self.residual = nn.Sequential(
            _conv(inputs, inner, 1), _conv(inner, inner, 3, stride), _conv(inner, outputs, 1)
        )
        self.shortcut = nn.Identity() if stride == 1 else nn.Conv2d(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.residual(x) + self.shortcut(x))


def _encoder(outputs: int) -> nn.Module:
    widths = 32, 32, 32, 64, 64, 96, 96
    blocks = map(_Bottleneck, widths, widths[1:])
    return nn.Sequential(_conv(3, 32, 7, 2), *blocks, nn.Conv2d(96, outputs, 1))


class SmallRaft(nn.Module):
    """RAFT-small (Teed and Deng 2020), without its norms. It gives the flow of each iteration."""

    def __init__(self, pyramid: Pyramid) -> None:
        super().__init__()
        self.pyramid, self.features, self.context = pyramid, _encoder(128), _encoder(160)
        self.of_costs, self.of_both = _conv(_LEVELS * 49, 96, 1), _conv(128, 80, 3)
        self.of_flow = nn.Sequential(_conv(2, 64, 7), _conv(64, 32, 3))
        self.gates, self.candidate = (nn.Conv2d(242, n, 3, padding=1) for n in (192, 96))
        self.head = nn.Sequential(_conv(96, 128, 3), nn.Conv2d(128, 2, 3, padding=1))

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        a, b = self.features(torch.cat([first, second])).chunk(2)
        state, context = self.context(first).split([96, 64], 1)
        look_up, state, flows = self.pyramid(a, b, 3), state.tanh(), [torch.zeros_like(a[:, :2])]
        for _ in range(_ITERATIONS):
            flow = flows[-1].detach()
            seen = [self.of_costs(look_up(_pixels(a) + flow)), self.of_flow(flow)]
            given = torch.cat([context.relu(), self.of_both(torch.cat(seen, 1)), flow], 1)
            update, reset = self.gates(torch.cat([state, given], 1)).sigmoid().chunk(2, 1)
            state = state.lerp(self.candidate(torch.cat([reset * state, given], 1)).tanh(), update)
            flows.append(flow + self.head(state))
        return torch.stack(flows[1:])


class _DeformableLayer(nn.Module):
    def __init__(self, attention: Attention) -> None:
        super().__init__()
        samples = _HEADS * _LEVELS * _POINTS
        self.attention, self.norm, self.last_norm = (
            attention,
            nn.LayerNorm(_WIDTH),
            nn.LayerNorm(_WIDTH),
        )
        self.values, self.out = nn.Linear(_WIDTH, _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.offsets, self.scores = nn.Linear(_WIDTH, 2 * samples), nn.Linear(_WIDTH, samples)
        self.mlp = nn.Sequential(nn.Linear(_WIDTH, 1024), nn.ReLU(), nn.Linear(1024, _WIDTH))

    def forward(
        self, x: Tensor, centres: Tensor, memory: Tensor, shapes: list[tuple[int, ...]]
    ) -> Tensor:
        offsets = self.offsets(x).unflatten(2, (_HEADS, _LEVELS, _POINTS, 2))
        places = centres[:, None, None, None] + offsets / x.new_tensor(shapes).flip(1)[:, None]
        weights = self.scores(x).unflatten(2, (_HEADS, -1)).softmax(3).view(places.shape[:-1])
        value = self.values(memory).unflatten(2, (_HEADS, -1))
        x = self.norm(x + self.out(self.attention(value, shapes, places, weights)))
        return self.last_norm(x + self.mlp(x))


class DeformableDetr(nn.Module):
    """Deformable DETR (Zhu et al. 2021) on a ResNet-18, without its position codes and heads."""

    def __init__(self, attention: Attention) -> None:
        super().__init__()
        backbone = resnet.resnet18()
        self.stages = nn.ModuleList(
            [backbone[:5], backbone[5:7], backbone[7:9], _conv(512, _WIDTH, 3, 2)]
        )
        self.projections = nn.ModuleList(nn.Conv2d(n, _WIDTH, 1) for n in (128, 256, 512, _WIDTH))
        self.encoder, self.decoder = (
            nn.ModuleList(_DeformableLayer(attention) for _ in range(_LAYERS)) for _ in range(2)
        )
        self.among_queries = nn.ModuleList(
            nn.MultiheadAttention(_WIDTH, _HEADS, batch_first=True) for _ in range(_LAYERS)
        )
        self.queries = nn.Parameter(torch.randn(_QUERIES, _WIDTH))
        self.centres = nn.Parameter(torch.rand(_QUERIES, 2))

    def forward(self, x: Tensor) -> Tensor:
        levels = []
        for stage, project in zip(self.stages, self.projections, strict=True):
            levels.append(project(x := stage(x)))
        shapes = [tuple(level.shape[2:]) for level in levels]
        centres = torch.cat(
            [(_pixels(y)[0].flatten(1).T + 0.5) / y.new_tensor(y.shape[:1:-1]) for y in levels]
        )
        memory = torch.cat([level.flatten(2) for level in levels], 2).mT
        for layer in self.encoder:
            memory = layer(memory, centres, memory, shapes)
        x = self.queries.expand(len(x), -1, -1)
        for among, layer in zip(self.among_queries, self.decoder, strict=True):
            x = layer(x + among(x, x, x, need_weights=False)[0], self.centres, memory, shapes)
        return x


def _twins(
    kind: Callable[..., nn.Module], ours: object, name: str, theirs: object
) -> Callable[[torch.device], Forms]:
    """Two networks with the same weights."""

    def forms(device: torch.device) -> Forms:
        model, other = kind(ours).to(device), kind(theirs).to(device)
        other.load_state_dict(model.state_dict())
        return model, {name: other}

    return forms


def _look_up_often(pyramid: Pyramid, a: Tensor, b: Tensor) -> Tensor:
    look_up, pixels = pyramid(a, b, 4), _pixels(a)
    return torch.stack([look_up(pixels + (pixels + i).sin()) for i in range(_ITERATIONS)])


def _lookups(device: torch.device) -> Forms:
    return partial(_look_up_often, pyramid_by_lookups), {
        "one volume": partial(_look_up_often, pyramid_by_volume)
    }


def _row(
    name: str, shapes: Sequence[tuple[int, ...]], forms: Callable[[torch.device], Forms]
) -> Workload:
    return Workload(name, normal(*shapes), forms, compile_peers=False)


_RAFT = _twins(SmallRaft, pyramid_by_lookups, "one volume", pyramid_by_volume)
_DETR = _twins(
    DeformableDetr, sampling.deformable_attention, "grid_sample", attention_by_grid_sample
)

NETWORKS = [
    _row("net_raft_lookups", [(1, 256, 46, 62)] * 2, _lookups),
    _row("net_raft_256x320", [(1, 3, 256, 320)] * 2, _RAFT),
    _row("net_raft_440x1024", [(1, 3, 440, 1024)] * 2, _RAFT),
    _row("net_deformable_detr", [(1, 3, 256, 320)], _DETR),
]
