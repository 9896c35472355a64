"""Find the stretches of a graph in which the same calls come round again and again."""

import collections
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from loopgrad.compiler.ir.graphs import Call, Graph, Value, operands, spelled
from loopgrad.compiler.ir.primitives import EXPECT

_MOST_PERIODS = 48


class Stretch(NamedTuple):
    """The calls from `start` to `stop` repeat, but need not be a whole number of periods."""

    start: int
    stop: int
    period: int

    @property
    def count(self) -> int:  # type: ignore[override]
        return (self.stop - self.start) // self.period


class Index:
    """Who makes and who uses each value of a graph."""

    def __init__(self, graph: Graph) -> None:
        self.calls = calls = graph.calls
        self.operands = [operands(call.args) for call in calls]
        self.made = {y: (i, k) for i, call in enumerate(calls) for k, y in enumerate(call.outs)}
        self.last_use = {x: i for i, values in enumerate(self.operands) for x in values}
        self.last_use |= dict.fromkeys(graph.outputs, len(calls))


class _Metas(dict[Value, Hashable]):
    def __missing__(self, value: Value) -> Hashable:
        return value.meta


_METAS = _Metas()


def is_number(arg: Any) -> bool:
    """Whether a table could hold it."""
    return type(arg) is float or (type(arg) is int and abs(arg) < 1 << 63)


def _token(call: Call) -> Hashable:
    """Equal for calls that could be the same line of a loop's body."""
    args: list[Any] = [call.args[0]] if call.op is EXPECT else [*call.args]
    for i in call.op.numbers:
        if is_number(args[i]):
            args[i] = type(args[i])
        elif type(args[i]) is tuple:
            args[i] = tuple([type(x) if is_number(x) else x for x in args[i]])
    return call.op, spelled(tuple(args), _METAS), call.grad, *[y and y.meta for y in call.outs]


def stretches(calls: list[Call], fewest: int) -> Iterator[Stretch]:
    """A period is tried if some line of the user's comes round after that many calls."""
    numbers: dict[Hashable, int] = {}
    tokens = [numbers.setdefault(_token(call), len(numbers)) for call in calls]
    last: dict[Hashable, int] = {}
    gaps: collections.Counter[int] = collections.Counter()
    for i, (token, call) in enumerate(zip(tokens, calls, strict=True)):
        key = token, call.site and (id(call.site.code), call.site.offset)
        gaps[i - last.get(key, i)] += 1
        last[key] = i
    periods = [gap for gap, times in gaps.items() if gap and times >= fewest - 1]
    array = np.array(tokens)
    for period in sorted(periods, key=lambda gap: -gap * gaps[gap])[:_MOST_PERIODS]:
        edges = np.diff(array[:-period] == array[period:], prepend=False, append=False)
        spans = np.flatnonzero(edges).reshape(-1, 2)
        for start, stop in spans[spans[:, 1] - spans[:, 0] >= (fewest - 1) * period].tolist():
            yield Stretch(start, stop + period, period)


def aligned(stretch: Stretch, index: Index, fewest: int) -> Stretch:
    """Whole periods, cut where the least is handed from one to the next."""
    start, stop, period = stretch
    spare, middle = (stop - start) % period, start + stretch.count // 2 * period
    reach: dict[tuple[int, int], tuple[int, int]] = {}
    for user in range(middle, middle + period):
        for x in index.operands[user]:
            maker, k = index.made.get(x, (-1, 0))
            if maker >= start:
                key = (maker - start) % period, k
                reach[key] = max(reach.get(key, (0, 0)), (user - maker, x.size + 64))
    steps = np.zeros(2 * period + 1)
    for (maker, _), (distance, size) in reach.items():
        steps[maker + 1] += size
        steps[maker + 1 + distance % period] -= size
    costs = np.cumsum(steps[:-1]).reshape(2, period).sum(0)
    start += int(costs[: period if stretch.count > fewest else spare + 1].argmin())
    return Stretch(start, stop - (stop - start) % period, period)
