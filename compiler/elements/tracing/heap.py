"""Make, read and write traced tensors, under the running lanes, masks and grad mode.

`memory` knows where a view's cells are. This module knows what an access means: a lane's write
to a tensor from outside its loop waits, and a write under a mask selects.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch

from loopgrad.compiler.elements.ir.ids import spread
from loopgrad.compiler.elements.ir.log import BRANCH, Kind, Rule
from loopgrad.compiler.elements.tracing import memory
from loopgrad.compiler.elements.tracing.choices import Choices
from loopgrad.compiler.elements.tracing.frames import Frame, Loop, Nest, Restart
from loopgrad.compiler.elements.tracing.journal import Journal
from loopgrad.compiler.elements.tracing.limits import Limits
from loopgrad.compiler.elements.tracing.memory import Access, Detach, Grad, Storage, View
from loopgrad.compiler.elements.tracing.resolve import Traffic, Use
from loopgrad.compiler.elements.tracing.stack import running_site
from loopgrad.compiler.errors import Site

BYPASS = (
    "a tensor that has a gradient was overwritten through a detached view or under no_grad, "
    "so eager torch would give its old values' gradient to the new ones",
    "Write to the tensor itself, or to a clone of the detached view.",
)


class Heap:
    def __init__(self, nest: Nest, journal: Journal, limits: Limits, choices: Choices) -> None:
        self._nest, self._journal, self._limits, self._choices = nest, journal, limits, choices
        self.grad_enabled = torch.is_grad_enabled()  # at the start of the call
        # For an input with a gradient, the masks that it is read under. None if it is without one.
        self.masked_reads: dict[Storage, list[tuple[Frame, np.ndarray]] | None] = {}
        self.last_writes: dict[Storage, Site | None] = {}

    def new(
        self, ids: np.ndarray, dtype: torch.dtype, grad: Grad, strides: Sequence[int] | None = None
    ) -> View:
        """A new tensor that holds `ids`, (lanes, *shape)."""
        self._limits.check_size(ids.size)
        grad, top = grad if dtype.is_floating_point else Grad.NONE, self._nest.top
        about = top, dtype, grad, running_site(), self._nest.mask
        return memory.allocate(ids, strides, lambda cells: Storage(cells, *about))

    def read(self, view: View, cells: np.ndarray | None = None) -> tuple[np.ndarray, Grad]:
        """The ids in a view, (lanes, *shape), and their gradient."""
        storage = view.storage
        if view.access is Access.KEEP:
            if self.cuts_gradients():
                view = view._replace(access=Access.CUT)
            elif storage.bypassed:
                self._limits.refuse(*BYPASS)
        elif view.detach is not None and not self.cuts_gradients():
            self.note_read(view.detach)
        is_input = type(storage.origin) is int and view.grad is Grad.LIVE
        if is_input and (reads := self.masked_reads.setdefault(storage, [])) is not None:
            if self._nest.masks:
                reads.append((self._nest.top, self.ids_in(self._nest.masks[-1].condition)))
            else:
                self.masked_reads[storage] = None
        return self.ids_in(view, cells), view.grad

    def ids_in(self, view: View, cells: np.ndarray | None = None) -> np.ndarray:
        """As `read`, for a use through which no gradient passes."""
        storage, top = view.storage, self._nest.top
        self._count_access(view, cells)
        if storage.frame.depth >= top.depth:
            return memory.read(view, top, cells)
        loop, traffic = self._traffic(storage)
        promised = self._choices.carried.get((loop.site, storage.origin))
        if promised is None and not traffic.uses:
            traffic.read_directly = True
            return memory.read(view, top, cells)
        storage.grad = max(storage.grad, promised or Grad.NONE)
        traffic.weakest = min(traffic.weakest, storage.grad)
        addresses = memory.addresses(view, top, cells)
        ids = self._journal.record(Kind.ALIAS, None, [], addresses.shape[1:], storage.dtype)
        if ids.size:
            alias = self._journal.log.events[-1]
            traffic.uses.append(Use(top, self._nest.tick(), addresses, None, alias, view.access))
            alias.detail = loop.site
        return memory.seen_through(view.access, ids)

    def write(
        self, view: View, ids: np.ndarray, grad: Grad, cells: np.ndarray | None = None
    ) -> None:
        storage, top = view.storage, self._nest.top
        if self.is_masked(storage):
            old = self.ids_in(view._replace(access=Access.KEEP), cells)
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
                # The caller may keep this tensor, and then the function has to compile.
                self._limits.budget.lift()
        if storage.frame.depth == 0:
            self.last_writes[storage] = running_site()
        if storage.frame.depth == top.depth:
            return memory.write(view, top, ids, cells)
        loop, traffic = self._traffic(storage)
        if traffic.read_directly:
            self._choices.carried[loop.site, storage.origin] = storage.grad
            raise Restart
        traffic.uses.append(Use(top, self._nest.tick(), memory.addresses(view, top, cells), ids))

    def cuts_gradients(self) -> bool:
        """Whether the function has entered `torch.no_grad`."""
        now = torch.is_grad_enabled()
        if now and not self.grad_enabled:
            self._limits.refuse(
                "the function turns gradients on", "Turn them on around the call instead."
            )
        return self.grad_enabled and not now

    def note_read(self, detach: Detach) -> None:
        """A detached view cannot hold a gradient of its own, so the next attempt makes a copy."""
        detach.was_read = True
        if detach.was_given_gradient:
            self._choices.detached_apart.add(detach.site)
            raise Restart

    def is_masked(self, storage: Storage) -> bool:
        """Whether a storage comes from outside the side of an `if` that is running."""
        return bool(self._nest.masks) and storage.mask is not self._nest.mask

    def _select(self, ids: np.ndarray, others: np.ndarray, dtype: torch.dtype) -> np.ndarray:
        """`ids` where the mask is on, and `others` where it is off."""
        on = self.ids_in(self._nest.masks[-1].condition)
        operands = on.reshape(-1, *[1] * (ids.ndim - 1)), ids, others
        whole = [spread(x, ids.shape) for x in operands]
        return self._journal.record(
            Kind.POINTWISE, Rule(BRANCH, (), dtype), whole, ids.shape[1:], dtype
        )

    def _traffic(self, storage: Storage) -> tuple[Loop, Traffic]:
        loop = self._nest.loops[storage.frame.depth]
        if storage not in loop.shared:
            loop.shared[storage] = Traffic(storage)
        return loop, loop.shared[storage]

    def _count_access(self, view: View, cells: np.ndarray | None) -> None:
        view.storage.note_use()
        count = self._nest.top.size * math.prod(view.shape if cells is None else cells.shape[1:])
        self._limits.count_values(count)
        self._limits.check_size(count)
        self._limits.count_step()
