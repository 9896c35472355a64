"""One attempt at reading a function: its statements so far, and the loops and mask around it."""

import contextlib
from collections import ChainMap, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import jax
import numpy as np
import torch

from loopgrad.compiler.budget import Budget
from loopgrad.compiler.errors import Site
from loopgrad.compiler.guards.state import State
from loopgrad.compiler.recorded.ir import Call, Value, operands, spelled
from loopgrad.compiler.vectorised.ir import statements as ir
from loopgrad.compiler.vectorised.ir.formulas import Axis, Formula
from loopgrad.compiler.vectorised.ir.statements import Name, Statement, Unfit

MOST_STATEMENTS, MOST_UNROLLED = 4000, 4096


class Restart(BaseException):
    """A lesson has been learnt, so the function is read again."""


@dataclass
class Lessons:
    """What earlier attempts have found, each for a place in the source."""

    unrolled: set[Hashable] = field(default_factory=set)
    open_ended: set[Hashable] = field(default_factory=set)  # `while` loops whose test varies
    tabled: set[Hashable] = field(default_factory=set)  # lists of numbers that loops write to
    packed: set[Hashable] = field(default_factory=set)  # lists that a branch appends to
    clips: bool = False  # A slice of fixed size may be cut short by the border.
    has_window: bool = False  # Some loop runs over the taps of one that slides.
    written: set[int] = field(default_factory=set)  # positions among the call's arrays
    carried: dict[Hashable, set[str]] = field(default_factory=lambda: defaultdict(set))
    # For a length that comes from data: the longest that could be valid, and the longest so far.
    bounds: dict[Hashable, int] = field(default_factory=dict)
    rooms: dict[Hashable, int] = field(default_factory=dict)


class Builder:
    def __init__(self, state: State, lessons: Lessons, through_numpy: bool, budget: Budget) -> None:
        self.state, self.lessons, self.through_numpy = state, lessons, through_numpy
        self.budget = budget
        self.prologue: list[Statement] = []  # They need nothing, and no retry removes them.
        self.statements: list[Statement] = []
        self.checks: list[ir.Check] = []
        self.loops: tuple[Axis, ...] = ()
        self.mask: Any = ()  # conditions that all hold, or None where no iteration gets
        self.site: Site | None = None
        self.copies = 1  # of the running statement, that unrolled loops make
        self.has_widened = False  # whether an int has become a float, to stand beside one
        self.has_gradients = True  # False under `no_grad`
        self.loop_sites: dict[Hashable, tuple[Site | None, int, bool]] = {}  # and is it an axis?
        self.inputs: dict[int, Any] = {}  # by position
        self.owned: dict[int, Any] = {}  # the lists and dicts that the function has made, by id
        self.formulas: dict[Value, Formula] = {}
        self.spans: dict[Value, tuple[float, float]] = {}
        self.path: tuple[Hashable, ...] = ()  # the calls and unrolled iterations that are open
        self.rooms: set[Hashable] = set()  # the lengths that come from data, by path and place
        self.room_of: dict[Axis, Hashable] = {}
        self.guessed: set[Hashable] = set()  # the rooms that the data has to confirm
        self.undos: list[Callable[[], Any]] = []  # for the loops' changes to lists
        self.reads: list[tuple[Value, Value | None]] = []  # of floats, with a mask from data
        self.by_data: set[Any] = set()  # the storages whose `.data` was taken
        self.left: dict[Any, Site | None] = {}  # the storages that NumPy sees
        self.gradientless: list[Name] = []  # The reading holds only if these have no gradient.
        self.cuts: dict[Value, tuple[Site | None, Value]] = {}  # from what NumPy or Python got
        is_wide = not state.has_jax_arrays or jax.enable_x64.value
        self.largest = 2.0 ** (62 if is_wide else 30)  # of the integers that stand for Python's
        self._memo: ChainMap[Hashable, Any] = ChainMap()

    def add(self, statement: Statement) -> None:
        statement.loops, statement.site = self.loops, self.site
        self.statements.append(statement)
        self.check_size(len(self.statements))

    def check_size(self, statements: int) -> None:
        if statements > MOST_STATEMENTS:
            raise Unfit("a loop has to be unrolled, and is too long for that")
        self.budget.check()

    def once(self, key: Hashable, make: Callable[[], Any], is_local: bool = False) -> Any:
        """What was made for this key in the open loops or, if it `is_local`, in the innermost."""
        memo = self._memo.maps[0] if is_local else self._memo
        if key not in memo:
            memo[key] = make()
        return memo[key]

    def apply(self, call: Call, may_fail: bool = False, skips: bool = False) -> ir.Apply:
        """The statement for a call, which may be an earlier one."""

        def make() -> ir.Apply:
            fault = ir.value(torch.bool) if may_fail else None
            self.add(statement := ir.Apply(call, fault, skips, bool(self.mask)))
            return statement

        args = spelled(call.args, {x: x for x in operands(call.args)})
        return self.once((call.op, args, skips, *(y and y.meta for y in call.outs)), make)

    def op(self, name: str, *args: Any, dtype: Any = None, shape: Any = None) -> Value:
        """A pointwise op, whose dtype is by default its last operand's."""
        call = ir.pointwise(name, args, dtype or operands(args)[-1].meta.dtype, shape)
        return self.apply(call, skips=name == "where").call.outs[0]

    def cast(self, x: Value, dtype: torch.dtype, shape: tuple[int, ...] | None = None) -> Value:
        is_same = x.meta.dtype == dtype and shape in (None, x.shape) and not x.meta.is_number
        return x if is_same else self.op("_to_copy", x, dtype=dtype, shape=shape)

    def known(self, values: Any, dtype: torch.dtype, axes: tuple[Axis, ...] = ()) -> Value:
        values = np.array(values)

        def make() -> Value:
            self.add(ir.Known(out := ir.value(dtype, values.shape[len(axes) :]), axes, values))
            return out

        return self.once((dtype, axes, values.shape, values.dtype, values.tobytes()), make)

    @contextlib.contextmanager
    def inside(self, axis: Axis) -> Iterator[Callable[[], None]]:
        """Open a loop. It gives a function that takes back all that the body has added."""
        before = self.loops, self.mask, self._memo
        marks = len(self.statements), len(self.checks), len(self.undos), len(self.reads)

        def take_back() -> None:
            del self.statements[marks[0] :], self.checks[marks[1] :], self.reads[marks[3] :]
            while len(self.undos) > marks[2]:
                self.undos.pop()()

        self.loops, self._memo = (*self.loops, axis), self._memo.new_child()
        yield take_back
        self.loops, self.mask, self._memo = before

    @contextlib.contextmanager
    def under(self, condition: Any) -> Iterator[None]:
        """Around the reads of something that is used only where a condition holds."""
        before, self.mask = self.mask, (*self.mask, condition)
        yield
        self.mask = before

    def prefer_unrolled(self, axes: Iterable[Axis], most: int = MOST_UNROLLED) -> None:
        """Start again with the shortest of these loops unrolled, if it is short enough."""
        axis = min((a for a in axes if a.loop is not None), key=lambda a: a.size, default=None)
        if axis is not None and axis.size <= most and axis.loop not in self.lessons.unrolled:
            self.lessons.unrolled.add(axis.loop)
            raise Restart

    def needs_unrolled(self, axes: Iterable[Axis], cause: str) -> NoReturn:
        self.prefer_unrolled(axes)
        raise Unfit(cause)
