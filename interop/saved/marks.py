"""Find out whether a saved tensor on a GPU is finite, without waiting for the GPU."""

import torch
from torch import Tensor


class Marks:
    """Says which values are not finite. It lets go of that once the GPU reports that none is."""

    nbytes = 0  # They are counted by `settle`.

    def __init__(self, bits: Tensor, is_finite: Tensor) -> None:
        self.bits: Tensor | None = bits
        self._is_finite = is_finite.to("cpu", non_blocking=True)
        self._report = torch.cuda.current_stream(bits.device).record_event()

    def is_reported(self) -> bool:
        return self._report.query()

    def settle(self) -> int:
        """Wait for the report, and give the bytes that stay."""
        self._report.synchronize()
        if self._is_finite:
            self.bits = None
        return 0 if self.bits is None else self.bits.nbytes
