"""Rewrite the test of an `if`, so that a hook sees each part that alone can decide it."""

import ast
from collections.abc import Callable

from loopgrad.compiler.elements.source.outline import HOOKS


def wrap_decisive(
    test: ast.expr, when: bool, wrap: Callable[[ast.expr, bool], ast.expr]
) -> ast.expr:
    """Wrap each part that makes the test `when`, if it has the truth that `wrap` is given."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return ast.UnaryOp(test.op, wrap_decisive(test.operand, not when, wrap))
    if isinstance(test, ast.Compare) and len(test.ops) > 1 and not when:
        test = _as_conjunction(test)
    if not isinstance(test, ast.BoolOp) or isinstance(test.op, ast.Or) != when:
        return wrap(test, when)
    return ast.BoolOp(test.op, [wrap_decisive(part, when, wrap) for part in test.values])


def short_circuit(test: ast.expr) -> bool:
    """The outcome that any one part of a test can bring about: True for an `or`."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return not short_circuit(test.operand)
    return isinstance(test, ast.BoolOp) and isinstance(test.op, ast.Or)


def _as_conjunction(chain: ast.Compare) -> ast.BoolOp:
    names = [f"{HOOKS}side{i}" for i in range(len(chain.ops))]
    lefts = [chain.left, *(ast.Name(name, ast.Load()) for name in names)]
    links: list[ast.expr] = [
        ast.Compare(left, [op], [ast.NamedExpr(ast.Name(name, ast.Store()), right)])
        for left, op, name, right in zip(lefts, chain.ops, names, chain.comparators, strict=False)
    ]
    return ast.BoolOp(ast.And(), links)
