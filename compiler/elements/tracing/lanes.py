"""Python values that differ between lanes: indices, and whatever they look up.

An operation runs on all lanes in NumPy where that is exact, and otherwise in Python, once for
each distinct set of operands. A use that needs one real value splits the lanes by it.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from loopgrad.compiler.elements.ir.sorting import Groups, group
from loopgrad.compiler.elements.tracing.frames import Frame
from loopgrad.compiler.trees import leaves, replace

_LARGEST = 1 << 31  # Products of such numbers still fit an int64.
_DTYPES: dict[type, Any] = {int: np.int64, float: np.float64, bool: np.bool_}
_WIDE = frozenset({int, float, bool, np.int64, np.float64})
_CONTAINERS = (tuple, list, dict, range, np.ndarray)


class Lanes:
    """A value of one type in each lane: a number in `values`, or a container in `items[values]`.

    With `mixed`, some lanes hold a Python number and others NumPy's, as `max(np.int64(-1), 0)`
    leaves them. That is fine for as long as it cannot show.
    """

    __slots__ = ("frame", "items", "kind", "mixed", "values")
    __array_ufunc__ = None

    def __init__(
        self,
        values: np.ndarray,
        frame: Frame,
        kind: type,
        items: Sequence[Any] | None = None,
        mixed: bool = False,
    ) -> None:
        self.values, self.frame, self.kind = values, frame, kind
        self.items, self.mixed = items, mixed

    def now(self) -> np.ndarray:
        """`values` for the running lanes."""
        return self.frame.nest.top.take(self.values, self.frame)

    def real(self, value: Any) -> Any:
        """What an entry of `values` stands for."""
        return self.kind(value) if self.items is None else self.items[value]

    def single(self, *, typed: bool = True) -> Any:
        """The real value, in the lanes that go on."""
        if typed and self.mixed:
            self.frame.nest.diverge("its numbers are partly Python's and partly NumPy's")
        values = self.now()
        self.frame.nest.split(values)
        return self.real(values[0])

    def __bool__(self) -> bool:
        truth = apply(bool, self)
        return truth.single() if isinstance(truth, Lanes) else truth

    def __iter__(self) -> Iterator[Any]:
        if self.kind is dict:
            return iter(self.single())
        return (apply(operator.getitem, self, i) for i in range(len(self)))

    def __len__(self) -> int:
        return int(apply(len, self))

    def __getitem__(self, index: Any) -> Any:
        return apply(operator.getitem, self, index)

    def __contains__(self, item: Any) -> bool:
        return bool(apply(operator.contains, self, item))

    def __round__(self, *digits: Any) -> Any:
        return apply(round, self, *digits)

    def __format__(self, spec: str) -> str:
        return format(self.single(), spec)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.single(), dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.kind, name):
            raise AttributeError(name)
        if name in ("item", "astype", "tolist"):
            return _Method(self, name)
        if callable(getattr(self.kind, name)):
            return getattr(self.single(), name)
        return apply(operator.attrgetter(name), self)

    @classmethod
    def __torch_function__(cls, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Having this gets lanes past torch's argument parser, and on to the trace's mode."""
        return fn(*singles(args), **singles(kwargs or {}))


class _Method:
    def __init__(self, owner: Lanes, name: str) -> None:
        self.__self__, self._name = owner, name

    def __call__(self, *args: Any) -> Any:
        return apply(lambda x, *rest: getattr(x, self._name)(*rest), self.__self__, *args)


def of(values: np.ndarray, frame: Frame, kind: type) -> Any:
    """Numbers, one for each lane of `frame`. If they are all the same, just that number."""
    bits = values.view(f"i{values.itemsize}")
    if bits[0] == bits[-1] and (bits == bits[0]).all():
        return kind(values[0])
    return Lanes(values, frame, kind)


def singles(tree: Any) -> Any:
    """Arguments with a real value in place of each `Lanes`."""
    return replace(tree, lambda x: x.single() if isinstance(x, Lanes) else x)


def apply(fn: Callable[..., Any], *args: Any) -> Any:
    """Call a function that has no side effect, on plain data, in each lane."""
    varying = leaves(args, Lanes)
    if not varying:
        return fn(*args)
    result = _in_numpy(fn, args, varying)
    return _in_python(fn, args, varying) if result is None else result


def _choose(beats: np.ufunc) -> Callable[..., Any]:
    return lambda a, b: np.where(beats(b, a), b, a)


def _whole(rounding: np.ufunc) -> Callable[..., np.ndarray]:
    return lambda x: rounding(x) if x.dtype.kind == "f" else x


_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)
_COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
_EXACT: dict[Any, Callable[..., np.ndarray]] = {
    **{fn: fn for fn in (operator.add, operator.sub, operator.mul, *_DIVISIONS, *_COMPARISONS)},
    **{fn: fn for fn in (operator.neg, operator.and_, operator.or_, operator.xor, operator.abs)},
    **{fn: fn for fn in (abs, np.abs, np.floor, np.ceil, np.round, np.rint)},
    **dict.fromkeys((float, bool), np.asarray),
    int: _whole(np.trunc),
    round: _whole(np.rint),
    math.floor: _whole(np.floor),
    math.ceil: _whole(np.ceil),
    max: _choose(np.greater),
    min: _choose(np.less),
}


