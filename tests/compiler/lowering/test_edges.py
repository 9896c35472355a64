"""Every rule beside torch's own, at zero, at infinity, at kinks and past the ends of a dtype."""

import math

import pytest
import torch
import torch.nn.functional as F

import checks
from checks import strict

pytestmark = pytest.mark.usefixtures("unchecked", "unlifted", "vectorised_only")

VALUES = [
    0,
    1,
    -1,
    0.5,
    -0.5,
    2,
    -2,
    2.5,
    3,
    -3,
    6,
    20,
    100,
    -100,
    1e-15,
    1e15,
    math.inf,
    -math.inf,
]


def values(*more):
    return torch.tensor([*VALUES, *more], device=checks.DEVICE)


def outcome(fn, *xs):
    xs = [x.clone().requires_grad_(x.is_floating_point()) for x in xs]
    y = fn(*xs)
    if not y.requires_grad:
        return y, []
    return y.detach(), torch.autograd.grad(y.sum(), xs, materialize_grads=True)


def assert_as_torch(fn, *xs):
    """Where torch's gradient is NaN, any will do. Its `gelu(inf)` is NaN on some processors."""
    (got, ours), (want, theirs) = (outcome(form, *xs) for form in (strict(lambda *xs: fn(*xs)), fn))
    want = want.where(xs[0] != math.inf, math.inf) if fn is F.gelu else want
    torch.testing.assert_close(got, want, rtol=2e-4, atol=1e-5, equal_nan=True)
    ours = [a.where(~b.isnan(), b) for a, b in zip(ours, theirs, strict=True)]
    torch.testing.assert_close(ours, list(theirs), rtol=2e-4, atol=1e-5, equal_nan=True)


ELEMENTWISE = (
    "exp exp2 expm1 log log2 log10 log1p sqrt square reciprocal sin cos tan asin acos atan sinh "
    "cosh tanh asinh acosh atanh sinc neg floor ceil round trunc sign deg2rad rad2deg abs rsqrt "
    "erf erfc lgamma sigmoid relu frac"
)
PAIRED = "add sub mul true_divide pow remainder fmod maximum minimum atan2 hypot logaddexp"
ACTIVATIONS = "leaky_relu elu celu selu softplus logsigmoid gelu silu mish softsign relu6 hardswish"
UNARY = {
    **{name: getattr(torch, name) for name in ELEMENTWISE.split()},
    **{name: getattr(F, name) for name in ACTIVATIONS.split()},
    **{f"x ** {k}": lambda x, k=k: x**k for k in (0, 1, 2, 5, -1, -3, 0.5, 1.5)},
    **{f"{k} ** x": lambda x, k=k: k**x for k in (0, 1, 0.5, -2)},
    "x / 0": lambda x: x / 0,
    "x * 1e300": lambda x: x * 1e300,
    "clamp": lambda x: x.clamp(-1, 1),
    "byte": lambda x: x.clamp(-1e4, 1e4).byte(),
}
BINARY = {
    **{n: getattr(torch, n) for n in PAIRED.split()},
    "floor_divide": lambda a, b: a.div(b, rounding_mode="floor"),
    "clamp": lambda a, b: a.clamp(min=b),
    "lerp": lambda a, b: a.lerp(b, 1.0),
    "huber": lambda a, b: F.huber_loss(a, b, reduction="none"),
}
BY_ROW = {
    **{n: getattr(torch, n) for n in ("sum", "prod", "amax", "amin", "logsumexp", "argmax")},
    **{f"norm {k}": lambda x, dim, k=k: x.norm(k, dim) for k in (0, 1, 2, 3, math.inf)},
    "softmax": lambda x, dim: x.softmax(dim)[:, 0],
    "log_softmax": lambda x, dim: x.log_softmax(dim)[:, 0],
    "max": lambda x, dim: x.max(dim).values,
    "median": lambda x, dim: x.median(dim).values,
    "cummin": lambda x, dim: x.cummin(dim).values,
}


@pytest.mark.parametrize("name", sorted(UNARY))
def test_one_operand(name):
    assert_as_torch(UNARY[name], values())


