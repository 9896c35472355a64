"""Turn `continue` and `break` into plain branches, which a mask can then stand in for.

for x in xs:                      going = True
    if a: continue                for item in xs:
    if b: break          ->           if going:
    rest                                  x = item
                                          if a: pass
                                          elif b: going = False
                                          else: rest
                                      if going is False: break
"""

import ast
import copy
from typing import Any

from loopgrad.compiler.elements.source.outline import HOOKS, breaks, can_be_masked

FLAG = f"{HOOKS}going"

_EXITS = (ast.Continue, ast.Break)


class Flattener(ast.NodeTransformer):
    """`flags` has the variable of each loop whose `break` has become one."""

    def __init__(self) -> None:
        self.flags: dict[ast.For, str] = {}

    def visit_For(self, node: ast.For) -> ast.AST | list[ast.stmt]:
        self.generic_visit(node)
        if not any(map(breaks, node.body)):
            node.body = _flattened(node.body, None)
            return node
        flag = f"{FLAG}{node.lineno}_{node.col_offset}"
        # The copy is a trial. Nothing in it may be a key of `flags`, so the original is changed.
        if node.orelse or not all(map(can_be_masked, _flattened(copy.deepcopy(node.body), flag))):
            return node
        item = f"{flag}_item"
        body = [ast.Assign([node.target], ast.Name(item, ast.Load())), *_flattened(node.body, flag)]
        node.target = ast.Name(item, ast.Store())
        guard = ast.If(ast.Name(flag, ast.Load()), body, [])
        node.body = [guard, ast.If(ast.Constant(False), [ast.Break()], [])]  # `instrument` tests it
        self.flags[node] = flag
        return [located(statement, node.iter) for statement in (_set(flag, True), node)]


def located(new: ast.AST, old: ast.AST) -> Any:
    """Give the new parts of a tree the position of an old node."""
    for node in ast.walk(new):
        if not hasattr(node, "lineno"):
            ast.copy_location(node, old)
    return new


def _set(flag: str, value: bool) -> ast.stmt:
    return ast.Assign([ast.Name(flag, ast.Store())], ast.Constant(value))


def _flattened(block: list[ast.stmt], flag: str | None) -> list[ast.stmt]:
    """A block that ends its iteration, with as many of its exits removed as can be."""
    for i, statement in enumerate(block):
        rest = block[i + 1 :]
        # Dead code stays, since an assignment in it still makes its variable a local.
        if isinstance(statement, _EXITS) and not rest:
            last = _set(flag, False) if flag and isinstance(statement, ast.Break) else ast.Pass()
            return [*block[:i], located(last, statement)]
        if isinstance(statement, ast.If):
            if _always_exits(statement.body):
                statement.orelse, rest = statement.orelse + rest, []
            elif _always_exits(statement.orelse):
                statement.body, rest = statement.body + rest, []
            if not rest:
                statement.body = _flattened(statement.body, flag)
                statement.orelse = _flattened(statement.orelse, flag)
                return block[: i + 1]
    return block


def _always_exits(block: list[ast.stmt]) -> bool:
    last = block[-1] if block else None
    if isinstance(last, ast.If):
        return _always_exits(last.body) and _always_exits(last.orelse)
    return isinstance(last, _EXITS)
