"""Turn a region into a function of the variables that it reads, which returns those used later."""

import ast
import enum
import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType
from typing import Any

import torch

from loopgrad.compiler.invocation import Invocation
from loopgrad.compiler.lifting import kinds
from loopgrad.compiler.lifting import variables as v
from loopgrad.compiler.source import Definition, definition_of, recompiled, with_code
from loopgrad.interop.torch_internals import sublayers_of

Path = tuple[str, ...]  # a variable, and attributes of it

_LAYER_LISTS = torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict
_NOT_LAYERS = {("range",), ("len",), ("enumerate",), ("zip",), ("reversed",)}
_LISTINGS = "children", "named_children", "modules", "named_modules"


class Unbound(enum.Enum):
    """What a region gives for a variable that it has not set."""

    VALUE = 0


UNBOUND = "_loopgrad_unbound"
_CELLS = {UNBOUND: CellType(Unbound.VALUE)}


@dataclass(eq=False)
class Region:
    statements: Sequence[ast.stmt]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...] | None  # None if it returns from the function
    home: Definition
    like: CodeType  # of the function
    is_in_try: bool
    is_written_after: bool  # Later code may write in place to one of its variables.
    is_whole: bool  # Nothing else in its function could be compiled.
    is_entangled: bool  # It is a whole body that could not be divided, with or without a loop.

    def __post_init__(self) -> None:
        self._codes: dict[tuple[str, ...], CodeType] = {}
        block = self.statements
        self._layer_paths = [*_paths_to_layers(block)]
        calls = filter(None, (kinds.joined_call(x, block[i + 1 :]) for i, x in enumerate(block)))
        paths = [*filter(None, (_path(call.func) for call in calls))]
        is_for_helper = not self.is_entangled and not any(map(kinds.holds_loop, block))
        self._helper_paths = paths if is_for_helper else None

    @functools.cached_property
    def doubtful(self) -> list[str]:
        """The outputs that it may leave unset."""
        return sorted({*(self.outputs or ())} - v.surely_set(self.statements))

    def invocation(self, fn: FunctionType, variables: Mapping[str, Any]) -> Invocation:
        """The call that stands for the region, in a call of `fn` that has these variables."""
        names = tuple([name for name in self.inputs if name in variables])
        if names not in self._codes:
            self._codes[names] = self._outlined(names)
        args = [variables[name] for name in names]
        return Invocation(with_code(fn, self._codes[names], _CELLS), args, {})

    def _outlined(self, parameters: tuple[str, ...]) -> CodeType:
        node = self.home.node
        unset = [name for name in self.inputs if name not in parameters]
        function: Any = ast.parse(f"def {getattr(node, 'name', '_')}(): pass").body[0]
        function.args.args = [ast.arg(name) for name in parameters]
        start: list[ast.stmt] = [
            ast.AnnAssign(_store(name), ast.Constant(None), None, 1) for name in unset
        ]
        start += [
            ast.Assign([_store(name)], ast.Name(UNBOUND, ast.Load()))
            for name in self.doubtful
            if name not in parameters
        ]
        results = ast.Tuple([ast.Name(name, ast.Load()) for name in self.outputs or ()], ast.Load())
        end = (
            []
            if self.outputs is None
            else [ast.copy_location(ast.Return(results), self.statements[-1])]
        )
        function.body = [*v.declarations(*self.home.body), *start, *self.statements, *end]
        loop = next(filter(kinds.holds_loop, self.statements), self.statements[0])
        for part in (function, *start):
            ast.copy_location(part, loop)
        return recompiled(Definition(function, self.home.owner), self.like, [UNBOUND])

    def stays_python(self, fn: FunctionType, variables: Mapping[str, Any]) -> bool:
        """Whether the loops to compile lie in what it calls, as when it takes layer after layer."""
        if any(_is_layers(_look_up(path, fn, variables)) for path in self._layer_paths):
            return True
        if self._helper_paths is None:
            return False
        return not any(_fills_list(_look_up(x, fn, variables)) for x in self._helper_paths)


def _look_up(path: Path, fn: FunctionType, variables: Mapping[str, Any]) -> Any:
    """What `a.b.c` names, as far as that shows without running any code."""
    x = variables[path[0]] if path[0] in variables else fn.__globals__.get(path[0])
    for name in path[1:]:
        layer = sublayers_of(x).get(name) if isinstance(x, torch.nn.Module) else None
        x = inspect.getattr_static(x, name, None) if layer is None else layer
    return x


def _is_layers(x: Any) -> bool:
    if type(x) is int or type(x) is torch.Tensor:  # the usual answer, which each call asks for
        return False
    first = next(iter(x), None) if type(x) in (list, tuple) else None
    is_listing = any(x is getattr(torch.nn.Module, name) for name in _LISTINGS)
    return is_listing or isinstance(x, _LAYER_LISTS) or isinstance(first, torch.nn.Module)


def _fills_list(x: Any) -> bool:
    x = inspect.getattr_static(x, "forward", None) if isinstance(x, torch.nn.Module) else x
    return isinstance(x, FunctionType) and _code_fills_list(definition_of(x))


@functools.lru_cache(1024)
def _code_fills_list(definition: Definition | None) -> bool:
    return definition is not None and kinds.returns_filled_list(definition.body)


def _store(name: str) -> ast.Name:
    return ast.Name(name, ast.Store())


def _paths_to_layers(statements: Sequence[ast.stmt]) -> Iterator[Path]:
    """What its outermost loops run over, or index by their variables, as in `self.blocks[i]`."""
    pending: list[ast.AST] = [*statements]
    for node in pending:
        clauses: Any = [node] if isinstance(node, ast.For) else getattr(node, "generators", [])[:1]
        for clause in clauses:
            own = v.writes(clause.target)
            picks = (
                x.value
                for x in v.own_nodes(node)
                if isinstance(x, ast.Subscript) and v.reads(x.slice) & own
            )
            paths = {*filter(None, map(_path, (*ast.walk(clause.iter), *picks)))}
            yield from paths - _prefixes(clause.iter) - _NOT_LAYERS
        if not clauses and not isinstance(node, (ast.While, *v.SCOPES)):
            pending += ast.iter_child_nodes(node)


def _prefixes(node: ast.expr) -> set[Path | None]:
    """The `self` of `self.steps`, which is not itself run over. That of `self.values()` is."""
    methods = {x.func for x in ast.walk(node) if isinstance(x, ast.Call)}
    return {
        _path(x.value) for x in ast.walk(node) if isinstance(x, ast.Attribute) and x not in methods
    }


def _path(node: ast.AST) -> Path | None:
    if isinstance(node, ast.Attribute):
        return (owner := _path(node.value)) and (*owner, node.attr)
    return (node.id,) if isinstance(node, ast.Name) else None
