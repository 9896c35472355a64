"""The hardware and the versions that a report speaks of."""

import os
import platform
from importlib import metadata

import torch
from llvmlite.binding import get_host_cpu_name


def versions() -> dict[str, str]:
    """Python's version and those of the packages that decide our results."""
    packages = ("loopgrad", "torch", "jax", "jaxlib", "llvmlite", "numpy")
    return {"python": platform.python_version()} | {p: metadata.version(p) for p in packages}


def devices() -> list[torch.device]:
    """The devices that torch can use and loopgrad supports."""
    gpus = [torch.device("cuda", i) for i in range(torch.cuda.device_count())]
    return [torch.device("cpu"), *gpus]


def describe(device: torch.device) -> str:
    """The name of the processor or the GPU."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} {get_host_cpu_name()}, {os.cpu_count()} cores"
