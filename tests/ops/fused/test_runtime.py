"""How kernels are called, shared among threads, kept, and freed."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np
import pytest
from jax import lax

from checks import run_python
from loopgrad.ops.fused import handler, runtime, toolchain
from loopgrad.ops.fused.scan import fuse
from scans import TARGETS, assert_same, noise, scanned

pytestmark = pytest.mark.kernel


RECUR = scanned(lambda h, x: jnp.tanh(h + x - h.mean(-1, keepdims=True)))


def fused(*args):
    return fuse(lambda: RECUR(*args), "cpu")()


@pytest.mark.parametrize("reverse", [False, True])
def test_the_number_of_steps_is_an_argument_that_cannot_pass_the_rows(reverse):
    run, (first, rows) = scanned(lambda h, x: h / 2 + x, reverse), noise((5,), (9, 5))
    kernel = jax.jit(lambda steps: fuse(lambda: run(first, rows), "cpu")(steps))
    for steps, count in ((0, 0), (4, 4), (9, 9), (1000, 9), (-3, 0)):
        (last, stack), want = kernel(steps), run(first, rows[:count])
        np.testing.assert_allclose(last, want[0], atol=1e-6)
        np.testing.assert_allclose(stack, np.pad(want[1], ((0, 9 - count), (0, 0))), atol=1e-6)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32", "int64"])
def test_no_index_leaves_its_buffer(target, dtype):
    def step(h, i):
        h = h.at[:, i].add(h.at[:, i].get(mode="clip"), mode="drop")
        h = lax.dynamic_update_slice_in_dim(h, lax.dynamic_slice_in_dim(h, i[0], 2, 1) / 2, i[1], 1)
        return h, h.at[:, i].get(mode="fill", fill_value=9)

    about = np.iinfo(dtype)
    indices = np.array([[about.min, about.max, 3], [7, 6, 6], [about.max, 0, about.min + 1]], dtype)
    with jax.enable_x64(True):
        assert_same(lambda h, xs: lax.scan(step, h, xs), target, *noise((3, 7)), indices)


def test_any_number_of_threads_gives_the_same_bits():
    args, kernel, before = noise((37, 300), (200, 37, 300)), jax.jit(fused), runtime.threads()
    try:
        runtime.limit_threads(64)
        want = np.asarray(kernel(*args)[1])
        runtime.limit_threads(1)
        np.testing.assert_array_equal(kernel(*args)[1], want)
    finally:
        runtime.limit_threads(before)
    np.testing.assert_allclose(want, RECUR(*args)[1], atol=1e-4)


def test_calls_from_several_threads_at_once():
    kernel, cases = jax.jit(fused), [noise((16, 300), (300, 16, 300), seed=k) for k in range(4)]
    want = [np.asarray(kernel(*args)[0]) for args in cases]
    with ThreadPoolExecutor(4) as pool:
        got = [*pool.map(lambda args: np.asarray(kernel(*args)[0]), cases * 10)]
    np.testing.assert_array_equal(got, want * 10)


def test_a_kernel_is_freed_with_its_program_and_not_before_it_has_run():
    args = noise((16, 301), (2000, 16, 301))
    want = RECUR(*args)[0].block_until_ready()
    gc.collect()
    before = runtime.linked_kernels()
    program = jax.jit(lambda *xs: fused(*xs)[0] @ jnp.eye(301)).lower(*args).compile()
    assert runtime.linked_kernels() == before + 1
    results = [program(*args) for _ in range(3)]
    del program
    gc.collect()
    runtime.linked_kernels()
    np.testing.assert_allclose(results, [want] * 3, atol=1e-3)
    jax.jit(jnp.sin)(results[-1]).block_until_ready()
    gc.collect()
    assert runtime.linked_kernels() <= before


def test_code_that_cannot_be_linked_is_an_error_and_no_crash():
    def run(x):
        return runtime.call(b"no object", 1, 0, [x], [jax.ShapeDtypeStruct(x.shape, x.dtype)])

    with pytest.raises(jax.errors.JaxRuntimeError, match="RuntimeError"):
        jax.jit(run)(np.ones(2, np.float32))


@pytest.mark.parametrize("architecture", sorted(handler.ARCHITECTURES))
def test_the_handler_compiles_for_each_architecture(architecture):
    toolchain.architecture()
    machine = llvm.Target.from_triple(f"{architecture}-unknown-linux-gnu").create_target_machine()
    assert machine.emit_object(llvm.parse_assembly(handler.source(architecture)))


SCRIPT = """
    import jax, torch, loopgrad as lg
    from loopgrad.ops.fused import runtime, toolchain
    events, built, build = [], [], toolchain._object
    toolchain._object = lambda *args: built.append(0) or build(*args)
    jax.monitoring.register_event_listener(lambda name, **_: events.append(name.split("/")[-1]))

    def recur(xs, w):
        h = xs[0]
        for x in xs:
            h = torch.tanh(h @ w + x).softmax(-1)
        return h

    args = [torch.rand(shape, requires_grad=True) for shape in [(50, 8, 16), (16, 16)]]
    got, want = lg.compile(recur)(*args), recur(*args)
    got, want = ([y, *torch.autograd.grad(y.square().sum(), args)] for y in (got, want))
    torch.testing.assert_close(got, want)
    assert runtime.linked_kernels() == 2
    print(len(built), events.count("cache_misses"))
"""


@pytest.mark.slow
def test_a_second_process_loads_its_kernels_and_a_damaged_one_is_replaced(tmp_path):
    def compiles(seed):
        env = {"JAX_ENABLE_COMPILATION_CACHE": "true", "LOOPGRAD_CACHE_DIR": str(tmp_path)}
        return [*map(int, run_python("-c", SCRIPT, PYTHONHASHSEED=seed, **env).split())]

    assert compiles("1")[0] == 3  # forward, backward and the handler
    assert compiles("2") == [0, 0]
    for entry in tmp_path.glob("loopgrad_llvm*-cache"):
        os.truncate(entry, 100)
    assert compiles("3") == [3, 0]
    assert compiles("4") == [0, 0]
