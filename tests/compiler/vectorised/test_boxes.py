"""Adaptive max pooling of boxes that come from data."""

import math

import pytest
import torch
import torch.nn.functional as F

import checks
from vectorising import assert_vectorised, double, integers, plan_for


def regions(x, boxes):
    pooled = []
    for n, top, left, h, w in boxes:
        crop = x.narrow(0, n, 1)[..., top : top + h, left : left + w]
        pooled.append(F.adaptive_max_pool2d(crop, (3, 2)))
    return torch.cat(pooled)


def of_each_image(x, boxes):
    out = x.new_zeros(len(x), len(boxes), 2, 2)
    for n in range(len(x)):
        line = x[n, :2, 1].tanh()
        for k in range(len(boxes)):
            if boxes[k, 3] > 1:
                out[n, k] = F.adaptive_max_pool1d(
                    line[:, boxes[k, 2] : boxes[k, 2] + boxes[k, 3]], 2
                )
    return out


def draw():
    return double(2, 11, 9, 10), torch.cat(
        [integers(0, 2, 6, 1), integers(0, 4, 6, 2), integers(1, 7, 6, 2)], 1
    )


@pytest.mark.parametrize("loop", [regions, of_each_image])
def test_a_box_is_pooled_where_it_lies(loop):
    op, (x, boxes) = assert_vectorised(loop, draw), draw()
    assert "pool_box" in str(plan_for(op, x, boxes).program)
    checks.assert_like_loop(loop, x.detach().round().requires_grad_(), boxes, op=op)


def test_nan_and_infinities_get_torchs_gradient():
    x, boxes = draw()
    for value in (math.nan, math.inf, -math.inf):
        x.data[torch.rand_like(x) < 0.4] = value
    got, want = (
        (y := f(x, boxes), torch.autograd.grad(y.sum(), x))
        for f in (checks.strict(regions), regions)
    )
    torch.testing.assert_close(got, want, equal_nan=True)
