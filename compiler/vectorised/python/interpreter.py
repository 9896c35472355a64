"""Run a function's statements."""

import ast
import functools
import operator
from collections.abc import Sequence
from types import FunctionType
from typing import Any, cast

import torch

from loopgrad.compiler.trees import leaves
from loopgrad.compiler.vectorised.ir.statements import Unfit
from loopgrad.compiler.vectorised.library import (
    containers,
    operators,
    series,
)
from loopgrad.compiler.vectorised.python import attributes, frames
from loopgrad.compiler.vectorised.python.calls import RETURNED, Calls
from loopgrad.compiler.vectorised.python.expressions import OPERATORS
from loopgrad.compiler.vectorised.python.frames import Frame, Path
from loopgrad.compiler.vectorised.python.loops import Loop
from loopgrad.compiler.vectorised.values import arithmetic, assignments, tensors
from loopgrad.compiler.vectorised.values import symbols as s
from loopgrad.compiler.vectorised.values.builder import Builder
from loopgrad.compiler.vectorised.values.tensors import Traced


def interpret(b: Builder, fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What `fn(*args, **kwargs)` returns, in stand-ins."""
    return Statements(b, Frame(cast(FunctionType, interpret), frozenset(), {})).call(
        fn, *args, **kwargs
    )


class Statements(Calls):
    def block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            if self.b.mask is not None:
                self.b.site = frames.site_at(self.frame.function.__code__, statement.lineno)
                self.visit(statement)

    def on_Pass(self, node: ast.Pass) -> None:
        pass

    def on_Expr(self, node: ast.Expr) -> None:
        self.unseen(node.value)

    def on_FunctionDef(self, node: ast.FunctionDef) -> None:
        self.frame.variables[node.name] = self.on_Lambda(node)

    def on_Assign(self, node: ast.Assign) -> None:
        is_unpacked = all(isinstance(target, ast.Tuple | ast.List) for target in node.targets)
        self._consumed = node.value if is_unpacked and len(node.targets) == 1 else None
        x = self.unseen(node.value)
        for target in node.targets:
            self.assign(target, x)

    def on_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            self.assign(node.target, self.unseen(node.value))

    def assign(self, target: ast.expr, x: Any) -> None:
        if isinstance(target, ast.Name):
            self.frame.variables[target.id] = x
        elif isinstance(target, ast.Subscript):
            containers.set_item(self.b, self.value(target.value), self.value(target.slice), x)
        elif isinstance(target, ast.Tuple | ast.List):
            for part, item in zip(target.elts, series.items_of(self.b, x), strict=True):
                self.assign(part, item)
        else:
            raise Unfit("it sets an attribute, or a starred name")

    def on_AugAssign(self, node: ast.AugAssign) -> None:
        b, fn, target = self.b, OPERATORS[type(node.op)], node.target
        if isinstance(target, ast.Name):
            old = containers.used(b, tensors.lift(b, attributes.variable(self.frame, target.id)))
            if isinstance(old, Traced) and old.storage.may_be_number:
                held = leaves([x.variables for x in self._stack], Traced)
                if sum(x.storage is old.storage for x in held) > 1:  # A number would not change.
                    raise Unfit(tensors.SHARED)
            return self.assign(target, operators.update(b, fn, old, self.value(node.value)))
        if not isinstance(target, ast.Subscript):
            raise Unfit("it sets an attribute")
        holder, index = self.value(target.value), self.value(target.slice)
        if fn in (operator.add, operator.sub) and assignments.is_scattered(holder, index):
            return self._add_at(holder, index, fn, node.value)
        old = self.item(holder, index)
        new = operators.update(b, fn, old, self.value(node.value))
        is_view = isinstance(old, Traced) and getattr(holder, "storage", None) is old.storage
        is_kept = new is old and not isinstance(holder, Traced | tuple)
        return None if is_view or is_kept else containers.set_item(b, holder, index, new)

    def _add_at(self, x: Traced, index: Any, fn: Any, source: ast.expr) -> None:
        """`x[index] += y`, without the read that would make each iteration wait for the last."""
        parts = x, *leaves(index, Traced)
        before = [part.storage.version for part in parts]
        y = tensors.lift(self.b, self.value(source))
        if before != [part.storage.version for part in parts]:
            raise Unfit("the right side of an assignment writes to its left side")
        assignments.put(self.b, x, index, y, functools.partial(operators.update, self.b, fn))

    def on_If(self, node: ast.If) -> None:
        b, frame, outcomes = self.b, self.frame, self.test(node.test)
        entry, since, before, site, paths = b.mask, len(frame.exits), frame.variables, b.site, []
        for conditions, side in zip(outcomes, (node.body, node.orelse), strict=True):
            b.mask, frame.variables = entry, {**before}
            if frames.narrow(b, conditions):
                self.block(side)
                paths += frames.current(b, frame)
        b.site = site
        frames.join(b, frame, entry, paths, since)

    def on_Break(self, node: ast.stmt) -> None:
        self.frame.exits.append(Path(self.b.mask, self.frame.variables, type(node)))
        self.b.mask = None

    on_Continue = on_Break

    def on_Return(self, node: ast.Return) -> None:
        self.frame.variables[RETURNED] = node.value and self.unseen(node.value)
        self.on_Break(node)

    def on_Raise(self, node: ast.stmt) -> None:
        """A call that gets here is left to the tracer, which raises what Python does."""
        if not self.b.mask:
            raise Unfit("it raises")
        s.require(self.b, False)
        self.b.mask = None

    def on_Assert(self, node: ast.Assert) -> None:
        if __debug__:
            s.require(self.b, arithmetic.all_of(self.b, self.test(node.test)[0]))

    def on_With(self, node: ast.With) -> None:
        for item in node.items:
            head = item.context_expr
            if not isinstance(head, ast.Call) or head.args or item.optional_vars:
                raise Unfit("it has a `with`")
            if self.value(head.func) is not torch.no_grad:
                raise Unfit("it has a `with`")
        had_gradients, self.b.has_gradients = self.b.has_gradients, False
        self.block(node.body)
        self.b.has_gradients = had_gradients

    def on_For(self, node: ast.For) -> None:
        def body(item: Any) -> None:
            self.assign(node.target, item)
            self.block(node.body)

        if node.orelse:
            raise Unfit("a loop has an `else`")
        Loop(self.b, self.frame, node, body).run(series.series_of(self.b, self.value(node.iter)))

    def on_While(self, node: ast.While) -> None:
        if node.orelse:
            raise Unfit("a loop has an `else`")
        leave = ast.copy_location(ast.Break(), node)
        step = ast.copy_location(ast.If(node.test, node.body, [leave]), node)
        Loop(self.b, self.frame, node, lambda _: self.block([step])).run_while()
