"""Hand memory between torch and JAX through DLPack."""

import atexit
import functools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from loopgrad.interop.runtime import disk_cache, recycling, streams
from loopgrad.interop.runtime.progress import working_on
from loopgrad.interop.specs import Flat, Specs, dense_strides
from loopgrad.interop.torch_internals import capsule_to_tensor
from loopgrad.ops.pieces.jax_internals import array_to_capsule, capsule_to_array

Runner = Callable[[Iterable[Tensor]], tuple[Tensor, ...]]

_CPU_ALIGNMENT = 64
_CUDA_ALIGNMENT = 16

# XLA stops at 256 bits by default. A CPU without AVX-512 ignores this.
_CPU_OPTIONS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
# XLA also hands sums to the YNNPACK library, which makes a loop of small ones up to 5 times slower.
_LOOP_OPTIONS: dict[str, Any] = {
    "xla_cpu_experimental_ynn_fusion_type": (
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
    )
}


# An XLA thread lets go of a call's inputs just after the call returns, and needs the GIL for
# that. If Python is shutting down by the time it gets the GIL, the process aborts.
atexit.register(time.sleep, 0.05)


@functools.cache
def jax_device(device: torch.device) -> Any:
    """JAX's name for a torch device. A tensor is never moved to where JAX happens to run."""
    if device.type not in ("cpu", "cuda"):
        raise ValueError(
            f"The tensors are on '{device}', but loopgrad runs on 'cpu' and 'cuda' only. "
            "Move them with .cpu() or .cuda()."
        )
    try:
        cards = jax.local_devices(backend=device.type)
    except RuntimeError as error:
        raise RuntimeError(_no_backend(device, str(error))) from None
    for candidate in cards:
        if device.type == "cpu" or candidate.local_hardware_id == device.index:
            return candidate
    raise RuntimeError(_no_backend(device, f"It sees only {cards}."))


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
    address = tensor.data_ptr()  # 0 for the zero tensors of forward mode, which have no memory
    if (
        not address
        or address % alignment
        or not tensor.is_contiguous()
        or tensor.is_conj()
        or tensor.is_neg()
    ):
        fresh = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        return fresh.copy_(tensor.detach())
    shape = tensor.shape
    # An axis of size 1 may have any stride, which JAX reads as another layout.
    if 1 in shape and tensor.stride() != dense_strides(shape):
        return tensor.detach().as_strided(shape, dense_strides(shape))
    return tensor


@functools.cache
def _loop_options() -> dict[str, Any]:
    """The option is experimental, so this JAX is asked whether it has it."""
    try:
        with jax.default_device(jax_device(torch.device("cpu"))):
            jax.jit(lambda: 0).lower().compile(_LOOP_OPTIONS)
    except jax.errors.JaxRuntimeError:
        return _CPU_OPTIONS
    return _CPU_OPTIONS | _LOOP_OPTIONS


def build(
    fn: Flat, inputs: Specs, outputs: Specs, device: torch.device, is_loop: bool = False
) -> Runner:
    """Compile a flat function into one on tensors, which may be overwritten once it returns."""
    here = jax.sharding.make_single_device_sharding(jax_device(device))
    recycled = [
        i
        for i, spec in enumerate(outputs)
        if device.type == "cpu" and recycling.is_worthwhile(spec)
    ]
    spares = [outputs[i].aval() for i in recycled]

    def loopgrad_kernel(*arrays: jax.Array) -> Sequence[jax.Array]:
        return fn(*arrays[len(spares) :])

    donated = tuple(range(len(spares)))
    jitted = jax.jit(loopgrad_kernel, out_shardings=here, donate_argnums=donated, keep_unused=True)
    avals = [*spares, *(spec.aval() for spec in inputs)]
    abstract = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=here) for x in avals]
    options = None if device.type != "cpu" else _loop_options() if is_loop else _CPU_OPTIONS
    with working_on(f"compiling a kernel for shapes {[tuple(x.shape) for x in inputs[:3]]}"):
        compiled = disk_cache.compile(jitted.lower(*abstract), options)
    supplies = [recycling.supply(aval, here) for aval in spares]
    if device.type == "cuda":
        return functools.partial(_run_on_cuda, compiled, device)
    return functools.partial(_run_on_cpu, compiled, jax_device(device), recycled, supplies)


def _run_on_cpu(
    compiled: Any, cpu: Any, recycled: list[int], supplies: list[Any], tensors: Iterable[Tensor]
) -> tuple[Tensor, ...]:
    arrays = [supply() for supply in supplies] if supplies else []
    for tensor in tensors:
        # Naming the device also keeps a pinned tensor from going to JAX's CUDA backend.
        arrays.append(capsule_to_array(to_dlpack(exportable(tensor, _CPU_ALIGNMENT)), cpu, None))
    results = compiled(*arrays)
    # Exporting an output waits until it is computed.
    outputs = tuple(map(capsule_to_tensor, map(array_to_capsule, results)))
    for i in recycled:
        recycling.watch(results[i], outputs[i])
    return outputs


def _run_on_cuda(
    compiled: Any, device: torch.device, tensors: Iterable[Tensor]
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
