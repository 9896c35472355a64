"""What each torch function and tensor method does to proxies."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from loopgrad.compiler.elements.library import (
    common,
    torch_layers,
    torch_math,
    torch_scatters,
    torch_tensors,
)
from loopgrad.compiler.elements.library.dispatch import dispatch
from loopgrad.compiler.elements.library.draws import refuse_draw
from loopgrad.compiler.elements.library.handlers import (
    Handlers,
    LibraryCall,
    with_in_place,
    with_lanes,
)
from loopgrad.compiler.elements.library.on_host import on_host
from loopgrad.compiler.elements.operations import movement
from loopgrad.compiler.elements.operations.arithmetic import pointwise
from loopgrad.compiler.elements.operations.selections import Selection
from loopgrad.compiler.elements.tracing.lifting import lift, lift_all
from loopgrad.compiler.elements.tracing.proxy import Proxy, is_contiguous
from loopgrad.compiler.elements.tracing.tracer import Tracer
from loopgrad.compiler.trees import leaves
from loopgrad.interop.torch_internals import without_torch_function

_RANDOM = re.compile(r"rand|normal_?$|uniform|bernoulli|multinomial|poisson|dropout|rrelu|gumbel")
_MOVERS = (
    "view", "reshape", "flatten", "unflatten", "ravel", "squeeze", "unsqueeze", "permute",
    "transpose", "t", "T", "mT", "swapaxes", "movedim", "moveaxis", "expand", "broadcast_to",
    "narrow", "select", "diagonal", "split", "chunk", "unbind", "contiguous", "clone", "flip",
    "fliplr", "flipud", "roll", "rot90", "repeat", "tile", "repeat_interleave",
    "gather", "take", "take_along_dim", "masked_select", "tril", "triu", "diag", "diag_embed",
    "pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "tensor_split", "swapdims",
)  # fmt: skip


class Intercept(TorchFunctionMode):
    """Bring in the calls with no proxy argument: factories, and ops on the caller's tensors."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = fn.__name__, kwargs or {}
        with without_torch_function():
            if name == "__get__":
                return getattr(lift(self._tracer, args[0]), fn.__self__.__name__)
            if name.startswith("__"):
                x, *rest = lift_all(self._tracer, args)
                name = "__rtruediv__" if name == "__rdiv__" else name  # torch keeps Python 2's name
                return getattr(x, name)(*rest, **kwargs)
            return run(self._tracer, name, fn, args, kwargs)


