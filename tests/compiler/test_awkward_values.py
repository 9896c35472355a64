"""A later call has values that the first call's check never saw."""

import math

import pytest
import torch
from torch.testing import assert_close

import checks
from checks import randn, strict

pytestmark = pytest.mark.filterwarnings("ignore:.*has been compiled")

NOT_RECORDED = pytest.mark.parametrize("way", ["vectoriser"], indirect=True)


def values(*shape):
    return randn(*shape).detach()


def assert_later_call(fn, first, later, tol=1e-4):
    op = strict(fn)
    op(*first)
    assert_close(op(*later), fn(*later), rtol=tol, atol=tol, equal_nan=True)


def spoilt(x, index, value=math.nan):
    x = x.detach().clone()
    x[index] = value
    return x


@pytest.mark.parametrize(
    "extreme",
    [
        torch.max,
        lambda x: x.amin(0),
        lambda x: x.max(0).values,
        lambda x: torch.maximum(x, x.flip(0)).sum(),
        lambda x: x.norm(math.inf),
    ],
)
def test_a_large_maximum_keeps_a_nan(extreme, way):
    def rows(x):
        return torch.stack([extreme(row) for row in x])

    x = values(*(8, 8192) if way == "recorder" else (2048, 32))
    assert_later_call(rows, [x], [spoilt(x, (1, 3))])


@NOT_RECORDED
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_sum_skips_the_terms_that_a_branch_skips(bad, way):
    def gather(links, x):
        out = torch.zeros_like(x)
        for i in range(len(x)):
            for j in range(len(x)):
                if links[i, j] > 1:
                    out[i] += links[i, j] * x[j]
        return out

    def step(fn, links, x):
        links, x = (y.detach().requires_grad_() for y in (links, x))
        out = fn(links, x)
        return out, torch.autograd.grad(out[out.isfinite().all(1)].sum(), x)

    op, links, x = strict(gather), values(32, 32), values(32, 8)
    step(op, links, x)
    for args in (links, spoilt(x, 5, bad)), (spoilt(links, (2, 3), -bad), x):
        assert_close(step(op, *args), step(gather, *args), equal_nan=True)


@NOT_RECORDED
@pytest.mark.parametrize("divide", [lambda a, b: a / b, lambda a, b: a // b, lambda a, b: a % b])
def test_dividing_by_a_count_of_nothing_raises(divide, way):
    def mean(x):
        total, count = 0, 0
        for i in range(len(x)):
            if x[i] > 0:
                total, count = total + x[i], count + 1
        return divide(total, count)

    op, x = strict(mean), values(40)
    assert_close(op(x), mean(x))
    with pytest.raises(ZeroDivisionError):
        op(-x.abs())


@pytest.mark.parametrize("rank", [lambda x: x.topk(2).indices, lambda x: x.argsort(0, True)])
def test_ties_go_as_in_torch(rank, way):
    def route(scores, experts):
        return torch.stack([experts[rank(row)] for row in scores])

    scores, experts = values(40, 32), values(32)
    assert_later_call(route, [scores, experts], [scores.round(), experts])


@pytest.mark.parametrize("way", ["vectoriser", "recorder"], indirect=True)
def test_the_log_of_a_subnormal_constant_is_finite(way):
    def logs(masks):
        return torch.stack([(mask + 1e-45).log() for mask in masks])

    assert_later_call(logs, [values(20, 4).abs()], [values(20, 4).relu()])


@pytest.mark.skipif(
    bool(checks.STAND_IN), reason="a GPU keeps subnormals, and the stand-in does not"
)
@pytest.mark.parametrize("fixture", ["vectorised_only", "replays"])
def test_a_product_that_underflows_has_a_finite_log(fixture, request):
    def likelihood(xs):
        p, out = torch.ones_like(xs[0]), []
        for x in xs:
            p = p * x
            out.append(p.log())
        return torch.stack(out)

    request.getfixturevalue(fixture)
    ones = torch.ones(20, 3, device=checks.DEVICE)
    assert_later_call(likelihood, [ones], [0.01 * ones], tol=1e-3)


@pytest.mark.parametrize(("dtype", "last"), [(torch.float32, 8.9), (torch.float64, 18.9)])
def test_tanh_reaches_one_where_torchs_does(dtype, last, way):
    def gaps(xs):
        return torch.stack([1 - x.tanh().abs() for x in xs])

    xs = torch.linspace(-last, last, 400, dtype=dtype, device=checks.DEVICE).view(20, 20)
    ours = strict(gaps)(xs)
    assert ours.all()
    assert_close(ours, gaps(xs), rtol=0, atol=4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16, torch.uint8])
def test_a_float_that_no_integer_holds_converts_as_in_torch(dtype, way):
    def cells(xs):
        return torch.stack([x.to(dtype) for x in xs])

    xs = 50 * values(20, 4).abs()
    odd = xs.new_tensor([math.nan, math.inf, -math.inf, 1e30])
    assert_later_call(cells, [xs], [spoilt(xs, 3, odd)])


@NOT_RECORDED
def test_int32_arithmetic_wraps(way):
    def hashed(table, cells):
        return torch.stack([table[(cell * 19349663 + 1) % 31] for cell in cells])

    table, cells = values(31), torch.arange(40, dtype=torch.int32, device=checks.DEVICE)
    assert_later_call(hashed, [table, cells], [table, 977 * cells])


def test_an_int_that_a_branch_could_make_a_float_stays_exact():
    def scaled(x, ids):
        out = torch.zeros_like(ids)
        for i in range(len(ids)):
            out[i] = ids[i] * (0.25 if x[i] > 9 else 1)
        return out

    x, ids = values(40), torch.arange(40, device=checks.DEVICE)
    assert_later_call(scaled, [x, ids], [x, ids + 2**40], tol=0)


@pytest.mark.usefixtures("replays")
@pytest.mark.parametrize(
    "measure", [torch.Tensor.expand_as, lambda row, part: row + torch.zeros_like(part)]
)
def test_a_tensor_takes_the_size_of_each_calls_selection(measure):
    def spread(xs, mask, row):
        h = xs[0]
        for x in xs:
            h = (h + x).sin()
        return h, measure(row, h[mask])

    op, xs, row = strict(spread), values(8, 4, 3), values(3)
    for count in (2, 3, 0):
        mask = torch.arange(4, device=checks.DEVICE) < count
        assert_close(op(xs, mask, row), spread(xs, mask, row))


def overwritten(xs, w):
    for x in xs:
        last = (w * x).log()
    return last


def picked(xs, w):
    return torch.stack([(w * x).log() for x in xs][1::2])


def delayed(xs, w):
    h, out = w, []
    for x in xs.flip(0):
        out.append(2 * h)
        h = (h * x).sqrt()
    return torch.stack(out)


@pytest.mark.parametrize("loop", [overwritten, picked, delayed])
def test_a_value_that_is_dropped_sends_no_nan_back(loop, way):
    xs, w = 0.5 + values(12, 3).abs(), values(3).abs().requires_grad_()
    if (way, loop) == ("recorder", overwritten):
        pytest.skip("one step is left, so nothing repeats")
    checks.assert_like_loop(loop, spoilt(xs, 0, 0).requires_grad_(), w)
