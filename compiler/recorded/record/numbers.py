"""Follow what Python does with a size that changes from call to call.

In a *probe*, which is a recording at other sizes than the call's, each such size is a `Number`.
Sums and products of integers stay plain values, since `sized.fit` finds their formulas by comparing
probes. Their comparisons are noted, to be made again for each call. All other arithmetic becomes
calls in the log. Any use that cannot be followed, such as `hash(n)`, stops the probe.
"""

import builtins
import collections
import contextlib
import math
import operator
from collections.abc import Callable, Hashable, Iterator
from types import FrameType
from typing import Any, NoReturn

import torch

from loopgrad.compiler.ir import primitives as p
from loopgrad.compiler.ir.aten import Aten, of
from loopgrad.compiler.ir.graphs import Meta, Op, Value
from loopgrad.compiler.trees import leaves, replace
from loopgrad.compiler.watching.watch import LookingAway, Watch
from loopgrad.interop import python_internals as cpython

_ops = torch.ops.aten
_ARITHMETIC = {
    "add": _ops.add.Tensor, "sub": _ops.sub.Tensor, "mul": _ops.mul.Tensor,
    "truediv": _ops.div.Tensor, "floordiv": _ops.floor_divide.default,
    "mod": _ops.remainder.Tensor, "pow": _ops.pow.Tensor_Tensor,
}  # fmt: skip
_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"
_UNFOLLOWED = "int", "float", "complex", "hash", "repr", "str", "format", "round", "trunc"
_LARGEST_EXPONENT = 700
_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_len, _MATH = len, {name: getattr(math, name) for name in ("sqrt", "exp", "log")}


class Number:
    """It claims to be an `int` or a `float`. Torch takes it as it does its own symbolic numbers."""

    def __init__(self, numbers: "Numbers", value: Any, held: Value | None) -> None:
        self.numbers, self.value = numbers, value
        self.held = held  # None for a sum or a product of sizes

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> Any:
        return self.numbers.compute("mul", self, -1)

    def __abs__(self) -> Any:
        return -self if self.numbers.compare("lt", self, 0) else self

    def __index__(self) -> int:
        """`range` and `[x] * n` take it, and the log shows what comes of that."""
        with LookingAway():
            if self.held is not None or not cpython.is_counting(cpython.frame_at(1)):
                self.numbers.give_up("as an index")
        return self.value

    def __reduce_ex__(self, _: Any) -> NoReturn:
        raise TypeError("a size that changes is kept in an object")


def _add_operators() -> None:
    def add(name: str, method: Callable[..., Any]) -> None:
        setattr(Number, f"__{name}__", method)

    for name in _ARITHMETIC:
        add(name, lambda a, b, name=name: a.numbers.compute(name, a, b))
        add(f"r{name}", lambda b, a, name=name: b.numbers.compute(name, a, b))
    for name in _COMPARISONS:
        add(name, lambda a, b, name=name: a.numbers.compare(name, a, b))
    for name in _UNFOLLOWED:
        add(name, lambda a, *_, name=name: a.numbers.give_up(f"in `{name}`"))


_add_operators()


class _Int(Number, torch.SymInt):  # type: ignore[misc]
    pass


class _Float(Number, torch.SymFloat):  # type: ignore[misc]
    pass


def plain(x: Any) -> Any:
    """The value of a `Number`, or of a shape that holds some. Anything else is itself."""
    if type(x) is torch.Size:
        return torch.Size(map(plain, x))
    return x.value if isinstance(x, Number) else x


