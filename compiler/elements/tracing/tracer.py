"""The state of one run of the user's function on proxies."""

import contextlib
import functools
import itertools
import math
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from loopgrad.compiler.budget import Budget
from loopgrad.compiler.elements.ir.ids import CUT, MOST_VALUES, ZERO, spread
from loopgrad.compiler.elements.ir.log import BRANCH, Event, Kind, Log, Rule
from loopgrad.compiler.elements.tracing import guesses, memory
from loopgrad.compiler.elements.tracing.frames import Diverged, Frame, Loop, Nest, Restart
from loopgrad.compiler.elements.tracing.host import Host
from loopgrad.compiler.elements.tracing.memory import Access, Detach, Grad, Storage, View
from loopgrad.compiler.elements.tracing.resolve import Traffic, Use
from loopgrad.compiler.errors import CompileError, Site, refusal
from loopgrad.compiler.guards import effects
from loopgrad.compiler.guards.names import is_library
from loopgrad.compiler.guards.state import State
from loopgrad.interop.torch_internals import without_torch_function

MOST_STEPS = 3_000_000
_SLICE = "Use a slice for an axis that the loop passes through whole, such as the channels."
# Past this many values, running only the side that is taken is worth a trace on each call.
_MOST_MASKED = 1 << 23
_MOST_LOOKED_INTO = 8

_active = threading.local()


def current() -> "Tracer":
    """The trace that this thread is running."""
    tracer = getattr(_active, "tracer", None)
    if tracer is None:
        raise CompileError("A traced tensor was kept after its compiled function had returned.")
    return tracer


