"""Torch's functions, and a tensor's methods and attributes."""

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loopgrad.compiler.recorded.lower.rules import RULES
from loopgrad.compiler.trees import leaves, replace
from loopgrad.compiler.vectorised.ir.statements import CPU, Unfit
from loopgrad.compiler.vectorised.library import padded, placed, pools
from loopgrad.compiler.vectorised.values import arithmetic, dispatch, ragged, tensors
from loopgrad.compiler.vectorised.values import symbols as s
from loopgrad.compiler.vectorised.values.builder import Builder
from loopgrad.compiler.vectorised.values.tensors import Traced

_DTYPES = ("float", "double", "half", "bfloat16", "long", "int", "short", "bool", "byte", "char")
_FACTORIES = dispatch.UNIFORM | {"arange", "linspace", "eye"}
# These pass a number on to one pointwise op, where a tensor does as well.
_TAKE_NUMBERS = frozenset((
    "add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "lt", "le", "gt", "ge", "eq",
    "ne", "and", "or", "xor", "iadd", "isub", "imul", "itruediv", "lerp", "fill", "remainder",
))  # fmt: skip
# None of these looks at a size, so each may get a slice that is padded.
_TAKE_PADDED = frozenset((
    *_TAKE_NUMBERS, *ragged.PADDINGS, *_DTYPES, "clone", "contiguous", "square", "unsqueeze",
    "permute", "transpose", "t", "where", "zero", "copy", "to", "zeros_like", "ones_like",
    *(name for name, rule in RULES.items() if rule.promotes),
))  # fmt: skip
# A function that is not listed might read its operands' values unseen.
_KNOWN = frozenset((
    *(name.partition(".")[0] for name in RULES), *_FACTORIES, *_TAKE_PADDED, "view", "view_as",
    "reshape_as", "expand_as", "flatten", "unflatten", "squeeze", "movedim", "moveaxis", "swapaxes",
    "chunk", "split", "concat", "concatenate", "hstack", "vstack", "tile", "broadcast_to", "matmul",
    "linear", "outer", "inner", "einsum", "tensordot", "cross", "linalg_norm", "norm", "normalize",
    "cosine_similarity", "softmax", "log_softmax", "layer_norm", "conv1d", "conv2d", "conv3d",
    "avg_pool1d", "max_pool2d", "pad", "clip", "relu6", "selu", "logsigmoid", "log_sigmoid",
    "isfinite", "true_divide", "multiply", "subtract", "divide", "absolute", "negative", "invert",
    "arctan2", "softsign", "cross_entropy", "nll_loss", "l1_loss", "linalg_vector_norm", "meshgrid",
    "dropout", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor",
))  # fmt: skip
_PLACED = placed.HANDLERS | pools.HANDLERS
_ABOUT_TYPE = frozenset(("is_floating_point", "is_complex", "dim", "ndimension", "element_size"))


def attribute(b: Builder, x: Traced, name: str) -> Any:
    """None for a method."""
    if name == "shape":
        return _shape(x)
    if name == "data":
        b.by_data.add(x.storage)
        return x.but(is_cut=True)
    if name in ("T", "mT"):
        return dispatch.run(b, operator.attrgetter(name), [x], {}, x.device)
    facts = {"dtype": x.dtype, "device": x.device, "is_cuda": x.device.type == "cuda"}
    if name in facts or name == "ndim":
        return facts[name] if name in facts else len(_shape(x))
    if not callable(getattr(Tensor, name, None)):
        raise Unfit(f"it reads `.{name}` of a tensor")
    return None


def _shape(x: Traced) -> tuple[Any, ...]:
    if x.is_loose:
        raise Unfit("it asks for the shape of what is a number in some iterations")
    return tuple(x.lengths) if x.is_ragged else torch.Size(x.shape)


