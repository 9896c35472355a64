"""Masks, tensors of indices, and torch's functions that take a place from data."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import checks
from checks import assert_like_loop, strict
from vectorising import assert_vectorised, double, integers, is_compiled, notes

slow = pytest.mark.slow


def distinct(rows, count, size):
    """Some of them count from the end."""
    chosen = torch.rand(rows, size, device=checks.DEVICE).argsort()[:, :count]
    return chosen - size * integers(0, 2, rows, count)


def centroids(x, labels):
    out = x.new_zeros(5, x.shape[1])
    for k in range(5):
        members = x[labels == k]
        if len(members) > 0:
            out[k] = members.mean(0) + (members - members.sum(0)).norm(dim=1).max()
    return out


def superpixels(features, segments):
    out = torch.zeros_like(features)
    for b in range(len(features)):
        for label in torch.unique(segments[b]):
            if label.item() == 2:
                continue
            inside = segments[b] == label
            out[b][:, inside] = features[b][:, inside].mean(dim=1).unsqueeze(1)
    return out


def logs_of_positives(x):
    out = torch.ones_like(x)
    for i in range(len(x)):
        out[i][x[i] > 0] = x[i][x[i] > 0].log()
    return out


def experts(tokens, choices, weights):
    out = torch.zeros_like(tokens)
    for e in range(len(weights)):
        rows, ranks = torch.where(choices == e)
        out.index_add_(0, rows, F.linear(tokens[rows], weights[e]) * (1 + ranks[:, None]))
    return out


def neighbours(x, adjacency):
    out = torch.zeros_like(x)
    for i in range(len(x)):
        near = adjacency[i].nonzero().view(-1)
        for j in near:
            out[i] += (x[j] * x[i]).sin() / near.numel()
    return out


def lit_pixels(images):
    out = []
    for image in images:
        cells = torch.nonzero(image > 0.3)
        out.append((image[cells[:, 0], cells[:, 1]] * cells.sum(1)).sum())
    return torch.stack(out)


def assembly(blocks, nodes):
    matrix, counts = blocks.new_zeros(7, 7), blocks.new_ones(7)
    for block, own in zip(blocks, nodes, strict=True):
        matrix[own[:, None], own] += block
        counts[own] += 1
    return matrix / counts


def overwrites(values, slots):
    out = values.new_ones(2, 7)
    for i in range(len(values)):
        out[:, slots[i]] = values[i]
    return out


def apart(values, rows, columns):
    out = values.new_zeros(7, 2, 7)
    for i in range(len(values)):
        out[rows[i], :, columns[i]] -= values[i].T
    return out


def relays(x, slots):
    state = x.clone()
    for own in slots:
        state[own] = state[own].tanh() + state[own[0]]
    return state


def shifted(x, shifts):
    out = torch.zeros_like(x)
    for i in range(len(x)):
        out[i] = torch.roll(x[i], (int(shifts[i]), i), (1, 0))
    return out


def windows(x, starts):
    out = x.new_zeros(len(x), 2, 3)
    for i, c in np.ndindex(len(x), 2):
        out[i, c] = x.select(0, i).narrow(1, starts[i].item(), 3)[c]
    return out


CASES = [
    (centroids, lambda: (double(12, 3), integers(0, 5, 12))),
    (superpixels, lambda: (double(2, 3, 4, 5), integers(-1, 5, 2, 4, 5))),
    (logs_of_positives, lambda: (double(5, 80),)),
    (assembly, lambda: (double(6, 3, 3), distinct(6, 3, 7))),
    (overwrites, lambda: (double(6, 2, 3), distinct(6, 3, 7))),
    (windows, lambda: (double(5, 2, 6), integers(0, 4, 5))),
]
LONGER = [
    (experts, lambda: (double(9, 3), integers(0, 5, 9, 2), double(5, 3, 3))),
    (
        neighbours,
        lambda: (double(6, 2), integers(0, 2, 6, 6) | torch.eye(6).to(checks.DEVICE).long()),
    ),
    (lit_pixels, lambda: (double(5, 3, 4),)),
    (apart, lambda: (double(6, 2, 3), distinct(6, 3, 7), integers(0, 7, 6, 3))),
    (relays, lambda: (double(7, 2), distinct(70, 3, 7))),
    (shifted, lambda: (double(5, 3, 4), integers(-9, 9, 5))),
]


@pytest.mark.parametrize(
    ("loop", "draw"),
    [pytest.param(*x, id=x[0].__name__, marks=[slow] * (x in LONGER)) for x in CASES + LONGER],
)
def test_it_stays_in_the_program(loop, draw):
    assert_vectorised(loop, draw)


def test_additions_at_indices_wait_for_no_other_iteration():
    args = double(6, 3, 3), distinct(6, 3, 7)
    assert "scan" not in notes(assert_vectorised(assembly, lambda: args, calls=1), *args)


def test_an_index_that_repeats_adds_once_as_in_torch():
    op = assert_vectorised(assembly, lambda: (double(6, 3, 3), distinct(6, 3, 7)), calls=1)
    nodes = distinct(6, 3, 7)
    nodes[2] = torch.tensor([6, 1, -1])
    blocks = double(6, 1, 1).expand(6, 3, 3).contiguous()
    with torch.no_grad():
        torch.testing.assert_close(op(blocks, nodes), assembly(blocks, nodes))


def test_an_index_out_of_range_is_named():
    op = assert_vectorised(overwrites, lambda: (double(6, 2, 3), distinct(6, 3, 7)), calls=1)
    slots = torch.arange(3, device=checks.DEVICE).repeat(6, 1)
    slots[4, 1] = 11
    with pytest.raises(IndexError, match="index 11 is out of bounds for dimension 1 with size 7"):
        op(double(6, 2, 3), slots)


def test_narrow_still_raises_where_a_slice_would_be_cut_short():
    op = assert_vectorised(windows, lambda: (double(5, 2, 6), integers(0, 4, 5)), calls=1)
    with pytest.raises(RuntimeError, match="exceeds"):
        op(double(5, 2, 6), integers(4, 5, 5))


@slow
def test_a_selection_may_outgrow_its_room_or_be_empty():
    op, x = strict(centroids), double(60, 3)
    for labels in (torch.arange(60).to(checks.DEVICE) % 5, integers(3, 4, 60), integers(7, 9, 60)):
        assert_like_loop(centroids, x, labels, op=op)
        assert is_compiled(op)
