"""`x[mask]`, where lanes select different numbers of elements and go on only to reduce them.

The selections are padded to the longest, so that the lanes stay together. Any other use of one
restarts the trace, with the lanes split by their counts.
"""

from typing import Any, NoReturn

import numpy as np
import torch

from loopgrad.compiler.elements.ir import rules
from loopgrad.compiler.elements.ir.ids import ZERO
from loopgrad.compiler.elements.operations import arithmetic
from loopgrad.compiler.elements.operations.standins import Like
from loopgrad.compiler.elements.tracing.frames import Unmasked
from loopgrad.compiler.elements.tracing.lanes import Lanes
from loopgrad.compiler.elements.tracing.memory import View
from loopgrad.compiler.elements.tracing.proxy import TracedTensor
from loopgrad.compiler.elements.tracing.stack import running_site
from loopgrad.compiler.elements.tracing.tracer import Tracer

_RULES = {"sum": "sum", "mean": "sum", "amax": "amax", "amin": "amin", "max": "amax", "min": "amin"}


class Selection(TracedTensor):
    """Along `axis`, only the first `counts` of the padded cells count. No count is zero."""

    __slots__ = ("_parts",)

    def __init__(
        self, tracer: Tracer, view: View, cells: np.ndarray, axis: int, counts: Lanes, like: Like
    ) -> None:
        ids, grad = tracer.heap.read(view, cells)
        padded = arithmetic.wrap(tracer, ids, grad, arithmetic.shaped(like, ids.shape[1:]))
        object.__setattr__(self, "_parts", (padded, axis, counts, running_site()))
        self.device = like.device

    @property
    def region(self) -> NoReturn:  # type: ignore[override]
        raise Unmasked(self._parts[-1])

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name) if name in _RULES or name[:2] == "__" else self.region

    def reduce(
        self,
        tracer: Tracer,
        name: str,
        dim: Any = None,
        keepdim: Any = False,
        *more: Any,
        **others: Any,
    ) -> Any:
        """The result of a torch function whose first argument this is."""
        padded, axis, counts, site = self._parts
        is_over_axis = dim is None or (type(dim) is int and dim in (axis, axis - padded.ndim))
        gives_indices = name in ("max", "min") and dim is not None
        if name not in _RULES or more or others or gives_indices or not is_over_axis:
            raise Unmasked(site)
        rule, dtype = _RULES[name], padded.dtype
        if dtype not in (torch.float32, torch.float64):
            raise Unmasked(site)
        ids, grad = tracer.heap.read(padded.region)
        counted = np.arange(padded.shape[axis]) < counts.now()[:, None]
        counted = np.expand_dims(counted, [1 + a for a in range(padded.ndim) if a != axis])
        fill = (
            ZERO if rule == "sum" else tracer.journal.number(rules.identity(rule, dtype), dtype)[0]
        )
        like = Like(TracedTensor, padded.shape, padded.region.strides, dtype, padded.device)
        terms = arithmetic.wrap(tracer, np.where(counted, ids, fill), grad, like)
        result = arithmetic.reduce(tracer, rule, _reduced(like, dim, keepdim), terms, dim)
        if name != "mean":
            return result
        return result / (counts * (1 if dim is not None else ids[0].size // padded.shape[axis]))


def _reduced(like: Like, dim: int | None, keepdim: bool) -> Like:
    axes = range(len(like.shape)) if dim is None else [dim % len(like.shape)]
    sizes = [(1 if a in axes else n) for a, n in enumerate(like.shape) if keepdim or a not in axes]
    return arithmetic.shaped(like, sizes)
