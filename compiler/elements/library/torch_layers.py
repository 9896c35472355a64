"""`torch.nn.functional`, and so torch's layers, written with other traced operations."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from loopgrad.compiler.elements.library.handlers import Handlers, LibraryCall
from loopgrad.compiler.elements.library.on_host import on_host
from loopgrad.compiler.elements.library.torch_math import compound, vector_norm
from loopgrad.compiler.elements.operations import arithmetic, movement
from loopgrad.compiler.elements.operations.arithmetic import shaped
from loopgrad.compiler.elements.tracing.tracer import Tracer, current


def _elu(input: Any, alpha: float = 1.0) -> Any:
    return input.where(input > 0, alpha * input.masked_fill(input > 0, 0).expm1())


def _softplus(input: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    scaled = input * beta
    is_linear = scaled > threshold
    return input.where(is_linear, scaled.masked_fill(is_linear, 0).exp().log1p() / beta)


def _gelu(input: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return 0.5 * input * (1 + (math.sqrt(2 / math.pi) * (input + 0.044715 * input**3)).tanh())
    return 0.5 * input * (1 + (input / math.sqrt(2)).erf())


def _hardtanh(input: Any, min_val: float = -1.0, max_val: float = 1.0) -> Any:
    return input.where(
        (input > min_val) & (input < max_val), input.detach().clamp(min_val, max_val)
    )


def _glu(input: Any, dim: int = -1) -> Any:
    value, gate = input.chunk(2, dim)
    return value * gate.sigmoid()


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    product = input @ weight.t()
    return product if bias is None else product + bias


def _affine(x: Any, weight: Any, bias: Any, trailing: int = 0) -> Any:
    x = x if weight is None else x * weight[(..., *[None] * trailing)]
    return x if bias is None else x + bias[(..., *[None] * trailing)]


def _layer_norm(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    axes = tuple(range(-len(normalized_shape), 0))
    centred = input - input.mean(axes, True)
    return _affine(centred * ((centred * centred).mean(axes, True) + eps).rsqrt(), weight, bias)


def _group_norm(
    input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    groups = input.reshape(len(input), num_groups, math.prod(input.shape[1:]) // num_groups)
    normed = _layer_norm(groups, groups.shape[-1:], eps=eps).reshape(input.shape)
    return _affine(normed, weight, bias, input.ndim - 2)


def _batch_norm(
    input: Any, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None,
    training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
) -> Any:  # fmt: skip
    if training:
        return NotImplemented
    centred = _affine(input, None, -running_mean.detach(), input.ndim - 2)
    scaled = _affine(centred, (running_var.detach() + eps).rsqrt(), None, input.ndim - 2)
    return _affine(scaled, weight, bias, input.ndim - 2)


def _normalize(
    input: Any, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, out: Any = None
) -> Any:
    return input / vector_norm(input, p, dim, True).clamp(min=eps)


def _cosine_similarity(x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Any:
    def unit(x: Any) -> Any:  # Torch clamps the norm without telling autograd.
        norm = vector_norm(x, 2, dim, True)
        return x / norm.where(norm >= eps, norm + (eps - norm).detach())

    shape = torch.broadcast_shapes(x1.shape, x2.shape)
    return (unit(x1.expand(shape)) * unit(x2.expand(shape))).sum(dim)


def _loss(each: Callable[..., Any]) -> Callable[..., Any]:
    """A loss from each pair of elements."""

    def loss(
        input: Any, target: Any, *, size_average: Any = None, reduce: Any = None,
        reduction: str = "mean", weight: Any = None, **options: Any,
    ) -> Any:  # fmt: skip
        if any(x is not None for x in (size_average, reduce, weight)):
            return NotImplemented
        losses = each(input, target, *options.values())
        return losses if reduction == "none" else getattr(losses, reduction)()

    return loss


def _smooth_l1(input: Any, target: Any, beta: float = 1.0) -> Any:
    gap = input - target
    if not beta:
        return abs(gap)
    is_near = abs(gap) < beta
    return (0.5 * gap.where(is_near, 0.0) ** 2 / beta).where(is_near, abs(gap) - 0.5 * beta)


def _binary_cross_entropy(input: Any, target: Any) -> Any:
    """Torch bounds the logarithms and the gradient's denominator, and each in its own way."""
    arithmetic.require(
        current(), "greater", abs(input - 0.5), 0.5, RuntimeError("input is not in [0, 1]")
    )
    p = input.detach()
    value = (target - 1) * (-p).log1p().clamp(min=-100) - target * p.log().clamp(min=-100)
    inside = (p * (1 - p)) > 1e-12
    q = input.where(inside, 0.5)
    smooth = (target - 1) * (-q).log1p() - target * q.log()
    return smooth.where(inside, value + (input - p) * (p - target.detach()) / 1e-12)


