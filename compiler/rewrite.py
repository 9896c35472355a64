"""Give a user's function hooks at its calls, its loops and its writes. Python still runs it.

The new code shares the function's globals and cells, and keeps its file and line numbers.
"""

import ast
import dis
import functools
import linecache
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

HOOKS = "_loopgrad_"

_OPERATORS = {dis.opmap[name] for name in ("BINARY_OP", "COMPARE_OP")}
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_UNFIT = (ast.Global, ast.Nonlocal, ast.Yield, ast.YieldFrom, ast.Return, ast.Break, ast.Import)


def with_hooks(fn: FunctionType, hooks: Any) -> FunctionType | None:
    """The function with calls to `hooks` in it, or None if its source is not to be had."""
    code = fn.__code__
    if HOOKS in code.co_freevars:
        return fn
    linecache.lazycache(code.co_filename, fn.__globals__)
    hooked = _hooked_code(code, code.co_filename)
    if hooked is None:
        return None
    cells = dict(zip(code.co_freevars, fn.__closure__ or (), strict=True))
    cells[HOOKS] = CellType(hooks)
    closure = tuple(cells[name] for name in hooked.co_freevars)
    copy = FunctionType(hooked, fn.__globals__, fn.__name__, fn.__defaults__, closure)
    copy.__kwdefaults__ = fn.__kwdefaults__
    return copy


@functools.lru_cache(512)
def _hooked_code(code: CodeType, file: str) -> CodeType | None:
    try:
        module = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return None
    for node, owner in _definitions(module, None):
        first = min(n.lineno for n in (node, *getattr(node, "decorator_list", ())))
        if first == code.co_firstlineno and getattr(node, "name", "<lambda>") == code.co_name:
            # The file may have changed since it was imported, and a line may hold two lambdas.
            if _outline(_compile(node, owner, code)) == _outline(code):
                return _compile(_Hooker().visit(node), owner, code)
    return None


def _outline(code: CodeType) -> Any:
    """What tells two versions of a function apart, whatever scope they were compiled in."""
    constants = [_outline(c) if isinstance(c, CodeType) else repr(c) for c in code.co_consts]
    operators = [
        code.co_code[i + 1] for i in range(0, len(code.co_code), 2) if code.co_code[i] in _OPERATORS
    ]
    return code.co_names, code.co_varnames, constants[1:], operators


def _definitions(node: ast.AST, owner: str | None) -> Iterator[tuple[Any, str | None]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.Lambda):
            yield child, owner
        yield from _definitions(child, child.name if isinstance(child, ast.ClassDef) else owner)


def _compile(node: Any, owner: str | None, like: CodeType) -> CodeType:
    """Compile a definition in a scope that has the original's free variables and class name."""
    module: Any = ast.parse(
        f"class {owner or '_'}:\n def _({', '.join((HOOKS, *like.co_freevars))}): pass"
        if owner
        else f"def _({', '.join((HOOKS, *like.co_freevars))}): pass"
    )
    scope = module.body[0].body[0] if owner else module.body[0]
    scope.body = [ast.Expr(node) if isinstance(node, ast.Lambda) else node]
    if like.co_name not in like.co_freevars and not isinstance(node, ast.Lambda):
        scope.body.insert(0, ast.Global([like.co_name]))  # or a recursive call would need a cell
    code = compile(ast.fix_missing_locations(module), like.co_filename, "exec", dont_inherit=True)
    for name in (*([owner] if owner else []), "_", like.co_name):
        *_, code = (c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == name)
    return code


def _hook(name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name(HOOKS, ast.Load()), name, ast.Load()), list(args), [])


def _located(new: Any, old: ast.AST) -> Any:
    for node in ast.walk(new):
        if not hasattr(node, "lineno"):
            ast.copy_location(node, old)
    return new


class _Hooker(ast.NodeTransformer):
    def __init__(self) -> None:
        self._outer: set[str] = set()  # the names that the function declares global or nonlocal

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        declarations = (n for n in ast.walk(node) if isinstance(n, ast.Global | ast.Nonlocal))
        self._outer |= {name for declaration in declarations for name in declaration.names}
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        if not (isinstance(node.func, ast.Name) and node.func.id == "super"):
            node.func = _located(_hook("callee", node.func), node.func)
        return node

    def visit_Subscript(self, node: Any) -> Any:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load):
            node.value = _located(
                _hook("target" if isinstance(node, ast.Subscript) else "owner", node.value), node
            )
        return node

    visit_Attribute = visit_Subscript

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

    def visit_Global(self, node: ast.AST) -> Any:
        return [node, _located(ast.Expr(_hook("target", ast.Constant(None))), node)]

    visit_Nonlocal = visit_Global

    def visit_Import(self, node: ast.AST) -> Any:
        names = [alias.name for alias in getattr(node, "names", ())]
        module = getattr(node, "module", None) or names[0]
        return [_located(ast.Expr(_hook("imports", ast.Constant(module))), node), node]

    visit_ImportFrom = visit_Import

    def visit_For(self, node: ast.For) -> Any:
        """A loop that runs as lanes has its variables unbound before and after.

        So a value that one iteration leaves for the next, or for later code, raises NameError
        and ends the attempt.
        """
        inside = [n for part in (node.target, *node.body) for n in ast.walk(part)]
        stored = {
            n.id for n in inside if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Load)
        }
        fit = (
            isinstance(node.target, ast.Name)
            and not node.orelse
            and not stored & self._outer
            and not any(isinstance(n, _UNFIT + _SCOPES) for n in inside)
        )
        self.generic_visit(node)
        handle = f"{HOOKS}{node.lineno}_{node.col_offset}"
        start = ast.Assign(
            [ast.Name(handle, ast.Store())], _hook("loop", node.iter, ast.Constant(fit))
        )
        node.iter = _located(ast.Name(handle, ast.Load()), node.iter)
        if not fit:
            return [_located(start, node.iter), node]
        deletions = "".join(
            f" try: del {name}\n except NameError: pass\n" for name in sorted(stored)
        )
        unbind = ast.parse(f"if {handle}.as_lanes:\n{deletions}").body[0]
        for part in ast.walk(unbind):
            ast.copy_location(part, node.iter)
        return [_located(start, node.iter), unbind, node, unbind]