@pytest.mark.parametrize("name", BINARY)
def test_two_operands(name):
    assert_as_torch(BINARY[name], *torch.cartesian_prod(values(), values()).T.contiguous())


@pytest.mark.parametrize("name", BY_ROW)
def test_rows(name):
    if name == "median" and checks.is_on_a_gpu():
        pytest.skip("a GPU's median picks any of the elements that tie")
    few = torch.tensor([0, 1, -1, 2, math.inf, -math.inf], device=checks.DEVICE)
    assert_as_torch(lambda x: BY_ROW[name](x, 1), torch.cartesian_prod(few, few, few))


@pytest.mark.parametrize(
    "fn", [torch.sign, torch.abs, torch.relu, lambda x: x.clamp(0, 1), lambda x: x.maximum(x * 0)]
)
def test_nan(fn):
    assert_as_torch(fn, torch.tensor([math.nan, 1], device=checks.DEVICE))


def test_equal_values_have_no_deviation():
    assert_as_torch(lambda x: x.std(1), torch.full((2, 7), 0.1, device=checks.DEVICE))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: x / 41,
        lambda x, y: x / y[0],
        lambda x, y: x / y / 3,
        lambda x, y: x * 0.3 * 0.7,
        lambda x, y: x + 1e6 - 1e6,
        lambda x, y: y * y - (y * y.flip(0).flip(0)),
        lambda x, y: x * y + y,
    ],
)
def test_arithmetic_is_rounded_after_each_step(fn, dtype):
    x, y = 41 * torch.arange(4000, dtype=dtype), torch.rand(4000, dtype=dtype) + 1
    assert torch.equal(strict(fn)(x, y), fn(x, y))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64])
def test_whole_numbers_wrap(dtype):
    def fn(x):
        numbers = [[x < k, x == k, x + k, k - x, x * k] for k in (2**40 + 3, 300, -1)]
        return numbers, x**200, x[:, None] ** (x - 2), x[:, None] << x

    x = torch.tensor([0, 1, 2, 3, 7, 44, 64, 100], dtype=dtype, device=checks.DEVICE)
    torch.testing.assert_close(strict(fn)(x), fn(x))


def test_storing_a_number_beyond_the_dtype_raises():
    @strict
    def fill(x):
        for i in range(len(x)):
            x[i] = 40 * i

    with pytest.raises(RuntimeError, match="overflow"):
        fill(torch.zeros(8, dtype=torch.uint8))


@pytest.mark.parametrize(
    ("fn", "value", "error"),
    [
        (lambda v: math.exp(v), 1000, OverflowError),
        (lambda v: math.sinh(v), -1000, OverflowError),
        (lambda v: v**200, 1000, OverflowError),
        (lambda v: math.cos(v), -math.inf, ValueError),
        (lambda v: v ** (v - 1), 0, ZeroDivisionError),
    ],
)
def test_pythons_floats_raise_on_later_data(fn, value, error):
    op = strict(lambda x: torch.tensor(fn(x.item())))
    assert op(torch.tensor(1.0)) == pytest.approx(fn(1.0))
    with pytest.raises(error):
        op(torch.tensor(float(value)))


def test_an_infinity_that_goes_in_may_come_out():
    assert strict(lambda x: math.exp(x.item()) ** 2)(torch.tensor(math.inf)) == math.inf


def energy(points):
    total = points.new_zeros(())
    for i in range(len(points)):
        for j in range(len(points)):
            distance = ((points[i] - points[j]) @ (points[i] - points[j])).sqrt()
            if distance > 1e-6:
                total = total + (points[i] / distance).softmax(0)[0]
    return total


@pytest.mark.slow
def test_skipped_values_spoil_neither_forward_mode_nor_second_derivatives():
    op, points = strict(energy), checks.doubles((4, 3))
    assert torch.autograd.gradcheck(op, points, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(op, points, fast_mode=True)


def test_a_nan_that_eager_torch_makes_in_a_plain_loop_is_kept():
    def guarded(x):
        return torch.stack([torch.where(value > 0, value.sqrt(), 0) for value in x])

    assert outcome(strict(guarded), values()[:4])[1][0].isnan().tolist() == [1, 0, 1, 0]
