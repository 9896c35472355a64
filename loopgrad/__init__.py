"""Fast, differentiable index-remap and tiling ops for PyTorch and JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from loopgrad.compiler.errors import CompileError, CompileWarning
from loopgrad.compiler.modes import mode
from loopgrad.drop_ins import (
    channel_shuffle,
    fold,
    grid_sample,
    pad,
    pixel_shuffle,
    pixel_unshuffle,
    unfold,
)
from loopgrad.functional import (
    correlation,
    deform_conv2d,
    depth_to_space,
    expand_patches,
    kde,
    local_conv,
    locally_connected,
    merge_tiles,
    remap,
    space_to_depth,
    split_tiles,
    table_conv,
    table_max_pool,
)
from loopgrad.interop.foreign.op import foreign
from loopgrad.interop.runtime import process as _process
from loopgrad.ops.taps import TapTable
from loopgrad.sampling import (
    correlation_lookup,
    deformable_attention,
    neighborhood_attention,
    splat,
)

if TYPE_CHECKING:
    from loopgrad import nn
    from loopgrad.compiler.compiled import compile
    from loopgrad.compiler.explain import explain
    from loopgrad.compiler.report import report
    from loopgrad.interop.bridge.op import from_jax
    from loopgrad.interop.saved.store import saved_activations
    from loopgrad.interop.tape import from_tensorflow

__all__ = [
    "CompileError",
    "CompileWarning",
    "TapTable",
    "channel_shuffle",
    "compile",
    "correlation",
    "correlation_lookup",
    "deform_conv2d",
    "deformable_attention",
    "depth_to_space",
    "expand_patches",
    "explain",
    "fold",
    "foreign",
    "from_jax",
    "from_tensorflow",
    "grid_sample",
    "kde",
    "local_conv",
    "locally_connected",
    "merge_tiles",
    "mode",
    "neighborhood_attention",
    "nn",
    "pad",
    "pixel_shuffle",
    "pixel_unshuffle",
    "remap",
    "report",
    "saved_activations",
    "space_to_depth",
    "splat",
    "split_tiles",
    "table_conv",
    "table_max_pool",
    "unfold",
]

_NEED_TORCH = {
    "compile": "loopgrad.compiler.compiled",
    "explain": "loopgrad.compiler.explain",
    "from_jax": "loopgrad.interop.bridge.op",
    "from_tensorflow": "loopgrad.interop.tape",
    "report": "loopgrad.compiler.report",
    "saved_activations": "loopgrad.interop.saved.store",
}

_process.prepare()


def __getattr__(name: str) -> Any:
    """Import the names that need torch on first use."""
    if name == "nn":
        return importlib.import_module("loopgrad.nn")
    if name in _NEED_TORCH:
        return getattr(importlib.import_module(_NEED_TORCH[name]), name)
    raise AttributeError(f"module 'loopgrad' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
