"""The ops as torch layers."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from loopgrad import functional
from loopgrad.jax_module import JaxModule
from loopgrad.ops.pieces.checks import check_divides, per_axis, whole_number
from loopgrad.ops.pieces.window import Window
from loopgrad.ops.taps import TapTable, check_taps
from loopgrad.ops.tiling import Order, check_order

__all__ = [
    "DeformConv2d",
    "DepthToSpace",
    "JaxModule",
    "LocallyConnected2d",
    "SpaceToDepth",
    "TableConv2d",
]


class _Tiling(torch.nn.Module):
    def __init__(self, block: int | Sequence[int], order: Order = "CRD") -> None:
        super().__init__()
        check_order(order)
        self.block = (
            per_axis("block", block, len(block))
            if isinstance(block, Sequence)
            else whole_number("block", block)
        )
        self.order = order

    def extra_repr(self) -> str:
        return f"block={self.block}, order={self.order!r}"


class DepthToSpace(_Tiling):
    """`loopgrad.depth_to_space` as a layer.

    >>> DepthToSpace(8)(torch.zeros(1, 320, 15, 20)).shape
    torch.Size([1, 5, 120, 160])
    """

    def forward(self, x: Tensor) -> Tensor:
        return functional.depth_to_space(x, self.block, self.order)


class SpaceToDepth(_Tiling):
    """`loopgrad.space_to_depth` as a layer.

    >>> SpaceToDepth(8)(torch.zeros(1, 5, 120, 160)).shape
    torch.Size([1, 320, 15, 20])
    """

    def forward(self, x: Tensor) -> Tensor:
        return functional.space_to_depth(x, self.block, self.order)


class _Convolution(torch.nn.Module):
    """A weight and an optional bias, drawn as `Conv2d` draws them."""

    bias: Tensor | None

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.in_channels = whole_number("in_channels", in_channels)
        self.out_channels = whole_number("out_channels", out_channels)

    def _create(self, weight: Sequence[int], bias: Sequence[int] | None, **placement: Any) -> None:
        self.weight = torch.nn.Parameter(torch.empty(weight, **placement))
        biases = None if bias is None else torch.nn.Parameter(torch.empty(bias, **placement))
        self.register_parameter("bias", biases)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the parameters as `Conv2d` does."""
        bound = 1 / math.sqrt(math.prod(self.weight.shape[-3:]))
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                torch.nn.init.uniform_(parameter, -bound, bound)

    def _describe(self, *settings: str) -> str:
        named = (f"{name}={getattr(self, name)}" for name in settings)
        channels = f"{self.in_channels}, {self.out_channels}"
        return ", ".join([channels, *named, f"bias={self.bias is not None}"])


class TableConv2d(_Convolution):
    """`loopgrad.table_conv` as a layer.

    Its parameters, their initial values and its `state_dict` are those of a `Conv2d` with the
    table's kernel size. The table is not in the `state_dict`.

    >>> layer = TableConv2d(1, 21, TapTable.sphere(60, 60))
    >>> layer.load_state_dict(torch.nn.Conv2d(1, 21, 3, stride=3).state_dict())
    <All keys matched successfully>
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        taps: TapTable,
        bias: bool = True,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels)
        check_taps(taps)
        self.taps = taps
        shape = self.out_channels, self.in_channels, *taps.kernel_size
        self._create(shape, shape[:1] if bias else None, device=device, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        return functional.table_conv(x, self.taps, self.weight, self.bias)

    def extra_repr(self) -> str:
        return self._describe("taps")


class LocallyConnected2d(_Convolution):
    """`loopgrad.locally_connected` as a layer, for images of height and width `input_size`.

    >>> layer = LocallyConnected2d(3, 8, input_size=(16, 20), kernel_size=3, stride=2, padding=1)
    >>> layer(torch.zeros(4, 3, 16, 20)).shape, layer.weight.shape
    (torch.Size([4, 8, 8, 10]), torch.Size([8, 10, 8, 3, 3, 3]))
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        input_size: int | Sequence[int],
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        bias: bool = True,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels)
        self.input_size = per_axis("input_size", input_size, 2)
        window = Window.of(self.input_size, kernel_size, stride, dilation, padding)
        self.kernel_size, self.stride = window.kernel, window.stride
        self.padding, self.dilation = window.padding, window.dilation
        shape = *window.positions, self.out_channels, self.in_channels, *window.kernel
        biases = (self.out_channels, *window.positions) if bias else None
        self._create(shape, biases, device=device, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        if tuple(x.shape[1:]) != (self.in_channels, *self.input_size):
            raise ValueError(
                f"`x` has shape {tuple(x.shape)}, but the layer was built for (batch, "
                f"{self.in_channels}, {', '.join(map(str, self.input_size))}). Resize `x`, or "
                "build the layer with its `in_channels` and `input_size`."
            )
        settings = self.stride, self.padding, self.dilation
        return functional.locally_connected(x, self.weight, self.bias, *settings)

    def extra_repr(self) -> str:
        return self._describe("input_size", "kernel_size", "stride", "padding", "dilation")


class DeformConv2d(_Convolution):
    """`loopgrad.deform_conv2d` as a layer, with the arguments and `state_dict` of torchvision's.

    >>> x, offset = torch.zeros(2, 3, 10, 10), torch.zeros(2, 18, 10, 10)
    >>> DeformConv2d(3, 5, 3, padding=1)(x, offset).shape
    torch.Size([2, 5, 10, 10])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels)
        self.groups = whole_number("groups", groups)
        check_divides("`groups`", self.groups, "in_channels", self.in_channels)
        check_divides("`groups`", self.groups, "out_channels", self.out_channels)
        self.kernel_size = per_axis("kernel_size", kernel_size, 2)
        self.stride = per_axis("stride", stride, 2)
        self.padding = per_axis("padding", padding, 2, least=0)
        self.dilation = per_axis("dilation", dilation, 2)
        shape = self.out_channels, self.in_channels // self.groups, *self.kernel_size
        self._create(shape, shape[:1] if bias else None, device=device, dtype=dtype)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        settings = self.stride, self.padding, self.dilation
        return functional.deform_conv2d(input, offset, self.weight, self.bias, *settings, mask)

    def extra_repr(self) -> str:
        return self._describe("kernel_size", "stride", "padding", "dilation", "groups")