class Numbers:
    """Those of one probe. The reads in `changing` give a `Number`, and the others an `int`."""

    def __init__(
        self,
        watch: Watch,
        changing: set[Hashable],
        add: Callable[..., Any],
        expect: Callable[..., Any],
    ) -> None:
        self._watch, self._changing, self._add, self._expect = watch, changing, add, expect
        self._passed: list[Number] = []  # to the torch function that is running
        self._unseen: list[Number] = []  # those of them that are computed, and no op has taken
        self.reads: dict[Hashable, set[Any]] = collections.defaultdict(set)
        # By site and comparison, each difference that has been compared with 0.
        self.comparisons: dict[tuple[Any, str], list[int]] = collections.defaultdict(list)
        self.counters: dict[Hashable, set[Any]] = collections.defaultdict(set)

    def argument(self, value: Any) -> Number:
        return self._number(value, None if type(value) is int else self._value_of(value))

    def read(self, name: str, answer: Any) -> Any:
        """What to give Python for a tensor's shape, or for another size."""
        if type(answer) is torch.Size or type(answer) is tuple:
            return type(answer)([self.read(f"{name}[{i}]", x) for i, x in enumerate(answer)])
        if type(answer) is not int:
            return answer
        self.reads[key := (self._watch.site(), name)].add(answer)
        return self._number(answer, None) if key in self._changing else answer

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """`len` and the functions of `math` give plain numbers, so they are replaced meanwhile."""

        def length(x: Any, /) -> Any:
            if not self._watch.is_watching(cpython.frame_at(1)):
                return _len(x)
            count = _len(x)
            with LookingAway():
                return self.read("len", count)

        builtins.len, self._watch.on_return = length, self._note_counters
        vars(math).update({name: _following(fn) for name, fn in _MATH.items()})
        try:
            yield
        finally:
            builtins.len, self._watch.on_return = _len, None
            vars(math).update(_MATH)

    def _note_counters(self, frame: FrameType) -> None:
        """A loop's variable, or a count of its iterations, tells later code a size too."""
        for name in cpython.read_after_loops(frame.f_code):
            if type(value := frame.f_locals.get(name)) in (int, float):
                self.counters[frame.f_code, name].add(value)

    def give_up(self, how: str) -> NoReturn:
        with LookingAway():
            self._watch.stop(f"a size that changes is used {how}")

    def compute(self, name: str, a: Any, b: Any) -> Any:
        if not (_is_number(a) and _is_number(b)):
            return NotImplemented
        if name in ("truediv", "floordiv", "mod") and isinstance(b, Number) and not b:
            raise ZeroDivisionError
        with LookingAway():
            value = getattr(operator, name)(plain(a), plain(b))
            if name in ("add", "sub", "mul") and _is_polynomial(a) and _is_polynomial(b):
                return self._number(value, None)
            is_int = type(value) is int and abs(value) < 1 << 40 and name != "pow"
            if not (is_int or (type(value) is float and math.isfinite(value))):
                self.give_up(f"in a `{name}` that torch may compute in another way")
            given = [self._value_of(x, type(value)) for x in (a, b)]
            return self._number(value, self._emit(of(_ARITHMETIC[name], 2), given, type(value)))

    def apply(self, fn: Callable[[float], float], x: Number) -> Number:
        """One of `_MATH`. At a size for which it would raise, the comparison fails."""
        value = fn(x.value)
        name, limit = ("lt", _LARGEST_EXPONENT) if fn is _MATH["exp"] else ("gt", 0)
        self.compare(name, x, limit)
        with LookingAway():
            op = of(getattr(_ops, fn.__name__).default, 1)
            return self._number(value, self._emit(op, [self._value_of(x, float)], float))

    def compare(self, name: str, a: Number, b: Any) -> Any:
        if not _is_number(b):
            return NotImplemented
        with LookingAway():
            outcome = getattr(operator, name)(a.value, plain(b))
            if _is_polynomial(a) and _is_polynomial(b):
                self.comparisons[self._watch.site(), name].append(a.value - plain(b))
                return outcome
            given = [self._value_of(x, float) for x in (a, b)]
            self._expect(
                p.EXPECT, self._emit(of(getattr(_ops, name).Tensor, 2), given, bool), outcome
            )
            return outcome

    @contextlib.contextmanager
    def passing(self, arguments: Any) -> Iterator[Any]:
        """Around a call of a torch function, which gets these arguments with plain numbers."""
        found: list[Number] = []

        def unwrap(x: Any) -> Any:
            found.extend(leaves([*x] if type(x) is torch.Size else x, Number))
            return plain(x)

        arguments = replace(arguments, unwrap)
        self._passed, self._unseen = found, [x for x in found if x.held is not None]
        try:
            yield arguments
        finally:
            self._passed = []
        if self._unseen:
            self.give_up("in a call that takes only fixed numbers")

    def in_operands(self, op: Aten, values: tuple[Any, ...]) -> tuple[Any, ...]:
        """An op's arguments, with a value of the log for each `Number` that has reached it."""
        new = [*values]
        for i, x in enumerate(values if self._passed else ()):
            is_fill = op.parameters[i] == "fill_value"
            if type(x) not in (int, float) or not (is_fill or i in op.numbers):
                continue
            for number in [each for each in self._passed if each.value == x][:1]:
                self._unseen = [each for each in self._unseen if each is not number]
                new[i] = value = self._value_of(number)
                if not is_fill:
                    new[i] = Value(value.meta._replace(is_number=True))
                    self._add(p.AS_NUMBER, (value,), (new[i],))
        return tuple(new)

    def _number(self, value: Any, held: Value | None) -> Number:
        return (_Int if type(value) is int else _Float)(self, value, held)

    def _value_of(self, x: Any, kind: type | None = None) -> Value:
        own = float if isinstance(x, float) else int
        held = x.held if isinstance(x, Number) else None
        held = held or self._emit(p.SCALAR, [own(plain(x)), _meta(own)], own)
        return held if kind in (None, own) else self._emit(p.ASSIGN, [held, _meta(kind)], kind)

    def _emit(self, op: Op, args: list[Any], kind: Any) -> Value:
        self._add(op, tuple(args), (out := Value(_meta(kind)),))
        return out


def _following(fn: Callable[..., float]) -> Callable[..., Any]:
    def follow(*args: Any) -> Any:
        is_ours = _len(args) == 1 and isinstance(args[0], Number)
        return args[0].numbers.apply(fn, args[0]) if is_ours else fn(*args)

    return follow


def _meta(kind: Any) -> Meta:
    return Meta((), _DTYPES[kind], torch.device("cpu"))


def _is_number(x: Any) -> bool:
    return type(x) in _DTYPES or isinstance(x, Number)


def _is_polynomial(x: Any) -> bool:
    return x.held is None if isinstance(x, Number) else type(x) is not float
