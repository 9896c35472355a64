"""Which way an op goes in "auto", and what the profiler calls it."""

import collections
import functools
import itertools
import math
import types

import jax.numpy as jnp
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import checks
import loopgrad as lg
from checks import assert_same, doubles, randn, strict
from loopgrad import choice, stopwatch


@pytest.fixture
def auto(monkeypatch):
    """Each call takes a second by the clock, and a compile is priced at ten.

    It gives the seconds that a GPU's stopwatch finds for a step, and lists those it was asked for.
    """
    steps = types.SimpleNamespace(plain=2, kernel=1, bridge=0, timed=[])

    def step_seconds(form, arguments):
        steps.timed.append("plain" if isinstance(form, functools.partial) else "kernel")
        return getattr(steps, steps.timed[-1])

    monkeypatch.setattr(stopwatch, "step_seconds", step_seconds)
    monkeypatch.setattr(stopwatch, "bridge_seconds", lambda *_: steps.bridge)
    clock = types.SimpleNamespace(perf_counter=itertools.count().__next__)
    monkeypatch.setattr(choice, "time", clock)
    monkeypatch.setattr(choice, "_prices", collections.defaultdict(lambda: choice._Price(0, 10)))
    monkeypatch.setattr(choice, "_compiled", collections.OrderedDict())
    choice._stats_of.cache_clear()
    with lg.mode("auto"):
        yield steps


def op(x):
    return lg.correlation(x, x, 1)


def is_compiled(size, fn=op):
    y = fn(randn(1, 2, size))
    return y.grad_fn.name().startswith("loopgrad::")


def test_two_shapes_compile_at_once_and_a_third_when_it_has_paid(auto):
    assert [is_compiled(n) for n in (3, 4, 5, 6, 3)] == [True, True, False, False, True]
    assert [is_compiled(5) for _ in range(6)] == [False] * 4 + [True] * 2


def test_thousands_of_shapes_compile_nothing_and_are_forgotten(auto):
    assert is_compiled(3) and is_compiled(4)
    assert not any(map(is_compiled, range(5, choice._MOST_SIGNATURES + 100)))
    assert choice._stats_of.cache_info().currsize == choice._MOST_SIGNATURES


def test_a_kernel_that_may_have_been_dropped_has_to_pay_again(auto, monkeypatch):
    monkeypatch.setattr(choice, "_MOST_COMPILED", 2)
    assert [is_compiled(n) for n in (3, 4, *[5] * 8)][-1]
    assert is_compiled(4) and not is_compiled(3)


def test_deterministic_algorithms_take_no_clock(auto):
    torch.use_deterministic_algorithms(True)
    try:
        assert all(map(is_compiled, (3, 4, 5)))
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_plain_form_that_would_fill_the_memory_is_not_used(auto, monkeypatch):
    def density(x):
        return lg.kde(x.flatten(), x.flatten(), 1.0)

    assert [is_compiled(n, density) for n in (3, 4, 5)] == [True, True, False]
    monkeypatch.setattr(choice, "_FEWEST_BYTES_WEIGHED", 0)
    monkeypatch.setattr(choice, "_SHARE_OF_FREE_MEMORY", 1e-12)
    assert is_compiled(5, density)


def test_a_checkpoint_finds_the_same_way_in_backward_and_still_gets_its_kernel(auto):
    def twice(x):
        return checkpoint(op, checkpoint(op, x, use_reentrant=False)[:, :2], use_reentrant=False)

    def reference(x):
        with lg.mode("plain"):
            return op(op(x)[:, :2])

    assert is_compiled(3) and is_compiled(4) and not is_compiled(5, twice)
    for _ in range(4):
        assert_same(twice, reference, randn(1, 2, 5))
    assert is_compiled(5, twice)
    with lg.mode("plain"):
        y = twice(randn(1, 2, 5))
    y.sum().backward()


@pytest.mark.skipif(not randn().is_cpu, reason="the rules are for a CPU")
def test_a_drop_in_that_would_lose_uses_torchs_kernel_and_keeps_its_derivatives(auto):
    def sample(x):
        return lg.grid_sample(x, grid)

    def is_ours(y):
        return y.grad_fn.name().startswith("loopgrad::")

    grid = randn(1, 512, 512, 2)
    assert [is_ours(sample(randn(1, channels, 4, 4))) for channels in (1, 2)] == [False, True]
    assert is_ours(lg.grid_sample(randn(1, 1, 4, 4), grid, "bicubic"))
    assert not is_ours(lg.grid_sample(randn(1, 8, 4, 4), grid, "nearest"))
    wrapped = [lg.pad(randn(1, size), (1, 1), "circular") for size in (9, 1 << 16)]
    assert [*map(is_ours, wrapped)] == [False, True]
    assert not is_ours(lg.pad(randn(1 << 20), (1, 1)))
    assert not is_ours(lg.channel_shuffle(randn(1, 4, 1 << 16), 2))
    args = doubles((1, 2, 3, 3), (1, 2, 2, 2))
    assert torch.autograd.gradgradcheck(lg.grid_sample, args, check_fwd_over_rev=True)


