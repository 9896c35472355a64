"""The ops as torch layers."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from loopgrad import functional
from loopgrad.ops.checks import per_axis, positive_int
from loopgrad.ops.taps import TapTable, check_taps
from loopgrad.ops.tiling import Order, check_order

__all__ = ["DepthToSpace", "SpaceToDepth", "TableConv2d"]


class _Tiling(torch.nn.Module):
    def __init__(self, block: int | Sequence[int], order: Order = "CRD") -> None:
        super().__init__()
        check_order(order)
        self.block = (
            per_axis("block", block, len(block))
            if isinstance(block, Sequence)
            else positive_int("block", block)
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


class TableConv2d(torch.nn.Module):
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
        super().__init__()
        check_taps(taps)
        self.in_channels = positive_int("in_channels", in_channels)
        self.out_channels = positive_int("out_channels", out_channels)
        self.taps = taps

        def parameter(*shape: int) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.weight = parameter(self.out_channels, self.in_channels, *taps.kernel_size)
        self.register_parameter("bias", parameter(self.out_channels) if bias else None)
        self.reset_parameters()

    bias: Tensor | None

    def reset_parameters(self) -> None:
        """Draw the parameters as `Conv2d` does."""
        bound = 1 / math.sqrt(self.weight[0].numel())
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                torch.nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        return functional.table_conv(x, self.taps, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, {self.taps}, bias={self.bias is not None}"
