"""`saved_activations`: keep what autograd saves for backward in another format."""

import collections
import weakref
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from loopgrad.interop import torch_internals as internals
from loopgrad.interop.bridge.op import is_concrete
from loopgrad.interop.naming import public
from loopgrad.interop.python_internals import frame_at
from loopgrad.interop.saved import heap
from loopgrad.interop.saved.codecs import BUILT_IN, Codec, is_built_in
from loopgrad.interop.saved.footprint import bytes_of, is_parameter, span
from loopgrad.interop.saved.marks import Marks
from loopgrad.interop.saved.tolerance import (
    codec_for_node,
    codec_for_tensor,
    is_coordinates,
    is_statistic,
)


@dataclass(frozen=True)
class _Stored:
    """One tensor's values, however many nodes have saved it."""

    codec: Codec | None
    packed: Any
    outline: tuple[torch.Size, torch.dtype, torch.device]

    def decode(self) -> Tensor:
        if self.codec is None:
            return self.packed
        _count(*self.outline)
        tensor = self.codec.decode(self.packed)
        outline = _outline(tensor) if isinstance(tensor, Tensor) else None
        if outline != self.outline:
            got = f"a {type(tensor).__name__}" if outline is None else _words(*outline)
            raise ValueError(
                f"`{type(self.codec).__name__}.decode` returned {got}, but `encode` was given "
                f"{_words(*self.outline)}. Store the shape, dtype and device with the values, "
                "and restore them in `decode`."
            )
        return tensor.to_dense()


@dataclass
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


@dataclass
class _Node:
    """The autograd node that is saving tensors now, and those that are yet to be encoded.

    A node saves its inputs before its op runs. Only afterwards is it known whether they may be
    rounded, and only then has RReLU, for one, drawn the noise that it saved.
    """

    number: int
    codec: Codec | None
    largest: int = 0
    waiting: list[tuple[_Saved, bool]] = field(default_factory=list)  # and if exact


@dataclass
class _Storage:
    """The parts of one storage that have been saved, with each one's last codec, and copies."""

    parts: dict[Any, Codec | None] = field(default_factory=dict)
    counted: set[Any] = field(default_factory=set)  # the keys that `copies` has ever had
    copies: weakref.WeakValueDictionary[Any, _Stored] = field(
        default_factory=weakref.WeakValueDictionary
    )


class Store:
    """A context for forward passes. Its counts cover the latest `with` block."""

    def __init__(self, codec: Codec) -> None:
        self._original_bytes = self._stored_bytes = 0
        self._codec = codec
        self._hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)
        self._storages: weakref.WeakKeyDictionary[Any, _Storage] = weakref.WeakKeyDictionary()
        self._node, self._next_number = _Node(-1, codec), -1
        self._unsettled: collections.deque[Marks] = collections.deque()

    @property
    def original_bytes(self) -> int:
        """What the saved tensors took, each counted once and without parameters."""
        self._encode_waiting()
        return self._original_bytes

    @property
    def stored_bytes(self) -> int:
        """What is kept in their place."""
        self._encode_waiting()
        self._settle(waits=True)
        return self._stored_bytes

    def __enter__(self) -> Self:
        self._original_bytes = self._stored_bytes = 0
        self._storages.clear()
        self._unsettled.clear()
        self._hooks.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._hooks.__exit__(*exception)
        self._encode_waiting()

    def __repr__(self) -> str:
        return f"<{self.original_bytes:,} bytes of activations stored in {self.stored_bytes:,}>"

    def _pack(self, tensor: Tensor) -> _Saved:
        node = self._saving_node(tensor)
        saved = _Saved(tensor.detach(), None, tensor.detach(), internals.version(tensor))
        if not is_parameter(tensor) and _is_plain(tensor):
            saved.witness = internals.version_witness(tensor)
            is_exact = is_statistic(tensor, node.largest) or is_coordinates(
                tensor, frame_at().f_back
            )
            node.waiting.append((saved, is_exact))
            node.largest = max(node.largest, tensor.numel())
        self._next_number = internals.next_node_number()  # A codec may have used numbers up.
        return saved

    def _unpack(self, saved: _Saved) -> Tensor:
        self._encode_waiting()
        return saved.unpack()

    def _saving_node(self, tensor: Tensor) -> _Node:
        if (number := internals.next_node_number()) != self._next_number:
            self._encode_waiting()
            self._node = _Node(number - 1, self._codec)
        node, maker = self._node, tensor.grad_fn
        if maker is not None and internals.node_number(maker) == node.number:
            node.codec = codec_for_node(maker, self._codec)
        return node

    def _encode_waiting(self) -> None:
        node = self._node
        waiting, node.waiting = node.waiting, []
        for saved, is_exact in waiting:
            assert isinstance(saved.stored, Tensor)
            codec = None if is_exact else node.codec
            saved.stored, saved.view = self._stored(saved.stored, saved.version, codec)
        self._settle(waits=False)

    def _settle(self, waits: bool) -> None:
        while self._unsettled and (waits or self._unsettled[0].is_reported()):
            self._stored_bytes += self._unsettled.popleft().settle()

    def _stored(self, tensor: Tensor, version: int, chosen: Codec | None) -> tuple[_Stored, Any]:
        length, count = span(tensor), tensor.numel()
        # A tensor without gaps covers its span, in whatever order.
        where = length if length <= count else (tensor.shape, tensor.stride())
        part = tensor.storage_offset(), where, tensor.dtype, version
        storage = self._storages.setdefault(tensor.untyped_storage(), _Storage())
        if part not in storage.parts:
            self._original_bytes += min(length, count) * tensor.itemsize
        elif chosen is self._codec:  # Any other is finer, so its copy serves.
            chosen = storage.parts[part]
        storage.parts[part] = chosen
        values, view, codec = tensor, None, codec_for_tensor(tensor, chosen)
        if codec is None or is_built_in(codec):
            values, view = _flat(values, may_copy=codec is not None)
        key = part, id(codec), values.shape, values.stride()
        stored = storage.copies.get(key)
        if stored is None:
            _count(*_outline(values))
            packed: Any = values if codec is None else codec.encode(values)
            stored = storage.copies[key] = _Stored(codec, packed, _outline(values))
            if key not in storage.counted:
                storage.counted.add(key)
                self._stored_bytes += bytes_of(packed)
                if is_built_in(codec) and packed.marks is not None:
                    self._unsettled.append(packed.marks)
        return stored, view


@public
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


def _count(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> None:
    if device.type == "cpu":
        heap.count(shape.numel() * dtype.itemsize)


def _words(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> str:
    return f"a {dtype} tensor of shape {tuple(shape)} on {device}"
