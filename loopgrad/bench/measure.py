"""Check one workload's forms against each other, then time them."""

import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from loopgrad.bench.memory import peak_bytes
from loopgrad.bench.workloads import WORKLOADS, Form, Workload

OURS = "loopgrad"

_COMPILED = ", compiled"
_ROUNDS = 9
_FEWEST_STEPS = 3
_SECONDS_PER_TURN = 0.1

# Relative to the largest entry. Wide enough for float32 sums in another order.
_TOLERANCE = 1e-3

Step = Callable[[], list[Tensor]]


class Disagreement(Exception):
    """Two forms of a workload compute different things, so their times mean nothing."""


@dataclass(frozen=True)
class Timing:
    """One form's figures. A step is forward plus backward."""

    first_call_s: float
    rounds_s: list[float]  # the fastest step of each round
    peak_bytes: int | None


@dataclass(frozen=True)
class Row:
    """One workload's figures."""

    name: str
    shapes: list[tuple[int, ...]]
    forms: dict[str, Timing]


def measure_in_new_process(name: str, device: torch.device, compiled: bool) -> Row:
    """Measure a workload where no other has warmed a cache or shaped the heap."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure_named, name, device, compiled).result()


def _measure_named(name: str, device: torch.device, compiled: bool) -> Row:
    torch.backends.cudnn.allow_tf32 = False  # Every form computes in float32.
    return measure(WORKLOADS[name], device, compiled)


def measure(workload: Workload, device: torch.device, compiled: bool) -> Row:
    """Measure every form of a workload, with their rounds interleaved."""
    torch.manual_seed(0)
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in workload.shapes]
    ours, peers = workload.forms(device)
    with torch.no_grad():
        cotangent = torch.randn_like(next(iter(peers.values()))(*inputs))
    forms = {OURS: ours, **peers}
    if compiled and workload.compile_peers:
        forms |= {name + _COMPILED: torch.compile(form) for name, form in peers.items()}
    steps: dict[str, Step] = {
        name: partial(_step, form, inputs, cotangent) for name, form in forms.items()
    }

    first_calls = _check(steps)
    rounds: dict[str, list[float]] = {name: [] for name in first_calls}
    for _ in range(_ROUNDS):
        for name, times in rounds.items():
            times.append(_fastest(steps[name]))
    timings = {
        name: Timing(first_calls[name], times, peak_bytes(steps[name], device, name == OURS))
        for name, times in rounds.items()
    }
    return Row(workload.name, workload.shapes, timings)


def _step(form: Form, inputs: list[Tensor], cotangent: Tensor) -> list[Tensor]:
    output = form(*inputs)
    gradients = torch.autograd.grad(output, inputs, cotangent)
    if output.is_cuda:
        torch.cuda.synchronize(output.device)
    return [output, *gradients]


def _check(steps: dict[str, Step]) -> dict[str, float]:
    """Compare each form's values and gradients with ours. Returns the first calls' seconds."""
    seconds: dict[str, float] = {}
    for name, step in steps.items():
        start = time.perf_counter()
        try:
            results = step()
        except RuntimeError as error:
            if not name.endswith(_COMPILED):
                raise
            # As on a machine without a C++ compiler.
            print(f"  {name} is left out: {str(error).splitlines()[0]}", file=sys.stderr)
            continue
        seconds[name] = time.perf_counter() - start
        if name == OURS:
            ours = results
        for i, (got, want) in enumerate(zip(ours, results, strict=True)):
            error_bound = _TOLERANCE * want.detach().abs().max().item()
            if got.shape != want.shape or not torch.allclose(got, want, 0, error_bound):
                what = f"gradient of input {i - 1}" if i else "output"
                raise Disagreement(f"the {what} differs between {OURS} and {name}")
    return seconds


def _fastest(step: Step) -> float:
    times: list[float] = []
    end = time.perf_counter() + _SECONDS_PER_TURN
    while len(times) < _FEWEST_STEPS or time.perf_counter() < end:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return min(times)
