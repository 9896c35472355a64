import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax.numpy as jnp
import psutil
import pytest
import torch

import loopgrad as lg
from checks import assert_same, randn, run_python
from loopgrad.interop.kernels import kernel


def test_threads_with_different_dtypes():
    op = lg.from_jax(lambda x: jnp.tanh(x) * jnp.ones(()))

    def work(i):
        for _ in range(20):
            assert_same(
                op, torch.tanh, randn(1 + i % 3, dtype=(torch.float32, torch.float64)[i % 2])
            )

    with ThreadPoolExecutor(6) as pool:
        assert len(list(pool.map(work, range(6)))) == 6


@pytest.mark.slow
def test_memory_stays_flat():
    op, x = lg.from_jax(lambda x: x * x), randn(1 << 16)

    def resident_after(steps):
        for _ in range(steps):
            op(x + 1).sum().backward()
        return psutil.Process().memory_info().rss

    gc.disable()  # Nothing may wait for the cycle collector.
    try:
        warm = resident_after(200)
        assert resident_after(2000) - warm < 50 << 20  # a leaked tensor per step would be 500 MB
    finally:
        gc.enable()


@pytest.mark.slow
def test_the_number_of_kernels_is_bounded():
    op = lg.from_jax(lambda x: x)
    for size in range(4 * kernel.CACHE_SIZE):
        op(torch.empty(size, device="meta"))
    gc.collect()
    alive = [x for x in gc.get_objects() if type(x) is kernel.Kernel]
    assert sum(x.target.device.type == "meta" for x in alive) <= 2 * kernel.CACHE_SIZE


WORKERS = """
import sys, torch, jax.numpy as jnp, loopgrad as lg

def collate(items):
    return lg.depth_to_space(torch.stack(items), 2)

def load(context):
    data = [torch.ones(16, 300, 300)] * 2
    loader = torch.utils.data.DataLoader(
        data, num_workers=1, collate_fn=collate, timeout=120, multiprocessing_context=context
    )
    try:
        print(sum(len(batch) for batch in loader))
    except RuntimeError as error:
        print("refused" if "spawn" in str(error) else error)

if __name__ == "__main__":
    lg.TapTable.sphere(4, 4)
    load("fork")
    jnp.ones(2)
    load("fork")
    load("spawn")
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_workers_work_or_say_to_spawn(tmp_path):
    script = tmp_path / "workers.py"
    script.write_text(WORKERS)
    assert run_python(script).split() == ["2", "refused", "2"]


@pytest.mark.slow
def test_a_clean_exit_with_graphs_and_outputs_alive():
    script = """
        import torch, loopgrad as lg
        x = torch.ones(1500, 1500, requires_grad=True)
        op = lg.from_jax(lambda x: x @ x)
        kept = op(x)
        print(int(op(x + 0)[0, 0]))
    """
    assert run_python("-c", script) == "1500\n"


def test_a_jax_user_imports_no_torch_and_keeps_the_preallocation_setting():
    script = """
        import os, sys, jax.numpy as jnp, loopgrad as lg
        lg.table_conv(jnp.ones((1, 1, 2, 2)), lg.TapTable.sphere(2, 2), jnp.ones((1, 1, 3, 3)))
        lg.kde(jnp.ones(2), jnp.ones(2), 1.0)
        print("torch" in sys.modules, os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"])
    """
    assert run_python("-c", script, XLA_PYTHON_CLIENT_PREALLOCATE="true") == "False true\n"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_ddp_processes_match_one(tmp_path):
    script = Path(__file__).with_name("data_parallel.py")
    assert run_python(script, tmp_path / "store", GLOO_SOCKET_IFNAME="lo").count("same") == 2
