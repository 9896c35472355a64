"""Turn a jaxpr's equations into nests.

A value that is read only once is computed where it is read. Any other gets a buffer of its own,
and so does each version of a table; `copies.py` then finds the ones that can share.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from loopgrad.ops.fused import arithmetic, views
from loopgrad.ops.fused import expressions as e
from loopgrad.ops.fused.arithmetic import ELEMENTWISE, held_as, rounded
from loopgrad.ops.fused.expressions import Buffer, Expr, Index
from loopgrad.ops.fused.nests import Declined, Nest, Repeat, Statement, Store, axes_for
from loopgrad.ops.fused.views import VIEWS, Array, Shape, array
from loopgrad.ops.tracing.equations import Atom, Loop, aval, reads_a_table, variables

_REDUCTIONS = {"sum": "add", "prod": "mul"} | {x: x for x in ("max", "min", "and", "or", "xor")}
_SCATTERS = {"scatter": None} | {f"scatter-{x}": x for x in ("add", "sub", "mul", "min", "max")}

# A task's primitives: two give a value a buffer, and one limits a scan to its first rows.
STORED, STORED_INDEX, LIMITED = "loopgrad_stored", "loopgrad_stored_index", "loopgrad_limited"

_READS_ONCE = frozenset(
    ("concatenate", "stack", "pad", "dynamic_update_slice", STORED, STORED_INDEX, *_SCATTERS)
)

_OFTEN = 8  # A row that is read so many times is copied, to where its layout can be chosen.
_DEEPEST = 24  # primitives in one expression, which Python builds by recursion


def shape_of(x: Atom) -> Shape:
    shape = aval(x).shape
    if not all(isinstance(n, int | np.integer) for n in shape):
        raise Declined("its sizes are symbolic")
    if aval(x).size > e.LARGEST_INDEX:
        raise Declined(f"a step has an array of {aval(x).size:,} elements")
    return tuple(map(int, shape))


def _constant(number: Any, dtype: np.dtype) -> Expr:
    return e.constant(np.array(number).astype(dtype), held_as(dtype))


def _stored(buffer: Buffer) -> Array:
    return array(buffer.shape, functools.partial(e.load, buffer))


def times_read(jaxpr: Jaxpr) -> dict[Var, float]:
    """How often each element of a value would be computed, if it had no buffer."""
    counts: dict[Var, float] = defaultdict(float)
    for y in variables(jaxpr.outvars):
        counts[y] += 1
    for equation in reversed(jaxpr.eqns):
        name = equation.primitive.name
        for x in dict.fromkeys(variables(equation.invars)):
            if name in VIEWS or name in ("split", "unstack"):
                reads = sum(counts[y] * aval(y).size for y in equation.outvars)
            elif name in ELEMENTWISE:
                reads = aval(equation.outvars[0]).size
            else:
                is_once = name.startswith("reduce_") or name in _READS_ONCE
                reads = aval(x).size * (1 if is_once else 2)
            counts[x] += reads / max(1, aval(x).size)
    return counts


class Stack(NamedTuple):
    """Where a scan's rows go: to a buffer, or to the part of one that begins with `row`."""

    buffer: Buffer
    row: Index = ()


class Result(NamedTuple):
    """The array that a task changes in place, and the row of the buffer where it lies."""

    array: Array
    buffer: Buffer
    row: Index
    dtype: np.dtype


