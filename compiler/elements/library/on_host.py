"""Run a library function for real while tracing, which is right if no gradient passes through."""

from typing import Any

import numpy as np
import torch

from loopgrad.compiler.elements.ir.rules import as_numpy
from loopgrad.compiler.elements.library.draws import without_draws
from loopgrad.compiler.elements.library.handlers import LibraryCall
from loopgrad.compiler.elements.operations import arithmetic, movement
from loopgrad.compiler.elements.operations.standins import device_of, proxies_in
from loopgrad.compiler.elements.tracing.memory import Grad
from loopgrad.compiler.elements.tracing.proxy import Proxy, TracedTensor
from loopgrad.compiler.elements.tracing.tracer import Tracer
from loopgrad.compiler.trees import replace

# Of a tensor's members, ATen's operators are about values. These are the exceptions, either way.
_ABOUT_IDENTITY = frozenset((
    "grad", "is_leaf", "retain_grad", "retains_grad", "backward", "output_nr", "_version",
    "storage_offset", "is_set_to", "is_pinned", "pin_memory", "is_inference", "is_contiguous",
    "record_stream", "dim_order", "flags", "strides", "base", "ctypes",
    "shares_memory", "may_share_memory",
))  # fmt: skip
_ABOUT_VALUES = frozenset(("char", "itemsize", "nbytes", "__contains__"))


def on_host(call: LibraryCall, what: str = "") -> Any:
    """Run a function that has no handler for real, if no gradient passes through it."""
    if not _is_about_values(call.name):
        call.refuse(what)
    tracer = call.tracer
    needs_gradient = any(
        _may_have_gradient(tracer, x) for x in proxies_in((call.args, call.kwargs))
    )
    args, kwargs = movement.known((call.args, call.kwargs))
    before = movement.known((call.args, call.kwargs))
    device = kwargs.pop("device", None) or device_of(call.args)
    before[1].pop("device", None)
    with without_draws(tracer, call.name, (args, kwargs)):
        result = call.fn(*args, **kwargs)
    if needs_gradient and not _is_discrete(result):
        call.refuse(what)
    pairs = zip(_arrays_in((args, kwargs)), _arrays_in(before), strict=True)
    if not all(np.array_equal(a, b, equal_nan=a.dtype.kind == "f") for a, b in pairs):
        call.refuse(what)
    if any(np.may_share_memory(y, x) for y in _arrays_in(result) for x in _arrays_in(args)):
        call.refuse(what)  # It made a view, which a constant could not stand for.
    return replace(result, lambda leaf: _constants(tracer, leaf, device))


def _constants(tracer: Tracer, value: Any, device: Any) -> Any:
    if isinstance(value, tuple) and value and isinstance(value[0], torch.Tensor):  # a named one
        return type(value)([_constants(tracer, part, device) for part in value])
    return arithmetic.constant(tracer, value, device) if isinstance(value, torch.Tensor) else value


def _may_have_gradient(tracer: Tracer, x: Proxy) -> bool:
    """A detached array counts: its loss would go unreported, and `through_numpy` restores it."""
    if x.region.grad is Grad.NONE or tracer.heap.cuts_gradients():
        return False
    return x.region.grad is Grad.LIVE or tracer.through_numpy or not isinstance(x, TracedTensor)


def _is_discrete(result: Any) -> bool:
    if isinstance(result, tuple | list):
        return all(map(_is_discrete, result))
    if isinstance(result, torch.Tensor):
        return not result.is_floating_point() and not result.is_complex()
    return np.asarray(result).dtype.kind in "biu"


def _arrays_in(tree: Any) -> list[np.ndarray]:
    arrays: list[np.ndarray] = []

    def note(leaf: Any) -> None:
        if isinstance(leaf, torch.Tensor):
            arrays.append(as_numpy(leaf))
        elif isinstance(leaf, np.ndarray):
            arrays.append(leaf)

    replace(tree, note)
    return arrays


def _is_about_values(name: str) -> bool:
    """Whether a function that has no handler gives the same for a copy of its arguments' values."""
    if name in _ABOUT_IDENTITY or (name.endswith("_") and not name.endswith("__")):
        return False
    is_only_a_member = hasattr(torch.Tensor, name) and not hasattr(torch, name)
    return not is_only_a_member or hasattr(torch.ops.aten, name) or name in _ABOUT_VALUES
