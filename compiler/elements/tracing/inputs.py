"""The call's own arrays, as far as the trace has used them."""

from typing import Any

import numpy as np
from torch import Tensor

from loopgrad.compiler.elements.ir.log import Kind
from loopgrad.compiler.elements.tracing import memory
from loopgrad.compiler.elements.tracing.frames import Frame
from loopgrad.compiler.elements.tracing.journal import Journal
from loopgrad.compiler.elements.tracing.limits import Limits
from loopgrad.compiler.elements.tracing.memory import Grad, Storage, View
from loopgrad.compiler.elements.tracing.stack import running_site
from loopgrad.compiler.errors import Site
from loopgrad.compiler.guards.state import State


class Inputs:
    """Each is known by its position in `state.arrays`."""

    def __init__(self, state: State, root: Frame, journal: Journal, limits: Limits) -> None:
        self._state, self._root, self._journal, self._limits = state, root, journal, limits
        self.views: dict[int, View] = {}
        self.ids: dict[int, np.ndarray] = {}  # which they held at the start
        self.proxies: dict[int, Any] = {}
        self.steering: dict[int, Site | None] = {}  # those whose values an index or a branch read

    def view(self, position: int) -> View:
        """The whole of one array. All lanes share it."""
        if position not in self.views:
            about = self._state.described[position]
            ids = self._journal.source(Kind.INPUT, position, (1, *about.shape), about.dtype)
            self.ids[position] = ids[0]
            grad = Grad.LIVE if about.differentiable else Grad.NONE
            self.views[position] = memory.allocate(
                ids,
                about.strides,
                lambda cells: Storage(
                    cells, self._root, about.dtype, grad, position, None, about.is_leaf
                ),
            )
        return self.views[position]

    def value(self, position: int) -> Tensor:
        """One array's real values. The plan is then valid for them alone."""
        self.steering.setdefault(position, running_site())
        value = self._state.value(position)
        if value is None:
            self._limits.refuse(
                f"an index or a branch depends on the values in `{self._state.paths[position]}`, "
                "which are not known under this transform",
                "Use torch.where in place of the branch, or pass the indices as a NumPy array.",
            )
        return value
