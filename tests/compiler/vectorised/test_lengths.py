"""Slices whose lengths come from data, and the functions that take them."""

import pytest
import torch
import torch.nn.functional as F

from checks import assert_like_loop, strict
from vectorising import assert_vectorised, double, integers, notes

POOL = torch.nn.AdaptiveMaxPool2d((2, 3))


def stamps(patch, centres):
    out = patch.new_zeros(len(centres), 12, 14)
    for k, (y, x) in enumerate(centres.tolist()):
        if y not in range(12) or x not in range(14):
            continue
        top, bottom, left, right = min(y, 2), min(12 - y, 3), min(x, 2), min(14 - x, 3)
        part = patch[2 - top : 2 + bottom, 2 - left : 2 + right]
        out[k, y - top : y + bottom, x - left : x + right] = part
        out[k, y - top : y + bottom, x - left : x + right] += part.sin()
    return out


def regions(features, boxes):
    pooled = []
    for y, x, h, w in boxes.tolist():
        crop = features[:, y : y + h + 1, x : x + w + 1]
        pooled.append(POOL(crop) + F.adaptive_avg_pool2d(crop, (2, 3)))
    return torch.stack(pooled)


def reversed_sums(x, lengths):
    out = x.clone()
    for b, n in enumerate(lengths):
        out[b, :n] = x[b, :n].flip(0).cumsum(0)
    return out


def statistics(x, lengths):
    rows = [x[b, :n].std(0) + x[b, :n].var(unbiased=False) for b, n in enumerate(lengths.tolist())]
    return torch.stack(rows)


def losses(logits, targets, lengths):
    total = 0.0
    for b in range(len(lengths)):
        n = lengths[b].item()
        total = total + F.cross_entropy(
            logits[b, :n], targets[b, :n], ignore_index=1, reduction="sum"
        )
        total = total + F.cross_entropy(logits[b, :n], targets[b, :n])
    return total


def products(x, weights, lengths):
    return torch.stack([weights[:n] @ x[b, :n] for b, n in enumerate(lengths.tolist())])


def with_ties(*shape):
    return integers(0, 3, *shape).double().requires_grad_()


CASES = [
    (stamps, lambda: (double(5, 5), integers(-1, 15, 9, 2))),
    (regions, lambda: (with_ties(2, 9, 9), integers(0, 9, 6, 4))),
    (reversed_sums, lambda: (double(6, 7, 2), integers(0, 9, 6))),
    (statistics, lambda: (double(6, 7, 2), integers(2, 8, 6))),
    (losses, lambda: (double(6, 7, 4), integers(0, 4, 6, 20), integers(1, 8, 6))),
    (products, lambda: (double(6, 7, 2), double(30), integers(0, 8, 6))),
]


@pytest.mark.parametrize(("loop", "draw"), CASES, ids=[x[0].__name__ for x in CASES])
def test_the_padding_does_not_count(loop, draw):
    assert_vectorised(loop, draw)


def test_a_constant_row_has_torchs_gradient_of_std():
    assert_vectorised(statistics, lambda: (0 * double(6, 7, 2) + 2, integers(2, 8, 6)), calls=1)


def test_lengths_that_differ_still_raise():
    op = assert_vectorised(products, lambda: (double(6, 7, 2), double(30), integers(0, 8, 6)), 1)
    with pytest.raises(RuntimeError):
        op(double(6, 7, 2), double(30), integers(8, 9, 6))


def clipped_means(image, shift):
    out = torch.zeros_like(image)
    for i in range(len(image)):
        for p in range(max(0, i - 2), min(len(image), i + 2)):
            out[i] += image[p] * image[i, shift[i]] * (p - i + 3)
    return out


def test_a_window_that_is_clipped_at_the_border_needs_no_table():
    args = double(20, 3), integers(0, 3, 20)
    assert "table" not in notes(assert_vectorised(clipped_means, lambda: args, calls=1), *args)


def scrambled(x, starts):
    order = [3, 0, 5, 1, 1, 7, 2, 6, 4]
    rows = [torch.stack([x[:, start + k, k % 2] for k in order], -1) for start in starts.tolist()]
    return torch.stack(rows)


def test_a_stack_of_single_reads():
    assert_vectorised(scrambled, lambda: (double(2, 12, 2), integers(0, 5, 6)))


def stacked_taps(x, rows):
    out = torch.zeros_like(x)
    for i in range(len(x) - 2):
        for j in range(x.shape[1] - 2):
            taps = [x[i + p, j + q] for p in range(3) for q in range(3)]
            out[rows[i], j] += torch.stack(taps).square().sum()
    return out


def test_a_sum_of_a_stack_of_taps():
    assert_vectorised(stacked_taps, lambda: (double(9, 8), integers(0, 9, 7)), calls=1)


def repulsion(points, kinds):
    out = torch.zeros_like(points)
    for i in range(len(points)):
        for j in range(len(points)):
            gap = points[i] - points[kinds[j]]
            out[i] += gap / (1 + gap.square().sum())
    return out


@pytest.mark.slow
def test_short_axes_of_large_arrays():
    def dense(points, kinds):
        gaps = points[:, None] - points[kinds]
        return (gaps / (1 + gaps.square().sum(-1, keepdim=True))).sum(1)

    assert_like_loop(dense, double(120, 3), integers(0, 120, 120), op=strict(repulsion))
