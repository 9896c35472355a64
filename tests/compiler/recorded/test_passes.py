"""What each pass makes of a small loop. `EXPECTTEST_ACCEPT=1 pytest` writes new outputs in here."""

import pytest
import torch
from expecttest import assert_expected_inline

from loopgrad.compiler.budget import Budget
from loopgrad.compiler.ir.printer import graph_text
from loopgrad.compiler.recorded.plan import folded
from loopgrad.compiler.recorded.pure.program import purify
from recording import recording_of

pytestmark = pytest.mark.usefixtures("no_xla")


def filled(x, w):
    out, h = torch.empty_like(x), w
    for t in range(len(x)):
        out[t] = h = h * w.exp() + x[t]
    return out


def recording(steps):
    return recording_of(filled, torch.ones(steps, 3), torch.ones(3))


def pure(steps):
    return purify(recording(steps), has_gradients=True).graph


def test_the_log_has_each_view_and_write():
    assert_expected_inline(" ".join(call.op.name for call in recording(2).log.calls), """""")


def test_the_writes_become_one_value():
    assert_expected_inline(graph_text(pure(2)), """""")


def test_what_repeats_becomes_a_loop_and_what_stays_the_same_leaves_it():
    assert_expected_inline(graph_text(folded(pure(6), Budget(), 0)[0]), """""")


def test_as_a_last_resort_all_calls_become_a_loop_of_one_step():
    assert_expected_inline(graph_text(folded(pure(2), Budget(), 0, may_unroll=True)[0]), """""")
