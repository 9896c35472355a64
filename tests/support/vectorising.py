"""Helpers for the tests of the vectoriser."""

import torch

import checks
from loopgrad.compiler.invocation import Invocation


def integers(low, high, *shape):
    return torch.randint(low, high, shape, device=checks.DEVICE)


def double(*shape):
    return checks.randn(*shape, dtype=torch.float64)


def plan_for(op, *args):
    """The plan that the whole function has for these arguments."""
    return op.loops.whole().plan(Invocation(op.py_func, args, {}))[0]


def is_compiled(op):
    """Whether the function's latest call has been served by a plan."""
    variant = op.loops.whole().variants.latest
    return bool(variant.plans) and not variant.misses


def notes(op, *args):
    return " ".join(note for _, note in plan_for(op, *args).program.notes())


def assert_vectorised(loop, draw, calls=3, **options):
    """On new data each time, it gives the loop's values and gradients. The op is returned."""
    op = checks.strict(loop, **options)
    for _ in range(calls):
        args = draw()
        checks.assert_like_loop(loop, *args, op=op)
        assert is_compiled(op)
    return op
