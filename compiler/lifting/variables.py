"""Which variables some statements read and set, and which are live before them."""

import ast
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Names = frozenset[str]

COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp
FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda
SCOPES = *FUNCTIONS, ast.ClassDef
NOTHING: Names = frozenset()


def own_nodes(*roots: ast.AST) -> Iterator[ast.AST]:
    """All nodes under these but the insides of inner functions and classes."""
    pending = [*roots]
    for node in pending:
        yield node
        if not isinstance(node, SCOPES):
            pending += ast.iter_child_nodes(node)


def reads(*nodes: ast.AST) -> Names:
    """The variables that they may read, also from inner scopes."""
    return NOTHING.union(*map(_reads, nodes))


def _reads(node: ast.AST) -> Names:
    if isinstance(node, ast.Name):
        return NOTHING if isinstance(node.ctx, ast.Store) else frozenset([node.id])
    inner = reads(*ast.iter_child_nodes(node))
    if isinstance(node, ast.AugAssign):
        return inner | writes(node.target)
    if isinstance(node, COMPREHENSIONS):
        own = writes(*(clause.target for clause in node.generators))
        return inner - own | reads(node.generators[0].iter)
    if isinstance(node, FUNCTIONS):
        body = node.body if isinstance(node.body, list) else [node.body]
        own = writes(*body) | {x.arg for x in ast.walk(node.args) if isinstance(x, ast.arg)}
        return inner - own | reads(node.args) | declared(*body)
    return inner


def writes(*nodes: ast.AST) -> Names:
    """The variables that they may bind or delete."""
    names, targets = set[str](), set[ast.AST]()
    for node in own_nodes(*nodes):
        if isinstance(node, ast.comprehension):
            targets.update(ast.walk(node.target))
        elif isinstance(node, ast.Name):
            names.update([node.id] * (not isinstance(node.ctx, ast.Load) and node not in targets))
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif name := getattr(node, "name", None) or getattr(node, "rest", None):
            names.add(name)
    return frozenset(names)


def declarations(*nodes: ast.AST) -> list[ast.Global | ast.Nonlocal]:
    return [x for x in own_nodes(*nodes) if isinstance(x, ast.Global | ast.Nonlocal)]


def declared(*nodes: ast.AST) -> Names:
    """The variables that they declare `global` or `nonlocal`."""
    return frozenset(name for x in declarations(*nodes) for name in x.names)


def mentions(*nodes: ast.AST) -> Names:
    return reads(*nodes) | writes(*nodes)


def changed(*nodes: ast.AST) -> Names:
    """The variables whose objects they may change in place, as by `x[i] = y` or `x.append(y)`."""
    holders: list[ast.expr] = []
    for node in own_nodes(*nodes):
        if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            holders.append(node.value)
        elif isinstance(node, ast.AugAssign):
            holders.append(node.target)
        elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            holders += [call.func.value] if isinstance(call.func, ast.Attribute) else call.args[:1]
    return frozenset(filter(None, map(root_of, holders)))


def root_of(node: ast.expr) -> str | None:
    """The `x` of `x[i].a`."""
    while isinstance(node, ast.Subscript | ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def surely_set(block: Sequence[ast.stmt]) -> Names:
    """The variables that a block binds on every way through it, if each of its loops runs."""
    names = set[str]()
    for x in block:
        if isinstance(x, ast.If):
            names |= surely_set(x.body) & surely_set(x.orelse)
        elif isinstance(x, ast.For | ast.While | ast.With):
            names |= surely_set(x.body) | writes(*[x.target] if isinstance(x, ast.For) else [])
        else:
            names |= _killed(x)
    return frozenset(names)


class Live(NamedTuple):
    """The variables that may be read before they are set again, from some point on."""

    after: Names = NOTHING
    at_jump: Names = NOTHING  # after a `break` or a `continue`
    always: Names = NOTHING  # because a closure, an `except` or a `finally` reads them

    def before(self, block: Sequence[ast.stmt]) -> "Live":
        names = self.after
        for x in reversed(block):
            names = self._replace(after=names)._before(x)
        return self._replace(after=names)

    def inside(self, x: ast.stmt) -> "Live":
        """At the end of any block of a compound statement."""
        if isinstance(x, ast.For | ast.While):
            names = self.after | self._before(x)
            return Live(names, names | self.at_jump, self.always)
        if isinstance(x, ast.If):
            return self
        if isinstance(x, ast.With):
            return self._replace(always=self.always | self.after)
        return self._replace(always=self.always | self.after | reads(x))

    def _before(self, x: ast.stmt) -> Names:
        if isinstance(x, ast.Break | ast.Continue):
            return self.at_jump
        if isinstance(x, ast.Return | ast.Raise):
            return reads(x)
        if isinstance(x, ast.If):
            return reads(x.test) | self.before(x.body).after | self.before(x.orelse).after
        if isinstance(x, ast.For):
            body = Live().before(x.body).after - writes(x.target)
            return self.after | body | reads(x.iter, x.target) | self.before(x.orelse).after
        if isinstance(x, ast.While):
            return self.after | Live().before(x.body).after | reads(x.test, *x.orelse)
        if isinstance(x, ast.With):
            return self.after | reads(*x.items) | self.before(x.body).after
        jumps = any(isinstance(y, ast.Break | ast.Continue) for y in own_nodes(x))
        return self.after - _killed(x) | reads(x) | (self.at_jump if jumps else NOTHING)


def _killed(x: ast.stmt) -> Names:
    """What a statement with no blocks is sure to bind."""
    if isinstance(x, ast.Assign):
        return writes(*x.targets)
    if isinstance(x, ast.AnnAssign | ast.AugAssign):
        return NOTHING if x.value is None else writes(x.target)
    return writes(x) if isinstance(x, (*SCOPES, ast.Import, ast.ImportFrom)) else NOTHING
