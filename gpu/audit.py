"""Compile every benchmark row for a GPU, with no GPU, and hold it to its budget.

A row takes a training step on the CPU, and each kernel that the bridge ran in it is compiled again
for the GPU. `ptxas` assembles each fused kernel. Nothing runs on a GPU, and matmuls are not
autotuned.
"""

import argparse
import logging
import multiprocessing
import os
import sys
import tomllib
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import torch

from gpu.targets import CARDS, Cost, cost_of
from loopgrad.bench.stepper import Stepper, draw
from loopgrad.bench.workloads import WORKLOADS
from loopgrad.compiler.lowering.scans import residuals
from loopgrad.interop.kernels.call import specialise
from loopgrad.interop.kernels.kernel import Kernel
from loopgrad.interop.saved import blocks
from loopgrad.ops import codecs

_BUDGETS = tomllib.loads(Path(__file__).with_name("budgets.toml").read_text(encoding="utf-8"))
_MOST_WORKERS = 4


class Job(NamedTuple):
    name: str
    dtype: str
    cards: tuple[str, ...]


def main() -> int:
    parser = argparse.ArgumentParser(prog="make gpu-audit ARGS=", description=__doc__)
    parser.add_argument("names", nargs="*", help="rows, or the start of their names (default: all)")
    starts = tuple(parser.parse_args().names) or ("",)
    if unknown := [start for start in starts if not any(n.startswith(start) for n in WORKLOADS)]:
        parser.error(f"there is no row {unknown[0]!r}; choose from {', '.join(WORKLOADS)}")
    jobs = [job for name in WORKLOADS if name.startswith(starts) for job in _jobs(name)]
    print(f"JAX {jax.__version__}. Launches and scratch are a step's, beside their budgets.")
    heads = f"{'row':28}{'dtype':10}{'card':6}{'launches':>15}{'scratch, MB':>18}{'compile, s':>12}"
    print(f"{heads}{'registers':>11}{'spills, B':>11}")
    workers = min(_MOST_WORKERS, os.cpu_count() or 1)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _prepare) as pool:
        failures = sum(map(_report, jobs, pool.map(_costs, jobs)))
    print(f"{failures} of {sum(len(job.cards) for job in jobs)} failed.")
    return min(failures, 1)


def _jobs(name: str) -> list[Job]:
    cards = ("H100", "A100") if name in _BUDGETS["also_for_a100"] else ("H100",)
    dtypes = ["float32"] if name in _BUDGETS["float32_only"] else ["float32", "bfloat16"]
    return [Job(name, dtype, cards) for dtype in dtypes]


def _report(job: Job, costs: list[Cost] | str) -> int:
    """Print a line for each GPU, and count the failures."""
    heads = [f"{job.name:28}{job.dtype:10}{card:6}" for card in job.cards]
    if isinstance(costs, str):
        print(f"{heads[0]}FAILED: {costs}", flush=True)
        return len(heads)
    launches, scratch_mb = _BUDGETS["rows"].get(job.name, (0, 0))
    overs = [cost.launches > launches or cost.scratch_mb > scratch_mb for cost in costs]
    for head, cost, is_over in zip(heads, costs, overs, strict=True):
        figures = f"{cost.launches:7} /{launches:6}{cost.scratch_mb:11.1f} /{scratch_mb:5}"
        fused = f"{cost.registers:11}{cost.spilled:11}" if cost.registers else ""
        print(f"{head}{figures}{cost.compile_s:12.1f}{fused}{'  OVER' * is_over}", flush=True)
    return sum(overs)


def _prepare() -> None:
    os.environ["LOOPGRAD_MODE"] = "compiled"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    logging.getLogger("jax._src.xla_bridge").setLevel(logging.CRITICAL)  # It finds no driver.
    warnings.simplefilter("ignore")
    # The benchmark compares results, and here the plain loops would take most of the time.
    mock.patch("loopgrad.compiler.choice.assessment.can_try", return_value=False).start()
    blocks.GROUPS["cpu"] = blocks.GROUPS["cuda"]
    residuals.LARGE_STACK_BYTES = sys.maxsize  # Only a CPU takes its steps again.
    mock.patch.object(residuals, "is_long_reduction", return_value=False).start()  # Or keeps sums.
    torch.set_num_threads(1)


def _costs(job: Job) -> list[Cost] | str:
    try:
        kernels = _kernels_of_step(job)
        by_card = [
            {kernel: cost_of(kernel, CARDS[card]) for kernel in {*kernels}} for card in job.cards
        ]
    except Exception as error:  # The other rows are still worth their figures.
        return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return [
        Cost(
            sum(costs[kernel].launches for kernel in kernels),
            max(cost.scratch_mb for cost in costs.values()),
            sum(cost.compile_s for cost in costs.values()),
            max(cost.registers for cost in costs.values()),
            max(cost.spilled for cost in costs.values()),
        )
        for costs in by_card
    ]


def _kernels_of_step(job: Job) -> list[Kernel]:
    """Of a second step, since a compiled loop's first also sizes its program."""
    workload, cpu, dtype = WORKLOADS[job.name], torch.device("cpu"), getattr(torch, job.dtype)
    batch = [_cast(x, dtype) for x in draw(workload, cpu)[0]]
    kernels, run = list[Kernel](), Kernel.run

    def noting(kernel: Kernel, tensors: Any) -> Any:
        kernels.append(_as_on_a_card(kernel))
        return run(kernel, tensors)

    torch.set_default_dtype(dtype)
    jax.config.update("jax_disable_most_optimizations", True)  # The CPU's kernels run only twice.
    try:
        step = Stepper(workload.forms(cpu)[0], [batch])
        step()
        with mock.patch.object(Kernel, "run", noting):
            step()
    finally:
        torch.set_default_dtype(torch.float32)
        jax.config.update("jax_disable_most_optimizations", False)
    if not kernels:
        raise RuntimeError("the step ran no kernel")
    return kernels


def _cast(x: Any, dtype: torch.dtype) -> Any:
    return x.detach().to(dtype).requires_grad_() if getattr(x, "requires_grad", False) else x


def _as_on_a_card(kernel: Kernel) -> Kernel:
    """There, a saved activation is marked by the kernel that quantises it."""
    if kernel.call is None or kernel.call.fn is not codecs.quantise:
        return kernel
    call = kernel.call._replace(fn=codecs.quantise_and_mark)
    return specialise(call, kernel.inputs, kernel.target)[0]


if __name__ == "__main__":
    sys.exit(main())
