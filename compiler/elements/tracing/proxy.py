"""What the user's code holds in place of a tensor, a NumPy array or a float.

A proxy only forwards: the tracer's `Libraries` say what each operation does.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from loopgrad.compiler.elements.tracing import lanes
from loopgrad.compiler.elements.tracing.memory import Access, Grad, View
from loopgrad.compiler.elements.tracing.tracer import current, is_tracing
from loopgrad.interop.specs import JAX_DTYPES, dense_strides
from loopgrad.interop.torch_internals import without_torch_function

CPU = torch.device("cpu")


class Proxy:
    """A traced value."""

    __slots__ = ("device", "region")
    region: View
    device: torch.device
    imitates: ClassVar[type]

    def __init__(self, view: View, device: torch.device = CPU) -> None:
        _set_region(self, view)
        _set_device(self, device)

    def _call(self, name: str, fn: Any, *args: Any, **kwargs: Any) -> Any:
        return _forward(isinstance(self, TracedTensor), name, fn, args, kwargs)

    def value(self, *, is_data: bool = False) -> Any:
        """The real value, in the lanes that go on. `is_data` is as for `Tracer.evaluate`."""
        tracer = current()
        with without_torch_function():
            values = tracer.evaluate(self.region, is_data=is_data)
            if len(values) > 1 and values.size:
                tracer.nest.split(np.ascontiguousarray(values).reshape(len(values), -1).view("u1"))
            if isinstance(self, TracedTensor):
                return torch.from_numpy(values[0, ...].copy()).to(self.region.storage.dtype)
            return self.from_array(values[0, ...])

    @classmethod
    def from_array(cls, array: np.ndarray) -> Any:
        """The array, NumPy scalar or float that a proxy of this class stands for."""
        if issubclass(cls, TracedFloat):
            return array.item()
        return array[()] if issubclass(cls, TracedScalar) else array

    def number(self) -> Any:
        """The one element's value in each lane: a NumPy scalar's as such, any other as Python's."""
        if math.prod(self.region.shape) != 1:
            return self._number(lambda value: value.item())  # which raises
        tracer, dtype = current(), self.region.storage.dtype
        with without_torch_function():
            values = tracer.evaluate(self.region).ravel()
            if isinstance(self, TracedScalar):
                return lanes.of(values, tracer.nest.top, JAX_DTYPES[dtype].type)
            kind: Any = float if dtype.is_floating_point else bool if dtype is torch.bool else int
            return lanes.of(values.astype(kind, copy=False), tracer.nest.top, kind)

    def truth(self) -> Any:
        """A bool in each lane."""
        if math.prod(self.region.shape) != 1:
            return self._number(bool)  # which raises
        tracer = current()
        with without_torch_function():
            values = tracer.evaluate(self.region).ravel()
        return lanes.of(values != 0, tracer.nest.top, bool)

    def _number(self, convert: Callable[[Any], Any], is_data: bool = False) -> Any:
        value = self.value(is_data=is_data)
        with without_torch_function():
            return convert(value)

    def __bool__(self) -> bool:
        return bool(self.truth())

    def __int__(self) -> int:
        return self._number(int)

    def __index__(self) -> int:
        return self._number(operator.index)

    def __float__(self) -> float:
        return self._number(float, is_data=True)

    def __format__(self, spec: str) -> str:
        return self._number(lambda value: format(value, spec))

    def __str__(self) -> str:
        return self._number(str)

    def __repr__(self) -> str:
        return self._number(repr) if is_tracing() else object.__repr__(self)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self._number(lambda value: np.array(value, dtype), is_data=True)

    def __pos__(self) -> Any:
        return self

    @classmethod
    def __torch_function__(cls, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _forward(True, fn.__name__, fn, args, kwargs or {})

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return _forward(False, name, getattr(ufunc, method), args, kwargs)

    def __array_function__(self, fn: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _forward(False, fn.__name__, fn, args, kwargs)


def _forward(
    is_torch: bool, name: str, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    tracer = current()
    library = tracer.libraries.torch if is_torch else tracer.libraries.numpy
    with without_torch_function():
        return library(tracer, name, fn, args, kwargs)


# The slots' own setters pass by the `__setattr__` below, which would slow down every operation.
_set_region, _set_device = (vars(Proxy)[name].__set__ for name in ("region", "device"))


class _Shaped(Proxy):
    __slots__ = ()

    @property
    def ndim(self) -> int:
        return len(self.region.shape)

    def __len__(self) -> int:
        if not self.region.shape:
            raise TypeError("len() of a 0-d tensor")
        return self.region.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __reversed__(self) -> Any:
        return self.flip(0) if isinstance(self, TracedTensor) else iter(self[::-1])

    def __contains__(self, item: Any) -> bool:
        return bool((self == item).any())

    def __getitem__(self, index: Any) -> Any:
        return self._call("getitem", operator.getitem, self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self._call("setitem", operator.setitem, self, index, value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        member = getattr(self.imitates, name)

        def fn(x: Any, *args: Any, **kwargs: Any) -> Any:
            attribute = getattr(x, name)
            return attribute(*args, **kwargs) if callable(member) else attribute

        return Method(self, name, fn) if callable(member) else self._call(name, fn, self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in Proxy.__slots__:
            current().refuse(f"`.{name}` of a traced tensor is set", "Set it outside the function.")
        object.__setattr__(self, name, value)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.detach().clone() if isinstance(self, TracedTensor) else self.copy()


class Method:
    """A method of a proxy."""

    def __init__(self, owner: Proxy, name: str, fn: Callable[..., Any]) -> None:
        self.__self__, self._name, self._fn = owner, name, fn

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__self__._call(self._name, self._fn, self.__self__, *args, **kwargs)


class TracedTensor(_Shaped):
    """In place of a torch tensor."""

    __slots__ = ()
    __array_ufunc__ = None  # type: ignore[assignment]  # so that `np.float64 * tensor` comes here
    imitates = torch.Tensor

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.region.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.region.storage.dtype

    @property
    def requires_grad(self) -> bool:
        view, position = self.region, self.region.storage.origin
        if type(position) is int and view.access is Access.KEEP and not view.storage.writes:
            about = current().state.described[position]
            return about.differentiable if about.is_jax else about.requires_grad
        return view.grad is Grad.LIVE

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    def __hash__(self) -> int:
        return id(self)


class TracedArray(_Shaped):
    """In place of a NumPy array."""

    __slots__ = ()
    imitates: ClassVar[type] = np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.region.shape

    @property
    def dtype(self) -> np.dtype:
        return JAX_DTYPES[self.region.storage.dtype]

    @property
    def size(self) -> int:
        return math.prod(self.region.shape)

    def __pos__(self) -> Any:
        return self.copy(order="K")


class _Immutable(Proxy):
    """A number: `+=` makes a new one, and it hashes and rounds by value."""

    __slots__ = ()

    def __hash__(self) -> int:
        return self._number(lambda value: hash(np.asarray(value).item()))

    def __round__(self, digits: int | None = None) -> Any:
        if digits is None:
            return lanes.apply(round, self.number())
        return self._number(lambda value: round(value, digits), is_data=True)


class TracedScalar(_Immutable, TracedArray):
    """In place of a NumPy scalar."""

    __slots__ = ()
    imitates = np.generic


class TracedFloat(_Immutable):
    """In place of a Python float."""

    __slots__ = ()
    imitates = float


def is_contiguous(view: View) -> bool:
    pairs = zip(view.shape, view.strides, dense_strides(view.shape), strict=True)
    return 0 in view.shape or all(n == 1 or ours == dense for n, ours, dense in pairs)


def _operator(name: str, fn: Callable[..., Any], swap: bool = False) -> Callable[..., Any]:
    def method(self: Proxy, *other: Any) -> Any:
        # The operand that is highest in torch > NumPy > float says whose rules hold.
        leader = self
        if other and not isinstance(self, TracedTensor):
            if isinstance(other[0], TracedTensor | torch.Tensor):
                leader = TracedTensor(self.region)
            elif isinstance(other[0], TracedArray | np.ndarray | np.generic):
                leader = TracedArray(self.region)
        return leader._call(name, fn, *((*other, self) if swap else (self, *other)))

    return method


def _in_place(name: str, fn: Callable[..., Any]) -> Callable[..., Any]:
    plain = _operator(name, fn)

    def method(self: Proxy, other: Any) -> Any:
        if isinstance(self, _Immutable):
            return plain(self, other)
        return self._call(f"{name}_", getattr(operator, f"i{fn.__name__.strip('_')}"), self, other)

    return method


_ARITHMETIC = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "true_divide", "pow": "pow",
    "floordiv": "floor_divide", "mod": "remainder", "matmul": "matmul",
    "lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift",
    "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor",
}  # fmt: skip
_OTHERS = {
    "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "eq",
    "ne": "not_equal", "neg": "negative", "abs": "abs", "invert": "bitwise_not",
}  # fmt: skip
for _dunder, _name in (_ARITHMETIC | _OTHERS).items():
    _fn = getattr(operator, f"__{_dunder}__")
    _define = functools.partial(setattr, Proxy)
    _define(f"__{_dunder}__", _operator(_name, _fn))
    if _dunder in _ARITHMETIC:
        _define(f"__r{_dunder}__", _operator(_name, _fn, swap=True))
        _define(f"__i{_dunder}__", _in_place(_name, _fn))
