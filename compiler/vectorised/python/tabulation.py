"""Work out ahead of a loop what it does with Python's own containers, where no tensor has a say.

Take a loop that numbers things as it meets them:

    for q in range(n):
        for k in range(n):
            if q - k not in slots:
                slots[q - k] = len(slots)
            out[q, k] += bias[slots[q - k]]

Python first runs the loop's *slice*: the statements in it that use no tensor. That fills `slots`,
and notes each value of `q - k not in slots` and of `slots[q - k]`. The loop is then read with a
table in the place of each such expression, and without the assignment to `slots`.
"""

import ast
import copy
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

from loopgrad.compiler.guards.libraries import is_pure, module_of
from loopgrad.compiler.vectorised.ir.statements import Unfit
from loopgrad.compiler.vectorised.library import containers
from loopgrad.compiler.vectorised.python.frames import assigned_in
from loopgrad.compiler.vectorised.values.builder import Builder, Restart, Tabulated

_NOTE = "the function that notes a value"  # No program can name it.
_NOTES_BETWEEN_LOOKS = 4096


def tabulate(b: Builder, loop: ast.For, look_up: Callable[[str], Any]) -> None:
    """Run the slice for the containers that the hints name, or else have the loop unrolled."""
    try:
        _run_slice(b, loop, look_up)
    except Exception:  # What Python itself raises, the unrolled loop raises again.
        b.hints.untabulated.add(loop)
        raise Restart from None


class _Tangled(Exception):
    """Tensors or helpers have a say in what becomes of the containers."""


def _run_slice(b: Builder, loop: ast.For, look_up: Callable[[str], Any]) -> None:
    known, origins = {}, b.hints.tabulated[loop]
    for name in _names(loop):
        try:
            known[name] = look_up(name)
        except (Unfit, AttributeError):  # The loop itself sets it.
            continue
    state = {n for n, x in known.items() if id(x) in b.owned and b.owned[id(x)].origin in origins}
    tainted = {n for n, x in known.items() if n not in state and not _is_on_host(x)}
    while more := _assigned_from(loop, tainted) - tainted:
        tainted |= more
    if not state or state & tainted:
        raise _Tangled
    slicer = _Slicer(state, tainted)
    module = ast.Module(slicer.sliced([loop], ()), [])

    def note(number: int, position: tuple[int, ...], value: Any) -> Any:
        if not containers.is_plain(value) or isinstance(value, list | dict | set):
            raise _Tangled
        (values := slicer.tables[number][1].values)[position] = value
        if not len(values) % _NOTES_BETWEEN_LOOKS:
            b.budget.check()
        return value

    # The slice gets its own copy of any other container, which the reading will change again.
    scope = {
        n: x if n in state or not isinstance(x, list | dict | set) else copy.deepcopy(x)
        for n, x in known.items()
        if n not in tainted
    }
    code = compile(ast.fix_missing_locations(module), "<slice>", "exec")
    exec(code, scope | {_NOTE: note, "enumerate": enumerate})
    b.tabulated |= slicer.tables
    b.tabulated |= dict.fromkeys(slicer.done)


def _is_on_host(x: Any) -> bool:
    if isinstance(x, ModuleType):
        return x.__name__ in ("math", "itertools")
    is_builtin = callable(x) and module_of(x, None) in ("builtins", "math", "itertools")
    return is_pure(module_of(x, None), x.__name__) if is_builtin else containers.is_plain(x)


def _names(*nodes: ast.AST) -> set[str]:
    return {x.id for node in nodes for x in ast.walk(node) if isinstance(x, ast.Name)}


def _head(node: ast.stmt) -> ast.AST:
    """What a statement evaluates apart from its blocks."""
    return node.iter if isinstance(node, ast.For) else getattr(node, "test", node)


