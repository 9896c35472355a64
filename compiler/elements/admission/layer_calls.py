"""Calls of layers: `Module.__call__`, and the `forward` of torch's own."""

import functools
from types import FunctionType
from typing import Any, NoReturn

import torch

from loopgrad.compiler.elements.admission import allowed
from loopgrad.compiler.elements.admission.implicit import Admit
from loopgrad.compiler.elements.admission.library_calls import OUTSIDE, refuse_call
from loopgrad.compiler.elements.tracing.tracer import Tracer
from loopgrad.compiler.guards.names import inherited_names, is_library
from loopgrad.compiler.guards.walk import has_hooks


def is_of_layer(fn: FunctionType) -> bool:
    return fn.__name__ in ("forward", "_wrapped_call_impl") and fn.__module__.startswith("torch.nn")


def run(
    tracer: Tracer, admit: Admit, fn: FunctionType, layer: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if fn.__name__ != "forward":
        _check_no_hooks(tracer, layer)
        return admit(layer.forward)(*args, **kwargs)
    if fn is torch.nn.Sequential.forward:
        (x,) = (*args, *kwargs.values())
        return functools.reduce(lambda y, part: admit(part)(y), layer, x)
    if not fn.__module__.startswith("torch.nn.modules"):
        refuse_call(tracer, type(layer).__name__)
    called = inherited_names(layer.__class__) | {"parametrizations"}
    parts = (
        part for name, child in layer.named_children() if name in called for part in child.modules()
    )
    for part in parts:
        _check_no_hooks(tracer, part)
        if not is_library(type(part).__module__) or allowed.holds_users_code(part):
            _refuse_hidden(tracer, layer)
    if any(allowed.is_users_function(vars(layer).get(name)) for name in called - {"forward"}):
        _refuse_hidden(tracer, layer)
    return fn(layer, *args, **kwargs)


def _refuse_hidden(tracer: Tracer, layer: torch.nn.Module) -> NoReturn:
    tracer.refuse(
        f"this {type(layer).__name__} calls your code from inside torch, where it is not traced",
        OUTSIDE,
    )


def _check_no_hooks(tracer: Tracer, layer: torch.nn.Module) -> None:
    if has_hooks(layer):
        tracer.refuse(
            f"this {type(layer).__name__} has hooks, which would run only once",
            "Remove them, or call the layer outside the compiled function.",
        )