def method(b: Builder, x: Traced, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if name == "size":
        dims = *args, *kwargs.values()
        return _shape(x)[dims[0]] if dims else _shape(x)
    if name in ("numel", "nelement"):
        return arithmetic.product(b, _shape(x))
    if name in _ABOUT_TYPE:
        return getattr(tensors.stand_in(x.shape, x.strides, x.dtype), name)(*args, **kwargs)
    if name in ("item", "tolist", "numpy", "detach") and not (args or kwargs or x.is_loose):
        return _leaving(b, x, name)
    if name in ("to", "cpu", "cuda", "type_as") or (name == "type" and args):
        return _moved(b, x, name, args, kwargs)
    if name == "new_tensor":
        return _from_data(b, *args, **{"dtype": x.dtype, "device": x.device, **kwargs})
    return function(b, name, getattr(Tensor, name), (x, *args), kwargs)


def _leaving(b: Builder, x: Traced, name: str) -> Any:
    if name == "detach":
        return x.but(is_cut=True)
    if name == "item" or (name == "tolist" and not x.shape):
        return tensors.number(b, x)
    if name == "tolist":
        return tensors.new(b, tensors.leave(b, x), x.place.axes, kind=list, overlaps=True)
    if x.dtype is torch.bfloat16 or x.device != CPU:
        raise Unfit("`.numpy()` raises")
    if b.through_numpy:
        return x.but(kind=np.ndarray, is_cut=False)
    if not x.is_cut:
        b.gradientless.append(tensors.contents(b, x))
    b.left[x.storage] = b.site
    return x.but(kind=np.ndarray, is_cut=True)


def _moved(b: Builder, x: Traced, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Traced:
    device: Any = {"cpu": CPU, "cuda": "cuda"}.get(name, x.device)
    dtype, options = x.dtype, dict(kwargs)
    options.pop("non_blocking", None)
    for part in (*args, *(options.pop(key) for key in ("device", "dtype") if key in options)):
        if isinstance(part, Traced):
            device, dtype = part.device, part.dtype
        elif isinstance(part, torch.dtype):
            dtype = part
        elif isinstance(part, str | torch.device):
            device = part
        elif part is not None:
            options["other"] = part
    if options:
        raise Unfit(f"`.{name}` has unknown arguments")
    if (device := _named(device)) != x.device:
        about = {"device": device, "is_cut": x.is_cut, "is_loose": x.is_loose}
        x = tensors.new(b, tensors.contents(b, x), x.place.axes, **about)
    return x if dtype == x.dtype else function(b, "to", Tensor.to, (x, dtype), {})


def _named(device: Any) -> torch.device:
    """With its index, as a tensor would report it."""
    return torch.empty(0, device=device).device


def function(
    b: Builder, name: str, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    if fn in (torch.tensor, torch.as_tensor):
        is_same = fn is torch.as_tensor and isinstance(args[0], Traced | np.ndarray)
        return _shared(b, *args, **kwargs) if is_same else _from_data(b, *args, **kwargs)
    if fn is torch.from_numpy:
        return _shared(b, *args)
    given, bare = leaves((args, kwargs), Traced), name.strip("_")
    if name == "numel" or name in _ABOUT_TYPE:
        return method(b, args[0], name, args[1:], kwargs)
    is_plain = name in _PLACED and all(x.kind is Tensor and not x.is_loose for x in given)
    if is_plain and (result := _handled(_PLACED[name], [b], args, kwargs)) is not None:
        return result
    if bare not in _KNOWN or kwargs.get("requires_grad") or leaves((args, kwargs), np.ndarray):
        raise Unfit(f"it calls `{name}`")
    if any(x.kind is not Tensor for x in given):
        raise Unfit(f"`{name}` gets an array or a list")
    if any(x.is_ragged for x in given) and bare not in _TAKE_PADDED:
        handler = padded.HANDLERS.get(name.removeprefix("__").removesuffix("__"))
        if handler and (result := _handled(handler, [b, fn], args, kwargs)) is not None:
            return result
        lengths = [n for x in given for n in x.lengths]
        b.needs_unrolled(s.axes_of(lengths), f"`{name}` gets a slice whose length changes")
    if len(given) > 1 and any(x.is_ragged for x in given) and bare != "to":
        views = dict(zip(given, ragged.matched(b, given), strict=True))
        args, kwargs = replace((args, kwargs), lambda x: views[x] if isinstance(x, Traced) else x)
    symbols = leaves((args, kwargs), s.Symbol)
    is_direct = sum(isinstance(x, s.Symbol) for x in args) == len(symbols)
    if symbols and not (bare in _TAKE_NUMBERS and is_direct and all(map(s.is_number, symbols))):
        b.needs_unrolled(s.axes_of(symbols), f"`{name}` gets a number that changes")
    devices = [x.device for x in given if x.device != CPU] or [x.device for x in given]
    device = devices[0] if devices else torch.get_default_device()
    if bare in _FACTORIES:
        device, kwargs = _named(kwargs.get("device") or device), {**kwargs, "device": CPU}
    if device.type != "cpu" and torch.is_autocast_enabled(device.type):
        raise Unfit("autocast is on")
    if symbols and isinstance(args[0], s.Symbol) and fn is operator.truediv:  # as torch has it
        inverse = dispatch.run(b, Tensor.reciprocal, args[1:], {}, device)
        return dispatch.run(b, operator.mul, (inverse, args[0]), {}, device)
    return dispatch.run(b, fn, replace(tuple(args), arithmetic.bare), kwargs, device)


def _handled(handler: Any, first: list[Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """None if the handler does not take these arguments."""
    try:
        inspect.signature(handler).bind(*first, *args, **kwargs)
    except TypeError:
        return None
    return handler(*first, *args, **kwargs) if args and isinstance(args[0], Traced) else None


def _shared(b: Builder, x: Any, dtype: Any = None, device: Any = None) -> Traced:
    """A tensor on the memory of an array."""
    x = tensors.constant(b, x, Tensor) if isinstance(x, np.ndarray) else x
    if x.kind is list:
        return _from_data(b, x, dtype, device)
    return _moved(b, x.but(kind=Tensor), "to", (dtype, device), {})


def _from_data(b: Builder, data: Any, dtype: Any = None, device: Any = None) -> Traced:
    """`torch.tensor`, of nested lists whose numbers may change."""

    def sample(x: Any) -> Any:
        if not isinstance(x, Traced):
            return arithmetic.sample(x)
        zeros = tensors.stand_in(x.shape, x.strides, x.dtype)
        return zeros.numpy() if x.kind is np.ndarray else zeros.tolist()

    def build(part: Any) -> Traced:
        if not leaves(part, (Traced, s.Symbol)):
            return dispatch.run(b, torch.tensor, [part], {"dtype": dtype, "device": CPU}, device)
        if isinstance(part, list | tuple):
            return dispatch.run(b, torch.stack, [[*map(build, part)]], {}, device)
        if isinstance(part, Traced):
            values = tensors.read(b, part.but(is_cut=True) if part.kind is Tensor else part)
        else:
            values = s.value_of(b, part)
        return tensors.new(b, b.cast(values, dtype), device=device)

    given = leaves(data, Traced)
    if any(x.is_ragged or x.is_loose or (x.kind is Tensor and x.shape) for x in given):
        raise Unfit("`torch.tensor` gets a tensor")
    if dtype is None and any(x.kind is float for x in leaves(data, s.Symbol)):
        s.require_own_kind(b)
    kinds = {x.dtype for x in given if x.kind is Tensor}
    if kinds and dtype is None:
        others = [x for x in leaves(data, object) if not isinstance(x, Traced)]
        if len(kinds) > 1 or others:
            raise Unfit("`torch.tensor` gets tensors and numbers")
        (dtype,) = kinds
    dtype = torch.tensor(replace(data, sample), dtype=dtype, device=CPU).dtype
    is_own = isinstance(data, Traced) and data.kind is Tensor
    device = _named(device or (data.device if is_own else torch.get_default_device()))
    return build(data)
