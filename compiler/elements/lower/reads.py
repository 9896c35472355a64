"""From a table of places to the step that reads it."""

import numpy as np
import torch

from loopgrad.compiler.elements.ir.ids import CUT, FIRST, PAD, ZERO, without_broadcasts
from loopgrad.compiler.elements.ir.rules import as_numpy
from loopgrad.compiler.elements.lower.steps import Fetch, Fixed, Given, Step
from loopgrad.compiler.elements.lower.tables import EMPTY, Read, plan_read
from loopgrad.compiler.elements.schedule.stages import Node, Sizes


class Reader:
    """Notes the nodes and dtypes that are read, and collects the tables of a padded program."""

    def __init__(self, nodes: list[Node], sizes: Sizes) -> None:
        self.nodes, self.sizes = nodes, sizes
        self.needed: set[Node] = set()
        self.dtypes: set[torch.dtype] = set()
        self.tables: list[np.ndarray] = []
        self.entries = 0  # of the tables that are part of the program
        self._length = 0
        # Which node has each place, after two that stand for zero and for padding.
        lengths = [*[1] * FIRST, *(node.size for node in nodes)]
        self._owners = np.repeat(np.arange(len(lengths), dtype=np.int16), lengths)

    def table(self, table: np.ndarray) -> Given | Fixed:
        """A table that is used as it is."""
        if not self.sizes.padded:
            self.entries += table.size
            return Fixed(table)
        return self._given(table)

    def _given(self, table: np.ndarray) -> Given:
        self.tables.append(table.ravel())
        self._length += table.size
        return Given(self._length - table.size, table.shape)

    def only_source(self, table: np.ndarray) -> Node | None:
        """The node that has all of a table's places, if one does and none is cut."""
        low, high = (table.min(), table.max()) if table.size else (0, 0)
        if low < FIRST or high >= CUT or self._owners[low] != self._owners[high]:
            return None
        return self.nodes[self._owners[low] - FIRST]

    def read(
        self, table: np.ndarray, dtype: torch.dtype, fill: float = 0, is_result: bool = False
    ) -> tuple[Step, str]:
        """The step that reads a table in some dtype, with `fill` as its padding, and how."""
        self.dtypes.add(dtype)
        numbers, sources, local = self._sources(without_broadcasts(table), fill)
        known = [node.values.to(dtype) for node, _ in sources if node.values is not None]
        if len(known) == len(sources) and not self.sizes.padded:
            ends = torch.tensor(numbers, dtype=dtype), torch.zeros(1, dtype=dtype)
            if local.size and (local == local.flat[0]).all():
                local = local.flat[:1].reshape((1,) * local.ndim)
            return Fixed(as_numpy(torch.cat([ends[0], *known, ends[1]]))[local], dtype), "constants"
        self.needed.update(node for node, _ in sources)
        pick = self._given(local) if self.sizes.padded else plan_read(local, is_result)
        if isinstance(pick, Read) and pick.gather is not None:
            self.entries += pick.gather.index.size
        how = "a gather whose table comes with the call" if self.sizes.padded else str(pick)
        return Fetch(numbers, tuple((node.first, cut) for node, cut in sources), pick, dtype), how

    def _sources(
        self, table: np.ndarray, fill: float
    ) -> tuple[tuple[float, ...], list[tuple[Node, bool]], np.ndarray]:
        """What a table reads, and its places in the join of that."""
        if not self.sizes.padded and (node := self.only_source(table)) is not None:
            return (), [(node, False)], np.asarray(table - node.first)
        if self.sizes.padded and table.size:
            # As unsigned numbers, zero and padding come last.
            low, high = (table - FIRST).view(np.uint32).min() + np.int64(FIRST), table.max()
            if low <= high < CUT and self._owners[low] == self._owners[high]:
                node = self.nodes[self._owners[low] - FIRST]
                shifted = np.maximum(table - (node.first - FIRST), np.minimum(table, PAD))
                return (0, fill), [(node, False)], np.asarray(shifted)
        count, has_cuts = FIRST + len(self.nodes), table.max(initial=0) >= CUT
        places = table & ~CUT if has_cuts else table
        which = self._owners.take(places).astype(np.intp)
        if has_cuts:
            which = which + count * ((table >= CUT) & (places >= FIRST))
        present = np.flatnonzero(np.bincount(which.ravel())).tolist()
        shifts, numbers = np.zeros(2 * count, np.int32), (0, fill)
        if not self.sizes.padded:
            numbers = (fill,) * bool(fill and PAD in present)  # type: ignore[assignment]
            shifts[[ZERO, PAD]] = EMPTY - ZERO, (0 if numbers else EMPTY) - PAD
        sources, size = [], len(numbers)
        for owner in (owner for owner in present if owner >= FIRST):
            node = self.nodes[owner % count - FIRST]
            sources.append((node, owner >= count))
            shifts[owner], size = size - node.first, size + node.size
        return numbers, sources, np.asarray(places + shifts.take(which))