def user_frame() -> Any:
    """The innermost Python frame of the user's. Keeping it would tie its variables in a cycle."""
    frame: Any = sys._getframe(1)
    while frame is not None and is_library(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return frame


def has_iterator_in_reach() -> bool:
    """Whether a variable of the user's is an iterator, or holds one near its top.

    Lanes would take one item for all of them, and a masked branch one that Python leaves.
    """
    values = list(user_frame().f_locals.values())
    for value in values[:]:
        kind = type(value)
        if kind is list or kind is tuple:
            values += value[:_MOST_LOOKED_INTO]
        elif kind is dict or kind is SimpleNamespace or not is_library(kind.__module__):
            members = value if kind is dict else getattr(value, "__dict__", {})
            values += itertools.islice(members.values(), 8 * _MOST_LOOKED_INTO)
    return any(issubclass(kind, Iterator) for kind in set(map(type, values)))


def is_tracing() -> bool:
    return getattr(_active, "tracer", None) is not None


@dataclass
class Choices:
    """What earlier attempts have found out about how to trace a function."""

    refused: dict[Site, str] = field(default_factory=dict)  # loops that cannot be lanes, and why
    carried: dict[Hashable, Grad] = field(default_factory=dict)  # storages that lanes pass on
    ragged: set[Hashable] = field(default_factory=set)  # where operands have many shapes
    branching: set[Site | None] = field(default_factory=set)  # where a mask will not do
    detached_apart: set[Site | None] = field(default_factory=set)  # where `detach` must copy
    probes: dict[Any, Any] = field(default_factory=dict)  # for `standins`

    def copy(self) -> "Choices":
        return Choices(*(part.copy() for part in vars(self).values()))


class Tracer:
    """Memory, the log, the running lanes, and what the result will have to be guarded on."""

    BYPASS = (
        "a tensor that has a gradient was overwritten through a detached view or under no_grad, "
        "so eager torch would give its old values' gradient to the new ones",
        "Write to the tensor itself, or to a clone of the detached view.",
    )

    def __init__(self, state: State, choices: Choices, through_numpy: bool, budget: Budget) -> None:
        self.state, self.choices, self.through_numpy = state, choices, through_numpy
        self.budget, self.writes, self._is_alone = budget, effects.Writes(), effects.is_alone()
        self.log, self.nest = Log(), Nest()
        self.host = Host(self.log, self._input_value)
        self.inputs: dict[int, View] = {}  # by position in `state.arrays`
        self.input_ids: dict[int, np.ndarray] = {}
        self.proxies: dict[int, Any] = {}  # of the inputs
        self.steering: dict[int, Site | None] = {}  # inputs whose values control flow has read
        self.cuts: dict[tuple[Site | None, Storage], None] = {}  # where gradients left torch
        self.last_writes: dict[Storage, Site | None] = {}
        self.checks: list[tuple[Frame, np.ndarray, Exception]] = []  # raise if any id is true
        self.shared: list[tuple[np.ndarray, np.ndarray, View, Site | None]] = []
        self.lookups: dict[Hashable, Any] = {}  # for `caches`
        self.handlers = 0  # the `try` and `with` blocks that are open, and might catch an error
        self.unset: dict[torch.dtype, np.ndarray] = {}  # the id of what `torch.empty` holds
        self.leaves: dict[Storage, Site | None] = {}  # that were made to require a gradient
        self.shapes: dict[Hashable, set[Any]] = defaultdict(set)  # of block ops' operands
        self.iterations: Counter[Site] = Counter()
        self.as_lanes: dict[Site, frozenset[str]] = {}  # latest last, with the names they unbind
        self.masked: dict[Site, frozenset[str]] = {}  # the same for each `if` that had masks
        self.failure: CompileError | None = None  # kept, in case the user's code catches it
        self.is_too_large = False  # One iteration at a time would be no smaller.
        self.grad_enabled = torch.is_grad_enabled()
        self.numbers = np.ones(1, np.int32)  # 1, 2, 3, ... for `standins`
        self._constants: dict[Any, np.ndarray] = {}
        self.steps = self.eager_steps = 0  # reads, writes and iterations: ours, and the loop's
        self._masked_values = 0

    def __enter__(self) -> "Tracer":
        _active.tracer = self
        return self

    def __exit__(self, *_: Any) -> None:
        _active.tracer = None
        del self.host  # It refers back, and the log should go without waiting for the collector.

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Run code as it would be outside the trace."""
        _active.tracer = None
        try:
            with without_torch_function():
                yield
        finally:
            _active.tracer = self

    def is_author(self, position: int, key: Hashable) -> bool:
        """Whether a change to one of the state's objects is the function's, or another thread's."""
        return self._is_alone or self.writes.cover(self.state.objects[position], key)

    @property
    def lanes(self) -> int:
        return self.nest.top.size

    def site(self) -> Site | None:
        """The innermost instruction of the user's that is running."""
        frame = user_frame()
        return frame and Site(frame.f_code, frame.f_lasti)

    def last_masked(self) -> Site:
        return next(reversed(self.masked))

    def refuse(self, cause: str, cure: str, site: Site | None = None) -> NoReturn:
        self.nest.unmask()
        self.failure = self.failure or refusal(cause, site or self.site(), cure)
        raise self.failure

    def cuts_gradients(self) -> bool:
        """Whether the function has entered `torch.no_grad`."""
        now = torch.is_grad_enabled()
        if now and not self.grad_enabled:
            self.refuse("the function turns gradients on", "Turn them on around the call instead.")
        return self.grad_enabled and not now

    def read(self, view: View, cells: np.ndarray | None = None) -> tuple[np.ndarray, Grad]:
        """The ids in a view, (lanes, *shape), and their gradient."""
        storage, top = view.storage, self.nest.top
        if view.access is Access.KEEP:
            if self.cuts_gradients():
                view = view._replace(access=Access.CUT)
            elif storage.bypassed:
                self.refuse(*self.BYPASS)
        elif view.detach is not None and not self.cuts_gradients():
            self.note_read(view.detach)
        return self._read(view, cells, top), view.grad

    def note_read(self, detach: Detach) -> None:
        """A detached view cannot hold a gradient of its own, so the next attempt makes a copy."""
        detach.was_read = True
        if detach.was_given_gradient:
            self.choices.detached_apart.add(detach.site)
            raise Restart

    def is_masked(self, storage: Storage) -> bool:
        """Whether a storage comes from outside the side of an `if` that is running."""
        return bool(self.nest.masks) and storage.mask is not self.nest.mask

    def write(
        self, view: View, ids: np.ndarray, grad: Grad, cells: np.ndarray | None = None
    ) -> None:
        storage, top = view.storage, self.nest.top
        if self.is_masked(storage):
            old = self._read(view._replace(access=Access.KEEP), cells, top)
            ids = self._select(spread(ids, old.shape), old, storage.dtype)
        storage.writes += 1
        while storage.copies:
            copy = storage.copies.pop()
            storage.copies += copy.copies
            copy.is_stale, copy.copies = True, []
        self._count_access(view, cells)
        if view.detach is not None and grad is Grad.LIVE and storage.dtype.is_floating_point:
            view.detach.was_given_gradient = True
            if view.detach.was_read and view.detach.depth < top.depth:  # by a later lane, perhaps
                self.note_read(view.detach)
        if view.access is Access.CUT or (view.access is Access.KEEP and self.cuts_gradients()):
            storage.bypassed |= storage.grad is Grad.LIVE
            ids, grad = memory.seen_through(Access.CUT, ids), min(grad, Grad.CUT)
        elif storage.is_leaf:
            raise RuntimeError(
                "a leaf Variable that requires grad is being used in an in-place operation."
            )
        if storage.dtype.is_floating_point:
            storage.grad = max(storage.grad, grad)
            if grad is Grad.LIVE and type(storage.origin) is int:
                self.budget.lift()  # The caller may keep this tensor, and then it has to compile.
        if storage.frame.depth == 0:
            self.last_writes[storage] = self.site()
        if storage.frame.depth == top.depth:
            return memory.write(view, top, ids, cells)
        loop, traffic = self._traffic(storage)
        if traffic.read_directly:
            self.choices.carried[loop.site, storage.origin] = storage.grad
            raise Restart
        traffic.uses.append(Use(top, self.nest.tick(), memory.addresses(view, top, cells), ids))

    def settle(self, loop: Loop, first_event: int) -> bool:
        """End a round of lanes. False if a branch guessed wrongly what they pass each other."""
        for storage, traffic in loop.shared.items():
            reads = [use.alias for use in traffic.uses if use.alias is not None]
            if reads and traffic.weakest < storage.grad:
                self.choices.carried[loop.site, storage.origin] = storage.grad
                raise Restart
            if reads and (storage.bypassed or (self.through_numpy and storage.grad is Grad.CUT)):
                raise Diverged(loop.site, "its iterations pass each other detached values")
        was_right = guesses.settle(loop, self.host, self.log.events[first_event:])
        for outer in self.nest.loops[:-1]:
            outer.has_inner_guess |= loop.has_guessed
        loop.answers, loop.has_guessed = [], False
        if was_right:
            for traffic in loop.shared.values():
                loop.is_sealed |= traffic.commit()
            loop.shared.clear()
        for traffic in loop.shared.values():
            traffic.start_over()
        return was_right

    def new(self, ids: np.ndarray, dtype: torch.dtype, grad: Grad, strides: Any = None) -> View:
        """A new tensor that holds `ids`, (lanes, *shape)."""
        self.check_size(ids.size)
        grad, top = grad if dtype.is_floating_point else Grad.NONE, self.nest.top
        about = top, dtype, grad, self.site(), self.nest.mask
        return memory.allocate(ids, strides, lambda cells: Storage(cells, *about))

    def record(
        self,
        kind: Kind,
        detail: Any,
        operands: Sequence[np.ndarray],
        shape: Sequence[int],
        dtype: torch.dtype,
    ) -> np.ndarray:
        """Log an op on `operands`, each (lanes, ...), and return its ids, (lanes, *shape)."""
        shape = (self.lanes, *shape)
        if self.nest.masks:
            self._masked_values += math.prod(shape)
            if self._masked_values > _MOST_MASKED:
                self.nest.unmask()
        self.check_size(self.log.size + math.prod(shape))
        return self.log.add(
            Event(kind, detail, self.site(), list(operands), shape, dtype, self.log.size)
        )

    def constant(self, values: Tensor) -> np.ndarray:
        """The ids of known values, (lanes, *shape), from those of each lane or of all."""
        ids = self._add_source(Kind.CONSTANT, values.clone(), values.shape, values.dtype)
        return spread(ids, (self.lanes, *ids.shape[1:]))

    def number(self, value: Any, dtype: torch.dtype) -> np.ndarray:
        """The id of one known number, (lanes,)."""
        key = repr(value), dtype
        if key not in self._constants:
            zero = value == 0 and not key[0].startswith("-")
            self._constants[key] = (
                np.array([ZERO], np.int32)
                if zero
                else self._add_source(Kind.CONSTANT, _one_number(value, *key), (1,), dtype)
            )
        return spread(self._constants[key], (self.lanes,))

    def unset_value(self, dtype: torch.dtype) -> np.ndarray:
        """The id of a zero that stands for memory that was never written, (lanes,)."""
        if dtype not in self.unset:
            zero = _one_number(0, "0", dtype)
            self.unset[dtype] = self._add_source(Kind.CONSTANT, zero, (1,), dtype)
        return spread(self.unset[dtype], (self.lanes,))

    def input(self, position: int) -> View:
        """The view of one of the call's arrays. All lanes share it."""
        if position not in self.inputs:
            about, root = self.state.described[position], self.nest.root
            ids = self._add_source(Kind.INPUT, position, (1, *about.shape), about.dtype)
            self.input_ids[position] = ids[0]
            grad = Grad.LIVE if about.differentiable else Grad.NONE
            self.inputs[position] = memory.allocate(
                ids,
                about.strides,
                lambda cells: Storage(
                    cells, root, about.dtype, grad, position, None, about.is_leaf
                ),
            )
        return self.inputs[position]

    def evaluate(self, view: View, *, is_data: bool = False) -> np.ndarray:
        """A tensor's values, (lanes, *shape). The plan is then valid for them alone.

        With `is_data` they are about to leave the trace, so they must not come from a float input.
        """
        self.nest.unmask()
        ids = self._read(view, None, self.nest.top)
        values = self.host.evaluate(ids, view.storage.dtype)
        if guessing := [loop for loop in self.nest.loops if loop.has_guessed]:
            answer = guesses.Answer(self.nest.top, ids & ~CUT, view.storage.dtype, values.copy())
            for loop in guessing:
                loop.answers.append(answer)
        if is_data and self.host.from_floats(ids):
            self.refuse(
                "traced values are handed to code that cannot be traced, which would lose their "
                "gradient",
                "Use the operations that docs/operations.md lists, and keep the values in tensors "
                "or in arrays that the function makes with np.zeros, np.empty or np.full.",
            )
        return values

    def count_iterations(self, site: Site) -> None:
        """Note one iteration of a loop, in each running lane."""
        self.iterations[site] += self.lanes
        self._count_step()

    def check_size(self, count: float) -> None:
        if count > MOST_VALUES:
            self.is_too_large = True
            self.refuse(
                f"the function holds or computes more than the limit of {MOST_VALUES:,} values",
                "Call it on a part of the batch at a time.",
            )
        self.budget.check_values(count)

    def check_iterations(self, count: int) -> None:
        if count > MOST_VALUES:
            self.is_too_large = True
            self.refuse(
                f"this loop makes {count:,} iterations, and the limit is {MOST_VALUES:,}", _SLICE
            )

    def check_steps(self, count: float) -> None:
        if count > MOST_STEPS:
            self.is_too_large = True
            cause = f"tracing needs more than the limit of {MOST_STEPS:,} steps, one after another"
            self.refuse(cause, _SLICE)

    def _read(self, view: View, cells: np.ndarray | None, top: Frame) -> np.ndarray:
        storage = view.storage
        self._count_access(view, cells)
        if storage.frame.depth >= top.depth:
            return memory.read(view, top, cells)
        loop, traffic = self._traffic(storage)
        promised = self.choices.carried.get((loop.site, storage.origin))
        if promised is None and not traffic.uses:
            traffic.read_directly = True
            return memory.read(view, top, cells)
        storage.grad = max(storage.grad, promised or Grad.NONE)
        traffic.weakest = min(traffic.weakest, storage.grad)
        addresses = memory.addresses(view, top, cells)
        ids = self.record(Kind.ALIAS, None, [], addresses.shape[1:], storage.dtype)
        if ids.size:
            alias = self.log.events[-1]
            traffic.uses.append(Use(top, self.nest.tick(), addresses, None, alias, view.access))
            alias.detail = functools.partial(guesses.guess, loop, traffic, traffic.uses[-1])
        return memory.seen_through(view.access, ids)

    def _select(self, ids: np.ndarray, others: Any, dtype: torch.dtype) -> np.ndarray:
        """`ids` where the mask is on, and `others` where it is off."""
        on = self._read(self.nest.masks[-1].condition, None, self.nest.top)
        operands = on.reshape(-1, *[1] * (ids.ndim - 1)), ids, np.asarray(others)
        whole = [spread(x, ids.shape) for x in operands]
        return self.record(Kind.POINTWISE, Rule(BRANCH, (), dtype), whole, ids.shape[1:], dtype)

    def _traffic(self, storage: Storage) -> tuple[Loop, Traffic]:
        loop = self.nest.loops[storage.frame.depth]
        if storage not in loop.shared:
            loop.shared[storage] = Traffic(storage)
        return loop, loop.shared[storage]

    def _add_source(self, kind: Kind, detail: Any, shape: Any, dtype: torch.dtype) -> np.ndarray:
        self.check_size(self.log.size + math.prod(shape))
        return self.log.add(Event(kind, detail, None, [], tuple(shape), dtype, self.log.size))

    def _count_access(self, view: View, cells: np.ndarray | None) -> None:
        view.storage.note_use()
        self.check_size(self.lanes * math.prod(view.shape if cells is None else cells.shape[1:]))
        self._count_step()

    def _count_step(self) -> None:
        self.steps, self.eager_steps = self.steps + 1, self.eager_steps + self.nest.top.size
        self.check_steps(self.steps)
        self.budget.check()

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


@functools.lru_cache(1024)
def _one_number(value: Any, _text: str, dtype: torch.dtype) -> Tensor:
    """One beyond its dtype wraps or overflows, as in torch's arithmetic.

    The text tells apart numbers that compare as equal.
    """
    if isinstance(value, int) and not dtype.is_floating_point:
        return torch.tensor([(value + 2**63) % 2**64 - 2**63], device="cpu").to(dtype)
    return torch.tensor([float(value)], dtype=torch.float64, device="cpu").to(dtype)
