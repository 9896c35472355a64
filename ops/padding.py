"""`pad`, in torch's four modes."""

import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from loopgrad.ops.pieces.borders import Widths, with_borders, with_margins
from loopgrad.ops.pieces.checks import check_entries, is_sequence, like_torch, whole_number

_MODES = "constant", "reflect", "replicate", "circular"


def pad(input: Array, pad: Any, mode: str, value: Any) -> Array:
    """The kernel of `loopgrad.pad`."""
    widths, filler = check_pad(input, pad, mode, value)
    if mode == "constant":
        return _fill(input, widths, filler.astype(jax.typeof(input).dtype).tobytes())
    return _copy(input, widths, mode)


@like_torch
def check_pad(input: Array, pad: Any, mode: str, value: Any) -> tuple[Widths, np.ndarray]:
    if not is_sequence(pad):
        raise TypeError(f"`pad` is {pad!r}. Pass a tuple: (left, right, top, bottom, ...).")
    amounts = [whole_number(f"pad[{i}]", amount, None) for i, amount in enumerate(pad)]
    if len(pad) % 2 != 0 or len(pad) > 2 * input.ndim:
        raise ValueError(
            f"`pad` is {pad!r}, and `input` has shape {input.shape}. Pass two amounts for each "
            "axis to pad, starting from the last."
        )
    if mode not in _MODES:
        raise NotImplementedError(f"`mode` is {mode!r}. Pass one of {_MODES}.")
    widths = tuple(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    if mode != "constant":
        _check_copying(input, len(widths), mode, value)
    for size, (before, after) in zip(input.shape[input.ndim - len(widths) :], widths, strict=True):
        if cure := _misfit(size, before, after, mode):
            raise ValueError(
                f"`pad` has ({before}, {after}) for an axis of {size}, in mode {mode!r}. {cure}"
            )
    return widths, _scalar(0 if value is None or mode != "constant" else value, input.dtype)


def _check_copying(input: Array, rank: int, mode: str, value: Any) -> None:
    if value:
        raise ValueError(f"`value` is {value}, but mode {mode!r} takes none. Leave it out.")
    if not 1 <= rank <= 3 or input.ndim - rank not in (1, 2):
        raise NotImplementedError(
            f"`pad` covers {rank} axes of an `input` of shape {input.shape}, but mode {mode!r} "
            "pads one to three axes that follow the channels and an optional batch. Pad all "
            "spatial axes, with zeros for those that stay."
        )
    if mode != "circular" and 0 in input.shape[-1 - rank :]:
        raise ValueError(f"`input` has shape {input.shape}. Only its batch may be empty.")


def _misfit(size: int, before: int, after: int, mode: str) -> str | None:
    """Reflection and replication read the whole axis; the other modes crop it first."""
    kept, most = size + min(before, 0) + min(after, 0), max(before, after)
    if kept < 0 if mode in ("constant", "circular") else size + before + after < 1:
        return "That crops more than there is: crop less."
    if mode == "reflect" and most >= size:
        return f"A reflection adds {size - 1} at most: pad less, or in several steps."
    if mode == "circular" and most > kept:
        return f"It would wrap around more than once: add {kept} at most."
    return None


def _scalar(value: Any, dtype: np.dtype) -> np.ndarray:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"`value` is {value!r}. Pass a real number.")
    number: Any = value
    if dtype != np.bool_:
        whole = jnp.issubdtype(dtype, jnp.integer)
        limits: Any = jnp.iinfo(dtype) if whole else jnp.finfo(dtype)
        low, high = map(int if whole else float, (limits.min, limits.max))
        if not low <= number <= high and (whole or np.isfinite(float(number))):
            raise ValueError(f"`value` is {value}, which {dtype} cannot hold. Cast `input` first.")
    return np.array(number, dtype)


_fill = jax.jit(with_margins, static_argnums=(1, 2))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _copy(x: Array, widths: Widths, mode: str) -> Array:
    sizes = x.shape[-len(widths) :]
    tables = [sources(int(size), *w, mode) for size, w in zip(sizes, widths, strict=True)]
    return with_borders(x, tables)


def sources(size: int, before: int, after: int, mode: str) -> np.ndarray:
    """The pixel that each place of a padded axis copies."""
    check_entries([before + size + after])
    places = np.arange(-before, size + after)
    if mode == "replicate":
        return places.clip(0, size - 1)
    if mode == "reflect":
        return size - 1 - abs(size - 1 - abs(places))
    first, end = max(-before, 0), size + min(after, 0)
    return first + (places - first) % max(1, end - first)
