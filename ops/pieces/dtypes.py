"""The dtypes in which the kernels compute."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def promote(**optional: Array | None) -> list[Any]:
    """Cast the named arrays to their common dtype."""
    dtype = common_dtype(**optional)
    return [None if x is None else x.astype(dtype) for x in optional.values()]


def common_dtype(**optional: Array | None) -> np.dtype:
    """The dtype that the named arrays promote to, which must not be an integer one."""
    arrays = {name: x for name, x in optional.items() if x is not None}
    dtype = functools.reduce(jnp.promote_types, (x.dtype for x in arrays.values()))
    if not jnp.issubdtype(dtype, jnp.inexact):
        described = " and ".join(f"`{name}` is {x.dtype}" for name, x in arrays.items())
        raise TypeError(
            f"{described}, but this op computes in floating point. Cast to float32 first."
        )
    return dtype


def is_complex(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.complexfloating)


def check_real(**optional: Array | None) -> None:
    """Require arrays that promote to a real float."""
    for name, x in optional.items():
        if x is not None and is_complex(x):
            raise TypeError(f"`{name}` is {x.dtype}, but it must be real. Cast it.")
    common_dtype(**optional)


def add_bias(y: Array, bias: Array | None) -> Array:
    """Add a bias that starts at axis 1. Its gradient is summed in the wide dtype."""
    if bias is None:
        return y
    shape = (1, *bias.shape, *(1,) * (y.ndim - 1 - bias.ndim))
    return (widen(y) + widen(bias).reshape(shape)).astype(y.dtype)


def contract(axes: str, a: Array, b: Array, *, replicated: bool = False) -> Array:
    """An einsum in the dtype for sums. One that sums over the batch is `replicated`."""
    sharding = jax.typeof(a).sharding
    wanted = sharding.update(spec=jax.P()) if replicated and sharding.mesh.explicit_axes else None
    return jnp.einsum(axes, a, b, preferred_element_type=accumulator(a.dtype), out_sharding=wanted)


def accumulator(dtype: np.dtype) -> np.dtype:
    """The dtype for sums: a long sum in 16 bits stops growing."""
    return np.dtype(np.float32) if dtype.itemsize < 4 else dtype


def widen(x: Array) -> Array:
    """`x` in the dtype for sums."""
    return x.astype(accumulator(x.dtype))
