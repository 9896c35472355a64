"""The benchmark's results, as JSON and as tables."""

import dataclasses
import json
import statistics
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table

from loopgrad import machine
from loopgrad.bench.measure import NATIVE, OURS, Row

FORMAT_VERSION = 1


def collect(rows: list[Row], device: torch.device) -> dict[str, Any]:
    """The results in the form that is saved; `docs/performance.md` describes it."""
    return {
        "format_version": FORMAT_VERSION,
        "device": str(device),
        "hardware": machine.describe(device),
        "versions": machine.versions(),
        "workloads": [dataclasses.asdict(row) | _comparison(row) for row in rows],
    }


def save(results: dict[str, Any], file: Path) -> None:
    file.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")


def show(results: dict[str, Any]) -> None:
    """Print every form beside ours, then our ratio to the fastest that torch has."""
    details = table(["workload", "form"], ["step, ms", "ratio", "first call, s", "peak, MB"])
    summary = table(
        ["workload", "fastest torch form"], ["ratio", "spread", "floor, ms", "warm call, s"]
    )
    lossy = table(["workload", "form"], ["stored, MB", "gradient cosine"])
    jobs = table(["job"], ["plain step, ms", "first run", "rerun", "first call of the rerun, s"])
    for row in results["workloads"]:
        if (rerun := row["rerun_ratio"]) is not None:
            plain = milliseconds(step_s(row["forms"][row["fastest_peer"]]["rounds_s"]))
            ratios = f"{row['ratio']:.2f}x", f"{rerun:.2f}x"
            jobs.add_row(row["name"], plain, *ratios, f"{row['warm_first_call_s']:.2f}")
            continue
        ours = step_s(row["forms"][OURS]["rounds_s"])
        for name, form in row["forms"].items():
            step, peak = step_s(form["rounds_s"]), form["peak_bytes"]
            heads = row["name"] if name == OURS else "", name
            if (stored := form["stored_bytes"]) is not None:
                lossy.add_row(*heads, f"{stored / 1e6:.1f}", f"{form['gradient_cosine']:.5f}")
            details.add_row(
                *heads,
                milliseconds(step),
                "" if name == OURS else f"{step / ours:.2f}x",
                f"{form['first_call_s']:.2f}",
                "n/a" if peak is None else f"{peak / 1e6:.0f}",
            )
        spread = "{:.2f} to {:.2f}".format(*row["ratio_range"])
        floor, warm = row["floor_s"], row["warm_first_call_s"]
        limits = milliseconds(floor) if floor else "", f"{warm:.2f}" if warm else ""
        summary.add_row(row["name"], row["fastest_peer"], f"{row['ratio']:.2f}x", spread, *limits)

    out = console()
    out.print(*(part for part in (jobs, details, lossy, summary) if part.row_count))
    out.print("A ratio is a form's median step over loopgrad's: above 1, loopgrad is faster.")
    out.print("That of a job is of its whole time, with compiling, in the default mode.")
    out.print("The warm call is loopgrad's first in a process that finds its kernels on disk.")
    out.print(f"{results['device']}: {results['hardware']}")
    out.print(", ".join(f"{name} {version}" for name, version in results["versions"].items()))


def console() -> Console:
    """A console that prints text as it is."""
    return Console(markup=False, emoji=False, highlight=False, width=120)


def milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:.3f}" if seconds < 0.01 else f"{1e3 * seconds:.1f}"


def step_s(rounds: list[float]) -> float:
    """A form's time, from the fastest step of each round."""
    return statistics.median(rounds)


def _comparison(row: Row) -> dict[str, Any]:
    peers = {name: form.rounds_s for name, form in row.forms.items() if name not in (OURS, NATIVE)}
    fastest, ours = min(peers, key=lambda name: step_s(peers[name])), row.forms[OURS].rounds_s
    by_round = [theirs / our for theirs, our in zip(peers[fastest], ours, strict=True)]
    return {
        "fastest_peer": fastest,
        "ratio": step_s(peers[fastest]) / step_s(ours),
        "ratio_range": [min(by_round), max(by_round)],
    }


def table(words: list[str], figures: list[str]) -> Table:
    return Table(*words, *(Column(title, justify="right") for title in figures), box=box.MARKDOWN)
