"""Move tensors from the host to a GPU without waiting for the GPU."""

import torch
from torch import Tensor


def moved(x: Tensor, device: torch.device) -> Tensor:
    """`x.to(device)`. CUDA has read ordinary memory when that returns, but not pinned memory."""
    is_upload = device.type == "cuda" and x.is_cpu
    return x.to(device, non_blocking=is_upload and not x.is_pinned())
