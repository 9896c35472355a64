"""Find the source of a user's function, and compile it again with hooks. Python still runs it.

The new code shares the function's globals and cells, and keeps its file and line numbers.
"""

import ast
import dis
import functools
import linecache
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from loopgrad.compiler.instrument import instrument
from loopgrad.compiler.outline import HOOKS

_OPERATORS = {dis.opmap[name] for name in ("BINARY_OP", "COMPARE_OP")}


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
            own, wanted = _fingerprint(_compile(node, owner, code)), _fingerprint(code)
            if own == wanted or "@pytest_ar" in repr(wanted):  # Pytest rewrites each `assert`.
                return _compile(instrument(node), owner, code)
    return None


def _fingerprint(code: CodeType) -> Any:
    """What tells two versions of a function apart, whatever scope they were compiled in."""
    constants = [_fingerprint(c) if isinstance(c, CodeType) else repr(c) for c in code.co_consts]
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
