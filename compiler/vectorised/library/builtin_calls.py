"""Python's built-in functions, and the pure ones of `math` and NumPy."""

import functools
import itertools
import math
import numbers
import operator as op
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from loopgrad.compiler.guards.libraries import is_pure, module_of
from loopgrad.compiler.trees import leaves
from loopgrad.compiler.vectorised.ir.statements import CPU, Unfit
from loopgrad.compiler.vectorised.library import (
    appending,
    containers,
    numpy_calls,
    operators,
    series,
)
from loopgrad.compiler.vectorised.values import arithmetic, dispatch, merging, tensors
from loopgrad.compiler.vectorised.values import symbols as s
from loopgrad.compiler.vectorised.values.builder import Builder
from loopgrad.compiler.vectorised.values.tensors import Traced

_ON_DATA = (
    round,
    pow,
    sorted,
    str,
    set,
    frozenset,
    torch.device,
    torch.Size,
    torch.get_default_dtype,
)
_IN_NUMPY = frozenset((
    "array", "asarray", "matrix", "arange", "linspace", "round", "clip", "prod", "sum", "mean",
    "max", "min", "cumsum", "stack", "concatenate", "meshgrid", "outer", "dot", "where", "argsort",
    "unravel_index", "dtype",
))  # fmt: skip
_READING_METHODS = frozenset((
    "astype", "reshape", "item", "tolist", "sum", "mean", "max", "min", "flatten", "ravel", "copy",
    "transpose", "index", "count", "bit_length", "startswith", "endswith", "lower", "numel",
))  # fmt: skip


def _number(b: Builder, x: Any) -> Any:
    return tensors.number(b, x) if isinstance(x, Traced) and x.kind is not list else x


def _convert(kind: type, b: Builder, x: Any = 0) -> Any:
    x = _number(b, x)
    return arithmetic.converted(b, x, kind) if s.is_number(x) else operators.on_data(b, kind, x)


def _length(b: Builder, x: Any) -> Any:
    if isinstance(x, containers.Packed):
        return tensors.number(b, x.count)
    return len(x) if type(x) in (list, tuple, dict) else series.series_of(b, x).length


def _range(b: Builder, *args: Any) -> Any:
    return range(*args) if containers.is_plain(args) else series.of_range(b, *args)


def _extreme(fn: Callable[..., Any], b: Builder, *args: Any) -> Any:
    def pick(x: Any, y: Any) -> Any:
        if s.is_number(x) and s.is_number(y):
            return arithmetic.extreme(b, fn, x, y)
        beats = operators.truth(b, operators.apply(b, op.gt if fn is max else op.lt, y, x))
        return merging.known(merging.merged(b, beats, y, x))

    return functools.reduce(pick, args if len(args) > 1 else series.items_of(b, *args))


def _sum(b: Builder, items: Any, start: Any = 0) -> Any:
    add = functools.partial(operators.apply, b, op.add)
    return functools.reduce(add, series.items_of(b, items), start)


def _isinstance(b: Builder, x: Any, kinds: Any) -> bool:
    options = kinds if type(kinds) is tuple else getattr(kinds, "__args__", (kinds,))
    is_simple = all(type(k) is type or k in (torch.Tensor, numbers.Number) for k in options)
    # An int beside a float, and a number beside a tensor, have lost their kind.
    is_unsure = isinstance(x, s.Symbol) or (isinstance(x, Traced) and x.storage.may_be_number)
    if not is_simple or is_unsure or isinstance(x, series.Series | containers.Packed):
        raise Unfit("`isinstance` asks about a value that changes")
    return issubclass(x.kind, kinds) if isinstance(x, Traced) else isinstance(x, kinds)


def _listed(kind: type, b: Builder, x: Any = ()) -> Any:
    return kind(x if type(x) is range else series.items_of(b, x))


def _truths(join: Callable[..., Any], b: Builder, items: Any) -> Any:
    return join(b, [operators.truth(b, x) for x in series.items_of(b, items)])


def _unset(dtype: torch.dtype, b: Builder, *sizes: Any) -> Traced:
    if not sizes or not all(type(n) is int for n in sizes):
        raise Unfit("a legacy constructor gets more than sizes")
    return dispatch.run(b, torch.zeros, sizes, {"dtype": dtype, "device": CPU}, CPU)


