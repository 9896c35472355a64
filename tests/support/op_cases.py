"""A small call of every op, which the tests of transforms, dtypes and sharding share."""

from collections.abc import Callable
from typing import NamedTuple

import loopgrad as lg

TAPS = lg.TapTable.sphere(4, 6)

BLENDED = lg.TapTable.sphere(3, 4, (1, 3), stride=(2, 1), mode="bilinear")
INDEX = [[0, 5, 5], [2, 0, 3]]


class Op(NamedTuple):
    """An op as a function of its arrays, and their shapes."""

    function: Callable
    shapes: list
    batched: int = 1  # how many arrays, from the first, have the batch
    scatters: bool = False  # Its backward may add in any order.


def _deform(x, offset, mask, weight):
    return lg.deform_conv2d(x, offset, weight, mask=mask)


OPS = {
    "depth_to_space": Op(lambda x: lg.depth_to_space(x, 2), [(2, 8, 2, 3)]),
    "space_to_depth": Op(lambda x: lg.space_to_depth(x, (2, 1), "DCR"), [(2, 2, 4, 3)]),
    "expand_patches": Op(lambda x: lg.expand_patches(x, TAPS), [(2, 1, 4, 6)]),
    "table_conv": Op(
        lambda x, w, b: lg.table_conv(x, TAPS, w, b), [(2, 2, 4, 6), (2, 2, 3, 3), (2,)]
    ),
    "blended_conv": Op(lambda x, w: lg.table_conv(x, BLENDED, w), [(2, 2, 3, 4), (2, 2, 1, 3)]),
    "table_max_pool": Op(lambda x: lg.table_max_pool(x, TAPS), [(2, 1, 4, 6)], scatters=True),
    "remap": Op(lambda x, w: lg.remap(x, INDEX, w), [(2, 2, 2, 3), (2, 3)], scatters=True),
    "local_conv": Op(lg.local_conv, [(2, 2, 2, 3), (2, 6, 3, 3)], 2),
    "strided_local_conv": Op(
        lambda x, k: lg.local_conv(x, k, stride=2, groups=2), [(2, 2, 5), (2, 2, 3, 3)], 2
    ),
    "locally_connected": Op(lg.locally_connected, [(2, 2, 4), (3, 2, 2, 2), (2, 3)]),
    "correlation": Op(lambda a, b: lg.correlation(a, b, 1), [(2, 2, 4)] * 2, 2),
    "deform_conv2d": Op(_deform, [(2, 1, 2, 3), (2, 4, 2, 2), (2, 2, 2, 2), (2, 1, 1, 2)], 3, True),
    "split_tiles": Op(lambda x: lg.split_tiles(x, (2, 3), 1), [(2, 2, 3, 4)]),
    "merge_tiles": Op(lambda x: lg.merge_tiles(x, (6,), 1), [(2, 3, 2, 3)]),
    "kde": Op(lambda p, s, b: lg.kde(s, p, b * b + 0.5), [(4,), (7,), ()]),
    "shuffles": Op(
        lambda x: lg.pixel_unshuffle(lg.channel_shuffle(lg.pixel_shuffle(x, (2,)), 2), (3,)),
        [(2, 8, 3)],
    ),
    "pad": Op(lambda x: lg.pad(lg.pad(x, (2, 1, 0, 1), "reflect"), (1, -1)), [(2, 1, 2, 3)]),
    "unfold": Op(lambda x: lg.unfold(x, 2, padding=(1, 0)), [(2, 1, 2, 3)]),
    "fold": Op(lambda x: lg.fold(x, (2, 3), 2), [(2, 8, 2)]),
    "grid_sample": Op(lg.grid_sample, [(2, 2, 3, 3), (2, 2, 2, 2)], 2, True),
    "stereo_volume": Op(
        lambda a, b: lg.correlation(a, b, (0, (-2, 0)), groups=2), [(2, 4, 2, 3)] * 2, 2
    ),
    "splat": Op(lg.splat, [(2, 2, 2, 3), (2, 2, 2, 3)], 2, True),
    "correlation_lookup": Op(
        lambda a, b, at: lg.correlation_lookup(a, b, at, (0, 1), levels=2),
        [(2, 2, 1, 3), (2, 2, 2, 2), (2, 2, 1, 3)],
        3,
        True,
    ),
    "deformable_attention": Op(
        lambda v, at, w: lg.deformable_attention(v, [(2, 2), (1, 2)], 0.5 + 0.3 * at, w),
        [(2, 6, 2, 2), (2, 1, 2, 2, 2, 2), (2, 1, 2, 2, 2)],
        3,
        True,
    ),
    "neighborhood_attention": Op(
        lambda q, k, v: lg.neighborhood_attention(q, k, v, 3), [(2, 4, 2, 2)] * 3, 3, True
    ),
}
