"""Argument checks that several ops share. They read shapes only, so they run once per trace."""

import numbers
from collections.abc import Sequence
from typing import Any

from jax import Array


def check_rank(name: str, x: Array, *axes: str) -> None:
    """Require one axis for each name in `axes`."""
    if x.ndim != len(axes):
        raise ValueError(
            f"`{name}` has shape {x.shape}, but it needs the {len(axes)}-D shape "
            f"({', '.join(axes)}). Reshape it, keeping axes of size 1."
        )


def positive_int(name: str, value: Any) -> int:
    """`value` as a Python int of at least 1."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"`{name}` is {value!r}, which is not an int. Pass a positive int.")
    if int(value) < 1:
        raise ValueError(f"`{name}` is {value}. Pass a positive int.")
    return int(value)


def per_axis(name: str, value: Any, axes: int) -> tuple[int, ...]:
    """One positive int for each spatial axis, from one int or a sequence of them."""
    if isinstance(value, str) or not isinstance(value, Sequence):
        return (positive_int(name, value),) * axes
    if len(value) != axes:
        raise ValueError(
            f"`{name}` is {value!r}, but there are {axes} spatial axes. "
            "Pass one int, or one for each axis."
        )
    return tuple(positive_int(f"{name}[{i}]", size) for i, size in enumerate(value))
