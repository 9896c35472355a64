"""Check one workload's forms against each other, then time them."""

import _thread
import contextlib
import dataclasses
import importlib.util
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import jax
import torch
from torch import Tensor

from loopgrad.bench.activations import Training
from loopgrad.bench.floor import floor_s
from loopgrad.bench.memory import peak_bytes
from loopgrad.bench.stepper import Batch, Stepper, draw
from loopgrad.bench.workload import Form, Workload
from loopgrad.bench.workloads import WORKLOADS
from loopgrad.compiler.modes import mode
from loopgrad.interop.runtime import disk_cache

OURS, NATIVE = "loopgrad", "native loop"

_PLAIN, _COMPILED = "plain form", ", compiled"
_ROUNDS, _FEWEST_ROUNDS, _SECONDS_PER_FORM = 9, 3, 8
_FEWEST_STEPS = 3
_SECONDS_PER_TURN, _MOST_SECONDS_PER_TURN = 0.1, 1.5

# Relative to the largest entry. Wide enough for float32 sums in another order.
_TOLERANCE = 1e-3
_LEAST_COSINE = 0.8


class Disagreement(Exception):
    """Two forms of a workload compute different things, so their times mean nothing."""


@dataclass(frozen=True)
class Timing:
    """One form's figures. A step is forward plus backward."""

    first_call_s: float
    rounds_s: list[float]  # the fastest step of each round
    peak_bytes: int | None
    stored_bytes: int | None = None  # for backward, where the workload is lossy
    gradient_cosine: float | None = None  # to the first other form's, likewise


@dataclass(frozen=True)
class Row:
    """One workload's figures."""

    name: str
    shapes: list[tuple[int, ...]]
    forms: dict[str, Timing]
    floor_s: float | None = None
    warm_first_call_s: float | None = None  # ours, with its kernels on disk
    rerun_ratio: float | None = None  # of a whole job, in a process that finds its cache


class Prepared(NamedTuple):
    """A workload whose forms are compiled and checked."""

    workload: Workload
    device: torch.device
    shapes: list[tuple[int, ...]]
    steps: dict[str, Stepper]
    first_calls: dict[str, float]
    losses: dict[str, tuple[int, float]]
    results: dict[str, Tensor]  # of our first call


def measure_in_new_process(
    name: str, device: torch.device, cache: str, compile_s: float, scale: int
) -> Row:
    """Measure a workload where no other has warmed a cache or shaped the heap.

    A second process then times our first call again, with the kernels that the first one stored.
    """
    row = in_new_process(cache, _on_workload, measure, name, scale, device, compile_s)
    warm_s = in_new_process(cache, _on_workload, _our_first_call, name, scale, device)
    return dataclasses.replace(row, warm_first_call_s=warm_s)


def in_new_process(*job: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_run, *job).result()


def _run(cache: str, task: Callable[..., Any], *args: Any) -> Any:
    torch.backends.cudnn.allow_tf32 = False  # Every form computes in float32.
    os.environ.update({disk_cache.FOLDER_VARIABLE: cache, "LOOPGRAD_MODE": "compiled"})
    jax.config.update("jax_compilation_cache_dir", None)
    jax.config.update("jax_enable_compilation_cache", True)
    return task(*args)


def _on_workload(task: Callable[..., Any], name: str, scale: int, *args: Any) -> Any:
    return task(WORKLOADS[name].scaled(scale), *args)


def _our_first_call(workload: Workload, device: torch.device) -> float:
    first, *batches = draw(workload, device)
    return first_call(Stepper(workload.forms(device)[0], batches), first)[0]


def measure(workload: Workload, device: torch.device, compile_s: float) -> Row:
    """Check and time every form of a workload."""
    return time_forms(prepare(workload, device, compile_s))


def prepare(workload: Workload, device: torch.device, compile_s: float) -> Prepared:
    """Make each form's first call, and check that they agree.

    Each torch form also runs under `torch.compile`, if that needs less than `compile_s` seconds.
    """
    first, *batches = draw(workload, device)
    ours, peers = workload.forms(device)
    peers = peers | {_PLAIN: ours} if workload.is_op else peers

    def stepper(name: str, form: Form) -> Stepper:
        return Stepper(_in_plain_mode(form) if name == _PLAIN else form, batches)

    steps = {name: stepper(name, form) for name, form in {OURS: ours, **peers}.items()}
    first_calls: dict[str, float] = {}
    first_calls[OURS], results = first_call(steps[OURS], first)
    by_form = {OURS: results}
    for name in peers:
        first_calls[name], by_form[name] = first_call(steps[name], first)
        compare(results, by_form[name], name, workload.is_lossy)
    losses = _losses(steps, by_form, first) if workload.is_lossy else {}
    del by_form
    for plain, form in peers.items() if compile_s and workload.compile_peers else ():
        name, step = plain + _COMPILED, stepper(plain, torch.compile(form))
        try:
            with _time_limit(compile_s):
                first_calls[name], theirs = first_call(step, first)
                for _ in batches:  # New data may compile again.
                    step()
        except (RuntimeError, TimeoutError) as error:  # as on a machine without a C++ compiler
            print(f"  {name} is left out: {str(error).splitlines()[0]}", file=sys.stderr)
            continue
        compare(results, theirs, name, workload.is_lossy)
        steps[name] = step
    if (native := _native_form(workload, device)) is not None:
        steps[NATIVE] = Stepper(native, batches)
        first_calls[NATIVE], theirs = first_call(steps[NATIVE], first)
        compare(results, theirs, NATIVE, is_lossy=False)
    shapes = [tuple(x.shape) for x in first if torch.is_tensor(x)]
    return Prepared(workload, device, shapes, steps, first_calls, losses, results)


