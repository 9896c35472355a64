"""Which way a call takes. Where the clock would decide, it is told what to read."""

import copy
import io
import itertools
import logging
import math
import pickle
import sys
import time
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import checks
import loopgrad as lg
from checks import assert_like_loop, assert_same, randn, scripted, strict
from loopgrad.compiler.choice import forecast, front_ends, serving, terms, trial
from loopgrad.compiler.invocation import Invocation
from loopgrad.interop.runtime import progress


@pytest.fixture(autouse=True)
def _auto(monkeypatch):
    """In the default mode, with no fallback but those that a test expects."""
    monkeypatch.delenv("LOOPGRAD_MODE")
    warnings.filterwarnings("error", category=lg.CompileWarning, append=True)


@pytest.fixture
def clock(monkeypatch):
    """The seconds that a step is found to take, each way."""
    times = types.SimpleNamespace(plain=100.0, compiled=0.001)
    monkeypatch.setattr(trial.Trial, "plain_seconds", lambda *_, **__: times.plain)
    monkeypatch.setattr(trial.Trial, "compiled_seconds", lambda *_, **__: times.compiled)
    return times


@pytest.fixture
def plannings(monkeypatch):
    """Grows by one each time that the front ends are asked for a plan."""
    made, make = [], serving.make_plan
    monkeypatch.setattr(serving, "make_plan", lambda *args: made.append(1) or make(*args))
    return made


def is_compiled(y):
    return y.grad_fn.name().startswith("loopgrad::")


def decay(x):
    total = x[0]
    for t in range(1, len(x)):
        total = 0.5 * total + x[t].sin()
    return total


def chatty(x, verbose=True):
    total = x[0]
    for t in range(1, len(x)):
        if verbose and t == 1:
            print("step")
        total = 0.5 * total + x[t].sin()
    return total


def lookup(x, order):
    return torch.stack([x[i] * 2 for i in order])


def chain(x):
    y = x.clone()
    for i in range(1, len(y)):
        y[i] = y[i - 1] * y[i]
    return y


