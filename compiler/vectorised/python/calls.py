"""Calls and comprehensions, each of which has variables of its own."""

import abc
import ast
import functools
from collections.abc import Sequence
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch

from loopgrad.compiler.elements.admission.allowed import may_call
from loopgrad.compiler.elements.source.rewrite import syntax_of
from loopgrad.compiler.guards.libraries import module_of
from loopgrad.compiler.guards.names import is_library, wraps_function
from loopgrad.compiler.guards.state import NewName
from loopgrad.compiler.guards.walk import has_hooks
from loopgrad.compiler.trees import replace
from loopgrad.compiler.vectorised.ir.statements import Unfit
from loopgrad.compiler.vectorised.library import (
    appending,
    builtin_calls,
    containers,
    numpy_calls,
    torch_calls,
)
from loopgrad.compiler.vectorised.python import attributes, frames, syntax
from loopgrad.compiler.vectorised.python.expressions import Expressions
from loopgrad.compiler.vectorised.python.frames import Closure, Frame, Method
from loopgrad.compiler.vectorised.values import merging, tensors
from loopgrad.compiler.vectorised.values import symbols as s
from loopgrad.compiler.vectorised.values.builder import Builder
from loopgrad.compiler.vectorised.values.tensors import Traced

RETURNED = "what it returns"  # a variable that no program can name
_DEEPEST = 24
_LIBRARIES: dict[Any, Any] = {torch.Tensor: torch_calls, np.ndarray: numpy_calls}


