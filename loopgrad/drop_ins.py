"""Ops with the signatures, results and errors of their namesakes in `torch.nn.functional`."""

from collections.abc import Sequence
from typing import Any

from loopgrad.dispatch import Array, Sizes, autocast, dispatch
from loopgrad.interop.naming import public
from loopgrad.ops import grid_sample as sampling
from loopgrad.ops import padding as pads
from loopgrad.ops import shuffles, unfolding


@public
def pixel_shuffle(input: Array, upscale_factor: Sizes) -> Array:
    """Turn (*, C * r * r, H, W) into (*, C, H * r, W * r).

    A tuple gives a factor for each of any number of spatial axes.

    >>> pixel_shuffle(torch.zeros(2, 12, 5, 5), 2).shape
    torch.Size([2, 3, 10, 10])
    >>> pixel_shuffle(torch.zeros(2, 12, 5), (3,)).shape
    torch.Size([2, 4, 15])
    """
    return dispatch(shuffles.pixel_shuffle, {"input": input}, upscale_factor=upscale_factor)


@public
def pixel_unshuffle(input: Array, downscale_factor: Sizes) -> Array:
    """The inverse of `pixel_shuffle`.

    >>> pixel_unshuffle(torch.zeros(1, 1, 4, 6, 8), (2, 2, 2)).shape
    torch.Size([1, 8, 2, 3, 4])
    """
    return dispatch(shuffles.pixel_unshuffle, {"input": input}, downscale_factor=downscale_factor)


@public
def channel_shuffle(input: Array, groups: int) -> Array:
    """Interleave `groups` runs of channels, as in ShuffleNet.

    >>> channel_shuffle(torch.arange(6).view(1, 6, 1), 2).flatten()
    tensor([0, 3, 1, 4, 2, 5])
    """
    return dispatch(shuffles.channel_shuffle, {"input": input}, groups=groups)


@public
def pad(
    input: Array, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Array:
    """Pad the last axes by (left, right, top, bottom, ...). A negative amount crops.

    `mode` is "constant", "reflect", "replicate" or "circular".

    >>> pad(torch.tensor([[1, 2, 3]]), (2, 1), "reflect")
    tensor([[3, 2, 1, 2, 3, 2]])
    """
    return dispatch(pads.pad, {"input": input}, pad=pad, mode=mode, value=value)


@public
def unfold(
    input: Array, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Array:
    """Make each sliding window a column: (batch, channels * taps, positions).

    A tuple says how many spatial axes there are. With ints alone there are two, or three if
    `input` has five axes. The batch axis may be left out.

    >>> unfold(torch.arange(4).view(1, 1, 4), (3,))
    tensor([[[0, 1],
             [1, 2],
             [2, 3]]])
    """
    window = _window(kernel_size, dilation, padding, stride)
    return dispatch(unfolding.unfold, {"input": input}, **window)


@public
def fold(
    input: Array,
    output_size: Sizes,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    padding: Sizes = 0,
    stride: Sizes = 1,
) -> Array:
    """Add columns back onto the places that `unfold` reads them from.

    >>> fold(torch.ones(1, 3, 2), (4,), 3)
    tensor([[[1., 2., 2., 1.]]])
    """
    window = _window(kernel_size, dilation, padding, stride)
    return dispatch(unfolding.fold, {"input": input}, output_size=output_size, **window)


@public
def grid_sample(
    input: Array,
    grid: Array,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Array:
    """Interpolate `input` at the points of `grid`, whose coordinates span -1 to 1.

    `input` has one to three spatial axes. `grid` is (batch, *result's spatial shape, axes), and
    lists the last axis first: x, y, z. `mode` is "bilinear", "nearest" or "bicubic", and
    `padding_mode` is "zeros", "border" or "reflection". `align_corners=None` means False.

    >>> line, points = torch.tensor([[[10.0, 20.0]]]), torch.tensor([[[-1.0], [0.5]]])
    >>> grid_sample(line, points, align_corners=True)
    tensor([[[10.0000, 17.5000]]])
    """
    return dispatch(
        sampling.grid_sample,
        autocast({"input": input, "grid": grid}, full_precision=True),
        mode=mode,
        padding_mode=padding_mode,
        align_corners=align_corners,
    )


def _window(kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> dict[str, Any]:
    return {
        "kernel_size": kernel_size,
        "dilation": dilation,
        "padding": padding,
        "stride": stride,
    }
