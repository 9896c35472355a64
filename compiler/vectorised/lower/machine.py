"""Run ordered statements in JAX."""

import functools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from loopgrad.compiler.errors import Site
from loopgrad.compiler.ir.graphs import Value
from loopgrad.compiler.lowering.calls import in_jax, is_pointwise
from loopgrad.compiler.lowering.scans.residuals import recomputed
from loopgrad.compiler.vectorised.ir import statements as ir
from loopgrad.compiler.vectorised.ir.formulas import Axis, Formula, count
from loopgrad.compiler.vectorised.ir.statements import Name, Scan, Statement, Unfit
from loopgrad.compiler.vectorised.lower import calls, lanes, memory
from loopgrad.compiler.vectorised.lower.lanes import Lanes

MOST_VALUES = 1 << 28  # in one array, unless an input is about as large


class Product(NamedTuple):
    """A multiplication that waits, since a sum of it may not need it written out."""

    statement: ir.Apply
    factors: list[Lanes]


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
        flags = [
            jnp.asarray(machine[x.value].array).astype(int) for x in self.checks if not x.is_use
        ]
        worst = [jnp.where(x.max() > 0, x.max(), x.min()) for x in flags]
        return [*map(jnp.asarray, outputs), *(jnp.stack(x) for x in (uses, worst) if x)]


