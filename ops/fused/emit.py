"""Write expressions as LLVM instructions, on scalars or on vectors, for either target.

A value that is the same all along the vector stays a scalar.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from loopgrad.ops.fused import elementary
from loopgrad.ops.fused import expressions as e
from loopgrad.ops.fused.expressions import Axis, Buffer, Expr, Index
from loopgrad.ops.fused.nests import Store

I1, I8, I32, I64 = map(ir.IntType, (1, 8, 32, 64))
POINTER, VOID = ir.PointerType(), ir.VoidType()
_FLOATS = {2: ir.HalfType(), 4: ir.FloatType(), 8: ir.DoubleType()}

# A load with a stride up to this one reads the whole span and shuffles it.
LONGEST_SHUFFLE = 4

# By op: the instruction for floats, for signed integers, and for unsigned ones.
_INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("frem", "srem", "urem"),
    "neg": ("fneg", "neg", "neg"),
    "and": ("and_",) * 3,
    "or": ("or_",) * 3,
    **{name: (name,) * 3 for name in ("xor", "shl", "lshr", "ashr")},
    "compare": ("fcmp_ordered", "icmp_signed", "icmp_unsigned"),
}

Value = Any  # llvmlite has no type annotations.


def type_of(dtype: np.dtype) -> Any:
    """In a register. In memory, a bool is a byte."""
    if dtype.kind == "f":
        return _FLOATS[dtype.itemsize]
    return I1 if dtype == e.BOOL else ir.IntType(8 * dtype.itemsize)


def _in_memory(dtype: np.dtype) -> Any:
    return I8 if dtype == e.BOOL else type_of(dtype)


def _width(x: Value) -> int:
    """0 for a scalar."""
    return x.type.count if isinstance(x.type, ir.VectorType) else 0


def _vector(kind: Any, width: int) -> Any:
    return ir.VectorType(kind, width) if width else kind


def _suffix(kind: Any) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{_suffix(kind.element)}"
    return "p0" if kind == POINTER else kind.intrinsic_name


def _numbers(numbers: Any) -> Value:
    return ir.Constant(ir.VectorType(I32, len(numbers)), [I32(int(n)) for n in numbers])


class Memory(NamedTuple):
    """Where a buffer lies. A lane's own has only its tile of each dimension that is a lane."""

    pointer: Value
    strides: Sequence[int]


@dataclass
class Emitter:
    """The function that is being written, and what all its points share."""

    builder: Any
    library: str = ""  # what comes before the name of a function of C's mathematics library
    memory: dict[Buffer, Memory] = field(default_factory=dict)
    origins: Sequence[Value] = ()  # by axis of lanes, the first lane of this tile
    counters: dict[Expr, Value] = field(default_factory=dict)
    streamed: Container[Buffer] = ()  # written past the cache

    def call(self, name: str, result: Any, *args: Value) -> Value:
        module = self.builder.module
        kind = ir.FunctionType(result, [x.type for x in args])
        return self.builder.call(module.globals.get(name) or ir.Function(module, kind, name), args)

    def variable(self, kind: Any, count: int | None = None) -> Value:
        """Room on the stack, which LLVM keeps in registers if it can."""
        with self.builder.goto_entry_block():
            slot = self.builder.alloca(kind if count is None else ir.ArrayType(kind, count))
        slot.type = POINTER
        return slot

    def array(self, buffer: Buffer, count: int) -> Value:
        slot = self.variable(_in_memory(buffer.dtype), count)
        slot.align = 64
        return slot

    @contextlib.contextmanager
    def loop(self, start: Value, stop: Value, step: int = 1) -> Iterator[Value]:
        b = self.builder
        before, test, body, after = b.block, *[b.append_basic_block() for _ in range(3)]
        b.branch(test)
        b.position_at_end(test)
        i = b.phi(I32)
        b.cbranch(b.icmp_signed("<", i, stop), body, after)
        b.position_at_end(body)
        yield i
        i.add_incoming(start, before)
        i.add_incoming(b.add(i, I32(step), flags=["nsw"]), b.block)
        b.branch(test)
        b.position_at_end(after)

    def spread(self, x: Value, width: int) -> Value:
        """A scalar as a vector."""
        if _width(x) == width:
            return x
        kind = ir.VectorType(x.type, width)
        if isinstance(x, ir.Constant):
            return kind([x] * width)
        first = self.builder.insert_element(kind(ir.Undefined), x, I32(0))
        return self.builder.shuffle_vector(first, kind(ir.Undefined), _numbers([0] * width))

    def pick(self, x: Value, positions: Any, more: Value = None) -> Value:
        """Elements of a vector, which `more` may follow."""
        return self.builder.shuffle_vector(x, more or x.type(ir.Undefined), _numbers(positions))

    def evaluate(self, fn: Callable[..., Expr], dtype: np.dtype, *args: Value) -> Value:
        """A function of expressions, on values that have been computed already."""
        given = [e.make("given", dtype, (), i) for i in range(len(args))]
        point = Point(self, {})
        point.values.update(zip(given, args, strict=True))
        return point.value(fn(*given))


