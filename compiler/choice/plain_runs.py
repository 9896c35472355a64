"""A call that runs as plain Python, and the statistics that keep choosing cheap."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from loopgrad.compiler.choice.turns import Turns
from loopgrad.compiler.errors import CompileError
from loopgrad.compiler.modes import Mode

Hook = Callable[[BaseException | None], None]


@dataclass
class CallStats:
    """Of the calls that have one signature. Times are in seconds."""

    mode: Mode | None = None  # of the last choice
    refusal: CompileError | None = None  # that it has found
    owed: float = 0  # to be run plain before the next choice
    spent: float = 0  # on plain runs since the last compile
    usual: float | None = None  # of one plain run, as a mean in which the latest weighs half
    was_plain: bool = False
    checkpointed: tuple[Mode, Mode] | None = None  # the mode that was asked for, and the way taken


@dataclass
class PlainRun:
    """A judge's answer that a call has to run plain. The caller makes it inside this context."""

    refusal: CompileError | None = None  # None if the loop could be compiled
    reason: str | None = None  # for the report, if there is no refusal
    is_deferred: bool = False  # It may be compiled if it comes again.
    wait: float | None = None  # If its variant has a plan: the plain seconds until that is used.
    charged: tuple[CallStats, ...] = ()
    turns: Turns | None = None
    afterwards: list[Hook] = field(default_factory=list)  # Each gets what the loop has raised.

    def __enter__(self) -> None:
        self._has_turn = self.turns is not None and self.turns.start_plain()
        self._start = time.perf_counter()

    def __exit__(self, _kind: Any, error: BaseException | None, _traceback: Any) -> None:
        seconds = time.perf_counter() - self._start
        for stats in self.charged:
            stats.owed, stats.spent = stats.owed - seconds, stats.spent + seconds
            stats.usual = (seconds + (stats.usual or seconds)) / 2
        if self.turns is not None and self._has_turn:
            self.turns.stop_plain()
        while self.afterwards:
            self.afterwards.pop(0)(error)
