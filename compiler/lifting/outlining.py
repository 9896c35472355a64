"""A region as a function of the variables that it reads, which returns those that are used later."""

import ast
import enum
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType
from typing import Any

import torch

from loopgrad.compiler.invocation import Invocation
from loopgrad.compiler.lifting import kinds
from loopgrad.compiler.lifting import variables as v
from loopgrad.compiler.source import Definition, recompiled, with_code
from loopgrad.interop.torch_internals import sublayers_of

_LAYER_LISTS = torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict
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
    is_whole: bool  # Nothing else in its function could be compiled.

    def __post_init__(self) -> None:
        self._codes: dict[tuple[str, ...], CodeType] = {}
        self._layer_paths = [*_paths_to_layers(self.statements)]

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

    def loops_over_layers(self, fn: FunctionType, variables: Mapping[str, Any]) -> bool:
        """Whether it takes one layer after another. Then the loops to compile are inside those."""
        for root, *attributes in self._layer_paths:
            x = variables.get(root, fn.__globals__.get(root))
            for name in attributes:
                if isinstance(x, torch.nn.Module) and name in _LISTINGS:
                    return True
                layers = sublayers_of(x) if isinstance(x, torch.nn.Module) else {}
                x = layers.get(name) or getattr(x, "__dict__", {}).get(name)
            first = next(iter(x), None) if type(x) in (list, tuple) else None
            if isinstance(x, _LAYER_LISTS) or isinstance(first, torch.nn.Module):
                return True
        return False


def _store(name: str) -> ast.Name:
    return ast.Name(name, ast.Store())


def _paths_to_layers(statements: Sequence[ast.stmt]) -> Iterator[tuple[str, ...]]:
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
            yield from {*filter(None, map(_path, (*ast.walk(clause.iter), *picks)))} - _prefixes(
                clause.iter
            )
        if not clauses and not isinstance(node, (ast.While, *v.SCOPES)):
            pending += ast.iter_child_nodes(node)


def _prefixes(node: ast.expr) -> set[tuple[str, ...] | None]:
    """The `self` of `self.steps`, which is not itself run over. That of `self.values()` is."""
    methods = {x.func for x in ast.walk(node) if isinstance(x, ast.Call)}
    return {
        _path(x.value) for x in ast.walk(node) if isinstance(x, ast.Attribute) and x not in methods
    }


def _path(node: ast.AST) -> tuple[str, ...] | None:
    if isinstance(node, ast.Attribute):
        return (owner := _path(node.value)) and (*owner, node.attr)
    return (node.id,) if isinstance(node, ast.Name) else None
