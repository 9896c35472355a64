"""One attempt at running the user's function on proxies."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np

from loopgrad.compiler.budget import Budget
from loopgrad.compiler.elements.tracing.choices import Choices
from loopgrad.compiler.elements.tracing.frames import Diverged, Frame, Loop, Nest, Restart
from loopgrad.compiler.elements.tracing.heap import Heap
from loopgrad.compiler.elements.tracing.host import Host
from loopgrad.compiler.elements.tracing.inputs import Inputs
from loopgrad.compiler.elements.tracing.journal import Journal
from loopgrad.compiler.elements.tracing.limits import Limits
from loopgrad.compiler.elements.tracing.memory import Grad, Storage, View
from loopgrad.compiler.errors import CompileError, Site
from loopgrad.compiler.guards import effects
from loopgrad.compiler.guards.state import State
from loopgrad.interop.torch_internals import without_torch_function

_active = threading.local()

# What a library's function does to proxies, from its name, the real function, args and kwargs.
Library = Callable[["Tracer", str, Callable[..., Any], Sequence[Any], dict[str, Any]], Any]


def current() -> "Tracer":
    """The tracer of this thread, for code that Python calls with no way to pass it in."""
    tracer = getattr(_active, "tracer", None)
    if tracer is None:
        raise CompileError("A traced tensor was kept after its compiled function had returned.")
    return tracer


def is_tracing() -> bool:
    return getattr(_active, "tracer", None) is not None


class Libraries(NamedTuple):
    """Where proxies send their operators and methods."""

    torch: Library
    numpy: Library


@dataclass
class Findings:
    """What has to be looked at again once the function has returned."""

    # Where gradients left torch.
    cuts: dict[tuple[Site | None, Storage], None] = field(default_factory=dict)
    # Each call raises the exception if any of the ids is true.
    checks: list[tuple[Frame, np.ndarray, Exception]] = field(default_factory=list)
    # A NumPy array, a copy of it, and the tensor that was made on its memory.
    shared: list[tuple[np.ndarray, np.ndarray, View, Site | None]] = field(default_factory=list)
    # The tensors that were made to require a gradient.
    leaves: dict[Storage, Site | None] = field(default_factory=dict)
    # The tensors whose `.data` was taken.
    by_data: set[Storage] = field(default_factory=set)
    # What `caches` has lent.
    lookups: dict[Hashable, Any] = field(default_factory=dict)
    # The shapes that the operands of each line's op have had.
    shapes: dict[Hashable, set[Hashable]] = field(default_factory=lambda: defaultdict(set))


class Tracer:
    """The parts of an attempt, and the two jobs that need several of them."""

    def __init__(
        self,
        state: State,
        choices: Choices,
        libraries: Libraries,
        through_numpy: bool,
        budget: Budget,
    ) -> None:
        self.state, self.choices, self.libraries = state, choices, libraries
        self.through_numpy = through_numpy
        self.nest = Nest()
        self.limits = Limits(self.nest, budget)
        self.journal = Journal(self.nest, self.limits)
        self.heap = Heap(self.nest, self.journal, self.limits, choices)
        self.inputs = Inputs(state, self.nest.root, self.journal, self.limits)
        self.host = Host(self.journal.log, self.inputs.value)
        self.writes = effects.Writes(state.objects)
        self.findings = Findings()
        self.cell_numbers = np.ones(1, np.int32)  # 1, 2, 3, ... for `standins`

    def __enter__(self) -> "Tracer":
        _active.tracer = self
        return self

    def __exit__(self, *_: object) -> None:
        _active.tracer = None
        del self.host  # Its values are large, and no later pass reads them.

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Run code as it would be outside the trace."""
        _active.tracer = None
        try:
            with without_torch_function():
                yield
        finally:
            _active.tracer = self

    @property
    def lanes(self) -> int:
        return self.nest.top.size

    def refuse(self, cause: str, cure: str, site: Site | None = None) -> NoReturn:
        self.limits.refuse(cause, cure, site)

    def evaluate(self, view: View, *, is_data: bool = False) -> np.ndarray:
        """A tensor's values, (lanes, *shape). The plan is then valid for them alone.

        With `is_data` they are about to leave the trace, so they must not come from a float input.
        """
        self.nest.unmask()
        ids = self.heap.ids_in(view)
        values = self.host.evaluate(ids, view.storage.dtype)
        if is_data and self.host.from_floats(ids):
            self.refuse(
                "traced values are handed to code that cannot be traced, which would lose their "
                "gradient",
                "Use the operations that docs/operations.md lists, and keep the values in tensors "
                "or in arrays that the function makes with np.zeros, np.empty or np.full.",
            )
        return values

    def settle(self, loop: Loop) -> None:
        """End a loop of lanes, and find what they have passed each other."""
        for storage, traffic in loop.shared.items():
            reads = [use.alias for use in traffic.uses if use.alias is not None]
            if reads and traffic.weakest < storage.grad:
                self.choices.carried[loop.site, storage.origin] = storage.grad
                raise Restart
            if reads and (storage.bypassed or (self.through_numpy and storage.grad is Grad.CUT)):
                raise Diverged(loop.site, "its iterations pass each other detached values")
        for traffic in loop.shared.values():
            traffic.resolve()
            traffic.commit()
        loop.shared.clear()
