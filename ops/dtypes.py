"""The dtypes in which the kernels compute."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array


def promote(**arrays: Array) -> list[Array]:
    """Cast the named arrays to their common dtype, which must not be an integer one."""
    dtype = functools.reduce(jnp.promote_types, (x.dtype for x in arrays.values()))
    if not jnp.issubdtype(dtype, jnp.inexact):
        found = " and ".join(f"`{name}` is {x.dtype}" for name, x in arrays.items())
        raise TypeError(f"{found}, but this op computes in floating point. Cast to float32 first.")
    return [x.astype(dtype) for x in arrays.values()]


def accumulator(dtype: np.dtype) -> np.dtype:
    """The dtype for sums: a long sum in 16 bits stops growing."""
    return np.dtype(np.float32) if dtype.itemsize < 4 else dtype


def widen(x: Array) -> Array:
    """`x` in the dtype for sums."""
    return x.astype(accumulator(x.dtype))
