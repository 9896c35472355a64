"""The library code that a front end may run, several times over and for nothing.

The user's own Python, and that of the packages it uses, may do anything, because all
that it changes is undone. It can reach the world only through the code that is refused here.
"""

import collections
import functools
import re
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, ModuleType
from typing import Any

import torch

from loopgrad.compiler.guards.libraries import PURE, is_pure, module_of
from loopgrad.compiler.guards.names import wraps_function
from loopgrad.interop import python_internals as cpython
from loopgrad.interop import torch_internals as internals

# Each C function that these call is still looked at.
_PYTHON = PURE | cpython.PRIVATE_IN_PYTHON | {
    "torch", "re", "inspect", "warnings", "logging", "importlib", "weakref", "string", "textwrap",
    "numbers", "copyreg", "keyword", "argparse",
}  # fmt: skip
_NOT_TORCH = (
    "torch.random", "torch.cuda.random", "torch.serialization", "torch.utils.checkpoint",
    "torch.utils.data", "torch.optim", "torch.autograd.functional", "torch.autograd.graph",
    "torch.utils.hooks", *internals.TRANSFORMS,
)  # fmt: skip
_IN_C = cpython.PRIVATE_IN_C | {"re"}
_BY_NAME = {"builtins": {"id", "hash", "locals", "__import__"}, **cpython.HARMLESS_BY_MODULE}
_OWNERS = *internals.OP_OWNERS, "Tensor.", "Parameter.", "Size.", "dtype."
_OWN_OPS = tuple(
    f"loopgrad.{name}"
    for name in ("functional", "drop_ins", "sampling", "nn", "jax_module", "interop.bridge.op")
)
_FREES_OUTPUTS = "loopgrad.interop.runtime.streams"  # at any line where one is dropped
_OBJECTIONS = {
    "print|logging|write|flush": "which writes a message that a compiled loop would not repeat",
    "open|input|load|save": "which uses a file",
    "rand|uniform|choice|shuffle|normal|seed": "whose random numbers are not drawn by torch",
    "time|perf_counter|now|sleep|monotonic": "which uses the clock",
    "checkpoint|grad|backward|vmap|hook": "which works on autograd's graph, and a compiled loop "
    "has none inside it",
}


def objection(name: str) -> str:
    """Why a function that may not be called is refused, in words that follow its name."""
    found = (why for names, why in _OBJECTIONS.items() if re.search(f"(^|[._])({names})", name))
    return next(found, "which may have effects that a compiled loop would not repeat")


def is_own_op(module: str, code: CodeType) -> bool:
    """Whether this is one of loopgrad's ops, which do nothing but call torch and JAX functions."""
    is_op = module in _OWN_OPS and code.co_name not in ("__init__", "reset_parameters")
    return is_op or module == _FREES_OUTPUTS


def may_run(module: str, code: CodeType) -> bool:
    """Whether a library's Python function may run."""
    package = module.partition(".")[0]
    if package == "loopgrad":
        return module.startswith(
            ("loopgrad.compiler", "loopgrad.ops.taps", internals.__name__, cpython.__name__)
        )
    if module == "os":
        return code in cpython.ENVIRONMENT_CODE
    if package in ("numpy", "scipy"):
        return is_pure(module, code.co_name)
    return package in _PYTHON and not module.startswith(_NOT_TORCH)


def hidden_call(code: CodeType, objects: list[Any]) -> str | None:
    """The name of a refused function that C code may call, as `map` does. No watch would see it."""
    for name in cpython.globals_not_called(code):
        if name in ("print", "open", "input", "exec", "eval"):
            return name
    for helper in filter(wraps_function, objects):
        if type(helper).__module__.startswith("numba"):
            return helper.py_func.__name__
    held: list[Any] = [x.func for x in objects if type(x) is functools.partial]
    held += [x.default_factory for x in objects if type(x) is collections.defaultdict]
    in_c = (fn for fn in held if isinstance(fn, BuiltinFunctionType))
    return next((fn.__name__ for fn in in_c if not may_call(fn, owner_of(fn))), None)


def owner_of(fn: Any) -> Any:
    """What a C function is a method of. One from pybind11 is bound to a record of its own."""
    kind = type(fn.__self__)
    is_free = issubclass(kind, ModuleType) or kind.__name__.startswith(("pybind11", "PyCapsule"))
    return None if is_free else fn.__self__


def answer(question: Callable[[], Any]) -> Any:
    """What one of torch's questions says, if it takes no argument and gives a plain value."""
    try:
        said = question()
    except TypeError:
        return None
    return said if isinstance(said, bool | int | str | torch.dtype | torch.device) else None


def may_call(fn: Any, owner: Any) -> bool:
    """Whether a C function, or a method of `owner`, may be called."""
    module, name = module_of(fn, owner), fn.__name__
    if internals.is_unseen_apply(owner):
        return False
    if name in ("__instancecheck__", "__subclasscheck__", "__subclasses__", "mro"):
        return True
    if module.partition(".")[0] != "torch":
        # A function of an extension may have no module, and then passes for a built-in.
        is_named = (
            owner is not None or fn.__module__ is not None or name in ("__new__", "maketrans")
        )
        is_listed = module in _IN_C or name in _BY_NAME.get(module, ())
        return is_named and (is_listed or is_pure(module, name))
    is_op = fn.__qualname__.startswith(_OWNERS)
    is_op |= module in internals.OP_MODULES or name in ("apply", "__enter__", "__exit__")
    return is_op or bool(internals.QUESTIONS.match(name) or internals.HARMLESS.match(name))