class Tiles(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.kept = torch.zeros(size, device=checks.DEVICE)

    def forward(self, x):
        for i in range(2):
            self.kept[i] = x[i] * x[1 - i]
        return self.kept


def test_a_refusal_warns_once_with_its_line_and_is_remembered(capsys, plannings):
    op = lg.compile(chatty)
    with pytest.warns(lg.CompileWarning, match=r'(?s)`chatty` runs as.*print\("step"\)') as seen:
        results = [op(torch.ones(4)) for _ in range(50)]
    assert (len(seen), seen[0].filename, len(plannings)) == (1, __file__, 1)
    assert capsys.readouterr().out == "step\n" * 50
    assert results == [decay(torch.ones(4))] * 50
    with lg.mode("compiled"):
        assert is_compiled(op(randn(4), False))


def test_a_fault_in_the_compiler_is_a_refusal(monkeypatch, faults, vectorised_only):
    monkeypatch.setattr(front_ends, "plan_of_reading", None)
    with pytest.warns(lg.CompileWarning, match="(?s)TypeError.*bug in loopgrad"):
        for op in [lg.compile(decay)] * 2:
            assert_like_loop(decay, randn(4), op=op)
    with pytest.raises(lg.CompileError, match="TypeError"):
        strict(decay)(randn(4))
    assert [type(error) for error in faults] == [TypeError] * 2
    faults.clear()


@pytest.mark.filterwarnings("ignore::loopgrad.CompileWarning")
@pytest.mark.parametrize("fn", [torch.sin, np.sign, max, torch.fft.fft, scripted])
def test_any_callable(fn):
    x, fn = torch.arange(4.0), scripted(chain) if fn is scripted else fn
    torch.testing.assert_close(lg.compile(fn)(x), fn(x))


def test_an_error_comes_from_the_function_after_its_earlier_writes(clock):
    @lg.compile
    def roots(x, out):
        for i in range(len(x)):
            out[i] = math.sqrt(x[i])

    out = torch.zeros(4)
    roots(torch.ones(4), out)
    with pytest.raises(ValueError, match=r"math domain|nonnegative") as raised:
        roots(torch.tensor([4.0, 9, -1, 16]), out)
    assert (out.tolist(), raised.traceback[-1].name) == ([2, 3, 1, 1], "roots")
    with pytest.raises(IndexError):
        roots(torch.ones(5), out)


@pytest.mark.parametrize("is_faster", [True, False])
def test_the_faster_way_is_taken(clock, is_faster, plannings):
    clock.compiled = clock.plain * (0.5 if is_faster else 0.99)
    op, x = lg.compile(decay), randn(20)
    assert [is_compiled(op(x)) for _ in range(3)] == [False, is_faster, is_faster]
    before = len(plannings)
    with lg.mode("compiled"):
        assert is_compiled(op(x)) and len(plannings) == before
    assert ("plain Python, because a step takes" in lg.explain(op, x).text) != is_faster
    assert is_compiled(strict(decay)(x))


def test_by_the_real_clock_each_way_gives_the_same():
    for size in (2, 300):
        op = lg.compile(decay)
        for _ in range(3):
            assert_like_loop(decay, randn(size), op=op)


def test_a_number_that_keeps_changing_stops_being_compiled(clock, plannings):
    settings = types.SimpleNamespace(step=0)

    def scaled(x):
        return torch.stack([row * settings.step for row in x])

    op = lg.compile(scaled)
    for settings.step in range(30):
        torch.testing.assert_close(op(x := randn(8)), x * settings.step)
    assert len(plannings) == 2


def test_a_second_shape_is_compiled_once_it_comes_again(clock):
    op = lg.compile(decay)
    assert [is_compiled(op(randn(n))) for n in (20, 20, 21, 20)] == [False, True, False, True]
    assert any(is_compiled(op(randn(21))) for _ in range(100))


def test_a_third_shape_gets_a_program_for_all_and_none_is_compiled_before(clock, served, plannings):
    op = lg.compile(decay)
    for length in (20, 25, 22, 30, 21, 24):
        assert_like_loop(decay, randn(length), op=op)
    assert (len(served), len({*served}), len(plannings)) == (4, 1, 2)


def test_a_size_that_stays_gets_a_program_of_its_own(clock, served):
    op = lg.compile(decay)
    for length in (20, 25, 22, *[23] * 250):
        op(randn(length))
    assert served[0].covers and not served[-1].covers


@pytest.mark.parametrize("order", ["eetttt", "tteett", "tetett"])
def test_a_short_validation_neither_compiles_nor_delays_training(order, clock, served):
    clock.plain, clock.compiled = 0.002, 0.0001
    op = lg.compile(decay)
    for kind in order:
        with torch.set_grad_enabled(kind == "t"):
            op(randn(20))
    assert len(served) == 3 and len({*served}) == 1


def test_a_long_run_without_gradients_is_compiled(clock, served):
    clock.plain, clock.compiled = 0.002, 0.0001
    op, x = lg.compile(decay), randn(300)
    op(x)
    with torch.no_grad():
        assert any(op(x) is not None and served for _ in range(100_000))


def test_a_loop_that_is_mostly_matmuls_waits(recorded_only):
    def mix(x, w):
        for _ in range(8):
            x = torch.tanh(x @ w)
        return x

    size = (
        lg.compile(mix)
        .loops.whole()
        .plan(Invocation(mix, (randn(256, 512), randn(512, 512)), {}))[0]
        .size
    )
    assert size.products == 8 * 256 * 512 * 512
    assert forecast.is_doubtful(size, 0.03) and not forecast.is_doubtful(size, 1)


def test_weights_may_be_cast_without_gradients():
    plain, xs = Smoother(), torch.randn(20, 3)
    layer = strict(copy.deepcopy(plain))
    with torch.no_grad(), torch.autocast("cpu"):
        torch.testing.assert_close(layer(xs), plain(xs), rtol=0.05, atol=0.05)


@pytest.mark.filterwarnings("ignore::loopgrad.CompileWarning")
def test_an_error_on_the_way_to_numpy_names_through_numpy():
    def scaled(x):
        return torch.stack([torch.from_numpy(row.numpy() * 2) for row in x])

    with pytest.raises(RuntimeError, match="through_numpy=True"):
        lg.compile(scaled)(torch.ones(5, 3, requires_grad=True))


def test_a_long_compile_for_a_doubtful_gain_waits(clock, monkeypatch, vectorised_only):
    monkeypatch.setattr(forecast, "is_doubtful", lambda *_: True)
    monkeypatch.setattr(forecast, "compile_seconds", lambda plan: 0.01)
    op = lg.compile(decay)
    assert not is_compiled(op(x := torch.randn(20, requires_grad=True))) and not is_compiled(op(x))
    assert "XLA would take" in lg.explain(op, x).text
    assert any(is_compiled(op(x)) for _ in range(100_000))


def test_deterministic_algorithms_choose_by_rule(clock):
    clock.compiled = 1e9
    torch.use_deterministic_algorithms(True)
    try:
        assert [is_compiled(lg.compile(decay)(randn(n))) for n in (4, 900)] == [False, True]
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(("limit", "unit"), [("SECONDS", "seconds"), ("MEMORY", "GB")])
@pytest.mark.usefixtures("vectorised_only")
def test_a_reading_is_stopped_at_its_budget(limit, unit, monkeypatch, plannings):
    monkeypatch.setattr(terms, limit, 1e-9 if limit == "SECONDS" else 100)
    monkeypatch.setattr("loopgrad.compiler.budget._SECONDS_BETWEEN_LOOKS", 0)
    monkeypatch.setattr("loopgrad.compiler.budget._resident", itertools.count(0, 100).__next__)
    op = lg.compile(decay)
    with pytest.warns(lg.CompileWarning, match=f"(?s)compiling it takes more than.*{unit}.*mode"):
        assert_like_loop(decay, randn(40), op=op)
    with lg.mode("compiled"):
        assert is_compiled(op(randn(40)))


@pytest.mark.slow
@pytest.mark.parametrize("memory", [terms.MEMORY, 100])
def test_a_recurrence_that_eager_backward_rejects_stays_compiled(clock, memory, monkeypatch):
    monkeypatch.setattr(terms, "MEMORY", memory)
    clock.compiled, op = 1e9, lg.compile(chain)
    for size in (4, 5, 6, 7, 7):
        assert_same(op, lambda x: x.cumprod(0), randn(size))


@pytest.mark.parametrize(("memory", "size"), [(terms.MEMORY, 2), (terms.MEMORY, 3), (1, 2)])
@pytest.mark.filterwarnings("ignore:(?s).*compiling it takes")
def test_a_kept_buffer_trains_though_plain_is_faster(clock, memory, size, monkeypatch):
    monkeypatch.setattr(terms, "MEMORY", memory)
    clock.compiled, layer = 1e9, lg.compile(Tiles(size))
    for _ in range(6):
        layer(x := randn(2)).sum().backward()
        torch.testing.assert_close(x.grad, 2 * x.detach().flip(0))


def test_a_buffer_that_fills_over_several_calls_keeps_each_ones_gradient(clock):
    @lg.compile
    def store(bank, slot, x):
        for i in range(2):
            bank[slot, i] = x * 2

    clock.compiled, x = 1e9, randn(3)
    for _ in range(2):
        bank = x.new_zeros(3, 2)
        for slot in torch.randperm(3):
            store(bank, slot, x[slot])
        assert torch.autograd.grad(bank.sum(), x)[0].tolist() == [4, 4, 4]


def test_a_device_that_jax_lacks_runs_plain(monkeypatch):
    def lacking(device):
        raise RuntimeError("Install the JAX build")

    monkeypatch.setattr(serving, "jax_device", lacking)
    with pytest.warns(lg.CompileWarning, match="(?s)XLA cannot run it.*Install the JAX build"):
        assert_like_loop(decay, randn(4), op=lg.compile(decay))


def test_a_new_buffer_for_each_call_may_go_plain(clock):
    def fill(x, out):
        for i in range(len(x)):
            out[i] = x[i].sin()
        return out * 2

    clock.compiled, op = 1e9, lg.compile(fill)
    assert not any(is_compiled(op(x := randn(3), torch.zeros_like(x))) for _ in range(3))


def test_through_numpy_never_falls_back(clock, capsys):
    clock.compiled = 1e9
    listed = lg.compile(lambda x: torch.tensor(x.tolist(), device=x.device), through_numpy=True)
    assert is_compiled(listed(randn(2)))
    op = lg.compile(
        lambda x: chatty(torch.from_numpy(x.detach().cpu().numpy())), through_numpy=True
    )
    with pytest.raises(lg.CompileError, match="print"):
        op(randn(2))
    with lg.mode("plain"), pytest.warns(lg.CompileWarning, match="gradient is cut"):
        op(randn(2))
    assert capsys.readouterr().out == "step\n"


def test_jax_arrays_fall_back_only_in_jaxs_own_terms():
    def smear(x):
        for i in range(1, 8):
            x = x.at[i].add(jax.vmap(lambda y: y * y)(x)[i - 1])
        return x.sum()

    x = jnp.linspace(0, 1, 8)
    with pytest.warns(lg.CompileWarning):
        gradient = jax.jit(jax.grad(lg.compile(smear)))(x)
    np.testing.assert_allclose(gradient, jax.grad(smear)(x), rtol=1e-5)
    with pytest.raises(lg.CompileError, match="print"):
        lg.compile(chatty)(x)


@pytest.mark.slow
@pytest.mark.parametrize("is_faster", [True, False])
@pytest.mark.parametrize("mode", ["auto", "compiled", "plain"])
def test_a_checkpoint_finds_the_same_way_in_backward(clock, mode, is_faster):
    clock.compiled, op = clock.plain * (0.5 if is_faster else 2), lg.compile(lookup)
    orders = [torch.randperm(9)[:n] for n in (9, 9, 9, 8, 7, 6)]

    def model(x):
        with lg.mode(mode):
            return sum(checkpoint(op, x, order, use_reentrant=False).sum() for order in orders)

    for _ in range(2):
        assert_same(model, lambda x: sum(lookup(x, order).sum() for order in orders), randn(9))


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_without_gradients(context):
    with context():
        x = torch.randn(300)
        torch.testing.assert_close(lg.compile(decay)(x), decay(x))


def test_modes_nest_and_override_the_environment(monkeypatch, capsys):
    op = strict(chatty)
    monkeypatch.setenv("LOOPGRAD_MODE", "plain")
    op(randn(2))
    with lg.mode("auto"):
        with lg.mode("plain"):
            op(randn(2))
        with pytest.raises(lg.CompileError):
            op(randn(2))
    assert capsys.readouterr().out == "step\n" * 2


def test_bad_settings_are_named(monkeypatch):
    with pytest.raises(ValueError, match=r"`name` is 'eager'\. Choose from 'auto'"):
        lg.mode("eager")
    with pytest.raises(TypeError, match="`strict` is 'no'"):
        lg.compile(decay, strict="no")
    monkeypatch.setenv("LOOPGRAD_MODE", "fast")
    with pytest.raises(ValueError, match="LOOPGRAD_MODE is 'fast'"):
        lg.compile(decay)(randn(2))


@pytest.mark.slow
@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_compile_says_what_it_is_doing(is_terminal, monkeypatch, caplog):
    screen, read = io.StringIO(), front_ends.read
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.2)
    monkeypatch.setattr(front_ends, "read", lambda *args: time.sleep(1) or read(*args))
    with caplog.at_level(logging.INFO, "loopgrad"):
        strict(decay)(randn(4))
    assert "compiling a loop in `decay`: reading" in caplog.text
    assert ("compiling a loop in `decay`: reading" in screen.getvalue()) == is_terminal


