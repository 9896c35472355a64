"""Find the handler for a call of torch or NumPy, and write an in-place one's result back."""

from typing import Any

import torch

from loopgrad.compiler.elements.library.handlers import Handlers, LibraryCall
from loopgrad.compiler.elements.library.on_host import on_host
from loopgrad.compiler.elements.operations import arithmetic, movement
from loopgrad.compiler.elements.operations.standins import like_proxy
from loopgrad.compiler.elements.tracing.lanes import Lanes, is_whole, singles
from loopgrad.compiler.elements.tracing.proxy import Proxy
from loopgrad.compiler.trees import replace

ALIASES = {
    "sub": "subtract", "mul": "multiply", "div": "true_divide", "divide": "true_divide",
    "neg": "negative", "absolute": "abs", "fabs": "abs", "power": "pow", "mod": "remainder",
    "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "ne": "not_equal",
    "asin": "arcsin", "acos": "arccos", "atan": "arctan", "atan2": "arctan2", "rint": "round",
    "invert": "bitwise_not", "clip": "clamp", "mm": "matmul", "bmm": "matmul", "mv": "matmul",
    "asinh": "arcsinh", "acosh": "arccosh", "atanh": "arctanh", "fix": "trunc", "sgn": "sign",
    "left_shift": "bitwise_left_shift", "right_shift": "bitwise_right_shift",
}  # fmt: skip


def dispatch(handlers: Handlers, call: LibraryCall) -> Any:
    """Run a call through its handler. A name that ends in one underscore writes its result back."""
    if call.kwargs.get("out") is not None:
        call.refuse(" with `out=`")
    name = ALIASES.get(call.name, call.name)
    handler, in_place = handlers.get(name), False
    if handler is None and name.endswith("_"):
        handler, in_place = handlers.get(ALIASES.get(name[:-1], name[:-1])), True
    if handler is None or (in_place and not getattr(handler, "has_in_place", False)):
        return on_host(call)
    if call.tracer.nest.loops:
        kept = getattr(handler, "takes_lanes", False)
        args, kwargs = replace((call.args, call.kwargs), _numbers_only if kept else singles)
        call = call._replace(args=args, kwargs=kwargs)
    if in_place and _adds_under_mask(name, call):
        return _add_masked(handlers, call)
    try:
        result = handler(call, *call.args, **call.kwargs)
    except TypeError as error:
        if error.__traceback__ is None or error.__traceback__.tb_next is not None:
            raise
        return on_host(call, " with these arguments")  # The handler's signature did not fit.
    if not in_place:
        return result
    movement.assign(call.tracer, call.args[0].region, result)
    return call.args[0]


def _adds_under_mask(name: str, call: LibraryCall) -> bool:
    if not call.tracer.nest.masks or len(call.args) != 2 or call.kwargs:
        return False
    target, term = call.args
    storage = target.region.storage
    if ALIASES.get(name[:-1], name[:-1]) not in ("add", "subtract") or storage.dtype is torch.bool:
        return False
    fits = term.region.storage.dtype is storage.dtype if isinstance(term, Proxy) else is_whole(term)
    return fits and call.tracer.heap.is_masked(storage)


def _add_masked(handlers: Handlers, call: LibraryCall) -> Any:
    """Add zero where the mask is off. A chain of such additions is a sum, and no recurrence."""
    (target, term), nest = call.args, call.tracer.nest
    shape = term.region.shape if isinstance(term, Proxy) else ()
    term = arithmetic.masked(call.tracer, term, arithmetic.shaped(like_proxy(target), shape))
    masks, nest.masks = nest.masks, []
    try:
        return dispatch(handlers, call._replace(args=(target, term)))
    finally:
        nest.masks = masks


def _numbers_only(leaf: Any) -> Any:
    return leaf.single() if isinstance(leaf, Lanes) and leaf.items is not None else leaf
