"""A call of a JAX function, split into its tensors and everything else."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from loopgrad.interop.kernels.kernel import CACHE_SIZE, Kernel
from loopgrad.interop.settings import Target, Width
from loopgrad.interop.specs import Flat, Specs

_WIDE_FLOATS = (torch.float64, torch.complex128)
_WIDE_INTS = (torch.int64, torch.uint64)
_UNAMBIGUOUS = frozenset({int, bool, str})
_NARROWED = {np.dtype("float64"): np.float32, np.dtype("complex128"): np.complex64}


class Static(NamedTuple):
    """A leaf that is no tensor. Values that are equal but behave differently stay apart."""

    value: Any
    kind: type
    spelling: str | None


def static(value: Any) -> Static:
    """Tell 1 from 1.0 and 0.0 from -0.0, and let NaN equal itself."""
    if type(value) in _UNAMBIGUOUS:
        return Static(value, type(value), None)
    if isinstance(value, torch.SymInt | torch.SymFloat):  # This guards the graph on the value.
        value = int(value) if isinstance(value, torch.SymInt) else float(value)
    elif isinstance(value, torch.Size):
        value = torch.Size(map(int, value))
    kind = type(value)
    if kind is float:
        return Static(None, kind, value.hex())
    return Static(value, kind, repr(value) if isinstance(value, complex | np.inexact) else None)


def _value(leaf: Static) -> Any:
    return float.fromhex(str(leaf.spelling)) if leaf.kind is float else leaf.value


@functools.partial(jax.tree_util.register_dataclass, data_fields=["bits"], meta_fields=["impl"])
@dataclass(frozen=True)
class Key:
    """A random key, on its way over the bridge."""

    bits: Any
    impl: Any


def _with_keys(tree: Any) -> Any:
    def restore(x: Any) -> Any:
        return jax.random.wrap_key_data(x.bits, impl=x.impl) if isinstance(x, Key) else x

    return jax.tree.map(restore, tree, is_leaf=lambda x: isinstance(x, Key))


class Call(NamedTuple):
    """All of a call but its tensors, which go where `leaves` has None."""

    fn: Callable[..., Any]
    tree: Any
    leaves: tuple[Static | None, ...]
    x64: bool  # the user's own JAX setting
    name: str | None = None  # for the profiler, if not the function's own


@dataclass
class Results:
    """All of a result but its arrays, as the trace found it. They go where `leaves` has None."""

    tree: Any = None
    leaves: Sequence[Any] = ()

    def fill(self, arrays: Sequence[Any]) -> Any:
        if len(arrays) == len(self.leaves):
            return self.tree.unflatten(arrays)
        rest = iter(arrays)
        return self.tree.unflatten([next(rest) if leaf is None else leaf for leaf in self.leaves])


@functools.lru_cache(CACHE_SIZE)
def specialise(call: Call, inputs: Specs, target: Target) -> tuple[Kernel, Results]:
    """Trace a call at these shapes and dtypes."""
    results = Results()

    def trace(width: Width) -> Kernel:
        return Kernel(flatten(call, inputs, results), inputs, target, width, call, ())

    if _has_wide_floats(call, inputs):
        return trace(Width.WIDE), results
    if not any(spec.dtype in _WIDE_INTS for spec in inputs):
        return trace(Width.NARROW), results
    # Only x64 mode keeps every int64 operation exact, but there `jnp.ones(2)` is float64, which
    # a loop with a float32 carry rejects. The explicit mode takes those loops.
    try:
        return trace(Width.WIDE), results
    except TypeError as error:
        try:
            return trace(Width.EXPLICIT), results
        except Exception:
            if "float64" in str(error):
                error.add_note(
                    "An int64 tensor turns on JAX's 64-bit mode, in which new arrays default to "
                    "float64. Give them a dtype, as in jnp.ones(n, x.dtype), or pass int32."
                )
            raise error from None


def flatten(call: Call, inputs: Specs, results: Results) -> Flat:
    """The call as a function from arrays to arrays. Tracing it fills in `results`."""
    keep_wide = _has_wide_floats(call, inputs)

    def flat(*arrays: Any) -> list[Any]:
        rest = iter(arrays)
        leaves = [next(rest) if leaf is None else _value(leaf) for leaf in call.leaves]
        args, kwargs = _with_keys(call.tree.unflatten(leaves))
        returned, results.tree = jax.tree.flatten(call.fn(*args, **kwargs))
        results.leaves = [None if _is_array(leaf) else _constant(leaf) for leaf in returned]
        outputs = [jax.numpy.asarray(leaf) for leaf in returned if _is_array(leaf)]
        if keep_wide:
            return outputs
        return [y.astype(_NARROWED[y.dtype]) if y.dtype in _NARROWED else y for y in outputs]

    return flat


def _has_wide_floats(call: Call, inputs: Specs) -> bool:
    return call.x64 or any(spec.dtype in _WIDE_FLOATS for spec in inputs)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def _constant(leaf: Any) -> Any:
    if leaf is not None and not isinstance(leaf, bool | int | float | complex | str | bytes):
        raise TypeError(
            f"The function returns a {type(leaf).__name__}. Return arrays, numbers and strings "
            "in tuples, lists and dicts, or register the class as a JAX pytree."
        )
    return leaf
