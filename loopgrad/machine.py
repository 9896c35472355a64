"""The hardware and the versions that a report speaks of."""

import os
import platform
from importlib import metadata

import cpuinfo
import torch


def versions() -> dict[str, str]:
    """Python's version and those of the packages that decide our results."""
    packages = ("loopgrad", "torch", "jax", "jaxlib", "llvmlite", "numpy")
    return {"python": platform.python_version()} | {p: metadata.version(p) for p in packages}


def devices() -> list[torch.device]:
    """The devices that torch can use and loopgrad supports."""
    cards = [torch.device("cuda", i) for i in range(torch.cuda.device_count())]
    return [torch.device("cpu"), *cards]


def describe(device: torch.device) -> str:
    """The name of the processor or the card."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = cpuinfo.get_cpu_info().get("brand_raw") or platform.machine()
    return f"{name}, {os.cpu_count()} cores"
