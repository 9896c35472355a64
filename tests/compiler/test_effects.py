"""A call changes objects once, and reads the state of the moment, beside other threads."""

import collections
import copy
import dataclasses
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close

import checks
import loopgrad as lg
from checks import randn, strict

pytestmark = [
    pytest.mark.usefixtures("idle_thread"),
    pytest.mark.filterwarnings("ignore:.*has been compiled"),
]


def smooth(xs):
    h = xs[0]
    for x in xs:
        h = torch.tanh(0.5 * h + x)
    return h


def registered(layer):
    layer.register_buffer("calls", layer.calls + 1)


def with_buffer():
    layer = nn.Module()
    layer.register_buffer("calls", torch.zeros(()))
    return layer


# How to make an object, to change it, and to count its changes.
CHANGES = {
    "deque": (collections.deque, lambda x: x.append(1), len),
    "Counter": (collections.Counter, lambda x: x.update("a"), lambda x: x["a"]),
    "defaultdict": (lambda: collections.defaultdict(int), lambda x: x[len(x)], len),
    "OrderedDict": (collections.OrderedDict, lambda x: x.setdefault(len(x)), len),
    "UserList": (collections.UserList, lambda x: x.append(1), len),
    "array": (lambda: np.zeros(1), lambda x: np.add(x, 1, out=x), lambda x: x[0]),
    "buffer": (with_buffer, registered, lambda x: x.calls),
    "tensor": (
        lambda: torch.zeros(()),
        lambda x: setattr(x, "n", getattr(x, "n", 0) + 1),
        lambda x: x.n,
    ),
    "namespace": (
        lambda: types.SimpleNamespace(n=0),
        lambda x: vars(x).update(n=x.n + 1),
        lambda x: x.n,
    ),
}


@pytest.mark.parametrize(("make", "change", "count"), CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("fixture", ["idle_thread", "unlifted", "replays"])
def test_an_object_changes_once_for_each_call(make, change, count, fixture, request):
    request.getfixturevalue(fixture)
    op, holder = strict(lambda xs, holder: (change(holder), smooth(xs))[1]), make()
    for calls in (1, 2, 3):
        op(randn(8, 3), holder)
        assert count(holder) == calls


def test_no_threads_append_is_lost():
    seen, xs = [], randn(8, 3).detach()
    op = strict(lambda xs: seen.append(smooth(xs)))
    with ThreadPoolExecutor(4) as pool:
        [*pool.map(op, [xs] * 8)]
    assert len(seen) == 8


def test_writes_before_an_exception_are_made(way):
    def fill(out, x, places):
        for i in range(len(x)):
            out[places[i]] = x[i]

    op, x, places = strict(fill), randn(8).detach(), torch.arange(8, device=checks.DEVICE)
    op(torch.zeros_like(x), x, places)
    places[5] = 99
    with pytest.raises(IndexError):
        op(out := torch.zeros_like(x), x, places)
    assert_close(out, torch.cat([x[:5], 0 * x[5:]]))


def test_requires_grad_is_true_under_no_grad(way):
    def average(means, weights):
        for mean, weight in zip(means, weights, strict=True):
            if weight.requires_grad:
                mean.copy_(0.5 * mean + 0.5 * weight)

    op, weights = strict(average), [randn(3) for _ in range(8)]
    for is_trained in (True, False):
        means = [torch.zeros_like(x) for x in weights]
        with torch.no_grad():
            op(means, [x.requires_grad_(is_trained or i > 0) for i, x in enumerate(weights)])
        assert_close(means, [0.5 * x * x.requires_grad for x in weights])


def test_a_cached_parametrization_gets_its_gradient():
    def recur(xs, layer):
        h = xs[0]
        for x in xs:
            h = torch.tanh(layer(h) + x)
        return h

    layer, xs = parametrizations.orthogonal(nn.Linear(3, 3, device=checks.DEVICE)), randn(8, 3)

    def gradient(fn):
        with parametrize.cached():
            loss = fn(xs, layer).sum() + layer.weight[0].sum()
        return torch.autograd.grad(loss, [*layer.parameters()])

    op = strict(recur)
    for _ in range(2):
        assert_close(gradient(op), gradient(recur))


@dataclasses.dataclass
class Batch:
    xs: torch.Tensor
    label: int


@pytest.mark.parametrize("clone", [copy.copy, dataclasses.replace])
def test_a_copy_has_the_attributes_that_the_function_never_names(clone):
    @strict
    def encode(batch):
        out = clone(batch)
        out.xs = smooth(batch.xs)
        return out

    assert [encode(Batch(randn(8, 3), label)).label for label in range(3)] == [0, 1, 2]


@pytest.mark.parametrize("key", [id, hash])
def test_objects_that_look_alike_have_their_own_identities(key):
    owners = [nn.Identity(), nn.Identity()]
    gains = {key(owner): i + 1.0 for i, owner in enumerate(owners)}
    op, xs = strict(lambda xs, owner: gains[key(owner)] * smooth(xs)), randn(8, 3)
    for i, owner in enumerate(owners):
        assert_close(op(xs, owner), (i + 1) * smooth(xs))


@pytest.mark.filterwarnings("ignore::loopgrad.CompileWarning")
def test_inference_mode_is_not_taken_for_no_grad():
    def scaled(xs):
        return smooth(xs) * (2 if torch.is_inference_mode_enabled() else 1)

    op, xs = lg.compile(scaled), randn(8, 3).detach()
    for context in torch.no_grad, torch.inference_mode, torch.no_grad:
        with context():
            assert_close(op(xs), scaled(xs))


def test_a_hook_that_a_call_registers_is_refused_and_leaves_nothing(unlifted):
    def hooked(xs, layer):
        layer.register_forward_hook(lambda *_: None)
        return smooth(xs)

    with pytest.raises(lg.CompileError):
        strict(hooked)(randn(8, 3), layer := nn.Identity())
    assert not layer._forward_hooks


@pytest.mark.usefixtures("replays")
def test_what_another_thread_adds_during_a_recording_is_kept():
    buffer, stop, added = collections.deque([1]), threading.Event(), [1]

    def produce():
        while not stop.wait(0.001):
            buffer.append(1)
            added[0] += 1

    def train(xs):
        out, total, steps = torch.zeros_like(xs), 0, 0
        for t, x in enumerate(xs):
            total += x.sin()
            out[t] = total * buffer[0]
            steps += 2
        return out / steps

    (thread := threading.Thread(target=produce)).start()
    with warnings.catch_warnings(action="ignore"):
        lg.compile(train)(randn(200, 3))
    stop.set()
    thread.join()
    assert len(buffer) == added[0]


def test_a_class_with_annotations_and_a_decorator_of_torchs_are_compiled():
    class Gain:
        value: torch.Tensor

        @torch.no_grad()
        def times(self, x):
            return self.value * x

    gain, x = Gain(), randn(4)
    gain.value = randn(4)
    assert_close(strict(lambda x: gain.times(x))(x), gain.times(x))


def test_the_id_of_a_layer_does_not_tie_a_plan_to_its_tensors(replays):
    gains = {id(layer := nn.Identity()): 3}
    op, inputs = strict(lambda xs, owner: gains[id(owner)] * smooth(xs)), randn(2, 8, 3).unbind()
    for xs in inputs:
        assert_close(op(xs, layer), 3 * smooth(xs))
    assert replays[0] is replays[1]
