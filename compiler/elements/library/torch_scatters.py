"""Torch's functions that read or write at the places that an index tensor names."""

from collections.abc import Callable
from typing import Any

import numpy as np

from loopgrad.compiler.elements.library import common
from loopgrad.compiler.elements.library.handlers import Handlers, LibraryCall
from loopgrad.compiler.elements.operations import arithmetic, indexing, movement
from loopgrad.compiler.elements.operations.standins import numbered
from loopgrad.compiler.elements.tracing.proxy import TracedTensor


def _target(call: LibraryCall, x: Any) -> Any:
    return x if call.name.endswith("_") else x.clone()


def _scatter(adds: bool) -> Callable[..., Any]:
    def handler(
        call: LibraryCall, x: Any, dim: int, index: Any, src: Any = None, *, value: Any = None
    ) -> Any:
        known, src = movement.known(index), value if src is None else src
        call._replace(args=(x, dim, known, src), kwargs={}).result()
        result = _target(call, x)
        stand_in, _, origin = numbered(call.tracer, result)
        cells = stand_in.gather(dim, known).numpy().astype(np.intp) - origin
        if isinstance(src, TracedTensor) and src.ndim and cells.size:
            src = src[tuple(slice(n) for n in cells.shape or (1,))]
        if cells.size and adds:
            movement.accumulate(call.tracer, result.region, cells, src)
        elif cells.size:
            movement.assign(call.tracer, result.region, src, cells[None])
        return result

    return handler


def _along(dim: int, x: Any, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * (dim % x.ndim), index.reshape(-1))


def _index_add(
    call: LibraryCall, x: Any, dim: int, index: Any, source: Any, *, alpha: Any = 1
) -> Any:
    known = movement.known(index)
    call._replace(args=(x, dim, known, source), kwargs={}).result()
    result = _target(call, x)
    whole = result if x.ndim else result[None]
    view, cells = indexing.target(call.tracer, whole, _along(dim, whole, known))
    assert cells is not None
    movement.accumulate(call.tracer, view, cells[0], source if alpha == 1 else source * alpha)
    return result


def _index_select(call: LibraryCall, input: Any, dim: int, index: Any) -> Any:
    if not input.ndim or index.ndim != 1:
        return common.mover(call, input, dim, index)
    arithmetic.require(call.tracer, "less", index, 0, IndexError("index out of range in self"))
    return input[_along(dim, input, index)].contiguous()


def _index_write(call: LibraryCall, x: Any, dim: int, index: Any, value: Any) -> Any:
    """`index_fill` and `index_copy`."""
    known = movement.known(index)
    call._replace(args=(x, dim, known, value), kwargs={}).result()
    result = _target(call, x)
    whole = result if x.ndim else result[None]
    indexing.setitem(call.tracer, whole, _along(dim, whole, known), value)
    return result


def _index_put(
    call: LibraryCall, x: Any, indices: Any, values: Any, accumulate: bool = False
) -> Any:
    known = tuple(movement.known(indices))
    call._replace(args=(x, known, values), kwargs={}).result()
    result = _target(call, x)
    if not accumulate:
        indexing.setitem(call.tracer, result, known, values)
        return result
    stand_in, _, origin = numbered(call.tracer, result)
    cells = stand_in[known].numpy().astype(np.intp) - origin
    if cells.size:
        movement.accumulate(call.tracer, result.region, cells, values)
    return result


_WRITERS: Handlers = {
    "scatter": _scatter(adds=False),
    "scatter_add": _scatter(adds=True),
    "index_add": _index_add,
    "index_fill": _index_write,
    "index_copy": _index_write,
    "index_put": _index_put,
}

HANDLERS: Handlers = {
    **_WRITERS,
    **{f"{name}_": handler for name, handler in _WRITERS.items()},
    "index_select": _index_select,
}
