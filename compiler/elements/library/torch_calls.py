"""What each torch function and tensor method does to proxies."""

import functools
import math
import numbers
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from loopgrad.compiler.elements.library import common, torch_layers, torch_math, torch_scatters
from loopgrad.compiler.elements.library.dispatch import dispatch
from loopgrad.compiler.elements.library.draws import refuse_draw
from loopgrad.compiler.elements.library.handlers import (
    Handlers,
    LibraryCall,
    with_in_place,
    with_lanes,
)
from loopgrad.compiler.elements.library.leaving import item, leave_torch
from loopgrad.compiler.elements.library.on_host import on_host
from loopgrad.compiler.elements.operations import arithmetic, movement
from loopgrad.compiler.elements.operations.arithmetic import pointwise
from loopgrad.compiler.elements.operations.selections import Selection
from loopgrad.compiler.elements.operations.standins import like_proxy, probe
from loopgrad.compiler.elements.tracing.lanes import Lanes
from loopgrad.compiler.elements.tracing.lifting import lift, lift_all
from loopgrad.compiler.elements.tracing.memory import Access, Detach, Grad
from loopgrad.compiler.elements.tracing.proxy import (
    CPU,
    Proxy,
    TracedArray,
    TracedTensor,
    is_contiguous,
)
from loopgrad.compiler.elements.tracing.stack import running_site
from loopgrad.compiler.elements.tracing.tracer import Tracer
from loopgrad.compiler.trees import leaves, replace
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
_DTYPES = {
    "float": torch.float32, "double": torch.float64, "half": torch.float16, "long": torch.int64,
    "bfloat16": torch.bfloat16, "int": torch.int32, "short": torch.int16, "byte": torch.uint8,
    "bool": torch.bool,
}  # fmt: skip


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
    return _requires_grad(call, result) if wants_gradient else result


