"""Find the source of a user's function, and compile it again with hooks. Python still runs it.

The new code shares the function's globals and cells, and keeps its file and line numbers.
"""

import __future__

import ast
import dis
import functools
import linecache
import sys
import weakref
from collections.abc import Hashable, Iterator
from copy import deepcopy
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from loopgrad.compiler.elements.source.instrument import instrument
from loopgrad.compiler.elements.source.outline import HOOKS, TRACER

_NAMED = {*dis.hasname, *dis.haslocal, *dis.hasfree}
_OPERATORS = ("BINARY_", "UNARY_", "COMPARE_OP", "LOAD_SMALL_INT")
_EXITS = ("POP_TOP", "JUMP_BACKWARD")  # All that shows of a `break` and a `continue`.

Definition = tuple[ast.FunctionDef | ast.Lambda, str | None]  # and the name of its class

_rewritten: weakref.WeakSet[CodeType] = weakref.WeakSet()  # with the functions defined inside


def is_rewritten(fn: FunctionType) -> bool:
    return fn.__code__ in _rewritten


def with_hooks(fn: FunctionType, hooks: ModuleType, tracer: object) -> FunctionType | None:
    """The function with calls to `hooks` that pass `tracer`, or None if it has no source."""
    code = fn.__code__
    linecache.lazycache(code.co_filename, fn.__globals__)
    hooked = _hooked_code(code, code.co_filename)
    if hooked is None:
        return None
    cells = dict(zip(code.co_freevars, fn.__closure__ or (), strict=True))
    cells[HOOKS], cells[TRACER] = CellType(hooks), CellType(tracer)
    closure = tuple(cells[name] for name in hooked.co_freevars)
    copy = FunctionType(hooked, fn.__globals__, fn.__name__, fn.__defaults__, closure)
    copy.__kwdefaults__ = fn.__kwdefaults__
    return copy


def syntax_of(fn: FunctionType) -> ast.FunctionDef | ast.Lambda | None:
    """A function's definition, which nobody may change, or None if it has no source."""
    linecache.lazycache(fn.__code__.co_filename, fn.__globals__)
    found = _definition(fn.__code__, fn.__code__.co_filename)
    return found and found[0]


@functools.lru_cache(512)
def _hooked_code(code: CodeType, file: str) -> CodeType | None:
    found = _definition(code, file)
    return found and _noted(_compile(instrument(deepcopy(found[0])), found[1], code))


@functools.lru_cache(512)
def _definition(code: CodeType, file: str) -> Definition | None:
    return next(filter(None, (_from_text(code, text) for text in _texts_of(file))), None)


def _texts_of(file: str) -> Iterator[str]:
    yield "".join(linecache.getlines(file))
    linecache.checkcache(file)  # The lines in memory may be from before a reload.
    yield "".join(linecache.getlines(file))
    if file.startswith("<") and (shell := _notebook()) is not None:
        yield from map(shell.transform_cell, _magic_cells())


def _notebook() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def _magic_cells() -> Iterator[str]:
    """IPython keeps no lines for the body of a `%%time` cell, but the cell holds it as a string."""
    for _, _, lines, _ in [x for x in reversed(linecache.cache.values()) if len(x) == 4]:
        if lines and lines[0].startswith("get_ipython().run_cell_magic("):
            call: Any = ast.parse(lines[0], mode="eval").body
            yield from (str(x.value) for x in call.args[2:] if isinstance(x, ast.Constant))


def _from_text(code: CodeType, text: str) -> Definition | None:
    try:
        module = ast.parse(text)
    except SyntaxError:
        return None
    for node, owner in _definitions(module, None):
        first = min(n.lineno for n in (node, *getattr(node, "decorator_list", ())))
        if first == code.co_firstlineno and getattr(node, "name", "<lambda>") == code.co_name:
            # The file may have changed since it was imported, and a line may hold two lambdas.
            compiled, wanted = _fingerprint(_compile(node, owner, code)), _fingerprint(code)
            if compiled == wanted or "@pytest_ar" in repr(wanted):  # Pytest rewrites each `assert`.
                return node, owner
    return None


def _noted(code: CodeType) -> CodeType:
    _rewritten.add(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            _noted(inner)
    return code


def _fingerprint(code: CodeType) -> Hashable:
    """A function's names, constants, operators and exits, each with its place in the source.

    The other instructions depend on the scope that it was compiled in.
    """
    marks: set[Hashable] = set()
    for instruction in dis.get_instructions(code):
        _, line, _, column = instruction.positions or dis.Positions()
        if line is not None and column is None:  # `PYTHONNODEBUGRANGES` leaves only their order.
            column = len(marks)
        if instruction.opcode in dis.hasconst:
            value = code.co_consts[instruction.arg or 0]
            # The place of a call's keywords depends on the scope too.
            is_keywords = isinstance(value, tuple) and all(isinstance(k, str) for k in value)
            marks.add((None if is_keywords else (line, column), _constant(value)))
        elif instruction.opcode in _NAMED:
            marks.add((line, column, instruction.argval))
        elif instruction.opname.startswith(_OPERATORS):
            marks.add((line, column, instruction.opname, instruction.arg))
        elif instruction.opname in _EXITS:
            marks.add((line, column, instruction.opname))
    return code.co_varnames, frozenset(marks)


def _constant(value: object) -> Hashable:
    if isinstance(value, CodeType):
        return _fingerprint(value)
    if isinstance(value, str):  # An inner class holds its own name, with those of its scopes.
        return repr(value.rpartition("<locals>.")[2])
    return frozenset(map(repr, value)) if isinstance(value, frozenset) else repr(value)


def _definitions(node: ast.AST, owner: str | None) -> Iterator[Definition]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.Lambda):
            yield child, owner
        yield from _definitions(child, child.name if isinstance(child, ast.ClassDef) else owner)


def _compile(node: ast.FunctionDef | ast.Lambda, owner: str | None, like: CodeType) -> CodeType:
    """Compile a definition in a scope that has the original's free variables and class name."""
    header = f"def _({', '.join((HOOKS, TRACER, *like.co_freevars))}): pass"
    module: Any = ast.parse(f"class {owner}:\n {header}" if owner else header)
    scope = module.body[0].body[0] if owner else module.body[0]
    scope.body = [ast.Expr(node) if isinstance(node, ast.Lambda) else node]
    if like.co_name not in like.co_freevars and not isinstance(node, ast.Lambda):
        scope.body.insert(0, ast.Global([like.co_name]))  # or a recursive call would need a cell
    flags = like.co_flags & __future__.annotations.compiler_flag
    code = compile(ast.fix_missing_locations(module), like.co_filename, "exec", flags, True)
    for name in (*([owner] if owner else []), "_", like.co_name):
        *_, code = (c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == name)
    return code
