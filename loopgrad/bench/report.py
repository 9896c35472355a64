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
from loopgrad.bench.measure import OURS, Row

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
    """Print every form beside ours, then our ratio to the fastest of them."""
    details = _table(["workload", "form"], ["step, ms", "ratio", "first call, s", "peak, MB"])
    summary = _table(["workload", "fastest other form"], ["ratio", "spread"])
    lossy = _table(["workload", "form"], ["stored, MB", "gradient cosine"])
    for row in results["workloads"]:
        ours = _step_s(row["forms"][OURS]["rounds_s"])
        for name, form in row["forms"].items():
            step, peak = _step_s(form["rounds_s"]), form["peak_bytes"]
            heads = row["name"] if name == OURS else "", name
            if (stored := form["stored_bytes"]) is not None:
                lossy.add_row(*heads, f"{stored / 1e6:.1f}", f"{form['gradient_cosine']:.5f}")
            details.add_row(
                *heads,
                f"{1e3 * step:.3f}" if step < 0.01 else f"{1e3 * step:.1f}",
                "" if name == OURS else f"{step / ours:.2f}x",
                f"{form['first_call_s']:.2f}",
                "n/a" if peak is None else f"{peak / 1e6:.0f}",
            )
        spread = "{:.2f} to {:.2f}".format(*row["ratio_range"])
        summary.add_row(row["name"], row["fastest_peer"], f"{row['ratio']:.2f}x", spread)

    console = Console(markup=False, highlight=False, width=100)
    console.print(*(table for table in (details, lossy, summary) if table.row_count))
    console.print("A ratio is a form's median step over loopgrad's: above 1, loopgrad is faster.")
    console.print(f"{results['device']}: {results['hardware']}")
    console.print(", ".join(f"{name} {version}" for name, version in results["versions"].items()))


def _step_s(rounds: list[float]) -> float:
    return statistics.median(rounds)


def _comparison(row: Row) -> dict[str, Any]:
    peers = {name: form.rounds_s for name, form in row.forms.items() if name != OURS}
    fastest, ours = min(peers, key=lambda name: _step_s(peers[name])), row.forms[OURS].rounds_s
    by_round = [theirs / our for theirs, our in zip(peers[fastest], ours, strict=True)]
    return {
        "fastest_peer": fastest,
        "ratio": _step_s(peers[fastest]) / _step_s(ours),
        "ratio_range": [min(by_round), max(by_round)],
    }


def _table(words: list[str], figures: list[str]) -> Table:
    return Table(*words, *(Column(title, justify="right") for title in figures), box=box.MARKDOWN)
