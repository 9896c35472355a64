"""One attempt at reading a function: its statements so far, and the loops and mask around it."""

import ast
import contextlib
from collections import ChainMap, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
import torch

from loopgrad.compiler.budget import Budget
from loopgrad.compiler.errors import Site
from loopgrad.compiler.guards.reach import Reach
from loopgrad.compiler.guards.state import Probes
from loopgrad.compiler.invocation import Invocation
from loopgrad.compiler.ir.graphs import Call, Value, operands, spelled
from loopgrad.compiler.records import digest
from loopgrad.compiler.sizes import Term
from loopgrad.compiler.trees import replace
from loopgrad.compiler.vectorised.ir import statements as ir
from loopgrad.compiler.vectorised.ir.formulas import Axis, Formula
from loopgrad.compiler.vectorised.ir.statements import Name, Statement, Unfit
from loopgrad.compiler.vectorised.padding import Padding
from loopgrad.compiler.watching.sandbox import Sandbox

MOST_STATEMENTS, MOST_UNROLLED = 4000, 4096


class Restart(BaseException):
    """There is a new hint, or more for the guards to walk, so the function is read again."""


@dataclass
class Hints:
    """What earlier attempts at reading have found, each for a place in the source."""

    unrolled: set[Hashable] = field(default_factory=set)
    why_unrolled: Unfit | None = None  # the latest loop that had to be
    peeled: set[Hashable] = field(default_factory=set)  # loops whose first iteration differs
    open_ended: set[Hashable] = field(default_factory=set)  # `while` loops whose test varies
    carried: dict[Hashable, set[str]] = field(default_factory=lambda: defaultdict(set))
    celled: set[Hashable] = field(default_factory=set)  # loops that write to a carried tensor
    tabled: set[Hashable] = field(default_factory=set)  # lists and arrays that loops write to
    packed: set[Hashable] = field(default_factory=set)  # lists whose layout data decides
    gathered: set[Hashable] = field(default_factory=set)  # selections that may have no holes
    # By loop, the containers whose changes Python works out ahead of it.
    tabulated: dict[Hashable, set[Hashable]] = field(default_factory=lambda: defaultdict(set))
    untabulated: set[Hashable] = field(default_factory=set)  # the loops for which that has failed
    recorded: dict[Hashable, Unfit] = field(default_factory=dict)  # calls that cannot be read
    unreached: dict[Hashable, ir.Assumption] = field(default_factory=dict)  # branches, likewise
    copied: set[Site] = field(default_factory=set)  # each `detach` whose result is written to
    written: set[str] = field(default_factory=set)  # the paths of arrays of the caller's
    # A slice of fixed size may be cut short by the border. By default that holds in a graph, which
    # could not plan again.
    clips: bool | None = None
    aligns: bool = True  # A long slice whose ends change may be read as a mask on its whole axis.
    is_in_jax: bool = False  # It uses JAX's functions or `.at`, so its arrays behave as JAX's do.
    # For a length that comes from data: the longest that could be valid, and the longest so far.
    bounds: dict[Hashable, int] = field(default_factory=dict)
    capacities: dict[Hashable, int] = field(default_factory=dict)
    recalled: dict[str, int] = field(default_factory=dict)  # those of an earlier process

    def longest(self, key: Hashable) -> int:
        """So far, or in an earlier process."""
        if (
            key not in self.capacities
            and self.recalled
            and (n := self.recalled.get(stable_name(key)))
        ):
            self.capacities[key] = n
        return self.capacities.get(key, 0)

    def of_source(self) -> "Hints":
        """Those that hold for other shapes too, which spares their readings some attempts."""
        return Hints(carried=defaultdict(set, {x: {*names} for x, names in self.carried.items()}))


def stable_name(key: Hashable) -> str:
    """A name for a place in the source, which is the same in each process."""

    def plain(x: Any) -> Any:
        if isinstance(x, ast.AST):
            return type(x).__name__, getattr(x, "lineno", 0), getattr(x, "col_offset", 0)
        return getattr(x, "__name__", x)

    return digest(replace(key, plain))


class Task(NamedTuple):
    """What is to be read, and on which terms."""

    call: Invocation
    reach: Reach
    hints: Hints
    budget: Budget
    through_numpy: bool = False
    has_caller: bool = False  # Plain Python goes on with its results.
    is_written_after: bool = False  # That writes in place to its results or its inputs.
    padding: Padding | None = None  # if the program is to take many sizes


class Tabulated(NamedTuple):
    """An expression's value at each position of some loops."""

    loops: tuple[Hashable, ...]
    values: dict[tuple[int, ...], Any]