class Calls(Expressions):
    def __init__(self, b: Builder, frame: Frame) -> None:
        super().__init__(b, frame)
        self._stack: list[Frame] = []
        self._consumed: ast.AST | None = None  # the argument that the running call uses up

    @abc.abstractmethod
    def block(self, statements: Sequence[ast.stmt]) -> None: ...

    def on_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Any:
        is_table = node in self.b.lessons.tabled  # It becomes one once it is full.
        items = containers.made(self.b, [], None if is_table else node)
        items = self._comprehension(node, items, is_sum=False)
        return containers.made(self.b, items, node) if is_table else items

    def _comprehension(
        self, node: ast.ListComp | ast.GeneratorExp, first: Any, is_sum: bool
    ) -> Any:
        loop, source = syntax.as_loop(node, is_sum), self.value(node.generators[0].iter)
        variables = {syntax.RESULT: first, syntax.SOURCE: source}
        names = frames.assigned_in(loop) | {*variables}
        frame = Frame(self.frame.function, names, variables, self.frame)
        self._run(frame, [loop])
        return merging.known(frame.variables[syntax.RESULT])

    def _run(self, frame: Frame, body: Sequence[ast.stmt]) -> None:
        if len(self._stack) > _DEEPEST:
            raise Unfit("its calls nest too deeply")
        caller, site, self.frame = self.frame, self.b.site, frame
        self._stack.append(frame)
        self.block(body)
        self._stack.pop()
        self.frame, self.b.site = caller, site

    def on_GeneratorExp(self, node: ast.GeneratorExp) -> Any:
        """It is run at once, so its variables may not change before it is used."""
        if node is not self._consumed:
            raise Unfit("a generator is kept")
        return self.on_ListComp(node)

    def on_Call(self, node: ast.Call) -> Any:
        b, fn, first = self.b, self.value(node.func), node.args[0] if node.args else None
        if fn is sum and isinstance(first, ast.GeneratorExp | ast.ListComp) and not node.keywords:
            return self._comprehension(first, (*self.values(node.args[1:]), 0)[0], is_sum=True)
        self._consumed = first if any(fn is f for f in (list, tuple, max, min, all, any)) else None
        is_join = (fn is torch.stack or fn is torch.cat) and not isinstance(first, ast.Starred)
        unseen = [*map(self.unseen, node.args[:is_join])]
        args, kwargs = [*unseen, *self.values(node.args[is_join:])], dict[Any, Any]()
        for keyword in node.keywords:
            x = self.value(keyword.value)
            kwargs |= x if keyword.arg is None and type(x) is dict else {keyword.arg: x}
        if unseen and appending.is_filled_by_loops(b, args[0]):
            return appending.join(b, fn, *args, **kwargs)
        path, b.path = b.path, (*b.path, node)
        result = self.call(fn, *(containers.used(b, x) for x in args), **kwargs)
        b.path = path
        return containers.made(b, result, node) if fn is list or fn is sorted else result

    def call(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        b = self.b
        if isinstance(fn, Method):
            kind = fn.owner.kind if isinstance(fn.owner, Traced) else None
            library = _LIBRARIES.get(kind, builtin_calls)
            return library.method(b, fn.owner, fn.name, *self._lifted(args, kwargs, kind))
        if isinstance(fn, Closure):
            return self._function(fn.node, fn.frame.function, fn, args, kwargs)
        if isinstance(fn, MethodType):
            return self.call(fn.__func__, fn.__self__, *args, **kwargs)
        if type(fn) is functools.partial:
            return self.call(fn.func, *fn.args, *args, **{**fn.keywords, **kwargs})
        if wraps_function(fn):
            if getattr(fn, "through_numpy", b.through_numpy) != b.through_numpy:
                raise Unfit("a helper has another `through_numpy`")
            return self.call(fn.py_func, *args, **kwargs)
        if isinstance(fn, torch.nn.Module):
            if has_hooks(fn) or type(fn).__call__ is not torch.nn.Module.__call__:
                raise Unfit("a layer has hooks, or its own `__call__`")
            return self.call(attributes.attribute(b, fn, "forward", self.call), *args, **kwargs)
        if isinstance(fn, FunctionType) and self._is_read(fn):
            if (node := syntax_of(fn)) is None:
                raise Unfit(f"`{fn.__name__}` has no source")
            return self._function(node, fn, None, args, kwargs)
        if (handler := builtin_calls.handler_for(fn)) is not None:
            return handler(b, *args, **kwargs)
        if isinstance(fn, type) and fn.__bases__ == (tuple,) and "_make" in vars(fn):
            return fn(*args, **kwargs)
        module, name = module_of(fn, None), getattr(fn, "__name__", type(fn).__name__)
        if not module.startswith("torch") or not may_call(fn, None, module):
            raise Unfit(f"it calls `{name}`")
        return torch_calls.function(b, name, fn, *self._lifted(args, kwargs, torch.Tensor))

    def _lifted(self, args: Any, kwargs: Any, kind: Any) -> tuple[Any, Any]:
        """For torch or NumPy, which must get nothing that could run the user's code."""

        def lift(x: Any) -> Any:
            x = tensors.definite(self.b, tensors.lift(self.b, containers.used(self.b, x)))
            is_known = isinstance(x, Traced | s.Symbol | torch.memory_format)
            if not (is_known or containers.is_plain(x)):
                axes = x.axes if isinstance(x, containers.Pile) else ()
                self.b.needs_unrolled(axes, f"a library gets a {type(x).__name__}")
            return x

        return (args, kwargs) if kind is None else replace((args, kwargs), lift)

    def _is_read(self, fn: FunctionType) -> bool:
        """The user's functions are, and the `forward` of torch's layers."""
        state, home = self.b.state, fn.__globals__.get("__name__") or ""
        if is_library(home):
            return fn.__name__ == "forward" and home.startswith("torch.nn.modules")
        if id(fn) in state.seen:
            return True
        if not (parts := set(fn.__code__.co_qualname.split(".")[-2:])) <= state.names:
            state.names |= parts  # The guards pass over a method until it and its class are named.
            raise NewName
        raise Unfit(f"the guards cannot follow `{fn.__qualname__}`")

    def _function(
        self, node: Any, fn: FunctionType, closure: Closure | None, args: Any, kwargs: Any
    ) -> Any:
        b, defaults = self.b, closure.defaults if closure else fn.__defaults__ or ()
        keywords = {} if closure else fn.__kwdefaults__ or {}
        bound = syntax.signature(node.args, defaults, keywords).bind(*args, **kwargs)
        bound.apply_defaults()
        variables = {name: tensors.lift(b, x) for name, x in bound.arguments.items()}
        outer = closure.frame if closure else None
        frame = Frame(fn, frames.assigned_in(node) | {*variables}, variables, outer)
        is_lambda, entry = isinstance(node, ast.Lambda), b.mask
        last = ast.copy_location(ast.Return(node.body if is_lambda else None), node)
        self._run(frame, [last] if is_lambda else [*node.body, last])
        paths = frames.take_exits(frame, 0, ast.Return)
        if not paths:
            raise Unfit("a helper always raises")
        if len(paths) > 1:  # With one, a function that it returns may still read its variables.
            paths = [x._replace(variables={RETURNED: x.variables[RETURNED]}) for x in paths]
        frames.join(b, frame, entry, paths, 0)
        return merging.known(frame.variables[RETURNED])
