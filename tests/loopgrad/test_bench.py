import dataclasses
import itertools
import json
import math
import signal
import sys
import time

import pytest
import torch

import checks
import loopgrad as lg
from loopgrad import cli, doctor
from loopgrad.bench import command, jobs, measure, memory, report
from loopgrad.bench.loops import CASES
from loopgrad.bench.stepper import Stepper, draw
from loopgrad.bench.workload import Workload, normal
from loopgrad.bench.workloads import OPS, WORKLOADS


@pytest.fixture(autouse=True)
def _short_rounds(monkeypatch):
    monkeypatch.setattr(measure, "_ROUNDS", 2)
    monkeypatch.setattr(measure, "_SECONDS_PER_TURN", 0)
    monkeypatch.setattr(measure, "_FEWEST_STEPS", 1)


def against_square(ours, **options):
    return Workload(
        "square", normal((5,)), lambda device: (ours, {"square": torch.square}), **options
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *(workload.name for workload in OPS),
        *("layer_expand", "layer_local_conv", "layer_tiling", "loop_glimpses", "loop_viterbi"),
    ],
)
def test_the_forms_of_a_workload_agree(name):
    whole = WORKLOADS[name].inputs()
    cut = [x[:2] if i < WORKLOADS[name].batched else x for i, x in enumerate(whole)]
    workload = dataclasses.replace(WORKLOADS[name], inputs=lambda: cut)
    assert len(measure.prepare(workload, checks.DEVICE, compile_s=0).steps) > 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shapes"),
    [("net_raft_256x320", [(1, 3, 128, 128)] * 2), ("net_deformable_detr", [(2, 3, 32, 64)])],
)
def test_a_network_is_the_same_with_either_form(name, shapes):
    row = measure.measure(
        dataclasses.replace(WORKLOADS[name], inputs=normal(*shapes)), checks.DEVICE, 0
    )
    assert [len(form.rounds_s) for form in row.forms.values()] == [2, 2]


@pytest.mark.parametrize(
    ("ours", "what"),
    [(lambda x: x * x + 1, "output"), (lambda x: x * x.detach(), "gradient of input 0")],
)
def test_a_wrong_form_is_not_timed(ours, what):
    with pytest.raises(measure.Disagreement, match=what):
        measure.measure(against_square(ours), checks.DEVICE, compile_s=0)


@pytest.mark.parametrize("name", CASES)
def test_every_eager_loop_has_a_backward(name):
    loop, inputs = CASES[name]
    workload = dataclasses.replace(WORKLOADS[f"loop_{name}"], inputs=lambda: inputs(1))
    first, *batches = draw(workload, checks.DEVICE)
    assert any(what.startswith("gradient") for what in Stepper(loop, batches).run(first))


@pytest.mark.slow
def test_a_lossy_row_has_stored_bytes_and_cosines(capsys):
    workload = WORKLOADS["saved_int8"]
    pixels, labels = workload.inputs()
    small = dataclasses.replace(workload, inputs=lambda: [pixels[:4, :, :64, :64], labels[:4]])
    row = measure.measure(small, checks.DEVICE, compile_s=0)
    ours, plain, checkpoint = row.forms.values()
    assert max(ours.stored_bytes, checkpoint.stored_bytes) < plain.stored_bytes / 3
    assert 0.999 < ours.gradient_cosine < checkpoint.gradient_cosine == pytest.approx(1)
    report.show(report.collect([row], checks.DEVICE))
    assert f"{ours.gradient_cosine:.5f}" in capsys.readouterr().out


@pytest.mark.slow
def test_a_workload_that_fails_loses_no_other(monkeypatch, tmp_path, capsys):
    def measure_or_fail(name, device, cache, compile_s, scale):
        if name == "kde":
            raise MemoryError("the card is full")
        return measure.measure(against_square(torch.square), device, 0)

    monkeypatch.setattr(command, "measure_in_new_process", measure_or_fail)
    assert cli.main(["bench", "tiling", "kde", "--json", str(tmp_path / "rows.json")]) == 1
    assert len(json.loads((tmp_path / "rows.json").read_text())["workloads"]) == 1
    assert "kde was not timed. MemoryError: the card is full" in capsys.readouterr().err


@pytest.mark.slow
def test_torch_forms_also_run_compiled():
    row = measure.measure(against_square(lambda x: x * x), checks.DEVICE, compile_s=math.inf)
    assert list(row.forms) == ["loopgrad", "square", "square, compiled"]


@pytest.mark.slow
def test_a_compile_that_takes_too_long_is_left_out(monkeypatch, capsys, request):
    def never_ready(x):
        for _ in range(3000):
            time.sleep(0.01)
        pytest.fail("the time limit did not stop it")

    before = signal.signal(signal.SIGINT, signal.SIG_IGN)  # as in a background job
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    monkeypatch.setattr(torch, "compile", lambda form: never_ready)
    row = measure.measure(against_square(lambda x: x * x), checks.DEVICE, compile_s=0.1)
    assert list(row.forms) == ["loopgrad", "square"]
    assert "not ready in 0.1 s" in capsys.readouterr().err


