"""The library code that a recording may run, several times over and for nothing.

A recorded function's own Python, and that of the packages it uses, may do anything, because all
that it changes is undone. It can reach the world only through the code that is refused here.
"""

import collections
import dis
import functools
import re
from types import BuiltinFunctionType, CodeType, ModuleType
from typing import Any

from loopgrad.compiler.guards.libraries import PURE, TORCH_OWNERS, is_pure, module_of

# Each C function that these call is still looked at.
_PYTHON = PURE | {
    "torch", "re", "inspect", "warnings", "_py_warnings", "logging", "importlib", "weakref",
    "_weakrefset", "string", "textwrap", "numbers", "copyreg", "keyword", "_collections_abc",
    "_frozen_importlib", "argparse",
}  # fmt: skip
_NOT_TORCH = (
    "torch.random", "torch.cuda.random", "torch.serialization", "torch.utils.checkpoint",
    "torch.utils.data", "torch.optim", "torch.autograd.functional", "torch.autograd.graph",
    "torch._functorch.apis", "torch._functorch.vmap", "torch._functorch.eager_transforms",
)  # fmt: skip
_IN_C = frozenset(("_abc", "_sre", "re", "_weakref", "_string", "_struct", "_warnings", "_typing"))
_BY_NAME = {
    "builtins": {"id", "locals", "__import__"},
    "sys": {"_getframe", "exc_info", "exception", "intern", "getrecursionlimit"},
    "_thread": {"acquire", "release", "__enter__", "__exit__", "get_ident"},
    "_contextvars": {"get", "set", "reset"},
}
_TORCH_OPS = ("torch._C._nn", "torch._C._linalg", "torch._C._fft", "torch._C._special")
# Questions, and the switches that a `with` block sets and sets back.
_TORCH_NAMES = re.compile(
    "_?(cuda_)?(is|get|has|are|len|will)[_A-Z]|_?set_(grad_enabled|autocast|eval_frame)|"
    "autocast_..crement_nesting|clear_autocast_cache|_log_api_usage_once|unwrap_if_dead|"
    "_(push|pop)_.*torch_function_stack|_infer_size|_parse_to|_jit_get_operation|"
    "_cuda_(synchronize|emptyCache|exchangeDevice|maybeExchangeDevice)|_autocast_supported_devices"
)


def may_run(module: str, code: CodeType) -> bool:
    """Whether a library's Python function may run."""
    package = module.partition(".")[0]
    if package == "loopgrad":
        return module.startswith(("loopgrad.compiler", "loopgrad.interop.torch_internals"))
    if module == "os":
        return code.co_qualname.startswith(("getenv", "_Environ.__getitem__", "_createenviron."))
    if package in ("numpy", "scipy"):
        return is_pure(module, code.co_name)
    return package in _PYTHON and not module.startswith(_NOT_TORCH)


def hidden_call(code: CodeType, objects: list[Any]) -> str | None:
    """The name of a refused function that C code may call, as `map` does. No watch would see it."""
    for step in dis.get_instructions(code):
        is_handed_on = step.opname == "LOAD_GLOBAL" and not (step.arg or 0) & 1
        if is_handed_on and step.argval in ("print", "open", "input", "exec", "eval"):
            return step.argval
    held: list[Any] = [x.func for x in objects if type(x) is functools.partial]
    held += [x.default_factory for x in objects if type(x) is collections.defaultdict]
    in_c = (fn for fn in held if isinstance(fn, BuiltinFunctionType))
    return next((fn.__name__ for fn in in_c if not may_call(fn, owner_of(fn))), None)


def owner_of(fn: Any) -> Any:
    """What a C function is a method of. One from pybind11 is bound to a record of its own."""
    kind = type(fn.__self__)
    is_free = issubclass(kind, ModuleType) or kind.__name__.startswith(("pybind11", "PyCapsule"))
    return None if is_free else fn.__self__


def may_call(fn: Any, owner: Any) -> bool:
    """Whether a C function, or a method of `owner`, may be called."""
    module, name = module_of(fn, owner), fn.__name__
    if name in ("__instancecheck__", "__subclasscheck__", "__subclasses__", "mro"):
        return True
    if module.partition(".")[0] != "torch":
        # A function of an extension may have no module, and then passes for a built-in.
        is_named = (
            owner is not None or fn.__module__ is not None or name in ("__new__", "maketrans")
        )
        is_listed = module in _IN_C or name in _BY_NAME.get(module, ())
        return is_named and (is_listed or is_pure(module, name))
    is_op = fn.__qualname__.startswith((*TORCH_OWNERS, "Tensor.", "Parameter.", "Size.", "dtype."))
    is_op |= module in _TORCH_OPS or name in ("apply", "__enter__", "__exit__")
    return is_op or _TORCH_NAMES.match(name) is not None
