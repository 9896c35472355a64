"""What each pass makes of a small loop. `EXPECTTEST_ACCEPT=1 pytest` writes new outputs in here."""

import pytest
import torch
from expecttest import assert_expected_inline

from loopgrad.compiler.vectorised.ir.printer import body_text, program_text
from loopgrad.compiler.vectorised.passes import (
    contests,
    correlations,
    halos,
    order,
    stacks,
    sums,
    taps,
)
from passes import reading_of, text_after

pytestmark = pytest.mark.usefixtures("no_xla")


def ones(*shape):
    return torch.ones(shape, requires_grad=True)


def folded(x):
    out = torch.zeros(2)
    for i in range(8):
        out[i % 2] += x[7 - i]
    return out


def scheduled(fn, *args):
    program = reading_of(fn, *args).program
    return body_text(order.scheduled(program.statements), program.outputs, [])


def test_reading_gives_each_loop_an_axis():
    assert_expected_inline(program_text(reading_of(folded, ones(8)).as_read), """""")


def test_a_read_an_addition_and_a_write_become_a_sum():
    assert_expected_inline(text_after(sums.with_sums, folded, ones(8)), """""")


def test_a_contest_for_a_cell_becomes_a_minimum_and_a_winner():
    def nearest(z):
        depth = torch.full((2,), 9.0)
        for i in range(8):
            if z[i] < depth[i % 2]:
                depth[i % 2] = z[i]
        return depth

    assert_expected_inline(text_after(contests.with_contests, nearest, ones(8)), """""")


def test_dot_products_at_each_shift_become_a_correlation():
    def costs(a, b):
        out = torch.zeros(5, 16)
        for d in range(1, 5):
            out[d, d:] = (a[:, d:] * b[:, :-d]).sum(0)
        return out

    text = text_after(correlations.with_correlations, costs, ones(3, 16), ones(3, 16))
    assert_expected_inline(text, """""")


def test_a_sum_over_a_window_becomes_shifted_slices():
    def pairs(x):
        out = torch.zeros(8)
        for i in range(8):
            out[i] = x[i : i + 2].sum()
        return out

    assert_expected_inline(text_after(taps.with_taps, pairs, ones(9)), """""")


def test_reads_over_the_border_share_one_padded_copy():
    def blur(x):
        out = torch.zeros(8)
        for i in range(8):
            if 1 < i < 7:
                out[i] = x[i - 2] * x[i - 1] * x[i + 1]
        return out

    assert_expected_inline(text_after(halos.with_halos, blur, ones(8)), """""")


def test_a_stack_of_reads_becomes_one_read():
    def corners(x):
        out = torch.zeros(8, 3)
        for i in range(8):
            out[i] = torch.stack([x[i], x[i + 1], x[i + 5]])
        return out

    assert_expected_inline(text_after(stacks.with_stacked_reads, corners, ones(13)), """""")


def test_only_the_lines_in_a_cycle_get_a_scan():
    def decay(x):
        h, out = x[0] * 0, torch.zeros(8)
        for t in range(8):
            h = h.sin() * x[t].exp()
            out[t] = h.cos()
        return out

    assert_expected_inline(scheduled(decay, ones(8)), """""")


def test_of_several_writes_to_a_cell_the_last_wins():
    def overwritten(x):
        out = torch.zeros(3)
        for i in range(8):
            out[i % 3] = x[i]
        return out

    assert_expected_inline(scheduled(overwritten, ones(8)), """""")
