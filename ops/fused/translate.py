"""Give a scan, or the step of a loop of tasks, its arguments, and turn it into nests."""

import itertools
from collections.abc import Sequence

import numpy as np
from jax.extend.core import ClosedJaxpr, Var

from loopgrad.ops.fused import arithmetic
from loopgrad.ops.fused import expressions as e
from loopgrad.ops.fused.builder import Builder, Result, Stack, shape_of, times_read
from loopgrad.ops.fused.expressions import Buffer, Index
from loopgrad.ops.fused.nests import Statement
from loopgrad.ops.fused.views import Array, Shape, array
from loopgrad.ops.tracing.equations import Atom, Loop, aval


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
        return _argument(argument("x", position, x, position >= first_row), (), aval(x).dtype)

    operands = [*itertools.starmap(operand, enumerate(body.invars))]
    results = [argument("y", i, y, i >= loop.carries) for i, y in enumerate(body.outvars)]
    builder = Builder()
    stacks = [Stack(buffer) for buffer in results[loop.carries :]]
    lasts = builder.scan(loop, operands, e.load(steps, ()), stacks)
    for buffer, last, y in zip(results, lasts, body.outvars, strict=False):
        builder.write(buffer, last, dtype=aval(y).dtype)
    return builder.body, arguments


def translate_task(
    step: ClosedJaxpr, grid: Shape, batched: Sequence[tuple[int, Sequence[bool]]]
) -> tuple[list[Statement], list[Buffer], Index]:
    """The statements, the kernel's arguments, and the counters that tell its tasks apart.

    The step takes its place in the grid, the result and the operands. Each of `batched` is the
    size of a further first axis of the result, and says which operands have that axis too.
    """
    jaxpr, sizes = step.jaxpr, (*(size for size, _ in batched), *grid)
    counters = tuple(e.counter(f"task{i}", size) for i, size in enumerate(sizes))
    result, *operands = jaxpr.invars[len(grid) :]
    arguments, arrays = list[Buffer](), list[Array]()
    for i, x in enumerate((*operands, *jaxpr.constvars, result)):
        marks = [x is result or (i < len(operands) and has[i]) for _, has in batched]
        row, dtype = tuple(itertools.compress(counters, marks)), aval(x).dtype
        shape = *itertools.compress(sizes, marks), *shape_of(x)
        arguments.append(Buffer(f"x{i}", shape, arithmetic.stored_as(dtype), i))
        arrays.append(_argument(arguments[-1], row, dtype))
    builder = Builder(Result(arrays[-1], arguments[-1], row, dtype))
    place = [array((), lambda _, x=x: x) for x in counters[len(batched) :]]  # type: ignore[misc]
    given, constants = arrays[: len(operands)], arrays[len(operands) : -1]
    builder.run(jaxpr, [*constants, *place, arrays[-1], *given], times_read(jaxpr), {})
    return builder.body, arguments, counters


def _argument(buffer: Buffer, row: Index, dtype: np.dtype) -> Array:
    shape = buffer.shape[len(row) :]
    return array(shape, lambda index: arithmetic.unpacked(e.load(buffer, (*row, *index)), dtype))
