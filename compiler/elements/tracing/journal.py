"""Hand out ids: for the results of arithmetic, for constants and for inputs."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loopgrad.compiler.elements.ir.ids import ZERO, spread
from loopgrad.compiler.elements.ir.log import Event, Kind, Log, Rule
from loopgrad.compiler.elements.tracing.frames import Nest
from loopgrad.compiler.elements.tracing.limits import Limits
from loopgrad.compiler.elements.tracing.stack import running_site

# Past this many values, running only the side that is taken is worth a trace on each call.
_MOST_MASKED = 1 << 23


class Journal:
    """It alone adds to the log."""

    def __init__(self, nest: Nest, limits: Limits) -> None:
        self._nest, self._limits = nest, limits
        self.log = Log()
        self.unset: dict[torch.dtype, np.ndarray] = {}  # the id of what `torch.empty` holds
        self._constants: dict[tuple[str, torch.dtype], np.ndarray] = {}
        self._masked_values = 0

    def record(
        self,
        kind: Kind,
        detail: Rule | None,
        operands: Sequence[np.ndarray],
        shape: Sequence[int],
        dtype: torch.dtype,
    ) -> np.ndarray:
        """Log an op on `operands`, each (lanes, ...), and return its ids, (lanes, *shape)."""
        shape = (self._nest.top.size, *shape)
        if self._nest.masks:
            self._masked_values += math.prod(shape)
            if self._masked_values > _MOST_MASKED:
                self._nest.unmask()
        self._limits.count_values(math.prod(shape))
        self._limits.check_size(self.log.size + math.prod(shape))
        return self.log.add(
            Event(kind, detail, running_site(), list(operands), shape, dtype, self.log.size)
        )

    def constant(self, values: Tensor) -> np.ndarray:
        """The ids of known values, (lanes, *shape), from those of each lane or of all."""
        ids = self.source(Kind.CONSTANT, values.clone(), values.shape, values.dtype)
        return spread(ids, (self._nest.top.size, *ids.shape[1:]))

    def number(self, value: Any, dtype: torch.dtype) -> np.ndarray:
        """The id of one known number, (lanes,)."""
        key = repr(value), dtype
        if key not in self._constants:
            zero = value == 0 and not key[0].startswith("-")
            self._constants[key] = (
                np.array([ZERO], np.int32)
                if zero
                else self.source(Kind.CONSTANT, _one_number(value, *key), (1,), dtype)
            )
        return spread(self._constants[key], (self._nest.top.size,))

    def unset_value(self, dtype: torch.dtype) -> np.ndarray:
        """The id of a zero that stands for memory that was never written, (lanes,)."""
        if dtype not in self.unset:
            zero = _one_number(0, "0", dtype)
            self.unset[dtype] = self.source(Kind.CONSTANT, zero, (1,), dtype)
        return spread(self.unset[dtype], (self._nest.top.size,))

    def source(
        self, kind: Kind, detail: Tensor | int, shape: Sequence[int], dtype: torch.dtype
    ) -> np.ndarray:
        """Log values that are computed from no others."""
        self._limits.check_size(self.log.size + math.prod(shape))
        return self.log.add(Event(kind, detail, None, [], tuple(shape), dtype, self.log.size))


@functools.lru_cache(1024)
def _one_number(value: Any, _text: str, dtype: torch.dtype) -> Tensor:
    """One beyond its dtype wraps or overflows, as in torch's arithmetic.

    The text tells apart numbers that compare as equal.
    """
    if isinstance(value, int) and not dtype.is_floating_point:
        return torch.tensor([(value + 2**63) % 2**64 - 2**63], device="cpu").to(dtype)
    return torch.tensor([float(value)], dtype=torch.float64, device="cpu").to(dtype)
