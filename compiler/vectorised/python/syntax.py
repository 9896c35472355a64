"""Syntax that is put into simpler terms before it is run."""

import ast
import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

# No program can name these.
RESULT, SOURCE = "the comprehension's result", "the comprehension's source"


@functools.lru_cache(512)
def as_loop(node: ast.ListComp | ast.GeneratorExp, is_sum: bool) -> ast.stmt:
    """A loop over `SOURCE` that appends to `RESULT`, or adds to it."""
    result = ast.Name(RESULT, ast.Load())
    statement: ast.stmt
    if is_sum:
        statement = ast.Assign(
            [ast.Name(RESULT, ast.Store())], ast.BinOp(result, ast.Add(), node.elt)
        )
    else:
        statement = ast.Expr(ast.Call(ast.Attribute(result, "append", ast.Load()), [node.elt], []))
    for clause in reversed(node.generators):
        for test in reversed(clause.ifs):
            statement = ast.If(test, [ast.copy_location(statement, node)], [])
        source = ast.Name(SOURCE, ast.Load()) if clause is node.generators[0] else clause.iter
        statement = ast.For(clause.target, source, [ast.copy_location(statement, node)], [])
    return ast.copy_location(statement, node)


def signature(
    node: ast.arguments, defaults: Sequence[Any], keywords: Mapping[str, Any]
) -> inspect.Signature:
    kinds = inspect.Parameter
    positional = [x.arg for x in (*node.posonlyargs, *node.args)]
    given = {**dict(zip(positional[::-1], defaults[::-1], strict=False)), **keywords}
    groups: list[tuple[Any, Sequence[ast.arg | None]]] = [
        (kinds.POSITIONAL_ONLY, node.posonlyargs),
        (kinds.POSITIONAL_OR_KEYWORD, node.args),
        (kinds.VAR_POSITIONAL, [node.vararg]),
        (kinds.KEYWORD_ONLY, node.kwonlyargs),
        (kinds.VAR_KEYWORD, [node.kwarg]),
    ]
    return inspect.Signature([
        kinds(x.arg, kind, default=given.get(x.arg, kinds.empty))
        for kind, group in groups for x in group if x is not None
    ])  # fmt: skip