def _logit_cross_entropy(input: Any, target: Any, pos_weight: Any = None) -> Any:
    scale = 1 if pos_weight is None else 1 + (pos_weight - 1) * target
    return (1 - target) * input + scale * (-input).logaddexp(input.new_zeros(()))


def _nll_loss(
    input: Any, target: Any, weight: Any = None, size_average: Any = None,
    ignore_index: int = -100, reduce: Any = None, reduction: str = "mean",
) -> Any:  # fmt: skip
    """The classes pick by comparison, so that new labels need no new trace."""
    if size_average is not None or reduce is not None or target.dtype.is_floating_point:
        return NotImplemented
    scores, counts = input.movedim(min(1, input.ndim - 1), -1), target != ignore_index
    is_outside = counts & ((target < 0) | (target >= scores.shape[-1]))
    arithmetic.require(
        current(), "not_equal", is_outside, 0, IndexError("a target is out of bounds")
    )
    classes = arithmetic.constant(current(), torch.arange(scores.shape[-1]), input.device)
    chosen = (target[..., None] == classes) & counts[..., None]
    weights = (chosen.to(input.dtype) if weight is None else chosen * weight).sum(-1)
    losses = -scores.where(chosen, 0.0).sum(-1) * weights
    if reduction == "none":
        return losses
    return losses.sum() / weights.sum() if reduction == "mean" else losses.sum()


def _cross_entropy(input: Any, *args: Any, label_smoothing: float = 0.0, **kwargs: Any) -> Any:
    if label_smoothing:
        return NotImplemented
    return _nll_loss(input.log_softmax(min(1, input.ndim - 1)), *args, **kwargs)


def _embedding(
    call: LibraryCall, input: Any, weight: Any, padding_idx: Any = None, max_norm: Any = None,
    norm_type: float = 2.0, scale_grad_by_freq: bool = False, sparse: bool = False,
) -> Any:  # fmt: skip
    if max_norm is not None or scale_grad_by_freq or sparse:
        call.refuse(" with max_norm, scale_grad_by_freq or sparse")
    rows = weight.index_select(0, input.reshape(-1)).reshape(*input.shape, weight.shape[1])
    if padding_idx is None:
        return rows
    return rows.where(input[..., None] != padding_idx % len(weight), rows.detach())


def _lstm_cell(
    input: Any, hx: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None
) -> Any:
    i, f, g, o = (_linear(input, w_ih, b_ih) + _linear(hx[0], w_hh, b_hh)).chunk(4, -1)
    cell = f.sigmoid() * hx[1] + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell


def _gru_cell(input: Any, hx: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None) -> Any:
    (r, z, n), (hr, hz, hn) = (
        _linear(*parts).chunk(3, -1) for parts in ((input, w_ih, b_ih), (hx, w_hh, b_hh))
    )
    new = (n + (r + hr).sigmoid() * hn).tanh()
    return new + (z + hz).sigmoid() * (hx - new)


def _rnn_cell(activation: str) -> Callable[..., Any]:
    def cell(input: Any, hx: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None) -> Any:
        return getattr(_linear(input, w_ih, b_ih) + _linear(hx, w_hh, b_hh), activation)()

    return cell


