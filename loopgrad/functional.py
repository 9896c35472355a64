"""The public ops. Each takes torch tensors or JAX arrays, and returns the same kind.

With `channels_last=True`, the images that an op takes and gives have their channels last.
"""

from collections.abc import Sequence
from typing import Any

from loopgrad import index_cache
from loopgrad.dispatch import Array, Channels, Sizes, autocast, dispatch, given, positive_scalar
from loopgrad.interop.naming import public
from loopgrad.ops import correlation as cost_volume
from loopgrad.ops import deform_conv, density, overlapping_tiles, table_pool, tiling
from loopgrad.ops import local_conv as local
from loopgrad.ops import locally_connected as unshared
from loopgrad.ops import remap as remapping
from loopgrad.ops import table_conv as table
from loopgrad.ops.taps import TapTable, check_taps
from loopgrad.ops.tiling import Order


@public
def depth_to_space(
    x: Array, block: Sizes, order: Order = "CRD", *, channels_last: bool = False
) -> Array:
    """Spread groups of channels over blocks of pixels.

    `x` is (batch, channels, *spatial), and `block` is one size or one per spatial axis. With
    `order="CRD"`, as in torch's `pixel_shuffle` and Caffe's Tiling layer, an output channel's
    block is a run of adjacent input channels. With `"DCR"`, as in TensorFlow, the output channel
    varies fastest.

    >>> depth_to_space(jnp.zeros((1, 320, 15, 20)), 8).shape
    (1, 5, 120, 160)
    """
    channels = Channels(channels_last, ("x",))
    return dispatch(tiling.depth_to_space, {"x": x}, channels, block=block, order=order)


@public
def space_to_depth(
    x: Array, block: Sizes, order: Order = "CRD", *, channels_last: bool = False
) -> Array:
    """Collect blocks of pixels into groups of channels: the inverse of `depth_to_space`.

    >>> space_to_depth(torch.zeros(1, 2, 4, 6, 6), (2, 3, 1)).shape
    torch.Size([1, 12, 2, 2, 6])
    """
    channels = Channels(channels_last, ("x",))
    return dispatch(tiling.space_to_depth, {"x": x}, channels, block=block, order=order)


@public
def expand_patches(x: Array, taps: TapTable, *, channels_last: bool = False) -> Array:
    """Replace each position by its patch of taps.

    `x` is (batch, channels, height, width). Tap (p, q) of position (i, j) lands in row
    `i * kernel height + p` and column `j * kernel width + q`.

    >>> expand_patches(torch.zeros(2, 3, 10, 20), TapTable.sphere(10, 20)).shape
    torch.Size([2, 3, 30, 60])
    """
    check_taps(taps)
    return dispatch(table.expand_patches, {"x": x}, Channels(channels_last, ("x",)), taps=taps)


@public
def table_conv(
    x: Array,
    taps: TapTable,
    weight: Array,
    bias: Array | None = None,
    *,
    channels_last: bool = False,
) -> Array:
    """Convolve through a table: `expand_patches`, then a convolution that strides by the patch.

    `weight` is (out channels, in channels, kernel height, kernel width), as `conv2d`'s.

    >>> x, weight = torch.zeros(2, 3, 10, 20), torch.zeros(8, 3, 3, 3)
    >>> table_conv(x, TapTable.sphere(10, 20), weight).shape
    torch.Size([2, 8, 10, 20])
    """
    check_taps(taps)
    arrays = autocast({"x": x, "weight": weight, **given(bias=bias)})
    return dispatch(table.table_conv, arrays, Channels(channels_last, ("x",)), taps=taps)


@public
def table_max_pool(x: Array, taps: TapTable, *, channels_last: bool = False) -> Array:
    """The largest tap of each position. As in `max_pool2d`, the first of equals gets the gradient.

    >>> table_max_pool(torch.zeros(2, 3, 10, 20), TapTable.sphere(10, 20, stride=2)).shape
    torch.Size([2, 3, 5, 10])
    """
    check_taps(taps)
    return dispatch(table_pool.table_max_pool, {"x": x}, Channels(channels_last, ("x",)), taps=taps)


