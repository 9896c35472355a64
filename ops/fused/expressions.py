"""Scalar expressions, and the algebra of the indices among them.

Equal expressions are one object, so a value that is written twice is computed once.
"""

import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

BOOL, INDEX = np.dtype(bool), np.dtype(np.int32)
LARGEST_INDEX = 2**31 - 1


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array in memory: one of the kernel's arguments, or a lane's own."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    argument: int | None = None  # its position among the kernel's operands and results
    lanes: tuple[int | None, ...] = ()  # by dimension of a lane's own array

    @property
    def is_local(self) -> bool:
        return self.argument is None

    @property
    def is_stack(self) -> bool:
        """Whether it has a row for each step of the kernel, however many those are."""
        return self.shape[:1] == (LARGEST_INDEX,)


class Axis(NamedTuple):
    """A loop of a nest. Nests of the same shape have the same axes."""

    position: int
    size: int
    lane: int | None = None


class Expr:
    """An `op` on `args`. Its `value` is a constant, an axis, a buffer, or the op's parameter.

    An index has `bounds`, which are its least and its greatest value.
    """

    __slots__ = ("__weakref__", "args", "axes", "bounds", "dtype", "op", "value")
    op: str
    dtype: np.dtype
    args: tuple["Expr", ...]
    value: Any
    bounds: tuple[int, int]
    axes: frozenset[Axis]  # those that it depends on

    def like(self, other: "Expr | float") -> "Expr":
        return other if isinstance(other, Expr) else constant(other, self.dtype)

    def __add__(self, other: "Expr | float") -> "Expr":
        return apply("add", self, other)

    def __sub__(self, other: "Expr | float") -> "Expr":
        return apply("sub", self, other)

    def __mul__(self, other: "Expr | float") -> "Expr":
        return apply("mul", self, other)

    def __truediv__(self, other: "Expr | float") -> "Expr":
        return apply("div", self, other)

    def __and__(self, other: "Expr | float") -> "Expr":
        return apply("and", self, other)

    def __or__(self, other: "Expr | float") -> "Expr":
        return apply("or", self, other)

    def __neg__(self) -> "Expr":
        return apply("neg", self)

    def __lt__(self, other: "Expr | float") -> "Expr":
        return compare("<", self, other)

    def __gt__(self, other: "Expr | float") -> "Expr":
        return compare(">", self, other)


Index = tuple[Expr, ...]

_made: weakref.WeakValueDictionary[Any, Expr] = weakref.WeakValueDictionary()


def make(op: str, dtype: np.dtype, args: Index = (), value: Any = None, bounds: Any = None) -> Expr:
    key = op, dtype, args, value.tobytes() if op == "constant" else value, bounds
    if (x := _made.get(key)) is not None:
        return x
    x = Expr()
    x.op, x.dtype, x.args, x.value, x.bounds = op, dtype, args, value, bounds
    x.axes = frozenset([value]) if op == "axis" else frozenset().union(*[y.axes for y in args])
    return _made.setdefault(key, x)


def constant(number: Any, dtype: np.dtype) -> Expr:
    return make("constant", dtype, (), np.array(number).astype(dtype)[()])


def apply(op: str, x: Expr, *others: Expr | float) -> Expr:
    """An op whose operands and result all have one dtype."""
    return make(op, x.dtype, (x, *map(x.like, others)))


def compare(relation: str, a: Expr, b: Expr | float) -> Expr:
    return make("compare", BOOL, (a, a.like(b)), relation)


def is_nan(x: Expr) -> Expr:
    return compare("!=", x, x)


def select(condition: Expr, a: Expr | float, b: Expr | float) -> Expr:
    typed: Any = a if isinstance(a, Expr) else b
    return make("select", typed.dtype, (condition, typed.like(a), typed.like(b)))


def convert(x: Expr, dtype: np.dtype) -> Expr:
    if x.dtype == dtype:
        return x
    return compare("!=", x, 0) if dtype == BOOL else make("convert", dtype, (x,))


def bitcast(x: Expr, dtype: np.dtype) -> Expr:
    return x if x.dtype == dtype else make("bitcast", dtype, (x,))


def load(buffer: Buffer, index: Index) -> Expr:
    return make("load", buffer.dtype, index, buffer)


def along(axis: Axis) -> Expr:
    return make("axis", INDEX, (), axis, (0, axis.size - 1))


def counter(name: str, length: int) -> Expr:
    """The number of a scan's running step."""
    return make("counter", INDEX, (), name, (0, length - 1))


def terms_of(x: Expr) -> tuple[list[tuple[Expr, int]], int]:
    """An index as a sum of terms with their factors, and a constant."""
    if x.op != "linear":
        return [(x, 1)], 0
    return [*zip(x.args, x.value[0], strict=True)], x.value[1]