class Smoother(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.gain = nn.Linear(3, 3), 1

    def forward(self, xs):
        h = xs[0]
        for x in xs:
            h = torch.tanh(self.mix(h) + x * self.gain)
        return h


def test_a_layer_is_compiled_in_place_and_keeps_its_keys_copies_and_pickles():
    plain, xs = Smoother(), torch.randn(20, 3)
    layer = copy.deepcopy(plain)
    assert strict(lg.compile(layer)) is layer
    assert (layer.state_dict().keys(), repr(layer)) == (plain.state_dict().keys(), repr(plain))
    plain.gain = 2
    for twin in (copy.copy(layer), copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        twin.gain = 2
        assert isinstance(twin, Smoother)
        assert twin.forward.strict
        assert is_compiled(twin(xs))
        torch.testing.assert_close(twin(xs), plain(xs))
    assert layer.gain == 1
    assert not is_compiled(plain(xs))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.Linear(3, 3), nn.Tanh()),
        lambda: nn.GRU(3, 3),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)),
        lambda: scripted(nn.Linear(3, 3)),
        lambda: torch.fx.symbolic_trace(nn.Linear(3, 3)),
        lambda: nn.LazyLinear(3),
    ],
)
def test_any_layer(make):
    layer, x = make(), torch.randn(4, 3)
    torch.manual_seed(1)
    want = copy.deepcopy(layer)(x)
    torch.manual_seed(1)
    with lg.mode("compiled"):
        torch.testing.assert_close(lg.compile(layer)(x), want)
        torch.testing.assert_close(copy.deepcopy(layer)(x), want)


