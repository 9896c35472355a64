"""Small loops on which a vectorising compiler could differ from Python without a word."""

import itertools
import math
import operator
import runpy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import checks
from checks import assert_like_loop, assert_same, randn, strict

N = 40
LOOPS = []


def loop(fn):
    LOOPS.append(fn)
    return fn


def data():
    """With ties, zeros and both signs."""
    values = [1.0, -2, 3, 3, 5, 0, 7, -8] * (N // 8)
    return torch.tensor(values, dtype=torch.float64, device=checks.DEVICE, requires_grad=True)


@loop
def shared_factor_in_a_skipped_lane(x):
    out, factor = x.new_zeros(N), x[0] * 2
    for i in range(N):
        if i != 2:
            out[i] = x[i] * factor / (i - 2)
    return out


@loop
def written_for_an_early_torch(x):
    out = torch.autograd.Variable(x.data.new(N, 2).zero_())
    for i in range(N):
        out[i, 0] = x[i] * torch.autograd.Variable(x[i])
        out[i, 1] = x[i] * x.new([2, 3])[i % 2]
    return out


@loop
def detached_tensor_that_is_given_a_gradient(x):
    levels = (x * 2).detach()
    for i in range(1, N):
        levels[i] = levels[i - 1] * 0.5 + x[i]
    return levels


@loop
def statistics_kept_through_data(x):
    mean = x.new_zeros(4)
    for i in range(N):
        mean.data[i % 4] += x[i]
    return mean * x[:4]


@loop
def running_extremes_and_indexed_writes(x):
    rows, picks = [], torch.tensor([3, 1, 3], device=x.device)
    for i in range(N - 5):
        row = x[i : i + 5].cummax(0).values.index_fill(0, picks[1:2], x[i + 5])
        rows.append(row.index_put((picks,), x[i : i + 3], accumulate=True))
    return torch.stack(rows)


@loop
def last_write_wins_across_statements(x):
    out, slot = x.new_zeros(12), x.detach().abs().long()
    for i in range(N):
        out[slot[i]] = x[i]
        out[slot[i] + 1] = -x[i]
    return out


@loop
def write_through_a_chosen_view(x):
    y = x.clone()
    for i in range(N // 2):
        view = y[i] if i % 2 else y[i + N // 2]
        view += 1
    return y


@loop
def view_sees_a_later_write(x):
    y, out = x.clone(), x.new_zeros(N)
    for i in range(N):
        view = y[i]
        y[i] = 2 * x[i]
        out[i] = view
    return out


@loop
def variable_from_an_earlier_iteration(x):
    out = x.new_zeros(N)
    for i in range(N):
        if i % 3 == 0:
            held = x[i]
        out[i] = held
    return out


@loop
def short_circuit(x):
    out = x.new_zeros(N)
    for i in range(N):
        if i + 1 < N and x[i + 1] > 0:
            out[i] = x[i] * (i % 3 or 5)
    return out


@loop
def python_integers(x):
    out = x.new_zeros(N)
    for i in range(N):
        out[i] = x[3 ** (9 * i) % 7] + x[(i > 1) + (i > 4)]
    return out


@loop
def host_state(x):
    out, counter, seen = x.new_zeros(N), iter(range(N)), {}
    for i in range(N):
        seen.setdefault(i // 2, i)
        out[i] = x[next(counter)] + x[len(seen)]
    return out


@loop
def gradient_conventions(x):
    out = x.new_zeros(N)
    for i in range(N - 1):
        kinks = x[i].clamp(min=0) + abs(x[i]) + x[i].relu()
        kinks = kinks + x[i].clamp(max=x[i] * 0) + 3 * x[i].clamp(-1, 0) + F.elu(x[i], 2.0)
        ties = torch.max(x[i : i + 2], 0)[0] + x[i : i + 2].max()
        out[i] = kinks + ties + x[i] * x[i].item()
    return out


@loop
def while_and_break(x):
    out = x.new_zeros(N)
    for i in range(N):
        j = i
        while j < N:
            if x[j] < 0:
                break
            out[i] += x[j]
            j += 1
    return out


@loop
def branch_not_taken_would_give_nan(x):
    out = torch.zeros_like(x)
    for i in range(N):
        if x[i] > 0:
            out[i] = torch.log(x[i]) / x[i] * x[0]
        elif x[i] < -3:
            out[i] += (-x[i]).sqrt()
    return out


@loop
def branch_not_taken_would_raise(x):
    out = torch.zeros_like(x)
    for i in range(N):
        if x[i] > 99:
            out[i] = x[i + N] + torch.linalg.inv(x[:4].view(2, 2)).sum()
        if x[i] > 0:
            out[i] = math.log(x[i].detach()) * x[i]
    return out


@loop
def branch_counts_in_python(x):
    out, count, found = torch.zeros_like(x), 0, False
    for i in range(N):
        if x[i] > 2 or x[i] < -5:
            out[count] = x[i]
            count, found = count + 1, True
    return out, count, found


@loop
def branch_chooses_a_tensor_that_is_then_written(x):
    a, b = x * 1, x * 2
    for i in range(8):
        if x[i] > 0:  # noqa: SIM108
            chosen = a
        else:
            chosen = b
        chosen[i] += x[i]
    return a, b


@loop
def branch_around_a_loop_that_appends(x):
    parts = []
    if x[1] > 0:
        for i in range(N):
            parts.append(x[i] * 2)
    if x[0] > 0:
        for i in range(N):
            parts.append(x[i] * 3)
    return torch.stack(parts)


@loop
def branch_changes_its_own_condition(x):
    y = x * 1
    for i in range(N):
        if y[i]:
            y[i] = 0
            y[i - 1] += x[i]
        else:
            y[i] = x[i - 1]
    return y


@loop
def index_survives_a_break(x):
    out = x.new_zeros(5)
    for row in range(5):
        for j in range(8):
            if x[row + j] < 0:
                break
        out[row] = x[j] * j
    return out


@loop
def spiking_neurons(x):
    spikes = torch.zeros_like(x).view(4, -1)
    for n in range(4):
        voltage = 0.0
        for t in range(N // 4):
            voltage = 0.9 * voltage + x[n + 4 * t]
            if voltage > 4.1:
                spikes[n, t] = voltage
                voltage = 0.0
    return spikes


@loop
def running_maximum(x):
    best, out = x[0] * 1, []
    for value in x:
        best = max(best, value * 1)
        out.append(best)
    return torch.stack(out)


@loop
def early_return(x):
    for i, j in itertools.product(range(N), repeat=2):
        if x[i] + x[j] < -9:
            return x[i] * x[j], (i, j)
    return None


@loop
def selections_of_many_lengths(x):
    labels, rows = x.detach().abs().long() % 5, torch.stack([x, x * x])
    out, table = torch.zeros_like(rows), x.new_zeros(4, 4)
    for k in (0, 1, 2, 3):
        table[k, :2] = rows[:, labels == k].amax(-1)
        table[k, 2] = rows[:, labels == k].mean() + x[labels == k].min()
        table[k, 3] = (x[labels == k] ** 2).sum() + len(x[labels == k])
        out[:, labels == k] = rows[:, labels == k].sum(1, keepdim=True)
        out[0, labels == k] += x[labels == k]
    return out, table


@loop
def private_containers(x):
    out = torch.zeros_like(x)
    for i in range(N):
        seen, parts = {}, [x[i]]
        for j in (i, i // 2, i // 3):
            if j not in seen:
                seen[j] = len(seen)
                parts.append(x[j] * seen[j])
        out[i] = sum(parts[1:]) * parts.pop(0)
    return out


@loop
def functions_without_a_rule_on_values_without_a_gradient(x):
    edges = torch.linspace(-9, 9, 5, dtype=x.dtype, device=x.device)
    inverse = torch.linalg.inv(x.detach()[:4].view(2, 2))
    out = x.new_zeros(6, 2)
    for i, slot in enumerate(torch.bucketize(x, edges)):
        out[slot] += inverse @ x[[i, i - 1]]
    return out, x[np.argsort(-x.detach().cpu().numpy(), kind="stable")[:3]]


@loop
def large_integers(x):
    codes = x.detach().long() + (1 << 60)
    return torch.stack([x[int(code) % 7] for code in codes])


@loop
def exception_that_is_caught(x):
    out = torch.zeros_like(x)
    for i in range(N):
        try:
            out[i] = x[2 * i]
        except IndexError:
            out[i] = -x[i]
    return out


@loop
def losses_and_labels(x):
    labels, total = x.detach().long() % 4, 0
    for i in range(N - 4):
        total = total + F.cross_entropy(x[i : i + 4][None], labels[i][None])
        total = total + F.binary_cross_entropy(x[i].sigmoid(), (x[i + 1] > 0).double())
    return total


ONLY_RECORDED = (
    write_through_a_chosen_view,
    branch_chooses_a_tensor_that_is_then_written,
    early_return,
)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("fn", LOOPS, ids=lambda fn: fn.__name__)
def test_same_as_the_loop(fn, served, request):
    for name in () if fn in ONLY_RECORDED else ("vectorised_only", "unchecked"):
        request.getfixturevalue(name)
    op = strict(fn)
    assert_like_loop(fn, data(), op=op)
    assert_like_loop(fn, data().detach().roll(1).requires_grad_(), op=op)
    assert len(served) >= 2


def divides_by_zero(x):
    return torch.stack([x[4 // i] for i in range(N)])


def runs_off_the_end_in_a_branch(x):
    out = torch.zeros_like(x)
    for i in range(N):
        if x[i] > -99:
            out[i] = x[i + 1]
    return out


def index_from_data(x):
    return torch.stack([x[int(value * 9)] for value in x])


def asserts_on_data(x):
    for value in x:
        assert value > -5, "too low"


def leaves_the_domain(x):
    return torch.tensor([math.sqrt(value) for value in x.tolist()])


def writes_to_a_leaf(x):
    for i in range(N):
        x[i] = 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("fn", "error"),
    [
        (divides_by_zero, ZeroDivisionError),
        (runs_off_the_end_in_a_branch, IndexError),
        (index_from_data, IndexError),
        (asserts_on_data, AssertionError),
        (leaves_the_domain, ValueError),
        (writes_to_a_leaf, RuntimeError),
    ],
)
def test_raises_what_the_loop_raises(fn, error):
    for form in (fn, strict(fn)):
        with pytest.raises(error):
            form(data())


def test_an_assertion_that_compiles_is_checked_on_each_call():
    def checked(x):
        for value in x:
            if value < -9:
                raise ValueError("too low")
        return x * 2

    op = strict(checked)
    op(data())
    with pytest.raises(ValueError, match="too low"):
        op(2 * data())


def test_trip_counts_may_outgrow_the_first_call():
    def prefix_sums(x, lengths):
        out = x.new_zeros(len(lengths))
        for b in range(len(lengths)):
            for i in range(int(lengths[b])):
                out[b] += x[i]
        return out

    op = strict(prefix_sums)
    for lengths in ([1, 2, 0], [2, 1, 2], [N, 0, 33], [0, 0, 1], [0, 0, 0]):
        assert_like_loop(prefix_sums, data(), torch.tensor(lengths), op=op)


@pytest.mark.usefixtures("unlifted", "vectorised_only")
def test_the_result_may_change_its_size():
    def positives(x):
        return x[x > 0] * 2

    op = strict(positives)
    for shift in (0, 4, -1, 99):
        assert_like_loop(positives, (data() - shift).detach().requires_grad_(), op=op)


def test_arguments_are_written_and_may_be_one_tensor():
    @strict
    def shift_into(source, target):
        for i in range(1, N):
            target[i] = source[i - 1] + 1
        return target

    source, target = data().detach(), torch.zeros_like(data())
    assert shift_into(source, target) is target
    assert torch.equal(target[1:], source[:-1] + 1)
    shift_into(source, source)
    assert source.tolist() == list(range(1, N + 1))


def test_an_argument_with_history_keeps_the_gradient_of_what_is_not_overwritten():
    def fill_evens(x, target):
        for i in range(0, N, 2):
            target[i] = x[i] * target[i + 1]

    def through(fill):
        def run(x):
            fill(x, target := x.sin())
            return target

        return run

    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        assert_same(through(strict(fill_evens)), through(fill_evens), data())


def test_a_recurrence_that_eager_backward_rejects_has_the_true_gradient():
    def chain(joints):
        pose = joints.clone()
        for i in range(1, len(pose)):
            pose[i] = pose[(i - 1) // 2] @ pose[i]
        return pose

    joints = randn(24, 3, 3, dtype=torch.float64)
    with pytest.raises(RuntimeError, match="inplace"):
        chain(joints).sum().backward()
    assert_like_loop(chain, joints)


def test_layers_inside_a_loop_get_gradients():
    class Patches(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.cell = torch.nn.Conv2d(2, 3, 3, padding=1), torch.nn.GRUCell(3, 4)
            self.head = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.GELU())

        def forward(self, x, *parameters):
            state = x.new_zeros(len(x), 4)
            for left in range(0, x.shape[3], 2):
                state = self.cell(self.conv(x[..., left : left + 2]).mean((2, 3)), state)
            return self.head(state)

    layer = Patches().to(checks.DEVICE)
    assert_like_loop(layer.forward, randn(3, 2, 4, 40), *layer.parameters())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int32, torch.uint8])
@pytest.mark.usefixtures("unlifted", "vectorised_only")
def test_dtypes_promote_as_in_torch(dtype):
    def mixed(x, y):
        return [torch.stack([x[i] * 2 + y[i % 2] for i in range(N)]), x / 2, x.sum(), x[0] * y]

    x, y = data().detach().abs().to(dtype), torch.tensor([1, 2], device=checks.DEVICE)
    torch.testing.assert_close(strict(mixed)(x, y), mixed(x, y))


@pytest.mark.usefixtures("unlifted", "vectorised_only")
def test_lambdas_on_one_line_are_told_apart():
    for fn in (lambda x: x - 2, lambda x: 2 - x, lambda x: x[0, 1] * 2, lambda x: x[1, 0] * 2):
        assert_like_loop(fn, randn(2, 2))


@pytest.mark.usefixtures("unlifted", "vectorised_only")
def test_postponed_annotations_on_an_inner_function(tmp_path):
    file = tmp_path / "layer.py"
    file.write_text(
        "from __future__ import annotations\n"
        "def outer(x):\n"
        "    def inner(y: Unknown) -> Unknown: return 2 * y\n"
        "    return inner(x)\n"
    )
    assert_like_loop(runpy.run_path(str(file))["outer"], randn(2))


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "pow", "lt"])
@pytest.mark.usefixtures("unlifted", "vectorised_only")
def test_a_number_to_the_left_of_an_argument(name):
    op = getattr(operator, name)
    assert_like_loop(lambda x: op(2.5, x) + (+x), randn(3))


@pytest.mark.usefixtures("unlifted", "vectorised_only")
def test_a_numpy_plus_copies():
    def fn(x):
        copy = +x
        copy[0] = 0
        return x + copy

    np.testing.assert_array_equal(strict(fn)(np.ones(2, np.float32)), [1, 2])


def test_an_assertion_of_torchs_is_checked_in_each_call(vectorised_only):
    def roots(x):
        out = torch.zeros_like(x)
        for i in range(len(x)):
            torch._assert_async(x[i] > 0, "not positive")
            out[i] = x[i].sqrt()
        return out

    op, x = strict(roots), torch.arange(1.0, 21.0)
    torch.testing.assert_close(op(x), x.sqrt())
    with pytest.raises(RuntimeError, match="not positive"):
        op(x - 5)
