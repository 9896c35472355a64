"""The shape and dtype of a tensor, in both frameworks' terms."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch

_NAMES = (
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e5m2"),
)
JAX_DTYPES = {getattr(torch, name): jnp.dtype(name) for name in _NAMES}
TORCH_DTYPES = {theirs: ours for ours, theirs in JAX_DTYPES.items()}


class Spec(NamedTuple):
    """A tensor without its values. Under `torch.compile`, sizes may be symbolic."""

    shape: tuple[Any, ...]
    dtype: torch.dtype

    @property
    def differentiable(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex

    def aval(self) -> jax.core.ShapedArray:
        # Unlike a ShapeDtypeStruct, this is not narrowed to 32 bits outside x64 mode.
        return jax.core.ShapedArray(tuple(self.shape), JAX_DTYPES[self.dtype])


Specs = tuple[Spec, ...]
Flat = Callable[..., Sequence[Any]]  # a function from arrays to arrays


@functools.lru_cache(1024)
def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides of a new tensor of this shape."""
    return tuple(math.prod(max(n, 1) for n in shape[i + 1 :]) for i in range(len(shape)))


def spec_of_result(aval: Any) -> Spec:
    """The tensor that a JAX result becomes."""
    if aval.dtype not in TORCH_DTYPES:
        raise TypeError(
            f"The function returns an array of dtype {aval.dtype}, which torch lacks. "
            "Cast it with .astype, or return a PRNG key as jax.random.key_data(key)."
        )
    return Spec(aval.shape, TORCH_DTYPES[aval.dtype])