def _each_axis(value: Any, rank: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    return values * rank if len(values) == 1 else values


def _padded(tracer: Tracer, x: Any, ends: Sequence[tuple[int, int]], fill: float = 0) -> Any:
    widths = [width for pair in reversed(ends) for width in pair]
    return movement.move(tracer, "pad", F.pad, x, widths, fill=fill) if any(widths) else x


def _convolution(
    call: LibraryCall, input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0,
    dilation: Any = 1, groups: int = 1,
) -> Any:  # fmt: skip
    like, rank = call.result(), weight.ndim - 2
    stride, dilation = _each_axis(stride, rank), _each_axis(dilation, rank)
    if padding == "same":
        totals = [d * (k - 1) for d, k in zip(dilation, weight.shape[2:], strict=True)]
        ends = [(total // 2, total - total // 2) for total in totals]
    else:
        ends = [(p, p) for p in _each_axis(0 if padding == "valid" else padding, rank)]
    x = _padded(call.tracer, input if input.ndim == weight.ndim else input[None], ends)
    batched = shaped(like, (len(x), *like.shape[-rank - 1 :]))
    y = arithmetic.block(
        call.tracer, "convolve", batched, x, weight, static=(stride, dilation, groups)
    )
    return arithmetic.cast(call.tracer, _affine(y, None, bias, rank).reshape(like.shape), like)


def _windows(
    call: LibraryCall, x: Any, size: Any, stride: Any, padding: Any, dilation: Any, fill: float
) -> Any:
    """A pooling's windows, (..., *output, *size)."""
    rank = int(call.name[-2])
    counts = call.result().shape[-rank:]
    size, stride, padding, dilation = (
        _each_axis(v, rank) for v in (size, stride or size, padding, dilation)
    )
    reach = [d * (k - 1) + 1 for d, k in zip(dilation, size, strict=True)]
    axes = list(zip(range(x.ndim - rank, x.ndim), counts, reach, stride, padding, strict=True))
    x = _padded(
        call.tracer,
        x,
        [(p, max(0, (n - 1) * s + r - p - x.shape[a])) for a, n, r, s, p in axes],
        fill,
    )
    for axis, _, length, step, _ in axes:
        x = x.unfold(axis, length, step)
    return x[(..., *(slice(None, None, d) for d in dilation))]


def _max_pool(
    call: LibraryCall, input: Any, kernel_size: Any, stride: Any = None, padding: Any = 0,
    dilation: Any = 1, ceil_mode: bool = False, return_indices: bool = False,
) -> Any:  # fmt: skip
    if return_indices or not input.dtype.is_floating_point:
        return on_host(call, " with these arguments")
    windows = _windows(call, input, kernel_size, stride, padding, dilation, -math.inf)
    return arithmetic.reduce(
        call.tracer, "first_max", call.result(), windows, range(input.ndim, windows.ndim)
    )


def _avg_pool(
    call: LibraryCall, input: Any, kernel_size: Any, stride: Any = None, padding: Any = 0,
    *rest: Any, **options: Any,
) -> Any:  # fmt: skip
    if not input.dtype.is_floating_point:
        return on_host(call)
    like, rank = call.result(), int(call.name[-2])
    windows = _windows(call, input, kernel_size, stride, padding, 1, 0)
    axes = range(input.ndim, windows.ndim)
    if not any((*_each_axis(padding, rank), *rest[:1], *rest[2:], *options)):
        return arithmetic.reduce(call.tracer, "mean", like, windows, axes)
    # Torch's own average of ones, over its sum of ones, is the factor at each position.
    ones = torch.ones(1, 1, *input.shape[-rank:], dtype=torch.float64)
    mean = call.fn(ones, kernel_size, stride or kernel_size, padding, *rest, **options)[0, 0]
    counts = _windows(
        call, arithmetic.constant(call.tracer, ones[0, 0]), kernel_size, stride, padding, 1, 0
    )
    factor = mean / counts.value().flatten(rank).sum(-1)
    total = arithmetic.reduce(
        call.tracer, "sum", like._replace(dtype=arithmetic.wide(like.dtype)), windows, axes
    )
    return arithmetic.pointwise(call.tracer, "multiply", like, total, factor)


def _separable(call: LibraryCall, input: Any, rank: int, resample: Callable[..., Any]) -> Any:
    """Resample each of the last axes with the weights that torch gives to the unit vectors."""
    like, x = call.result(), input.to(arithmetic.wide(input.dtype))
    for axis in range(-rank, 0):
        size, count = input.shape[axis], like.shape[axis]
        weights = resample(torch.eye(size, dtype=x.dtype)[None], count, axis)[0].T
        taps = (
            (weights == 0)
            .to(torch.int8)
            .argsort(stable=True)[:, : int((weights != 0).sum(1).max())]
        )
        weights = weights.gather(1, taps)
        taps = taps.where(weights != 0, taps[:, :1])  # A weight of zero must not bring in a NaN.
        picked = x.movedim(axis, -1)[..., arithmetic.constant(call.tracer, taps)]
        x = (picked * arithmetic.constant(call.tracer, weights, x.device)).sum(-1).movedim(-1, axis)
    return arithmetic.cast(call.tracer, x, like)


def _adaptive_avg_pool(call: LibraryCall, input: Any, output_size: Any) -> Any:
    return _separable(call, input, int(call.name[-2]), lambda x, n, _: F.adaptive_avg_pool1d(x, n))


def _interpolate(
    call: LibraryCall, input: Any, size: Any = None, scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: Any = None, recompute_scale_factor: Any = None, antialias: bool = False,
) -> Any:  # fmt: skip
    if mode.startswith("nearest"):
        args = size, scale_factor, mode, align_corners, recompute_scale_factor
        return movement.move(call.tracer, call.name, call.fn, input, *args, numbers="float64")
    if not input.dtype.is_floating_point:
        return on_host(call, " on integers")
    if mode not in ("linear", "bilinear", "trilinear", "bicubic", "lanczos", "area"):
        return on_host(call, f" with mode={mode!r}")  # It may not be separable.

    def resample(x: Any, count: int, axis: int) -> Any:
        scale = scale_factor and (1, _each_axis(scale_factor, input.ndim - 2)[axis])
        flat_mode = "bilinear" if mode.endswith("linear") else mode
        args = flat_mode, align_corners, recompute_scale_factor, antialias
        return F.interpolate(x[:, :, None], None if scale else (1, count), scale, *args)[:, :, 0]

    return _separable(call, input, input.ndim - 2, resample)


_COMPOUNDS: dict[str, Callable[..., Any]] = {
    "leaky_relu": lambda input, negative_slope=0.01: input.where(input > 0, input * negative_slope),
    "elu": _elu,
    "celu": lambda input, alpha=1.0: alpha * _elu(input / alpha),
    "selu": lambda input: 1.0507009873554805 * _elu(input, 1.6732632423543772),
    "softplus": _softplus,
    "log_sigmoid": lambda input: -(-input).logaddexp(input.new_zeros(())),
    "gelu": _gelu,
    "silu": lambda input: input * input.sigmoid(),
    "mish": lambda input: input * _softplus(input).tanh(),
    "softsign": lambda input: input / (1 + abs(input)),
    "hardtanh": _hardtanh,
    "relu6": lambda input: _hardtanh(input, 0, 6),
    "hardsigmoid": lambda input: _hardtanh(input + 3, 0, 6) / 6,
    "hardswish": lambda input: input * _hardtanh(input + 3, 0, 6) / 6,
    "glu": _glu,
    "linear": _linear,
    "group_norm": _group_norm,
    "layer_norm": _layer_norm,
    "batch_norm": _batch_norm,
    "normalize": _normalize,
    "cosine_similarity": _cosine_similarity,
    "pairwise_distance": lambda x1, x2, p=2.0, eps=1e-6, keepdim=False: vector_norm(
        x1 - x2 + eps, p, -1
    ),
    "mse_loss": _loss(lambda input, target: (input - target) ** 2),
    "l1_loss": _loss(lambda input, target: abs(input - target)),
    "smooth_l1_loss": _loss(_smooth_l1),
    "huber_loss": _loss(lambda input, target, delta=1.0: delta * _smooth_l1(input, target, delta)),
    "binary_cross_entropy": _loss(_binary_cross_entropy),
    "binary_cross_entropy_with_logits": _loss(_logit_cross_entropy),
    "nll_loss": _nll_loss,
    "cross_entropy": _cross_entropy,
    "lstm_cell": _lstm_cell,
    "gru_cell": _gru_cell,
    **{f"rnn_{name}_cell": _rnn_cell(name) for name in ("tanh", "relu")},
}
_BY_RANK: Handlers = {
    "conv": _convolution,
    "max_pool": _max_pool,
    "avg_pool": _avg_pool,
    "adaptive_avg_pool": _adaptive_avg_pool,
}

HANDLERS: Handlers = {
    **{name: compound(fn) for name, fn in _COMPOUNDS.items()},
    **{f"{name}{rank}d": handler for name, handler in _BY_RANK.items() for rank in (1, 2, 3)},
    "embedding": _embedding,
    "interpolate": _interpolate,
}
