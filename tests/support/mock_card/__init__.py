"""A stand-in for two GPUs, in torch's CPU build. Import it before torch, as `pytest -p mock_card`.

Torch treats its tensors as CUDA's: it checks their devices, refuses them to NumPy, picks CUDA's
ATen ops for them, and runs their backward on a thread of the device. loopgrad takes its GPU path,
down to XLA, which computes on the CPU. There are no streams, no cuDNN and no limit on memory.
"""

from typing import NamedTuple

from mock_card.library import LIBRARY

# isort: split

from mock_card import in_jax, in_torch, kernels

in_torch.install()
in_jax.install()
_REGISTRATIONS = kernels.install()  # They last as long as this does.


class Counts(NamedTuple):
    """What has happened in this process so far."""

    waits: int  # of the host for a GPU
    uploads: int
    asserts: int  # in a kernel. After one, a real GPU is of no more use to the process.

    def since(self, before):
        return Counts(*(now - then for now, then in zip(self, before, strict=True)))


def counts():
    return Counts(*map(LIBRARY.mock_counter, range(len(Counts._fields))))