@public
def remap(
    x: Array, index: Any, weights: Array | None = None, *, channels_last: bool = False
) -> Array:
    """Read every channel through a table: `x.flatten(2)[:, :, index]`.

    `weights` has the shape of `index`. With it, the last axis holds taps, and the result is their
    weighted sum. It is differentiable in `x` and in `weights`.

    >>> x, index = torch.tensor([[[10.0, 20.0, 30.0]]]), torch.tensor([[0, 1], [2, 0]])
    >>> remap(x, index)[0, 0]
    tensor([[10., 20.],
            [30., 10.]])
    >>> remap(x, index, torch.full((2, 2), 0.5))[0, 0]
    tensor([15., 20.])
    """
    arrays: dict[str, Any] = {"x": x, **given(weights=weights)}
    if getattr(x, "ndim", 0) < 3:  # The kernel, or the dispatch, says what is wrong with it.
        return dispatch(remapping.remap, arrays, index=None)
    index = index_cache.resolve(index, x, channels_last)
    channels = Channels(channels_last, ("x",))
    if isinstance(index, remapping.FixedIndex):
        return dispatch(remapping.remap, arrays, channels, index=index)
    return dispatch(remapping.remap, {**arrays, "index": index}, channels)


@public
def local_conv(
    x: Array,
    kernels: Array,
    *,
    stride: Sizes = 1,
    dilation: Sizes = 1,
    groups: int = 1,
    channels_last: bool = False,
) -> Array:
    """Filter with another kernel at every position, shared by a group of channels.

    `x` is (batch, channels, *spatial) and is padded with zeros. `kernels` is (batch, groups,
    positions, *kernel size), with odd sizes; for one group that axis may be left out. Position
    `p` is centred on pixel `p * stride`. As in `conv2d`, a kernel is not flipped.

    >>> local_conv(torch.ones(1, 1, 2, 3), torch.ones(1, 6, 3, 3))
    tensor([[[[4., 6., 4.],
              [4., 6., 4.]]]])
    >>> local_conv(torch.ones(1, 8, 10), torch.ones(1, 4, 5, 3), stride=2, groups=4).shape
    torch.Size([1, 8, 5])
    """
    arrays = {"x": x, "kernels": kernels}
    channels = Channels(channels_last, ("x",))
    return dispatch(
        local.local_conv, arrays, channels, stride=stride, dilation=dilation, groups=groups
    )


@public
def locally_connected(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    *,
    channels_last: bool = False,
) -> Array:
    """A convolution with its own weights at every position.

    `weight` is (*positions, out channels, in channels, *kernel size), and `bias` is (out channels,
    *positions).

    >>> locally_connected(torch.zeros(2, 3, 8, 8), torch.zeros(6, 6, 5, 3, 3, 3)).shape
    torch.Size([2, 5, 6, 6])
    """
    arrays = autocast({"x": x, "weight": weight, **given(bias=bias)})
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    return dispatch(unshared.locally_connected, arrays, Channels(channels_last, ("x",)), **window)


@public
def correlation(
    a: Array,
    b: Array,
    max_displacement: int | Sequence[Sizes],
    *,
    step: Sizes = 1,
    groups: int = 1,
    channels_last: bool = False,
) -> Array:
    """The cost volume: the mean over channels of `a` times `b`, for each displacement of `b`.

    Both are (batch, channels, *spatial), and `b` is padded with zeros. The result has a channel
    for each displacement from `-max_displacement` to `max_displacement`, in strides of `step`,
    with the last axis varying fastest. An axis may have a pair `(low, high)` instead. With
    `groups`, each run of channels has a volume of its own, and those follow one another.

    >>> a = torch.zeros(2, 32, 24, 40)
    >>> correlation(a, a, 4).shape
    torch.Size([2, 81, 24, 40])
    >>> correlation(a, a, (0, (-11, 0)), groups=8).shape
    torch.Size([2, 96, 24, 40])
    """
    channels = Channels(channels_last, ("a", "b"))
    settings = {"max_displacement": max_displacement, "step": step, "groups": groups}
    return dispatch(cost_volume.correlation, {"a": a, "b": b}, channels, **settings)


