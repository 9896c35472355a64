"""The density estimate, from the whole matrix of samples by points."""

import math

import torch
from torch import Tensor

from loopgrad.ops.density import check_kde
from loopgrad.plain.arguments import cast, checked, promoted


def kde(samples: Tensor, points: Tensor, bandwidth: Tensor) -> Tensor:
    checked(check_kde, samples, points, bandwidth)
    dtype, (samples, points) = promoted(samples=samples, points=points)
    bandwidth = cast(bandwidth.reshape(()), points.dtype)
    scale = math.sqrt(0.5) / (bandwidth * torch.where(bandwidth > 0, 1, math.nan))
    # Past this reach the bell is zero, and a derivative could overflow.
    gaps, reach = points[:, None] - samples, 30 / scale.detach()
    z = torch.where(gaps.abs() > reach, reach, gaps) * scale
    return cast(torch.exp(-z * z).mean(1) * (scale / math.sqrt(math.pi)), dtype)
