import time

import pytest
import torch

from loopgrad.interop.runtime import openmp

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
