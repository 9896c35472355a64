"""Helpers for the tests of the recorder."""

import copy
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from loopgrad.compiler.budget import Budget
from loopgrad.compiler.guards.reach import Reach
from loopgrad.compiler.invocation import Invocation
from loopgrad.compiler.recorded.plan import plan_by_recording
from loopgrad.compiler.recorded.record.runs import record


def recording_of(fn, *args):
    return record(Invocation(fn, args, {}), Reach(), Budget())


def plan_of(fn, *args):
    """Even of a function in which nothing folds."""
    with mock.patch("loopgrad.compiler.recorded.plan._has_loops", return_value=True):
        return plan_by_recording(Invocation(fn, args, {}), Reach(), Budget(), for_speed=False)[0]


def names(graph):
    return [call.op.name for call in graph.calls]


def outcome(fn, args, seed=0, module=None):
    """All that a caller sees of a step. Saved tensors are copies, so any write has a gradient."""
    leaves = [x for x in tree_leaves(args) if getattr(x, "requires_grad", False)]
    leaves += [*module.parameters()] if module else []
    args = [x if getattr(x, "requires_grad", False) else copy.deepcopy(x) for x in args]
    torch.manual_seed(seed)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        results = [y for y in tree_leaves(fn(*args)) if y is not None]
    tensors = [y for y in (*results, *tree_leaves(args)) if torch.is_tensor(y)]
    seen = {"results": results, "tensors": tensors, "next draw": torch.rand(())}
    seen["strides"] = [
        [s for n, s in zip(y.shape, y.stride(), strict=True) if n > 1] for y in tensors
    ]
    seen["need gradients"] = [y.requires_grad for y in tensors]
    if leaves and (live := [y for y in tensors if y.requires_grad]):
        weights = [torch.randn(y.shape, dtype=y.dtype).to(y.device) for y in live]
        seen["gradients"] = torch.autograd.grad(live, leaves, weights, materialize_grads=True)
    return seen | {"buffers": [x.clone() for x in module.buffers()] if module else []}


def assert_alike(got, want, tol=1e-9):
    torch.testing.assert_close(got, want, rtol=tol, atol=tol, equal_nan=True)
