"""The audit's own sums. `make gpu-audit` has the environment that compiles."""

import math

import pytest

from gpu import audit
from gpu.targets import Cost, launches, ptx_in
from loopgrad.bench.workloads import WORKLOADS

MODULE = """HloModule step

%fused (x: f32[4]) -> f32[4] {
  %x = f32[4]{0} parameter(0)
  ROOT %sine = f32[4]{0} sine(%x)
}

%body (state: (f32[4])) -> (f32[4]) {
  %state = (f32[4]{0}) parameter(0)
  %h = f32[4]{0} get-tuple-element(%state), index=0
  %a = f32[4]{0} fusion(%h), kind=kLoop, calls=%fused
  %b = f32[4]{0} copy(%a)
  ROOT %next = (f32[4]{0}) tuple(%b)
}

ENTRY %main (first: (f32[4])) -> (f32[4]) {
  %first = (f32[4]{0}) parameter(0)
  %once = (f32[4]{0}) call(%first), to_apply=%body
  ROOT %last = (f32[4]{0}) while(%once), condition=%test, body=%body, backend_config=TRIPS
}
"""


def test_a_loops_launches_count_once_for_each_trip():
    assert launches(MODULE.replace("TRIPS", '{"known_trip_count":{"n":"10"}}')) == 2 + 10 * 2
    assert launches(MODULE.replace("TRIPS", "{}")) == math.inf


def test_the_ptx_is_read_back_from_a_module():
    call = r'@ptx() {{kernel_data = ".version 7.0\0A\09ret; // \22a\22", name = "k"}}'
    assert ptx_in(2 * call) == ['.version 7.0\n\tret; // "a"']


def test_every_row_has_a_budget():
    budgets = audit._BUDGETS
    assert budgets["rows"].keys() == WORKLOADS.keys()
    assert {*budgets["also_for_a100"], *budgets["float32_only"]} <= WORKLOADS.keys()


@pytest.mark.parametrize(
    ("costs", "failures"),
    [([Cost(2, 0, 9)], 0), ([Cost(3, 0, 0)], 1), ([Cost(2, 1.5, 0)], 1), ("It did not compile", 1)],
)
def test_a_row_fails_if_it_passes_its_budget(costs, failures, capsys):
    assert audit._report(audit.Job("tiling", "float32", ("H100",)), costs) == failures
    assert "tiling" in capsys.readouterr().out
