"""Put calls to `hooks` into a function's syntax tree: at its calls, loops, lookups and writes."""

import ast
import itertools
from typing import Any

from loopgrad.compiler.outline import Outline, outlines

HOOKS = "_loopgrad_"


def instrument(function: ast.AST) -> Any:
    return _Instrumenter(outlines(function)).visit(function)


def _hook(name: str, *args: ast.expr, of: str = HOOKS) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name(of, ast.Load()), name, ast.Load()), list(args), [])


def _located(new: Any, old: ast.AST) -> Any:
    for node in ast.walk(new):
        if not hasattr(node, "lineno"):
            ast.copy_location(node, old)
    return new


class _Instrumenter(ast.NodeTransformer):
    def __init__(self, loops: dict[ast.For, Outline]) -> None:
        self._loops = loops
        self._heads: set[ast.AST] = set()  # the calls that make a loop's iterable

    def visit_Call(self, node: ast.Call) -> Any:
        name = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
        if node in self._heads and name in ("enumerate", "zip", "product"):
            self._heads.update(node.args)
        if node in self._heads and name == "reversed":
            self._heads.update(x for x in node.args if ast.unparse(x).startswith("range("))
        self.generic_visit(node)
        if name != "super":
            hook = "builder" if node in self._heads else "callee"
            node.func = _located(_hook(hook, node.func), node.func)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        self.generic_visit(node)
        hook = "source" if isinstance(node.ctx, ast.Load) else "target"
        node.value = _located(_hook(hook, node.value), node)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load):
            node.value = _located(_hook("owner", node.value), node)
        return node

    def visit_Compare(self, node: ast.Compare) -> Any:
        self.generic_visit(node)
        sides = [node.left, *node.comparators]
        is_none = any(isinstance(x, ast.Constant) and x.value is None for x in sides)
        if any(isinstance(op, ast.Is | ast.IsNot) for op in node.ops) and not is_none:
            node.left, *node.comparators = (_located(_hook("itself", x), x) for x in sides)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        self.generic_visit(node)
        if not isinstance(node.target, ast.Name):
            return node
        check = ast.Expr(_hook("updated", ast.Name(node.target.id, ast.Load())))
        return [_located(check, node), node]

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> Any:
        self.generic_visit(node)
        node.body.insert(0, _located(ast.Expr(_hook("caught")), node))
        return node

    def visit_withitem(self, node: ast.withitem) -> Any:
        self.generic_visit(node)
        node.context_expr = _located(_hook("context", node.context_expr), node.context_expr)
        return node

    def visit_Match(self, node: ast.Match) -> Any:
        self.generic_visit(node)
        node.subject = _located(_hook("itself", node.subject), node.subject)
        return node

    def visit_Global(self, node: ast.AST) -> Any:
        return [node, _located(ast.Expr(_hook("target", ast.Constant(None))), node)]

    visit_Nonlocal = visit_Global

    def visit_Import(self, node: ast.AST) -> Any:
        names = [alias.name for alias in getattr(node, "names", ())]
        module = getattr(node, "module", None) or names[0]
        return [_located(ast.Expr(_hook("imports", ast.Constant(module))), node), node]

    visit_ImportFrom = visit_Import

    def visit_For(self, node: ast.For) -> Any:
        """Lanes find their variables unbound, and leave them so, apart from the carried ones.

        So a value that outlives its iteration in any other way raises NameError, which ends
        the attempt.
        """
        outline, head = self._loops.get(node), node.iter
        handle = f"{HOOKS}{node.lineno}_{node.col_offset}"
        self._heads.add(head)
        self.generic_visit(node)
        running = _hook("Running", node.iter, ast.Constant(outline and tuple(outline)))  # type: ignore[arg-type]
        start = _located(ast.Assign([ast.Name(handle, ast.Store())], running), head)
        node.iter = _located(ast.Name(handle, ast.Load()), head)
        if outline is None:
            return [start, node]
        _mark_exits(node.body, handle, is_last=True)
        node.body.insert(0, _rebinding(handle, outline.temporary, outline, head))
        return [start, node, _rebinding(handle, outline.temporary + outline.targets, outline, head)]


def _rebinding(handle: str, unbound: tuple[str, ...], outline: Outline, at: ast.AST) -> ast.stmt:
    deletions = "".join(f" try: del {name}\n except NameError: pass\n" for name in unbound)
    names = ", ".join(outline.carried + outline.lists)
    source = f"if {handle}.as_lanes:\n{deletions} [{names}] = {handle}.variables()"
    statement = ast.parse(source).body[0]
    for part in ast.walk(statement):
        ast.copy_location(part, at)
    return statement


def _mark_exits(block: list[ast.stmt], handle: str, is_last: bool) -> None:
    """Find the conditions after which an iteration has nothing more to do."""
    for statement in block:
        if isinstance(statement, ast.If):
            ends = is_last and statement is block[-1]
            for when, branch in ((True, statement.body), (False, statement.orelse)):
                _mark_exits(branch, handle, ends)
                if isinstance(branch[0], ast.Continue) if branch else ends:
                    statement.test = _located(_exit(statement.test, when, handle), statement.test)


def _exit(test: ast.expr, when: bool, handle: str) -> ast.expr:
    """Wrap each part of a condition that alone can make it `when`."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return ast.UnaryOp(test.op, _exit(test.operand, not when, handle))
    if isinstance(test, ast.Compare) and len(test.ops) > 1 and not when:
        names = [f"{HOOKS}side{i}" for i in range(len(test.ops))]
        lefts = [test.left, *(ast.Name(name, ast.Load()) for name in names)]
        pairs = zip(lefts, test.ops, names, test.comparators, strict=False)
        links: list[ast.expr] = [
            ast.Compare(left, [op], [ast.NamedExpr(ast.Name(name, ast.Store()), right)])
            for left, op, name, right in pairs
        ]
        test = ast.BoolOp(ast.And(), links)
    if not isinstance(test, ast.BoolOp):
        return _hook("skip", test, ast.Constant(when), of=handle)
    first = 0 if isinstance(test.op, ast.Or) == when else len(test.values) - 1
    decisive = (_exit(part, when, handle) for part in test.values[first:])
    return ast.BoolOp(test.op, list(itertools.chain(test.values[:first], decisive)))
