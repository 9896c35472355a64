"""Apply an ATen op in every iteration at once, by the recorder's rule for it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from loopgrad.compiler.ir.graphs import Call, Value, operands, substitute
from loopgrad.compiler.lowering import calls, masked
from loopgrad.compiler.vectorised.ir.formulas import Axis
from loopgrad.compiler.vectorised.lower import lanes
from loopgrad.compiler.vectorised.lower.lanes import Label, Lanes

# No value makes the gradient of one of these infinite or NaN.
_HAS_FINITE_SLOPES = frozenset((
    "add", "sub", "rsub", "neg", "abs", "clone", "_to_copy", "detach", "where", "masked_fill",
    "relu", "leaky_relu", "clamp", "clamp_min", "clamp_max", "maximum", "minimum", "floor", "ceil",
    "round", "trunc", "sign", "sum", "mean", "cat", "stack", "index", "index_select", "gather",
    "embedding", "flip", "roll", "repeat", "reshape", "diagonal", "constant_pad_nd", "cumsum",
    "max.dim", "min.dim", "sort", "topk", "avg_pool2d", "max_pool2d_with_indices",
    "unseen_write", "pool_box",
))  # fmt: skip


def needs_masked_gradient(call: Call) -> bool:
    """Whether a cotangent of zero might come out as NaN."""
    names = {call.op.name, getattr(call.op, "full_name", "")}
    is_scaling = call.op.name == "mul" and len(operands(call.args)) == 1
    return names.isdisjoint(_HAS_FINITE_SLOPES) and not is_scaling


def _rule(call: Call, *arrays: Any) -> list[Any]:
    """The results, and whether torch would raise."""
    given, checks = iter(arrays), list[Any]()
    results = calls.apply(call, substitute(call.args, lambda _: next(given)), checks)
    return [*results, checks]


def pointwise(call: Call, args: Sequence[Lanes], has_masked_gradient: bool) -> list[Lanes]:
    (out,) = call.outs
    sizes = lanes.layout(args, dict(zip(lanes.dims(len(out.shape)), out.shape, strict=True)))
    wide = dataclasses.replace(call, outs=(Value(out.meta.shaped(sizes.values())),))
    arrays = [x.spread(sizes).array for x in args]
    result, checks = _rule(wide, *arrays)
    if has_masked_gradient:
        result = masked.pointwise(lambda *xs: _rule(wide, *xs)[0])(*arrays)
    fails = ~functools.reduce(jnp.logical_and, checks, jnp.array(True))
    if not fails.ndim:  # XLA takes seconds to reduce a large constant.
        return [Lanes(result, (*sizes,)), Lanes(fails, ())]
    axes = tuple(label for label in sizes if isinstance(label, Axis))
    own = [i for i, label in enumerate(sizes) if label not in axes]
    return [Lanes(result, (*sizes,)), Lanes(jnp.broadcast_to(fails, result.shape).any(own), axes)]


def general(call: Call, args: Sequence[Lanes], has_masked_gradient: bool) -> list[Any]:
    """Each of the call's results, or None if its rule lacks it, and whether torch would raise."""
    axes = [label for label in lanes.layout(args) if isinstance(label, Axis)]
    outs, missing = [out for out in call.outs if out is not None], set[Value]()

    def one(*arrays: Any) -> list[Any]:
        if call.op.name == "mv" and not args[0].axes:  # This way round, the rows stay rows.
            return [arrays[1] @ arrays[0].T, False]
        *results, checks = _rule(call, *arrays)
        fails = ~functools.reduce(jnp.logical_and, map(jnp.all, checks), jnp.array(True))
        pairs = [*zip(results, call.outs, strict=True)]
        missing.update(out for y, out in pairs if y is None)
        return [*(jnp.zeros(out.shape) if y is None else y for y, out in pairs if out), fails]

    args = [_own_dims_in_order(x) for x in args]
    largest = max(args, key=lambda x: x.array.size)
    labels = [*(_like(largest, axes, out.shape) for out in outs), (*axes,)]
    arrays = _mapped(one, [x.labels for x in args], labels, axes)(*(x.array for x in args))
    results = [*map(Lanes, arrays, labels)]
    if has_masked_gradient:
        results[0] = _with_masked_gradient(
            call.op.name, lambda *xs: one(*xs)[0], args, axes, len(outs[0].shape)
        )
    found = {out: y for out, y in zip(outs, results, strict=False) if out not in missing}
    return [*map(found.get, call.outs), results[-1]]


def _own_dims_in_order(x: Lanes) -> Lanes:
    own = iter(lanes.dims(len(x.labels) - len(x.axes)))
    labels = tuple(label if isinstance(label, Axis) else next(own) for label in x.labels)
    return Lanes(x.aligned(labels), labels)


def _like(x: Lanes, axes: list[Axis], shape: tuple[int, ...]) -> tuple[Label, ...]:
    """Labels for a result, each of whose dimensions stays where the operand has one of its size."""
    labels: list[Label] = [axis for axis in axes if axis not in x.labels]
    own = [*zip(lanes.dims(len(shape)), shape, strict=True)]
    for label, size in x.sizes.items():
        if isinstance(label, Axis):
            labels.append(label)
        elif own and own[0][1] == size:
            labels.append(own.pop(0)[0])
    return *labels, *(dim for dim, _ in own)


def _mapped(fn: Callable[..., Any], ins: list[Any], outs: list[Any], axes: list[Axis]) -> Any:
    if not axes:
        return fn
    axis, rest = axes[0], axes[1:]
    sides = ins, outs
    inner_ins, inner_outs = ([[y for y in x if y is not axis] for x in side] for side in sides)
    in_axes, out_axes = ([x.index(axis) if axis in x else None for x in side] for side in sides)
    return jax.vmap(
        _mapped(fn, inner_ins, inner_outs, rest), in_axes, out_axes, axis_size=axis.size
    )


def _with_masked_gradient(
    name: str, one: Any, args: Sequence[Lanes], axes: list[Axis], rank: int
) -> Lanes:
    """An operand that all iterations share stays one."""
    rows: dict[Label, int] = {axis: axis.size for axis in axes}
    shapes = [{d: x.sizes[d] for d in lanes.dims(len(x.labels) - len(x.axes))} for x in args]
    arrays = [
        x.spread(rows | shape).array if x.axes else x.aligned([*rows, *shape])
        for x, shape in zip(args, shapes, strict=True)
    ]
    ins = [[*(rows if x.axes else ()), *shape] for x, shape in zip(args, shapes, strict=True)]
    labels = *rows, *lanes.dims(rank)

    def every(*xs: Any) -> Any:
        bare = (
            y if x.axes else lax.squeeze(y, range(len(axes))) for x, y in zip(args, xs, strict=True)
        )
        return _mapped(lambda *ys: [one(*ys)], ins, [labels], axes)(*bare)[0]

    return Lanes(masked.by_rows(name, every, len(axes))(*arrays), labels)
