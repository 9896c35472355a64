"""Hand memory between torch and JAX through DLPack."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from torch import Tensor

from loopgrad.interop import streams
from loopgrad.interop.torch_internals import is_zero_tensor
from loopgrad.ops.jax_internals import array_to_capsule, capsule_to_array

_CPU_ALIGNMENT = 64
_CUDA_ALIGNMENT = 16


@functools.cache
def jax_device(device: torch.device) -> Any:
    """JAX's name for a torch device. A tensor is never moved to where JAX happens to run."""
    if device.type not in ("cpu", "cuda"):
        raise ValueError(
            f"The tensors are on '{device}', but loopgrad runs on 'cpu' and 'cuda' only. "
            "Move them with .cpu() or .cuda()."
        )
    try:
        found = jax.local_devices(backend=device.type)
    except RuntimeError as error:
        raise RuntimeError(_no_backend(device, str(error))) from None
    for candidate in found:
        if device.type == "cpu" or candidate.local_hardware_id == device.index:
            return candidate
    raise RuntimeError(_no_backend(device, f"It sees only {found}."))


def _no_backend(device: torch.device, cause: str) -> str:
    cure = f"If JAX_PLATFORMS is set, add '{device.type}' to it."
    if device.type == "cuda":
        major = (torch.version.cuda or "13").split(".")[0]
        cure = (
            f'Install the JAX build that matches torch\'s CUDA: pip install "jax[cuda{major}]". '
            f"If it is installed, look for a cuDNN clash with `pip check`. {cure}"
        )
    return f"The tensors are on '{device}', but JAX cannot use that device. {cause}\n{cure}"


def exportable(tensor: Tensor, alignment: int) -> Tensor:
    """The tensor itself if JAX can read its memory as it lies, else a copy that it can."""
    if tensor.layout is not torch.strided:  # An embedding may send a sparse cotangent.
        tensor = tensor.detach().to_dense()
    if (
        tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg() or is_zero_tensor(tensor))
        and tensor.data_ptr() % alignment == 0
    ):
        if 1 not in tensor.shape and 0 not in tensor.shape:
            return tensor
        # Such an axis may have any stride, which JAX would read as another layout.
        return tensor.detach().view(-1).view(tensor.shape)
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(
        tensor.detach()
    )


def execute(
    compiled: Callable[..., Sequence[jax.Array]], tensors: Sequence[Tensor], device: torch.device
) -> tuple[Tensor, ...]:
    """Run an executable on tensors. The inputs may be overwritten as soon as this returns."""
    if device.type == "cuda":
        return _execute_on_cuda(compiled, tensors, device)
    # Naming the device also keeps a pinned tensor from going to JAX's CUDA backend.
    cpu = jax_device(device)
    arrays = [
        capsule_to_array(torch.to_dlpack(exportable(t, _CPU_ALIGNMENT)), cpu, None) for t in tensors
    ]
    # Exporting an output waits until it is computed.
    return tuple([torch.from_dlpack(array_to_capsule(y)) for y in compiled(*arrays)])


def _execute_on_cuda(
    compiled: Callable[..., Sequence[jax.Array]], tensors: Sequence[Tensor], device: torch.device
) -> tuple[Tensor, ...]:
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "A loopgrad op cannot be captured in a CUDA graph, because a replay would skip "
                "it. Call it outside the captured region."
            )
        streams.release_finished()
        # The objects, not bare capsules, make each side's stream wait for the other's.
        arrays = [jax.dlpack.from_dlpack(exportable(t, _CUDA_ALIGNMENT).detach()) for t in tensors]
        stream = torch.cuda.current_stream()
        return tuple(streams.lend(y, torch.from_dlpack(y), stream) for y in compiled(*arrays))
