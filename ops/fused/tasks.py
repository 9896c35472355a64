"""A loop whose steps are independent, as one CPU kernel that shares them among the cores.

The ops write their inner loops this way. A step is plain JAX on small tiles, which stay in the
core's cache, and it reads its operands and writes its result where they lie.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Primitive
from jax.interpreters import batching, mlir

from loopgrad.ops.fused import cpu, expansions, nests, runtime
from loopgrad.ops.fused.builder import LIMITED, STORED, STORED_INDEX
from loopgrad.ops.fused.copies import coalesced, without_dead_stores
from loopgrad.ops.fused.expressions import Buffer, Index, flattened
from loopgrad.ops.fused.merging import merged
from loopgrad.ops.fused.translate import Batched, translate_task
from loopgrad.ops.fused.views import Shape
from loopgrad.ops.tracing import equations

Span = tuple[Array, int]  # a start and a length

_MOST_ELEMENTS = 1 << 30  # A padded copy must still have indices of 32 bits.
_LEAST_WORK = 1 << 16  # Fewer elements than this do not repay the waking of a thread.


def takes(arrays: Sequence[Any]) -> bool:
    """Whether a kernel can have arrays of these shapes and dtypes, on this machine."""
    return runtime.is_supported() and all(
        0 < x.size <= _MOST_ELEMENTS and cpu.computes_in(x.dtype) for x in arrays
    )


@jax.numpy_rank_promotion("allow")
@jax.numpy_dtype_promotion("standard")
def in_tasks(step: Callable[[list[Array], Array], Array], grid: Shape, like: Any) -> Array:
    """Run `result = step(place, result)` for each place of the grid, in any order.

    The result has the shape and dtype of `like`, and starts unwritten. It is changed in place, so
    no older version of it may be read. Two steps may share a cell only to set it to one value.
    """
    places = [jax.ShapeDtypeStruct((), np.int32)] * len(grid)
    traced = jax.make_jaxpr(step)(places, jax.ShapeDtypeStruct(like.shape, like.dtype))

    def expanded(place: list[Array], result: Array, *operands: Array) -> list[Array]:
        closed = ClosedJaxpr(traced.jaxpr, operands)
        return equations.call(closed, [*place, result], expansions.bind)

    body = jax.make_jaxpr(expanded)(places, traced.out_avals[0], *traced.consts)
    return _tasks_p.bind(*traced.consts, body=body, grid=grid, batched=())


def stored(x: Array) -> Array:
    """In a step: `x`, written to the thread's own memory, with its last axis innermost."""
    return _stored_p.bind(x)


def stored_index(x: Array, size: int) -> Array:
    """`stored`, for indices into an axis of this size. One that is out of range becomes the last.

    They are clipped here, as vectors, so that no gather or scatter has to check each.
    """
    return _index_p.bind(x.astype(np.uint32), size=size)


