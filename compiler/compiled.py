"""`compile`, and the function that it returns. Released pickles name `compile` in this module."""

import functools
from collections.abc import Callable
from types import CodeType, MethodType
from typing import Any

import torch

from loopgrad.compiler.errors import start_of
from loopgrad.compiler.graphs.export import call_in_export
from loopgrad.compiler.invocation import Invocation
from loopgrad.compiler.layers import compile_layer
from loopgrad.compiler.lifting.following import run_lifted
from loopgrad.compiler.lifting.loops import Loops
from loopgrad.compiler.watching.watch import running_watch
from loopgrad.interop.naming import pickled_name, public
from loopgrad.interop.torch_internals import dynamo_callback, is_leaving_python


@public
def compile(
    fn: Callable[..., Any] | None = None, through_numpy: bool = False, *, strict: bool = False
) -> Any:
    """Turn each loop over tensors that a function or a model runs into a differentiable, jitted op.

    The loops are found in its helpers and sublayers too, and all around them runs as written. Its
    results, writes, exceptions and gradients are those of the Python function. A loop that cannot
    be compiled runs as written, with one `CompileWarning`, and so does one that would gain nothing,
    without it. With `strict`, the first raises `CompileError` and the second is compiled anyway.
    With `through_numpy`, gradients also survive `.numpy()` and `.item()`.

    Use it as `@compile`, `@compile(strict=True)` or `compile(fn)`. Given a layer, it compiles
    `forward` in place and returns the layer. There are examples in `docs/compile.md`.
    """
    if strict not in (True, False):
        raise TypeError(f"`strict` is {strict!r}. Pass True or False.")
    again = functools.partial(compile, through_numpy=through_numpy, strict=strict)
    if fn is None:
        return again
    if not callable(fn) or isinstance(fn, type):
        raise TypeError(
            f"`fn` is a {type(fn).__name__}. Pass a function, a method, or an instance of a layer."
        )
    if isinstance(fn, torch.nn.Module):
        return compile_layer(fn, again)
    if isinstance(fn, MethodType) and isinstance(fn.__func__, Compiled):
        fn = MethodType(fn.__func__.py_func, fn.__self__)
    return Compiled(fn.py_func if isinstance(fn, Compiled) else fn, through_numpy, strict)


class Compiled:
    """What `compile` returns. It binds as a method does."""

    # The guards walk `__dict__`, which is left to the user's attributes.
    __slots__ = ("__dict__", "__weakref__", "loops", "py_func", "strict", "through_numpy")

    def __init__(self, fn: Callable[..., Any], through_numpy: bool, strict: bool) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.py_func, self.through_numpy, self.strict = fn, through_numpy, strict
        self.loops = Loops(fn, strict, through_numpy)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        if torch.compiler.is_dynamo_compiling():  # Dynamo cannot make a method.
            return functools.partial(self, instance)
        return MethodType(self, instance)

    @property
    def __code__(self) -> CodeType:
        """`torch.export` asks a `forward` for it."""
        return start_of(self.py_func).code

    def __reduce__(self) -> str | tuple[Any, ...]:
        rebuild = functools.partial(compile, strict=True) if self.strict else compile
        return pickled_name(self) or (rebuild, (self.py_func, self.through_numpy))

    def __repr__(self) -> str:
        return f"loopgrad.compile({self.py_func!r})"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from loopgrad.compiler.graphs.dynamo import call_in_graph

            return call_in_graph(self, args, kwargs)
        if dynamo_callback():  # Dynamo has given up on this frame, but would compile those below.
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        if (watch := running_watch()) is not None:
            if self.through_numpy:
                cause = f"it calls `{self.loops.subject.name}`, which has `through_numpy=True`"
                watch.stop(cause, "Give the caller `through_numpy=True` too.")
            return self.py_func(*args, **kwargs)
        call = Invocation(self.py_func, args, kwargs)
        if is_leaving_python():
            return call_in_export(self.loops.subject, call)
        return run_lifted(self.loops, call)
