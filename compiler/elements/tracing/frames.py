"""Which iterations are running.

A `for` may run all its iterations at once, as lanes; a loop inside it multiplies them. Where
Python must tell lanes apart, one group goes on and the others wait for a pass of their own
through the loop's body. This only makes tracing faster: whatever lanes cannot do raises
`Diverged`, and the trace starts again with that loop run one iteration at a time.
"""

import functools
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loopgrad.compiler.elements.ir.sorting import group, stable_order
from loopgrad.compiler.errors import Site

Selector = np.ndarray | slice  # picks some of a frame's lanes
Times = list[Any]  # ints, or arrays with one for each lane


class Restart(BaseException):
    """Trace again, with another choice of loops. No `except Exception` of the user's catches it."""


class Diverged(Restart):
    """The iterations of a loop cannot run together."""

    def __init__(self, site: Site, reason: str) -> None:
        self.site, self.reason = site, reason


class Unmasked(Restart):
    """What this line does for the chosen side or elements cannot be done for all, and masked."""

    def __init__(self, site: Site | None) -> None:
        self.site = site


@dataclass(eq=False)
class Mask:
    """One side of an `if`, while it runs."""

    site: Site
    condition: Any  # the view of a bool: this side is taken, and so is each one around it


@dataclass(eq=False)
class Loop:
    """One run of a `for`, with a lane for each of its iterations in each lane of `entry`."""

    site: Site
    entry: "Frame"
    moment: int  # on the clock of the pass that it runs in
    parents: np.ndarray  # each lane's row in `entry`
    iterations: np.ndarray
    final_pass: np.ndarray  # the pass that took each lane to the end of the body
    waiting: list[np.ndarray] = field(default_factory=list)
    passes: int = 0
    clock: int = 0
    shared: dict[Any, Any] = field(default_factory=dict)  # `Traffic` to the storages of `entry`


class Frame:
    """Lanes that run together, from one split to the next. Outside all loops there is one lane."""

    def __init__(
        self,
        nest: "Nest",
        loop: Loop | None,
        lanes: np.ndarray,
        parent: "Frame | None",
        rows: np.ndarray | None,
    ) -> None:
        self.nest, self.loop, self.lanes, self.parent = nest, loop, lanes, parent
        self.size, self.depth = len(lanes), len(nest.loops)
        self.in_pass = loop.passes if loop else 0
        self._rows: dict[Frame, np.ndarray] = (
            {} if parent is None or rows is None else {parent: rows}
        )

    def rows_in(self, other: "Frame") -> np.ndarray:
        """Where each lane stands among those of an earlier frame."""
        if other is self:
            return np.arange(self.size)
        if other not in self._rows:
            if self.parent is None:
                assert other.loop is not None
                raise Diverged(other.loop.site, "a value lives on after its iteration")
            self._rows[other] = self.parent.rows_in(other)[self._rows[self.parent]]
        return self._rows[other]

    def take(self, values: np.ndarray, other: "Frame") -> np.ndarray:
        """This frame's rows of an array that has one for each lane of `other`."""
        return values if other is self else values[self.rows_in(other)]

    def loops_below(self, depth: int) -> list[tuple[Loop, int, np.ndarray]]:
        """The enclosing loops, innermost first, each with its pass and our lanes' numbers in it."""
        enclosing, frame = [], self
        while frame.loop is not None and frame.depth > depth:
            enclosing.append((frame.loop, frame.in_pass, self.take(frame.lanes, frame)))
            frame = frame.loop.entry
        return enclosing

    def times(self, moment: int, depth: int) -> Times:
        """Numbers, or one for each lane, whose order is that of the plain loops below a depth."""
        times: Times = []
        for loop, _, lanes in self.loops_below(depth):
            times[:0], moment = (loop.iterations[lanes], moment), loop.moment
        return times

    def finished(self, depth: int = 0) -> Selector:
        """An index of the lanes that no later pass has run again."""
        masks = [
            loop.final_pass[lanes] == number
            for loop, number, lanes in self.loops_below(depth)
            if loop.passes > 1
        ]
        return functools.reduce(np.logical_and, masks) if masks else slice(None)


