"""The public ops. Each takes torch tensors or JAX arrays, and returns the same kind."""

from collections.abc import Sequence
from typing import Any, TypeVar

from loopgrad.dispatch import autocast, dispatch, positive_scalar
from loopgrad.ops import density, tiling
from loopgrad.ops import local_conv as local
from loopgrad.ops import table_conv as table
from loopgrad.ops.taps import TapTable, check_taps
from loopgrad.ops.tiling import Order

Array = TypeVar("Array")


def depth_to_space(x: Array, block: int | Sequence[int], order: Order = "CRD") -> Array:
    """Spread groups of channels over blocks of pixels.

    `x` is (batch, channels, *spatial), and `block` is one size or one per spatial axis. With
    `order="CRD"`, as in torch's `pixel_shuffle` and Caffe's Tiling layer, an output channel's
    block is a run of adjacent input channels. With `"DCR"`, as in TensorFlow, the output channel
    varies fastest.

    >>> depth_to_space(jnp.zeros((1, 320, 15, 20)), 8).shape
    (1, 5, 120, 160)
    """
    return dispatch(tiling.depth_to_space, {"x": x}, block=block, order=order)


def space_to_depth(x: Array, block: int | Sequence[int], order: Order = "CRD") -> Array:
    """Collect blocks of pixels into groups of channels: the inverse of `depth_to_space`.

    >>> space_to_depth(torch.zeros(1, 2, 4, 6, 6), (2, 3, 1)).shape
    torch.Size([1, 12, 2, 2, 6])
    """
    return dispatch(tiling.space_to_depth, {"x": x}, block=block, order=order)


def expand_patches(x: Array, taps: TapTable) -> Array:
    """Replace each position by its patch of taps.

    `x` is (batch, channels, height, width). Tap (p, q) of position (i, j) lands in row
    `i * kernel height + p` and column `j * kernel width + q`.

    >>> expand_patches(torch.zeros(2, 3, 10, 20), TapTable.sphere(10, 20)).shape
    torch.Size([2, 3, 30, 60])
    """
    check_taps(taps)
    return dispatch(table.expand_patches, {"x": x}, taps=taps)


def table_conv(x: Array, taps: TapTable, weight: Array, bias: Array | None = None) -> Array:
    """Convolve through a table: `expand_patches`, then a convolution that strides by the patch.

    `weight` is (out channels, in channels, kernel height, kernel width), as `conv2d`'s.

    >>> x, weight = torch.zeros(2, 3, 10, 20), torch.zeros(8, 3, 3, 3)
    >>> table_conv(x, TapTable.sphere(10, 20), weight).shape
    torch.Size([2, 8, 10, 20])
    """
    check_taps(taps)
    arrays: dict[str, Any] = {"x": x, "weight": weight}
    if bias is not None:
        arrays["bias"] = bias
    return dispatch(table.table_conv, autocast(arrays), taps=taps)


def local_conv(x: Array, kernels: Array) -> Array:
    """Filter with another kernel at every position, shared by the channels.

    `x` is (batch, channels, height, width) and is padded with zeros. `kernels` is (batch,
    height * width, kernel height, kernel width), with odd kernel sizes. As in `conv2d`, a kernel
    is not flipped.

    >>> local_conv(torch.ones(1, 1, 2, 3), torch.ones(1, 6, 3, 3))
    tensor([[[[4., 6., 4.],
              [4., 6., 4.]]]])
    """
    return dispatch(local.local_conv, {"x": x, "kernels": kernels})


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
