"""A function in JAX's own terms: `jnp`, `x.at[i].set(y)`, and arrays that never change.

Each call is traced by JAX, and becomes one statement. Indices that the loops alone decide are read
and written as torch's are, so that the passes see them.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.extend.core import jaxpr_as_fun
from torch import Tensor

from loopgrad.compiler.ir.graphs import Call
from loopgrad.compiler.ir.kernels import JaxFunction
from loopgrad.compiler.lowering.calls import in_jax
from loopgrad.compiler.trees import leaves, replace
from loopgrad.compiler.vectorised.ir import statements as ir
from loopgrad.compiler.vectorised.ir.statements import Unfit
from loopgrad.compiler.vectorised.library import containers
from loopgrad.compiler.vectorised.values import arithmetic, dispatch, indexing, tensors
from loopgrad.compiler.vectorised.values import symbols as s
from loopgrad.compiler.vectorised.values.builder import Builder, Restart
from loopgrad.compiler.vectorised.values.tensors import Traced
from loopgrad.interop.naming import name_of
from loopgrad.interop.specs import TORCH_DTYPES

JOINS: list[tuple[Any, Any]] = [
    (jnp.stack, torch.stack), (jnp.array, torch.stack), (jnp.asarray, torch.stack),
    (jnp.concatenate, torch.cat),
]  # fmt: skip
_JITTED = type(jax.jit(id))


class Cells(NamedTuple):
    """`x.at`, or `x.at[index]`."""

    array: Traced
    index: Any = None  # in a list of one, once it is given


def is_function(b: Builder, fn: Any) -> bool:
    """One of JAX's own, or a jitted one. Any other may read what the guards do not follow."""
    is_jaxs = type(fn) is _JITTED or str(getattr(fn, "__module__", "")).partition(".")[0] == "jax"
    return b.state.has_jax_arrays and (is_jaxs or isinstance(fn, jnp.ufunc))


def is_attribute(b: Builder, x: Traced, name: str) -> bool:
    if not b.state.has_jax_arrays or x.kind is not Tensor:
        return False
    return b.hints.is_in_jax or (hasattr(jax.Array, name) and not hasattr(Tensor, name))


def enter(b: Builder) -> None:
    """Read the function again, if it has so far been taken to be in torch's terms."""
    if not b.hints.is_in_jax:
        b.hints.is_in_jax = True
        raise Restart


def attribute(b: Builder, x: Traced, name: str) -> Any:
    """None for a method."""
    enter(b)
    if name in ("T", "mT"):
        return function(b, operator.attrgetter(name), [x], {})
    if x.is_loose or not hasattr(jax.Array, name):
        raise Unfit(f"it reads `.{name}` of a JAX array, or of what may be a number", ir.LISTED)
    facts = {"at": Cells(x), "shape": tuple(x.lengths), "ndim": len(x.shape)}
    return (facts | {"dtype": in_jax(x.dtype), "size": arithmetic.product(b, x.lengths)}).get(name)