def operands(x: Expr) -> Sequence[Expr]:
    """What is computed before an expression. Of an address, the axes are only counted along."""
    return _computed_terms(x.args) if x.op == "load" else x.args


def _computed_terms(index: Index) -> list[Expr]:
    return [x for i in index for x, _ in e.terms_of(i)[0] if x.op != "axis"]


def computed_for(store: Store) -> list[Expr]:
    """`operands`, for a store."""
    return [store.value, *_computed_terms(store.place), *filter(None, [store.mask])]


class Point:
    """One point of a nest, or `width` of them in a row along the axis `vector`."""

    def __init__(
        self,
        emitter: Emitter,
        place: Mapping[Axis, Value],
        vector: Axis | None = None,
        width: int = 0,
    ) -> None:
        self._emitter, self._builder = emitter, emitter.builder
        self._place, self._vector, self.width = place, vector if width else None, width
        self.values: dict[Expr, Value] = {**emitter.counters}

    def value(self, root: Expr) -> Value:
        for x in e.walk([root], self.values, operands):
            self.values[x] = self._computed(x)
        return self.values[root]

    def _computed(self, x: Expr) -> Value:
        b, emitter, op, kind = self._builder, self._emitter, x.op, type_of(x.dtype)
        if op == "constant":
            return _constant(x.value)
        if op == "axis":
            first = self._position(x.value)
            if x.value != self._vector:
                return first
            return b.add(emitter.spread(first, self.width), _numbers(range(self.width)))
        if op == "load":
            loaded = self._load(x.value, x.args)
            return b.trunc(loaded, _vector(I1, _width(loaded))) if kind == I1 else loaded
        args = [self.values[y] for y in x.args]
        if op == "linear":
            return self._sum(zip(args, x.value[0], strict=True), I32(x.value[1]))
        width = max(map(_width, args))
        args, result = [emitter.spread(y, width) for y in args], _vector(kind, width)
        if op in _INSTRUCTIONS:
            column = {"f": 0, "i": 1}.get(x.args[0].dtype.kind, 2)
            if op == "compare" and x.value == "!=" and not column:
                return b.fcmp_unordered("!=", *args)
            return getattr(b, _INSTRUCTIONS[op][column])(*[x.value] * (op == "compare"), *args)
        if op in ("quotient", "remainder"):
            return (b.udiv if op == "quotient" else b.urem)(
                *args, emitter.spread(I32(x.value), width)
            )
        if op in elementary.FUNCTIONS:
            return emitter.evaluate(elementary.FUNCTIONS[op], x.dtype, *args)
        if op == "select":
            return b.select(*args)
        if op in ("index", "bitcast"):
            return b.bitcast(args[0], result)
        if op == "convert":
            return self._converted(args[0], x.args[0].dtype, x.dtype, result)
        if op == "call":
            return self._one_by_one(emitter.library + x.value, result, args)
        return emitter.call(f"llvm.{op.replace('fma', 'fmuladd')}.{_suffix(result)}", result, *args)

    def _one_by_one(self, name: str, result: Any, args: list[Value]) -> Value:
        b, call = self._builder, self._emitter.call
        if not _width(args[0]):
            return call(name, result, *args)
        vector = result(ir.Undefined)
        for i in map(I32, range(result.count)):
            element = call(name, result.element, *[b.extract_element(x, i) for x in args])
            vector = b.insert_element(vector, element, i)
        return vector

    def _converted(self, x: Value, source: np.dtype, target: np.dtype, result: Any) -> Value:
        b, grows = self._builder, target.itemsize > source.itemsize or source == e.BOOL
        if source.kind == "f" and target.kind == "f":
            return (b.fpext if grows else b.fptrunc)(x, result)
        if source.kind == "f":  # As in XLA, NaN gives 0, and any other the nearest integer.
            return self._saturated(x, source, target, result)
        if target.kind == "f":
            return (b.sitofp if source.kind == "i" else b.uitofp)(x, result)
        return ((b.sext if source.kind == "i" else b.zext) if grows else b.trunc)(x, result)

    def _saturated(self, x: Value, source: np.dtype, target: np.dtype, result: Any) -> Value:
        """LLVM's own saturating conversion takes a vector apart."""
        b, ends = self._builder, np.iinfo(target)
        y = (b.fptosi if target.kind == "i" else b.fptoui)(x, result)
        cases = ("<=", ends.min, ends.min), (">=", ends.max + 1, ends.max), ("uno", 0, 0)
        for relation, bound, number in cases:
            limit, instead = (
                self._emitter.spread(_constant(kind.type(n)), _width(x))
                for kind, n in ((source, bound), (target, number))
            )
            y = b.select(b.fcmp_ordered(relation, x, limit), instead, y)
        return y

    def _position(self, axis: Axis) -> Value:
        if axis.lane is None:
            return self._place[axis]
        return self._builder.add(self._place[axis], self._emitter.origins[axis.lane], flags=["nsw"])

    def _sum(self, terms: Any, total: Value) -> Value:
        b, spread = self._builder, self._emitter.spread
        for x, factor in sorted(terms, key=lambda term: _width(term[0])):
            if factor != 1:
                kind = x.type.element if _width(x) else x.type
                x = b.mul(x, spread(kind(factor), _width(x)), flags=["nsw"])
            total = b.add(spread(total, _width(x)), x, flags=["nsw"])
        return total

    def address(self, buffer: Buffer, index: Index) -> tuple[Value, int, list[tuple[Value, int]]]:
        """The first point's pointer, the stride to the next, and any offsets that are vectors."""
        b, (pointer, strides) = self._builder, self._emitter.memory[buffer]
        dims = [*itertools.zip_longest(index, strides, buffer.lanes)]
        terms, offset = e.terms_of(e.linear((i, n) for i, n, lane in dims if lane is None))
        parts = [
            (x, n, self._position(x.value) if x.op == "axis" else self.value(x)) for x, n in terms
        ]
        parts += [(i, n, self._place[i.value]) for i, n, lane in dims if lane is not None]
        step, scalars, vectors = 0, [], []
        for x, factor, value in parts:
            step += factor * (x.op == "axis" and x.value == self._vector)
            if _width(value):
                vectors.append((value, factor))
            elif isinstance(value, ir.Constant):
                offset += factor * value.constant
            else:
                scalars.append((b.sext(value, I64), factor))
        kind = _in_memory(buffer.dtype)
        return b.gep(pointer, [self._sum(scalars, I64(offset))], source_etype=kind), step, vectors

    def _pointers(self, first: Value, step: int, offsets: Any, dtype: np.dtype) -> Value:
        total = self._sum(offsets, _numbers(step * np.arange(self.width)))
        pointers = self._builder.gep(first, [total], source_etype=_in_memory(dtype))
        pointers.type = ir.VectorType(POINTER, self.width)
        return pointers

    def _load(self, buffer: Buffer, index: Index) -> Value:
        b, emitter, width = self._builder, self._emitter, self.width
        first, step, offsets = self.address(buffer, index)
        kind, size = _in_memory(buffer.dtype), buffer.dtype.itemsize
        if not offsets and not step:
            return b.load(first, typ=kind, align=size)
        if not offsets and abs(step) <= LONGEST_SHUFFLE:
            positions = step * np.arange(width)
            first = (
                b.gep(first, [I64(int(positions.min()))], source_etype=kind) if step < 0 else first
            )
            span = b.load(first, typ=ir.VectorType(kind, abs(step) * (width - 1) + 1), align=size)
            return span if step == 1 else emitter.pick(span, positions - positions.min())
        pointers, result = self._pointers(first, step, offsets, buffer.dtype), _vector(kind, width)
        name = f"llvm.masked.gather.{_suffix(result)}.{_suffix(pointers.type)}"
        everywhere = emitter.spread(I1(1), width)
        return emitter.call(name, result, pointers, I32(size), everywhere, result(ir.Undefined))

    def store(self, store: Store, value: Value, lanes: set[int | None]) -> None:
        """Of the `lanes` that all compute the same result, the first stores it."""
        b, emitter, buffer = self._builder, self._emitter, store.buffer
        masks = [self.value(store.mask)] if store.mask else []
        for lane, origin in enumerate(() if buffer.is_local else emitter.origins):
            masks += [b.icmp_signed("==", origin, I32(0))] if lane not in lanes else []
        first, step, offsets = self.address(buffer, store.place)
        is_plain = step == 1 or not (step or _width(value))
        is_scattered = offsets or any(map(_width, masks)) or not is_plain
        width, size = self.width if step or is_scattered else 0, buffer.dtype.itemsize
        value = emitter.spread(value, width)
        value = b.zext(value, _vector(I8, width)) if buffer.dtype == e.BOOL else value
        if is_scattered:
            mask = functools.reduce(b.and_, [emitter.spread(x, width) for x in (I1(1), *masks)])
            pointers = self._pointers(first, step, offsets, buffer.dtype)
            name = f"llvm.masked.scatter.{_suffix(value.type)}.{_suffix(pointers.type)}"
            emitter.call(name, VOID, value, pointers, I32(size), mask)
            return
        with b.if_then(functools.reduce(b.and_, masks)) if masks else contextlib.nullcontext():
            if width and buffer in emitter.streamed:
                self._stream(value, first, size)
            else:
                b.store(value, first, align=size)

    def _stream(self, vector: Value, pointer: Value, itemsize: int) -> None:
        """The atomic step that reports a task as done also makes other threads see these stores."""
        b, alignment = self._builder, itemsize * (self.width & -self.width)
        excess = b.and_(b.ptrtoint(pointer, I64), I64(alignment - 1))
        with b.if_else(b.icmp_unsigned("==", excess, I64(0)), likely=True) as (aligned, other):
            with aligned:
                store = b.store(vector, pointer, align=alignment)
                store.set_metadata("nontemporal", b.module.add_metadata([I32(1)]))
            with other:  # XLA may write into an array that its caller has given up.
                b.store(vector, pointer, align=itemsize)


def _constant(number: Any) -> Value:
    kind = type_of(number.dtype)
    return kind(float(number) if number.dtype.kind == "f" else int(number))
