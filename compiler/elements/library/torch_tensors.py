"""Torch's functions that make a tensor, convert one, or change whether it has a gradient."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from loopgrad.compiler.elements.library.dispatch import dispatch
from loopgrad.compiler.elements.library.handlers import Handlers, LibraryCall, with_lanes
from loopgrad.compiler.elements.library.leaving import item, leave_torch
from loopgrad.compiler.elements.operations import arithmetic, movement
from loopgrad.compiler.elements.operations.standins import like_proxy, probe
from loopgrad.compiler.elements.tracing.lanes import Lanes
from loopgrad.compiler.elements.tracing.lifting import lift, lift_all
from loopgrad.compiler.elements.tracing.memory import Access, Detach, Grad
from loopgrad.compiler.elements.tracing.proxy import CPU, Proxy, TracedArray, TracedTensor
from loopgrad.compiler.elements.tracing.stack import running_site
from loopgrad.compiler.elements.tracing.tracer import Tracer
from loopgrad.compiler.trees import leaves, replace

_DTYPES = {
    "float": torch.float32, "double": torch.float64, "half": torch.float16, "long": torch.int64,
    "bfloat16": torch.bfloat16, "int": torch.int32, "short": torch.int16, "byte": torch.uint8,
    "bool": torch.bool,
}  # fmt: skip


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
        options = {"dtype": dtype, "device": device}
        return dispatch(HANDLERS, LibraryCall(tracer, "empty", torch.empty, (shape,), options))
    (data,) = lift_all(tracer, args)
    return tensor(
        tracer, data, dtype, device, copy=not isinstance(data, TracedTensor | TracedArray)
    )


def variable(tracer: Tracer, data: Any, requires_grad: bool = False) -> Any:
    """`torch.autograd.Variable` detaches, except as the way back under `through_numpy`."""
    x = lift(tracer, data) if tracer.through_numpy else _detach(tracer, lift(tracer, data))
    call = LibraryCall(tracer, "Variable", torch.autograd.Variable, (x,), {})
    return with_gradient(call, x) if requires_grad else x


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


def _data(call: LibraryCall, x: Any) -> Any:
    call.tracer.findings.by_data.add(x.region.storage)
    return _detach(call.tracer, x)


def _numpy(call: LibraryCall, x: TracedTensor, *, force: bool = False) -> TracedArray:
    tracer = call.tracer
    if x.requires_grad and torch.is_grad_enabled() and not (force or tracer.through_numpy):
        raise RuntimeError(
            "Can't call numpy() on Tensor that requires grad. Use tensor.detach().numpy()."
        )
    if x.dtype is torch.bfloat16 or (x.device != CPU and not force):
        raise TypeError(f"can't convert a {x.dtype} tensor on {x.device} to numpy")
    return TracedArray(leave_torch(tracer, x))


def with_gradient(call: LibraryCall, x: Any, requires_grad: bool = True) -> Any:
    """A tensor that the function made becomes a new leaf, or under `through_numpy` stays linked."""
    tracer = call.tracer
    if x.requires_grad != requires_grad:
        if not requires_grad or any(x is proxy for proxy in tracer.inputs.proxies.values()):
            call.refuse(" on a tensor that has a gradient or is the caller's")
        x.region = tracer.heap.new(tracer.heap.read(x.region)[0], x.dtype, Grad.LIVE)
        if not tracer.through_numpy:
            tracer.findings.leaves[x.region.storage] = running_site()
    return x


_FILLS = {
    "zeros": lambda *_, **__: 0,
    "empty": lambda *_, **__: None,
    "ones": lambda *_, **__: 1,
    "full": _fill_value,
}

HANDLERS: Handlers = {
    **{
        form.format(name): _factory(fill)
        for name, fill in _FILLS.items()
        for form in ("{}", "{}_like", "new_{}")
    },
    **{
        name: functools.partial(lambda dtype, call, x: _converted(call.tracer, x, dtype), dtype)
        for name, dtype in _DTYPES.items()
    },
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
    "detach": lambda call, x: _detach(call.tracer, x),
    "data": _data,
    "numpy": _numpy,
    "requires_grad_": with_gradient,
}
