import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import loopgrad as lg
from loopgrad.interop.runtime import openmp
from loopgrad.ops.fused.runtime import TEAM

pytestmark = pytest.mark.skipif(openmp._runtime() is None, reason="torch has no GNU OpenMP here")


@pytest.fixture(autouse=True)
def _three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def test_only_a_long_run_gets_a_region_and_torch_works_inside_it_and_after_an_error():
    omp, x = openmp._runtime(), torch.ones(1 << 20)

    @openmp.with_torchs_threads
    def run(fails):
        time.sleep(0.002)
        if fails:
            raise KeyboardInterrupt
        return omp.omp_get_num_threads(), (2 * x).sum().item()

    assert [run(False) for _ in range(3)] == [(1, 2 << 20), (3, 2 << 20), (3, 2 << 20)]
    with pytest.raises(KeyboardInterrupt):
        run(True)
    assert omp.omp_get_level() == 0 and torch.get_num_threads() == 3
    assert (3 * x).sum() == 3 << 20


def test_time_in_kernels_puts_no_thread_to_sleep(monkeypatch):
    omp, now = openmp._runtime(), [0]
    monkeypatch.setattr(openmp.time, "perf_counter_ns", lambda: now[0])

    @openmp.with_torchs_threads
    def run(in_kernels):
        now[0] += 10**9
        TEAM.nanoseconds += 10**9 * in_kernels
        return omp.omp_get_num_threads(), TEAM.parallel is not None

    got = [*map(run, (True, False, True, True))]
    assert got == [(1, True), (1, True), (3, False), (1, True)]


@pytest.mark.kernel
@pytest.mark.usefixtures("cpu_forms")
@pytest.mark.parametrize("threads", [1, 2, 7])
def test_a_team_of_any_size_runs_a_kernel_whole(threads, monkeypatch):
    monkeypatch.setattr(openmp, "_FEWEST_SECONDS", 1e9)
    images, before = torch.randn(12, 2, 40, 33, 33), TEAM.nanoseconds

    def unfold(x):
        torch.set_num_threads(threads)
        return lg.unfold(x, 3)

    with ThreadPoolExecutor(3) as pool:
        got = [unfold(images[0]), *pool.map(unfold, images[1:])]
    assert TEAM.nanoseconds > before
    assert all(y.equal(torch.nn.functional.unfold(x, 3)) for x, y in zip(images, got, strict=True))
