"""Each op in plain torch, under its kernel's name, and with its kernel's arguments and checks.

A check returns settings for the present sizes. A form takes the batch and the image's sizes from
its tensors instead, so that an exported one keeps them dynamic.
"""

from loopgrad.plain.attention import deformable_attention, neighborhood_attention
from loopgrad.plain.density import kde
from loopgrad.plain.grid_sample import grid_sample
from loopgrad.plain.layouts import (
    channel_shuffle,
    depth_to_space,
    pad,
    pixel_shuffle,
    pixel_unshuffle,
    space_to_depth,
)
from loopgrad.plain.sampling import correlation_lookup, deform_conv2d, splat
from loopgrad.plain.tables import (
    expand_patches,
    merge_tiles,
    remap,
    split_tiles,
    table_conv,
    table_max_pool,
)
from loopgrad.plain.windows import correlation, fold, local_conv, locally_connected, unfold

__all__ = [
    "channel_shuffle",
    "correlation",
    "correlation_lookup",
    "deform_conv2d",
    "deformable_attention",
    "depth_to_space",
    "expand_patches",
    "fold",
    "grid_sample",
    "kde",
    "local_conv",
    "locally_connected",
    "merge_tiles",
    "neighborhood_attention",
    "pad",
    "pixel_shuffle",
    "pixel_unshuffle",
    "remap",
    "space_to_depth",
    "splat",
    "split_tiles",
    "table_conv",
    "table_max_pool",
    "unfold",
]