def linear(terms: Iterable[tuple[Expr, int]], offset: int = 0) -> Expr:
    """The sum of an offset and of indices times their factors."""
    factors: dict[Expr, int] = {}
    for x, factor in terms:
        inner, shift = terms_of(x)
        offset += int(factor) * shift
        for term, n in inner:
            factors[term] = factors.get(term, 0) + int(factor) * n
    for x, n in factors.items():
        if (
            x.op == "remainder"
            and n
            and factors.get(whole := _quotient(x.args[0], x.value)) == n * x.value
        ):
            others = [pair for pair in factors.items() if pair[0] not in (x, whole)]
            return linear([*others, (x.args[0], n)], offset)
    kept = sorted(((x, n) for x, n in factors.items() if n), key=lambda pair: -abs(pair[1]))
    if len(kept) == 1 and kept[0][1] == 1 and not offset:
        return kept[0][0]
    ends = [sorted(n * end for end in x.bounds) for x, n in kept]
    low, high = (int(offset) + sum(pair[side] for pair in ends) for side in (0, 1))
    value = tuple(n for _, n in kept), int(offset)
    return make("linear", INDEX, tuple(x for x, _ in kept), value, (low, high))


def fixed(number: int) -> Expr:
    return linear((), number)


ZERO = fixed(0)


def shifted(x: Expr, offset: int, factor: int = 1) -> Expr:
    return linear([(x, factor)], offset)


def divided(x: Expr, size: int) -> tuple[Expr, Expr]:
    """The quotient and the remainder of an index that is not negative."""
    terms, offset = terms_of(x)
    whole = linear([(y, n // size) for y, n in terms if not n % size], offset // size)
    rest = linear([(y, n) for y, n in terms if n % size], offset % size)
    low, high = rest.bounds
    if low >= 0 and high < size:
        return whole, rest
    if low < 0:
        whole, rest = ZERO, x
    remainder = make("remainder", INDEX, (rest,), size, (0, size - 1))
    return linear([(whole, 1), (_quotient(rest, size), 1)]), remainder


def _quotient(x: Expr, size: int) -> Expr:
    return make("quotient", INDEX, (x,), size, (0, x.bounds[1] // size))


def clamped(x: Expr, high: int) -> Expr:
    """Any integer as an index from 0 to `high`. Data becomes an index in no other way."""
    if not high:
        return ZERO
    if x.op == "constant":
        return fixed(min(max(int(x.value), 0), high))
    if x.bounds and x.bounds[0] >= 0 and x.bounds[1] <= high:
        return x
    top = min(high, np.iinfo(x.dtype).max)
    return bounded(convert(select(x < 0, 0, select(x > top, top, x)), INDEX), high)


def bounded(x: Expr, high: int) -> Expr:
    """As an index, a value that has been clamped already."""
    return make("index", INDEX, (x,), None, (0, high))


def flattened(index: Index, shape: Sequence[int]) -> Expr:
    return linear(zip(index, strides_of(shape), strict=True))


def unflattened(flat: Expr, shape: Sequence[int]) -> Index:
    index: list[Expr] = []
    for size in shape[:0:-1]:
        flat, rest = divided(flat, size)
        index.append(rest)
    return (flat if shape[0] > 1 else ZERO, *index[::-1]) if shape else ()


def strides_of(shape: Sequence[int]) -> list[int]:
    """Of a row-major array, in elements."""
    return [int(np.prod(shape[dim + 1 :], dtype=np.int64)) for dim in range(len(shape))]


def walk(
    roots: Iterable[Expr],
    known: Container[Expr] = (),
    operands: Callable[[Expr], Sequence[Expr]] = lambda x: x.args,
) -> Iterator[Expr]:
    """Each expression under the roots once, after its operands, but none that is `known`."""
    seen, stack = set[Expr](), [(x, False) for x in roots][::-1]
    while stack:
        x, is_ready = stack.pop()
        if is_ready:
            yield x
        elif x not in seen and x not in known:
            seen.add(x)
            stack += [(x, True), *[(y, False) for y in reversed(operands(x))]]


def replaced(roots: Sequence[Expr], rule: Callable[[Expr], Expr | None]) -> list[Expr]:
    """Rebuild expressions from the leaves up, with what `rule` gives for any old node."""
    new: dict[Expr, Expr] = {}
    for x in walk(roots):
        args = tuple([new[y] for y in x.args])
        if args == x.args:
            y = x
        elif x.op == "linear":
            y = linear(zip(args, x.value[0], strict=True), x.value[1])
        elif x.op in ("quotient", "remainder"):
            y = divided(args[0], x.value)[x.op == "remainder"]
        else:
            y = make(x.op, x.dtype, args, x.value, x.bounds)
        new[x] = (rule(y) if y.op == x.op else None) or y
    return [new[x] for x in roots]
