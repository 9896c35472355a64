"""What the guards find, and what they make of a change."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import loopgrad as lg
from loopgrad.compiler.guards import effects
from passes import state_of

pytestmark = pytest.mark.usefixtures("no_xla")


def test_tensors_are_found_wherever_the_code_names_them():
    bias = torch.zeros(2)
    layer = SimpleNamespace(weight=torch.ones(2), unnamed=torch.ones(3), scales=[torch.ones(())])

    def fn(x, layer):
        return x * layer.weight * layer.scales[0] + bias

    paths = state_of(fn, torch.ones(2), layer).paths
    assert paths == ["x", "layer.scales[0]", "layer.weight", "bias"]


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        (torch.zeros(2), torch.ones(2), True),
        (torch.zeros(2), torch.zeros(3), False),
        (torch.zeros(2), torch.zeros(2, requires_grad=True), False),
        (torch.zeros(2, 2), torch.zeros(2, 2).T, False),
        (np.zeros(2), np.zeros(2), True),
        (np.zeros(2), np.ones(2), False),
        ({"a": [1]}, {"a": [1]}, True),
        (1, 1.0, False),
        (0.0, -0.0, False),
    ],
)
def test_the_key_has_all_but_the_values_of_tensors(first, second, is_same):
    def fn(x):
        return x

    assert (state_of(fn, first).key == state_of(fn, second).key) == is_same


def test_what_cannot_be_compared_is_refused_by_its_path():
    with pytest.raises(lg.CompileError, match=r"`options\['rows'\]` is an iterator"):
        state_of(lambda options: options, {"rows": iter([1])})


def test_changes_are_undone_and_can_be_repeated():
    def fn(history, counts):
        history.append(2)
        counts.calls += 1

    history, counts = [1], SimpleNamespace(calls=0)
    objects = state_of(fn, history, counts).objects
    before = effects.snapshot(objects)
    fn(history, counts)
    changes = effects.undo(objects, before, lambda position, key: True)
    assert changes == [(0, [1, 2]), (1, {"calls": 1})]
    assert (history, counts.calls) == ([1], 0)
    for position, contents in changes:
        effects.apply(objects[position], contents)
    assert (history, counts.calls) == ([1, 2], 1)
