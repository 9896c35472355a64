"""`saved_activations`: keep what autograd saves for backward in another format."""

import weakref
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from loopgrad.interop import torch_internals as internals
from loopgrad.interop.bridge import is_concrete
from loopgrad.interop.codecs import BUILT_IN, Codec, Lossless
from loopgrad.interop.footprint import bytes_of, is_parameter, span

# A smaller tensor does not repay a built-in codec's call.
_FEWEST_VALUES = 1024
# Means, deviations and the like are this much smaller than the activation that they describe.
_STATISTIC_RATIO = 8

_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_LOSSLESS = Lossless()


@dataclass(frozen=True)
class _Stored:
    """One tensor's values, however many nodes have saved it."""

    codec: Codec | None
    packed: Any
    outline: tuple[torch.Size, torch.dtype, torch.device]

    def decode(self) -> Tensor:
        if self.codec is None:
            return self.packed
        tensor = self.codec.decode(self.packed)
        found = _outline(tensor) if isinstance(tensor, Tensor) else None
        if found != self.outline:
            got = f"a {type(tensor).__name__}" if found is None else _words(*found)
            raise ValueError(
                f"`{type(self.codec).__name__}.decode` returned {got}, but `encode` was given "
                f"{_words(*self.outline)}. Store the shape, dtype and device with the values, "
                "and restore them in `decode`."
            )
        return tensor.to_dense()


@dataclass(frozen=True)
class _Saved:
    """What one node holds in place of a tensor."""

    stored: _Stored | Tensor
    view: tuple[torch.Size, tuple[int, ...]] | None  # how to read stored values that are flat
    witness: Tensor
    version: int

    def unpack(self) -> Tensor:
        if (now := internals.version(self.witness)) != self.version:  # Torch skips its own check.
            raise RuntimeError(
                "A tensor needed for gradient computation has been modified by an inplace "
                f"operation: it is at version {now}, but was saved at version {self.version}. "
                "Change a clone of it, or change it after backward. "
                "torch.autograd.set_detect_anomaly(True) shows the line that saved it."
            )
        tensor = self.stored if isinstance(self.stored, Tensor) else self.stored.decode()
        return tensor if self.view is None else tensor.as_strided(*self.view)


class Store:
    """A context for forward passes. Its counts cover the latest `with` block.

    Attributes:
        original_bytes: What the saved tensors took, each counted once and without parameters.
        stored_bytes: What is kept in their place.
    """

    def __init__(self, codec: Codec) -> None:
        self.original_bytes = self.stored_bytes = 0
        self._codec, self._is_built_in = codec, any(codec is own for own in BUILT_IN.values())
        self._hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, _Saved.unpack)
        self._by_storage: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._last_size = 0

    def __enter__(self) -> Self:
        self.original_bytes = self.stored_bytes = self._last_size = 0
        self._by_storage.clear()
        self._hooks.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._hooks.__exit__(*exception)

    def __repr__(self) -> str:
        return f"<{self.original_bytes:,} bytes of activations stored in {self.stored_bytes:,}>"

    def _pack(self, tensor: Tensor) -> _Saved:
        values, version = tensor.detach(), internals.version(tensor)
        if is_parameter(tensor) or not _is_plain(tensor):
            return _Saved(values, None, values, version)
        codec = self._codec_for(tensor)
        view = None
        if codec is not self._codec or self._is_built_in:
            values, view = _flat(values, may_copy=codec is not None)
        where = tensor.storage_offset(), values.shape, tensor.dtype, version, id(codec)
        key = *where, None if view and span(tensor) == len(values) else tensor.stride()
        known = self._by_storage.setdefault(tensor.untyped_storage(), weakref.WeakValueDictionary())
        stored = known.get(key)
        if stored is None:
            packed = values if codec is None else codec.encode(values)
            stored = known[key] = _Stored(codec, packed, _outline(values))
            self.original_bytes += bytes_of(values)
            self.stored_bytes += bytes_of(packed)
        return _Saved(stored, view, internals.version_witness(tensor), version)

    def _codec_for(self, tensor: Tensor) -> Codec | None:
        size = tensor.numel()
        if tensor.dtype not in _FLOATS:
            return _LOSSLESS if tensor.dtype in Lossless.DTYPES and size >= _FEWEST_VALUES else None
        # Backward divides by such statistics or takes their exponential, so errors would grow.
        if not tensor.requires_grad and size * _STATISTIC_RATIO <= self._last_size:
            return None
        self._last_size = size
        if not self._is_built_in:
            return self._codec
        if size < _FEWEST_VALUES:
            return None
        is_logarithm = tensor.grad_fn is not None and "LogSoftmax" in tensor.grad_fn.name()
        return BUILT_IN["bfloat16"] if is_logarithm else self._codec


def saved_activations(codec: str | Codec) -> Store:
    """Keep the activations that a forward pass saves in a smaller format until backward.

    `codec` is "int8", "int4", "int2", "bfloat16", or an object with `encode(tensor)` and
    `decode(packed)`. The forward result is exact; a lossy codec makes gradients approximate.

    >>> x = torch.randn(64, 512, requires_grad=True)
    >>> with saved_activations("int4") as store:
    ...     loss = (2 * x).relu().sum()
    >>> store
    <131,072 bytes of activations stored in 17,408>
    """
    if isinstance(codec, str):
        if codec not in BUILT_IN:
            raise ValueError(
                f"`codec` is {codec!r}. Choose from {', '.join(map(repr, BUILT_IN))}, or pass an "
                "object with `encode` and `decode`."
            )
        return Store(BUILT_IN[codec])
    if isinstance(codec, type) and not _has_no_self(codec):
        raise TypeError(f"`codec` is the class {codec.__name__}. Pass an instance of it.")
    if not all(callable(getattr(codec, name, None)) for name in ("encode", "decode")):
        raise TypeError(
            f"`codec` is {codec!r}. Pass an object with `encode(tensor)` and `decode(packed)`, "
            f"or one of {', '.join(map(repr, BUILT_IN))}."
        )
    return Store(codec)


def _has_no_self(codec: type) -> bool:
    return isinstance(vars(codec).get("encode"), staticmethod | classmethod)


def _is_plain(tensor: Tensor) -> bool:
    """Whether a tensor is ordinary memory that a codec can read."""
    is_dense = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return (
        is_dense
        and (tensor.is_cpu or tensor.is_cuda)
        and is_concrete(tensor)
        and bool(tensor.numel() and tensor.data_ptr())
    )


def _flat(tensor: Tensor, may_copy: bool) -> tuple[Tensor, tuple[Any, Any] | None]:
    """The values in memory order, so that all views of them share one copy, and their view."""
    if span(tensor) > tensor.numel():
        if not may_copy:
            return tensor, None
        tensor = tensor.clone()
    return tensor.as_strided((span(tensor),), (1,)), (tensor.shape, tensor.stride())


def _outline(tensor: Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return tensor.shape, tensor.dtype, tensor.device


def _words(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> str:
    return f"a {dtype} tensor of shape {tuple(shape)} on {device}"