def _device(given: Any, default: torch.device) -> torch.device:
    device = default if given is None else torch.device(given)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def _factory(fill: Callable[..., Any]) -> Callable[..., Any]:
    """A handler for a function that makes a tensor of one value, or of none."""

    def handler(call: LibraryCall, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        has_model = call.name.startswith("new_") or call.name.endswith("_like")
        model, rest = (args[:1], args[1:]) if has_model else ((), args)
        rest, kwargs = movement.known((rest, kwargs)) if "full" not in call.name else (rest, kwargs)
        like = probe(call.tracer, call.name, call.fn, (*model, *rest), kwargs | {"device": "meta"})
        default = like.device if model else torch.get_default_device()
        like = like._replace(device=_device(device, default))
        if (value := fill(*rest, **kwargs)) is None:
            return arithmetic.unset(call.tracer, like)
        result = arithmetic.zeros(call.tracer, like)
        if isinstance(value, Proxy) or value != 0:
            movement.assign(call.tracer, result.region, _as_number(call.tracer, value))
        return result

    return handler


def _as_number(tracer: Tracer, value: Any) -> Any:
    return item(tracer, value) if isinstance(value, TracedTensor) else value


def _fill_value(*args: Any, **kwargs: Any) -> Any:
    return kwargs["fill_value"] if "fill_value" in kwargs else args[-1]


def _converted(
    tracer: Tracer, x: Any, dtype: torch.dtype | None = None, device: Any = None, copy: bool = False
) -> Any:
    present = like_proxy(x)
    wanted = present._replace(dtype=dtype or present.dtype, device=_device(device, present.device))
    if wanted == present and not copy:
        return x
    strides = probe(tracer, "clone", torch.clone, (x,), {}).strides
    return arithmetic.cast(tracer, x, wanted._replace(strides=strides))


def _to(call: LibraryCall, x: Any, *args: Any, copy: bool = False, **kwargs: Any) -> Any:
    if kwargs.get("memory_format") not in (None, torch.preserve_format):
        call.refuse(" with `memory_format=`")
    dtype, device = kwargs.get("dtype"), kwargs.get("device")
    for arg in args:
        if isinstance(arg, TracedTensor):
            dtype, device = arg.dtype, arg.device
        elif isinstance(arg, torch.dtype):
            dtype = arg
        elif not isinstance(arg, bool):
            device = arg
    return _converted(call.tracer, x, dtype, device, copy)


def _type(call: LibraryCall, x: Any, dtype: Any) -> Any:
    if isinstance(dtype, str):
        call.refuse(" with a string")
    legacy = not isinstance(dtype, torch.dtype)
    device = ("cuda" if dtype.is_cuda else "cpu") if legacy else None
    return _converted(call.tracer, x, dtype.dtype if legacy else dtype, device)


def from_numpy(tracer: Tracer, array: Any) -> TracedTensor:
    """A tensor on an array's memory."""
    if isinstance(array, TracedArray):
        if min(array.region.strides, default=0) < 0:
            raise ValueError("tensors with negative strides are not supported; use array.copy()")
        return TracedTensor(array.region)
    result = arithmetic.constant(tracer, torch.from_numpy(array))
    tracer.findings.shared.append((array, array.copy(), result.region, running_site()))
    return result


def tensor(
    tracer: Tracer,
    data: Any,
    dtype: torch.dtype | None = None,
    device: Any = None,
    *,
    copy: bool = True,
) -> Any:
    """`torch.tensor`, or with `copy=False`, `torch.as_tensor`."""
    if not copy and isinstance(data, TracedTensor):
        return _converted(tracer, data, dtype, device)
    if not copy and (type(data) is TracedArray or isinstance(data, np.ndarray)):
        return _converted(tracer, from_numpy(tracer, data), dtype, device)
    device = _device(
        device, data.device if isinstance(data, TracedTensor) else torch.get_default_device()
    )
    if not leaves(data, (Proxy, Lanes)):
        return arithmetic.constant(tracer, torch.tensor(data, dtype=dtype), device)
    if isinstance(data, TracedTensor):
        return _converted(tracer, _detach(tracer, data), dtype, device, copy=True)
    like = probe(tracer, "tensor", torch.tensor, (data,), {"dtype": dtype})._replace(device=device)
    # Torch reads tensors in a list as numbers, which cuts their gradient as `.item()` does.
    values = replace(
        data, lambda x: TracedArray(leave_torch(tracer, x)) if isinstance(x, TracedTensor) else x
    )
    return movement.nested(tracer, values, like)


def legacy_tensor(tracer: Tracer, dtype: torch.dtype, device: Any, *args: Any) -> Any:
    """`torch.FloatTensor(2, 3)`, `torch.Tensor([1, 2])` or `x.new(2, 3)`."""
    if all(isinstance(arg, numbers.Integral | torch.Size) for arg in args):
        shape = args[0] if args and isinstance(args[0], torch.Size) else args or (0,)
        return run(tracer, "empty", torch.empty, (shape,), {"dtype": dtype, "device": device})
    (data,) = lift_all(tracer, args)
    return tensor(
        tracer, data, dtype, device, copy=not isinstance(data, TracedTensor | TracedArray)
    )


def variable(tracer: Tracer, data: Any, requires_grad: bool = False) -> Any:
    """`torch.autograd.Variable` detaches, except as the way back under `through_numpy`."""
    x = lift(tracer, data) if tracer.through_numpy else _detach(tracer, lift(tracer, data))
    call = LibraryCall(tracer, "Variable", torch.autograd.Variable, (x,), {})
    return _requires_grad(call, x) if requires_grad else x


def _detach(tracer: Tracer, x: Any) -> Any:
    site = running_site()
    view = x.region._replace(access=Access.CUT, detach=Detach(site, tracer.nest.top.depth))
    if site not in tracer.choices.detached_apart:
        return TracedTensor(view, x.device)

    def refuse(_: Any = None) -> None:
        tracer.refuse(
            "a detached tensor is given a gradient, and the tensor whose memory it shares is in "
            "use too",
            "Write to a clone of the detached tensor.",
            site,
        )

    if type(view.storage.origin) is int:  # It is the caller's.
        refuse()
    ids, grad = tracer.heap.read(view)
    view.storage.watcher = refuse
    return TracedTensor(
        tracer.heap.new(ids, x.dtype, grad, probe(tracer, "clone", torch.clone, (x,), {}).strides),
        x.device,
    )


def _numpy(call: LibraryCall, x: TracedTensor, *, force: bool = False) -> TracedArray:
    tracer = call.tracer
    if x.requires_grad and not (force or tracer.through_numpy or tracer.heap.cuts_gradients()):
        raise RuntimeError(
            "Can't call numpy() on Tensor that requires grad. Use tensor.detach().numpy()."
        )
    if x.dtype is torch.bfloat16 or (x.device != CPU and not force):
        raise TypeError(f"can't convert a {x.dtype} tensor on {x.device} to numpy")
    return TracedArray(leave_torch(tracer, x))


def _requires_grad(call: LibraryCall, x: Any, requires_grad: bool = True) -> Any:
    """A tensor that the function made becomes a new leaf, or under `through_numpy` stays linked."""
    tracer = call.tracer
    if x.requires_grad != requires_grad:
        if not requires_grad or any(x is proxy for proxy in tracer.inputs.proxies.values()):
            call.refuse(" on a tensor that has a gradient or is the caller's")
        x.region = tracer.heap.new(tracer.heap.read(x.region)[0], x.dtype, Grad.LIVE)
        if not tracer.through_numpy:
            tracer.findings.leaves[x.region.storage] = running_site()
    return x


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


_FILLS = {
    "zeros": lambda *_, **__: 0,
    "empty": lambda *_, **__: None,
    "ones": lambda *_, **__: 1,
    "full": _fill_value,
}

HANDLERS: Handlers = {
    **common.SHARED,
    **torch_math.HANDLERS,
    **torch_scatters.HANDLERS,
    **torch_layers.HANDLERS,
    **dict.fromkeys(_MOVERS, common.mover),
    **dict.fromkeys(("cat", "concat", "concatenate", "stack", "hstack", "vstack"), common.joiner),
    **{
        form.format(name): _factory(fill)
        for name, fill in _FILLS.items()
        for form in ("{}", "{}_like", "new_{}")
    },
    **{
        name: functools.partial(lambda dtype, call, x: _converted(call.tracer, x, dtype), dtype)
        for name, dtype in _DTYPES.items()
    },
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
    "to": _to,
    "type": _type,
    "type_as": lambda call, x, other: _converted(call.tracer, x, other.dtype, other.device),
    "cpu": lambda call, x: _converted(call.tracer, x, device=CPU),
    "cuda": lambda call, x, device=None: _converted(
        call.tracer, x, device="cuda" if device is None else device
    ),
    "tensor": with_lanes(
        lambda call, data, dtype=None, device=None: tensor(call.tracer, data, dtype, device)
    ),
    "as_tensor": lambda call, data, dtype=None, device=None: tensor(
        call.tracer, data, dtype, device, copy=False
    ),
    "new_tensor": lambda call, x, data, dtype=None, device=None: tensor(
        call.tracer, data, dtype or x.dtype, device or x.device
    ),
    "new": lambda call, x, *args: legacy_tensor(call.tracer, x.dtype, x.device, *args),
    "positive": lambda call, x: x,
    **dict.fromkeys(("detach", "data"), lambda call, x: _detach(call.tracer, x)),
    "numpy": _numpy,
    "requires_grad_": _requires_grad,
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
