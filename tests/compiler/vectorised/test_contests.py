"""Loops whose iterations compete for cells, so that a branch reads what earlier ones wrote."""

import textwrap

import pytest
import torch
from hypothesis import given, note, reject, settings
from hypothesis import strategies as st

import checks
from checks import strict

CELLS = 4

BUFFERS = """\
best = {}
count = torch.zeros(4, dtype=torch.int64, device=x.device)
out = x.new_zeros(4, 3)
"""
STARTS = ["x.new_full((4,), 9.0)", "x.new_full((4,), 0.25)", "x[0, :4] * 1"]
CONDITIONS = [
    "z < best[c]",
    "z > best[c] - 0.5",
    "z > -1 and z < best[c]",
    "z < best[c] or z > best[c - 1] + 1",
    "z < best[c] < z + 8.5",
    "(z < best[c : c + 2]).all()",
    "z.item() < best[c].item()",
    "count[c] < 3",
    "count[c] % 2",
    "out[c].sum() < z",
    "z < own[1] + 0.5",
]
EFFECTS = [
    *["best[c] = z"] * 4,
    "best[c] = 0.5 * (best[c].clamp(max=2) + z)",
    "best[c - 1] = z + 0.125",
    "count[c] += 1",
    "out[c] = z * x[:, i].sum()",
    "out[c, 0] += z.sin()",
    "out[c, count[c] % 3] = z",
    "out[int(z * 7) % 4, 1] = z * z",
    "out[c, 2] += 1 / (count[c] + 1)",
    "for m in range(3):\n    out[c - m, m] += z * m",
    "own[0] += z",
    "for m in range(4):\n    own[1] = own[0] * 0.5\n    own[0] = best[c - m]",
    "kept.append(own)",
]
NESTS = [
    "{buffers}for i in range(x.shape[1]):\n    own, b = x.new_zeros(2), 0\n{body4}\n{result}",
    "{buffers}for b in range(len(x)):\n    own = x.new_zeros(2)\n"
    "    for i in range(x.shape[1]):\n{body8}\n    out[b, 2] += own[0]\n{result}",
    "{buffers}for b in range(len(x)):\n    for i in range(x.shape[1]):\n"
    "        own = x.new_zeros(2)\n{body8}\n{result}",
    "for b in range(len(x)):\n{buffers4}    for i in range(x.shape[1]):\n"
    "        own = x.new_zeros(2)\n{body8}\n    {result}",
]
RESULT = "results.append(torch.cat([best, count, out.flatten()]))"


def indented(text, spaces=4):
    return textwrap.indent(text, " " * spaces)


def blocks(depth):
    effects = st.lists(st.sampled_from(EFFECTS), min_size=1, max_size=3).map("\n".join)
    if not depth:
        return effects
    condition, rest = st.sampled_from(CONDITIONS), blocks(depth - 1)
    return st.one_of(
        st.builds("if {}:\n{}".format, condition, rest.map(indented)),
        st.builds("if not ({}):\n    continue\n{}".format, condition, rest),
        st.builds("{}\nif {}:\n{}".format, effects, condition, rest.map(indented)),
        st.builds("if {}:\n{}\n{}".format, condition, rest.map(indented), effects),
    )


@st.composite
def contests(draw):
    body = "z, c = x[b, i], cells[b, i]\n" + draw(blocks(1) | blocks(2))
    buffers = BUFFERS.format(draw(st.sampled_from(STARTS)))
    nest = draw(st.sampled_from(NESTS)).format(
        buffers=buffers,
        buffers4=indented(buffers),
        body4=indented(body),
        body8=indented(body, 8),
        result=RESULT,
    )
    end = "torch.stack(kept)" if "kept" in body else "None"
    function = f"results, kept = [], []\n{nest}\nreturn torch.cat(results), {end}"
    return f"def program(x, cells):\n{indented(function)}\n"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*has been compiled", "ignore:Each new", "ignore:The gradient")
@settings(max_examples=2 * settings().max_examples)
@given(contests(), st.integers(0, 9))
def test_values_and_gradients_are_the_eager_loops(source, seed):
    note(source)
    program = checks.run_source(source, {"torch": torch})["program"]
    op = strict(program)
    torch.manual_seed(seed)
    for _ in range(2):
        cells = torch.randint(CELLS, (CELLS, 10), device=checks.DEVICE)
        (x,) = checks.doubles(cells.shape)
        try:
            program(x, cells)
        except RuntimeError:  # Nothing was kept.
            reject()
        checks.assert_like_loop(program, x, cells, op=op)


def list_records(x, cells):
    best, records = x.new_full((CELLS,), 9.0), []
    for i in range(x.shape[1]):
        if x[0, i] < best[cells[0, i]]:
            best[cells[0, i]] = x[0, i]
            records.append(x[1, i] * 2)
    return best, torch.stack(records)


def sum_records_by_row(x, cells):
    best, sums = x.new_full((CELLS,), 9.0), x.new_zeros(len(x))
    for b in range(len(x)):
        own = x.new_zeros(1)
        for i in range(x.shape[1]):
            if x[b, i] < best[cells[b, i]]:
                best[cells[b, i]] = x[b, i]
                own[0] += x[b, i]
        sums[b] = own[0]
    return best, sums


@pytest.mark.parametrize("loop", [list_records, sum_records_by_row])
def test_a_beaten_iteration_leaves_nothing_in_a_list_or_a_sum(loop):
    cells = torch.randint(CELLS, (CELLS, 20), device=checks.DEVICE)
    checks.assert_like_loop(loop, *checks.doubles(cells.shape), cells)


def test_a_write_that_reaches_an_index_through_an_inner_loop():
    def pick(x):
        last, out = x.new_zeros(1), x.new_zeros(len(x))
        for b in range(len(x)):
            own, twice = x.new_zeros(5), x.new_zeros(5)
            for i in range(1, 5):
                twice[i] = own[i - 1] * 2
                own[i] = last[0]
            out[b] = x[b, int(twice[3] * 3) % 5]
            last[0] = x[b, 0]
        return out

    checks.assert_like_loop(pick, *checks.doubles((8, 5)))


def test_a_beaten_iteration_raises_nothing():
    def shares(x, cells, divisors):
        best, out = x.new_full((2,), 9.0), torch.zeros_like(divisors)
        for i in range(len(x)):
            if x[i] < best[cells[i]]:
                best[cells[i]] = x[i]
                out[i] = 12 // divisors[i]
        return best, out

    x, cells, divisors = (
        torch.tensor(values, device=checks.DEVICE)
        for values in ([3.0, 1, 2, 4, 5, 0], [0, 0, 0, 1, 1, 1], [1, 2, 0, 3, 0, 4])
    )
    op = strict(shares)
    checks.assert_like_loop(shares, x.requires_grad_(), cells, divisors, op=op)
    if not checks.is_on_a_gpu():  # where torch divides an integer by zero in silence
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            op(x.flip(0), cells, divisors)