def _native_form(workload: Workload, device: torch.device) -> Form | None:
    """A sequential loop as one would write it by hand, for a CPU."""
    if not workload.is_loop or device.type != "cpu":
        return None
    if importlib.util.find_spec("numba") is None:
        print(
            f'  Any {NATIVE} is left out. It needs numba: pip install ".[bench]"', file=sys.stderr
        )
        return None
    from loopgrad.bench import native

    found = native.NATIVE.get(workload.name.partition("_")[2])
    return None if found is None else found.form()


def _in_plain_mode(form: Form) -> Form:
    def run(*args: Any) -> Any:
        with mode("plain"):
            return form(*args)

    return run


def time_forms(prepared: Prepared) -> Row:
    """Time the forms, with their rounds interleaved."""
    workload, device, shapes, steps, first_calls, losses, results = prepared
    timings = {
        name: Timing(
            first_calls[name],
            times,
            peak_bytes(steps[name], device, name == OURS),
            *losses.get(name, ()),
        )
        for name, times in _rounds(steps).items()
    }
    floor = floor_s(results.values(), workload.flops, device) if workload.batched else None
    return Row(workload.name, shapes, timings, floor)


def first_call(step: Stepper, batch: Batch) -> tuple[float, dict[str, Tensor]]:
    start = time.perf_counter()
    results = step.run(batch)
    return time.perf_counter() - start, results


def compare(ours: dict[str, Tensor], theirs: dict[str, Tensor], name: str, is_lossy: bool) -> None:
    if is_lossy and not _cosine(ours, theirs) >= _LEAST_COSINE:
        raise Disagreement(f"the gradients of {OURS} and {name} point different ways")
    for what, want in theirs.items():
        if is_lossy and what.startswith("gradient"):
            continue
        got, error_bound = ours[what], _TOLERANCE * want.detach().abs().max().item()
        if got.shape != want.shape or not torch.allclose(got, want, 0, error_bound):
            raise Disagreement(f"the {what} differs between {OURS} and {name}")


def _cosine(*results: dict[str, Tensor]) -> float:
    ours, theirs = (
        torch.cat([g.flatten() for what, g in named.items() if what.startswith("gradient")])
        for named in results
    )
    return torch.cosine_similarity(ours.double(), theirs.double(), 0).item()


def _losses(
    steps: dict[str, Stepper], by_form: dict[str, dict[str, Tensor]], batch: Batch
) -> dict[str, tuple[int, float]]:
    """Each form's stored bytes, and the cosine of its gradient to that of the first other form."""
    _, exact, *_ = by_form.values()
    return {
        name: (cast(Training, step.form).stored_bytes(*batch), _cosine(by_form[name], exact))
        for name, step in steps.items()
    }


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Stop the block as Ctrl-C would, which `torch.compile` does not swallow."""
    timer, start = threading.Timer(seconds, _thread.interrupt_main), time.perf_counter()
    # A background job ignores the signal.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        if math.isfinite(seconds):
            timer.start()
        yield
    except KeyboardInterrupt:
        if time.perf_counter() - start < seconds:
            raise
        raise TimeoutError(f"it was not ready in {seconds:g} s") from None
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, before)


def _rounds(steps: dict[str, Stepper]) -> dict[str, list[float]]:
    rounds: dict[str, list[float]] = {name: [] for name in steps}
    end = time.perf_counter() + _SECONDS_PER_FORM * len(steps)
    for done in range(_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.perf_counter() > end:
            break
        for name, times in rounds.items():
            times.append(_fastest(steps[name]))
    return rounds


def _fastest(step: Stepper) -> float:
    times = [step()]
    while sum(times) < (
        _MOST_SECONDS_PER_TURN if len(times) < _FEWEST_STEPS else _SECONDS_PER_TURN
    ):
        times.append(step())
    return min(times)