def _assigned_from(node: ast.stmt, tainted: set[str]) -> set[str]:
    """The variables that a statement sets or changes by what is tainted, or under such a test."""
    if _names(_head(node)) & tainted:
        parts = [*ast.walk(node)]
        changed = [
            x.value for x in parts if isinstance(x, ast.Subscript) and type(x.ctx) is ast.Store
        ]
        called = [
            x.value for x in parts if isinstance(x, ast.Expr) and isinstance(x.value, ast.Call)
        ]
        changed += [x.func.value for x in called if isinstance(x.func, ast.Attribute)]
        return {*assigned_in(node), *(_root(x) for x in changed)}
    inner = [*getattr(node, "body", ()), *getattr(node, "orelse", ())]
    return set().union(*(_assigned_from(x, tainted) for x in inner))


def _root(node: ast.expr) -> str:
    while isinstance(node, ast.Subscript | ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


class _Slicer:
    def __init__(self, state: set[str], tainted: set[str]) -> None:
        self._state, self._tainted = state, tainted
        self.tables: list[tuple[ast.AST, Tabulated]] = []
        self.done: list[ast.stmt] = []  # They only change the containers.

    def sliced(self, block: Sequence[ast.stmt], loops: tuple[ast.For, ...]) -> list[ast.stmt]:
        return [y for x in block for y in self._statement(x, loops)] or [ast.Pass()]

    def _statement(self, x: ast.stmt, loops: tuple[ast.For, ...]) -> Iterator[ast.stmt]:
        uses_state = bool(_names(_head(x)) & self._state)
        if _names(_head(x)) & self._tainted:
            leaves = any(isinstance(y, ast.Break | ast.Continue | ast.Return) for y in ast.walk(x))
            if leaves or (_head(x) is not x and _names(x) & self._state):
                raise _Tangled
            yield from (ast.Expr(self._noted(y, loops)) for y in self._uses_in(x))
        elif isinstance(x, ast.For) and not (uses_state or x.orelse):
            counted = ast.Call(ast.Name("enumerate", ast.Load()), [x.iter], [])
            target = ast.Tuple([ast.Name(f"{len(loops)}", ast.Store()), x.target], ast.Store())
            yield ast.For(target, counted, self.sliced(x.body, (*loops, x)), [])
        elif isinstance(x, ast.If):
            test = self._noted(x.test, loops) if uses_state else x.test
            yield ast.If(test, self.sliced(x.body, loops), self.sliced(x.orelse, loops))
        elif isinstance(x, ast.For | ast.While | ast.With | ast.Try | ast.Return):
            raise _Tangled
        elif uses_state and isinstance(x, ast.Assign | ast.AugAssign) and assigned_in(x):
            if assigned_in(x) & self._state or _names(*getattr(x, "targets", ())) & self._state:
                raise _Tangled
            noted = copy.copy(x)
            noted.value = self._noted(x.value, loops)
            yield noted
        else:
            self.done += [x] * uses_state
            yield x

    def _uses_in(self, node: ast.AST) -> Iterator[ast.expr]:
        """The largest expressions that use a container and nothing tainted, as they are run."""
        names = _names(node)
        if not names & self._state:
            return
        is_value = isinstance(node, ast.expr) and not isinstance(node, ast.Slice | ast.Tuple)
        if is_value and not names & self._tainted:
            yield node  # type: ignore[misc]
        elif isinstance(
            node, ast.IfExp | ast.BoolOp | ast.Lambda | ast.ListComp | ast.GeneratorExp
        ):
            raise _Tangled
        else:
            parts = [*ast.iter_child_nodes(node)]
            for part in parts[::-1] if isinstance(node, ast.Assign) else parts:
                yield from self._uses_in(part)

    def _noted(self, node: ast.expr, loops: tuple[ast.For, ...]) -> ast.expr:
        self.tables.append((node, Tabulated(loops, {})))
        position = ast.Tuple([ast.Name(f"{i}", ast.Load()) for i in range(len(loops))], ast.Load())
        args = [ast.Constant(len(self.tables) - 1), position, node]
        return ast.Call(ast.Name(_NOTE, ast.Load()), args, [])
