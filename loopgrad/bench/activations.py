"""A model's training loss, with what it saves for backward kept in one of several ways."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from loopgrad.interop.saved.store import saved_activations


class _Unchanged:
    """A codec that only lets a store count."""

    def encode(self, tensor: Tensor) -> Tensor:
        return tensor

    decode = encode


class Training(nn.Module):
    """Saves by a codec, or plainly, or only the input of each of the model's parts."""

    def __init__(self, model: nn.Sequential, codec: str | None = None, recompute: bool = False):
        super().__init__()
        self.model, self._codec, self._recompute = model, codec, recompute

    def forward(self, pixels: Tensor, labels: Tensor) -> Tensor:
        if self._codec is None:
            return self._loss(pixels, labels)
        with saved_activations(self._codec):
            return self._loss(pixels, labels)

    def stored_bytes(self, *batch: Any) -> int:
        """What a forward pass keeps for backward, apart from the parameters."""
        with saved_activations(self._codec or _Unchanged()) as store:
            self._loss(*batch)
        return store.stored_bytes if self._codec else store.original_bytes

    def _loss(self, pixels: Tensor, labels: Tensor) -> Tensor:
        x = pixels / torch.iinfo(pixels.dtype).max
        for part in self.model:
            x = checkpoint(part, x, use_reentrant=False) if self._recompute else part(x)
        return F.cross_entropy(x, labels)