@public
def deform_conv2d(
    input: Array,
    offset: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Sizes = (1, 1),
    padding: Sizes = (0, 0),
    dilation: Sizes = (1, 1),
    mask: Array | None = None,
    *,
    channels_last: bool = False,
) -> Array:
    """A convolution whose taps move by `offset` and are scaled by `mask`, as torchvision's.

    `offset` is (batch, offset groups * taps * 2, out height, out width), with each tap's row
    before its column, in pixels. `mask` has one channel for each such pair.

    >>> x, weight = torch.zeros(2, 3, 10, 10), torch.zeros(5, 3, 3, 3)
    >>> deform_conv2d(x, torch.zeros(2, 18, 8, 8), weight).shape
    torch.Size([2, 5, 8, 8])
    """
    # Autocast spares the offsets, since 16 bits would round them to whole pixels.
    filtered = autocast({"input": input, "weight": weight, **given(bias=bias)})
    arrays = {**filtered, "offset": offset, **given(mask=mask)}
    channels = Channels(channels_last, ("input", "offset", "mask"))
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    return autocast({"y": dispatch(deform_conv.deform_conv2d, arrays, channels, **window)})["y"]


@public
def split_tiles(x: Array, size: Sizes, overlap: Sizes = 0, *, channels_last: bool = False) -> Array:
    """Cut (batch, channels, *spatial) into (batch, tiles, channels, *size), row by row.

    Neighbours share `overlap` pixels. The last tile of an axis moves back to end at the border.

    >>> split_tiles(torch.arange(7).view(1, 1, 7), 4, overlap=2)[0, :, 0]
    tensor([[0, 1, 2, 3],
            [2, 3, 4, 5],
            [3, 4, 5, 6]])
    """
    channels = Channels(channels_last, ("x",), axis_of_result=2)
    return dispatch(overlapping_tiles.split_tiles, {"x": x}, channels, size=size, overlap=overlap)


@public
def merge_tiles(
    tiles: Array, shape: Sequence[int], overlap: Sizes = 0, *, channels_last: bool = False
) -> Array:
    """Blend tiles into images of the spatial `shape`: the inverse of `split_tiles`.

    A tile fades linearly over the overlap, and the weights of each pixel add up to 1.

    >>> merge_tiles(torch.tensor([0.0, 3.0]).view(1, 2, 1, 1).expand(1, 2, 1, 4), (6,), overlap=2)
    tensor([[[0., 0., 1., 2., 3., 3.]]])
    """
    arrays, channels = {"tiles": tiles}, Channels(channels_last, ("tiles",), axis=2)
    return dispatch(overlapping_tiles.merge_tiles, arrays, channels, shape=shape, overlap=overlap)


@public
def kde(samples: Array, points: Array, bandwidth: Array | float) -> Array:
    """The Gaussian density estimate of 1-D `samples` at 1-D `points`.

    It is differentiable in all three arguments, in memory linear in their sizes. `bandwidth` is
    the Gaussian's standard deviation. One that is not positive is an error; where its value is
    not at hand (a CUDA tensor, or under a transform), the result is NaN.

    >>> kde(torch.tensor([-1.0, 1.0]), torch.tensor([0.0, 1.0]), 0.5)
    tensor([0.1080, 0.3991])
    """
    width = positive_scalar("bandwidth", bandwidth, samples, points)
    return dispatch(density.kde, {"samples": samples, "points": points, "bandwidth": width})
