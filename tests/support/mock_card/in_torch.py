"""Give `torch.cuda` the C functions that a CPU build leaves out."""

import ctypes
import functools

import torch

from mock_card.library import LIBRARY


class Event:
    def __init__(self, **_):
        pass

    def record(self, stream=None):
        pass

    def wait(self, stream=None):
        pass

    def query(self):
        return True

    def synchronize(self):
        LIBRARY.mock_wait()


class Stream:
    cuda_stream = 0

    def __init__(self, *_):
        pass

    def record_event(self):
        return Event()

    def synchronize(self):
        LIBRARY.mock_wait()


def _in_c(name, result=ctypes.c_int):
    """Like torch's own, it can be hashed, and it runs no Python."""
    function = LIBRARY[f"mock_{name}"]
    function.restype = result
    return functools.partial(function)


def _new_storage(kind, *args, device=None, **kwargs):
    if device is None or torch.device(device).type != "cuda":
        return torch._C.StorageBase.__new__(kind, *args, device=device, **kwargs)
    return torch.empty(*args, dtype=torch.uint8, device=device).untyped_storage()


def install():
    c, cuda = torch._C, torch.cuda
    c._cuda_getDeviceCount, c._cuda_getDevice = _in_c("devices"), _in_c("device")
    c._cuda_setDevice, cuda._exchange_device = _in_c("exchange_device"), _in_c("exchange_device")
    cuda._maybe_exchange_device = _in_c("exchange_device")
    c._cuda_synchronize, c._cuda_emptyCache = _in_c("wait", None), _in_c("zero", None)
    c._cuda_getCurrentRawStream = _in_c("zero")
    cuda.graphs._cuda_isCurrentStreamCapturing = _in_c("zero", ctypes.c_bool)
    torch.UntypedStorage.__new__ = staticmethod(_new_storage)
    cuda._initialized = True
    cuda.Event, cuda.ExternalStream, cuda.current_stream = Event, Stream, Stream
    cuda.is_bf16_supported = lambda *_, **__: True
    cuda.get_device_name = lambda _=None: "a stand-in for a GPU"
    cuda.memory_reserved = cuda.memory_allocated = lambda _=None: 0
    cuda.mem_get_info = lambda _=None: (1 << 34, 1 << 34)
    cuda.default_generators = tuple(
        torch.Generator(f"cuda:{i}") for i in range(cuda.device_count())
    )
    for generator in cuda.default_generators:
        torch.ops.mock_card.make_default(torch.empty(0), generator)
