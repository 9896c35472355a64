"""Where each operand of a repeated call comes from, if it is the same place in every iteration."""

from typing import NamedTuple

from loopgrad.compiler.ir.graphs import Value
from loopgrad.compiler.recorded.fold.repeats import Index, Stretch

_LONGEST_LAG = 16
_MOST_REPEATED = 1 << 22  # elements in a stack that holds some value more than once

Place = tuple[int, int]  # a call of the body, and one of its results


class Outside(NamedTuple):
    """Made before the loop: one value for all iterations, or one for each."""

    values: tuple[Value, ...]


class Inside(NamedTuple):
    """Made by the body, as many iterations ago as there are first values."""

    place: Place
    firsts: tuple[Value, ...]


class Irregular(Exception):
    """The iterations before this one are not wired as it and the later ones are."""

    def __init__(self, iteration: int) -> None:
        self.iteration = iteration


def wire(stretch: Stretch, index: Index) -> list[list[Outside | Inside]]:
    """By call of the body, and operand."""
    start, stop, period = stretch
    return [
        [_source(x, stretch, index) for x in zip(*index.operands[j:stop:period], strict=True)]
        for j in range(start, start + period)
    ]


def _source(column: tuple[Value, ...], stretch: Stretch, index: Index) -> Outside | Inside:
    (start, _, period), count = stretch, len(column)
    makers = [index.made.get(x, (-1, 0)) for x in column]
    last, k = makers[-1]
    if last < start:
        if max(makers)[0] >= start:
            raise Irregular(1 + max(i for i, (maker, _) in enumerate(makers) if maker >= start))
        distinct = len(set(column))
        if 1 < distinct < count and count * column[0].size > _MOST_REPEATED:
            raise Irregular(max(i for i in range(1, count) if column[i] is not column[i - 1]))
        return Outside(column if distinct > 1 else column[:1])
    iteration, j = divmod(last - start, period)
    lag = count - 1 - iteration
    if lag > min(_LONGEST_LAG, max(0, count - 2)):
        raise Irregular(iteration + 1)
    for i in reversed(range(count)):
        expected = last - (count - 1 - i) * period, k
        if makers[i] != expected if i >= lag else makers[i][0] >= start:
            raise Irregular(i + 1)
    return Inside((j, k), column[:lag])
