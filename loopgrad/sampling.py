"""The public ops that sample at places that come from data, or attend to a few of them.

A place that is outside, infinite or NaN reads zeros and writes nothing, and its gradient is zero.
"""

from typing import Any

from loopgrad.dispatch import Array, Channels, Sizes, dispatch
from loopgrad.interop.naming import public
from loopgrad.ops import correlation_lookup as lookup
from loopgrad.ops import deformable_attention as deformable
from loopgrad.ops import neighborhood_attention as neighborhood
from loopgrad.ops import splat as splatting


@public
def splat(x: Array, flow: Array, *, channels_last: bool = False) -> Array:
    """Move each pixel by `flow`, and add it bilinearly to the pixels around where it lands.

    `x` is (batch, channels, *spatial). `flow` is (batch, axes, *spatial), in pixels, and lists the
    last axis first: column, then row. What lands outside is lost.

    >>> splat(torch.tensor([[[4.0, 1.0, 7.0]]]), torch.tensor([[[0.25, 0.0, 1.0]]]))
    tensor([[[3., 2., 0.]]])
    """
    channels = Channels(channels_last, ("x", "flow"))
    return dispatch(splatting.splat, {"x": x, "flow": flow}, channels)


@public
def correlation_lookup(
    a: Array,
    b: Array,
    coordinates: Array,
    radius: Sizes,
    *,
    levels: int = 1,
    channels_last: bool = False,
) -> Array:
    """The mean over channels of `a[p] * b[coordinates[p] + d]`, for each `d` within `radius`.

    `a` and `b` are (batch, channels, *spatial), and may differ in size. `coordinates` is (batch,
    axes, *a's spatial shape), in `b`'s pixels, and lists the last axis first. `b` is read
    bilinearly, with zeros around it. The result's channels are ordered as `correlation`'s.

    With `levels`, it looks up in a pyramid, as RAFT does. Each further level pools `b` by 2 and
    halves the coordinates. The levels follow each other in the result's channels.

    >>> a, b = torch.zeros(2, 32, 24, 40), torch.zeros(2, 32, 12, 20)
    >>> correlation_lookup(a, b, torch.zeros(2, 2, 24, 40), 4).shape
    torch.Size([2, 81, 24, 40])
    >>> correlation_lookup(a, b, torch.zeros(2, 2, 24, 40), 4, levels=3).shape
    torch.Size([2, 243, 24, 40])
    """
    arrays = {"a": a, "b": b, "coordinates": coordinates}
    channels = Channels(channels_last, ("a", "b", "coordinates"))
    return dispatch(lookup.correlation_lookup, arrays, channels, radius=radius, levels=levels)


@public
def deformable_attention(value: Array, shapes: Any, locations: Array, weights: Array) -> Array:
    """Deformable DETR's attention: each query's weighted sum of bilinear samples from all levels.

    `value` is (batch, pixels of all levels, heads, channels), and `shapes` has each level's height
    and width. `weights` is (batch, queries, heads, levels, points). `locations` has one more axis,
    for x and y, which span 0 to 1. The result is (batch, queries, heads * channels).

    >>> value, weights = torch.zeros(2, 20, 8, 32), torch.zeros(2, 100, 8, 2, 4)
    >>> locations = torch.zeros(*weights.shape, 2)
    >>> deformable_attention(value, [(4, 4), (2, 2)], locations, weights).shape
    torch.Size([2, 100, 256])
    """
    arrays = {"value": value, "locations": locations, "weights": weights}
    return dispatch(deformable.deformable_attention, arrays, shapes=shapes)


@public
def neighborhood_attention(q: Array, k: Array, v: Array, size: Sizes, dilation: Sizes = 1) -> Array:
    """Attention in which each position sees a window of `size` around it, as in NATTEN.

    All three are (batch, *spatial, heads, channels), with one to three spatial axes. At a border
    the window moves inwards, so it keeps its size. Scores are divided by the root of the channels.

    >>> q = torch.zeros(2, 14, 14, 4, 32)
    >>> neighborhood_attention(q, q, q, 7, dilation=2).shape
    torch.Size([2, 14, 14, 4, 32])
    """
    arrays = {"q": q, "k": k, "v": v}
    return dispatch(neighborhood.neighborhood_attention, arrays, size=size, dilation=dilation)
