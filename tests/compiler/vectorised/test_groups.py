"""Loops over labels, in which each cell belongs to one iteration."""

import pytest
import torch

import checks
from loopgrad.compiler.vectorised.passes import sparse
from passes import reading_of
from vectorising import assert_vectorised, double, integers, notes


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(sparse, "_FEWEST_VALUES", 0)


def superpixels(x, labels, w):
    out = torch.ones_like(x)
    for b in range(len(x)):
        for label in torch.unique(labels[b]):
            if label.item() == 3:
                continue
            inside = labels[b] == label
            out[b][:, inside] = x[b][:, inside].mean(dim=1)[:, None]
    return out


def class_losses(x, labels, w):
    total, counts = 0, []
    for c in range(1, 12):
        inside = (labels == c) & (x[:, 0] > -1)
        counts.append((labels == c).sum())
        total = total + ((x[:, 1][inside] - w[c]).abs().sqrt() * c).sum()
    return total, torch.stack(counts)


def shifted(x, labels, w):
    out = x[:, 2].clone()
    for c in range(12):
        out[labels == 11 - c] = w[c] * c
    return out


def single_cells(x, labels, w):
    sums = x.new_zeros(12, 3)
    for c in range(12):
        for i in range(5):
            if labels[0, i, 0] == c:
                sums[c] += x[0, :, i, 0].exp() * w[c]
    return sums


def all_but_the_first(x, labels, w):
    total = 0
    for label in labels.unique()[1:]:
        total = total + x[:, 0][labels == label].exp().sum() * w[label]
    return total


def draw():
    return double(2, 3, 5, 4), integers(0, 12, 2, 5, 4), double(12)


@pytest.mark.parametrize(
    "loop", [superpixels, class_losses, shifted, single_cells, all_but_the_first]
)
def test_values_and_gradients_are_the_eager_loops(loop):
    op, (x, labels, w) = assert_vectorised(loop, draw), draw()
    assert "group-by" in notes(op, x, labels, w)
    checks.assert_like_loop(loop, x, labels.clamp(2, 4), w, op=op)


def repeating(x, labels, w):
    return [x[:, 0][labels == labels[0, i // 4, i % 4]].sum() for i in range(12)][-1]


def halved(x, labels, w):
    return torch.stack([x[:, 0][labels == c // 2].sum() for c in range(12)])


def wrapping(x, labels, w):
    return torch.stack([x[:, 0][labels.byte() == 128 * c].sum() for c in range(12)])


@pytest.mark.parametrize("loop", [repeating, halved, wrapping])
def test_labels_that_may_repeat_make_no_groups(loop):
    assert not reading_of(loop, *draw()).program.groups
