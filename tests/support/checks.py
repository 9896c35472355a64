"""Helpers that compare an op with a reference."""

import functools
import importlib
import linecache
import os
import subprocess
import sys
import textwrap

import pytest
import torch
from torch.utils._pytree import tree_leaves

import loopgrad as lg

DEVICE = torch.device("cpu")  # set by --device
STAND_IN = sys.modules.get("mock_card")  # loaded by `-p mock_card`

MOVABLE = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.bfloat16, torch.complex64]


strict = functools.partial(lg.compile, strict=True)  # No test may pass by falling back.


def is_on_a_gpu():
    """A real one."""
    return DEVICE.type == "cuda" and STAND_IN is None


def import_or_skip(name):
    """For a peer that lags behind the newest Python or JAX. On older ones it has to import."""
    if sys.version_info >= (3, 15):
        return pytest.importorskip(name, exc_type=ImportError)
    return importlib.import_module(name)


def exact(*shape, dtype):
    """Values of any dtype, over the whole range of an integer one."""
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, dtype=dtype, device=DEVICE)
    if dtype == torch.bool:
        return torch.rand(shape, device=DEVICE) < 0.5
    limits = torch.iinfo(dtype)
    return torch.randint(limits.min, limits.max, shape, dtype=dtype, device=DEVICE)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=True)


def doubles(*shapes):
    return [randn(*shape, dtype=torch.float64) for shape in shapes]


def assert_same(op, reference, *args, tol=None):
    """The values agree, and so do the gradients for a random cotangent."""
    got, want = op(*args), reference(*args)
    tol = (1e-10 if want.dtype == torch.float64 else 1e-4) if tol is None else tol
    torch.testing.assert_close(got, want, rtol=tol, atol=tol)
    leaves = [x for x in args if isinstance(x, torch.Tensor) and x.requires_grad]
    cotangent = torch.randn_like(want)
    torch.testing.assert_close(
        torch.autograd.grad(got, leaves, cotangent),
        torch.autograd.grad(want, leaves, cotangent, materialize_grads=True)
        if want.requires_grad
        else [torch.zeros_like(x) for x in leaves],
        rtol=tol,
        atol=tol,
    )


def run_python(*args, **env):
    """Run Python in a new process that must end cleanly, and return what it printed."""
    command = [sys.executable, *(textwrap.dedent(str(arg)) for arg in args)]
    path = os.pathsep.join(filter(None, (os.path.dirname(__file__), os.getenv("PYTHONPATH"))))
    env = os.environ | {"PYTHONPATH": path} | env
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_source(source, namespace):
    """Run code as a notebook does: in a namespace, with its text in `linecache`."""
    name = f"<cell {len(linecache.cache)} {hash(source)}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), namespace)
    return namespace


def assert_like_loop(loop, *args, op=None, tol=None):
    """Compiled, a function gives the same results and gradients.

    The loop saves copies for backward, so it has a gradient even if it then writes in place.
    """
    got = (op or strict(loop))(*args)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        want = loop(*args)
    leaves = [x for x in tree_leaves(args) if getattr(x, "requires_grad", False)]
    tol = tol or (1e-9 if all(x.dtype == torch.float64 for x in leaves) else 2e-4)
    torch.testing.assert_close(got, want, rtol=tol, atol=tol)
    pairs = zip(tree_leaves(got), tree_leaves(want), strict=True)
    pairs = [(a, b) for a, b in pairs if torch.is_tensor(b) and b.is_floating_point()]
    weights, start = [torch.randn_like(b) for _, b in pairs], sum(0 * x.sum() for x in leaves)
    ours, theirs = (
        torch.autograd.grad(sum(map(_dot, side, weights), start), leaves, retain_graph=True)
        for side in zip(*pairs, strict=True)
    )
    torch.testing.assert_close(ours, theirs, rtol=tol, atol=tol)


def _dot(x, weights):
    return (x * weights).sum()


def scripted(fn):
    """Torch has no TorchScript on Python 3.15."""
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no jit.script")
    return torch.jit.script(fn)