@pytest.mark.slow
def test_a_loop_never_gets_the_same_data_twice_running():
    seen = []

    def square(x):
        seen.append(x.tolist())
        return x * x

    measure.measure(against_square(square, is_loop=True), checks.DEVICE, compile_s=0)
    assert seen.count(seen[0]) == 1
    assert all(a != b for a, b in itertools.pairwise(seen))


def test_the_ratio_is_to_the_fastest_form():
    rounds = {"loopgrad": [1, 2, 4], "slow": [9, 9, 9], "quick [x]": [4, 6, 8]}
    row = measure.Row("w", [(1,)], {n: measure.Timing(0, r, None) for n, r in rounds.items()})
    (result,) = report.collect([row], torch.device("cpu"))["workloads"]
    assert (result["fastest_peer"], result["ratio"], result["ratio_range"]) == (
        "quick [x]",
        3,
        [2, 4],
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_sees_a_temporary():
    peak = memory.peak_bytes(lambda: torch.ones(25_000_000).sum(), torch.device("cpu"), False)
    assert peak == pytest.approx(100e6, rel=0.1)


@pytest.mark.slow
def test_the_command_prints_and_saves(tmp_path, capsys):
    file, chart = tmp_path / "results.json", tmp_path / "ratios.svg"
    options = ["--device", str(checks.DEVICE), "--json", str(file), "--plot", str(chart)]
    assert cli.main(["bench", "kde", "--eager-only", "--scale", "2", *options]) == 0
    saved = json.loads(file.read_text())
    assert saved.keys() == {"format_version", "device", "hardware", "versions", "workloads"}
    (row,) = saved["workloads"]
    assert row["forms"]["loopgrad"].keys() == {
        "first_call_s",
        "rounds_s",
        "peak_bytes",
        "stored_bytes",
        "gradient_cosine",
    }
    assert row["shapes"] == [[100_000], [256]]
    assert min(row["floor_s"], row["warm_first_call_s"]) > 0
    assert ">kde<" in chart.read_text()
    printed = capsys.readouterr().out
    assert f"{row['ratio']:.2f}x" in printed
    assert saved["hardware"] in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tilling"], "no workload 'tilling'; choose from job_state_space"),
        (["--compile-loops", "nan"], "'nan' is no time limit"),
        (["--device", "cuda:99"], "no device 'cuda:99'"),
        (["--plot", "ratios.txt"], "cannot draw into 'ratios.txt'"),
        (["--plot", "a.png", "--json", "a.png"], "would overwrite"),
        (["--compare", "no_such.json"], "cannot compare with 'no_such.json'"),
        (["--scale", "0"], "'0' is no scale"),
        (["overhead", "--scale", "2"], "overhead has one size only"),
        (["--json", "no/such/folder.json"], "cannot write 'no/such/folder.json'"),
    ],
)
def test_bad_arguments_stop_the_command_before_it_runs(arguments, message, capsys):
    with pytest.raises(SystemExit):
        cli.main(["bench", *arguments])
    assert message in capsys.readouterr().err


def test_doctor_on_a_sound_installation(capsys):
    assert cli.main(["doctor"]) == 0
    assert "make the round trip, and loops compile" in capsys.readouterr().out


def test_doctor_fails_where_a_loop_does_not_compile(monkeypatch, capsys, faults):
    def broken(*_):
        raise TypeError("JAX has changed")

    monkeypatch.setattr("loopgrad.compiler.lowering.scans.staged._bind", broken)
    assert cli.main(["doctor"]) == 1
    assert "JAX has changed" in capsys.readouterr().out
    faults.clear()


def test_doctor_reports_a_failure_and_a_driver_without_a_card(monkeypatch, capsys):
    def fail(device):
        raise RuntimeError("JAX cannot use that device.\nInstall it.")

    monkeypatch.setattr(doctor, "_round_trip", fail)
    monkeypatch.setattr(doctor.shutil, "which", lambda name: name)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert cli.main(["doctor"]) == 1
    printed = capsys.readouterr().out
    assert "FAILED\n  JAX cannot use that device.\n  Install it." in printed
    assert "torch sees no card" in printed


@pytest.mark.parametrize(
    ("setting", "is_off"),
    [("false", True), ("False", True), ("0", True), ("FALSE", False), ("no", False), ("", False)],
)
def test_doctor_reads_the_preallocation_switch_as_jaxlib_does(monkeypatch, setting, is_off):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", setting)
    assert any("XLA_CLIENT_MEM_FRACTION" in note for note in doctor._notes()) != is_off


def test_the_doctor_loads_neither_the_benchmark_nor_matplotlib():
    script = "import sys, loopgrad.cli; print({'matplotlib', 'loopgrad.bench'} & {*sys.modules})"
    assert checks.run_python("-c", script).strip() == "set()"


@pytest.mark.slow
@pytest.mark.parametrize("name", jobs.JOBS)
def test_a_job_is_right_at_each_of_its_sizes(name, capsys):
    with lg.mode("auto"):
        row = jobs.measure(name, checks.DEVICE, seconds=1)
    row = dataclasses.replace(row, warm_first_call_s=1.0, rerun_ratio=2.0)
    report.show(report.collect([row], checks.DEVICE))
    assert name in capsys.readouterr().out and len(row.forms["loopgrad"].rounds_s) == 1
