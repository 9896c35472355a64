"""What the source says about running a `for` as lanes, or an `if` under masks."""

import ast
from collections.abc import Iterator
from types import UnionType
from typing import NamedTuple

HOOKS = "_loopgrad_"  # starts each name that rewriting adds
TRACER = f"{HOOKS}tracer"

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_UNFIT = (
    ast.Global, ast.Nonlocal, ast.Yield, ast.YieldFrom, ast.Return, ast.Import, ast.ImportFrom,
    ast.Match, *_SCOPES,
)  # fmt: skip
_UNMASKABLE = (*_UNFIT, ast.Raise, ast.Assert, ast.While, ast.Try, ast.With, ast.Delete)


class Outline(NamedTuple):
    """The local variables that a loop assigns."""

    targets: tuple[str, ...]
    temporary: tuple[str, ...]  # first assigned, then read
    carried: tuple[str, ...]  # first read
    lists: tuple[str, ...]  # only appended to, and reachable by no other name


def outlines(function: ast.AST) -> dict[ast.For, Outline]:
    """The outline of each loop in a function that may be able to run as lanes."""
    nodes = list(ast.walk(function))
    outer = _outer_names(function)
    by_loop = {}
    for loop in nodes:
        if isinstance(loop, ast.For) and _is_fit(loop):
            uses = [use for statement in loop.body for use in _uses(statement, frozenset())]
            targets = {name for name, _ in _uses(loop.target, frozenset())}
            stored = {name for name, stores in uses if stores} - targets
            first = dict(reversed(uses))
            if not outer & (stored | targets):
                parts = (
                    targets,
                    {n for n in stored if first[n]},
                    {n for n in stored if not first[n]},
                )
                by_loop[loop] = Outline(*(tuple(sorted(part)) for part in parts), ())  # type: ignore[call-arg]
    closures = (n for n in nodes[1:] if isinstance(n, (*_SCOPES, ast.GeneratorExp)))
    captured = outer.union(*map(_names, closures))
    for name, statement in _appending(nodes):
        for loop in ast.walk(statement):
            if loop in by_loop and name in _names(loop) and name not in captured:
                by_loop[loop] = by_loop[loop]._replace(lists=(*by_loop[loop].lists, name))
    return by_loop


def maskable_branches(function: ast.AST) -> dict[ast.If, tuple[str, ...]]:
    """Each `if` whose sides could both run, and the variables that they assign."""
    assigned, outer = {}, _outer_names(function)
    for node in ast.walk(function):
        if isinstance(node, ast.If) and can_be_masked(node):
            names = {name for name, stores in _uses(node, frozenset()) if stores}
            if not names & outer and not any(isinstance(n, ast.NamedExpr) for n in ast.walk(node)):
                assigned[node] = tuple(sorted(names))
    return assigned


def can_be_masked(statement: ast.AST) -> bool:
    """Whether control always reaches the end of a statement, or raises on the way."""
    if any(isinstance(n, _UNMASKABLE) for n in ast.walk(statement)):
        return False
    return not breaks(statement, ast.Break | ast.Continue)


def _outer_names(function: ast.AST) -> set[str]:
    declarations = (n for n in ast.walk(function) if isinstance(n, ast.Global | ast.Nonlocal))
    return {name for n in declarations for name in n.names}


def _is_fit(loop: ast.For) -> bool:
    plain = ast.Name | ast.Tuple | ast.List | ast.expr_context
    return (
        all(isinstance(n, plain) for n in ast.walk(loop.target))
        and not loop.orelse
        and not any(isinstance(n, _UNFIT) for n in ast.walk(loop))
        and not any(map(breaks, loop.body))
    )


def breaks(node: ast.AST, kinds: type | UnionType = ast.Break) -> bool:
    """Whether a statement has such an exit from the loop around it."""
    parts = node.orelse if isinstance(node, ast.For | ast.While) else ast.iter_child_nodes(node)
    return isinstance(node, kinds) or any(breaks(part, kinds) for part in parts)


def _uses(node: ast.AST, hidden: frozenset[str]) -> Iterator[tuple[str, bool]]:
    """Each use of a variable, roughly in the order of evaluation, and whether it stores."""
    parts = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Name) and node.id not in hidden:
        yield node.id, not isinstance(node.ctx, ast.Load)
    elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        yield node.target.id, False
    elif isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr):
        parts.reverse()
    elif isinstance(node, _COMPREHENSIONS):
        hidden = hidden.union(*(_names(clause.target) for clause in node.generators))
    for part in parts:
        yield from _uses(part, hidden)


def _names(node: ast.AST) -> list[str]:
    return [n.id for n in ast.walk(node) if isinstance(n, ast.Name)]


def _appending(nodes: list[ast.AST]) -> Iterator[tuple[str, ast.stmt]]:
    """The statements after a `name = []`, for as long as they do nothing with it but append."""
    blocks = (getattr(n, part, None) for n in nodes for part in ("body", "orelse"))
    for block in (b for b in blocks if isinstance(b, list)):
        private: list[str] = []
        for statement in block:
            calls = (n.func for n in ast.walk(statement) if isinstance(n, ast.Call))
            methods = (f for f in calls if isinstance(f, ast.Attribute) and f.attr == "append")
            appended = [f.value.id for f in methods if isinstance(f.value, ast.Name)]
            private = [n for n in private if _names(statement).count(n) == appended.count(n)]
            yield from ((name, statement) for name in private)
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=ast.List(elts=[])):
                    private.append(name)