def method(b: Builder, x: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if isinstance(x, Cells):
        return _updated(b, x, name, args, kwargs)
    if name in ("item", "tolist"):
        return tensors.number(b, x)
    return function(
        b, lambda y, *more, **options: getattr(y, name)(*more, **options), [x, *args], kwargs, name
    )


def item(b: Builder, x: Traced, index: Any) -> Any:
    view = _view(b, x, index)
    return function(b, operator.getitem, [x, index], {}) if view is None else view


def _view(b: Builder, x: Traced, index: Any) -> Traced | None:
    """None for an index from data, or one that may be out of range, which JAX lets pass."""
    parts = leaves(index, object)
    is_basic = all(y is None or y is ... or (s.is_integer(y) and s.is_static(y)) for y in parts)
    items = index if type(index) is tuple else (index,)
    steps = [y.step for y in items if type(y) is slice]
    if not is_basic or list in map(type, items) or any(y not in (None, 1) for y in steps):
        return None
    known = len(b.checks)
    view = indexing.get(b, x, index)
    is_sure = len(b.checks) == known
    del b.checks[known:]
    return view if is_sure else None


def _updated(b: Builder, cells: Cells, name: str, args: Sequence[Any], kwargs: Any) -> Traced:
    def update(x: Any, index: Any, *more: Any, **options: Any) -> Any:
        return getattr(x.at[index], name)(*more, **options)

    x, (index,) = cells
    if name == "get" or (old := _view(b, x, index)) is None:
        return function(b, update, [x, index, *args], kwargs, name)
    copy = tensors.new(b, tensors.read(b, x))
    dispatch.assign(
        b, indexing.get(b, copy, index), function(b, update, [old, ..., *args], kwargs, name)
    )
    return copy


def function(
    b: Builder, fn: Callable[..., Any], args: Any, kwargs: dict[str, Any], name: str | None = None
) -> Any:
    """A symbol goes as an array that promotes as Python's number would."""
    enter(b)
    name, given = name or name_of(fn), list[Any]()

    def lift(x: Any) -> Any:
        x = tensors.definite(b, tensors.lift(b, containers.used(b, x)))
        if isinstance(x, Traced) and (x.is_ragged or x.is_loose):
            b.needs_unrolled(b.loops, f"`{name}` gets an array whose shape changes")
        if isinstance(x, Traced) or (isinstance(x, s.Symbol) and s.is_number(x)):
            given.append(x)
        elif not (containers.is_plain(x) or isinstance(x, type | np.dtype)):
            b.needs_unrolled(s.axes_of([x]), f"`{name}` gets a {type(x).__name__}")
        return x

    tree = replace((tuple(args), kwargs), lift)

    def flat(*arrays: Any) -> Any:
        known = dict(zip(map(id, given), arrays, strict=True))
        args, kwargs = replace(tree, lambda x: known.get(id(x), x))
        return fn(*args, **kwargs)

    values = [tensors.read(b, x) if isinstance(x, Traced) else s.value_of(b, x) for x in given]
    weak = [x.storage in b.weak if isinstance(x, Traced) else x.kind in (int, float) for x in given]
    avals = [jax.ShapeDtypeStruct(x.shape, in_jax(x.meta.dtype)) for x in values]
    try:
        traced = jax.make_jaxpr(flat)(*avals)
        weakly = (x.update(weak_type=is_weak) for x, is_weak in zip(avals, weak, strict=True))
        results, structure = jax.tree.flatten(jax.eval_shape(flat, *weakly))
        outs = tuple(ir.value(TORCH_DTYPES[y.dtype], y.shape) for y in results)
    except (TypeError, ValueError, IndexError, KeyError) as error:
        b.needs_unrolled(s.axes_of(given), f"`{name}` raises {error!r}, when JAX traces it")
    if traced.effects or not outs:
        raise Unfit(f"`{name}` has a side effect", "Move it out of the loop.")
    b.calls_jax = True
    run, count = jaxpr_as_fun(traced), len(values)
    op = JaxFunction(name=f"jax.{name}", run=fn, function=lambda *arrays: run(*arrays[:count]))
    operands = tuple(values) or (b.known(0, torch.int32),)  # A statement needs one.
    made = [tensors.new(b, y) for y in b.apply(Call(op, operands, outs)).call.outs]
    b.weak.update(x.storage for x, y in zip(made, results, strict=True) if y.weak_type)
    return jax.tree.unflatten(structure, made)


def is_as_in_torch(args: Sequence[Any]) -> bool:
    """Whether an operator means the same in both, so that the passes may know it."""
    dtypes = {x.dtype for x in args if isinstance(x, Traced)}
    are_plain = all(isinstance(x, Traced) or s.kind_of(x) in (int, float) for x in args)
    return are_plain and len(dtypes) == 1 and dtypes <= {torch.float32, torch.float64}
