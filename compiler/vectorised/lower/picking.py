"""Compute values for a list of iterations and cells, where all would be far more.

The machine has made every value for all iterations. A `Picker` makes them again from the same
reads, for the list alone, and XLA drops what is then left unused.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from loopgrad.compiler.ir.graphs import Value
from loopgrad.compiler.lowering.calls import is_pointwise
from loopgrad.compiler.lowering.rules.indexing import true_positions
from loopgrad.compiler.vectorised.ir import statements as ir
from loopgrad.compiler.vectorised.ir.formulas import Axis
from loopgrad.compiler.vectorised.ir.statements import Buffer, Name, Place
from loopgrad.compiler.vectorised.lower import calls, lanes, memory
from loopgrad.compiler.vectorised.lower.evaluation import Evaluator
from loopgrad.compiler.vectorised.lower.lanes import Label, Lanes

Picks = Mapping[Label, Lanes]  # for each loop or dimension, its position in each entry of the list


def true_cells(mask: Lanes, capacity: int) -> tuple[Picks, Lanes]:
    """Where a mask holds, and which entries of that list are real."""
    mask, entries = mask.squeezed(), (Axis(capacity, true_cells),)
    places, is_real = true_positions(jnp.ravel(mask.array), capacity)
    found = jnp.unravel_index(places, mask.array.shape)
    picks = {label: Lanes(x, entries) for label, x in zip(mask.labels, found, strict=True)}
    return picks, Lanes(is_real, entries)


def owners(
    mask: Lanes, loop: Axis, own: Mapping[int, Axis]
) -> tuple[Picks, Lanes, dict[Label, Axis]]:
    """The first iteration of a loop in which each cell of a mask holds, and whether there is one.

    The mask's dimensions stay whole, and so get the axes that `own` has for them.
    """
    mask = mask.squeezed()
    whole: dict[Label, Axis] = {dim: own[dim] for dim in mask.labels if isinstance(dim, int)}
    mask, at = mask.renamed(whole), mask.labels.index(loop)
    steps = lax.broadcasted_iota(np.int32, mask.array.shape, at)
    first = jnp.where(mask.array, steps, loop.size).min(at)
    labels = tuple(label for label in mask.labels if label is not loop)
    picks = {dim: Lanes(lax.iota(np.int32, x.size), (x,)) for dim, x in whole.items()}
    picks[loop] = Lanes(jnp.minimum(first, loop.size - 1), labels)
    return picks, Lanes(first < loop.size, labels), whole


class Picker(Evaluator):
    """A dimension that is picked has size one in its values.

    Those `in_order` are picked whole and in order, along an axis, so they need no gather.
    """

    def __init__(
        self, whole: Evaluator, picks: Picks, is_real: Lanes | None = None,
        in_order: Mapping[Label, Axis] | None = None,
    ) -> None:  # fmt: skip
        super().__init__(whole.masked)
        self._whole, self._picks = whole, picks
        self._is_real, self._in_order = is_real, in_order or {}
        self._loops = {label for label in picks if isinstance(label, Axis)}

    def __getitem__(self, name: Name) -> Lanes:
        if name not in self._held:
            assert isinstance(name, Value)
            self._pick(name)
        return super().__getitem__(name)

    def take_for_real(self, mask: Value) -> None:
        """The mask that the list was made from holds just in its real entries."""
        assert self._is_real is not None
        self[mask] = _with_dims(self._is_real, lanes.dims(len(mask.shape)))

    def _pick(self, x: Value) -> None:
        whole, (maker, contents) = self._whole[x], self._whole.sources.get(x, (None, None))
        picked = {label for label, n in whole.sizes.items() if n > 1 and label in self._picks}
        if not picked:
            self[x] = whole
        elif picked <= self._in_order.keys():
            self[x] = _with_dims(
                whole.renamed({dim: self._in_order[dim] for dim in picked}), sorted(picked)
            )
        elif isinstance(maker, ir.Read) and contents is not None:
            self[x] = self._read(contents, maker.place)
        elif isinstance(maker, ir.Counted):
            self[x] = self.count(maker.formula, whole.array.dtype)
        elif isinstance(maker, ir.Apply) and picked >= self._loops and self._is_cheap(maker, whole):
            self._apply_again(maker)
        else:
            self[x] = self._read(whole, Place.whole(Buffer(x.shape, x.meta.dtype, ())))

    def _is_cheap(self, x: ir.Apply, result: Lanes) -> bool:
        """An op that mixes cells needs all of them, and an operand may be far larger than it."""
        if is_pointwise(x.call.op):
            return True
        own = (y for y in x.operands if self._loops & {*self._whole[y].axes})
        entries = max(y.array.size for y in self._picks.values())
        is_small = all(
            y.size * entries <= max(result.array.size, self._whole[y].array.size) for y in own
        )
        return is_small and len(self._loops) == len(self._picks)

    def _apply_again(self, x: ir.Apply) -> None:
        (out, *others), has_masked_gradient = x.call.outs, x in self.masked
        for y in x.operands:
            self[y]
        if len(self._loops) == len(self._picks):
            return self.apply(x)
        shape = (1 if dim in self._picks else n for dim, n in enumerate(out.shape, -len(out.shape)))
        call = dataclasses.replace(x.call, outs=(Value(out.meta.shaped(shape)), *others))
        found = calls.pointwise(call, [self[y] for y in x.operands], has_masked_gradient)
        self[out] = found[0]
        if x.fault is not None:
            self[x.fault] = found[1]
        return None

    def _read(self, contents: Lanes, place: Place) -> Lanes:
        context, place = self.within(place)
        return memory.read(contents, place, context, in_rows=False)

    def within(self, place: Place) -> tuple[memory.Surroundings, Place]:
        """A view's picked dimensions turn into loops that are picked."""
        own = dict(zip(lanes.dims(len(place.axes)), place.axes, strict=True))
        picks: Picks = {
            own.get(label, label): x  # type: ignore[arg-type]
            for label, x in self._picks.items()
            if isinstance(label, Axis) or (label in own and own[label].size > 1)
        }

        # An index has no dimensions of its own, and may have tables over the view's axes.
        counter = self if picks.keys() == self._picks.keys() else Picker(self._whole, picks)
        axes = tuple(Axis(1) if axis in picks else axis for axis in place.axes)
        picked = {*picks, *(label for x in picks.values() for label in x.labels)}
        context = memory.Surroundings(counter.count, (), lambda _: None, picked)
        return context, dataclasses.replace(place, axes=axes)

    def among_groups(self, place: Place, kind: str) -> memory.Surroundings:
        """For a write whose view has the axes that are picked `in_order`, and keeps them."""
        counter = Picker(self._whole, {loop: self._picks[loop] for loop in self._loops})
        moving = {*place.buffer.loops, *(axis for x in place.index for axis in x.axes)}
        moving.update(axis for x in place.values for axis in self._whole[x].axes)
        picked = {*self._loops, *(label for x in self._picks.values() for label in x.labels)}
        is_plain = kind == "set" and moving.isdisjoint(self._loops)
        return memory.Surroundings(counter.count, (), lambda _: None, () if is_plain else picked)

    def position(self, axis: Axis, dtype: Any) -> Lanes:
        return self._picks[axis] if axis in self._picks else super().position(axis, dtype)

    def table(self, array: Any, labels: tuple[Label, ...]) -> Lanes:
        whole, nothing = Lanes(array, labels), Place.whole(Buffer((), torch.int64, ()))
        return whole if self._loops.isdisjoint(labels) else self._read(whole, nothing)


def _with_dims(x: Lanes, dims: Sequence[Any]) -> Lanes:
    """With further dimensions, of size one."""
    return Lanes(x.array.reshape(*x.array.shape, *[1] * len(dims)), (*x.labels, *dims))
