"""The comparison of a new program with the plain function."""

import itertools
import threading
import types
import warnings

import jax
import jax.numpy as jnp
import pytest
import torch

import checks
import loopgrad as lg
from checks import assert_like_loop, randn, strict
from loopgrad.compiler.choice import trial
from loopgrad.compiler.lowering.rules import RULES

pytestmark = pytest.mark.usefixtures("vectorised_only", "unlifted")


@pytest.fixture
def break_rule(monkeypatch):
    return lambda name, fn: monkeypatch.setitem(RULES, name, RULES[name]._replace(fn=fn))


def wave(x):
    out = torch.zeros_like(x)
    for i in range(len(x)):
        out[i] = (x[i] * i).sin()
    return out


def into_argument(x, out):
    for i in range(len(x)):
        out[i] = x[i].detach().sin()
    return x * 2


def into_attribute(x, holder):
    holder.total = x.detach().sum().sin().item()
    return x * 2


FAULTS = {
    "a result": lambda x: jnp.sin(x) * 1.01,
    "the gradient of `x`": lambda x: jax.lax.stop_gradient(jnp.sin(x) - x) + x,
}


@pytest.mark.parametrize("part", FAULTS)
def test_a_wrong_program_is_dropped(part, break_rule):
    break_rule("sin", FAULTS[part])
    op = lg.compile(wave)
    with pytest.warns(lg.CompileWarning, match=f"(?s)disagree on {part}.*bug in loopgrad") as seen:
        for _ in range(3):
            assert_like_loop(wave, randn(40), op=op)
    assert len(seen) == 1
    with pytest.raises(lg.CompileError, match="disagree"):
        strict(wave)(randn(40))


def test_one_wrong_entry_beside_a_huge_one_is_seen(break_rule):
    break_rule("abs", lambda x: jnp.where(x == -3, 3.1, jnp.abs(x)))
    with pytest.raises(lg.CompileError, match="disagree"):
        strict(lambda x: x.abs())(torch.tensor([1e10, -3, *[1] * 5000]))


def test_wrong_writes_are_seen(break_rule):
    break_rule("sin", jnp.cos)
    with pytest.raises(lg.CompileError, match="disagree on `out`"):
        strict(into_argument)(randn(8), torch.zeros(8, device=checks.DEVICE))
    with pytest.raises(lg.CompileError, match="disagree"):
        strict(into_attribute)(torch.ones(3), types.SimpleNamespace())


def test_it_also_checks_under_torch_func_and_through_numpy(break_rule):
    break_rule("sin", jnp.cos)
    with pytest.raises(lg.CompileError, match="disagree"):
        torch.vmap(torch.func.grad(lambda x: strict(wave)(x).sum()))(randn(3, 8))
    with pytest.raises(lg.CompileError, match="disagree"):
        lg.compile(wave, through_numpy=True)(randn(8))


def chaotic(x):
    for _ in range(300):
        x = 2.9 * (x * 1.3).sin() * (1 - x / 9)
    return x


def chaotic_from_constants(x):
    y = torch.full_like(x, 0.3)
    for _ in range(300):
        y = 3.9 * y.sin() * (1 - y.tanh())
        y = (7 * y).cos()
    return x * y


def long_sum(x):
    total = x.new_zeros(())
    for i in range(3000):
        total += x[i % len(x)].abs() + 1
    return total


def cancels(x):
    return torch.stack([(x * i - (x * i).mean()).sum() for i in range(20)])


def spikes(x):
    level, out = torch.zeros_like(x), []
    for _ in range(200):
        level = level + x.exp().log().abs() / 4
        out.append((level >= x.abs()).float())
        level = level * (1 - out[-1])
    return torch.stack(out)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "dtype"),
    [
        *itertools.product(
            [chaotic, chaotic_from_constants, long_sum, cancels],
            [torch.bfloat16, torch.float32, torch.float64],
        ),
        (spikes, torch.float32),
    ],
)
def test_rounding_is_no_mismatch(fn, dtype):
    x = randn(64, dtype=dtype)
    assert strict(fn)(x).shape == fn(x).shape


def test_it_changes_nothing():
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.calls, self.log = torch.nn.Parameter(torch.ones(8)), 0, []
            self.register_buffer("total", torch.zeros(8))

        def forward(self, x, out):
            self.calls += 1
            self.log.append(self.calls)
            self.total += x.detach()
            torch.autograd.Variable(out)[0] += 1
            return wave(x * self.weight)

    layer, fired = strict(Counter()), []
    x, out = torch.ones(8, requires_grad=True) * 2, torch.zeros(2)
    for tensor in (x, layer.weight):
        tensor.register_hook(fired.append)
    stream = torch.get_rng_state()
    layer(x, out)
    assert (layer.calls, layer.log, layer.total[0], out[0]) == (1, [1], 2, 1)
    assert (fired, layer.weight.grad) == ([], None)
    assert torch.equal(stream, torch.get_rng_state())


def test_it_is_not_seen_by_saved_tensor_hooks():
    packed = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: packed.append(x) or x, lambda x: x):
        strict(wave)(randn(40))
    assert len(packed) == 1


def test_a_plain_run_that_is_too_long_is_stopped_and_undone(monkeypatch):
    def fill(x, log):
        log.append(1)
        return wave(x)

    monkeypatch.setattr(trial, "SECONDS", 0.01)
    x, log = randn(2000), []
    torch.testing.assert_close(strict(fill)(x, log), wave(x), rtol=0, atol=1e-2)
    assert log == [1]


def test_memory_that_was_never_written_is_no_mismatch():
    def partly(x):
        out = torch.FloatTensor(len(x) + 500)
        for i in range(len(x)):
            out[i] = 2 * x[i]
        return out

    torch.full((508,), 7.0)
    assert strict(partly)(torch.ones(8)).tolist() == [2] * 8 + [0] * 500


def hop(x, settings, shared):
    h, k = x[0], 1
    for _ in range(300):
        k = k * 5 % 251
        h = 0.5 * h + x[k % 4] * settings.gain
    settings.last, shared["ours"] = k, k
    return h


@pytest.mark.parametrize("wrap", [strict, lg.compile])
def test_another_threads_writes_and_draws_are_left_alone(wrap):
    settings, shared, stop = types.SimpleNamespace(gain=2, served=0), {}, threading.Event()
    counted = []

    def serve():
        while not stop.wait(0.001):
            settings.served += 1
            counted.append(torch.rand(()))

    op, thread = wrap(hop), threading.Thread(target=serve)
    thread.start()
    try:
        with warnings.catch_warnings(action="error"):
            op(torch.ones(4), settings, shared)
    finally:
        stop.set()
        thread.join()
    assert settings.served == len(counted) > 0
    assert shared == {"ours": settings.last}
    settings = types.SimpleNamespace(gain=2, served=-1)
    op(torch.ones(4), settings, {})
    assert vars(settings) == {"gain": 2, "served": -1, "last": shared["ours"]}


def test_a_float32_constant_in_torchs_float64_kernel_is_no_mismatch():
    def gates(x):
        return torch.stack([torch.nn.functional.hardsigmoid(row) for row in x])

    checks.assert_like_loop(gates, *checks.doubles((4, 3)), tol=1e-6)
