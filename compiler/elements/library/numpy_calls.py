"""What each NumPy function and array method does to proxies, and what floats do."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from loopgrad.compiler.elements.library import common
from loopgrad.compiler.elements.library.dispatch import dispatch
from loopgrad.compiler.elements.library.handlers import Handlers, LibraryCall
from loopgrad.compiler.elements.operations import arithmetic, movement
from loopgrad.compiler.elements.operations.standins import like_proxy, probe, proxies_in
from loopgrad.compiler.elements.tracing.lanes import Lanes, apply, singles
from loopgrad.compiler.elements.tracing.lifting import lift_all
from loopgrad.compiler.elements.tracing.proxy import Proxy, TracedTensor
from loopgrad.compiler.elements.tracing.tracer import Tracer
from loopgrad.compiler.trees import leaves, replace
from loopgrad.interop.specs import JAX_DTYPES

_MOVERS = (
    "reshape", "ravel", "flatten", "squeeze", "expand_dims", "transpose", "T", "swapaxes",
    "moveaxis", "broadcast_to", "copy", "flip", "fliplr", "flipud", "roll", "rot90", "repeat",
    "tile", "take", "take_along_axis", "diagonal", "diag", "tril", "triu", "split", "array_split",
    "sliding_window_view", "atleast_1d", "atleast_2d",
)  # fmt: skip


def _as_numpy(tracer: Tracer, tree: Any) -> Any:
    """NumPy reads a tensor through `.numpy()`."""
    return replace(
        lift_all(tracer, tree), lambda x: x.numpy() if isinstance(x, TracedTensor) else x
    )


def run(tracer: Tracer, name: str, fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    args, kwargs = _as_numpy(tracer, (tuple(args), kwargs))
    return dispatch(HANDLERS, LibraryCall(tracer, name, fn, args, kwargs))


def convert(tracer: Tracer, fn: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
    """`np.array`, `np.asarray`, `np.float32` and their kin."""
    data = _as_numpy(tracer, data)
    if not proxies_in(data):
        return (
            apply(lambda x: fn(x, *args, **kwargs), data)
            if leaves(data, Lanes)
            else fn(data, *args, **kwargs)
        )
    like = probe(tracer, fn.__name__, fn, (data, *args), kwargs)
    if not isinstance(data, Proxy):
        return movement.nested(tracer, data, like)
    may_share = fn.__name__.startswith("as") or kwargs.get("copy", True) is not True
    if may_share and like.cls is type(data) and like.dtype == like_proxy(data).dtype:
        options = {key: value for key, value in kwargs.items() if key != "dtype"}
        return movement.move(tracer, fn.__name__, fn, data, **options)
    return arithmetic.cast(tracer, data, like)


def fill(tracer: Tracer, fn: Any, *args: Any, **kwargs: Any) -> Any:
    """`np.zeros` and its kin. Floats are traced, so that traced values can be written into them."""
    name = fn.__name__
    args, kwargs = _as_numpy(tracer, singles((args, kwargs)))
    model = args[:1] if name.endswith("_like") else movement.known(args[:1])
    like = probe(tracer, name, fn, (*model, *args[1:]), kwargs)
    value = int(name.startswith("ones"))
    if name.startswith("full"):
        value = kwargs["fill_value"] if "fill_value" in kwargs else args[1]
    if not like.dtype.is_floating_point and not proxies_in((args, kwargs)):
        return np.full(like.shape, value, JAX_DTYPES[like.dtype])
    if name.startswith("empty"):
        return arithmetic.unset(tracer, like)
    result = arithmetic.zeros(tracer, like)
    movement.assign(tracer, result.region, value, error=ValueError)
    return result


def _astype(call: LibraryCall, x: Any, dtype: Any, *, copy: bool = True) -> Any:
    like = call.result()
    return (
        x
        if not copy and like.dtype == x.region.storage.dtype
        else arithmetic.cast(call.tracer, x, like)
    )


def _pad(
    call: LibraryCall,
    array: Any,
    pad_width: Any,
    mode: str = "constant",
    *,
    constant_values: Any = 0,
) -> Any:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap") or np.ndim(constant_values):
        call.refuse(f" with mode {mode!r} and these values")
    return movement.move(
        call.tracer, call.name, call.fn, array, pad_width, mode, fill=constant_values
    )


def _clip(
    call: LibraryCall,
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    return arithmetic.clamp(call.tracer, call.result(), a, low, high)


def _norm(
    call: LibraryCall, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False
) -> Any:
    like = call.result()
    if ord is not None and (ord != 2 or (x.ndim > 1 and not isinstance(axis, int))):
        call.refuse(f" with ord={ord!r}")
    return arithmetic.pointwise(
        call.tracer,
        "root_of_squares",
        like,
        arithmetic.reduce(call.tracer, "sum", like, x * x, axis),
    )


HANDLERS: Handlers = {
    **common.SHARED,
    **dict.fromkeys(_MOVERS, common.mover),
    **dict.fromkeys(("concatenate", "stack", "hstack", "vstack", "dstack"), common.joiner),
    "equal": common.SHARED["eq"],
    "max": common.SHARED["amax"],
    "min": common.SHARED["amin"],
    "clamp": _clip,
    "shape": lambda call, x: x.region.shape,
    "ndim": lambda call, x: len(x.region.shape),
    "size": lambda call, x: x.size,
    "astype": _astype,
    "fill": lambda call, x, value: movement.assign(call.tracer, x.region, value, error=ValueError),
    "pad": _pad,
    "norm": _norm,
}
