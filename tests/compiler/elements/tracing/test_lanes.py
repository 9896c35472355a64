"""Lanes and frames, with no function being traced."""

import numpy as np
import pytest

from loopgrad.compiler.elements.tracing import lanes
from loopgrad.compiler.elements.tracing.frames import Diverged, Nest
from loopgrad.compiler.errors import start_of

pytestmark = pytest.mark.usefixtures("no_xla")


def index_of_a_loop(nest, counts):
    loop = nest.enter(start_of(index_of_a_loop), np.array(counts))
    nest.start_pass(np.arange(len(loop.parents)))
    return lanes.of(loop.iterations, nest.top, int)


def test_an_inner_loop_multiplies_the_lanes():
    nest = Nest()
    i = index_of_a_loop(nest, [3])
    j = index_of_a_loop(nest, (i + 1).now())
    assert (10 * i + j).now().tolist() == [0, 10, 11, 20, 21, 22]


def test_a_value_that_all_lanes_share_is_a_plain_number():
    assert type(index_of_a_loop(Nest(), [4]) // 4) is int


def test_a_question_splits_the_lanes_and_the_others_wait():
    nest = Nest()
    i = index_of_a_loop(nest, [6])
    assert i % 3 == 0
    assert i.now().tolist() == [0, 3]
    assert [waiting.tolist() for waiting in nest.loops[0].waiting] == [[1, 2, 4, 5]]


def test_lanes_that_all_part_give_up():
    with pytest.raises(Diverged) as diverged:
        str(index_of_a_loop(Nest(), [6]))
    assert diverged.value.reason == "nearly each of its iterations takes a path of its own"
