"""`report`: what each loop has done in this process."""

import atexit
import dataclasses
import os
import sys
import textwrap

from loopgrad.interop.naming import public

VARIABLE = "LOOPGRAD_REPORT"
_HEADINGS = "Loop", "Compiled calls", "Plain calls", "Compiling, s", "Saved, s"


@dataclasses.dataclass
class Row:
    """One loop. `saved_seconds` is an estimate, from which compile time has not been taken off."""

    name: str  # of its function
    file: str
    line: int
    compiled_calls: int = 0
    plain_calls: int = 0
    compile_seconds: float = 0
    saved_seconds: float = 0
    reason: str | None = None  # why its latest call ran plain


@dataclasses.dataclass(frozen=True)
class Report:
    """`str` gives its rows as a table."""

    rows: list[Row]

    def __str__(self) -> str:
        if not self.rows:
            return "No loop has run under loopgrad.compile."
        table = [_HEADINGS, *map(_cells, self.rows)]
        first, *others = (max(map(len, column)) for column in zip(*table, strict=True))
        lines = []
        for (loop, *numbers), row in zip(table, (None, *self.rows), strict=True):
            lines.append("  ".join([loop.ljust(first), *map(str.rjust, numbers, others)]))
            if row is not None and row.reason is not None:
                lines.append(textwrap.indent(f"It runs plain, because {row.reason}", "    "))
        return "\n".join(lines)


def _cells(row: Row) -> tuple[str, ...]:
    counts = f"{row.compiled_calls:,}", f"{row.plain_calls:,}"
    seconds = f"{row.compile_seconds:.1f}", f"{row.saved_seconds:.1f}"
    return f"{row.name} ({row.file}:{row.line})", *counts, *seconds


_rows: dict[tuple[str, str, int], Row] = {}


def row_for(name: str, file: str, line: int) -> Row:
    """The one that counts a loop's calls, whichever compiled function makes them."""
    return _rows.setdefault((name, file, line), Row(name, file, line))


@public
def report() -> Report:
    """What each loop under `compile` has done so far: how often it ran compiled, and if not, why.

    Print it for a table, or read its `rows`. With `LOOPGRAD_REPORT=1` in the environment, the table
    is printed when the process ends.
    """
    rows = [dataclasses.replace(row) for row in [*_rows.values()]]
    return Report([row for row in rows if row.compiled_calls or row.plain_calls])


@atexit.register
def _print_at_exit() -> None:
    if os.environ.get(VARIABLE, "0") not in ("", "0"):
        print(report(), file=sys.stderr)