class Machine:
    def __init__(self, routine: Routine, arrays: dict[Any, Array]) -> None:
        self._routine, self._arrays = routine, arrays
        self._most = max([MOST_VALUES, *(2 * x.size for x in arrays.values())])
        self._held: dict[Name, Lanes | Product] = {}
        self._steps: dict[Axis, Array] = {}  # the running iteration of each open scan

    def __getitem__(self, name: Name) -> Lanes:
        if name not in self._held:
            raise Unfit("loopgrad has no rule for a second result, such as indices", ir.LISTED)
        if isinstance(held := self._held[name], Product):
            has_masked_gradient = held.statement in self._routine.masked
            self[name] = held = calls.pointwise(
                held.statement.call, held.factors, has_masked_gradient
            )[0]
        return held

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
            for y in self._routine.given:
                if isinstance(x, Statement) and y in x.gives:
                    self[y] = Lanes(self._arrays[y], lanes.dims(len(y.shape)))

    def _note(self, x: Statement, text: str) -> None:
        self._routine.notes[x.site, text] = None

    def _context(self, x: Statement) -> memory.Surroundings:
        return memory.Surroundings(self._count, self._steps, functools.partial(self._note, x))

    def _at_this_step(self, array: Any, labels: Sequence[Any]) -> Lanes:
        if not any(label in self._steps for label in labels):
            return Lanes(array, (*labels,))
        index = tuple(self._steps.get(label, slice(None)) for label in labels)
        return Lanes(jnp.asarray(array)[index], tuple(x for x in labels if x not in self._steps))

    def _count(self, formula: Formula, dtype: Any = np.int32) -> Lanes:
        terms = [Lanes(jnp.asarray(formula.constant, dtype), ())]
        terms += [self._at_this_step(x.values.astype(dtype), x.axes) for x in formula.tables]
        for term, stride in formula.strides.items():
            if isinstance(term, Value):
                x = self[term]
            elif term in self._steps:
                x = Lanes(self._steps[term], ())
            else:
                x = Lanes(lax.iota(dtype, term.size), (term,))
            terms.append(Lanes(x.array.astype(dtype) * np.array(stride).astype(dtype), x.labels))
        return functools.reduce(functools.partial(lanes.combined, jnp.add), terms)

    def _on_given(self, x: ir.Given) -> None:
        """An input that is overwritten unread is not passed."""
        array = self._arrays.get(x.position)
        array = jnp.zeros(x.out.shape, in_jax(x.out.meta.dtype)) if array is None else array
        self[x.out] = Lanes(array, lanes.dims(len(x.out.shape)))

    def _on_known(self, x: ir.Known) -> None:
        values = x.values.astype(in_jax(x.out.meta.dtype))
        self[x.out] = self._at_this_step(values, (*x.axes, *lanes.dims(len(x.out.shape))))

    def _on_counted(self, x: ir.Counted) -> None:
        self[x.out] = self._count(x.formula, in_jax(x.out.meta.dtype))

    def _on_make(self, x: ir.Make) -> None:
        zeros = Lanes(jnp.zeros(x.out.shape, in_jax(x.out.dtype)), lanes.dims(len(x.out.shape)))
        self[x.out] = zeros if x.value is None else self[x.value]

    def _on_read(self, x: ir.Read) -> None:
        in_rows = x.out in self._routine.scattered and x.out.size > 1 and not self._steps
        self[x.out] = memory.read(self[x.place.buffer], x.place, self._context(x), in_rows)

    def _on_apply(self, x: ir.Apply) -> None:
        call, out, has_masked_gradient = x.call, x.call.outs[0], x in self._routine.masked
        (dtype, *others), name = {*map(ir.dtype_of, (*x.uses, *x.gives))}, call.op.name
        is_uniform = dtype.is_floating_point and not others
        if name in ("sum", "mean") and is_uniform and x.summed:
            self[out] = self._reduced(x)
            return
        args = [self[y] for y in x.operands]
        if name == "mul" and is_uniform and len(args) == 2:
            self._held[out] = Product(x, args)
        elif (
            name == "dot"
            and is_uniform
            and not has_masked_gradient
            and lanes.is_contraction(args, [-1])
        ):
            total = lanes.contracted(args, [-1])
            self[out] = Lanes(total.array.astype(in_jax(dtype)), total.labels)
        else:
            lower = calls.pointwise if is_pointwise(call.op) else calls.general
            for y, result in zip(
                (*call.outs, x.fault), lower(call, args, has_masked_gradient), strict=True
            ):
                if y is not None and result is not None:
                    self[y] = result

    def _reduced(self, x: ir.Apply) -> Lanes:
        (source,), (out,), summed = x.operands, x.call.outs, x.summed
        own, held = lanes.dims(len(source.shape)), self._held[source]
        is_waiting = isinstance(held, Product) and held.statement not in self._routine.masked
        if is_waiting and lanes.is_contraction(factors := cast(Product, held).factors, summed):
            total = lanes.contracted(factors, summed)
        else:
            total = lanes.total(self[source], summed)
        terms = math.prod(source.shape[dim] for dim in summed)
        array = total.array / terms if x.call.op.name == "mean" else total.array
        total = Lanes(array.astype(in_jax(out.meta.dtype)), total.labels)
        if len(out.shape) == len(own):
            return total.spread(lanes.layout([total], dict(zip(own, out.shape, strict=True))))
        kept = [dim for dim in own if dim not in summed]
        return total.renamed(dict(zip(kept, lanes.dims(len(kept)), strict=True)))

    def _on_write(self, x: ir.Write) -> None:
        place, context = x.place, self._context(x)
        mask = memory.in_terms_of(place, None if x.mask is None else self[x.mask])
        summed = memory.unindexed(place, x.loops, context) if x.kind == "add" else []
        if summed:
            values, mask = self._summed(x, summed, mask), None
        else:
            values = memory.in_terms_of(place, self[x.value])
        self[place.buffer] = memory.write(self[place.buffer], place, values, mask, x.kind, context)

    def _summed(self, x: ir.Write, axes: list[Axis], mask: Lanes | None) -> Lanes:
        held, found = self._held[x.value], None
        if isinstance(held, Product):
            factors = [memory.in_terms_of(x.place, y) for y in held.factors]
            is_plain = mask is None and held.statement not in self._routine.masked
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
        repeats = count(a for a in axes if not any(a in y.labels for y in found))
        return Lanes(total.array * repeats, total.labels) if repeats > 1 else total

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


def _where_used(x: Lanes, mask: Lanes | None) -> Lanes:
    """Zero for what no running iteration takes, which might be NaN."""
    if mask is None:
        return x
    others = [i for i, label in enumerate(mask.labels) if label not in x.labels]
    return lanes.masked(
        x, Lanes(jnp.any(mask.array, others), tuple(y for y in mask.labels if y in x.labels))
    )
