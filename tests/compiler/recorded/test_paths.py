"""Data that leads a recorded function another way, and derivatives past the first."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import checks
import loopgrad as lg
from checks import doubles, strict
from recording import assert_alike, outcome


def until_small(x):
    steps = 0
    for _ in range(40):
        x, steps = 0.5 * x * x.cos() + 1e-9 * torch.rand_like(x), steps + 1
        if x.abs().max() < 1e-3:
            break
    return x, steps


def test_a_break_is_recorded_once_for_each_length(replays):
    op, (x,) = strict(until_small), doubles((5,))
    for scale in (1, 0.05, 1, 0.05, 1):
        args = [(x.detach() * scale).requires_grad_()]
        assert_alike(outcome(op, args), outcome(until_small, args))
    assert len(replays) == 5 and len(set(replays)) == 2


ASSERTS = pytest.mark.asserts_on_a_gpu


def guarded(x, index, out):
    for t in range(len(x)):
        if x[t].sum() > 100:
            raise ValueError("too large")
        out += x[t][index] // index.max()
    return out


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda x, index: x[5].fill_(50), ValueError),
        pytest.param(lambda x, index: index.fill_(4), IndexError, marks=ASSERTS),
        pytest.param(lambda x, index: index.zero_(), RuntimeError, marks=ASSERTS),
    ],
)
def test_what_torch_raises_is_raised_after_the_same_writes(change, error, replays):
    op, outs = strict(guarded), []
    x, index = (
        torch.randint(9, (8, 4), device=checks.DEVICE),
        torch.tensor([1, -2]).to(checks.DEVICE),
    )
    op(x, index, torch.zeros_like(index))
    change(x, index)
    for fn in (op, guarded):
        with pytest.raises(error):
            fn(x, index, out := torch.zeros_like(index))
        outs.append(out)
    assert_alike(*outs)
    assert len(replays) == 1


def recur(x, w):
    h, out = w.sum(0), []
    for row in x:
        out.append(h := torch.tanh(h @ w + row))
    return torch.stack(out)


def test_second_derivatives(replays):
    op, args = strict(recur), doubles((5, 2), (2, 2))
    assert torch.autograd.gradcheck(op, args, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(op, args)
    assert replays


@pytest.mark.filterwarnings("ignore::loopgrad.CompileWarning")
def test_transforms_fall_back(replays):
    op, (x, w) = lg.compile(recur), doubles((5, 2), (2, 2))
    op(x, w)
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        assert_alike(transform(op)(x, w), transform(recur)(x, w))


@pytest.mark.parametrize("fn", [lambda x: recur(x, x[:2]), lambda x: until_small(x)[0]])
def test_under_a_checkpoint(fn, replays):
    op, (x,) = strict(fn), doubles((6, 2))
    gradients = []
    for form in (op, fn):
        torch.manual_seed(0)
        ys = [checkpoint(form, x * scale, use_reentrant=False) for scale in (1, 0.05)]
        gradients.append(torch.autograd.grad(sum(ys).sum(), x))
    assert_alike(*gradients)
    assert replays


def roots(x, unused):
    total, out = unused, []
    for row in x:
        total = total * 2
        out.append((row * row).sqrt())
    return *out, total


def test_what_the_loss_does_not_use_gets_no_gradient(replays):
    op, (x, unused) = strict(roots), doubles((6, 2), (2,))
    op(x, unused)
    x.detach()[1:] = 0
    ours, theirs = (
        torch.autograd.grad(f(x, unused)[0].sum(), (x, unused), allow_unused=True)
        for f in (op, roots)
    )
    assert ours[1] is None and len(replays) == 2
    assert_alike(ours[0], theirs[0])


def test_a_result_may_be_written_to(replays):
    op, args = strict(recur), doubles((5, 2), (2, 2))
    assert_alike(
        outcome(lambda *xs: op(*xs).mul_(2), args), outcome(lambda *xs: recur(*xs) * 2, args)
    )
    assert replays


def test_a_compiled_function_inside_another(replays):
    inner, args = lg.compile(recur), doubles((5, 2), (2, 2))
    assert_alike(outcome(strict(lambda *xs: inner(*xs)), args), outcome(recur, args))
    assert len(replays) == 1


def test_an_op_with_no_rule_is_named_with_its_line(replays):
    def fn(x):
        for _ in range(6):
            x = torch.special.i0e(x)
        return x

    with pytest.raises(lg.CompileError, match=r"(?s)no rule for `special_i0e`.*x = torch.special"):
        strict(fn)(*doubles((3,)))


def test_arguments_that_share_written_memory_are_refused(replays):
    def fn(x, out):
        for t in range(1, len(x)):
            out[t] = x[t - 1] + 1

    op, x = strict(fn), torch.zeros(8, device=checks.DEVICE)
    op(x, x.clone())
    with pytest.raises(lg.CompileError, match="shares memory"):
        op(x, x[:])
    assert not x.any()


def test_a_wrong_rule_is_caught(replays, monkeypatch):
    from loopgrad.compiler.lowering.rules import RULES

    monkeypatch.setitem(RULES, "tanh", RULES["sin"])
    with pytest.raises(lg.CompileError, match="disagree"):
        strict(recur)(*doubles((5, 2), (2, 2)))


def test_explain_names_the_scan_and_gives_it(replays, capsys):
    found = lg.explain(recur, checks.randn(50, 3), checks.randn(3, 3))
    assert "a scan of 50 iterations" in found.text and "torch.tanh" in capsys.readouterr().out
    assert found.inputs == ("constant [3, 3]", "carry [3]", "rows [50, 3]")
    assert "stablehlo.while" in found.stablehlo
    last, rows = found.function(*[torch.ones(s).numpy() for s in ((3, 3), (3,), (50, 3))])
    assert rows.shape == (50, 3) and (rows[-1] == last).all()


def test_a_batch_norm_that_is_also_used_outside(replays):
    def fn(x, norm):
        return torch.stack([norm(row).sin() for row in x])

    gradients, (x,) = [], doubles((5, 3, 2))
    for form in (strict(fn), fn):
        norm = torch.nn.BatchNorm1d(2).to(x)
        gradients.append(
            [*torch.autograd.grad(form(x * norm(x[0]), norm).sum(), x), *norm.buffers()]
        )
    assert_alike(*gradients)
    assert replays