_HANDLERS: dict[Any, Callable[..., Any]] = {
    **{kind: functools.partial(_convert, kind) for kind in (int, float, np.float32, np.float64)},
    **{kind: functools.partial(_convert, kind) for kind in (np.int32, np.int64)},
    **{fn: functools.partial(_extreme, fn) for fn in (max, min)},
    **{kind: functools.partial(_listed, kind) for kind in (list, tuple)},
    all: functools.partial(_truths, arithmetic.all_of),
    any: functools.partial(_truths, arithmetic.any_of),
    torch.FloatTensor: functools.partial(_unset, torch.float32),
    torch.DoubleTensor: functools.partial(_unset, torch.float64),
    torch.LongTensor: functools.partial(_unset, torch.int64),
    bool: operators.truth,
    len: _length,
    range: _range,
    sum: _sum,
    slice: lambda _, *args: slice(*args),
    abs: lambda b, x: operators.apply(b, abs, x),
    divmod: lambda b, *args: tuple(operators.on_data(b, f, *args) for f in (op.floordiv, op.mod)),
    isinstance: _isinstance,
    torch.is_tensor: lambda b, x: _isinstance(b, x, torch.Tensor),
    enumerate: series.enumerated,
    zip: series.zipped,
    reversed: series.backwards,
    itertools.product: series.product,
    np.ndindex: series.cells,
}


def handler_for(fn: Any) -> Callable[..., Any] | None:
    """What to call, with the builder first, in place of a library's function."""
    fn = range if fn is getattr(sys.modules.get("numba"), "prange", range) else fn
    if type(fn).__hash__ is None:
        return None
    if fn in _HANDLERS:
        return _HANDLERS[fn]
    name = getattr(fn, "__name__", "")
    is_numpys = getattr(np, name, None) is fn and is_pure(module_of(fn, None), name)
    if is_numpys and (isinstance(fn, np.ufunc) or name in _IN_NUMPY or fn in numpy_calls.FILLS):
        return functools.partial(_in_numpy, fn)
    if vars(math).get(name, math) is fn:
        return lambda b, *args: operators.on_data(b, fn, *(_number(b, x) for x in args))
    return functools.partial(_on_data, fn) if fn in _ON_DATA else None


def _on_data(fn: Callable[..., Any], b: Builder, /, *args: Any, **kwargs: Any) -> Any:
    if "out" in kwargs or not containers.is_plain(kwargs):
        raise Unfit(f"`{fn.__name__}` gets a keyword that is no plain data")
    return operators.on_data(b, functools.partial(fn, **kwargs) if kwargs else fn, *args)


def _in_numpy(fn: Any, b: Builder, /, *args: Any, **kwargs: Any) -> Any:
    if fn in numpy_calls.FILLS or leaves(args, Traced):
        return numpy_calls.function(b, fn, args, kwargs)
    if fn is np.clip and not all(map(s.is_static, args)):
        return numpy_calls.function(b, fn, args, kwargs)
    # An array among the later arguments may be the one to write to.
    has_output = any(isinstance(x, np.ndarray) for x in args[getattr(fn, "nin", 2) :])
    if has_output and fn not in (np.where, np.meshgrid):
        raise Unfit(f"`{fn.__name__}` may write to an array")
    return _on_data(fn, b, *args, **kwargs)


def method(b: Builder, x: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A method of a container, or of plain data."""
    if type(x) in (list, containers.Packed) and name == "append":
        return appending.append(b, x, *args, **kwargs)
    if type(x) is list and name == "extend":
        return containers.changing(b, x).extend(series.items_of(b, *args))
    if type(x) is dict and name in ("items", "keys", "values"):
        return tuple(getattr(containers.used(b, x), name)())
    if type(x) is dict and name == "get":
        key, default = (*args, None)[:2]
        parts, table = key if type(key) is tuple else (key,), containers.used(b, x)
        return operators.on_data(
            b, lambda *k: table.get(k if parts is key else k[0], default), *parts
        )
    if name == "item" and s.is_number(x) and issubclass(kind := s.kind_of(x), np.generic):
        return arithmetic.converted(b, x, type(kind(1).item()))
    if name not in _READING_METHODS or leaves((args, kwargs), np.ndarray):
        raise Unfit(f"it calls `.{name}`")

    def call(owner: Any, *given: Any, **options: Any) -> Any:
        return getattr(owner, name)(*given, **options)

    return _on_data(call, b, containers.used(b, x), *args, **kwargs)
