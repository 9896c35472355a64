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
from loopgrad.interop.runtime.devices import jax_device
from loopgrad.interop.runtime.openmp import with_torchs_threads
from loopgrad.interop.runtime.progress import working_on
from loopgrad.interop.settings import Target
from loopgrad.interop.specs import Flat, Specs, dense_strides
from loopgrad.interop.torch_internals import capsule_to_tensor
from loopgrad.ops.fused.runtime import limit_threads
from loopgrad.ops.tracing.jax_internals import array_to_capsule, capsule_to_array

Runner = Callable[[Iterable[Tensor]], tuple[Tensor, ...]]

_CPU_ALIGNMENT = 64
_CUDA_ALIGNMENT = 16
_MOST_BYTES_COPIED = 1 << 20

# XLA stops at 256 bits by default. A CPU without AVX-512 ignores this.
_CPU_OPTIONS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
# XLA also hands sums to the YNNPACK library, which makes a loop of small ones up to 5 times slower.
_LOOP_OPTIONS: dict[str, Any] = {
    "xla_cpu_experimental_ynn_fusion_type": (
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
    )
}
# These make a compile about four times as quick, and its code several times as slow.
_HASTY_OPTIONS: dict[str, Any] = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_use_fusion_emitters": False,
}
_GPU_OPTIONS: dict[str, Any] = {
    # To try Triton's matmuls too makes a compile several times as long, and cuBLAS is as quick.
    "xla_gpu_enable_triton_gemm": False,
    # CUDA refuses to update a graph's copy when an input moves between torch's memory and XLA's.
    "xla_gpu_enable_command_buffer": "",
}
# A GPU's scatters add in any order, and its matmuls are chosen by timing them.
_REPEATABLE_OPTIONS: dict[str, Any] = {"xla_gpu_deterministic_ops": True}

# An XLA thread lets go of a call's inputs just after the call returns, and needs the GIL for
# that. If Python is shutting down by the time it gets the GIL, the process aborts.
atexit.register(time.sleep, 0.05)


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
        return recycling.dense_copy(tensor.detach())
    shape = tensor.shape
    # An axis of size 1 may have any stride, which JAX reads as another layout.
    if 1 in shape and tensor.stride() != dense_strides(shape):
        return tensor.detach().as_strided(shape, dense_strides(shape))
    return tensor


def resizable(result: Tensor) -> Tensor:
    """A result in torch's own memory, which `resize_` needs, unless copying it would be slow."""
    is_small = result.numel() * result.element_size() <= _MOST_BYTES_COPIED
    return result.clone() if is_small and not result.requires_grad else result


@functools.cache
def _has_option(name: str, value: Any) -> bool:
    """Experimental options come and go, so this JAX is asked."""
    try:
        with jax.default_device(jax_device(torch.device("cpu"))):
            jax.jit(lambda: 0).lower().compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


def options_for(target: Target, is_repeatable: bool = False) -> dict[str, Any]:
    """What XLA's compiler is told."""
    if target.device.type == "cpu":
        more = _HASTY_OPTIONS if target.runs_once else _LOOP_OPTIONS if target.is_loop else {}
        return _CPU_OPTIONS | {name: x for name, x in more.items() if _has_option(name, x)}
    return _GPU_OPTIONS | _REPEATABLE_OPTIONS if is_repeatable else _GPU_OPTIONS


def build(fn: Flat, inputs: Specs, outputs: Specs, target: Target, is_repeatable: bool) -> Runner:
    """Compile a flat function into one on tensors, which may be overwritten once it returns."""
    device = target.device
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
    options = options_for(target, is_repeatable)
    limit_threads(torch.get_num_threads())
    with working_on(f"compiling a kernel for shapes {[tuple(x.shape) for x in inputs[:3]]}"):
        compiled = disk_cache.run(lambda: jitted.lower(*abstract).compile(options))
    supplies = [recycling.supply(aval, here) for aval in spares]
    if device.type == "cuda":
        return functools.partial(_run_on_cuda, compiled, jax_device(device), device.index)
    run = with_torchs_threads(functools.partial(_until_done, compiled))
    return functools.partial(_run_on_cpu, run, jax_device(device), recycled, supplies)


def _until_done(compiled: Any, *arrays: jax.Array) -> Sequence[jax.Array]:
    limit_threads(torch.get_num_threads())
    results = compiled(*arrays)
    if results:
        results[0].block_until_ready()
    return results


def _run_on_cpu(
    compiled: Any, cpu: Any, recycled: list[int], supplies: list[Any], tensors: Iterable[Tensor]
) -> tuple[Tensor, ...]:
    arrays = [supply() for supply in supplies] if supplies else []
    for tensor in tensors:
        # Naming the device also keeps a pinned tensor from going to JAX's CUDA backend.
        arrays.append(capsule_to_array(to_dlpack(exportable(tensor, _CPU_ALIGNMENT)), cpu, None))
    results = compiled(*arrays)
    outputs = tuple(map(capsule_to_tensor, map(array_to_capsule, results)))
    for i in recycled:
        recycling.watch(results[i], outputs[i])
    return outputs


def _run_on_cuda(
    compiled: Any, card: Any, index: int, tensors: Iterable[Tensor]
) -> tuple[Tensor, ...]:
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "A loopgrad op cannot be captured in a CUDA graph, because a replay would skip "
            "it. Call it outside the captured region."
        )
    # XLA lets go of its inputs once its work is queued. They are held until torch's stream waits
    # for that work, or another thread could be given their memory.
    inputs = [exportable(tensor, _CUDA_ALIGNMENT) for tensor in tensors]
    with torch.cuda.device(index):  # XLA would leave its GPU as the thread's current one.
        link = streams.current(index)
        link.hold_back_xla()
        results = compiled(*[capsule_to_array(to_dlpack(x), card, None) for x in inputs])
        # Exporting an output makes torch's stream wait for it. The host does not wait.
        capsules = [array_to_capsule(y, link.handle) for y in results]
    return tuple([link.lend(capsule_to_tensor(capsule)) for capsule in capsules])
