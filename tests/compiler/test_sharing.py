"""Where a branch or a loop hands on a copy, no write may tell it from the tensor itself."""

import pytest
import torch

from checks import assert_like_loop
from vectorising import double


def an_old_name(x):
    total = x[0] * 1
    old = total
    for v in x:
        total = total if v[0] > 0 else v * 2
        total += 1
    return total, old


def a_list_of_one_tensor(x):
    total, out = x[0] * 0, []
    for v in x:
        total += v
        out.append(total)
    return torch.stack(out)


def a_number_at_first(x):
    total, out = 0, []
    for v in x:
        total += v
        out.append(total)
    return torch.stack(out)


def a_copy_of_a_number(x):
    total, out = 0, x * 0
    for i, v in enumerate(x):
        last = total
        total += v
        out[i] = last
    return out


def a_view_by_a_branch(x):
    a, b = x * 1, x * 2
    for i, v in enumerate(x):
        row = a[i] if v[0] > 0 else b[i]
        row += 1
    return a, b


def a_view_that_is_carried(x):
    a = x * 1
    last = a[0]
    for i in range(1, 8):
        a[i - 1] *= 2
        a[i] += last
        last = a[i]
    return a


def two_carried_names(x):
    a = x[0] * 1
    b = a
    for v in x:
        a += v
        a = b = a * b.sin()
    return a + b


def a_last_value(x):
    for i, v in enumerate(x):
        y = v * i
        if v[0] > 0.5:
            break
    return y, i


def a_spent_iterator(x):
    pairs, y = zip(x, x, strict=True), 0
    for _ in range(4):
        for a, b in pairs:
            y = y + a * b
    return y


def a_choice_under_no_grad(x):
    best = x[0]
    rows = x.unbind()
    with torch.no_grad():
        for v in rows:
            best = v if v[0] > best[0] else best
    return best * 2


def a_copy_of_a_list(x):
    counts = [0 for _ in range(20)]
    before = counts[:]
    for v in x:
        counts[int(v[0] * 3)] += 1
    return x * before[0] + counts[0]


@pytest.mark.parametrize(
    "loop",
    [
        an_old_name,
        a_list_of_one_tensor,
        a_number_at_first,
        a_copy_of_a_number,
        a_view_by_a_branch,
        a_view_that_is_carried,
        two_carried_names,
        a_last_value,
        a_spent_iterator,
        a_choice_under_no_grad,
        a_copy_of_a_list,
    ],
)
def test_names_that_share_a_tensor_keep_pythons_meaning(loop):
    assert_like_loop(loop, double(8, 3))
