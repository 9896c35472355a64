"""What each tensor holds at each moment, when tensors share memory and are written to."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from loopgrad.compiler.errors import Site
from loopgrad.compiler.ir import primitives as p
from loopgrad.compiler.ir.graphs import Graph, Meta, Op, Value, operands
from loopgrad.compiler.recorded.pure.boxes import Box, Piece, Pieces, within


@dataclass(eq=False)
class Store:
    """A block of memory."""

    value: Value  # but for what waits
    version: int = 0
    is_live: bool = False  # It may have a gradient.
    frozen: str | None = None  # why it may not be written to
    waiting: list["_Waiting"] = field(default_factory=list)  # each in a view of the one before


@dataclass(eq=False, slots=True)
class Alias:
    """A tensor: a whole store, or a view of another tensor."""

    store: Store
    meta: Meta
    parent: "Alias | None" = None
    op: Op | None = None
    args: tuple[Any, ...] = ()  # of `op`, after the parent
    key: Hashable = ()  # equal for views that were made in the same way
    part: "_Part | None" = None
    value: Value | None = None
    version: int = -1  # of the store, when it had that value

    def lineage(self) -> list["Alias"]:
        """From itself to the whole store."""
        nodes = [self]
        while (parent := nodes[-1].parent) is not None:
            nodes.append(parent)
        return nodes


class _Part(NamedTuple):
    """What a chain of slices has picked from `owner`."""

    owner: Alias
    box: Box
    axes: tuple[int, ...]  # the owner's that are left


class _Waiting(NamedTuple):
    owner: Alias
    before: Value
    pieces: Pieces


class Memory:
    """It adds to a graph the calls that reads and writes come to."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.site: Site | None = None
        self._keys: dict[Hashable, int] = {}

    def emit(self, op: Op, args: tuple[Any, ...], meta: Meta) -> Value:
        return self.graph.emit(op, args, meta, self.site)

    def whole(self, value: Value) -> Alias:
        return Alias(Store(value), value.meta, value=value, version=0)

    def view(self, parent: Alias, op: Op, args: tuple[Any, ...], meta: Meta) -> Alias:
        key = self._keys.setdefault((parent.key, op, args), len(self._keys))
        node = Alias(parent.store, meta, parent, op, args, key)
        if op in (p.SELECT, p.NARROW) and not operands(args):
            shape = parent.meta.shape
            owner, box, axes = parent.part or (parent, map(range, shape), range(len(shape)))
            spans, left, (dim, start, *extent) = [*box], [*axes], args
            length, step = extent or (1, 1)
            axis = left[dim] if extent else left.pop(dim)
            spans[axis] = spans[axis][start : start + length * step : step]
            node.part = _Part(owner, tuple(spans), tuple(left))
        return node

    def read(self, node: Alias) -> Value:
        if node.version != node.store.version or node.value is None:
            node.value = self._compute(node)
            node.version = node.store.version
        return node.value

    def write(self, node: Alias, value: Value) -> None:
        if 0 in node.meta.shape:
            return
        store, parent = node.store, node.parent
        self._settle(node)
        if parent is None:
            store.value = value
        elif node.part is not None:
            owner = node.part.owner
            if not store.waiting or store.waiting[-1].owner.key != owner.key:
                before = self.read(owner)
                store.waiting.append(_Waiting(owner, before, Pieces(owner.meta.shape)))
            store.waiting[-1].pieces.add(Piece(node.part.box, value))
        else:
            self.write(parent, self._seen_from_parent(node, parent, value))
        store.version += 1

    def reshape(self, value: Value, shape: tuple[int, ...]) -> Value:
        is_same = value.shape == shape
        return value if is_same else self.emit(p.RESHAPE, (value, shape), value.meta.shaped(shape))

    def _compute(self, node: Alias) -> Value:
        self._settle(node)
        if node.parent is None:
            return node.store.value
        waiting, part = node.store.waiting, node.part
        if part and waiting and waiting[-1].owner.key == part.owner.key and all(part.box):
            _, before, pieces = waiting[-1]
            if not pieces.touch(part.box):
                return self._cut(before, part.box, node.meta)
            if (piece := pieces.holder(part.box)) is not None:
                if piece.box == part.box:
                    return self.reshape(piece.value, node.meta.shape)
                value = self.reshape(piece.value, tuple(map(len, piece.box)))
                return self._cut(value, within(part.box, piece.box), node.meta)
        assert node.op is not None
        return self.emit(node.op, (self.read(node.parent), *node.args), node.meta)

    def _cut(self, value: Value, box: Box, meta: Meta) -> Value:
        for dim, span in enumerate(box):
            if len(span) < value.shape[dim]:
                shape = *value.shape[:dim], len(span), *value.shape[dim + 1 :]
                args = value, dim, span.start, len(span), span.step if len(span) > 1 else 1
                value = self.emit(p.NARROW, args, meta.shaped(shape))
        return self.reshape(value, meta.shape)

    def _settle(self, node: Alias) -> None:
        """Carry out the writes that wait anywhere but above this tensor."""
        waiting = node.store.waiting
        above = {x.key for x in node.lineage()[1:]} if waiting else ()
        while waiting and waiting[-1].owner.key not in above:
            owner, before, pieces = waiting.pop()
            boxes, values = zip(*pieces, strict=True)
            extents = tuple(tuple((len(s), s.step if len(s) > 1 else 1) for s in b) for b in boxes)
            starts = tuple(span.start for box in boxes for span in box)
            layout = p.Layout(owner.meta, extents, pieces.overlap)
            args = None if pieces.cover_all else before, values, starts, layout
            self.write(owner, self.emit(p.PUT, args, owner.meta))

    def _seen_from_parent(self, node: Alias, parent: Alias, value: Value) -> Value:
        if node.op is p.RESHAPE:
            return self.reshape(value, parent.meta.shape)
        if node.op is p.PERMUTE:
            order = tuple(map(node.args[0].index, range(len(node.args[0]))))
            return self.emit(p.PERMUTE, (value, order), parent.meta)
        if node.op is not p.DETACH:
            args = self.read(parent), value, node.op, *node.args
            return self.emit(p.WRITE_THROUGH, args, parent.meta)
        if node.store.is_live:
            return self.emit(p.OVERWRITE, (self.read(parent), value), parent.meta)
        return value
