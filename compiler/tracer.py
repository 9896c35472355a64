"""The state of one run of the user's function on proxies."""

import math
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from loopgrad.compiler import memory
from loopgrad.compiler.errors import CompileError, Site, refusal
from loopgrad.compiler.lanes import Diverged, Lanes, Loop, Restart
from loopgrad.compiler.log import MOST_VALUES, ZERO, Event, Kind, Log
from loopgrad.compiler.memory import Access, Grad, Storage, View
from loopgrad.compiler.state import State, is_library

# A loop is tried as lanes once it has cost, or is about to cost, this many reads and writes.
_WORTH_LANES = 30_000
_MOST_ACCESSES = 3_000_000

_active = threading.local()


def current() -> "Tracer":
    """The trace that this thread is running."""
    tracer = getattr(_active, "tracer", None)
    if tracer is None:
        raise CompileError("A traced tensor was kept after its compiled function had returned.")
    return tracer


def is_tracing() -> bool:
    return getattr(_active, "tracer", None) is not None


@dataclass
class Choices:
    """How each loop is traced. This outlives a restart."""

    as_lanes: list[Site] = field(default_factory=list)
    refused: dict[Site, str] = field(default_factory=dict)  # with the reason


class Tracer:
    """Memory, the log, the running lanes, and what the result will have to be guarded on."""

    BYPASS = (
        "a tensor that has a gradient was overwritten through a detached view or under no_grad, "
        "so eager torch would give its old values' gradient to the new ones",
        "Write to the tensor itself, or to a clone of the detached view.",
    )

    def __init__(self, state: State, choices: Choices, through_numpy: bool) -> None:
        self.state, self.choices, self.through_numpy = state, choices, through_numpy
        self.log = Log(self._input_value)
        self.loops: list[Loop] = []
        self.inputs: dict[int, View] = {}  # by position in `state.arrays`
        self.steering: dict[int, Site | None] = {}  # inputs whose values control flow has read
        self.cuts: dict[tuple[Site | None, Storage], None] = {}  # where gradients left torch
        self.last_writes: dict[Storage, Site | None] = {}
        self.input_ids: dict[int, np.ndarray] = {}
        self.checks: list[tuple[np.ndarray, Exception]] = []  # raise if any of these ids is true
        self.shared: list[tuple[np.ndarray, np.ndarray, View, Site | None]] = []
        self.iterations: dict[Site, int] = {}
        self.failure: CompileError | None = None  # kept, in case the user's code catches it
        self.grad_enabled = torch.is_grad_enabled()
        self.proxies: dict[int, Any] = {}  # of the inputs
        self.probes: dict[Any, Any] = {}  # what `standins` has found out
        self.numbers = np.ones(1, np.int32)  # 1, 2, 3, ... for `standins`
        self._constants: dict[Any, np.ndarray] = {}
        self._accesses = 0
        self._cost: dict[Site, int] = {}

    def __enter__(self) -> "Tracer":
        _active.tracer = self
        return self

    def __exit__(self, *_: Any) -> None:
        _active.tracer = None

    @property
    def lanes(self) -> tuple[int, ...]:
        return tuple([loop.size for loop in self.loops])

    def site(self) -> Site | None:
        """The innermost instruction of the user's that is running."""
        frame: Any = sys._getframe(1)
        while frame is not None and is_library(frame.f_globals.get("__name__")):
            frame = frame.f_back
        return frame and Site(frame.f_code, frame.f_lasti)

    def refuse(self, cause: str, cure: str) -> NoReturn:
        self.failure = self.failure or refusal(cause, self.site(), cure)
        raise self.failure

    def diverge(self, reason: str) -> None:
        """Give up on the innermost running lanes, if there are any."""
        if self.loops:
            raise Diverged(self.loops[-1].site, reason)

    def iterate(self, iterable: Any, site: Site, eligible: bool) -> Iterator[Any]:
        """The values of a `for` loop's variable, noting when lanes would trace it faster."""
        start, count = self._accesses, 0
        eligible = (
            eligible and site not in self.choices.refused and site not in self.choices.as_lanes
        )
        for item in iterable:
            self.iterations[site] = self.iterations.get(site, 0) + math.prod(self.lanes)
            yield item
            count += 1
            if eligible and count == 1:
                self._cost[site] = self._cost.get(site, 0) + (self._accesses - start) * len(
                    iterable
                )
                if self._cost[site] > _WORTH_LANES:
                    self.choices.as_lanes.append(site)
                    raise Restart

    def enter_lanes(self, values: range, site: Site) -> Lanes:
        self.loops.append(Loop(site, len(values)))
        self.iterations[site] = self.iterations.get(site, 0) + math.prod(self.lanes)
        shape = (1,) * (len(self.loops) - 1) + (-1,)
        return Lanes(np.array(values).reshape(shape), tuple(self.loops))

    def leave_lanes(self) -> None:
        memory.check_independent(self.loops[-1], len(self.loops) - 1)
        self.loops.pop()

    def cuts_gradients(self) -> bool:
        """Whether the function has entered `torch.no_grad`."""
        now = torch.is_grad_enabled()
        if now and not self.grad_enabled:
            self.refuse("the function turns gradients on", "Turn them on around the call instead.")
        return self.grad_enabled and not now

    def read(self, view: View, cells: np.ndarray | None = None) -> tuple[np.ndarray, Grad]:
        """The ids in a view, (*lanes, *shape), and their gradient."""
        self._count_access()
        if view.access is Access.KEEP:
            if self.cuts_gradients():
                view = view._replace(access=Access.CUT)
            elif view.storage.bypassed:
                self.refuse(*self.BYPASS)
        if self.loops:
            self.check_size(math.prod(self.lanes) * math.prod(view.shape))
        return memory.read(view, self.loops, cells), view.grad

    def write(
        self, view: View, ids: np.ndarray, grad: Grad, cells: np.ndarray | None = None
    ) -> None:
        self._count_access()
        storage = view.storage
        if view.access is Access.CUT or (view.access is Access.KEEP and self.cuts_gradients()):
            storage.bypassed |= storage.grad is Grad.LIVE
            ids, grad = memory.cut(ids), min(grad, Grad.CUT)
        elif storage.is_leaf:
            raise RuntimeError(
                "a leaf Variable that requires grad is being used in an in-place operation."
            )
        if storage.dtype.is_floating_point or storage.dtype.is_complex:
            storage.grad = max(storage.grad, grad)
        memory.write(view, self.loops, ids, cells)
        if storage.ids.ndim == 1:
            self.last_writes[storage] = self.site()

    def new(self, ids: np.ndarray, dtype: torch.dtype, grad: Grad, strides: Any = None) -> View:
        """A new tensor that holds `ids`, (*lanes, *shape)."""
        self.check_size(ids.size)
        inexact = dtype.is_floating_point or dtype.is_complex
        return memory.allocate(ids, len(self.loops), dtype, grad if inexact else Grad.NONE, strides)

    def record(
        self,
        kind: Kind,
        detail: Any,
        operands: Sequence[np.ndarray],
        shape: Sequence[int],
        dtype: torch.dtype,
    ) -> np.ndarray:
        """Log an op on `operands`, each (*lanes, ...), and return its ids, (*lanes, *shape)."""
        lanes = self.lanes
        count = math.prod(lanes)
        self.check_size(self.log.size + count * math.prod(shape))
        rows = [x.reshape((count, *x.shape[len(lanes) :])) for x in operands]
        event = Event(kind, detail, self.site(), rows, (count, *shape), dtype, self.log.size)
        return self.log.add(event).reshape((*lanes, *shape))

    def constant(self, values: Tensor) -> np.ndarray:
        """The ids of known values, (*lanes, *shape)."""
        ids = self._add_source(Kind.CONSTANT, values.clone(), values.shape, values.dtype)
        return np.broadcast_to(ids, self.lanes + ids.shape)

    def number(self, value: Any, dtype: torch.dtype) -> np.ndarray:
        """The id of one known number, (*lanes)."""
        key = repr(value), dtype
        if key not in self._constants:
            zero = value == 0 and not repr(value).startswith("-")
            ids = ZERO if zero else self.constant(torch.tensor(value, dtype=dtype)).flat[0]
            self._constants[key] = np.array(ids, np.int32)
        return np.broadcast_to(self._constants[key], self.lanes)

    def input(self, position: int) -> View:
        """The view of one of the call's arrays. All lanes share it."""
        if position not in self.inputs:
            about = self.state.described[position]
            ids = self._add_source(Kind.INPUT, position, about.shape, about.dtype)
            self.input_ids[position] = ids
            grad = Grad.LIVE if about.differentiable else Grad.NONE
            view = self.inputs[position] = memory.allocate(ids, 0, about.dtype, grad, about.strides)
            view.storage.is_leaf = about.is_leaf
        return self.inputs[position]

    def evaluate(self, view: View) -> tuple[Tensor, bool]:
        """A tensor's values, and whether they come from floating-point inputs."""
        ids = memory.read(view, self.loops)
        values = self.log.evaluate(ids, view.storage.dtype)
        first = values[(0,) * len(self.loops)]
        if self.loops and not torch.equal(values, first.expand_as(values)):
            self.diverge("its iterations take different paths")
        return first, self.log.depends_on_floats(ids)

    def check_size(self, count: int) -> None:
        if count > MOST_VALUES:
            self.refuse(
                f"the function holds or computes more than the limit of {MOST_VALUES:,} values",
                "Call it on a part of the batch at a time.",
            )

    def _add_source(self, kind: Kind, detail: Any, shape: Any, dtype: torch.dtype) -> np.ndarray:
        self.check_size(self.log.size + math.prod(shape))
        event = Event(kind, detail, None, [], (1, *shape), dtype, self.log.size)
        return self.log.add(event).reshape(tuple(shape))

    def _count_access(self) -> None:
        self._accesses += 1
        if self._accesses > _MOST_ACCESSES:
            self.refuse(
                f"tracing has passed the limit of {_MOST_ACCESSES:,} reads and writes",
                "Use a slice for an axis that the loop passes through whole, such as the channels.",
            )

    def _input_value(self, position: int) -> Tensor:
        self.steering.setdefault(position, self.site())
        value = self.state.value(position)
        if value is None:
            self.refuse(
                f"an index or a branch depends on the values in `{self.state.paths[position]}`, "
                "which are not known under this transform",
                "Use torch.where in place of the branch, or pass the indices as a NumPy array.",
            )
        return value
