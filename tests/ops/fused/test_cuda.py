"""The GPU's kernels, as PTX and on the emulator. `make gpu-audit` also assembles them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import emulated_gpu
from loopgrad.ops.fused import cuda, scan, toolchain
from scans import assert_same, noise, scanned, with_gradients, with_kernels

pytestmark = pytest.mark.kernel


FLIPPING = scanned(lambda h, x: h[:, ::-1] * x + x)


def module_of(fn, *args):
    (program,) = with_kernels(fn, "gpu blocks", *args)[1]
    return str(cuda.Kernel(program, 32).module()[0])


def emulate(module, first, rows, steps=3):
    types = [jax.ShapeDtypeStruct(shape, np.float32) for shape in (first.shape, rows.shape, (1,))]
    return emulated_gpu.run(module, len(first), 32, types, np.int32(steps), first, rows)


def test_the_emulator_finds_each_missing_barrier_and_a_stray_access():
    first, rows = noise((2, 70), (3, 2, 70))
    module = module_of(FLIPPING, first, rows)
    np.testing.assert_allclose(emulate(module, first, rows)[1], FLIPPING(first, rows)[1], atol=1e-6)
    barriers = [*re.finditer(r"  call void @\"llvm.nvvm.barrier0\"\(\)\n", module)]
    for barrier in barriers[:3]:  # before the steps, within one, and after it
        with pytest.raises(RuntimeError, match="race"):
            emulate(module[: barrier.start()] + module[barrier.end() :], first, rows)
    with pytest.raises(RuntimeError, match="out of bounds"):
        emulate(module, first, rows, 4)


def test_the_ptx_is_for_old_drivers_and_merges_no_product_into_a_sum():
    ptx = toolchain.for_cuda(module_of(FLIPPING, *noise((2, 70), (3, 2, 70)))).decode()
    assert ".version 7.0" in ptx and f".entry {cuda.ENTRY}" in ptx
    assert "mul.rn.f32" in ptx and "add.rn.f32" in ptx and "fma." not in ptx and ".ftz" not in ptx
    assert "ld.shared" in ptx and "ld.global" in ptx


@pytest.mark.parametrize("target", ["gpu threads", "gpu blocks"])
def test_a_lane_that_is_too_large_for_the_chip_lies_in_scratch_memory(target):
    def step(h, i, x):
        return h.at[:, i].set(jnp.sin(h[:, i - 5]) + x)

    def run(first, xs):
        return scanned(step)(first, jnp.arange(len(xs)) * 5, xs)[0]

    programs = assert_same(with_gradients(run), target, *noise((3, 13000), (4, 3)))
    assert all(cuda.Kernel(program, 32).module()[1] >= 3 * 13000 * 4 for program in programs)


def test_the_trial_passes_only_a_gpu_that_gives_the_right_sums(monkeypatch):
    def idle(module, blocks, threads, operands, results):
        return [jnp.zeros(x.shape, x.dtype) for x in results]

    device = jax.devices("cpu")[0]
    assert not scan.passes_trial(device)  # XLA has no such call for a CPU.
    for launch, verdict in ((idle, False), (emulated_gpu.launch, True)):
        monkeypatch.setattr(cuda, "launch", launch)
        assert scan.passes_trial(device) == verdict