class Builder:
    def __init__(self, task: Task, sandbox: Sandbox) -> None:
        self.task, self.sandbox = task, sandbox
        self.state = task.padding.state(sandbox.state) if task.padding else sandbox.state
        self.hints, self.budget, self.through_numpy = task.hints, task.budget, task.through_numpy
        self.prologue: list[Statement] = []  # They need nothing, and no retry removes them.
        self.statements: list[Statement] = []
        self.checks: list[ir.Check] = []
        self.probes: Probes = {}
        # Where the reading is:
        self.loops: tuple[Axis, ...] = ()
        self.mask: Any = ()  # conditions that all hold, or None where no iteration gets
        self.site: Site | None = None
        self.path: tuple[Hashable, ...] = ()  # the calls and unrolled iterations that are open
        self.positions: dict[Hashable, Any] = {}  # in each open loop, unless its items are shifted
        self.copies = 1  # of the running statement, that unrolled loops make
        self.has_gradients = True  # False under `no_grad`
        # In a `try`, it is given the condition that an index fits, and says if it deals with that.
        self.catch: Callable[[Any], bool] | None = None
        # What it has met:
        self.has_widened = False  # whether an int has become a float, to stand beside one
        self.has_aligned = False  # as `Hints.aligns` allows
        self.has_holes = False  # whether a mask has selected
        self.has_clipped = False  # by the default of `Hints.clips`
        self.has_changed_objects = False  # of the caller's
        self.calls_jax = False
        self.weak: set[Any] = set()  # the storages that JAX would promote as it does a number
        self.loop_notes: dict[Hashable, tuple[Site | None, str]] = {}
        self.carried_types: dict[Hashable, dict[str, Any]] = {}  # that a loop has ended with before
        self.inputs: dict[int, Any] = {}  # by position
        self.copied_inputs: set[int] = set()  # the positions of those that the caller cannot see
        self.owned: dict[int, Any] = {}  # the containers and objects that may change, by id
        self.tabulated: dict[Hashable, Tabulated | None] = {}  # None for a statement that has run
        self.formulas: dict[Value, Formula] = {}
        self.spans: dict[Value, tuple[float, float]] = {}
        self.sizes: dict[Term, Any] = {}  # the symbols for those that change
        self.of_sizes: set[Name] = set()  # what follows from the padding's variables alone
        self.capacities: set[Hashable] = set()  # the lengths that come from data, by path and place
        self.capacity_of: dict[Axis, Hashable] = {}
        self.guessed: set[Hashable] = set()  # the capacities that the data has to confirm
        self.changes: list[Any] = []  # to the caller's objects, once they have been undone
        self.distinct: set[Value] = set()  # the vectors in which no real entry repeats
        self.undos: list[Callable[[], Any]] = []  # for the loops' changes to lists
        self.reads: list[tuple[Value, Value | None]] = []  # of floats, with a mask from data
        self.by_data: set[Any] = set()  # the storages whose `.data` was taken
        self.detached_from: dict[Any, Value] = {}  # by storage, for a `detach` that is a copy
        self.dropped: set[Site] = set()  # the lines that detach a tensor just to write to it
        self.unset: list[ir.Buffer] = []  # The plain function would not clear these.
        self.left: dict[Any, Site | None] = {}  # the storages that NumPy sees
        # These must have no gradient. Each comes with its line, and with a `detach` that led to it.
        self.gradientless: list[tuple[Name, Site | None, Site | None]] = []
        self.cuts: dict[Value, tuple[Site | None, Value]] = {}  # from what NumPy or Python got
        is_wide = not self.state.has_jax_arrays or jax.enable_x64.value
        self.largest = 2.0 ** (62 if is_wide else 30)  # of the integers that stand for Python's
        self._memo: ChainMap[Hashable, Any] = ChainMap()

    def add(self, statement: Statement) -> None:
        statement.loops, statement.site = self.loops, self.site
        self.statements.append(statement)
        if self.of_sizes and isinstance(statement, ir.Apply | ir.Counted | ir.Known):
            self.of_sizes.update(statement.gives * self.of_sizes.issuperset(statement.uses))
        self.check_size(len(self.statements))

    def check_size(self, statements: int) -> None:
        if statements > MOST_STATEMENTS:
            raise self.too_long()
        self.budget.check()

    @property
    def may_read_otherwise(self) -> bool:
        """Whether a failure may be due to how a slice was read, and there is a plainer way."""
        return self.has_aligned or self.has_clipped

    def too_long(self) -> Unfit:
        """The error for too many statements, which names what has had a loop unrolled."""
        why = self.hints.why_unrolled or Unfit("its body is long, or a `while` has no counter")
        return Unfit(
            f"it is too long to be unrolled, as it has to be since {why.cause}", why.cure, why.site
        )

    @contextlib.contextmanager
    def grad_mode(self, is_on: bool) -> Iterator[None]:
        before, self.has_gradients = self.has_gradients, is_on
        yield
        self.has_gradients = before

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

        if call.op.name in ("_to_copy", "convolution"):  # Their rules depend on the device.
            devices = (x.device for x in self.state.described if x.device.type == "cuda")
            call.outs[0].meta = call.outs[0].meta._replace(device=next(devices, ir.CPU))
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
        if axis is not None and axis.size <= most and axis.loop not in self.hints.unrolled:
            self.hints.unrolled.add(axis.loop)
            raise Restart

    def prefer_peeled(self, axis: Axis) -> None:
        """Start again with a loop's first iteration read on its own, unless it is already."""
        if axis.loop not in self.hints.peeled:
            self.hints.peeled.add(axis.loop)
            raise Restart

    def needs_unrolled(self, axes: Iterable[Axis], cause: str, cure: str = ir.SIMPLIFY) -> NoReturn:
        self.hints.why_unrolled = Unfit(cause, cure, self.site)
        self.prefer_unrolled(axes)
        raise Unfit(cause, cure)