@pytest.mark.skipif(not randn().is_cpu, reason="the rules are for a CPU")
def test_without_native_loops_the_ops_that_need_them_run_plain(auto, monkeypatch):
    assert is_compiled(3) and not is_compiled(3, lambda x: op(x.to(torch.complex64)))
    monkeypatch.setattr("loopgrad.ops.fused.runtime.is_supported", lambda: False)
    assert not is_compiled(3) and is_compiled(3, lambda x: lg.space_to_depth(x, 3))


ON_A_GPU = pytest.mark.skipif(checks.DEVICE.type != "cuda", reason="only a GPU's steps are timed")


@ON_A_GPU
@pytest.mark.parametrize(
    ("plain", "timed", "wins"),
    [(1, ["plain"], False), (3, ["plain", "kernel"], False), (5, ["plain", "kernel"], True)],
)
def test_a_gpu_runs_the_form_whose_step_is_quicker(auto, plain, timed, wins):
    auto.bridge, auto.kernel, auto.plain = 2, 4, plain
    assert [is_compiled(3) for _ in range(20)] == [wins] * 20 and auto.timed == timed


@ON_A_GPU
def test_a_gpus_plain_runs_pay_with_their_whole_step(auto):
    auto.plain = 9
    assert [is_compiled(n) for n in (3, 4, 5, 5, 5)] == [True, True, False, False, True]
    auto.plain = math.inf  # It has run out of memory.
    assert [is_compiled(6) for _ in range(2)] == [False, True]


@ON_A_GPU
def test_a_gpu_does_not_time_shapes_that_never_return(auto):
    auto.bridge = 9
    assert not any(map(is_compiled, range(3, 30))) and auto.timed == ["plain"] * 2


@ON_A_GPU
def test_the_stopwatch_runs_backward_and_leaves_no_trace():
    x, seen = randn(3), []
    x.register_hook(lambda _: seen.append("the caller's"))

    def form(given):
        (y := given["x"].sin()).register_hook(lambda _: seen.append("its own"))
        return y

    assert 0 < stopwatch.step_seconds(form, {"x": x, "size": 3}) < math.inf
    assert {*seen} == {"its own"} and x.grad is None
    with lg.mode("auto"):
        assert_same(lambda x: lg.pad(x, (1, 2)), lambda x: torch.nn.functional.pad(x, (1, 2)), x)


def test_a_device_that_jax_lacks_gets_the_plain_form(monkeypatch):
    monkeypatch.setattr(choice, "_JAX_DEVICES", ())
    assert not is_compiled(3)


def test_a_forked_worker_gets_the_plain_form(auto, monkeypatch):
    monkeypatch.setattr("loopgrad.interop.runtime.process._forked_from_runtime", True)
    assert not is_compiled(3)


def test_torch_compile_makes_one_graph_for_sizes_that_change(auto):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    fast = torch.compile(op, backend=counter, fullgraph=True)
    assert "loopgrad::correlation" in names_in(lambda: fast(randn(2, 2, 5)).sum().backward())
    for size in range(6, 10):
        assert_same(fast, op, randn(2, 2, size))
    assert "loopgrad::correlation (plain)" in names_in(lambda: fast(randn(2, 2, 10)))
    for _ in range(10):
        fast(randn(2, 2, 10))
    assert "loopgrad::correlation" in names_in(lambda: fast(randn(2, 2, 10)))
    assert counter.frame_count == 2


def names_in(step):
    with torch.profiler.profile() as profile:
        step()
    return {event.key: event.count for event in profile.key_averages()}


def ramp(x):
    return torch.stack([t * row.sin() for t, row in enumerate(x)])


@pytest.mark.parametrize("name", ["correlation", "tanh", "ramp", "recorded ramp"])
def test_the_profiler_and_the_graph_have_each_name(name, request):
    if name == "recorded ramp":
        request.getfixturevalue("recorded_first")
    name, x = name.split()[-1], randn(8, 2, 3)
    fn = {"correlation": op, "tanh": lg.from_jax(jnp.tanh), "ramp": strict(ramp)}[name]
    node = (y := fn(x)).grad_fn
    assert f"loopgrad::{name}Backward" in (node.name(), node.next_functions[0][0].name())
    names = names_in(lambda: fn(x).sum().backward())
    assert {f"loopgrad::{name}", f"loopgrad::{name}Backward"} <= names.keys()
    assert fn(x.detach()).shape == y.shape
    assert names_in(lambda: fn(x.detach()))[f"loopgrad::{name}"] == 1


def test_the_profiler_says_when_an_op_has_gone_plain(auto):
    assert "loopgrad::correlation (plain)" in names_in(lambda: [*map(is_compiled, (3, 4, 5))])


@pytest.mark.filterwarnings("ignore")
def test_anomaly_mode_names_the_function():
    with torch.autograd.detect_anomaly(), pytest.raises(RuntimeError, match="loopgrad::sqrt"):
        lg.from_jax(jnp.sqrt)(-randn(3).abs()).sum().backward()
