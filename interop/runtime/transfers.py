"""Move tensors between the host and a GPU without waiting for the GPU."""

from typing import Any

import torch
from torch import Tensor


def moved(x: Tensor, device: torch.device) -> Tensor:
    """`x.to(device)`. CUDA has read ordinary memory when that returns, but not pinned memory."""
    if x.device == device:
        return x
    is_upload = device.type == "cuda" and x.is_cpu and not torch.compiler.is_compiling()
    # A CUDA graph would read the host's memory again at each replay.
    is_read_once = is_upload and not (x.is_pinned() or torch.cuda.is_current_stream_capturing())
    return x.to(device, non_blocking=is_read_once)


class Download:
    """A GPU's tensor on its way to the host. To read it waits for nothing that is queued later."""

    def __init__(self, x: Tensor) -> None:
        self._copy = x.to("cpu", non_blocking=True)
        self._arrival = torch.cuda.current_stream(x.device).record_event()

    def has_arrived(self) -> bool:
        return self._arrival.query()

    def tolist(self) -> Any:
        if not self.has_arrived():
            self._arrival.synchronize()
        return self._copy.tolist()
