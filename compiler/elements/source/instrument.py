"""Put calls to `hooks` into a function's syntax tree: at its calls, loops, lookups and writes."""

import ast
import re
from typing import Any

from loopgrad.compiler.elements.source.conditions import short_circuit, wrap_decisive
from loopgrad.compiler.elements.source.exits import Flattener, located
from loopgrad.compiler.elements.source.outline import (
    HOOKS,
    TRACER,
    Outline,
    maskable_branches,
    outlines,
)

_IMITATED = re.compile(r"(Tensor|Parameter|ndarray|generic|float\w*|Number|Real)$")


def instrument(function: ast.AST) -> Any:
    flattener = Flattener()
    flattener.visit(function)
    return _Instrumenter(function, flattener.flags).visit(function)


def _hook(name: str, *args: Any, of: str = HOOKS) -> ast.Call:
    nodes = [x if isinstance(x, ast.expr) else ast.Constant(x) for x in args]
    if of == HOOKS:  # and no method of a loop's or a branch's handle
        nodes.insert(0, ast.Name(TRACER, ast.Load()))
    return ast.Call(ast.Attribute(ast.Name(of, ast.Load()), name, ast.Load()), nodes, [])


def _handle(node: ast.stmt) -> str:
    return f"{HOOKS}{type(node).__name__}{node.lineno}_{node.col_offset}"


def _parsed(source: str, at: ast.AST) -> ast.stmt:
    statement = ast.parse(source).body[0]
    for part in ast.walk(statement):
        ast.copy_location(part, at)
    return statement


