"""Run a loop of any length and any number of lanes with the kernels of one fixed *tile*.

The iterations are cut into tiles, which hand their carries on. The first is padded with copies of
the first iteration, whose carries are dropped. The last tile of lanes is padded with copies of the
last lane. So padding computes nothing that the real loop does not, and none of it is used.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from loopgrad.compiler.ir import primitives as p
from loopgrad.compiler.ir.graphs import Call, Graph, Meta, Value
from loopgrad.compiler.recorded.lower.kernels import Flags, gradient_sources
from loopgrad.compiler.recorded.replay import RunLoop
from loopgrad.compiler.recorded.sized.lanes import Lane, Lanes
from loopgrad.compiler.sizes import Point

_SECONDS_PER_TILE, _SECONDS_PER_VALUE = 2e-3, 2.5e-10  # forward and backward, on two cores
_LANES_PER_VECTOR = 8


class Cut(NamedTuple):
    """The lanes of one variable."""

    variable: int
    size: int  # in a tile
    inputs: list[Lane | None]
    outputs: list[Lane | None]
    counters: list[int]  # the inputs that count the lanes


class Tiling(NamedTuple):
    tile: p.Loop
    cuts: list[Cut]


def tiling_of(at: Callable[[Point], tuple[Call, Graph]], typical: Point) -> Tiling | None:
    """`at` gives a loop's call and the graph around it. None if the loop never changes."""
    call, graph = cast(Any, at(typical))
    others: list[Any] = [at(_with(typical, {i: x + 1}))[0] for i, x in enumerate(typical)]
    makers = {y: maker for maker in graph.calls for y in maker.outs}
    loop = call.op
    cuts = [_cut(call, x.op, i, typical[i], makers) for i, x in enumerate(others)]
    cuts = [cut for cut in cuts if any(cut.inputs) or any(cut.outputs)]
    tile: Any = at(_with(typical, {cut.variable: cut.size for cut in cuts}))[0].op
    if all(x.op.length == loop.length for x in others):
        return Tiling(tile, cuts) if cuts else None
    is_real = Value(Meta((), torch.bool, tile.device))
    body = dataclasses.replace(tile.body, inputs=[*tile.body.inputs, is_real])
    length = _tile_length(tile, loop.length)
    return Tiling(dataclasses.replace(tile, body=body, length=length, is_padded=True), cuts)


def _with(point: Point, changes: dict[int, Any]) -> Point:
    return tuple(changes.get(i, x) for i, x in enumerate(point))


def _cut(call: Any, larger: p.Loop, variable: int, size: Any, makers: dict[Any, Any]) -> Cut:
    loop, lanes = call.op, Lanes(size)
    lanes.follow(loop.body, larger.body)
    given = zip(loop.body.inputs[: loop.constants], call.args, strict=False)
    inside = {y: maker for maker in p.calls_in(loop.body) for y in maker.outs}
    lanes.check_indices({x: makers[outer] for x, outer in given if outer in makers} | inside)

    def stacked(values: list[Value], first_row: int) -> list[Lane | None]:
        found = enumerate(map(lanes.of.get, values))
        return [x and Lane(x.axis + (i >= first_row), x.width) for i, x in found]

    return Cut(
        variable,
        _LANES_PER_VECTOR * math.ceil(size / _LANES_PER_VECTOR)
        if size > _LANES_PER_VECTOR
        else size,
        stacked(loop.body.inputs, loop.constants + loop.carries),
        stacked(loop.body.outputs, loop.carries),
        [i for i, x in enumerate(loop.body.inputs) if x in lanes.indices],
    )


def _tile_length(loop: p.Loop, typical: int) -> int:
    """Half a tile is wasted, and each tile has a fixed cost. On a GPU that cost is nearly all."""
    values = sum(y.size for call in p.calls_in(loop.body) for y in call.outs if y)
    best = math.sqrt(2 * typical * _SECONDS_PER_TILE / (_SECONDS_PER_VALUE * max(1, values)))
    best = min(best, 1.5 * typical) if loop.device.type == "cpu" else typical
    return 1 << round(math.log2(max(4, best)))


