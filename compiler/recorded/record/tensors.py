"""Which value of the log each tensor is. The caller's tensors are stood in for by copies."""

import weakref
from typing import Any

import torch
from torch import Tensor

from loopgrad.compiler.errors import stop
from loopgrad.compiler.guards.state import Described
from loopgrad.compiler.ir.graphs import Meta, Value
from loopgrad.compiler.recorded.record.log import Log
from loopgrad.interop import torch_internals as internals


class Tensors:
    """It keeps alive none but the copies."""

    def __init__(self, log: Log, resized: dict[int, Described]) -> None:
        """`resized` says by a tensor's `id` what its copy is to be like, if it is not the same."""
        self._log, self._resized = log, resized
        self._values: dict[int, tuple[weakref.ref[Tensor], Value]] = {}
        self._metas: dict[Meta, Meta] = {}
        self._copies: dict[int, Tensor] = {}  # by the id of the original
        self._originals: dict[int, Tensor] = {}  # by the id of the copy
        self._versions: dict[Value, tuple[Tensor, int]] = {}

    def find(self, tensor: Tensor) -> Value | None:
        entry = self._values.get(id(tensor))
        return entry[1] if entry is not None and entry[0]() is tensor else None

    def add(self, tensor: Tensor) -> Value:
        """Give a tensor a new value."""
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            stop("a tensor is sparse, nested or quantised", None, "Use dense ones.")
        meta = Meta(tuple(tensor.shape), tensor.dtype, tensor.device)
        value = Value(self._metas.setdefault(meta, meta))
        self._values[id(tensor)] = weakref.ref(tensor), value
        self._log.strides[value] = tensor.stride()
        return value

    def rename(self, tensor: Tensor, value: Value) -> None:
        self._values[id(tensor)] = weakref.ref(tensor), value

    def swap(self, x: Any) -> Any:
        """What to use in the place of an argument, so that nothing of the caller's changes."""
        if not isinstance(x, Tensor) or self.find(x) is not None:
            return x
        if id(x) not in self._copies:
            if type(x) not in (Tensor, torch.nn.Parameter):
                stop(f"a tensor is a {type(x).__name__}", None, "Pass a plain tensor.")
            with internals.without_torch_function(), internals.outside_transforms():
                about = self._resized.get(id(x))
                made = self._copies[id(x)] = _copy(x if about is None else _resize(x, about))
                self._originals[id(made)] = self._log.inputs[value := self.add(made)] = x
                self._versions[value] = made, internals.version(made)
                if x.requires_grad:
                    self._log.live.add(value)
        return self._copies[id(x)]

    def unversioned(self) -> set[Value]:
        """The inputs in which autograd has seen no change, though `.data` may have made one."""
        return {x for x, (y, first) in self._versions.items() if internals.version(y) == first}

    def swap_back(self, x: Any) -> Any:
        return self._originals.get(id(x), x)


def _resize(x: Tensor, about: Described) -> Tensor:
    """Its values, cut or repeated to the new shape."""
    values = x.detach()
    for dim, (old, size) in enumerate(zip(x.shape, about.shape, strict=True)):
        if size != old:
            values = values.index_select(dim, torch.arange(size, device=x.device) % old)
    with torch.enable_grad():
        source = values if x.is_leaf else values.requires_grad_()
        new = values.new_empty_strided(about.shape, about.strides or ()).copy_(source)
        return new.requires_grad_(x.requires_grad)


def _copy(x: Tensor) -> Tensor:
    """It has the same strides, and is a leaf only if `x` is."""

    def copy(source: Tensor) -> Tensor:
        if x.layout is not torch.strided or x.is_nested or x.is_contiguous():
            return source.clone()
        cells = 1 + sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True))
        if 0 in x.stride() or cells < x.numel():  # Torch refuses to write to such a tensor.
            return source.detach().as_strided([cells], [1]).clone().as_strided(x.shape, x.stride())
        return source.new_empty_strided(x.shape, x.stride()).copy_(source)

    with torch.enable_grad():
        leaf = copy(x.detach()).requires_grad_(x.requires_grad)
        return leaf if x.is_leaf else copy(leaf).requires_grad_()