class Builder:
    """A task's step says itself what is stored, so with a `result` no read is copied."""

    def __init__(self, result: Result | None = None) -> None:
        self._result, self._limits = result, dict[Array, Expr]()
        self.body: list[Statement] = []
        self._numbers = itertools.count()

    def _buffer(self, shape: Shape, dtype: np.dtype) -> Buffer:
        return Buffer(f"v{next(self._numbers)}", shape, dtype)

    def write(self, buffer: Buffer, x: Array, row: Index = (), dtype: Any = None) -> None:
        """Fill a buffer, or one row of it. An argument's buffer needs the array's own `dtype`."""
        axes, index = axes_for(x.shape)
        value = x.at(index) if buffer.is_local else arithmetic.packed(x.at(index), dtype)
        self.body.append(Nest(axes, (Store(buffer, (*row, *index), value),)))

    def _copy(self, x: Array) -> Buffer:
        buffer = self._buffer(x.shape, x.at(axes_for(x.shape)[1]).dtype)
        self.write(buffer, x)
        return buffer

    def _held(self, x: Array) -> Array:
        return _stored(self._copy(x))

    def _apart(self, update: Array) -> Array:
        """An update that may read the table that it is for is worked out before that changes."""
        loads = (x.value for x in e.walk([update.at(axes_for(update.shape)[1])]) if x.op == "load")
        return self._held(update) if not self._result and any(x.is_local for x in loads) else update

    def _is_result(self, x: Array) -> bool:
        return self._result is not None and x is self._result.array

    def _changed(
        self,
        x: Array,
        axes: tuple[e.Axis, ...],
        place: Index,
        value: Callable[[Expr], Expr],
        mask: Expr | None = None,
        ordered: tuple[e.Axis, ...] = (),
    ) -> Array:
        """`x`, with new values at some places. `value` is given the old one."""
        if self._result and self._is_result(x):
            _, buffer, row, dtype = self._result
            new = arithmetic.packed(value(x.at(place)), dtype)
            self.body.append(Nest(axes, (Store(buffer, (*row, *place), new, None, mask),), ordered))
            return x
        buffer = self._copy(x.base or x)
        place = views.reindexed(place, x.shape, buffer.shape)
        store = Store(buffer, place, value(e.load(buffer, place)), None, mask)
        self.body.append(Nest(axes, (store,), ordered))
        return views.reshaped(_stored(buffer), x.shape)

    def scan(
        self, loop: Loop, args: Sequence[Array], length: Expr, stacks: Sequence[Stack]
    ) -> list[Array]:
        """Gives the last carries."""
        constants, firsts, rows = loop.split(args)
        carries = [None if self._is_result(x) else self._copy(x.base or x) for x in firsts]
        states = [
            views.reshaped(_stored(c), x.shape) if c else x
            for c, x in zip(carries, firsts, strict=True)
        ]
        most = length.bounds[1] if length.bounds else e.LARGEST_INDEX
        time, outer, self.body = e.counter(f"t{next(self._numbers)}", most), self.body, []
        counts = times_read(loop.body)
        pairs = zip(
            [views.row(x, time) for x in rows], loop.split(loop.body.invars)[2], strict=True
        )
        rows = [
            self._held(row) if counts[x] >= _OFTEN and not self._result else row for row, x in pairs
        ]
        stacked = loop.body.outvars[loop.carries :]
        places = [Stack(buffer, (*index, time)) for buffer, index in stacks]
        inner = {
            y
            for x in loop.body.eqns
            if x.primitive.name == "scan"
            for y in x.outvars[Loop.of(x).carries :]
        }
        direct = {
            y: x
            for y, x in zip(stacked, places, strict=True)
            if isinstance(y, Var) and y in inner and counts[y] == 1
        }
        results = self.run(loop.body, [*constants, *states, *rows], counts, direct)
        for place, y, variable in zip(places, results[loop.carries :], stacked, strict=True):
            if not (isinstance(variable, Var) and variable in direct):
                self.write(place.buffer, y, place.row, aval(variable).dtype)
        ends = zip(results, carries, strict=False)
        nexts = {x: self._held(views.reshaped(y, x.shape)) for y, x in ends if x}
        for carry, following in nexts.items():
            self.write(carry, following)
        self.body = [*outer, Repeat(time, length, loop.reverse, self.body)]
        return states

    def run(
        self,
        jaxpr: Jaxpr,
        args: Sequence[Array],
        counts: dict[Var, float],
        direct: dict[Var, Stack],
    ) -> list[Array]:
        """An inner scan's stack that is only handed on goes `direct` to its place."""
        known: dict[Var, Array] = dict(zip((*jaxpr.constvars, *jaxpr.invars), args, strict=True))
        depths = defaultdict[Var, int](int)

        def read(x: Atom) -> Array:
            if isinstance(x, Literal):
                return array(shape_of(x), lambda _: _constant(x.val, aval(x).dtype))
            return known[x]

        for equation in jaxpr.eqns:
            name, first = equation.primitive.name, equation.outvars[0]
            if not any(aval(y).size for y in equation.outvars):
                known.update((y, array(shape_of(y), lambda _: e.ZERO)) for y in equation.outvars)
                continue
            args = [*map(read, equation.invars)]
            results = (
                self._inner(equation, args, direct)
                if name == "scan"
                else self._apply(equation, args)
            )
            depth = 1 + max((depths[x] for x in variables(equation.invars)), default=0)
            is_work = name in ELEMENTWISE or (name == "gather" and not self._result)
            is_reused = is_work and counts[first] > 1.001
            # A part of a table is read at once, since the table may change before it is used.
            is_early = reads_a_table(equation) and not self._result
            if (
                name == STORED
                or is_early
                or is_reused
                or (depth > _DEEPEST and name in ELEMENTWISE)
            ):
                results, depth = [self._held(results[0])], 0
            known.update(zip(equation.outvars, results, strict=True))
            depths.update(dict.fromkeys(equation.outvars, depth))
        return [*map(read, jaxpr.outvars)]

    def _inner(
        self, equation: JaxprEqn, args: list[Array], direct: dict[Var, Stack]
    ) -> list[Array]:
        loop = Loop.of(equation)
        stacks = [
            direct.get(y) or Stack(self._buffer(shape_of(y), held_as(aval(y).dtype)))
            for y in equation.outvars[loop.carries :]
        ]
        length = next((self._limits[x] for x in args if x in self._limits), e.fixed(loop.length))
        lasts = self.scan(loop, args, length, stacks)
        return [*lasts, *(_stored(x.buffer) for x in stacks)]

    def _apply(self, equation: JaxprEqn, args: list[Array]) -> list[Array]:
        name, params, y = equation.primitive.name, equation.params, equation.outvars[0]
        shape, dtype = shape_of(y), aval(y).dtype
        held = held_as(dtype)
        if name in ELEMENTWISE:
            source = aval(equation.invars[0]).dtype

            def at(index: Index) -> Expr:
                operands = [views.broadcast_at(x, index) for x in args]
                return arithmetic.elementwise(name, params, operands, source, dtype)

            return [array(shape, at)]
        if name == STORED:
            return args
        if name == STORED_INDEX:
            last = params["size"] - 1
            inside = self._held(array(shape, lambda index: e.clamped(args[0].at(index), last)))
            return [array(shape, lambda index: e.bounded(inside.at(index), last))]
        if name == LIMITED:
            count = self._held(array((), lambda _: e.clamped(args[1].at(()), shape[0])))
            self._limits[rows := array(shape, args[0].at)] = e.clamped(count.at(()), shape[0])
            return [rows]
        if name in ("split", "unstack"):
            return [*views.parts(name, params, args[0])]
        if name in VIEWS and name != "iota":
            return [VIEWS[name](shape, params, *args)]
        if name == "gather":
            is_filled = params["mode"].name == "FILL_OR_DROP"
            fill = _constant(params["fill_value"], dtype) if is_filled else None
            return [views.gathered(shape, params, args[0], args[1], fill)]
        if name in ("concatenate", "stack"):
            return [self._concatenated(shape, held, params, args)]
        if name == "pad":
            return [self._padded(shape, params["padding_config"], *args)]
        if (name == "dynamic_update_slice" or name in _SCATTERS) and 0 in args[
            1 + (name in _SCATTERS)
        ].shape:
            return args[:1]
        if name == "dynamic_update_slice":
            return [self._with_slice(*args)]
        if name in _SCATTERS:
            return [self._scattered(equation, *args)]
        exact = self._accumulated(equation, shape, held, args)
        return [array(shape, lambda index: rounded(exact.at(index), dtype))]

    def _accumulated(
        self, equation: JaxprEqn, shape: Shape, dtype: np.dtype, args: list[Array]
    ) -> Array:
        """The primitives whose results are rounded only once, at the end."""
        name, params = equation.primitive.name, equation.params
        if name == "iota":
            return array(shape, lambda i: e.convert(VIEWS[name](shape, params).at(i), dtype))
        if name == "dot_general":
            return self._product(shape, dtype, params["dimension_numbers"], *args)
        if name.startswith("reduce_") and (join := _REDUCTIONS.get(name.removeprefix("reduce_"))):
            # A task's sum of products is one of the ops' own, and may round less often.
            join = "dot" if self._result and join == "add" and dtype.kind == "f" else join
            return self._reduced(args[0], params["axes"], join, dtype)
        if name.startswith("cum") and (join := _REDUCTIONS.get(name.removeprefix("cum"))):
            return self._running(args[0], params["axis"], params["reverse"], join, dtype)
        raise Declined(f"it has `{name}`")

    def _reduced(self, x: Array, dims: Sequence[int], join: str, dtype: np.dtype) -> Array:
        axes, index = axes_for(x.shape)
        kept = [dim for dim in range(len(index)) if dim not in dims]
        inner = tuple(axis for axis in axes if any(index[dim] is e.along(axis) for dim in dims))
        buffer = self._buffer(tuple(x.shape[dim] for dim in kept), dtype)
        value = e.convert(x.at(index), dtype)
        store = Store(buffer, tuple(index[dim] for dim in kept), value, join if inner else None)
        self.body.append(Nest(axes, (store,), inner))
        return _stored(buffer)

    def _product(self, shape: Shape, dtype: np.dtype, numbers: Any, a: Array, b: Array) -> Array:
        summed, batch = numbers
        sizes = tuple(a.shape[dim] for dim in summed[0])

        def at(index: Index) -> Expr:
            free, factors = iter(index[len(batch[0]) :]), []
            for x, sums, batches in zip((a, b), summed, batch, strict=True):
                bound = dict(zip((*sums, *batches), (*index[len(shape) :], *index), strict=False))
                place = tuple(bound.get(dim) or next(free) for dim in range(len(x.shape)))
                factors.append(e.convert(x.at(place), dtype))
            return arithmetic.RULES["mul"](*factors)

        dims = range(len(shape), len(shape) + len(sizes))
        return self._reduced(array(shape + sizes, at), dims, "dot", dtype)

    def _running(self, x: Array, dim: int, reverse: bool, join: str, dtype: np.dtype) -> Array:
        (axes, index), buffer, last = (
            axes_for(x.shape),
            self._buffer(x.shape, dtype),
            x.shape[dim] - 1,
        )
        step = index[dim]
        here, before = (
            (*index[:dim], e.shifted(i, last, -1) if reverse else i, *index[dim + 1 :])
            for i in (step, e.clamped(e.shifted(step, -1), last))
        )
        total = arithmetic.joined(join, e.load(buffer, before), x.at(here))
        store = Store(buffer, here, e.select(step > 0, total, x.at(here)))
        self.body.append(Nest(axes, (store,), (step.value,) if last else ()))
        return _stored(buffer)

    def _put(self, buffer: Buffer, x: Array, starts: Any, steps: Any = None) -> None:
        """Write a part of a buffer."""
        axes, index = axes_for(x.shape)
        triples = zip(index, starts, steps or itertools.repeat(1), strict=False)
        place = tuple(e.linear([(start, 1), (i, step)]) for i, start, step in triples)
        self.body.append(Nest(axes, (Store(buffer, place, x.at(index)),)))

    def _concatenated(self, shape: Shape, dtype: np.dtype, params: Any, args: list[Array]) -> Array:
        """A read that stays inside one piece goes straight to that piece."""
        dim, buffer = params.get("dimension", params.get("axis")), self._buffer(shape, dtype)
        if "axis" in params:
            args = [views.reshaped(x, (*shape[:dim], 1, *shape[dim + 1 :])) for x in args]
        args = [x for x in args if x.shape[dim]]
        starts = [0, *itertools.accumulate(x.shape[dim] for x in args)]
        for x, start in zip(args, starts, strict=False):
            self._put(buffer, x, [e.fixed(start * (k == dim)) for k in range(len(shape))])

        def at(index: Index) -> Expr:
            low, high = index[dim].bounds
            for x, start in zip(args, starts, strict=False):
                if start <= low and high < start + x.shape[dim]:
                    return x.at((*index[:dim], e.shifted(index[dim], -start), *index[dim + 1 :]))
            return e.load(buffer, index)

        return array(shape, at)

    def _padded(self, shape: Shape, config: Any, x: Array, fill: Array) -> Array:
        """Negative padding cuts elements off."""
        firsts, counts, starts, steps = [], [], [], []
        for (low, _, between), size, room in zip(config, x.shape, shape, strict=True):
            step = int(between) + 1
            first, stop = max(0, -(low // step)), min(size, -((low - room) // step))
            firsts.append(e.fixed(first))
            counts.append(int(stop - first))
            starts.append(e.fixed(low + first * step))
            steps.append(step)
        kept = views.window(x, tuple(counts), firsts)
        if kept.shape == shape:
            return kept
        buffer = self._buffer(shape, fill.at(()).dtype)
        if self._result and min(counts) > 0 and max(steps) == 1:  # Only the margins are filled.
            for dim, (start, count) in enumerate(zip(starts, counts, strict=True)):
                for first, stop in ((0, start.bounds[0]), (start.bounds[0] + count, shape[dim])):
                    sizes = *counts[:dim], stop - first, *shape[dim + 1 :]
                    corner = *starts[:dim], e.fixed(first), *[e.ZERO] * len(shape)
                    if stop > first:
                        self._put(buffer, array(sizes, lambda _: fill.at(())), corner)
        else:
            self.write(buffer, array(shape, lambda _: fill.at(())))
        if min(counts) > 0:
            self._put(buffer, kept, starts, steps)
        return _stored(buffer)

    def _with_slice(self, x: Array, update: Array, *starts: Array) -> Array:
        update, (axes, index) = self._apart(update), axes_for(update.shape)
        pairs = zip(views.starts_of(starts, x.shape, update.shape), index, strict=True)
        place = tuple(e.linear([(start, 1), (i, 1)]) for start, i in pairs)
        return self._changed(x, axes, place, lambda _: update.at(index))

    def _scattered(self, equation: JaxprEqn, x: Array, indices: Array, updates: Array) -> Array:
        params, join = equation.params, _SCATTERS[equation.primitive.name]
        if join is None and params["update_jaxpr"] is not None:
            raise Declined("it scatters with a function of its own")
        updates = self._apart(updates)
        numbers, mode = params["dimension_numbers"], params["mode"].name
        axes, index = axes_for(updates.shape)
        place, fits = views.Slices(x.shape, indices, numbers, updates.shape, mode).place(index)

        def value(old: Expr) -> Expr:
            new, dtype = updates.at(index), aval(equation.outvars[0]).dtype
            return new if join is None else rounded(arithmetic.RULES[join](old, new), dtype)

        # Two updates cannot meet in one cell if they differ along an axis that has a place alone.
        apart = {a for i in place for a in i.axes if len(i.axes) == 1 and _is_step_of(i, a)}
        is_unique = params["unique_indices"] and mode != "CLIP"
        ordered = () if is_unique else tuple(axis for axis in axes if axis not in apart)
        return self._changed(x, axes, place, value, fits, ordered)


def _is_step_of(index: Expr, axis: e.Axis) -> bool:
    return [x for x, _ in e.terms_of(index)[0] if x.axes] == [e.along(axis)]
