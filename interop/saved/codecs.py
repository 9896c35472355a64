"""The built-in formats for saved tensors. Each takes and gives a flat tensor."""

import itertools
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from loopgrad.interop.saved.blocks import by_blocks
from loopgrad.interop.saved.marks import Marks
from loopgrad.interop.specs import JAX_DTYPES
from loopgrad.ops import codecs as kernels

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
    marks: Marks | None = None  # on a GPU, in place of a last part


@dataclass(frozen=True)
class Quantised:
    """Floats in `bits` bits each, and two more if any of them is not finite."""

    bits: int

    def encode(self, tensor: Tensor) -> _Packed:
        seed = zlib.crc32(f"{torch.initial_seed()} {next(_draws)}".encode()) >> 1
        if tensor.is_cuda:
            *parts, is_finite, bits = by_blocks(
                kernels.quantise_and_mark, [tensor], self.bits, seed=seed
            )
            return _Packed(tuple(parts), len(tensor), tensor.dtype, Marks(bits, is_finite))
        *parts, is_finite = by_blocks(kernels.quantise, [tensor], self.bits, seed=seed)
        if not is_finite:
            parts += by_blocks(kernels.mark_non_finite, [tensor])
        return _Packed(tuple(parts), len(tensor), tensor.dtype)

    def decode(self, packed: _Packed) -> Tensor:
        codes, scale, *marks = packed.parts
        dtype = JAX_DTYPES[packed.dtype]
        (rows,) = by_blocks(kernels.dequantise, [codes, scale], dtype)
        if packed.marks is not None and (bits := packed.marks.bits) is not None:
            marks = [bits]
        if marks:
            (rows,) = by_blocks(kernels.restore_non_finite, [rows, *marks])
        return rows.view(-1)[: packed.size]


class BFloat16:
    """Floats in 16 bits each."""

    def encode(self, tensor: Tensor) -> _Packed:
        (part,) = [tensor] if tensor.itemsize <= 2 else by_blocks(kernels.to_bfloat16, [tensor])
        return _Packed((part,), len(tensor), tensor.dtype)

    def decode(self, packed: _Packed) -> Tensor:
        (rows,) = packed.parts
        return rows.view(-1)[: packed.size].to(packed.dtype)


class Lossless:
    """Booleans in a bit each, and integers in the narrowest dtype that holds them."""

    DTYPES = torch.bool, torch.int16, torch.int32, torch.int64

    def encode(self, tensor: Tensor) -> _Packed:
        if tensor.dtype == torch.bool:
            (part,) = by_blocks(kernels.pack, [tensor], 1)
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
            (rows,) = by_blocks(kernels.unpack, [part], 1)
            return rows.view(-1)[: packed.size].view(torch.bool)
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