def _in_numpy(fn: Any, args: Sequence[Any], varying: list[Lanes]) -> Any:
    """The result, or None unless it is certain to be Python's."""
    top = varying[0].frame.nest.top
    if fn is operator.getitem:
        return _look_up(args[0], args[1], top)
    kinds = [x.kind if isinstance(x, Lanes) else type(x) for x in args]
    if fn is bool and varying[0].items is None:
        return of(varying[0].now() != 0, top, bool)
    if fn not in _EXACT or not _WIDE.issuperset(kinds) or len(args) != 1 + (fn in _BINARY):
        return None
    arrays = [x.now() if isinstance(x, Lanes) else np.array([x]) for x in args]
    if not all(x.dtype != object and -_LARGEST < x.min() <= x.max() < _LARGEST for x in arrays):
        return None
    if fn in _DIVISIONS and not arrays[1].all():
        return None
    kind = type(fn(*(kind(x[0]) for kind, x in zip(kinds, arrays, strict=True))))
    mixed = any(x.mixed for x in varying) and issubclass(kind, np.number)
    if fn in (min, max) and len(set(kinds)) > 1:
        if set(kinds) not in ({int, np.int64}, {float, np.float64}):
            return None
        kind, mixed = arrays[0].dtype.type, True
    numbers = (x.astype(np.int64) if x.dtype == bool else x for x in arrays)
    values = _EXACT[fn](*numbers).astype(_DTYPES.get(kind, kind), copy=False)
    return Lanes(values, top, kind, mixed=True) if mixed else of(values, top, kind)


_BINARY = frozenset(
    (operator.add, operator.sub, operator.mul, operator.and_, operator.or_, operator.xor, min, max,
     *_DIVISIONS, *_COMPARISONS)
)  # fmt: skip


def is_whole(value: Any) -> bool:
    """Whether a value is an int, or one in each lane."""
    kind = value.kind if isinstance(value, Lanes) else type(value)
    return kind is int or issubclass(kind, np.integer)


def _look_up(table: Any, index: Any, top: Frame) -> Any:
    index = index if type(index) is tuple else (index,)
    if not isinstance(table, np.ndarray) or table.dtype.kind not in "biuf":
        return None
    if len(index) != table.ndim or not all(map(is_whole, index)):
        return None
    where = tuple(i.now() if isinstance(i, Lanes) else i for i in index)
    return of(np.asarray(table)[where], top, table.dtype.type)


def _in_python(fn: Any, args: Sequence[Any], varying: list[Lanes]) -> Any:
    nest = varying[0].frame.nest
    if any(x.mixed for x in varying):
        nest.diverge("its numbers are partly Python's and partly NumPy's")
    columns = {id(x): x.now() for x in varying}
    groups, *others = (group(column) for column in columns.values())
    for other in others:
        groups = group(groups.numbers * len(other.members) + other.numbers)

    def call(lane: int) -> Any:
        def pick(x: Any) -> Any:
            return x.real(columns[id(x)][lane]) if isinstance(x, Lanes) else x

        return fn(*(pick(x) if i in whole else replace(x, pick) for i, x in enumerate(args)))

    whole = {i for i, x in enumerate(args) if isinstance(x, Lanes) or not leaves(x, Lanes)}
    return _gathered([call(lane) for lane in groups.members.tolist()], groups, nest.top)


def _gathered(results: list[Any], groups: Groups, top: Frame) -> Any:
    """One value from the result of each group. Only the lanes of one type go on."""
    kinds = np.array([id(type(result)) for result in results])
    first, numbers = results[groups.numbers[0]], groups.numbers
    kind, nest = type(first), top.nest
    if (kinds != kinds[0]).any():
        nest.split(kinds[numbers])
        numbers = nest.top.take(numbers, top)
        results = [result if type(result) is kind else first for result in results]
    is_number = kind in _DTYPES or issubclass(kind, np.integer | np.floating | np.bool_)
    if is_number and (kind is not int or max(map(abs, results)) < 1 << 63):
        return of(np.array(results, _DTYPES.get(kind, kind))[numbers], nest.top, kind)
    is_container = kind in _CONTAINERS or kind is np.matrix
    if is_container and not any(leaves(result, Lanes) for result in results):
        return Lanes(numbers, nest.top, kind, results)
    nest.split(np.array([id(result) for result in results])[numbers])
    return first


def _operator(fn: Callable[..., Any], swap: bool = False) -> Callable[..., Any]:
    def method(self: Lanes, *other: Any) -> Any:
        if other and hasattr(other[0], "__torch_function__") and not isinstance(other[0], Lanes):
            return NotImplemented  # a tensor, or a proxy
        return apply(fn, *other, self) if swap else apply(fn, self, *other)

    return method


def _conversion(convert: Callable[[Any], Any], typed: bool) -> Callable[..., Any]:
    return lambda self: convert(self.single(typed=typed))


for _name in "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul".split():  # noqa: SIM905
    setattr(Lanes, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
    setattr(Lanes, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), swap=True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert"):
    setattr(Lanes, f"__{_name}__", _operator(getattr(operator, _name)))
for _convert in (operator.index, int, float, hash, str, repr):
    setattr(Lanes, f"__{_convert.__name__}__", _conversion(_convert, _convert is repr))
