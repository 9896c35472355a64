"""Find out whether a saved tensor on a GPU is finite, without waiting for the GPU."""

from torch import Tensor

from loopgrad.interop.runtime.transfers import Download


class Marks:
    """Says which values are not finite. It lets go of that once the GPU reports that none is."""

    nbytes = 0  # They are counted by `settle`.

    def __init__(self, bits: Tensor, is_finite: Tensor) -> None:
        self.bits: Tensor | None = bits
        self._is_finite = Download(is_finite)

    def is_reported(self) -> bool:
        return self._is_finite.has_arrived()

    def settle(self) -> int:
        """Wait for the report, and give the bytes that stay."""
        if self._is_finite.tolist():
            self.bits = None
        return 0 if self.bits is None else self.bits.nbytes
