"""The operator that stands for a kernel in torch's graphs.

A saved program may be opened before any op has been used, so this module is loaded as soon as torch
is. That may be in the midst of our own imports, so it imports the bridge only when it is called.
"""

import importlib
from collections.abc import Callable
from typing import Any

import torch


def _from_bridge(module: str, name: str) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        return getattr(importlib.import_module(f"loopgrad.interop.bridge.{module}"), name)(
            *arguments
        )

    return run


# `torch.library.custom_op` would give zeros in forward mode, so the kernels are registered by hand.
library = torch.library.Library("loopgrad", "DEF")
library.define(
    "kernel(str token, SymInt[] sizes, Tensor[] tensors, Device device) -> Tensor[]",
    tags=(torch.Tag.cudagraph_unsafe, torch.Tag.pt2_compliant_tag),
)
library.impl("kernel", _from_bridge("graph_op", "run_operator"), "CompositeExplicitAutograd")
for _key in ("Autograd", "FuncTorchDynamicLayerFrontMode"):
    library.impl("kernel", _from_bridge("autograd", "apply_operator"), _key)
torch.library.register_fake(
    "loopgrad::kernel", _from_bridge("graph_op", "fake_operator"), lib=library
)
