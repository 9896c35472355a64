"""The built-in formats for saved tensors. Each takes and gives a flat tensor."""

import itertools
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from loopgrad.interop.bridge.op import call
from loopgrad.interop.saved.marks import Marks
from loopgrad.interop.specs import JAX_DTYPES
from loopgrad.ops import codecs as kernels
from loopgrad.ops.codecs import GROUP

# Each size compiles its own kernels. Past this many, sizes are rounded up to four per octave.
_MOST_EXACT_SIZES = 32
_exact_sizes: set[int] = set()

# Rounding has its own stream, so that the model's random numbers stay those of an exact run.
_draws = itertools.count()


class Codec(Protocol):
    """A format for saved tensors."""

    def encode(self, tensor: Tensor, /) -> Any: ...

    def decode(self, packed: Any, /) -> Tensor: ...


class _Packed(NamedTuple):
    parts: tuple[Tensor, ...]
    size: int
    dtype: torch.dtype
    marks: Marks | None = None  # on a card, in place of a last part


@dataclass(frozen=True)
class Quantised:
    """Floats in `bits` bits each, and two more if any of them is not finite."""

    bits: int

    def encode(self, tensor: Tensor) -> _Packed:
        rows = _rows(tensor)
        seed = zlib.crc32(f"{torch.initial_seed()} {next(_draws)}".encode()) >> 1
        arguments = rows, torch.full((), seed, dtype=torch.int32, device=rows.device), self.bits
        if rows.is_cuda:
            *parts, is_finite, bits = call(kernels.quantise_and_mark, arguments, {})
            return _Packed(tuple(parts), len(tensor), tensor.dtype, Marks(bits, is_finite))
        *parts, is_finite = call(kernels.quantise, arguments, {})
        if not is_finite:
            parts.append(call(kernels.mark_non_finite, (rows,), {}))
        return _Packed(tuple(parts), len(tensor), tensor.dtype)

    def decode(self, packed: _Packed) -> Tensor:
        codes, scale, *marks = packed.parts
        rows = call(kernels.dequantise, (codes, scale, JAX_DTYPES[packed.dtype]), {})
        if packed.marks is not None and (bits := packed.marks.bits) is not None:
            marks = [bits]
        if marks:
            rows = call(kernels.restore_non_finite, (rows, *marks), {})
        return rows.view(-1)[: packed.size]


class BFloat16:
    """Floats in 16 bits each."""

    def encode(self, tensor: Tensor) -> _Packed:
        part = tensor if tensor.itemsize <= 2 else call(kernels.to_bfloat16, (_rows(tensor),), {})
        return _Packed((part,), len(tensor), tensor.dtype)

    def decode(self, packed: _Packed) -> Tensor:
        (rows,) = packed.parts
        if packed.dtype == torch.float32:
            rows = call(kernels.cast, (rows, JAX_DTYPES[packed.dtype]), {})
        return rows.view(-1)[: packed.size].to(packed.dtype)


class Lossless:
    """Booleans in a bit each, and integers in the narrowest dtype that holds them."""

    DTYPES = torch.bool, torch.int16, torch.int32, torch.int64

    def encode(self, tensor: Tensor) -> _Packed:
        if tensor.dtype == torch.bool:
            part = call(kernels.pack, (_rows(tensor), 1), {})
        else:
            least, greatest = torch.stack(torch.aminmax(tensor)).tolist()
            dtypes = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
            fits = (
                d for d in dtypes if torch.iinfo(d).min <= least <= greatest <= torch.iinfo(d).max
            )
            part = tensor.to(next(fits))
        return _Packed((part,), len(tensor), tensor.dtype)

    def decode(self, packed: _Packed) -> Tensor:
        (part,) = packed.parts
        if packed.dtype == torch.bool:
            return call(kernels.unpack, (part, 1), {}).view(-1)[: packed.size].view(torch.bool)
        return part.to(packed.dtype)


BUILT_IN: dict[str, Codec] = {
    "int8": Quantised(8),
    "int4": Quantised(4),
    "int2": Quantised(2),
    "bfloat16": BFloat16(),
}


def is_built_in(codec: Codec | None) -> bool:
    """Whether this is one of ours, which take and give flat tensors."""
    return isinstance(codec, Quantised | BFloat16 | Lossless)


def _rows(flat: Tensor) -> Tensor:
    """The values in groups, filled up with the last one, which widens no group's bounds."""
    count = -(-len(flat) // GROUP)
    if len(_exact_sizes) < _MOST_EXACT_SIZES:
        _exact_sizes.add(count)
    if count not in _exact_sizes:
        unit = 1 << max(0, count.bit_length() - 3)
        count = -(-count // unit) * unit
    if missing := count * GROUP - len(flat):
        flat = torch.cat([flat, flat[-1:].expand(missing)])
    return flat.view(count, GROUP)
