"""Helpers for the tests of the vectoriser."""

import torch

import checks
from loopgrad.compiler.vectorised.plan import Plan


def integers(low, high, *shape):
    return torch.randint(low, high, shape, device=checks.DEVICE)


def double(*shape):
    return checks.randn(*shape, dtype=torch.float64)


def is_vectorised(op, *args):
    """Whether this call has a vectorised plan, and no call so far has gone past it."""
    return isinstance(op.plan(args, {})[0], Plan) and "_unvectorised" not in vars(op._chooser)


def notes(op, *args):
    return " ".join(note for _, note in op.plan(args, {})[0].emitted.notes)


def assert_vectorised(loop, draw, calls=3, **options):
    """On new data each time, it gives the loop's values and gradients. The op is returned."""
    op = checks.strict(loop, **options)
    for _ in range(calls):
        args = draw()
        checks.assert_like_loop(loop, *args, op=op)
        assert is_vectorised(op, *args), op.plan(args, {})[0].not_vectorised
    return op
