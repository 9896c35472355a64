"""Find a function's syntax tree, and compile a changed one in the function's own scope."""

import __future__

import ast
import dis
import functools
import linecache
import sys
import warnings
import weakref
from collections.abc import Hashable, Iterator, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

_NAMED = {*dis.hasname, *dis.haslocal, *dis.hasfree}
_OPERATORS = ("BINARY_", "UNARY_", "COMPARE_OP", "LOAD_SMALL_INT")
_EXITS = ("POP_TOP", "JUMP_BACKWARD")  # All that shows of a `break` and a `continue`.


class Definition(NamedTuple):
    """Nobody may change its node."""

    node: ast.FunctionDef | ast.Lambda
    owner: str | None  # the name of its class

    @property
    def body(self) -> list[ast.stmt]:
        if isinstance(self.node, ast.Lambda):
            return [ast.copy_location(ast.Return(self.node.body), self.node.body)]
        return self.node.body


_outlined = weakref.WeakKeyDictionary[CodeType, Definition]()  # These stand in no file.


def definition_of(fn: FunctionType) -> Definition | None:
    """None if its source cannot be found, or has been edited since it was imported."""
    code = fn.__code__
    linecache.lazycache(code.co_filename, fn.__globals__)
    return _outlined.get(code) or _definition(code, code.co_filename)


def recompiled(definition: Definition, like: CodeType, cells: Sequence[str] = ()) -> CodeType:
    """New code with the file, the name and the free variables of `like`, and with these `cells`."""
    code = _renamed(_compile(*definition, like, cells), like.co_qualname)
    _outlined[code := code.replace(co_name=like.co_name)] = definition
    return code


def with_code(fn: FunctionType, code: CodeType, cells: dict[str, CellType]) -> FunctionType:
    """A function that runs this code on the globals and cells of `fn`, and on some more cells."""
    if fn.__closure__:
        cells = dict(zip(fn.__code__.co_freevars, fn.__closure__, strict=True)) | cells
    closure = tuple([cells[name] for name in code.co_freevars])
    return FunctionType(code, fn.__globals__, fn.__name__, None, closure)


def _renamed(code: CodeType, qualname: str) -> CodeType:
    inner = (
        _renamed(x, qualname + x.co_qualname.removeprefix(code.co_qualname))
        if isinstance(x, CodeType)
        else x
        for x in code.co_consts
    )
    return code.replace(co_qualname=qualname, co_consts=tuple(inner))


@functools.lru_cache(1024)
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


@functools.lru_cache(32)
def _definitions_in(text: str) -> list[Definition]:
    try:
        with warnings.catch_warnings(action="ignore"):  # The import has given them.
            return [*_definitions(ast.parse(text), None)]
    except SyntaxError:
        return []


def _from_text(code: CodeType, text: str) -> Definition | None:
    for node, owner in _definitions_in(text):
        first = min(n.lineno for n in (node, *getattr(node, "decorator_list", ())))
        is_alike = isinstance(node, ast.Lambda) == (code.co_name == "<lambda>")
        if first == code.co_firstlineno and is_alike:  # A decorator may have renamed the code.
            # The file may have changed since it was imported, and a line may hold two lambdas.
            compiled, wanted = _fingerprint(_compile(node, owner, code)), _fingerprint(code)
            if compiled == wanted or "@pytest_ar" in repr(wanted):  # Pytest rewrites each `assert`.
                return Definition(node, owner)
    return None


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
            yield Definition(child, owner)
        yield from _definitions(child, child.name if isinstance(child, ast.ClassDef) else owner)


def _compile(
    node: ast.FunctionDef | ast.Lambda, owner: str | None, like: CodeType, cells: Sequence[str] = ()
) -> CodeType:
    """Compile a definition in a scope that has the original's free variables and class name."""
    header = f"def _({', '.join((*cells, *like.co_freevars))}): pass"
    module: Any = ast.parse(f"class {owner}:\n {header}" if owner else header)
    scope = module.body[0].body[0] if owner else module.body[0]
    scope.body = [ast.Expr(node) if isinstance(node, ast.Lambda) else node]
    own = getattr(node, "name", "<lambda>")
    if own not in like.co_freevars and not isinstance(node, ast.Lambda):
        scope.body.insert(0, ast.Global([own]))  # or a recursive call would need a cell
    flags = like.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings(action="ignore"):
        code = compile(ast.fix_missing_locations(module), like.co_filename, "exec", flags, True)
    for name in (*([owner] if owner else []), "_", own):
        *_, code = (c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == name)
    return code
