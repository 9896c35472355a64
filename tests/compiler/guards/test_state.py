"""What a compiled function reads and changes outside itself."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import checks
import loopgrad as lg
from checks import assert_like_loop, randn, strict

pytestmark = pytest.mark.usefixtures("unlifted", "vectorised_only")

SHIFT = 1


def shifted(x, order):
    out = torch.zeros_like(x)
    for i in range(len(x)):
        out[i] = x[order[i] - SHIFT]
    return out


class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.power, self.calls = torch.nn.Parameter(torch.ones(6)), 1, []
        self.register_buffer("total", torch.zeros(()))

    @strict
    def forward(self, x):
        self.total += x.detach().sum()
        self.last = torch.stack([x[i] ** self.power * self.weight[i] for i in range(len(x))])
        return self.last * (1 if self.training else 2)


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, lambda x: dict(enumerate(x))])
def test_a_changed_global_or_table_gives_the_new_result(kind, monkeypatch):
    op, x, order = strict(shifted), randn(4), kind([3, 1, 2, 0])
    for shift in (1, 2):
        monkeypatch.setitem(globals(), "SHIFT", shift)
        assert_like_loop(shifted, x, order, op=op)
        order[0] -= 1
        assert_like_loop(shifted, x, order, op=op)
    order[1] = 9
    with pytest.raises(IndexError):
        op(x, order)


def test_one_entry_of_a_large_table_changed_in_place():
    def lookup(x):
        return torch.stack([x[table[i, 0][0, 1]] for i in range(100)])

    table = {(i, 0): np.array([[0, i % 5]]) for i in range(100)}
    op, x = strict(lookup), randn(5)
    op(x)
    table[77, 0][0, 1] = 4
    assert op(x)[77] == x[4]


def test_an_index_tensor_changed_behind_torchs_version_counter():
    op, x, order = strict(shifted), randn(4), torch.tensor([3, 1, 2, 0])
    op(x, order)
    order.numpy()[0] = 2
    assert_like_loop(shifted, x, order, op=op)


def test_closures_helpers_and_settings_are_followed():
    def helper(value):
        return value * weight * settings.gain

    def fn(x, *_):
        return torch.stack([helper(value) for value in x])

    op, x, settings = strict(fn), randn(6), SimpleNamespace(gain=1)
    for settings.gain in (2, 2, 0.5):
        weight = randn()
        assert_like_loop(fn, x, weight, op=op)

    def helper(value):  # noqa: F811
        return -value * weight

    assert_like_loop(fn, x, weight, op=op)


def test_a_layer_sees_and_makes_changes_on_each_call():
    layer, x = Scale().to(checks.DEVICE), randn(6)
    for count, power in enumerate((1, 1, 2), 1):
        layer.power = power
        layer.weight.data.mul_(2)
        torch.testing.assert_close(layer(x), x**power * layer.weight)
        torch.testing.assert_close(layer.total, count * x.detach().sum())
    torch.testing.assert_close(layer.eval()(x), 2 * layer.last)
    layer.last.sum().backward()
    torch.testing.assert_close(layer.weight.grad, x**2)


def test_changes_to_containers_are_repeated():
    @strict
    def record(x, log):
        log["sums"].append(x.sum())
        log["count"] += 1

    for _ in range(2):
        x, log = randn(3), {"sums": [], "count": 4}
        record(x, log)
        assert log["count"] == 5
        torch.testing.assert_close(log["sums"], [x.sum()])


def test_repeated_compiling_warns_once_and_names_the_cause():
    op, x = strict(lambda x, rate: x * len(rate)), randn(2)
    with pytest.warns(UserWarning, match="compiled 8 times.*`rate`") as caught:
        for rate in range(12):
            torch.testing.assert_close(op(x, "-" * rate), x * rate)
    assert len(caught) == 1


def test_a_notebook_cell_that_is_run_again():
    cell = "def scale(x):\n    return torch.stack([{} * value for value in x])"
    namespace, x = {"torch": torch}, randn(5)
    op = strict(checks.run_source("def outer(x):\n    return scale(x)", namespace)["outer"])
    for factor in (2, 3):
        checks.run_source(cell.format(factor), namespace)
        torch.testing.assert_close(op(x), factor * x)


def test_pickles_and_copies():
    x, layer = randn(6), Scale().to(checks.DEVICE)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        torch.testing.assert_close(twin(x), x)
    assert layer.total == 0
    op = pickle.loads(pickle.dumps(strict(shifted)))
    assert_like_loop(shifted, x, [0, 5, 2, 2, 1, 3], op=op)


def test_threads_share_one_function():
    op, x = strict(shifted), randn(8)
    orders = [torch.randperm(8) for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda order: op(x, order), orders))
    torch.testing.assert_close(results, [x[order - 1] for order in orders])


def test_tensors_are_freed_without_the_collector():
    op = strict(shifted)
    op(randn(8), torch.randperm(8))
    gc.disable()
    try:
        x = randn(8)
        alive = [weakref.ref(x), weakref.ref(op(x, torch.randperm(8)))]
        del x
        assert [ref() for ref in alive] == [None, None]
    finally:
        gc.enable()


def through(layer, x):
    h = x[0]
    for t in range(len(x)):
        h = torch.tanh(layer(h) + x[t])
    return h


@pytest.mark.parametrize("wrap", [lambda x: x, torch.nn.utils.parametrizations.weight_norm])
def test_a_layer_is_freed_with_its_compiled_function(wrap):
    op = lg.compile(through, strict=True)
    layer = wrap(torch.nn.Linear(4, 4, device=checks.DEVICE))
    op(layer, randn(6, 4)).sum().backward()
    alive = weakref.ref(layer)
    del op, layer
    for _ in range(2):  # The first pass runs the finalizers that drop the programs.
        gc.collect()
    assert alive() is None
