"""Order torch's work on a GPU and XLA's, without making the host wait for either.

XLA computes on a stream of its own, which is made to wait for torch's at two points. Before a call,
the inputs may still be being written. And when torch drops an output, kernels that read it may not
have run yet: torch's allocator relies on stream order for that, but the memory goes back to XLA's.
"""

import functools
import weakref
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import torch
from jax.experimental.buffer_callback import buffer_callback
from torch import Tensor

from loopgrad.interop.runtime.devices import jax_device
from loopgrad.interop.torch_internals import raw_cuda_stream, storage_at
from loopgrad.ops.tracing.jax_internals import release_returned_arrays

# DLPack's name for the default stream, which torch calls 0.
_DEFAULT_STREAM = 1


@dataclass(frozen=True)
class Link:
    """One of torch's streams, and XLA's on the same GPU."""

    torchs: Any
    xlas: Any
    event: Any  # Threads may share it: to record it again only makes a wait cover more.
    handle: int  # of torch's stream, for DLPack

    def hold_back_xla(self) -> None:
        """Make what XLA is given from now on wait for what torch has queued so far."""
        self.event.record(self.torchs)
        self.event.wait(self.xlas)

    def lend(self, owner: Tensor) -> Tensor:
        """A tensor on the memory of an output, which is freed once that and its views are gone."""
        storage = storage_at(owner.data_ptr(), owner.device, owner.nbytes)
        weakref.finalize(storage, self._give_back, [owner]).atexit = False
        return owner.new_empty(0).set_(storage, 0, owner.shape, owner.stride())

    def _give_back(self, owners: list[Tensor]) -> None:
        # A wait would draw XLA's stream into the capture, which began on an idle GPU anyway.
        if not torch.cuda.is_current_stream_capturing():
            self.hold_back_xla()
        owners.clear()
        release_returned_arrays()


def current(index: int) -> Link:
    """The link for the stream that torch now uses on a GPU."""
    return _link(index, raw_cuda_stream(index))


@functools.lru_cache(256)
def _link(index: int, handle: int) -> Link:
    torchs = torch.cuda.current_stream(index)
    return Link(torchs, _xla_stream(index), torch.cuda.Event(), handle or _DEFAULT_STREAM)


@functools.cache
def _xla_stream(index: int) -> Any:
    """Only a callback inside a computation is told which stream that runs on."""
    device, handles = torch.device("cuda", index), []
    here = jax.sharding.make_single_device_sharding(jax_device(device))
    ask = buffer_callback(
        lambda context, _: handles.append(context.stream), jax.ShapeDtypeStruct((), np.int32)
    )
    jax.jit(ask, out_shardings=here).lower().compile()().block_until_ready()
    return torch.cuda.ExternalStream(handles[0], device)
