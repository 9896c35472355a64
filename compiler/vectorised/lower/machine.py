"""Run ordered statements in JAX."""

import functools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from loopgrad.compiler.errors import Site
from loopgrad.compiler.ir.graphs import Value
from loopgrad.compiler.lowering import exact
from loopgrad.compiler.lowering.calls import in_jax
from loopgrad.compiler.lowering.scans.residuals import recomputed
from loopgrad.compiler.vectorised.ir import statements as ir
from loopgrad.compiler.vectorised.ir.formulas import Axis, count
from loopgrad.compiler.vectorised.ir.statements import Name, Scan, Statement, Unfit
from loopgrad.compiler.vectorised.lower import lanes, memory
from loopgrad.compiler.vectorised.lower.evaluation import Evaluator, Product
from loopgrad.compiler.vectorised.lower.lanes import Label, Lanes
from loopgrad.compiler.vectorised.lower.picking import Picker, owners, true_cells

MOST_VALUES = 1 << 28  # in one array, unless an input is about as large
_FEW = 4  # A gather costs about this many times as much as a slice.


@dataclass(eq=False)
class Routine:
    """A function of the arrays at `inputs`, and then of any values that are `given`.

    After its outputs come a vector for the checks that are uses, and one for the others.
    """

    body: list[Statement | Scan]
    inputs: list[int]
    outputs: list[Value]
    checks: list[ir.Check]
    masked: Collection[Statement]
    notes: dict[tuple[Site | None, str], None] = field(default_factory=dict)
    given: Sequence[Value] = ()
    # By mask: the most cells that it has, or the loop among whose iterations it shares them out.
    sparse: Mapping[Value, int | Axis] = field(default_factory=dict)

    @functools.cached_property
    def scattered(self) -> set[Value]:
        """What several scatters are made from. Each would transpose its own share."""
        statements, counts = ir.flattened(self.body), Counter[Value]()
        for write in (x for x in statements if isinstance(x, ir.Write) and x.place.values):
            sources = {write.value}
            for x in reversed(statements):
                if isinstance(x, ir.Apply) and not sources.isdisjoint(x.gives):
                    sources.update(y for y in x.operands if y.shape == write.value.shape)
            counts.update(sources)
        return {x for x, n in counts.items() if n > 1}

    def __call__(self, *arrays: Array) -> list[Array]:
        machine = Machine(self, dict(zip((*self.inputs, *self.given), arrays, strict=False)))
        machine.run(self.body)
        outputs = [machine[x].aligned(lanes.dims(len(x.shape))) for x in self.outputs]
        uses = [jnp.any(machine[x.value].array) for x in self.checks if x.is_use]
        flags = [_flag(x, machine[x.value].array) for x in self.checks if not x.is_use]
        return [*map(jnp.asarray, outputs), *(jnp.stack(x) for x in (uses, flags) if x)]


def _flag(check: ir.Check, array: Any) -> Array:
    """Zero if a check holds, and otherwise its greatest value, unless one is negative."""
    array = jnp.asarray(array)
    if check.most is not None:
        cells = jnp.sum(array, dtype=np.int32).astype(int)
        return jnp.where(cells > check.most, cells, 0)
    if array.dtype == bool:
        return array.any().astype(int)
    array = array.astype(int)  # Unsigned, the negative ones come last, so one reduction will do.
    return lax.bitcast_convert_type(array.astype(np.dtype(f"u{array.itemsize}")).max(), array.dtype)


