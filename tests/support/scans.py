"""Compare a scan's kernel with `lax.scan`, on a CPU and on an emulated GPU."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import emulated_gpu
from loopgrad.compiler.lowering.scans import rewrite
from loopgrad.ops.fused import cpu, cuda, scan, tiling
from loopgrad.ops.tracing import equations


def _forced_cpu(processor, program):
    """As if threads cost nothing, so that even a small scan is cut into tiles."""
    with mock.patch.object(tiling, "_WAKING", 0):
        best, _ = tiling.best_tiling(program.body, program.lanes, program.steps, processor)
    return cpu.Kernel(program, processor, best, 0)


# Each is the way to a kernel from a program, whatever the forecasts say.
TARGETS = {
    "cpu": cpu.kernel_for,
    "narrow cpu": functools.partial(_forced_cpu, tiling.Processor(16, 16, 3)),
    "gpu threads": lambda program: cuda.Kernel(program, 0),
    "gpu blocks": lambda program: cuda.Kernel(program, 32),
}


def with_kernels(fn, target, *args):
    """`fn(*args)`, each of whose scans must become a kernel. Gives the programs too."""
    programs, traced = [], jax.make_jaxpr(fn)(*args)

    def fuse(loop, _platform):
        try:
            fused = scan._fuse(loop, TARGETS[target])
        except rewrite.Declined as declined:
            raise AssertionError(f"there is no kernel, since {declined}") from None
        programs.append(fused.kernel.program)
        return fused

    how = functools.partial(rewrite.bind, rewrite.Destination("cpu", True))
    with (
        mock.patch.object(rewrite, "fuse", fuse),
        mock.patch.object(cpu, "_MOST_CALLS", np.inf),
        mock.patch.object(cuda, "launch", emulated_gpu.launch),
    ):
        return jax.jit(lambda *xs: equations.call(traced, xs, how))(*args), programs


def assert_same(fn, target, *args, rtol=1e-4, atol=1e-5):
    """Gives the kernels' programs."""
    got, programs = with_kernels(fn, target, *args)
    assert_close(got, jax.jit(fn)(*args), rtol, atol)
    return programs


def assert_close(got, want, rtol, atol):
    for ours, theirs in zip(got, jax.tree.leaves(want), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if jnp.issubdtype(ours.dtype, jnp.inexact):
            ours, theirs = (np.asarray(x).astype(np.complex128) for x in (ours, theirs))
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
            np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=atol * scale)
        else:
            np.testing.assert_array_equal(ours, theirs)


def scanned(step, reverse=False):
    """A function of the first carry and some stacks, which gives the last carry and all of them."""

    def run(first, *rows):
        return lax.scan(lambda h, xs: (step(h, *xs),) * 2, first, rows, reverse=reverse)

    return run


def with_gradients(fn):
    def run(*args):
        results, pull_back = jax.vjp(fn, *args)
        return results, pull_back(jax.tree.map(jnp.cos, results))

    return run


def noise(*shapes, seed=0):
    random = np.random.default_rng(seed)
    return [random.uniform(-1, 1, shape).astype(np.float32) for shape in shapes]
