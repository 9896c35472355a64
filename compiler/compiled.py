"""`compile`, and the function that it returns. Released pickles name `compile` in this module."""

import functools
from collections.abc import Callable, Sequence
from types import CodeType, MethodType
from typing import Any

import torch

from loopgrad.compiler.choice.chooser import Chooser
from loopgrad.compiler.choice.planner import Planner
from loopgrad.compiler.elements.control import hooks
from loopgrad.compiler.elements.plan import Plan
from loopgrad.compiler.elements.tracing.tracer import current, is_tracing
from loopgrad.compiler.errors import start_of
from loopgrad.compiler.graphs.export import call_in_export
from loopgrad.compiler.guards.state import State
from loopgrad.compiler.layers import compile_layer
from loopgrad.compiler.recorded.record.watch import running_watch
from loopgrad.interop.naming import pickled_name, public
from loopgrad.interop.torch_internals import dynamo_callback, is_leaving_python


@public
def compile(
    fn: Callable[..., Any] | None = None, through_numpy: bool = False, *, strict: bool = False
) -> Any:
    """Turn a function of nested loops over tensors into one differentiable, jitted op.

    Its results, writes, exceptions and gradients are those of the Python function. What cannot be
    compiled runs as written, with one `CompileWarning`, and so does what would gain nothing,
    without one. With `strict`, the first raises `CompileError` and the second is compiled anyway.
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
    __slots__ = ("__dict__", "__weakref__", "_chooser", "py_func", "strict", "through_numpy")

    def __init__(self, fn: Callable[..., Any], through_numpy: bool, strict: bool) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.py_func, self.through_numpy, self.strict = fn, through_numpy, strict
        self._chooser = Chooser(Planner(fn, through_numpy), strict)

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
        if is_tracing():
            return hooks.callee(current(), self)(*args, **kwargs)
        if (watch := running_watch()) is not None:
            if self.through_numpy:
                watch.stop("a function under `through_numpy=True` has to be traced")
            return self.py_func(*args, **kwargs)
        if is_leaving_python():
            return call_in_export(self._chooser.planner, (args, kwargs))
        return self._chooser.call(args, kwargs)

    def plan(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Plan, State]:
        """The traced plan for these arguments, made now if no cached one fits, and not checked."""
        return self._chooser.planner.plan((args, kwargs))

    def any_plan(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Any, State, str | None]:
        """The traced or the recorded plan, and what earlier calls have found against it."""
        return self._chooser.plan(args, kwargs)
