"""Compare the benchmark's results with saved ones."""

import json
import math
from pathlib import Path
from typing import Any

from loopgrad.bench import report
from loopgrad.bench.measure import NATIVE, OURS

# A ratio moves by this much between runs on a quiet machine.
_NOISE = 1.1


def load(file: Path) -> dict[str, Any]:
    """Saved results. Raises a ValueError that says what is wrong with any other file."""
    try:
        results = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"it cannot be read as JSON ({error})") from None
    version = results.get("format_version") if isinstance(results, dict) else None
    if isinstance(version, int) and version > report.FORMAT_VERSION:
        raise ValueError(f"it has format version {version}, which needs a newer loopgrad")
    try:
        for row in results["workloads"]:
            steps = _steps(row)
            if not (isinstance(row["name"], str) and isinstance(row["shapes"], list)):
                raise TypeError("a workload's name or shapes")
            if not (steps[OURS] and all(0 < step < math.inf for step in steps.values())):
                raise ValueError("a time is not a positive number")
        str(results["hardware"])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"it does not hold benchmark results ({error!r})") from None
    return results


def show(old: dict[str, Any], new: dict[str, Any]) -> None:
    """Print each workload's change, and name those that got slower."""
    before = {row["name"]: row for row in old["workloads"]}
    table = report.table(["workload"], ["old, ms", "new, ms", "old ratio", "new ratio", "change"])
    slower, skipped = [], []
    for row in new["workloads"]:
        name, now = row["name"], _steps(row)
        earlier = before.get(name)
        same_size = earlier and earlier["shapes"] == [list(shape) for shape in row["shapes"]]
        then = _steps(earlier) if earlier and same_size else {}
        # Only forms that ran both times count, so that `--eager-only` may differ.
        peers = (now.keys() & then.keys()) - {OURS, NATIVE}
        if not peers:
            skipped.append(name)
            continue
        was, has = (min(steps[peer] for peer in peers) / steps[OURS] for steps in (then, now))
        change = "slower" if has * _NOISE < was else "faster" if was * _NOISE < has else ""
        slower += [name] * (change == "slower")
        times = (report.milliseconds(steps[OURS]) for steps in (then, now))
        table.add_row(name, *times, f"{was:.2f}x", f"{has:.2f}x", change)

    console = report.console()
    if table.row_count:
        console.print(table)
        console.print(f"Slower: {', '.join(slower)}." if slower else "Nothing got slower.")
    if skipped:
        console.print(
            f"Not in the old results, or with other shapes or forms: {', '.join(skipped)}."
        )
    if old["hardware"] != new["hardware"]:
        console.print(f"The old results are from other hardware: {old['hardware']!r}.")


def _steps(row: dict[str, Any]) -> dict[str, float]:
    return {name: report.step_s(form["rounds_s"]) for name, form in row["forms"].items()}
