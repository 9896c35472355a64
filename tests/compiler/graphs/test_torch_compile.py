"""A compiled function inside `torch.compile`."""

import copy
import gc

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import checks
import loopgrad as lg
from checks import assert_same, randn, strict
from loopgrad.compiler.graphs import node

SCALE = None


def whole(fn, backend="aot_eager", fullgraph=True, **options):
    torch.compiler.reset()
    return torch.compile(fn, fullgraph=fullgraph, backend=backend, **options)


def sweep(x, rate=0.5):
    rows = [x[:, 0]]
    for t in range(1, x.shape[1]):
        rows.append(torch.tanh(rate * rows[-1] + x[:, t]))
    return torch.stack(rows, 1)


def lookup(x, order):
    out = torch.zeros_like(x)
    for i in range(len(x)):
        if x[i] > 0:
            out[i] = x[int(order[i])]
    return out


class Cell(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gains, self.repeats = torch.nn.Linear(3, 3), (torch.rand(3),), 1
        self.register_buffer("start", torch.zeros(3))

    def forward(self, xs):
        h, out = self.start, []
        for x in xs:
            h = torch.tanh(self.linear(h) + x) * self.gains[0]
            out += [h] * self.repeats
        return {"all": torch.stack(out), "last": h, "steps": len(out), "mask": None}


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.cell = torch.nn.Linear(3, 3), Cell()

    def forward(self, x):
        out = self.cell(self.first(x).sin())
        return (out["all"] * out["last"]).relu() / out["steps"] + self.cell.linear.bias


def twins():
    plain = Net().to(randn().device)
    plain.cell.gains = (plain.cell.gains[0].to(randn().device),)
    ours = copy.deepcopy(plain)
    strict(ours.cell)
    return ours, plain


def assert_same_step(fast, ours, plain, x):
    assert_same(fast, plain, x)
    for model, run in ((ours, fast), (plain, plain)):
        model.zero_grad()
        run(x).square().sum().backward()
    gradients = ([p.grad for p in model.parameters()] for model in (ours, plain))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_it_is_one_node_for_every_batch():
    op, counter = strict(sweep), CompileCounterWithBackend("aot_eager")
    fast = whole(lambda x: op(x.sin(), rate=0.25).cos(), counter)
    for batch in (2, 3, 4, 5):
        assert_same(fast, lambda x: sweep(x.sin(), 0.25).cos(), randn(batch, 12))
    assert counter.frame_count == 2
    assert all(len(graph.graph.nodes) < 10 for graph in counter.graphs)


@pytest.mark.parametrize(
    "backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_a_layer_keeps_its_parameters_and_its_hooks_fire_once(backend):
    (ours, plain), fired = twins(), []
    fast, weight = whole(ours, backend), ours.cell.linear.weight
    for _ in range(2):
        assert_same_step(fast, ours, plain, randn(6, 3))
    weight.register_hook(fired.append)
    fast(randn(6, 3)).sum().backward()
    assert len(fired) == 1 and ours.cell.linear.weight is weight


@pytest.mark.slow
@pytest.mark.usefixtures("recorded_first")
def test_a_recorded_loop_draws_the_same_numbers():
    def noisy(x):
        return torch.stack([torch.nn.functional.dropout(row) for row in x])

    def seeded(fn):
        return lambda x: (torch.manual_seed(1), fn(x))[1]

    op = strict(noisy)
    fast = whole(lambda x: op(x) + 2 * op(x))
    assert_same(seeded(fast), seeded(lambda x: noisy(x) + 2 * noisy(x)), randn(8, 5))


@pytest.mark.slow
def test_changes_to_what_it_reads_are_followed():
    (ours, plain), x = twins(), randn(6, 3)
    fast = whole(ours)
    for name, value in (
        ("linear", torch.nn.Linear(3, 3)),
        ("repeats", 2),
        ("start", x[0].detach()),
    ):
        assert_same_step(fast, ours, plain, x)
        for model in (ours, plain):
            setattr(model.cell, name, copy.deepcopy(value))
            model.to(x.device)
    assert_same_step(fast, ours, plain, x)


def test_tensors_in_globals_and_closures_get_gradients_and_may_be_replaced():
    @strict
    def op(x):
        return torch.stack([row * SCALE + shift for row in x])

    def through(fn):
        def call(x, *held):
            nonlocal shift
            globals()["SCALE"], shift = held
            return fn(x)

        return call

    shift, counter = None, CompileCounterWithBackend("aot_eager")
    fast = whole(lambda x: op(x).sin(), counter)
    for _ in range(3):
        args = randn(4, 3), randn(3), randn(3)
        assert_same(through(fast), through(lambda x: op.py_func(x).sin()), *args)
    assert counter.frame_count == 1


def test_branches_and_indices_from_data_stay_inside_and_are_checked():
    op = strict(lookup)
    fast, x = whole(lambda x, order: 2 * op(x, order)), randn(6)
    for _ in range(2):
        order = torch.randperm(6, device=x.device)
        assert_same(fast, lambda x, order: 2 * lookup(x, order), x, order)
    with pytest.raises(IndexError, match="out of bounds"):
        fast(x.abs(), order + 6)


def test_writes_reach_the_graph_and_the_graphs_writes_reach_it():
    class Counts(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", randn(3).detach())

        def add(self, x, out):
            for i in range(len(x)):
                out[i] += x[i] * self.total.sum()
            self.total.add_(1)

    def step(layer, add, x):
        layer.total.mul_(2)
        out = x.cos()
        add(layer, x, out)
        return out * layer.total.sum()

    ours, add = Counts(), strict(Counts.add)
    plain, fast = copy.deepcopy(ours), whole(lambda x: step(ours, add, x))
    for _ in range(2):
        assert_same(fast, lambda x: step(plain, Counts.add, x), randn(5))
        torch.testing.assert_close(ours.total, plain.total)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_without_gradients(context):
    op, x = strict(sweep), randn(2, 6)
    with context():
        y = whole(lambda x: op(x) + 1)(x)
    assert not y.requires_grad
    torch.testing.assert_close(y, sweep(x) + 1)


def test_statistics_and_results_without_a_gradient_get_none():
    def normed(x, norm):
        with torch.no_grad():
            norm.weight.mul_(0.5)
        return torch.stack([norm(row) for row in x]), 2 * x.detach()

    ours, plain = (torch.nn.BatchNorm1d(3, device=randn().device) for _ in range(2))
    op, x = lg.compile(normed), randn(5, 4, 3)
    fast = whole(lambda x: op(x, ours))
    assert_same(lambda x: fast(x)[0], lambda x: normed(x, plain)[0], x)
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())
    assert not fast(x)[1].requires_grad and not ours.running_mean.requires_grad


def test_a_kept_buffer_still_forgets_its_history():
    @strict
    def fill(x):
        for i in range(len(x)):
            kept[i] = x[i] * x[i]
        return kept.sum()

    kept, fast = randn(4).detach(), whole(lambda x: fill(x.sin()), fullgraph=False)
    for _ in range(3):
        assert_same(fast, lambda x: x.sin().square().sum(), randn(4))


@pytest.mark.slow
def test_inductor_with_a_dynamic_size_that_the_result_lacks():
    def total(x):
        return sweep(x).sum(0)

    op = strict(total)
    fast = whole(lambda x: op(x), "inductor")
    for batch in (2, 3, 4):
        assert_same(fast, total, randn(batch, 6))


def test_a_result_keeps_its_layout():
    def columns(x):
        return sweep(x).T

    op = strict(columns)
    assert_same(whole(lambda x: op(x).T.view(-1)), lambda x: sweep(x).view(-1), randn(3, 6))


def test_inside_a_checkpoint():
    def model(op):
        return lambda x: checkpoint(lambda x: op(x.cos()).sin(), x, use_reentrant=False)

    assert_same(whole(model(strict(sweep))), model(sweep), randn(3, 6))


def test_under_autocast():
    (ours, plain), x = twins(), randn(6, 3)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert_same(whole(ours), plain, x, tol=0.03)


def test_what_is_kept_for_backward_goes_with_the_graph():
    op = strict(sweep)
    gc.collect()
    y = whole(lambda x: op(x).sum())(randn(2, 6))
    assert len(node._kept) == 1
    y.backward(retain_graph=True)
    y.backward()
    assert not node._kept


class Holder:
    rate, calls = 0.5, 0


@strict
def counting(x, holder):
    holder.calls += 1
    return sweep(x)


@strict
def reading(x, holder):
    return sweep(x, holder.rate)


def sets_rate(x, holder):
    holder.rate = holder.rate / 2
    return reading(x, holder)


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (counting, "sets an attribute"),
        (sets_rate, "has just changed"),
        (lg.compile(lambda x, _: torch.cat([row[row > 0] for row in x])), "depends on data"),
        (strict(lambda x, _: x[0]), "a view of one"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_what_cannot_be_a_node_is_a_graph_break_that_says_why(fn, cause):
    ours, theirs, x = Holder(), Holder(), randn(2, 6)
    with pytest.raises(Exception, match=cause):
        whole(lambda x: fn(x, ours))(x)
    fast = whole(lambda x: fn(x.sin(), ours), fullgraph=False)
    for _ in range(2):
        assert_same(fast, lambda x: fn(x.sin(), theirs), x)
    assert vars(ours) == vars(theirs)


@pytest.mark.slow
def test_lengths_that_keep_changing_leave_the_rest_compiled():
    op, counter = lg.compile(sweep), CompileCounterWithBackend("aot_eager")
    fast = whole(lambda x: op(x.sin()).cos(), counter, fullgraph=False)
    with lg.mode("plain"), torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        for length in range(4, 20):
            assert_same(fast, lambda x: sweep(x.sin()).cos(), randn(2, length))


class Tagged(Cell):
    """It reads what a copy of its parameter would lack."""

    def forward(self, xs):
        weight = self.linear.weight
        return (
            getattr(weight, "gain", 1)
            * isinstance(weight, torch.nn.Parameter)
            * sweep(xs * weight[0])
        )


def test_a_parameter_keeps_its_attributes_and_an_unused_one_gets_none():
    model, xs = Tagged().to(checks.DEVICE), randn(4, 6, 3)
    model.linear.weight.gain = 0.25
    plain, model = model(xs), strict(model)
    assert_close(y := whole(lambda xs: model(xs))(xs), plain)
    y.sum().backward()
    assert model.linear.weight.grad is not None and model.linear.bias.grad is None


def test_one_tensor_that_is_passed_twice_is_one_tensor():
    op, x = strict(lambda a, b: sweep(a) * (2 if a is b else 1) + b), randn(3, 6)
    assert_same(whole(lambda x: op(x, x)), lambda x: 2 * sweep(x) + x, x)


@pytest.mark.filterwarnings("ignore::loopgrad.CompileWarning")
@pytest.mark.parametrize(
    "write", [lambda x, y: x.data.copy_(y), lambda x, y: setattr(x, "data", y)]
)
def test_a_write_through_data_is_kept(write):
    last, x = randn(3).detach(), randn(3, 6)

    @lg.compile
    def remember(x):
        write(last, (y := sweep(x))[:, -1].detach())
        return y

    whole(lambda x: 2 * remember(x), fullgraph=False)(x)
    assert_close(last, sweep(x)[:, -1])


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_an_assert_raises_though_its_result_is_unused(backend):
    @strict
    def checked(x):
        assert sweep(x).max() < 0.99
        return x.sum()

    run, x = whole(lambda x: (checked(x), x + 1)[1], backend), randn(3, 6).detach() / 100
    run(x)
    with pytest.raises(AssertionError):
        run(x + 5)


@pytest.mark.filterwarnings("ignore::loopgrad.CompileWarning")
def test_a_hook_on_an_inner_layer_sees_each_real_tensor_once():
    cell, seen = lg.compile(Cell().to(checks.DEVICE)), []
    cell.gains = (cell.gains[0].to(checks.DEVICE),)
    cell.linear.register_forward_hook(lambda layer, args, y: seen.append(y))
    whole(lambda xs: 2 * cell(xs)["last"], fullgraph=False)(randn(6, 3))
    assert [type(y) for y in seen] == [torch.Tensor] * 6