def test_a_layers_own_hooks_still_run():
    layer, seen = strict(Smoother()), []
    layer.register_forward_hook(lambda *_: seen.append(1))
    assert all(is_compiled(layer(torch.randn(20, 3))) for _ in range(2))
    assert seen == [1, 1]


def test_a_strict_function_pickles_as_one():
    with warnings.catch_warnings(action="ignore"), pytest.raises(lg.CompileError):
        pickle.loads(pickle.dumps(strict(chatty)))(randn(2))


def test_a_recursion_that_leaves_its_results_on_new_objects_is_not_recorded(monkeypatch):
    def visit(node, x):
        total = x
        for child in node.children:
            total = total + visit(child, x)
        node.state = total.tanh()
        return node.state

    def forest(roots, x):
        return torch.stack([visit(root, x) for root in roots])

    def tree(depth):
        return types.SimpleNamespace(children=[tree(depth - 1) for _ in range(depth)])

    monkeypatch.setattr("loopgrad.compiler.vectorised.values.builder.MOST_STATEMENTS", 200)
    monkeypatch.setattr(front_ends, "plan_by_recording", pytest.fail)
    x = torch.randn(3, requires_grad=True)  # Only on a CPU is a first call put off.
    roots = [tree(4 - i % 2) for i in range(6)]
    torch.testing.assert_close(lg.compile(forest)(roots, x), forest(roots, x))
