"""Time benchmark rows in far less time than `loopgrad bench`, which compiles one after another.

Each row still has a process of its own. A wave of them compiles at once, and when all are ready
they take turns at the clock.
"""

import functools
import multiprocessing
import os
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from loopgrad.bench import jobs
from loopgrad.bench.measure import Row, prepare, time_forms
from loopgrad.bench.workloads import WORKLOADS

# A process holds some gigabytes of the host's memory and of the GPU's.
_MOST_AT_ONCE = 16

# The share of the time that a wave's compiling may take, and the least that a wave needs.
_COMPILE_SHARE, _SHORTEST_WAVE_S = 0.5, 30

_JOB_SECONDS = 10  # of the plain loop

LATE, SLOW = "time ran out", "it did not compile in time"

Choice = tuple[str, int]  # a row, and its scale


def measure_rows(
    choices: Sequence[Choice], device: torch.device, end: float
) -> Iterator[tuple[Choice, Row | str]]:
    """Each row's figures, or why it has none. `end` is a `time.time()`."""
    width = min(_MOST_AT_ONCE, os.cpu_count() or 1)
    for start in range(0, len(choices), width):
        wave = choices[start : start + width]
        rows = dict(_wave(wave, device, end)) if end - time.time() > _SHORTEST_WAVE_S else {}
        yield from ((choice, rows.get(choice, LATE)) for choice in wave)


def _wave(wave: Sequence[Choice], device: torch.device, end: float) -> Iterator[tuple[Choice, Any]]:
    context = multiprocessing.get_context("spawn")
    messages, turns = context.Queue(), {choice: context.Event() for choice in wave}
    ready_by = time.time() + _COMPILE_SHARE * (end - time.time())
    workers = {
        choice: context.Process(target=_work, args=(choice, device, ready_by, turn, messages))
        for choice, turn in turns.items()
    }
    for worker in workers.values():
        worker.start()
    try:
        faults = dict(filter(None, (_receive(messages, ready_by + 20) for _ in wave)))
        for choice in {*wave} - faults.keys():  # It would disturb the others' times.
            workers[choice].kill()
            yield choice, SLOW
        for choice in filter(faults.__contains__, wave):
            turns[choice].set()
            if faults[choice] is not None:
                yield choice, faults[choice]
            elif (message := _receive(messages, end)) is None:
                return
            else:
                yield message
    finally:
        for worker in workers.values():
            worker.kill()
            worker.join()


def _receive(messages: Any, end: float) -> Any:
    try:
        return messages.get(timeout=max(0.01, end - time.time()))
    except queue.Empty:
        return None


def _work(choice: Choice, device: torch.device, ready_by: float, turn: Any, messages: Any) -> None:
    """Report twice: once compiled, with None, and once timed. A fault is the last report."""
    torch.backends.cudnn.allow_tf32 = False
    try:
        measure = _prepared(*choice, device, ready_by)
        messages.put((choice, None))
        turn.wait()
        messages.put((choice, measure()))
    except Exception as error:
        messages.put((choice, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"))
    time.sleep(3600)  # To shut down would disturb the next row's times.


def _prepared(name: str, scale: int, device: torch.device, ready_by: float) -> Callable[[], Row]:
    """A job's compiling is part of its time, so all of it waits for its turn."""
    if name in jobs.JOBS:
        os.environ.update(
            LOOPGRAD_MODE="auto", LOOPGRAD_CACHE_DIR=f"{os.environ['LOOPGRAD_CACHE_DIR']}/{name}"
        )
        return functools.partial(jobs.measure, name, device, _JOB_SECONDS)
    workload = WORKLOADS[name].scaled(scale)
    compile_s = 0 if workload.is_loop else max(1, (ready_by - time.time()) / 2)
    prepared = prepare(workload, device, compile_s)
    torch.cuda.empty_cache()
    return functools.partial(time_forms, prepared)
