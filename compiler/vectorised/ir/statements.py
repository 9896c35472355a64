"""A program: a flat list of statements, each of which knows the loops around it.

A `Value` never changes, and has the shape that one iteration sees. Only a `Buffer` is written to.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from loopgrad.compiler.errors import CompileError, Site, refusal
from loopgrad.compiler.ir import aten, primitives
from loopgrad.compiler.ir.graphs import Call, Meta, Op, Value, operands
from loopgrad.compiler.vectorised.ir.formulas import Axis, Formula, sizes

CPU = torch.device("cpu")
MOVES = frozenset(("clone", "_to_copy", "reshape", "flip", "roll", "repeat", "cat", "stack"))
CONJUNCTIONS = frozenset(("logical_and", "bitwise_and"))


SIMPLIFY = "Move that out of the loop, or write it with tensors of fixed shapes."
LISTED = "Write it with the operations in docs/operations.md, or move it out of the loop."


class Unfit(Exception):
    """The vectoriser does not take this code. Its cause follows the word "because"."""

    def __init__(self, cause: str, cure: str = SIMPLIFY, site: Site | None = None) -> None:
        self.cause, self.cure, self.site = cause, cure, site

    @staticmethod
    def of(error: CompileError) -> "Unfit":
        cause, _, cure = str(error).rpartition("\n")
        return Unfit(cause.partition("\n")[0], cure)

    def refusal(self, site: Site | None, kind: type[CompileError] = CompileError) -> CompileError:
        """`site` is the line to show, if it has none of its own."""
        return refusal(self.cause, self.site or site, self.cure, kind)


class Assumption(NamedTuple):
    """What a check makes sure of, in the words for data that breaks it."""

    cause: str
    cure: str
    site: Site | None = None


AS_READ = Assumption(
    "its data reaches an `except`, a NaN or a shape that the vectorised loop cannot take",
    "Test for that case with an `if`, or deal with it before the loop.",
)
WHOLE_SLICE = Assumption("the border cuts a slice short", "Pad the tensor.")
NO_REPEATS = Assumption(
    "an index repeats within a tensor of indices that is written at",
    "Use `index_add_`, or write at one index at a time.",
)


@dataclass(eq=False)
class Buffer:
    """Each iteration of `loops` has its own."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    loops: tuple[Axis, ...]
    is_pythons: bool = False  # It stands for a variable or a list, and not for a tensor.


@dataclass(frozen=True, eq=False)
class Place:
    """Some of a buffer's cells: an index for each dimension of `shape`, to which it is reshaped."""

    buffer: Buffer
    shape: tuple[int, ...]
    index: tuple[Formula, ...]
    axes: tuple[Axis, ...]  # of the view

    @staticmethod
    def whole(buffer: Buffer, axes: Sequence[Axis] | None = None) -> "Place":
        axes = tuple(map(Axis, buffer.shape) if axes is None else axes)
        return Place(buffer, sizes(axes), tuple(map(Formula.of, axes)), axes)

    def passes(self, dim: int) -> Axis | None:
        """The axis that alone runs through all of a dimension, if one does."""
        formula = self.index[dim]
        match [*formula.strides.items()]:
            case [(Axis() as axis, 1)] if not (formula.constant or formula.tables):
                return axis if axis.size == self.shape[dim] else None
        return None

    @property
    def is_reshape(self) -> bool:
        return tuple(map(self.passes, range(len(self.shape)))) == self.axes

    @property
    def is_whole(self) -> bool:
        return self.shape == self.buffer.shape and self.is_reshape

    def from_corner(self) -> "Place":
        """The same place, without the constants in its index."""
        index = tuple(x - Formula(x.constant) for x in self.index)
        return Place(self.buffer, self.shape, index, self.axes)

    @functools.cached_property
    def key(self) -> Hashable:
        index = (formula.key(self.axes) for formula in self.index)
        return self.buffer, self.shape, sizes(self.axes), *index

    @property
    def values(self) -> list[Value]:
        return [value for formula in self.index for value in formula.values]


Name = Value | Buffer


@dataclass(eq=False, kw_only=True)
class Statement:
    loops: tuple[Axis, ...] = ()
    site: Site | None = None

    @property
    def uses(self) -> list[Name]:
        return []

    @property
    def gives(self) -> list[Name]:
        return [self.out]  # type: ignore[attr-defined]


@dataclass(eq=False)
class Given(Statement):
    out: Value
    position: int  # among the call's arrays


@dataclass(eq=False)
class Known(Statement):
    out: Value
    axes: tuple[Axis, ...]
    values: np.ndarray  # over the axes, and then the value's own shape