class _Instrumenter(ast.NodeTransformer):
    def __init__(self, function: ast.AST, flags: dict[ast.For, str]) -> None:
        self._loops, self._branches = outlines(function), maskable_branches(function)
        self._flags = flags
        self._heads: set[ast.AST] = set()  # the calls that make a loop's iterable
        self._called: set[ast.AST] = set()
        self._exits: dict[ast.If, tuple[str, list[bool]]] = {}  # outcomes that end an iteration

    def visit_Call(self, node: ast.Call) -> ast.expr:
        name = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
        if node in self._heads and name in ("enumerate", "zip", "product"):
            self._heads.update(node.args)
        if node in self._heads and name == "reversed":
            self._heads.update(x for x in node.args if ast.unparse(x).startswith("range("))
        self._called.add(node.func)
        self.generic_visit(node)
        if name != "super":
            hook = "builder" if node in self._heads else "callee"
            node.func = located(_hook(hook, node.func), node.func)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        hook = "source" if isinstance(node.ctx, ast.Load) else "target"
        node.value = located(_hook(hook, node.value), node)
        return node

    def visit_List(self, node: ast.expr) -> ast.expr:
        self.generic_visit(node)
        is_value = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
        return located(_hook("made", node), node) if is_value else node

    visit_Dict = visit_Set = visit_ListComp = visit_DictComp = visit_List

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load):
            node.value = located(_hook("owner", node.value), node)
        elif node not in self._called:
            node.value = located(_hook("holder", node.value, node.attr), node)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        sides = [node.left, *node.comparators]
        is_none = any(isinstance(x, ast.Constant) and x.value is None for x in sides)
        if any(isinstance(op, ast.Is | ast.IsNot) for op in node.ops) and not is_none:
            node.left, *node.comparators = (located(_hook("itself", x), x) for x in sides)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt | list[ast.stmt]:
        self.generic_visit(node)
        if not isinstance(node.target, ast.Name):
            return node
        check = ast.Expr(_hook("updated", ast.Name(node.target.id, ast.Load())))
        return [located(check, node), node]

    def visit_Try(self, node: ast.Try | ast.TryStar) -> ast.stmt:
        self.generic_visit(node)
        if node.handlers:
            node.body = [located(ast.With([ast.withitem(_hook("Attempt"))], node.body), node)]
        return node

    visit_TryStar = visit_Try

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.AST:
        self.generic_visit(node)
        node.body.insert(0, located(ast.Expr(_hook("caught")), node))
        return node

    def visit_withitem(self, node: ast.withitem) -> ast.AST:
        self.generic_visit(node)
        node.context_expr = located(_hook("context", node.context_expr), node.context_expr)
        return node

    def visit_Match(self, node: ast.Match) -> ast.stmt:
        classes = (ast.unparse(n.cls) for n in ast.walk(node) if isinstance(n, ast.MatchClass))
        hook = "matched_by_class" if any(map(_IMITATED.search, classes)) else "itself"
        self.generic_visit(node)
        node.subject = located(_hook(hook, node.subject), node.subject)
        return node

    def visit_MatchValue(self, node: ast.pattern) -> ast.AST:
        return node  # A pattern's dotted names must stay as they are.

    visit_MatchClass = visit_MatchMapping = visit_MatchValue

    def visit_Global(self, node: ast.Global) -> list[ast.stmt]:
        return [node, located(ast.Expr(_hook("declared", *node.names)), node)]

    def visit_Nonlocal(self, node: ast.Nonlocal) -> list[ast.stmt]:
        return [node, located(ast.Expr(_hook("declared")), node)]

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> list[ast.stmt]:
        names = [alias.name for alias in getattr(node, "names", ())]
        module = getattr(node, "module", None) or names[0]
        return [located(ast.Expr(_hook("imports", module)), node), node]

    visit_ImportFrom = visit_Import

    def visit_If(self, node: ast.If) -> ast.stmt | list[ast.stmt]:
        self.generic_visit(node)
        names, handle, at = self._branches.get(node), _handle(node), node.test
        short = short_circuit(node.test)
        if names is not None:
            node.test = wrap_decisive(node.test, short, lambda *x: _hook("hold", *x, of=handle))
        loop, outcomes = self._exits.get(node, ("", []))
        for when in outcomes:
            node.test = wrap_decisive(node.test, when, lambda *x: _hook("skip", *x, of=loop))
        if names is None:
            return located(node, at)
        outcome = ast.IfExp(node.test, ast.Constant(True), ast.Constant(False))
        statements = [
            ast.Assign([ast.Name(handle, ast.Store())], _hook("Branch", names)),
            ast.Expr(_hook("decide", outcome, short, of=handle)),
            ast.If(_hook("takes", True, of=handle), node.body, []),
            _after_side(handle, "restore", names, at),
            ast.If(_hook("takes", False, of=handle), node.orelse or [ast.Pass()], []),
            _after_side(handle, "merge", names, at),
        ]
        return [located(statement, at) for statement in statements]

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        """Lanes find their variables unbound, and leave them so, apart from the carried ones.

        So a value that outlives its iteration in any other way raises NameError, which ends
        the attempt.
        """
        outline, head, handle = self._loops.get(node), node.iter, _handle(node)
        self._heads.add(head)
        if outline is not None:
            self._find_exits(node.body, handle, is_last=True)
        self.generic_visit(node)
        running = _hook("Running", node.iter, outline and tuple(outline))
        start = located(ast.Assign([ast.Name(handle, ast.Store())], running), head)
        node.iter = located(ast.Name(handle, ast.Load()), head)
        if node in self._flags:
            node.body[-1] = _parsed(f"if {handle}.is_over({self._flags[node]}): break", head)
        if outline is None:
            return [start, node]
        node.body.insert(0, _rebinding(handle, outline.temporary, outline, head))
        return [start, node, _rebinding(handle, outline.temporary + outline.targets, outline, head)]

    def _find_exits(self, block: list[ast.stmt], handle: str, is_last: bool) -> None:
        """Find the outcomes after which an iteration has nothing more to do."""
        for statement in block:
            if isinstance(statement, ast.If):
                ends, outcomes = is_last and statement is block[-1], []
                for when, branch in ((True, statement.body), (False, statement.orelse)):
                    self._find_exits(branch, handle, ends)
                    is_empty = all(isinstance(part, ast.Pass) for part in branch)
                    if ends if is_empty else isinstance(branch[0], ast.Continue):
                        outcomes.append(when)
                self._exits[statement] = handle, outcomes[:1]


def _rebinding(handle: str, unbound: tuple[str, ...], outline: Outline, at: ast.AST) -> ast.stmt:
    deletions = "".join(f" try: del {name}\n except NameError: pass\n" for name in unbound)
    names = ", ".join(outline.carried + outline.lists)
    return _parsed(f"if {handle}.as_lanes:\n{deletions} [{names}] = {handle}.variables()", at)


def _after_side(handle: str, method: str, names: tuple[str, ...], at: ast.AST) -> ast.stmt:
    deletions = "".join(f"\n if {name} is {HOOKS}.UNSET: del {name}" for name in names)
    assignment = f"[{', '.join(names)}] = {handle}.{method}()"
    return _parsed(f"if {handle}.is_masked:\n {assignment}{deletions}", at)