class Nest:
    """The loops and masks that are open, the running lanes, and how earlier ones were run."""

    def __init__(self) -> None:
        self.loops: list[Loop] = []
        self.masks: list[Mask] = []
        self.handlers = 0  # the `try` and `with` blocks that are open, and might catch an error
        self.iterations: Counter[Site] = Counter()
        self.as_lanes: dict[Site, frozenset[str]] = {}  # latest last, with the names they unbind
        self.masked: dict[Site, frozenset[str]] = {}  # the same for each `if` that had masks
        self._made: dict[
            int, tuple[object, object]
        ] = {}  # containers, by id, with where they were made
        self.root = self.top = Frame(self, None, np.zeros(1, np.intp), None, None)

    def enter(self, site: Site, counts: np.ndarray) -> Loop:
        """Start a loop that has `counts` iterations in each running lane."""
        parents = np.repeat(np.arange(len(counts)), counts)
        iterations = np.arange(len(parents)) - (np.cumsum(counts) - counts)[parents]
        final_pass = np.zeros(len(parents), np.int32)
        self.loops.append(Loop(site, self.top, self.tick(), parents, iterations, final_pass))
        return self.loops[-1]

    def start_pass(self, lanes: np.ndarray) -> None:
        loop = self.loops[-1]
        loop.passes, loop.clock = loop.passes + 1, 0
        loop.final_pass[lanes] = loop.passes
        self.top = Frame(self, loop, lanes, loop.entry, loop.parents[lanes])

    def leave(self) -> None:
        self.top = self.loops.pop().entry
        if self.is_plain:
            self._made.clear()

    def tick(self) -> int:
        """The next moment of the running pass."""
        if not self.loops:
            return 0
        self.loops[-1].clock += 1
        return self.loops[-1].clock

    def narrow(self, rows: np.ndarray) -> None:
        """Go on with some of the lanes. The others have finished their iteration, or wait."""
        top = self.top
        self.top = Frame(self, top.loop, top.lanes[rows], top, rows)

    def split(self, values: np.ndarray) -> None:
        """Go on with the first lane, and those that have its row of `values`."""
        if len(values) == 1 or values.size == 0:
            return
        members, numbers = group(values)
        if len(members) > 1:
            loop = self.loops[-1]
            if 2 * (len(members) + len(loop.waiting)) > len(loop.parents):
                raise Diverged(loop.site, "nearly each of its iterations takes a path of its own")
            order = stable_order(numbers)
            parts = np.split(order, np.cumsum(np.bincount(numbers))[:-1])
            going = parts.pop(numbers[0])
            loop.waiting += [self.top.lanes[rows] for rows in parts[::-1]]
            self.narrow(going)

    @property
    def mask(self) -> Mask | None:
        return self.masks[-1] if self.masks else None

    def last_masked(self) -> Site:
        return next(reversed(self.masked))

    @property
    def is_plain(self) -> bool:
        """Whether the running code is run just as Python would: once, and only if it is reached."""
        return not self.loops and not self.masks

    def note_made(self, container: object) -> None:
        self._made[id(container)] = container, self._place()

    def owns(self, container: object) -> bool:
        """Whether this pass made a Python container, so that no other lane or side can see it."""
        return id(container) in self._made and self._made[id(container)][1] == self._place()

    def _place(self) -> tuple[Loop | None, int, Mask | None]:
        return self.top.loop, self.top.in_pass, self.mask

    def unmask(self) -> None:
        """Give up on the innermost mask, if there is one."""
        if self.masks:
            raise Unmasked(self.masks[-1].site)

    def diverge(self, reason: str) -> None:
        """Give up on the innermost mask or running lanes, if there are any."""
        self.unmask()
        if self.loops:
            raise Diverged(self.loops[-1].site, reason)