def parts_for(work: int, tasks: int = 1) -> int:
    """Into how many parts to cut each of some tasks, so that every core has one."""
    return max(1, min(-(-runtime.CORES // tasks), work // _LEAST_WORK))


def pieces(size: int, most: int, unit: int = 1) -> tuple[int, int]:
    """How many equal pieces of up to about `most` cover a size, and their length.

    That is a multiple of `unit`, or the whole size. The last piece moves back to fit.
    """
    length = -(-size // -(-size // max(1, most)))
    length = min(size, length + -length % unit)
    return -(-size // length), length


def is_new(piece: Array, length: int, size: int) -> Array:
    """Which places of a piece no earlier one has covered, as the last may have moved back."""
    return lax.iota(np.int32, length) >= (piece + 1) * length - size


def divisor(size: int, most: int, unit: int = 1) -> int:
    """The length of pieces that cover a size without overlap, as near to `most` as may be."""
    lengths = [size, *(n for n in range(unit, size, unit) if not size % n)]
    return min(lengths, key=lambda n: abs(math.log(n / max(1, most))))


def part(x: Array, *spans: Any) -> Array:
    """Index the first axes. Each has a position, or a start and a length, or None for all of it.

    A span that would stick out is moved inside.
    """
    spans = (*spans, *[None] * (x.ndim - len(spans)))
    pairs = [
        (0, size) if span is None else span if isinstance(span, tuple) else (span, 1)
        for span, size in zip(spans, x.shape, strict=True)
    ]
    starts, sizes = [jnp.asarray(start, np.int32) for start, _ in pairs], [n for _, n in pairs]
    block = lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)
    dropped = [i for i, span in enumerate(spans) if not (span is None or isinstance(span, tuple))]
    return lax.squeeze(block, dropped)


def put(result: Array, block: Array, *starts: Any) -> Array:
    """Write a block, which is given leading axes of size 1 as needed. Missing starts are 0."""
    block = lax.expand_dims(block.astype(result.dtype), range(result.ndim - block.ndim))
    corner = [jnp.asarray(x, np.int32) for x in (*starts, *[0] * (result.ndim - len(starts)))]
    return lax.dynamic_update_slice(result, block, corner, allow_negative_indices=False)


def take_rows(rows: Array, index: Array) -> Array:
    """In a step. An index that is out of range gives the nearest row."""
    numbers = lax.GatherDimensionNumbers((index.ndim,), (0,), (0,))
    return lax.gather(rows, index[..., None], numbers, (1, rows.shape[1]), mode="clip")


def add_to_rows(rows: Array, index: Array, terms: Array) -> Array:
    """The transpose of `take_rows`. It adds in the order of `index`."""
    numbers = lax.ScatterDimensionNumbers((index.ndim,), (0,), (0,))
    return lax.scatter_add(rows, index[..., None], terms, numbers, mode="clip")


def repeat(
    most: int, step: Callable[[Array, Any], Any], state: Any, count: Array | None = None
) -> Any:
    """In a step: `lax.fori_loop` from 0 to `most`, or to a smaller `count` that comes from data."""
    positions = lax.iota(np.int32, most)
    with jax.disable_jit(False):
        rows = positions if count is None else _limited_p.bind(positions, count)
        return lax.scan(lambda x, i: (step(i, x), None), state, rows)[0]


def program_of(
    body: ClosedJaxpr, grid: Shape, batched: Batched, shapes: Sequence[Shape]
) -> nests.Program:
    statements, arguments, counters = translate_task(body, grid, batched, shapes)
    statements = without_dead_stores(
        merged(without_dead_stores(coalesced(without_dead_stores(statements))))
    )
    # With no lanes to find, every buffer may be flat, which takes a reshape's divisions away.
    flat = {
        x: replace(x, shape=(math.prod(x.shape),), lanes=(None,)) if x.shape else x
        for x in (*arguments, *nests.buffers_in(statements))
    }

    def move(x: Buffer, index: Index) -> tuple[Buffer, Index]:
        return flat[x], (flattened(index, x.shape),) if index else ()

    statements = nests.mapped(statements, lambda nest: nests.moved(nest, move))
    return nests.Program(statements, [*map(flat.__getitem__, arguments)], (), 1, counters)


def _result(*_: Any, body: ClosedJaxpr, grid: Shape, batched: Batched) -> Any:
    (one,) = body.out_avals
    return jax.core.ShapedArray((*(size for size, _ in batched), *one.shape), one.dtype)


def _run(*operands: Array, body: ClosedJaxpr, **params: Any) -> Array:
    kernel = cpu.kernel_for_tasks(program_of(body, shapes=[x.shape for x in operands], **params))
    result = _result(body=body, **params)
    # For an axis of size 1, XLA may choose another layout than the call's, and copy.
    flat = [jnp.ravel(x) for x in (*operands, *body.consts)]
    return kernel(flat, [jax.ShapeDtypeStruct((result.size,), result.dtype)])[0].reshape(
        result.shape
    )


def _batch(
    args: Sequence[Array], axes: Sequence[int | None], *, batched: Batched, **params: Any
) -> Any:
    """The batch becomes a first axis of the grid."""
    size = next(x.shape[at] for x, at in zip(args, axes, strict=True) if at is not None)
    return _tasks_p.bind(*args, batched=((size, (*axes,)), *batched), **params), 0


_tasks_p = Primitive("loopgrad_tasks")
_tasks_p.def_abstract_eval(_result)
batching.primitive_batchers[_tasks_p] = _batch
mlir.register_lowering(_tasks_p, mlir.lower_fun(_run, multiple_results=False), platform="cpu")

_stored_p, _index_p, _limited_p = map(Primitive, (STORED, STORED_INDEX, LIMITED))
_index_p.def_abstract_eval(lambda x, size: x.update(dtype=np.dtype(np.int32)))
_stored_p.def_abstract_eval(lambda x: x)
_limited_p.def_abstract_eval(lambda rows, count: rows)