class Machine(Evaluator):
    """It adds buffers, and runs a scan's iterations one after another."""

    def __init__(self, routine: Routine, arrays: dict[Any, Array]) -> None:
        super().__init__(routine.masked)
        self._routine, self._arrays = routine, arrays
        self._most = max([MOST_VALUES, *(2 * x.size for x in arrays.values())])
        self._rows: dict[Name, tuple[Value, Axis]] = {}  # what stacks a value along a loop
        self._pickers: dict[Value, Picker] = {}
        self._steps: dict[Axis, Array] = {}  # the running iteration of each open scan

    def __setitem__(self, name: Name, x: Lanes) -> None:
        if x.array.size * count(self._steps) > self._most and not isinstance(name, ir.Buffer):
            raise Unfit(
                f"it would hold more than {self._most:,} values at once",
                "Call it on a part of the batch at a time.",
            )
        self._held[name] = x

    def run(self, body: Sequence[Statement | Scan]) -> None:
        for x in body:
            getattr(self, f"_on_{type(x).__name__.lower()}")(x)
            if isinstance(x, ir.Read | ir.Apply | ir.Counted) and not self._steps:
                contents = self[x.place.buffer] if isinstance(x, ir.Read) else None
                self.sources |= {y: (x, contents) for y in x.gives if y not in self._routine.given}
            for y in self._routine.given:
                if isinstance(x, Statement) and y in x.gives:
                    self[y] = Lanes(self._arrays[y], lanes.dims(len(y.shape)))
                    self._rows.pop(y, None)

    def _note(self, x: Statement, text: str) -> None:
        self._routine.notes[x.site, text] = None

    def _context(self, x: Statement) -> memory.Surroundings:
        return memory.Surroundings(self.count, self._steps, functools.partial(self._note, x))

    def table(self, array: Any, labels: tuple[Label, ...]) -> Lanes:
        if not any(label in self._steps for label in labels):
            return Lanes(array, labels)
        index = tuple(self._steps.get(label, slice(None)) for label in labels)  # type: ignore[arg-type]
        return Lanes(jnp.asarray(array)[index], tuple(x for x in labels if x not in self._steps))

    def position(self, axis: Axis, dtype: Any) -> Lanes:
        return (
            Lanes(self._steps[axis], ()) if axis in self._steps else super().position(axis, dtype)
        )

    def _on_given(self, x: ir.Given) -> None:
        """An input that is overwritten unread is not passed."""
        array = self._arrays.get(x.position)
        array = jnp.zeros(x.out.shape, in_jax(x.out.meta.dtype)) if array is None else array
        self[x.out] = Lanes(array, lanes.dims(len(x.out.shape)))

    def _on_known(self, x: ir.Known) -> None:
        values = x.values.astype(in_jax(x.out.meta.dtype))
        self[x.out] = self.table(values, (*x.axes, *lanes.dims(len(x.out.shape))))

    def _on_counted(self, x: ir.Counted) -> None:
        self[x.out] = self.count(x.formula, in_jax(x.out.meta.dtype))

    def _on_make(self, x: ir.Make) -> None:
        zeros = Lanes(jnp.zeros(x.out.shape, in_jax(x.out.dtype)), lanes.dims(len(x.out.shape)))
        self[x.out] = zeros if x.value is None else self[x.value]
        if x.value in self._rows:
            self._rows[x.out] = self._rows[x.value]

    def _on_read(self, x: ir.Read) -> None:
        in_rows = x.out in self._routine.scattered and x.out.size > 1 and not self._steps
        self[x.out] = memory.read(self[x.place.buffer], x.place, self._context(x), in_rows)
        if x.place.is_whole and x.place.buffer in self._rows:
            self._rows[x.out] = self._rows[x.place.buffer]

    def _on_apply(self, x: ir.Apply) -> None:
        """Where few rows are taken from those that a loop has made, only they are computed."""
        self.apply(x)
        if x.call.op.name != "index" or x.operands[0] not in self._rows or self._steps:
            return
        (rows, (index, *others)), (out,) = x.call.args, x.call.outs
        value, loop = self._rows[rows]
        if not others and len(index.shape) == 1 and _FEW * index.size <= loop.size:
            entries = Axis(index.size)
            places = self[index].renamed({-1: entries})
            picked = Lanes((places.array % loop.size).astype(np.int32), places.labels)
            found = Picker(self, {loop: picked})[value]
            found = found.spread(lanes.layout([found], {entries: entries.size}))
            self[out] = found.renamed({entries: -len(out.shape)})

    def _on_write(self, x: ir.Write) -> None:
        self._rows.pop(x.place.buffer, None)
        if x.kind == "set" and x.mask is None and not self._steps and _stacks(x):
            self._rows[x.place.buffer] = x.value, x.loops[-1]
        if (sparse := self._sparse_part(x.mask)) is not None:
            return self._write_picked(x, sparse)
        place, context = x.place, self._context(x)
        mask = memory.in_terms_of(place, None if x.mask is None else self[x.mask])
        merged = memory.unindexed(place, x.loops, context) if x.kind != "set" else []
        if merged:
            merge = self._summed if x.kind == "add" else self._extreme
            values, mask = merge(x, merged, mask), None
        else:
            values = memory.in_terms_of(place, self[x.value])
        self[place.buffer] = memory.write(self[place.buffer], place, values, mask, x.kind, context)
        return None

    def _sparse_part(self, mask: Value | None) -> Value | None:
        """A sparse mask that holds wherever this one does."""
        if mask is None or self._steps:
            return None
        parts = ir.conjuncts(mask, lambda y: self.sources.get(y, [None])[0])
        return next((y for y in parts if y in self._routine.sparse), None)

    def _write_picked(self, x: ir.Write, sparse: Value) -> None:
        if isinstance(how := self._routine.sparse[sparse], Axis):
            own = dict(zip(lanes.dims(len(x.place.axes)), x.place.axes, strict=True))
            picker = Picker(self, *owners(self[sparse], how, own))
            context, place = picker.among_groups(x.place, x.kind), x.place
        else:
            if sparse not in self._pickers:
                self._pickers[sparse] = Picker(self, *true_cells(self[sparse], how))
            picker = self._pickers[sparse]
            context, place = picker.within(x.place)
        picker.take_for_real(sparse)
        assert x.mask is not None
        values, mask = (memory.in_terms_of(place, picker[y]) for y in (x.value, x.mask))
        if x.kind == "add":  # The entries stay apart, and all else that shares a cell is summed.
            shared = [
                a for a in memory.unindexed(place, x.loops, context) if a not in context.picked
            ]
            values = lanes.masked(values, mask)
            values = _repeated(lanes.total(values, shared), shared, [values])
            mask = memory.in_terms_of(place, picker[sparse])
        self[place.buffer] = memory.write(self[place.buffer], place, values, mask, x.kind, context)
        self._note(
            x, "a group-by" if isinstance(how, Axis) else "a scatter, of the few cells under a mask"
        )

    def _extreme(self, x: ir.Write, axes: list[Axis], mask: Lanes | None) -> Lanes:
        values, is_max = memory.in_terms_of(x.place, self[x.value]), x.kind == "max"
        if mask is not None:
            worst = lanes.limit(values.array.dtype, is_greatest=not is_max)
            values = lanes.combined(lambda y, on: jnp.where(on, y, worst), values, mask)
        taken = tuple(i for i, label in enumerate(values.labels) if label in axes)
        best = (exact.amax if is_max else exact.amin)(jnp.asarray(values.array), taken)
        return Lanes(best, tuple(label for label in values.labels if label not in axes))

    def _summed(self, x: ir.Write, axes: list[Axis], mask: Lanes | None) -> Lanes:
        held, found = self._held[x.value], None
        if isinstance(held, Product):
            factors = [memory.in_terms_of(x.place, y) for y in held.factors]
            is_plain = mask is None and held.statement not in self.masked
            covering = [mask is not None and {*mask.labels} <= {*y.labels} for y in factors]
            if (is_plain or any(covering)) and lanes.is_contraction(factors, axes):
                found = [_where_used(y, mask) for y in factors]
                if mask is None or all(covering):
                    total = lanes.contracted(found, axes)
                else:
                    chosen, other = found if covering[0] else found[::-1]
                    total = lanes.contracted_under(mask, chosen, other, axes)
                self._note(x, "a sum of products, as one matmul")
        if found is None:
            found = [lanes.masked(memory.in_terms_of(x.place, self[x.value]), mask)]
            total = lanes.total(found[0], axes)
        return _repeated(total, axes, found)

    def _on_scan(self, scan: Scan) -> None:
        axis, inside, routine = scan.axis, ir.flattened(scan.body), self._routine
        members = {*inside}
        others = [x for x in ir.flattened(routine.body) if x not in members]
        wanted = {
            *routine.outputs,
            *(x.value for x in routine.checks),
            *(y for x in others for y in x.uses),
        }
        given = dict.fromkeys(y for x in inside for y in x.gives)
        made = {y for x in inside if not isinstance(x, ir.Write) for y in x.gives}
        carried = [y for y in given if isinstance(y, ir.Buffer) and axis not in y.loops]
        stacked = [y for y in given if y in wanted and y not in carried]
        outer = {y: self[y] for x in inside for y in x.uses if y not in made}
        for buffer in carried:
            own: Any = {a: a.size for a in buffer.loops if a not in self._steps}
            outer[buffer] = outer[buffer].spread(lanes.layout([outer[buffer]], own))
        rows = {y: x for y, x in outer.items() if axis in x.labels}
        held, labels = self._held, list[Any]()

        def step(carries: list[Array], xs: tuple[Array, list[Array]]) -> tuple[Any, Any]:
            self._held, self._steps[axis] = {**outer}, xs[0]
            self._held |= {
                y: Lanes(x, outer[y].labels) for y, x in zip(carried, carries, strict=True)
            }
            for (y, x), row in zip(rows.items(), xs[1], strict=True):
                self._held[y] = Lanes(row, tuple(label for label in x.labels if label is not axis))
            self.run(scan.body)
            labels[:] = [self[y].labels for y in stacked]
            ends = [self[y].spread(outer[y].sizes).array for y in carried]
            return ends, [self[y].array for y in stacked]

        xs = (
            lax.iota(np.int32, axis.size),
            [jnp.moveaxis(x.array, x.labels.index(axis), 0) for x in rows.values()],
        )
        # A table's old versions are gone by the time of backward, so nothing can be recomputed.
        is_whole = all(x.place.is_whole for x in inside if isinstance(x, ir.Write))
        firsts = [outer[y].array for y in carried]
        ends, stacks = lax.scan(recomputed(step) if is_whole else step, firsts, xs)
        self._held = held
        del self._steps[axis]
        for y, end in zip(carried, ends, strict=True):
            self[y] = Lanes(end, outer[y].labels)
        for name, stack, own in zip(stacked, stacks, labels, strict=True):
            self[name] = Lanes(stack, (axis, *own))
        for x in inside:
            if isinstance(x, ir.Write) and x.place.buffer in carried:
                self._note(
                    x,
                    f"a scan of {axis.size:,} steps, because iterations read earlier ones' results",
                )


def _repeated(total: Lanes, axes: list[Axis], summed: list[Lanes]) -> Lanes:
    """A sum over some axes, from the total over those of them that its terms change along."""
    repeats = count(a for a in axes if not any(a in y.labels for y in summed))
    return Lanes(total.array * repeats, total.labels) if repeats > 1 else total


def _stacks(x: ir.Write) -> bool:
    """Whether a write gives each iteration of its innermost loop a row of a buffer."""
    place, buffer = x.place, x.place.buffer
    rows = tuple(map(place.passes, range(len(place.shape))))
    is_own = place.shape == buffer.shape and x.loops[:-1] == buffer.loops != x.loops
    return is_own and rows == (x.loops[-1], *place.axes) and x.value.shape == place.shape[1:]


def _where_used(x: Lanes, mask: Lanes | None) -> Lanes:
    """Zero for what no running iteration takes, which might be NaN."""
    if mask is None:
        return x
    others = [i for i, label in enumerate(mask.labels) if label not in x.labels]
    return lanes.masked(
        x, Lanes(jnp.any(mask.array, others), tuple(y for y in mask.labels if y in x.labels))
    )
