"""Give a scan, or the step of a loop of tasks, its arguments, and turn it into nests."""

import itertools
from collections.abc import Sequence

import numpy as np
from jax.extend.core import ClosedJaxpr, Var

from loopgrad.ops.fused import arithmetic, views
from loopgrad.ops.fused import expressions as e
from loopgrad.ops.fused.builder import Builder, Result, Stack, shape_of, times_read
from loopgrad.ops.fused.expressions import Buffer, Index
from loopgrad.ops.fused.nests import Statement
from loopgrad.ops.fused.views import Array, Shape, array
from loopgrad.ops.tracing.equations import Atom, Loop, aval

# For each `vmap`, the outermost first: its size, and the axis on which each operand has it.
Batched = tuple[tuple[int, tuple[int | None, ...]], ...]


def translate(loop: Loop) -> tuple[list[Statement], list[Buffer]]:
    """The statements, and the kernel's arguments.

    Those are the number of steps, the scan's operands, and its results. Nothing in the statements
    depends on the scan's length.
    """
    body, first_row = loop.body, loop.constants + loop.carries
    steps = Buffer("steps", (), e.INDEX, 0)
    arguments = [steps]

    def argument(letter: str, position: int, x: Atom, is_stack: bool) -> Buffer:
        shape = (e.LARGEST_INDEX,) * is_stack + shape_of(x)
        dtype = arithmetic.stored_as(aval(x).dtype)
        arguments.append(Buffer(f"{letter}{position}", shape, dtype, len(arguments)))
        return arguments[-1]

    def operand(position: int, x: Var) -> Array:
        return _argument(argument("x", position, x, position >= first_row), aval(x).dtype)

    operands = [*itertools.starmap(operand, enumerate(body.invars))]
    results = [argument("y", i, y, i >= loop.carries) for i, y in enumerate(body.outvars)]
    builder = Builder()
    stacks = [Stack(buffer) for buffer in results[loop.carries :]]
    lasts = builder.scan(loop, operands, e.load(steps, ()), stacks)
    for buffer, last, y in zip(results, lasts, body.outvars, strict=False):
        builder.write(buffer, last, dtype=aval(y).dtype)
    return builder.body, arguments


def translate_task(
    step: ClosedJaxpr, grid: Shape, batched: Batched, shapes: Sequence[Shape]
) -> tuple[list[Statement], list[Buffer], Index]:
    """The statements, the kernel's arguments, and the counters that tell its tasks apart.

    The step takes its place in the grid, the result and the operands, whose `shapes`
    include the `batched` axes. The result has all of them first.
    """
    jaxpr, sizes = step.jaxpr, [size for size, _ in batched]
    counters = tuple(e.counter(f"task{i}", size) for i, size in enumerate((*sizes, *grid)))
    (result, *operands), row = jaxpr.invars[len(grid) :], counters[: len(batched)]
    shapes = *shapes, *map(shape_of, jaxpr.constvars), (*sizes, *shape_of(result))
    arguments, arrays = list[Buffer](), list[Array]()
    for i, (x, shape) in enumerate(zip((*operands, *jaxpr.constvars, result), shapes, strict=True)):
        arguments.append(Buffer(f"x{i}", shape, arithmetic.stored_as(aval(x).dtype), i))
        arrays.append(_argument(arguments[-1], aval(x).dtype))
        for counter, (_, axes) in zip(row, batched, strict=True):
            axis = 0 if x is result else axes[i] if i < len(operands) else None
            arrays[-1] = arrays[-1] if axis is None else views.row(arrays[-1], counter, axis)
    builder = Builder(Result(arrays[-1], arguments[-1], row, aval(result).dtype))
    place = [array((), lambda _, x=x: x) for x in counters[len(batched) :]]  # type: ignore[misc]
    given, constants = arrays[: len(operands)], arrays[len(operands) : -1]
    builder.run(jaxpr, [*constants, *place, arrays[-1], *given], times_read(jaxpr), {})
    return builder.body, arguments, counters


def _argument(buffer: Buffer, dtype: np.dtype) -> Array:
    return array(buffer.shape, lambda index: arithmetic.unpacked(e.load(buffer, index), dtype))
