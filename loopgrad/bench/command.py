"""`loopgrad bench`: its arguments, and a run of the workloads that they name."""

import argparse
import contextlib
import math
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from loopgrad import machine
from loopgrad.bench import compare, jobs, plot, report
from loopgrad.bench.measure import Row, measure_in_new_process
from loopgrad.bench.workloads import OPS, WORKLOADS
from loopgrad.interop.runtime.devices import jax_device

_NAMES = [*jobs.JOBS, *WORKLOADS]


def main(argv: Sequence[str]) -> int:
    """Run the benchmark and return the exit status."""
    about = "Time forward plus backward beside plain torch."
    bench = argparse.ArgumentParser(prog="loopgrad bench", description=about)
    bench.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        type=_workloads,
        help=f"workloads, the start of their names, or ops (default: {', '.join(_NAMES)})",
    )
    bench.add_argument("--device", type=_device, default="cpu", help="cpu, cuda or cuda:N")
    bench.add_argument("--json", type=_writable, metavar="FILE", help="also save the results")
    bench.add_argument("--plot", type=_image, metavar="FILE", help="draw the ratios: png, svg, pdf")
    bench.add_argument(
        "--compare", type=_results, metavar="OLD.json", help="show what got slower since that run"
    )
    bench.add_argument(
        "--scale", type=_scale, default=1, metavar="N", help="multiply the ops' batches by N"
    )
    compiling = bench.add_mutually_exclusive_group()
    compiling.add_argument("--eager-only", action="store_true", help="leave out torch.compile")
    compiling.add_argument(
        "--compile-loops",
        type=_seconds,
        default=0,
        metavar="SECONDS",
        help="also try torch.compile on each eager loop, for at most this long",
    )
    options = bench.parse_args(argv)
    names = list(dict.fromkeys(name for group in options.names for name in group))
    if options.plot and options.json and options.plot.resolve() == options.json.resolve():
        bench.error(f"--plot would overwrite --json in {str(options.plot)!r}; name two files")
    scalable = [name for name, workload in WORKLOADS.items() if workload.batched]
    fixed = [name for name in _NAMES if options.scale > 1 and name not in scalable]
    if refused := [name for name in names if name in fixed]:
        bench.error(f"{refused[0]} has one size only; leave out --scale, or that workload")
    return _bench(names or [name for name in _NAMES if name not in fixed], options)


def _bench(names: list[str], options: argparse.Namespace) -> int:
    device, file, rows = options.device, options.json, []
    for count, name in enumerate(names, 1):
        print(f"[{count}/{len(names)}] {name}", file=sys.stderr, flush=True)
        try:
            rows.append(_row(name, options))
        except Exception as error:  # Such as a full GPU. The other rows must not be lost.
            print(f"{name} was not timed. {type(error).__name__}: {error}", file=sys.stderr)
    if rows:
        results = report.collect(rows, device)
        report.show(results)
        if file is not None:
            report.save(results, file)
        if options.compare is not None:
            compare.show(options.compare, results)
        if options.plot is not None:
            plot.draw(results, options.plot)
    return 0 if len(rows) == len(names) else 1


def _row(name: str, options: argparse.Namespace) -> Row:
    with tempfile.TemporaryDirectory() as cache:
        if name in jobs.JOBS:
            return jobs.measure_twice(name, options.device, cache)
        limit_s = options.compile_loops if WORKLOADS[name].is_loop else math.inf
        compile_s = 0 if options.eager_only else limit_s
        return measure_in_new_process(name, options.device, cache, compile_s, options.scale)


def _workloads(text: str) -> list[str]:
    if text == "ops":
        return [workload.name for workload in OPS]
    names = [text] if text in _NAMES else [name for name in _NAMES if name.startswith(text)]
    if not names:
        raise argparse.ArgumentTypeError(
            f"there is no workload {text!r}; choose from {', '.join(_NAMES)}"
        )
    return names


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 86_400:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is no time limit; pass up to 86400 seconds")


def _scale(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= 1000):
        raise argparse.ArgumentTypeError(f"{text!r} is no scale; pass a whole number up to 1000")
    return int(text)


def _results(text: str) -> dict[str, Any]:
    try:
        return compare.load(Path(text).expanduser())
    except ValueError as error:
        raise argparse.ArgumentTypeError(
            f"cannot compare with {text!r}: {error}; pass a file that --json wrote"
        ) from None


def _image(text: str) -> Path:
    if Path(text).suffix.lower() not in plot.SUFFIXES:
        raise argparse.ArgumentTypeError(
            f"cannot draw into {text!r}; end its name with one of {', '.join(plot.SUFFIXES)}"
        )
    return _writable(text)


def _device(text: str) -> torch.device:
    present = {str(device): device for device in machine.devices()}
    device = present.get("cuda:0" if text == "cuda" else text)
    if device is None:
        raise argparse.ArgumentTypeError(
            f"torch has no device {text!r} here; choose from {', '.join(present)}, "
            "or run `loopgrad doctor`"
        )
    try:
        jax_device(device)
    except RuntimeError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return device


def _writable(text: str) -> Path:
    """Checked before the run, so that minutes of measurements are not lost after it."""
    path = Path(text).expanduser()
    if (
        path.is_dir()
        or not path.parent.is_dir()
        or not os.access(path if path.exists() else path.parent, os.W_OK)
    ):
        raise argparse.ArgumentTypeError(
            f"cannot write {text!r}; name a file in a folder that exists and is writable"
        )
    return path
