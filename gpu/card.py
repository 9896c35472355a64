"""Test and time loopgrad on this machine's GPU, within eight minutes and with no network.

With no GPU, the same runs on the CPU. It writes one report.
"""

import argparse
import contextlib
import dataclasses
import importlib.util
import io
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

from gpu.rows import LATE, SLOW, Choice, measure_rows
from loopgrad import machine
from loopgrad.bench import report
from loopgrad.bench.jobs import JOBS
from loopgrad.bench.measure import Row
from loopgrad.bench.workloads import WORKLOADS

_SECONDS, _TEST_SECONDS = 420, 180  # which leaves a minute to install and to start

_JOBS = "job_state_space", "job_crf"
_LOOPS = (
    *("model_state_space", "model_spiking", "model_normed_lstm", "model_crf"),
    *("model_lambda_returns", "loop_ragged_rnn", "loop_message_passing"),
)
_OPS = "correlation", "local_conv_k5", "deform_conv2d", "splat", "table_conv", "grid_sample_rgb"
# The ops' rows are sized for a CPU. A GPU with this much memory holds all of them at this scale.
_LARGE_GPU_BYTES, _LARGE_SCALE = 64 << 30, 4
_TESTS = "tests/gpu", "tests/compiler/lowering/scans/test_loops.py"


def main() -> int:
    parser = argparse.ArgumentParser(prog="make card ARGS=", description=__doc__)
    parser.add_argument(
        "rows",
        nargs="*",
        type=_choice,
        metavar="ROW[:SCALE]",
        help="time just these, with no tests",
    )
    parser.add_argument("--report", type=Path, default=Path("build/card.md"), metavar="FILE")
    options, end = parser.parse_args(), time.time() + _SECONDS
    options.report.parent.mkdir(parents=True, exist_ok=True)
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    with options.report.open("w", encoding="utf-8") as file, tempfile.TemporaryDirectory() as cache:

        def write(text: str) -> None:
            for stream in (sys.stdout, file):
                print(text, end="\n\n", file=stream, flush=True)

        os.environ.update(LOOPGRAD_MODE="compiled", LOOPGRAD_CACHE_DIR=cache)
        write(f"# loopgrad on {machine.describe(device)}")
        if device.type == "cpu":
            write("**Torch sees no GPU here, so all of this ran on the CPU.**")
        write(", ".join(f"{name} {version}" for name, version in machine.versions().items()))
        have_passed = True
        if not options.rows:
            have_passed, output = _tests(device)
            write(f"## Tests: {'passed' if have_passed else 'FAILED'}\n\n```\n{output}\n```")
        choices = [*dict.fromkeys(options.rows)] or _headlines(device)
        have_agreed, tables = _benchmark(choices, device, end)
        write(f"## Benchmark\n{tables}")
    print(f"The report is in {options.report}.")
    return 0 if have_passed and have_agreed else 1


def _headlines(device: torch.device) -> list[Choice]:
    is_large = device.type == "cuda" and torch.cuda.mem_get_info(device)[1] >= _LARGE_GPU_BYTES
    ops = [(name, _LARGE_SCALE if is_large else 1) for name in _OPS]
    return [("overhead", 1), *((name, 1) for name in (*_JOBS, *_LOOPS)), *ops]


def _choice(text: str) -> Choice:
    name, _, scale = text.partition(":")
    if name not in WORKLOADS | JOBS:
        raise argparse.ArgumentTypeError(
            f"there is no row {name!r}; choose from {', '.join(WORKLOADS | JOBS)}"
        )
    if scale and not (
        scale.isdecimal() and int(scale) and name in WORKLOADS and WORKLOADS[name].batched
    ):
        raise argparse.ArgumentTypeError(
            f"cannot scale {name} by {scale!r}; give an op's row a whole number, or leave it out"
        )
    return name, int(scale or 1)


def _tests(device: torch.device) -> tuple[bool, str]:
    command = [sys.executable, "-m", "pytest", *_TESTS, "-q", "-rfEs", "--tb=short"]
    command += ["--device", device.type, "-p", "no:cacheprovider", "-p", "no:benchmark"]
    if importlib.util.find_spec("xdist"):
        command += ["--numprocesses", "logical", "--maxprocesses", "12"]
    with psutil.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as tests:
        try:
            output = tests.communicate(timeout=_TEST_SECONDS)[0]
        except subprocess.TimeoutExpired:
            for process in [*tests.children(recursive=True), tests]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            output = f"{tests.communicate()[0]}\nStopped after {_TEST_SECONDS} s."
    return tests.returncode == 0, output.strip()


def _benchmark(choices: list[Choice], device: torch.device, end: float) -> tuple[bool, str]:
    """Whether no row raised, and the tables. A row that there was no time for is only named."""
    rows, missing = [], {}
    for (name, scale), row in measure_rows(choices, device, end):
        name += f":{scale}" * (scale > 1)
        if isinstance(row, Row):
            rows.append(dataclasses.replace(row, name=name))
        else:
            missing[name] = row
    with contextlib.redirect_stdout(io.StringIO()) as text:
        if rows:
            report.show(report.collect(rows, device))
        print("But for a job's, first calls were made side by side, which slows them.\n")
        for name, reason in missing.items():
            print(f"- {name} was not timed: {reason}")
    return bool(rows) and {*missing.values()} <= {LATE, SLOW}, text.getvalue()


if __name__ == "__main__":
    sys.exit(main())
