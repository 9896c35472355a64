"""Make a loop of a stretch of calls. Whatever used their results still finds the same values."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from loopgrad.compiler.errors import Site
from loopgrad.compiler.ir import primitives as p
from loopgrad.compiler.ir.graphs import Call, Graph, Meta, Value, substitute
from loopgrad.compiler.recorded.fold.repeats import Index, Stretch, is_number
from loopgrad.compiler.recorded.fold.wiring import Inside, Outside, Place, wire

_CPU = torch.device("cpu")


@dataclass(eq=False)
class Draft:
    """A loop, with the calls around it. Each dict goes from a value of the body to one outside."""

    length: int
    site: Site | None
    before: Graph = field(default_factory=lambda: Graph([], [], []))
    body: Graph = field(default_factory=lambda: Graph([], [], []))
    after: list[Call] = field(default_factory=list)
    constants: dict[Value, Value] = field(default_factory=dict)
    firsts: dict[Value, Value] = field(default_factory=dict)  # of the carries
    rows: dict[Value, Value] = field(default_factory=dict)
    tables: dict[Value, list[Any]] = field(default_factory=dict)  # of the rows that are numbers
    # Outside. The body's outputs are the next carries, and then a row of each stack.
    lasts: list[Value] = field(default_factory=list)
    stacks: list[Value] = field(default_factory=list)

    def stacked(self, meta: Meta) -> Meta:
        return meta._replace(shape=(self.length, *meta.shape), is_number=False)


def draft(stretch: Stretch, index: Index) -> Draft:
    """It raises `Irregular`."""
    return _Builder(stretch, index).draft


class _Builder:
    def __init__(self, stretch: Stretch, index: Index) -> None:
        wiring, (start, stop, period) = wire(stretch, index), stretch
        self._columns = columns = [index.calls[j:stop:period] for j in range(start, start + period)]
        self.draft = Draft(stretch.count, _outermost([column[0] for column in columns]))
        self._results = [tuple(y and Value(y.meta) for y in column[0].outs) for column in columns]
        self._inputs: dict[Hashable, Value] = {}
        self._nexts: dict[Value, Value] = {}  # by carry
        self._stacks: dict[Value, Value] = {}  # by the body's value
        self._draws: dict[Value, p.Drawing] = {}
        self._expected: list[tuple[Value, list[p.Outcome]]] = []
        for column, sources, outs in zip(columns, wiring, self._results, strict=True):
            self._add(column, [self._operand(source) for source in sources], outs)
        self._finish(index, stop)

    def _operand(self, source: Outside | Inside) -> Value:
        if isinstance(source, Inside):
            value = self._result(source.place)
            for first in reversed(source.firsts):
                value = self._carry(value, first)
            return value
        if (values := source.values) not in self._inputs:
            draft, meta = self.draft, values[0].meta
            inner = self._inputs[values] = Value(meta)
            if len(values) == 1:
                draft.constants[inner] = values[0]
            else:
                op, args = (p.NUMBERS, (values, meta)) if meta.is_number else (p.STACK, (values, 0))
                draft.rows[inner] = draft.before.emit(op, args, draft.stacked(meta), draft.site)
        return self._inputs[values]

    def _result(self, place: Place) -> Value:
        return self._results[place[0]][place[1]]

    def _carry(self, following: Value, first: Value) -> Value:
        if (key := ("carry", following, first)) not in self._inputs:
            carry = self._inputs[key] = Value(following.meta)
            self.draft.firsts[carry], self._nexts[carry] = first, following
        return self._inputs[key]

    def _number(self, column: tuple[Any, ...]) -> Any:
        """An argument, or a row of a table if it is a number that changes."""
        first = column[0]
        if type(first) is tuple:
            return tuple(map(self._number, zip(*column, strict=True)))
        if not is_number(first) or len(set(spelling := tuple(map(repr, column)))) == 1:
            return first
        if spelling not in self._inputs:
            dtype = torch.int64 if type(first) is int else torch.float64
            row = self._inputs[spelling] = Value(Meta((), dtype, _CPU, True))
            self.draft.tables[row] = [*column]
        return self._inputs[spelling]

    def _add(self, column: list[Call], given: list[Value], outs: tuple[Any, ...]) -> None:
        call, rest = column[0], iter(given)
        if call.op is p.DRAW:
            self._draws[outs[0]] = call.args[0]
        elif call.op is p.EXPECT:
            self._expected.append((given[0], [each.args[1] for each in column]))
        else:
            args = [*substitute(call.args, lambda _: next(rest))]
            for i in call.op.numbers:
                args[i] = self._number((args[i], *[each.args[i] for each in column[1:]]))
            self.draft.body.calls.append(Call(call.op, tuple(args), outs, call.site, call.grad))

    def _stack(self, value: Value) -> Value:
        return self._stacks.setdefault(value, Value(self.draft.stacked(value.meta)))

    def _finish(self, index: Index, stop: int) -> None:
        draft, lasts = self.draft, {}
        if self._draws:
            stacks = tuple(Value(draft.stacked(row.meta)) for row in self._draws)
            args = tuple(self._draws.values()), draft.length
            draft.before.calls.append(Call(p.DRAW_ROWS, args, stacks, draft.site))
            draft.rows |= zip(self._draws, stacks, strict=True)
        if self._expected:
            values, outcomes = zip(*self._expected, strict=True)
            checked = tuple(map(self._stack, values)), p.Expected(outcomes)
            draft.after.append(Call(p.EXPECT_ROWS, checked, (), draft.site))
        for column, results in zip(self._columns, self._results, strict=True):
            for k, result in enumerate(results):
                olds = [(i, call.outs[k]) for i, call in enumerate(column) if result]
                olds = [(i, old) for i, old in olds if index.last_use.get(old, 0) >= stop]
                if olds and olds[0][0] == draft.length - 1:
                    lasts[self._holder(result)] = olds[0][1]
                    continue
                for i, old in olds:
                    draft.after.append(
                        Call(p.SELECT, (self._stack(result), 0, i), (old,), draft.site)
                    )
        draft.lasts = [lasts.get(carry) or Value(carry.meta) for carry in draft.firsts]
        draft.stacks = [*self._stacks.values()]
        draft.body.inputs = [*draft.constants, *draft.firsts, *draft.rows, *draft.tables]
        draft.body.outputs = [*self._nexts.values(), *self._stacks]

    def _holder(self, result: Value) -> Value:
        """A carry that ends as the last iteration's value."""
        for carry, following in self._nexts.items():
            if following is result:
                return carry
        draft = self.draft
        return self._carry(
            result, draft.before.emit(p.FULL, (0, result.meta), result.meta, draft.site)
        )


def _outermost(calls: list[Call]) -> Site | None:
    """The line to name a loop by: the first of those that run the fewest times."""
    sites = [call.site for call in calls if call.site is not None]
    return min(sites, key=lambda site: (site.code is not sites[0].code, site.offset), default=None)
