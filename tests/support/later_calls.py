"""Compare a random program with its eager form on values that the first call's check never saw."""

import torch
from hypothesis import assume, note

import checks
import loopgrad as lg


def with_one(value, x):
    return x.flatten().index_fill(0, torch.randint(x.numel(), (1,)).to(x.device), value).view_as(x)


# What each call does to ordinary values. The last is ordinary again.
CHANGES = {
    "ordinary": lambda x: x,
    "zeros and ties": torch.round,
    "a NaN": lambda x: with_one(torch.nan, x) if x.dim() > 1 else x,
    "nothing is positive": lambda x: -x.abs(),
    "ordinary again": lambda x: x,
}


def later_values(*shapes):
    for name, change in CHANGES.items():
        note(name)
        yield [change(x.detach()).requires_grad_() for x in checks.doubles(*shapes)]


def outcome(fn, args, seed, log=()):
    """What a step gives, raises and logs. Saved tensors are copies, so any write has a gradient."""
    leaves, before = [x for x in args if x.requires_grad], len(log)
    seen = {"raised": None, "results": None, "gradients": [None] * len(leaves)}
    try:
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
            seen["results"] = fn(*[x if x.requires_grad else x.clone() for x in args])
    except lg.CompileError:
        raise
    except (ArithmeticError, IndexError, ValueError, RuntimeError) as error:
        assume("leaf Variable" not in str(error))  # Eager torch can mistake a view for a leaf.
        seen["raised"] = type(error)
    source = torch.Generator().manual_seed(seed)
    floats = [y for y in seen["results"] or () if torch.is_tensor(y) and y.is_floating_point()]
    terms = [(y * torch.randn(y.shape, generator=source).to(y)).sum() for y in floats]
    if terms := [term for term in terms if term.requires_grad]:
        seen["gradients"] = torch.autograd.grad(terms, leaves, allow_unused=True)
    return seen | {"logged": len(log) - before}


def assert_same_step(op, program, args, log=(), tol=1e-9):
    """Where eager backward gives NaN, ours may be finite. A NaN result may spread further."""
    seed = int(torch.randint(1000, ()))
    want, got = (outcome(fn, args, seed, log) for fn in (program, op))
    assert (got["raised"], got["logged"]) == (want["raised"], want["logged"])
    torch.testing.assert_close(got["results"], want["results"], rtol=tol, atol=tol, equal_nan=True)
    if any(torch.as_tensor(y).isnan().any() for y in want["results"] or ()):
        return
    for ours, theirs in zip(got["gradients"], want["gradients"], strict=True):
        if ours is None or theirs is None:
            assert not any(g is not None and g.nan_to_num().any() for g in (ours, theirs))
        else:
            is_finite = theirs.isfinite()
            torch.testing.assert_close(ours[is_finite], theirs[is_finite], rtol=tol, atol=tol)
