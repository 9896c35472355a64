"""Show JAX's CPU as its GPUs, and bring its results back on the stand-in."""

import jax
import torch

from mock_card.library import LIBRARY


def install():
    from loopgrad.interop import torch_internals as internals
    from loopgrad.interop.runtime import handoff, streams

    jax.config.update("jax_num_cpu_devices", torch.cuda.device_count())
    local_devices, run, lend = jax.local_devices, handoff._run_on_cuda, streams.Link.lend

    def devices(*args, backend=None):
        return local_devices(*args, backend="cpu" if backend == "cuda" else backend)

    def run_as_xla_does(compiled, card, *args):
        def leave_its_gpu_current(*arrays):
            LIBRARY.mock_exchange_device(card.local_hardware_id)
            return compiled(*arrays)

        return run(leave_its_gpu_current, card, *args)

    def lend_on_the_stand_in(link, owner):
        with internals.outside_transforms(), internals.without_torch_function():
            owner = torch.ops.mock_card.relabelled(owner, torch.device("cuda", link.xlas))
        return lend(link, owner)

    jax.local_devices, handoff._run_on_cuda = devices, run_as_xla_does
    streams.Link.lend, streams._xla_stream = lend_on_the_stand_in, int
    streams._DEFAULT_STREAM = None  # JAX's CPU has no stream to wait on.
    handoff._CUDA_ALIGNMENT = handoff._CPU_ALIGNMENT