@dataclass(eq=False)
class Counted(Statement):
    """A formula's number."""

    out: Value
    formula: Formula

    @property
    def uses(self) -> list[Name]:
        return [*self.formula.values]


@dataclass(eq=False)
class Apply(Statement):
    call: Call
    fault: Value | None = None  # whether torch would raise
    skips: bool = False  # It selects for a branch, so an operand may go unused.
    is_masked: bool = False

    @property
    def operands(self) -> list[Value]:
        return operands(self.call.args)

    @property
    def summed(self) -> list[int]:
        """The dimensions that a sum or a mean takes, counting from -1 for the last."""
        assert isinstance(self.call.op, aten.Aten)
        own = range(-len(self.operands[0].shape), 0)
        return (
            [own[dim] for dim in self.call.op.bind(self.call.args).get("dim") or own] if own else []
        )

    @property
    def uses(self) -> list[Name]:
        return [*self.operands]

    @property
    def gives(self) -> list[Name]:
        return [out for out in (*self.call.outs, self.fault) if out is not None]


@dataclass(eq=False)
class Make(Statement):
    out: Buffer
    value: Value | None  # None for zeros

    @property
    def uses(self) -> list[Name]:
        return [] if self.value is None else [self.value]


@dataclass(eq=False)
class Read(Statement):
    out: Value
    place: Place
    version: int = -1  # how many writes to the buffer stand before it
    is_ahead: bool = False  # It is meant to run for all iterations where it stands.

    @property
    def uses(self) -> list[Name]:
        return [self.place.buffer, *self.place.values]


@dataclass(eq=False)
class Write(Statement):
    """The value and the mask broadcast to the view's shape."""

    place: Place
    value: Value
    mask: Value | None
    kind: Literal["set", "add", "max", "min"] = "set"
    version: int = -2

    @property
    def uses(self) -> list[Name]:
        return [self.place.buffer, self.value, *self.place.values, *filter(None, [self.mask])]

    @property
    def gives(self) -> list[Name]:
        return [self.place.buffer]


@dataclass(eq=False)
class Scan:
    """Statements that take one iteration of a loop after another."""

    axis: Axis
    body: "list[Statement | Scan]"


class Check(NamedTuple):
    """A call may use its results only if `value` is zero in every iteration."""

    value: Value
    site: Site | None
    dimension: tuple[int, int] | None = None  # and its size, if `value` is an index beyond it
    capacity: Hashable = (
        None  # the loop or slice, if `value` is a length that it has no capacity for
    )
    assumption: Assumption | None = AS_READ  # None for a tie, which only torch can break
    most: int | None = None  # If it is set, `value` is a mask that may hold in so many cells.
    is_use: bool = False  # Nothing fails: it only says whether a branch has been taken.


@dataclass
class Program:
    statements: list[Statement]
    outputs: list[Value]
    checks: list[Check] = field(default_factory=list)
    # By mask: the loop in at most one of whose iterations each of its cells holds.
    groups: dict[Value, Axis] = field(default_factory=dict)


def flattened(body: Iterable[Statement | Scan]) -> list[Statement]:
    return [
        x for part in body for x in (flattened(part.body) if isinstance(part, Scan) else [part])
    ]


def dtype_of(name: Name) -> torch.dtype:
    return name.dtype if isinstance(name, Buffer) else name.meta.dtype


def value(dtype: torch.dtype, shape: Iterable[int] = ()) -> Value:
    return Value(Meta(tuple(shape), dtype, CPU))


_OVERLOADS = {"where": "self", "pow": "Tensor_Tensor"}


@functools.cache
def _op(name: str, arity: int) -> Op:
    if name == "detach":
        return primitives.DETACH
    packet = getattr(torch.ops.aten, name)
    overload = _OVERLOADS.get(name, "Tensor" if "Tensor" in packet.overloads() else "default")
    return aten.of(getattr(packet, overload), arity)


def pointwise(name: str, args: Sequence[Any], dtype: torch.dtype, shape: Any = None) -> Call:
    """A call of an ATen op on values and numbers, which broadcast."""
    shape = np.broadcast_shapes(*(x.shape for x in operands(args))) if shape is None else shape
    return Call(_op(name, len(args)), tuple(args), (value(dtype, shape),))


def conjuncts(mask: Value, maker_of: Callable[[Value], Any]) -> Iterator[Value]:
    """A mask, and the others that hold wherever it does, since it is made from them by `and`."""
    yield mask
    if isinstance(x := maker_of(mask), Apply) and x.call.op.name in CONJUNCTIONS:
        for y in x.operands:
            yield from conjuncts(y, maker_of) if y.meta.dtype is torch.bool else ()