def run(tracer: Tracer, name: str, fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    args, kwargs = lift_all(tracer, (tuple(args), kwargs))
    if args and type(args[0]) is Selection:
        return args[0].reduce(tracer, name, *args[1:], **kwargs)
    if kwargs.pop("inplace", False):
        name += "_"
    wants_gradient = kwargs.pop("requires_grad", False) if name != "requires_grad_" else False
    call = LibraryCall(tracer, name, fn, args, kwargs)
    if name not in HANDLERS and _RANDOM.search(name):
        refuse_draw(tracer, name)
    result = dispatch(HANDLERS, call)
    return torch_tensors.with_gradient(call, result) if wants_gradient else result


@with_lanes
def _assign(call: LibraryCall, x: Any, value: Any, non_blocking: bool = False) -> Any:
    movement.assign(call.tracer, x.region, value)
    return x


def _like(name: str) -> Callable[..., Any]:
    return lambda call, x, other: getattr(x, name)(other.shape)


def _pad(call: LibraryCall, input: Any, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    if mode == "constant" and min(pad := movement.known(pad), default=0) >= 0:
        return movement.pad(
            call.tracer,
            input,
            pad,
            value or 0,
            call._replace(args=(input, pad, mode, value), kwargs={}).result(),
        )
    return movement.move(
        call.tracer, call.name, call.fn, input, pad, mode, fill=value or 0, numbers=np.float64
    )


def _unfold(call: LibraryCall, x: Any, *args: Any, **kwargs: Any) -> Any:
    """The method is a view. The function copies, and takes floats only."""
    kind = np.float64 if getattr(call.fn, "__module__", "") == "torch.nn.functional" else np.int32
    return movement.move(call.tracer, f"unfold {kind}", call.fn, x, *args, numbers=kind, **kwargs)


def _view(call: LibraryCall, x: Any, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(arg, torch.dtype) for arg in (*args, *kwargs.values())):
        call.refuse(" with a dtype")
    return movement.move(call.tracer, call.name, call.fn, x, *args, **kwargs)


@with_in_place
def _masked_fill(call: LibraryCall, input: Any, mask: Any, value: Any) -> Any:
    return pointwise(call.tracer, "choose", call.result(), mask, value, input)


@with_lanes
def _where(call: LibraryCall, *args: Any, **kwargs: Any) -> Any:
    if call.fn is not torch.where and len(args) == 3:  # The method has the condition second.
        args = args[1], args[0], args[2]
    if len(args) + len(kwargs) == 1:
        return on_host(call)
    return common.SHARED["where"](call, *args, **kwargs)


def _dropout(call: LibraryCall, input: Any, p: float = 0.5, training: bool = True) -> Any:
    if training and p:
        call.tracer.refuse("dropout is random", "Apply it outside the compiled function.")
    return input


def _meshgrid(call: LibraryCall, *tensors: Any, indexing: str | None = None) -> Any:
    shape = call.result()[0].shape
    axes = (
        [1, 0, *range(2, len(shape))] if indexing == "xy" and len(shape) > 1 else range(len(shape))
    )
    return tuple(
        x.reshape([-1 if i == axis else 1 for i in range(len(shape))]).expand(shape)
        for x, axis in zip(leaves(tensors, Proxy), axes, strict=True)
    )


def _size(call: LibraryCall, x: Any, dim: int | None = None) -> Any:
    return x.shape if dim is None else x.shape[dim]


HANDLERS: Handlers = {
    **common.SHARED,
    **torch_tensors.HANDLERS,
    **torch_math.HANDLERS,
    **torch_scatters.HANDLERS,
    **torch_layers.HANDLERS,
    **dict.fromkeys(_MOVERS, common.mover),
    **dict.fromkeys(("cat", "concat", "concatenate", "stack", "hstack", "vstack"), common.joiner),
    **{f"{name}_as": _like(name) for name in ("view", "reshape", "expand")},
    "meshgrid": _meshgrid,
    "broadcast_tensors": lambda call, *tensors: tuple(
        x.expand(call.result()[0].shape) for x in tensors
    ),
    "size": _size,
    "stride": lambda call, x, dim=slice(None): x.region.strides[dim],
    **dict.fromkeys(("dim", "ndimension"), lambda call, x: x.ndim),
    **dict.fromkeys(("element_size", "itemsize"), lambda call, x: x.dtype.itemsize),
    **dict.fromkeys(
        ("is_complex", "is_sparse", "is_nested", "is_quantized"), lambda call, x: False
    ),
    "layout": lambda call, x: torch.strided,
    "nbytes": lambda call, x: math.prod(x.shape) * x.dtype.itemsize,
    "is_cpu": lambda call, x: x.device.type == "cpu",
    "is_meta": lambda call, x: x.device.type == "meta",
    "get_device": lambda call, x: -1 if x.device.index is None else x.device.index,
    **dict.fromkeys(("numel", "nelement"), lambda call, x: math.prod(x.shape)),
    "is_floating_point": lambda call, x: x.dtype.is_floating_point,
    "is_contiguous": lambda call, x: is_contiguous(x.region),
    "copy_": _assign,
    "fill_": _assign,
    "zero_": lambda call, x: _assign(call, x, 0),
    "view": _view,
    "pad": _pad,
    "unfold": _unfold,
    "masked_fill": _masked_fill,
    "where": _where,
    "dropout": _dropout,
}
