"""The library code that a trace may run. It runs as it is, so it must be known to be harmless.

Harmless code gives the same result each time, changes only what it is handed, and does nothing
with a tensor but call torch functions on it.
"""

import sys
from types import FunctionType, MethodType, ModuleType

import torch

from loopgrad.compiler.guards.libraries import PURE, is_pure
from loopgrad.compiler.guards.names import is_library
from loopgrad.interop.torch_internals import (
    CONTEXT_DECORATORS,
    OP_MODULES,
    OP_OWNERS,
    TENSOR_METHODS,
)

# Torch's own switches are many and new ones come, so here the harmless part is what is listed.
_TORCH_MODULES = (
    *OP_MODULES, TENSOR_METHODS, "torch.functional", "torch.nn.functional", "torch.nn.init",
    "torch.nn.modules.utils", "torch.nn.utils.rnn", "torch.distributions",
)  # fmt: skip
_TORCH_NAMES = frozenset((
    "no_grad", "enable_grad", "set_grad_enabled", "is_grad_enabled", "autocast", "device", "Size",
    "finfo", "iinfo", "get_default_dtype", "get_default_device", "is_autocast_enabled",
    "get_autocast_dtype", "is_available", "is_scripting", "is_tracing", "is_compiling", "annotate",
    "is_exporting", "is_dynamo_compiling", "is_in_onnx_export", "_assert", "_check",
    "inference_mode", "synchronize", "empty_cache",
))  # fmt: skip
_LAYER_READS = frozenset((
    "parameters", "children", "buffers", "modules", "named_parameters", "named_children",
    "named_buffers", "named_modules", "get_submodule", "get_parameter", "get_buffer", "items",
    "keys", "values", "get", "_conv_forward", "__getattr__", "__getitem__", "__iter__", "__len__",
    "__init__", "__setattr__",
))  # fmt: skip
# These call the function that they wrap once, inside a context that is listed above.
_WRAPPERS = ("autocast_decorator.", "contextmanager.")


def may_call(fn: object, owner: object, module: str) -> bool:
    name, package = getattr(fn, "__name__", ""), module.partition(".")[0]
    if package == "torch":
        return _may_call_in_torch(fn, owner, module, name)
    if package == "loopgrad":
        return module.startswith(("loopgrad.compiler", "loopgrad.ops.taps")) or name == "TapTable"
    return is_pure(module, name) and not holds_users_code(fn)


def _may_call_in_torch(fn: object, owner: object, module: str, name: str) -> bool:
    if isinstance(owner, torch.nn.Module):
        return name in _LAYER_READS
    if isinstance(fn, type) and issubclass(fn, torch.nn.Module | tuple):
        return True
    if name in ("__enter__", "__exit__"):
        name = type(owner).__name__
    is_op = getattr(fn, "__qualname__", "").startswith(OP_OWNERS)
    is_listed = module.startswith(_TORCH_MODULES) or name in _TORCH_NAMES
    return is_op or is_listed or isinstance(owner, torch.Tensor | tuple)


def may_read(module: ModuleType, member: object) -> bool:
    """Whether a member of a library's module stays as it is. The guards do not follow it."""
    if callable(member) or isinstance(member, ModuleType):
        return True
    package = module.__name__.partition(".")[0]
    if package == "torch":
        return not module.__name__.startswith("torch.backends")
    if member is sys.modules:  # `access` refuses a module of the user's that is found there.
        return True
    return package in PURE or isinstance(member, int | float | str | tuple)


def is_plain_wrapper(fn: FunctionType) -> bool:
    is_known = fn.__globals__ is CONTEXT_DECORATORS or fn.__code__.co_qualname.startswith(_WRAPPERS)
    return is_known and hasattr(fn, "__wrapped__")


def is_users_function(value: object) -> bool:
    is_function = isinstance(value, FunctionType | MethodType)
    return is_function and not is_library(getattr(value, "__globals__", {}).get("__name__"))


def holds_users_code(holder: object) -> bool:
    """Whether a library's object keeps a function of the user's, which it would call unseen."""
    is_object = not isinstance(holder, type | MethodType)
    return is_object and any(map(is_users_function, getattr(holder, "__dict__", {}).values()))
