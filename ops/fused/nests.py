"""The form between a jaxpr and machine code: nests of loops that store scalar expressions."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from loopgrad.ops.fused import expressions as e
from loopgrad.ops.fused.expressions import Axis, Buffer, Expr, Index


class Declined(Exception):
    """The scan is better left to XLA, or cannot be a kernel. The message says why."""


class Store(NamedTuple):
    """`buffer[place] = value`. With a `reduction`, the values along the inner axes are joined."""

    buffer: Buffer
    place: Index
    value: Expr
    reduction: str | None = None  # "add", "mul", "max", "min", "and", "or", "xor" or "dot"
    mask: Expr | None = None


@dataclass(frozen=True, eq=False)
class Nest:
    """Stores at each point of a box. At one point, every load sees memory from before the stores.

    The `inner` axes are reduced, or else their points must run in order. Points that differ along
    any other axis are independent.
    """

    axes: tuple[Axis, ...]
    stores: tuple[Store, ...]
    inner: tuple[Axis, ...] = ()

    @property
    def outer(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axes if axis not in self.inner)

    @property
    def reduces(self) -> bool:
        return any(store.reduction for store in self.stores)

    @property
    def is_product(self) -> bool:
        return self.stores[0].reduction == "dot"

    @functools.cached_property
    def roots(self) -> list[Expr]:
        return [x for s in self.stores for x in (*s.place, s.value, s.mask) if x is not None]

    @functools.cached_property
    def nodes(self) -> list[Expr]:
        return [*e.walk(self.roots)]

    @functools.cached_property
    def loads(self) -> list[tuple[Buffer, Index]]:
        return [(x.value, x.args) for x in self.nodes if x.op == "load"]

    @functools.cached_property
    def accesses(self) -> list[tuple[Buffer, Index]]:
        return [*self.loads, *[store[:2] for store in self.stores]]

    @functools.cached_property
    def reads(self) -> set[Buffer]:
        return {buffer for buffer, _ in self.loads}

    @functools.cached_property
    def writes(self) -> set[Buffer]:
        return {store.buffer for store in self.stores}


@dataclass(frozen=True, eq=False)
class Repeat:
    """A scan's steps. The outermost one reads its `length` from memory, and others may."""

    counter: Expr
    length: Expr
    reverse: bool
    body: Sequence["Statement"]

    @functools.cached_property
    def reads(self) -> set[Buffer]:
        return self.counted.union(*[x.reads for x in self.body])

    @functools.cached_property
    def counted(self) -> set[Buffer]:
        """The buffers that its own length is read from, and those of the scans inside it."""
        own = {x.value for x in e.walk([self.length]) if x.op == "load"}
        return own.union(*[x.counted for x in self.body if isinstance(x, Repeat)])

    @functools.cached_property
    def writes(self) -> set[Buffer]:
        return set().union(*[x.writes for x in self.body])


Statement = Nest | Repeat


class Program(NamedTuple):
    """What a kernel is written from."""

    body: Sequence[Statement]
    arguments: Sequence[Buffer]  # a scan's number of steps, the operands, and the results
    lanes: tuple[int, ...]  # the size of each axis of lanes
    steps: int  # how many to expect. The kernel runs any number.
    tasks: tuple[Expr, ...] = ()  # counters, each of whose combinations runs the body once


Move = Callable[[Buffer, Index], tuple[Buffer, Index]]


def axes_for(shape: Sequence[int]) -> tuple[tuple[Axis, ...], Index]:
    """The axes of a nest over this shape, and its index. A dimension of size 1 has no axis."""
    axes: list[Axis] = []
    index = []
    if 0 in shape:
        raise Declined("it computes on an array with no elements")
    for size in shape:
        axes += [Axis(len(axes), int(size))] * (size > 1)
        index.append(e.along(axes[-1]) if size > 1 else e.ZERO)
    return tuple(axes), tuple(index)


def conflict(a: Statement, b: Statement) -> set[Buffer]:
    """The buffers for which the order of two statements matters."""
    return a.writes & b.reads | a.writes & b.writes | a.reads & b.writes


