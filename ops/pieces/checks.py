"""Argument checks that several ops share.

They read shapes and dtypes only, so they run once per trace, and serve the plain forms too.
"""

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from jax import Array

_P = ParamSpec("_P")
_T = TypeVar("_T")

_MOST_ENTRIES = 2**31 - 1


def check_rank(name: str, x: Array, *axes: str) -> None:
    """Require one axis for each name in `axes`."""
    if x.ndim != len(axes):
        raise ValueError(
            f"`{name}` has shape {x.shape}, but it needs the {len(axes)}-D shape "
            f"({', '.join(axes)}). Reshape it, keeping axes of size 1."
        )


def check_spatial(name: str, x: Array) -> None:
    """Require a batch, channels and at least one more axis."""
    if x.ndim < 3:
        raise ValueError(
            f"`{name}` has shape {x.shape}, but it needs (batch, channels, *spatial) with at least "
            "one spatial axis. Reshape it, keeping axes of size 1."
        )


def check_image_axes(name: str, x: Array) -> None:
    """Require a batch, channels, and one to three spatial axes that have pixels."""
    check_spatial(name, x)
    if x.ndim > 5 or 0 in x.shape[2:]:
        raise ValueError(f"`{name}` has shape {x.shape}. Give it 1 to 3 non-empty spatial axes.")


def check_shape(name: str, x: Array | None, wanted: tuple[int, ...], reason: str) -> None:
    """Require an exact shape, for a `reason` that follows "but". None passes."""
    if x is not None and x.shape != wanted:
        raise ValueError(f"`{name}` has shape {x.shape}, but {reason}. Pass one of shape {wanted}.")


def check_divides(name: str, groups: int, array: str, channels: int) -> None:
    """Require that a number of groups splits an array's channels evenly."""
    if channels % groups != 0:
        raise ValueError(
            f"`{array}` has {channels} channels, but {name} needs a multiple of {groups}. "
            "Change one of them."
        )


def check_entries(shape: Sequence[int]) -> None:
    """Require that int32, with which kernels index, can count the entries of this shape."""
    if math.prod(shape) > _MOST_ENTRIES:
        raise ValueError(
            f"A table or image of shape {tuple(shape)} is past the limit of {_MOST_ENTRIES:,} "
            "entries. Split the image into parts."
        )


def check_choice(name: str, value: Any, *choices: str) -> None:
    """Require one of a few strings."""
    if value not in choices:
        raise ValueError(f"`{name}` is {value!r}. Pass one of {', '.join(map(repr, choices))}.")


def whole_number(name: str, value: Any, least: int | None = 1) -> int:
    """`value` as a Python int, of at least `least`."""
    wanted = {None: "an int", 1: "a positive int"}.get(least, f"an int of at least {least}")
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"`{name}` is {value!r}, which is not an int. Pass {wanted}.")
    if least is not None and int(value) < least:
        raise ValueError(f"`{name}` is {value}. Pass {wanted}.")
    return int(value)


def is_sequence(value: Any) -> bool:
    """Whether a setting has an entry for each axis."""
    return isinstance(value, Sequence) and not isinstance(value, str)


def per_axis(name: str, value: Any, axes: int, least: int = 1) -> tuple[int, ...]:
    """One int for each spatial axis, from one int or a sequence of them."""
    if not is_sequence(value):
        return (whole_number(name, value, least),) * axes
    if len(value) != axes:
        raise ValueError(
            f"`{name}` is {value!r}, but there are {axes} spatial axes. "
            "Pass one int, or one for each axis."
        )
    return tuple(whole_number(f"{name}[{i}]", size, least) for i, size in enumerate(value))


class BadArgument(ValueError, RuntimeError):
    """What a drop-in raises, so that code written for torch's RuntimeError still catches it."""


def like_torch(kernel: Callable[_P, _T]) -> Callable[_P, _T]:
    """Make a drop-in's ValueErrors RuntimeErrors too."""

    @functools.wraps(kernel)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            return kernel(*args, **kwargs)
        except ValueError as error:
            raise BadArgument(*error.args).with_traceback(error.__traceback__) from None

    return checked
