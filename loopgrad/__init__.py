"""Fast, differentiable index-remap and tiling ops for PyTorch and JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from loopgrad.functional import (
    depth_to_space,
    expand_patches,
    kde,
    local_conv,
    space_to_depth,
    table_conv,
)
from loopgrad.interop import process as _process
from loopgrad.ops.taps import TapTable

if TYPE_CHECKING:
    from loopgrad import nn
    from loopgrad.interop.bridge import from_jax

__all__ = [
    "TapTable",
    "depth_to_space",
    "expand_patches",
    "from_jax",
    "kde",
    "local_conv",
    "nn",
    "space_to_depth",
    "table_conv",
]

# Pickles name a class by its module, and must not depend on where the code lives.
TapTable.__module__ = __name__

_process.prepare()


def __getattr__(name: str) -> Any:
    """Import the names that need torch on first use."""
    if name == "nn":
        return importlib.import_module("loopgrad.nn")
    if name == "from_jax":
        return importlib.import_module("loopgrad.interop.bridge").from_jax
    raise AttributeError(f"module 'loopgrad' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