def loop_in_tiles(
    run: RunLoop, tiling: Tiling, loop: p.Loop, tensors: Sequence[Tensor], used: Flags
) -> list[Tensor]:
    """What `run(loop, tensors, used)` gives, by calls of `run` on the tile alone."""
    each: Any = functools.partial(_by_steps, run, tiling.tile, loop.length, used)
    for cut in tiling.cuts:
        shapes = [
            *_shapes(loop, loop.body.inputs, loop.constants),
            *_shapes(loop, loop.body.outputs, 0),
        ]
        lanes = zip(shapes, cut.inputs + cut.outputs, strict=True)
        count = next(shape[x.axis] // x.width for shape, x in lanes if x)
        each = functools.partial(_by_lanes, each, cut, count)
    return each(tensors)


def _shapes(loop: p.Loop, values: list[Value], constants: int) -> list[tuple[int, ...]]:
    return [
        (loop.length,) * (i >= constants + loop.carries) + x.shape for i, x in enumerate(values)
    ]


def _by_lanes(
    run: Callable[[list[Tensor]], list[Tensor]], cut: Cut, count: int, tensors: Sequence[Tensor]
) -> list[Tensor]:
    tiles, missing = -(-count // cut.size), -count % cut.size
    columns: list[list[Tensor]] = []
    for i, (x, lane) in enumerate(zip(tensors, cut.inputs, strict=True)):
        if i in cut.counters:
            x = torch.arange(cut.size, dtype=x.dtype, device=x.device)
        if lane is None or i in cut.counters:
            columns.append([x] * tiles)
            continue
        pieces = [*x.split(cut.size * lane.width, lane.axis)] if tiles > 1 else [x]
        if missing:
            edge = x.detach().narrow(lane.axis, -lane.width, lane.width)
            pieces[-1] = torch.cat([pieces[-1], _repeated(edge, lane.axis, missing)], lane.axis)
        columns.append(pieces)
    *results, checks = zip(*[run([x[k] for x in columns]) for k in range(tiles)], strict=True)
    joined = []
    for (*pieces, last), lane in zip(results, cut.outputs, strict=True):
        if lane is not None and missing:
            last = last.narrow(lane.axis, 0, (cut.size - missing) * lane.width)
        joined.append(torch.cat([*pieces, last], lane.axis) if lane and pieces else last)
    return [*joined, functools.reduce(torch.logical_and, checks)]


def _repeated(x: Tensor, axis: int, times: int) -> Tensor:
    return x.unsqueeze(axis).expand(*x.shape[:axis], times, *x.shape[axis:]).flatten(axis, axis + 1)


def _by_steps(
    run: RunLoop, tile: p.Loop, length: int, used: Flags, tensors: Sequence[Tensor]
) -> Sequence[Tensor]:
    if not tile.is_padded:
        return run(tile, tensors, used)
    first_row, way = tile.constants + tile.carries, -1 if tile.reverse else 1
    tiles, missing = -(-length // tile.length), -length % tile.length
    lengths = [tile.length - missing] + [tile.length] * (tiles - 1)
    columns = []
    for x in tensors[first_row:]:
        pieces = [*x.split(lengths[::way])][::way] if tiles > 1 else [x]
        if missing:
            edge = x.detach().narrow(0, -tile.reverse, 1)
            pieces[0] = torch.cat([_repeated(edge, 0, missing), pieces[0]][::way])
        columns.append(pieces)
    carries = _alike_in_each_tile(tile, tensors)
    used, stacks, checks = (True,) * tile.carries + used[tile.carries :], [], []
    for k in range(tiles):
        is_real = _mask(tile.length, 0 if k else missing, tile.reverse, tile.device)
        given = [*tensors[: tile.constants], *carries, *[x[k] for x in columns], is_real]
        *results, is_fine = run(tile, given, used)
        carries, rows = results[: tile.carries], results[tile.carries :]
        if missing and not k:
            rows = [y.narrow(0, 0 if tile.reverse else missing, lengths[0]) for y in rows]
        stacks.append(rows)
        checks.append(is_fine)
    joined = [torch.cat(y[::way]) if tiles > 1 else y[0] for y in zip(*stacks, strict=True)]
    return [*carries, *joined, functools.reduce(torch.logical_and, checks)]


def _alike_in_each_tile(tile: p.Loop, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The first carries. Those need a gradient whose successors will, so one kernel serves all."""
    carries = tensors[tile.constants : tile.constants + tile.carries]
    wanted = {i for i, x in enumerate(tensors) if x.requires_grad and torch.is_grad_enabled()}
    return [
        x.detach().requires_grad_() if sources & wanted and not x.requires_grad else x
        for x, sources in zip(carries, gradient_sources(tile), strict=False)
    ]


@functools.lru_cache(1024)
def _mask(length: int, missing: int, reverse: bool, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        steps = torch.arange(length, device=device)
        return steps < length - missing if reverse else steps >= missing