def nests_in(body: Sequence[Statement], steps: int = 1) -> Iterator[tuple[Nest, int]]:
    """Each nest with the number of times that it runs, if the outermost scan takes `steps`."""
    for x in body:
        if isinstance(x, Nest):
            yield x, 1
        else:
            length = steps if x.length.bounds is None else x.length.bounds[1]
            yield from ((nest, length * times) for nest, times in nests_in(x.body))


def buffers_in(body: Sequence[Statement]) -> list[Buffer]:
    return [*dict.fromkeys(x for nest, _ in nests_in(body) for x, _ in nest.accesses)]


def mapped(body: Sequence[Statement], change: Callable[[Nest], Nest | None]) -> list[Statement]:
    """The statements with each nest changed, or dropped for a None."""
    new = (
        change(x) if isinstance(x, Nest) else replace(x, body=mapped(x.body, change)) for x in body
    )
    return [x for x in new if x is not None]


def rewritten(nest: Nest, rule: Callable[[Expr], Expr | None]) -> Nest:
    """`expressions.replaced` on all of a nest."""
    new = dict(zip(nest.roots, e.replaced(nest.roots, rule), strict=True))
    stores = (
        Store(buffer, tuple(new[x] for x in index), new[value], reduction, mask and new[mask])
        for buffer, index, value, reduction, mask in nest.stores
    )
    return replace(nest, stores=tuple(stores))


def moved(nest: Nest, move: Move) -> Nest:
    """The nest with each load and store going where `move` says."""
    nest = rewritten(nest, lambda x: e.load(*move(x.value, x.args)) if x.op == "load" else None)
    stores = (Store(*move(s.buffer, s.place), s.value, s.reduction, s.mask) for s in nest.stores)
    return replace(nest, stores=tuple(stores))


def with_axes(nest: Nest, parts: dict[Axis, Sequence[Axis]]) -> Nest:
    """The nest with each axis replaced by some whose sizes multiply to its own."""

    def rule(x: Expr) -> Expr | None:
        if x.op != "axis":
            return None
        return e.flattened(tuple(map(e.along, parts[x.value])), [a.size for a in parts[x.value]])

    axes, inner = (tuple(y for x in group for y in parts[x]) for group in (nest.axes, nest.inner))
    return Nest(axes, rewritten(nest, rule).stores, inner)


def size_of(axes: Sequence[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def as_text(body: Sequence[Statement], indent: str = "") -> str:
    """The statements as pseudocode. An axis that is a lane has a capital letter."""
    lines = []
    for x in body:
        if isinstance(x, Repeat):
            lines.append(
                f"{indent}for {x.counter.value} < {_spelled(x.length)}{' down' * x.reverse}:"
            )
            lines.append(as_text(x.body, indent + "  "))
            continue
        head = ", ".join(
            f"{_spelled(e.along(a))} < {a.size}{' inner' * (a in x.inner)}" for a in x.axes
        )
        lines.append(f"{indent}{head or 'once'}:")
        for buffer, index, value, reduction, mask in x.stores:
            target, condition = _spelled(e.load(buffer, index)), mask and f" if {_spelled(mask)}"
            lines.append(
                f"{indent}  {target} {reduction or ''}= {_spelled(value)}{condition or ''}"
            )
    return "\n".join(lines)


def _spelled(x: Expr, depth: int = 6) -> str:
    if x.op == "axis":
        return f"{'i' if x.value.lane is None else 'I'}{x.value.position}"
    if x.op in ("constant", "counter"):
        return str(x.value)
    if not depth:
        return "..."
    args = [_spelled(y, depth - 1) for y in x.args]
    if x.op == "load":
        return f"{x.value.name}[{', '.join(args)}]"
    if x.op == "linear":
        terms = [f"{n}*{y}" if n != 1 else y for y, n in zip(args, x.value[0], strict=True)]
        return "+".join(terms + [str(x.value[1])] * bool(x.value[1] or not terms))
    return f"{x.op}({', '.join(args + [str(x.value)] * (x.value is not None))})"
